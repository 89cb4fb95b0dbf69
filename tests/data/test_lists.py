"""List files, as people and programs write them."""

import contextlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import flowlayers as fl
from flowlayers.errors import DataError
from tests.data.test_sources import touch

FILES = ("p/a.png", "p/b c.JPG")


@pytest.fixture
def listed(tmp_path):
    """Opens a list. Each file holds its own name."""
    touch(tmp_path, *FILES, "m/a.png", "m/b c.png")

    def open_list(text, **settings):
        (tmp_path / "list.csv").write_bytes(text.encode())
        return fl.data.Folder(tmp_path / "list.csv", **settings)

    return open_list


def labels_of(source):
    assert [record["image"].decode() for record in source] == list(FILES)
    return [record["label"].tolist() for record in source]


@pytest.mark.parametrize(
    "text",
    [
        "p/a.png,3\np/b c.JPG,0",
        "p/a.png , 3\np/b c.JPG , 0\n",
        "p/a.png;3;;\r\n;;;\r\np/b c.JPG;0;;\r\n",
        "p/a.png|3\rp/b c.JPG|0",
        "p/a.png\t\t3\np/b c.JPG 0",
        '"p/a.png" 3\n"p/b c.JPG" 0',
        "'p/a.png','3'\n'p/b c.JPG','0'",
        '\ufeff"File Name";"Label"\r\n"p/a.png";"3"\r\n"p/b c.JPG";"0"\r\n',
        "path label\np/a.png 3\np/b c.JPG 0",
        "label\tpath\n3\tp/a.png\n0\tp/b c.JPG",
        "3,p/a.png\n0,p/b c.JPG",
        ",image,target\n0,p/a.png,3.0\n1,p/b c.JPG,0.0",
        "sep=;\nMy photos, 2024\n\nimage;age\np/a.png;3\n# checked\np/b c.JPG;0",
        "image,label\np/a.png,3\nimage,label\np/b c.JPG,0",
        'id,file,note,class\n7,p/a.png,"two\nlines, ""quoted""",3\n8,p/b c.JPG,,0',
        "url,file,label\nhttp://example.invalid/a.png,p/a.png,3\nhttp://example.invalid/b.png,p/b c.JPG,0",
        "p\\a.png 3\n.\\p\\b c.JPG 0",
        "/p/a.png 3\n/p/b c.JPG 0",
        "\\p\\a.png,3\n\\p\\b c.JPG,0",
    ],
)
def test_every_layout_gives_the_same_records(listed, text):
    source = listed(text)
    assert (labels_of(source), source.labels().tolist(), source.classes) == ([3, 0], [3, 0], None)


@pytest.mark.parametrize("start", ["C:\\Users\\me\\set\\", "\\\\server\\share\\", "/home/someone else/set/"])
def test_paths_from_another_machine_are_found_under_the_root_with_a_warning(listed, tmp_path, caplog, start):
    assert labels_of(listed(f"{start}p/a.png,3\n{start}p/b c.JPG,0", root=tmp_path)) == [3, 0]
    assert f"read from {tmp_path}" in caplog.text


def test_rooted_paths_stay_where_they_exist_and_never_lose_the_folders_that_tell_them_apart(listed, tmp_path):
    assert labels_of(listed(f"{tmp_path}/p/a.png 3\n{tmp_path}/p/b c.JPG 0", root=tmp_path / "m")) == [3, 0]
    with pytest.raises(DataError, match="do not exist"):
        listed("/gone/train/a.png 3\n/gone/val/a.png 0", root=tmp_path / "p")


@pytest.mark.parametrize(
    "name", ["a,b.png", "a;b.png", "a.png 2.png", "a\\b.png", "#1.png", "'tis.png", "no suffix", "1"]
)
def test_a_name_may_hold_what_could_be_a_separator(listed, tmp_path, name):
    touch(tmp_path, name)
    assert list(listed(f"{name} 1\n")) == [{"image": name.encode(), "label": 1}]
    assert list(listed(f"{name}\n")) == [{"image": name.encode()}]


