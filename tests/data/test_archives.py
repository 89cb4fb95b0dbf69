"""Shards and tars, on disk and over HTTP, and what all writers promise."""

import contextlib
import http.server
import io
import os
import re
import tarfile
import threading

import numpy as np
import pytest

import flowlayers as fl
from flowlayers.data.tar_samples import split_names
from flowlayers.errors import DataError, SettingError
from tests.stream.sources import digits, encoded, gather, plain, scene

FORMATS = [(fl.data.write_lmdb, fl.data.Lmdb), (fl.data.write_shard, fl.data.Shard), (fl.data.write_tar, fl.data.Tar)]


def tar(path, members, mode="w"):
    with tarfile.open(path, mode) as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return path


@pytest.mark.parametrize(("write", "read"), FORMATS)
def test_records_and_classes_survive_writing(tmp_path, write, read):
    source = digits(9)
    source.classes = ["a", "b", "c", "é"]
    assert write(tmp_path / "out", source, color_order="bgr") == 9
    back = read(tmp_path / "out")
    assert (plain(back), back.classes, back.color_order) == (plain(source), source.classes, "bgr")
    assert np.array_equal(read(tmp_path / "out", color_order="rgb")[0]["image"], source[0]["image"][::-1])


@pytest.mark.parametrize(("write", "read"), FORMATS)
def test_an_interrupted_write_leaves_nothing_and_harms_nothing(tmp_path, write, read):
    def interrupted():
        yield from digits(5)
        assert not (tmp_path / "new").exists()
        raise KeyboardInterrupt

    write(tmp_path / "old", digits(3))
    before = sorted(tmp_path.rglob("*"))
    for name in ("new", "old"):
        with pytest.raises(KeyboardInterrupt):
            write(tmp_path / name, interrupted(), overwrite=True)
    with pytest.raises(SettingError, match="exists already"):
        write(tmp_path / "old", digits(4))
    with pytest.raises(DataError, match="no records"):
        write(tmp_path / "old", [], overwrite=True)
    assert (sorted(tmp_path.rglob("*")), plain(read(tmp_path / "old"))) == (before, plain(digits(3)))
    write(tmp_path / "old", digits(4), overwrite=True)
    assert len(read(tmp_path / "old")) == 4


def test_fields_that_a_datum_cannot_hold_are_refused_and_a_tar_keeps_them(tmp_path):
    record = {"image": encoded(scene()), "label": 3, "mask": encoded(scene(), "PNG"), "box": np.ones(4), "txt": "hé"}
    with pytest.raises(DataError, match="write a tar"):
        fl.data.write_lmdb(tmp_path / "db", [record])
    fl.data.write_tar(tmp_path / "tars", [record] * 5, shard_size=2)
    for path in ("tars", "tars/*.tar", "tars/{000000..000002}.tar", "tars/00000{0,1,2}.tar"):
        assert plain(fl.data.Tar(tmp_path / path)) == plain([record] * 5)


@pytest.mark.parametrize("cut", [1, 100, 160, 170, 180])
def test_a_torn_shard_is_reported_and_appending_loses_no_whole_record(tmp_path, cut):
    fl.data.write_shard(tmp_path, digits(4))
    torn = (tmp_path / "shard.dat").read_bytes()[:-cut]
    (tmp_path / "shard.dat").write_bytes(torn)
    with pytest.raises(DataError, match="torn after key '00000002'"):
        gather(fl.data.Shard(tmp_path), "label")
    assert gather(fl.data.Shard(tmp_path, max_bad_records=1), "label").tolist() == [0, 1, 2]
    fl.data.write_shard(tmp_path, digits(2), append=True)
    mended = fl.data.Shard(tmp_path)
    assert (plain(mended), mended.damage, mended.key(4)) == (plain(digits(4))[:3] + plain(digits(2)), (), "00000004")
    assert torn.endswith(next(tmp_path.glob("shard.dat.torn-*")).read_bytes())


