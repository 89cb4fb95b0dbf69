"""Tables in every format, and CSV as spreadsheets save it. Each image file holds its own name."""

import base64
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import flowlayers as fl
from flowlayers.errors import DataError, SettingError
from tests.data.server import serving
from tests.data.tables import write_table
from tests.data.test_sources import touch
from tests.stream.sources import gather, plain

FILES = ["p/a.png", "p/b c.JPG", "p/é.png"]
CLEAN = "image,label,weight,count\np/a.png,owl,0.5,7\np/b c.JPG,cat,1234.25,-2\np/é.png,owl,2,0\n"
RECORDS = [
    {"image": b"p/a.png", "label": 1, "weight": 0.5, "count": 7},
    {"image": b"p/b c.JPG", "label": 0, "weight": 1234.25, "count": -2},
    {"image": "p/é.png".encode(), "label": 1, "weight": 2.0, "count": 0},
]
every_format = pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl", "parquet"])
typed_formats = pytest.mark.parametrize("suffix", ["jsonl", "parquet"])


@pytest.fixture(autouse=True)
def folder(tmp_path):
    touch(tmp_path, *FILES)
    return tmp_path


@pytest.fixture
def written(folder):
    def open_text(text, name="t.csv", **settings):
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return fl.data.Table(folder / name, **settings)

    return open_text


@pytest.fixture
def table(folder, suffix):
    def open_columns(columns, **settings):
        return fl.data.Table(write_table(folder / f"t.{suffix}", {"image": FILES} | columns), **settings)

    return open_columns


def column(source, name):
    return [record.get(name) for record in plain(source)]


@every_format
def test_every_format_gives_the_same_records(table):
    source = table({"label": ["owl", "cat", "owl"], "weight": [0.5, 1234.25, 2], "count": [7, -2, 0]}, batch_size=2)
    assert (plain(source), source.classes, source.labels().tolist()) == (RECORDS, ["cat", "owl"], [1, 0, 1])
    assert [source.key(index) for index in range(3)] == FILES
    assert [(batch["weight"].dtype, batch["count"].dtype) for batch in fl.Stream(source).epoch(0)] == [(float, int)] * 2
    assert plain(pickle.loads(pickle.dumps(source))) == RECORDS


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", "|"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", ",,\n,,,,,\n\n"),
        CLEAN.replace(",", ";"),
        "".join(f",,{line.replace(',', ',,')}\n" for line in CLEAN.splitlines()),
        "sep=;\n" + CLEAN.replace(",", ";").replace("0.5", "0,5").replace("1234.25", "1.234,25"),
        "Bird survey, 2024,,\nimage\n,,,\n" + CLEAN,
        CLEAN.replace("image,label", " Image ,LABEL"),
        CLEAN.replace("\np/b", "\n# checked twice\n\ufeffimage,label,weight,count\np/b"),
        CLEAN.replace("p/", "p\\"),
        CLEAN.replace("p/", "C:\\Users\\me\\p\\"),
        CLEAN.replace("é", "e\N{COMBINING ACUTE ACCENT}"),
        CLEAN.replace(".png", "").replace(".JPG", ""),
        "".join(f"{number or ''},{line}\n" for number, line in enumerate(CLEAN.splitlines())),
        "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.splitlines()),
    ],
)
def test_a_csv_as_people_save_it_gives_the_records_of_a_clean_one(written, text):
    source = written(text)
    assert (plain(source), source.classes) == (RECORDS, ["cat", "owl"])
    assert list(next(fl.Stream(source).epoch(0))) == list(RECORDS[0])


def test_an_unnamed_column_that_holds_more_than_row_numbers_is_kept(written):
    assert written(",,label\np/a.png,5,1", image="column1")[0] == {"image": b"p/a.png", "label": 1, "column2": 5}


@given(st.lists(st.text('ab ,;"\n\t|#é').map(lambda text: f"<{text}>"), min_size=3, max_size=3))
def test_any_text_comes_back(folder, notes):
    for suffix in ("csv", "tsv", "jsonl"):
        assert (
            column(fl.data.Table(write_table(folder / f"t.{suffix}", {"note": notes, "image": FILES})), "note") == notes
        )


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["007", "12", "3"], ["007", "12", "3"]),
        (["1", "12345678901234567890", "3"], ["1", "12345678901234567890", "3"]),
        (["1", "", "NA"], [1, None, None]),
        (["1e3", "-.5", "2"], [1000.0, -0.5, 2.0]),
        (["TRUE", "false", "True"], [True, False, True]),
        (["NA", "EU", ""], ["NA", "EU", None]),
        (["x" * 200_000, "1", "2"], ["x" * 200_000, "1", "2"]),
    ],
)
def test_a_column_of_a_csv_has_one_type(folder, cells, values):
    found = column(fl.data.Table(write_table(folder / "t.csv", {"image": FILES, "x": cells})), "x")
    assert (found, list(map(type, found))) == (values, list(map(type, values)))