@pytest.mark.parametrize(
    "text",
    [
        "p/a.png sea lion\np/b c.JPG owl",
        'p/a.png "sea lion"\np/b c.JPG "owl"',
        "image class\np/a.png sea lion\np/b c.JPG owl",
        "p/a.png\tsea lion\np/b c.JPG\towl",
        "Image,Id\np/a.png,sea lion\np/b c.JPG,owl",
        "filename,width,category\np/a.png,8,sea lion\np/b c.JPG,8,owl",
    ],
)
def test_class_names_are_sorted_as_folders_are_or_follow_classes(listed, text):
    source = listed(text)
    assert (labels_of(source), source.classes) == ([1, 0], ["owl", "sea lion"])
    assert labels_of(listed(text, classes=["sea lion", "ant", "owl"])) == [0, 2]
    with pytest.raises(DataError, match=r"line \d: 'sea lion' is not one of the classes"):
        listed(text, classes=["owl"])


def test_an_accent_is_the_same_joined_to_its_letter_or_apart(listed, tmp_path):
    touch(tmp_path, "\xe9.png")
    source = listed("\xe9.png,caf\xe9\ne\u0301.png,cafe\u0301")
    assert source.classes == ["caf\xe9"] and source[0] == source[1]


def test_an_empty_column_is_no_label(listed):
    assert list(listed("file,label\np/a.png,\np/b c.JPG,")) == [{"image": name.encode()} for name in FILES]


def test_a_class_name_may_hold_a_comma(listed):
    assert listed('p/a.png,"tench, Tinca tinca"\np/b c.JPG,owl').classes == ["owl", "tench, Tinca tinca"]


@pytest.mark.parametrize(
    ("text", "classes"),
    [
        ("p/a.png 1 0 1\np/b c.JPG 0 1 0", None),
        ("p/a.png 1,0,1\np/b c.JPG 0,1,0", None),
        ("p/a.png,1,0,1\np/b c.JPG,0,1,0", None),
        ('file,label\np/a.png,"[1, 0, 1]"\np/b c.JPG,"[0, 1, 0]"', None),
        ("file,x,y,z\np/a.png,1,0,1\np/b c.JPG,0,1,0", ["x", "y", "z"]),
        ("2\nx y z\np/a.png 1 0 1\np/b c.JPG 0 1 0", ["x", "y", "z"]),
        ("p/a.png,z|x\np/b c.JPG,y", ["x", "y", "z"]),
        ("p/a.png,z,x\np/b c.JPG,y", ["x", "y", "z"]),
        ("file,labels\np/a.png,z;x\np/b c.JPG,y", ["x", "y", "z"]),
        ("file,tags\np/a.png,\"['z', 'x']\"\np/b c.JPG,['y']", ["x", "y", "z"]),
    ],
)
def test_several_labels_are_a_row(listed, text, classes):
    source = listed(text, batch_size=2)
    assert (labels_of(source), source.classes) == ([[1, 0, 1], [0, 1, 0]], classes)
    assert next((source | fl.parsers.Array("label")).epoch(0))["label"].shape == (2, 3)


def test_classes_settle_what_words_and_short_rows_mean(listed, caplog):
    assert listed("p/a.png hot dog\np/b c.JPG dog").classes == ["dog", "hot dog"]
    assert "line 1: 'hot dog' is taken for one class" in caplog.text
    assert labels_of(listed("p/a.png hot dog\np/b c.JPG dog", classes=["hot", "dog"])) == [[1, 1], [0, 1]]
    assert labels_of(listed("p/a.png 0 2\np/b c.JPG 1", classes=range(3))) == [[1, 0, 1], [0, 1, 0]]


def test_fractions_are_float32(listed):
    source = listed("p/a.png 0.5\np/b c.JPG \N{MINUS SIGN}2")
    assert labels_of(source) == [0.5, -2] and source[0]["label"].dtype == np.float32