def test_singas_own_shard(shared):
    source = fl.data.Shard(shared / "singa/fashion_shard", batch_size=64)
    assert gather(source | fl.parsers.Mnist(), "image").shape == (500, 1, 28, 28)
    assert source.labels()[:8].tolist() == [9, 2, 1, 1, 6, 1, 4, 6]


def test_members_may_be_scattered_and_oddly_named(tmp_path):
    members = {"./é 1.JPG": b"A", "b.v2.jpg": b"B", "._b.v2.jpg": b"x", "b.v2.seg.png": b"S", ".git/c.jpg": b"x"}
    members |= {"Thumbs.db": b"x", "b.v2.cls": b"\xef\xbb\xbf4\r\n", "é 1.cls": b"7", "é 1.json": b'{"a": 1}'}
    source = fl.data.Tar(tar(tmp_path / "a.tar", members))
    assert list(source) == [{"image": b"A", "label": 7, "json": {"a": 1}}, {"image": b"B", "seg": b"S", "label": 4}]


@pytest.mark.parametrize(
    ("names", "keys"),
    [
        ("1.jpg 1.seg.png 2.jpg 2.seg.png", "1 1 2 2"),
        ("cat.1.jpg cat.2.jpg dog.1.jpg dog.2.jpg", "cat.1 cat.2 dog.1 dog.2"),
        ("a.jpg a.cls a.b.jpg a.b.cls", "a a a.b a.b"),
        ("1.left.jpg 1.right.jpg 2.left.jpg 2.right.jpg", "1 1 2 2"),
        ("v1.0/a.small.jpg v1.0/b.small.jpg", "v1.0/a.small v1.0/b.small"),
    ],
)
def test_names_with_several_dots(names, keys):
    assert [key for key, _ in split_names(names.split(), "auto").values()] == keys.split()


def test_bad_tars_are_named(tmp_path):
    members = {f"{n}.{suffix}": b"1" * 600 for n in range(3) for suffix in ("jpg", "txt")}
    for size, count, message in (
        (1536 * 5 + 700, 2, "inside the sample with key '2'"),
        (1536 * 4, 2, "after the member"),
    ):
        os.truncate(tar(tmp_path / "cut.tar", members), size)
        assert len(gather(fl.data.Tar(tmp_path / "cut.tar", max_bad_records=1), "txt")) == count
        with pytest.raises(DataError, match=message):
            gather(fl.data.Tar(tmp_path / "cut.tar"), "txt")
    with pytest.raises(DataError, match="compressed"):
        fl.data.Tar(tar(tmp_path / "a.tgz", members, "w:gz"))
    with pytest.raises(DataError, match="nothing matches"):
        fl.data.Tar(tmp_path / "b*.tar")
    np.save(pickled := io.BytesIO(), np.array([{}]), allow_pickle=True)
    with pytest.raises(DataError, match=r"key 'x'.*\.npy member"):
        fl.data.Tar(tar(tmp_path / "npy.tar", {"x.npy": pickled.getvalue()}))[0]