@pytest.mark.parametrize(
    ("separator", "cells", "beside", "values", "warning"),
    [
        (";", ["12.000", "7"], "0,5", [12000, 7], ""),
        (";", ["12.000", "7"], "0.5", [12.0, 7.0], ""),
        (";", ["12.000", "7"], "1", [12.0, 7.0], "the point of '12.000' is taken for a decimal point"),
        (";", ["12,000", "7"], "1", [12.0, 7.0], ""),
        (";", ["12,000", "7"], "0.5", [12000, 7], ""),
        (";", ["12\N{NARROW NO-BREAK SPACE}000,5", "\N{MINUS SIGN}7"], "1", [12000.5, -7.0], ""),
        (",", ["12.000", "7"], "0,5", [12.0, 7.0], ""),
        (",", ["12,000.5", "inf"], "1", [12000.5, np.inf], ""),
        (",", ["12,000", "7"], "0.5", [12000, 7], ""),
        (",", ["12,000", "7"], "1", ["12,000", "7"], "line 2: the column 'x' is read as text, since '12,000'"),
        ("\t", ["7", "0,5"], "1", ["7", "0,5"], "line 3: the column 'x' is read as text, since '0,5'"),
        (",", ["1", "2", "#DIV/0!"], "1", ["1", "2", "#DIV/0!"], "line 4: the column 'x' is read as text"),
    ],
)
def test_the_decimal_mark_follows_the_whole_file(written, caplog, separator, cells, beside, values, warning):
    rows = [("image", "x", "label"), *(("p/a.png", f'"{cell}"', f'"{beside}"') for cell in cells)]
    found = column(written("\n".join(map(separator.join, rows)), label=None), "x")
    assert (found, list(map(type, found))) == (values, list(map(type, values)))
    warnings = [message for message in caplog.messages if "'x'" in message]
    assert [warning in message for message in warnings] == ([True] if warning else [])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "t.csv is empty"),
        ("image,label\n", "holds no records"),
        ("file,label\np/a.png,1", r"no column 'image', but 'file', 'label'; did you mean image='file'\?"),
        ("p/a.png,1\np/b c.JPG,0", "no column 'image'"),
        ("image,label,label\np/a.png,1,2", "several columns named 'label'"),
        ("image,label\n\np/a.png,0,5", "line 3: expected the 2 columns"),
        ('image,label\np/a.png,"owl\np/b c.JPG,cat\n', "line 2: a quote is out of place or never closed"),
        ('image,label\np/a.png,"0,5"', "line 2: '0,5' may be one number or two"),
        ("image,label\np/a.png,owl\np/b c.JPG,", "line 3: the label is missing"),
        ("image,label\np/a.png,\np/b c.JPG,0.5", "line 2: the label is missing"),
        ("image,label\np/a.png,1\np/é.png,2\np/b c.JPG,owl", "line 4: expected a number, but found .*'owl'"),
        ("image,label\nq/a.png,1", r"column 'image' names files that do not exist, such as .*q/a.png; .* root="),
        (CLEAN.encode("cp1252"), "save it as UTF-8"),
        (CLEAN.encode("utf-16"), "save it as UTF-8"),
        ("image,label".encode("utf-16-le"), "save it as UTF-8"),
        ('{"image": "p/a.png"}\n\n{"image": "p/', "line 3: expected one whole JSON object"),
        ('{"image": "p/a.png", "label": {"a": 1}}', "line 1: a label is a name, a number or a list"),
        ('{"image": "p/a.png", "label": ["a"]}\n{"image": "p/a.png"}', "line 2: expected a list of labels"),
    ],
)
def test_a_bad_table_is_refused_with_the_cause(written, text, message):
    with pytest.raises(DataError, match=message):
        written(text)


@every_format
@pytest.mark.parametrize(
    ("values", "given", "labels", "classes"),
    [
        ([3, 0, 3], None, [3, 0, 3], None),
        ([3.0, 0.0, 3.0], None, [3, 0, 3], None),
        ([0.25, 1.0, -2.0], None, [0.25, 1.0, -2.0], None),
        ([1, 0, 1], ["a", "b"], [1, 0, 1], ["a", "b"]),
        ([747, 320, 747], ["747", "320"], [0, 1, 0], ["747", "320"]),
        (["b", "a", "b"], ["c", "b", "a"], [1, 2, 1], ["c", "b", "a"]),
        ([True, False, True], None, [1, 0, 1], ["false", "true"]),
        (["a|b", "b", ""], None, [[1, 1], [0, 1], [0, 0]], ["a", "b"]),
        ([["a", "b"], ["b"], []], None, [[1, 1], [0, 1], [0, 0]], ["a", "b"]),
        ([[1, 2], [3, 4], [5, 6]], None, [[1, 2], [3, 4], [5, 6]], None),
        ([None, None, None], None, [None, None, None], None),
    ],
)
def test_labels_mean_the_same_in_every_format(table, values, given, labels, classes):
    source = table({"kind": values}, label="kind", classes=given)
    assert (column(source, "label"), source.classes) == (labels, classes)