@pytest.mark.parametrize(
    ("text", "field"),
    [
        ("p/a.png m/a.png 3\np/b c.JPG m/b c.png 0", "mask"),
        ("/p/a.png,/m/a.png,3\n/p/b c.JPG,/m/b c.png,0", "mask"),
        ("depth_path,image_path,label\nm/a.png,p/a.png,3\nm/b c.png,p/b c.JPG,0", "depth"),
    ],
)
def test_a_further_path_is_a_further_field(listed, tmp_path, text, field):
    source = listed(text)
    assert labels_of(source) == [3, 0] and [record[field] for record in source] == [b"m/a.png", b"m/b c.png"]
    assert source.fingerprint() != listed("p/a.png 3\np/b c.JPG 0").fingerprint()
    (tmp_path / "m/a.png").unlink()
    with pytest.raises(DataError, match=rf"p/a.png: its '{field}', .*m/a.png, cannot be read"):
        source[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("p/a.png 1 0\np/b c.JPG 1", "line 2: expected a path, a space and 2 numbers"),
        ("p/a.png,1\np/b c.JPG,", "line 2: expected a path, a comma and a whole number"),
        ("p/a.png,cat\np/b c.JPG,", "line 2: the label is missing"),
        ("p/a.png,cat\np/b c.JPG,1", "line 2: expected a path, a comma and a class name"),
        ("p/a.png;0,5\np/b c.JPG;1,5", "line 1: '0,5' may be one number or two"),
        ("p/a.png\tcat\ttrain\np/b c.JPG\tdog\tval", "which of 'cat', 'train' is the label"),
        ("0,3,p/a.png\n1,0,p/b c.JPG", "which of '0', '3' is the label"),
        ("file,colour,shape\np/a.png,red,round", "which of the columns 'colour', 'shape'"),
        ("file,label\np/a.png,cat\np/b c.JPG,tench, Tinca", "line 3: expected 2 columns"),
        ('p/a.png,cat\np/a.png,"dog\np/b c.JPG,cat', "a quote here or above"),
        ("p/a.png m/a.png\np/b c.JPG", "line 2: expected a path for image and mask"),
        ("p/a.png,N/A\np/a.png,1\np/a.png,2", "line 1: expected a path, a comma and a whole number"),
        ("p/a.png 1e999", "too large"),
        ("file,label\n", "holds no images"),
        ("file,x,y\np/a.png,1,(2)\np/b c.JPG,3,4", "line 2: expected a path, a comma and 2 numbers"),
    ],
)
def test_what_is_ambiguous_is_named(listed, text, message):
    with pytest.raises(DataError, match=message):
        listed(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,label,split\np/a.png,1,train\np/b c.JPG,0,val", "every line is read, but not 'split'"),
        ("p/a.png,Cat\np/b c.JPG,cat", "'Cat' is taken for a class apart from 'cat'"),
        ("p/a.png,cat\np/b c.JPG,NaN", "line 2: 'NaN' is taken for a class"),
    ],
)
def test_what_may_be_a_slip_is_told(listed, caplog, text, message):
    assert len(listed(text)) == 2 and message in caplog.text


def test_a_first_record_whose_file_is_missing_is_no_header(listed):
    assert listed("gone 7\np/a.png 3").labels().tolist() == [7, 3]
    for text in ("gone.jxl,owl\np/a.png,cat", "file,label\ngone,owl\np/a.png,cat"):
        assert listed(text).labels().tolist() == [1, 0]


def test_a_column_for_each_class_follows_classes(listed):
    assert labels_of(listed("file,yes,no\np/a.png,1,0\np/b c.JPG,1,1", classes=["no", "maybe", "yes"])) == [
        [0, 0, 1],
        [1, 0, 1],
    ]


def test_a_long_list_is_read_to_its_end(listed):
    source = listed("file,label\n" + "p/a.png,cat\n" * 1000 + "p/b c.JPG,ant\n")
    assert source.classes == ["ant", "cat"] and source.labels().tolist() == [1] * 1000 + [0]


WORDS = [*FILES, "m/a.png", "gone.png", "file", "label", "cat", "1", "0.5", "C:", *"\n\n\n,,;\t |\"'#/\\[]\0"]