@contextlib.contextmanager
def serving(folder, ranges=True):
    """A loopback server. Its `faults` say how to spoil the next GET requests."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def __init__(self, *arguments):
            super().__init__(*arguments, directory=folder)

        def do_GET(self):
            server.requests += 1
            wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
            fault = server.faults.pop() if server.faults else None
            if fault == "busy":
                return self.send_error(503)
            if not (ranges and wanted):
                return super().do_GET()
            whole = (folder / self.path[1:]).read_bytes()
            data = whole[int(wanted[1]) : int(wanted[2]) + 1]
            self.send_response(206)
            self.send_header("Content-Range", f"bytes {wanted[1]}-{wanted[2]}/{len(whole)}")
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data[: len(data) // 2] if fault == "cut" else data)

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.faults, server.requests, server.url = [], 0, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize(("read", "path"), [(fl.data.Tar, "t/{000000..000002}.tar"), (fl.data.Shard, "s")])
def test_urls_give_the_same_batches_despite_faults(tmp_path, ranges, read, path):
    fl.data.write_tar(tmp_path / "t", digits(30), shard_size=10)
    fl.data.write_shard(tmp_path / "s", digits(30))
    local = read(tmp_path / path, batch_size=8, shuffle=True)
    with serving(tmp_path, ranges) as server:
        server.faults += ["busy"]
        remote = read(f"{server.url}/{path}", batch_size=8, shuffle=True)
        server.faults += ["busy", "cut", "busy"]
        assert np.array_equal(gather(remote, "image"), gather(local, "image"))
        assert remote.fingerprint() == local.fingerprint()


def test_a_block_shuffle_asks_a_server_for_whole_blocks(tmp_path):
    fl.data.write_shard(tmp_path, digits(200))
    with serving(tmp_path) as server:
        source = fl.data.Shard(f"{server.url}/shard.dat", shuffle="block", block_size=50, block_window=2, readers=1)
        server.requests = 0
        assert np.array_equal(np.sort(gather(source, "label")), np.sort(digits(200).labels()))
        assert server.requests == 4


def test_a_failing_server_is_an_error_and_not_a_bad_record(tmp_path):
    fl.data.write_tar(tmp_path / "a.tar", digits(3))
    with serving(tmp_path) as server:
        with pytest.raises(DataError, match=r"b\.tar does not exist"):
            fl.data.Tar(f"{server.url}/b.tar")
        source = fl.data.Tar(f"{server.url}/a.tar", retries=1, max_bad_records=9)
        server.faults += ["busy"] * 99
        with pytest.raises(DataError, match=r"a\.tar after 2 tries: status 503"):
            gather(source, "label")


@pytest.mark.parametrize("fields", [["image"], ["x", "y"], ["left.eye"]])
def test_a_tar_of_records_without_labels_gives_their_fields_back(tmp_path, fields):
    records = [dict.fromkeys(fields, each["image"]) for each in digits(3)]
    fl.data.write_tar(tmp_path / "tars", records, shard_size=2)
    assert plain(fl.data.Tar(tmp_path / "tars")) == plain(records)


@pytest.mark.parametrize("write", [write for write, _ in FORMATS])
@pytest.mark.parametrize("record", [(np.zeros((2, 2)), 1), {}])
def test_what_is_no_record_is_not_written(tmp_path, write, record):
    with pytest.raises(DataError, match="record 1 must be a dict of one or more fields"):
        write(tmp_path / "out", [digits()[0], record])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("ranges", [True, False])
def test_a_shard_behind_a_url_keeps_its_classes_and_colour_order(tmp_path, ranges):
    source = digits(4)
    source.classes = list("abcd")
    fl.data.write_shard(tmp_path / "s", source, color_order="bgr")
    with serving(tmp_path, ranges) as server:
        remote = fl.data.Shard(f"{server.url}/s")
        assert (plain(remote), remote.classes) == (plain(source), source.classes)
        (tmp_path / "s" / "flowlayers.json").unlink()
        assert fl.data.Shard(f"{server.url}/s").classes is None


def test_downloads_that_differ_only_in_their_query_are_kept_apart(tmp_path):
    with serving(tmp_path, ranges=False) as server:
        for label in (1, 2):
            fl.data.write_tar(tmp_path / "a.tar", [{"label": label}], overwrite=True)
            os.utime(tmp_path / "a.tar", (0, 0))
            assert fl.data.Tar(f"{server.url}/a.tar?part={label}")[0] == {"label": label}


@pytest.mark.parametrize("note", ['"classes": "ab", "color_order": null', '"classes": null, "color_order": "BGR"'])
def test_a_note_that_was_edited_badly_is_refused(tmp_path, note):
    fl.data.write_shard(tmp_path, digits(2))
    (tmp_path / "flowlayers.json").write_text(f'{{"version": 1, {note}}}')
    with pytest.raises(DataError, match=r"flowlayers\.json is damaged"):
        fl.data.Shard(tmp_path)


@pytest.mark.parametrize(("write", "read"), FORMATS)
def test_pillow_images_are_stored_channels_first(tmp_path, write, read):
    write(tmp_path / "out", fl.data.Records([(scene(), 1)]), color_order="bgr")
    assert np.array_equal(read(tmp_path / "out")[0]["image"], np.transpose(scene(), (2, 0, 1)))