@every_format
def test_several_columns_are_one_label(table):
    flags = {"cat": [1, 0, 0], "x": [0.5, 1.5, 2.0], "dog": [True, True, False], "owl": [0, 1, 0]}
    source = table(flags | {"a": list("uvu"), "b": ["v", None, "w"]}, label=["owl", "cat"])
    assert (column(source, "label"), source.classes) == ([[0, 1], [1, 0], [0, 0]], ["owl", "cat"])
    assert list(source[0]) == ["image", "label", "x", "dog", "a", "b"]
    assert column(table(flags, label=["cat", "dog"]), "label") == [[1, 1], [0, 1], [0, 0]]
    assert column(table(flags, label=["x", "cat"]), "label") == [[0.5, 1], [1.5, 0], [2, 0]]
    source = table({"a": list("uvu"), "b": ["v", None, "w"]}, label=["a", "b"])
    assert (column(source, "label"), source.classes) == ([[1, 1, 0], [0, 1, 0], [1, 0, 1]], ["u", "v", "w"])
    with pytest.raises(DataError, match=r"(line \d|row 1): expected 2 numbers"):
        table({"a": [1, None, 0], "b": [0, 1, 1]}, label=["a", "b"])


@typed_formats
def test_lists_of_class_numbers_need_the_classes(table):
    with pytest.raises(DataError, match="if they are the numbers of classes, list the classes"):
        table({"label": [[0, 2], [1], []]})
    assert column(table({"label": [[0, 2], [1], []]}, classes=list("abc")), "label") == [
        [1, 0, 1],
        [0, 1, 0],
        [0, 0, 0],
    ]
    with pytest.raises(DataError, match="'2' is not one of the classes"):
        table({"label": [[0, 2], [1], []]}, classes=list("ab"))


@every_format
def test_columns_are_chosen_by_name_and_none_is_lost(table):
    source = table({"file": FILES[::-1], "label": [5, 6, 7], "kind": list("abb")}, image="file", label="kind")
    assert plain(source)[0] == {"image": FILES[2].encode(), "label": 0, "image_": FILES[0], "label_": 5}
    assert plain(table({"x": [1, 2, 3]}))[0] == {"image": b"p/a.png", "x": 1}
    assert plain(table({"label": list("abc")}, image=None, label=None))[0] == {"image": "p/a.png", "label": "a"}
    with pytest.raises(DataError, match=r"no column 'kinds'.*did you mean label='kind'"):
        table({"kind": list("abb")}, label="kinds")
    with pytest.raises(SettingError, match="label must be the name of a column"):
        table({}, label=1)


@every_format
def test_a_missing_image_is_a_bad_record_that_names_its_place(folder, suffix):
    path = write_table(folder / f"t.{suffix}", {"image": ["p/a.png", "gone.png", None, "p"], "n": range(4)})
    with fl.Stream(fl.data.Table(path, max_bad_records=3, batch_size=4)).run() as batches:
        assert next(batches)["n"].tolist() == [0]
    place = {"jsonl": "line 2", "parquet": "row 1"}.get(suffix, "line 3")
    assert batches.bad_records[0] == f"{folder}/gone.png ({path}, {place}): cannot be read: No such file or directory"
    assert batches.bad_records[1].endswith("has no image")


def test_json_lines_may_hold_the_images_and_lack_keys(written):
    encoded = base64.b64encode(b"pixels").decode()
    source = written(
        f'{{"image": {{"bytes": "{encoded}", "path": "x.png"}}, "box": [[1, 2], [3, 4]]}}\n'
        '{"image": {"bytes": null, "path": "p/a.png"}, "about": {"by": "me"}}\n'
        '{"image": [1, 2]}\n{"image": "a\\u0000"}\n{"image": {"bytes": "?", "path": null}}\n'
    )
    assert (source[0]["image"], source[0]["box"].shape) == (b"pixels", (2, 2))
    assert source[1] == {"image": b"p/a.png", "about": {"by": "me"}}
    for index, message in enumerate(["which is not a path", "a path that no file can have", "not Base64"], 2):
        with pytest.raises(DataError, match=message):
            source[index]