@given(st.lists(st.sampled_from(WORDS), max_size=20).map("".join), st.sampled_from([None, ["cat", "1"]]))
@settings(max_examples=300)
def test_any_text_gives_a_path_and_a_label_for_each_record_or_is_refused(tmp_path_factory, text, classes):
    root = tmp_path_factory.getbasetemp() / "any list"
    touch(root, *FILES, "m/a.png")
    (root / "list.txt").write_text(text)
    with contextlib.suppress(DataError):
        source = fl.data.Folder(root / "list.txt", classes=classes)
        assert len(source.labels()) == len(source) <= len(text.splitlines()) and source.fingerprint()


@pytest.mark.parametrize(
    "text",
    [
        "id,breed\np/a,3\np/b c,0",
        "p/a 3\np/b c 0",
        "label,id\n3,p/a\n0,p/b c",
        ",id,image_name,label\n0,3,p/a,3\n1,9,p/b c,0",
        "\ufeffp/a.png,3\n\ufeffp/b c.JPG,0",
        "\ufefffile,label\np/a.png,3\n\ufefffile,label\np/b c.JPG,0",
        "p/a.png 3 # an owl\np/b c.JPG 0 # 2 ants",
        "p/a.png 3 barn owl\np/b c.JPG 0 ant",
        "#m/a.png 1\np/a.png 3\n# gone.png 2\np/b c.JPG 0",
        "#m/a.png,1\np/a.png,3\n# gone.png,2\np/b c.JPG,0",
    ],
)
def test_ids_remarks_and_joined_lists_give_the_same_records(listed, tmp_path, text):
    touch(tmp_path, "3.png")
    assert labels_of(listed(text)) == [3, 0]


def test_an_id_with_no_file_is_a_bad_record_and_one_with_two_is_refused(listed, tmp_path):
    source = listed("id,label\ngone,1\np/a,3")
    assert [source.key(0), source.key(1)] == ["gone", "p/a.png"]
    touch(tmp_path, "p/a.jpg")
    with pytest.raises(DataError, match=r"line 2: it may mean p/a\.jpg or p/a\.png"):
        listed("id,label\np/a,3")


def test_a_number_with_a_word_that_is_not_its_name_is_refused(listed):
    text = "p/a.png 2 euro\np/b c.JPG 10 euro"
    with pytest.raises(DataError, match="which part of '2 euro' is the label"):
        listed(text)
    assert labels_of(listed(text, classes=["2 euro", "10 euro"])) == [0, 1]


def test_a_comma_and_a_space_separate_classes_only_if_most_of_those_recur(listed):
    names = ["great white shark, man-eater", "missile", "projectile, missile", "tench, Tinca tinca"]
    assert listed("".join(f'p/a.png,"{name}"\n' for name in names)).classes == names
    assert labels_of(listed('p/a.png,"cat, dog"\np/b c.JPG,"dog, owl"')) == [[1, 1, 0], [0, 1, 1]]


def test_names_of_several_words_are_doubted_only_if_they_look_like_tags(listed, caplog):
    listed("p/a.png,lion\np/a.png,sea lion\np/a.png,barn owl")
    assert not caplog.text
    listed("p/a.png,haze road\np/a.png,road water\np/a.png,haze road water")
    assert "'haze road' is taken for one class" in caplog.text


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_another_encoding_is_refused_with_the_fix(tmp_path, encoding):
    touch(tmp_path, "a.png")
    (tmp_path / "list.csv").write_text("a.png,caf\xe9s\r\n", encoding)
    with pytest.raises(DataError, match="save it as UTF-8"):
        fl.data.Folder(tmp_path / "list.csv")


@pytest.mark.parametrize("last", ["p/a.png 007\n\n", "p/b c.JPG 7", "p\\a.png\t7"])
def test_a_list_that_starts_plainly_is_read_whole_however_it_ends(listed, last):
    source = listed("p/a.png 1\n" * 1000 + last)
    assert source.labels().tolist() == [1] * 1000 + [7] and source[1000]["image"]