@every_format
def test_a_glob_is_one_table_and_each_file_has_its_own_root(folder, suffix):
    touch(folder / "more", "b.png")
    write_table(folder / "more" / f"t.{suffix}", {"label": ["ant"], "image": ["b.png"]})
    write_table(folder / "p" / f"t.{suffix}", {"image": ["a.png"], "label": ["bee"]})
    source = fl.data.Table(f"{folder}/*/t.{suffix}")
    assert plain(source) == [{"image": b"b.png", "label": 0}, {"image": b"p/a.png", "label": 1}]
    assert column(fl.data.Table(write_table(folder / f"t.{suffix}", {"image": ["a.png"]}), root=folder / "p"), "image")


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [("a.csv", "b.csv", "only one of them has 'x'"), ("a.parquet", "b.parquet", "'x'"), ("a.csv", "b.jsonl", "JSON")],
)
def test_files_that_differ_are_not_one_table(folder, first, second, message):
    paths = [write_table(folder / first, {"image": FILES}), write_table(folder / second, {"image": FILES, "x": FILES})]
    with pytest.raises(DataError, match=message):
        fl.data.Table(paths)


@every_format
def test_a_position_resumes_on_the_same_table_and_not_on_a_changed_one(table, folder):
    def stream(labels=(0, 1, 2), weights=(1, 2, 3)):
        return fl.Stream(table({"label": list(labels), "weight": list(weights)}, shuffle=True))

    with stream().run() as batches:
        next(batches)
        position, rest = batches.position, [batch["label"].item() for batch in batches]
    assert [batch["label"].item() for batch in stream().run(start=position)] == rest
    for changes in ({"labels": (0, 2, 1)}, {"weights": (1, 2, 4)}):
        with pytest.raises(SettingError, match="other data"):
            stream(**changes).run(start=position)
    (folder / FILES[0]).write_bytes(b"another picture")
    with pytest.raises(SettingError, match="other data"):
        stream().run(start=position)


@every_format
def test_a_table_at_a_url_finds_its_images_beside_it(folder, suffix):
    (folder / "photos").mkdir()
    (folder / "photos/a #%41.png").write_bytes(b"A")
    (folder / "photos/large.png").write_bytes(b"A" * 11)
    write_table(
        folder / f"t.{suffix}", {"image": ["photos\\a #%41.png", "gone.png", "photos/large.png"], "n": [0, 1, 2]}
    )
    with serving(folder) as server:
        source = fl.data.Table(f"{server.url}/t.{suffix}", max_record_bytes=10, max_bad_records=2, batch_size=3)
        assert source.fingerprint() == fl.data.Table(folder / f"t.{suffix}", max_record_bytes=10).fingerprint()
        server.faults.append("cut")
        assert source[0]["image"] == b"A"
        with fl.Stream(source).run() as batches:
            assert next(batches)["n"].tolist() == [0]
    assert f"{server.url}/gone.png" in batches.bad_records[0]
    assert "over max_record_bytes=10" in batches.bad_records[1]


def test_credentials_go_only_to_the_server_of_the_root(folder):
    with serving(folder) as own, serving(folder) as other:
        cells = ["p/a.png", f"{other.url}/p/a.png", f"file://{folder}/p/a.png"]
        options = {"headers": {"Authorization": "secret"}}
        source = fl.data.Table(write_table(folder / "t.csv", {"image": cells}), root=own.url, storage_options=options)
        assert source[0] == source[1] == {"image": b"p/a.png"}
        with pytest.raises(DataError, match="neither HTTP nor the root's"):
            source[2]
    assert [[headers["Authorization"] for _, headers in each.seen] for each in (own, other)] == [["secret"], [None]]


def test_a_table_splits_by_class_and_zips_with_a_folder(folder):
    names = [f"all/{number}.png" for number in range(10)]
    touch(folder, *names)
    path = write_table(folder / "t.csv", {"image": names, "label": list("aaaaabbbbb"), "w": range(10)})
    assert fl.data.Table(path).split(0.4)[1].labels().tolist() == [0, 0, 1, 1]
    zipped = fl.data.Zip(fl.data.Folder(folder / "all"), {"w": (fl.data.Table(path, image=None), "w")})
    np.testing.assert_array_equal(gather(zipped, "w"), range(10))


@every_format
@pytest.mark.parametrize("cells", [[True, False, True], ["TRUE", "FALSE", "TRUE"]])
def test_truth_values_follow_given_classes_in_any_case(table, cells):
    assert table({"label": cells}, classes=["true", "false"]).labels().tolist() == [0, 1, 0]


@every_format
def test_a_missing_class_number_is_named_also_with_given_classes(table):
    with pytest.raises(DataError, match=r"(line [34]|row 2): the label is missing"):
        table({"label": [0, 1, None]}, classes=["owl", "ant"])


def test_a_file_whose_name_starts_as_a_comment_is_a_record(written, folder):
    touch(folder, "#1.png")
    source = written("image,note\n#1.png,\n# but not p/a.png,\n#checked\np/a.png,x\n")
    assert [record["image"] for record in source] == [b"#1.png", b"p/a.png"]
