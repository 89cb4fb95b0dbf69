"""Hypothesis makes sound files and damages them. Each must give the right records, or say that something is wrong.

FLOWLAYERS_FUZZ_EXAMPLES=3000 makes a long run. No format here has a checksum on its values, so a record may differ
from what was written if, and only if, the damage lies in that record's own bytes.

Work is capped by counting the bytes read and allocated, and not by a clock.
"""

import contextlib
import functools
import gzip
import io
import logging
import logging.handlers
import os
import struct
import tarfile
import tracemalloc

import lmdb
import numpy as np
import pytest
from hypothesis import event, given, note, settings
from hypothesis import strategies as st

import flowlayers as fl
from flowlayers.data.idx import read_idx
from flowlayers.data.storage import LocalFile
from flowlayers.data.unpacking import Archive
from flowlayers.data.values import encode_datum, encode_record
from flowlayers.errors import DataError
from tests.data.archives import saved, tar_bytes, tuple_bytes, zip_bytes
from tests.data.test_lmdb import ENGINES

fuzz = settings(max_examples=int(os.environ.get("FLOWLAYERS_FUZZ_EXAMPLES", 100)))
MOST_MEMORY = 8 << 20
MOST_READS = 5_000
NUMBERS = [0, 1, 2, 8, 255, 512, 1 << 15, (1 << 16) - 1, 1 << 31, (1 << 32) - 1, 1 << 63, (1 << 64) - 1]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fuzzing")
    fl.data.write_shard(folder / "first", [{"image": np.ones((1, 2, 2), np.uint8)}])
    assert fl.data.Shard(folder / "first")[0]  # so that loading the compiled code counts against no cap
    return folder


@contextlib.contextmanager
def capped():
    """Gives the warnings that are logged within."""
    reads, handler = iter(range(MOST_READS)), logging.handlers.BufferingHandler(1000)

    class Counted(io.BufferedReader):
        def read(self, *length):
            assert next(reads, None) is not None, "it reads on and on"
            return super().read(*length)

    logging.getLogger("flowlayers").addHandler(handler)
    tracemalloc.start()
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(LocalFile, "open", lambda file: Counted(io.FileIO(file.address)))
            yield handler.buffer
        assert tracemalloc.get_traced_memory()[1] < MOST_MEMORY
    finally:
        tracemalloc.stop()
        logging.getLogger("flowlayers").removeHandler(handler)


def damaged(draw, data, places):
    """`data` after a few changes, most of them near `places`; and for each byte, whether it is no longer the same."""
    new = bytearray(data)
    near = st.tuples(st.sampled_from(places), st.sampled_from([0, 0, 0, 1, 2, 4, 6])).map(sum)
    for _ in range(draw(st.integers(0, 3))):
        at = min(draw(near | st.integers(0, len(data) - 1)), len(data) - 1)
        old = int.from_bytes(data[at : at + 8], "little")
        change = draw(
            st.integers(0, 7).map(lambda bit, at=at: bytes([data[at] ^ 1 << bit]))
            | st.binary(min_size=1, max_size=16)
            | st.sampled_from([8, 512, 1024, 4096]).map(bytes)
            | st.sampled_from(NUMBERS).map(lambda number: struct.pack("<Q", number))
            | st.integers(-300, 300).map(lambda step, old=old: struct.pack("<Q", (old + step) % (1 << 64)))
        )
        new[at : at + len(change)] = change
    end = draw(st.integers(0, len(data))) if draw(st.integers(0, 5)) == 0 else len(data)
    changed = np.frombuffer(new, np.uint8)[: len(data)] != np.frombuffer(data, np.uint8)
    changed[end:] = True
    note(f"of {len(data)} bytes, {end} are left; the changes start with {np.flatnonzero(changed)[:20]}")
    return bytes(new[:end]), changed


def read_all(open_source):
    """The good records by key, and whether anything was said to be wrong."""
    records = {}
    with capped() as warnings:
        try:
            source = open_source()
        except DataError:
            event("refused")
            return {}, True
        told = bool(source.damage)
        for index in range(len(source)):
            try:
                record = source[index]
            except DataError:
                told = True
            else:
                records.setdefault(source.key(index), []).append(record)
    event("told" if told or warnings else "silent")
    return records, told or bool(warnings)


keys = st.lists(st.text("abc012_é", min_size=1, max_size=12), min_size=1, max_size=12, unique=True)


@fuzz
@given(keys, st.sampled_from([tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]), st.data())
def test_the_tar_index(folder, keys, format, data):
    stem = "k" if format == tarfile.USTAR_FORMAT else data.draw(st.sampled_from(["k", "long" * 30]))
    sizes = st.sampled_from([1, 511, 512, 513, 1500])
    members = {f"{stem}{key}.{end}": bytes([65 + n]) * data.draw(sizes) for n, key in enumerate(keys) for end in "xy"}
    sound = tar_bytes(members, format, padded=data.draw(st.booleans()), mtime=data.draw(st.sampled_from([0, 0.5])))
    with tarfile.open(fileobj=io.BytesIO(sound)) as archive:
        listed = list(archive)
    corrupted, changed = damaged(data.draw, sound, range(0, len(sound), 512))
    records, told = read_all(lambda: fl.data.Tar(saved(folder / "a.tar", corrupted)))
    # A last member that is all zeros cannot be told from padding, a long name has no checksum, and that of a header
    # is a plain sum, in which two changes can cancel.
    is_blank = not any(corrupted[listed[-1].offset :]) and len(corrupted) > listed[-1].offset
    names_changed = any(changed[each.offset + 512 : each.offset_data - 512].any() for each in listed)
    headers = [slice(each.offset_data - 512, each.offset_data) for each in listed]
    names_changed |= any(changed[at].any() and sum(corrupted[at]) == sum(sound[at]) for at in headers)
    assert not told or changed.any()
    for each in listed:
        key, _, field = each.name.partition(".")
        found = [record[field] for record in records.get(key, ()) if field in record]
        assert found or told or is_blank or names_changed
        if found and not changed[each.offset : each.offset_data + each.size].any() and not names_changed:
            assert found == [members[each.name]]


@fuzz
@given(st.data())
def test_tar_headers_whose_checksums_are_right(folder, data):
    """Damage seldom gets past a checksum, so these headers are wrong from the start."""
    blocks = []
    for _ in range(data.draw(st.integers(1, 6))):
        member = tarfile.TarInfo(data.draw(st.text("ab./_", max_size=8)))
        member.type = data.draw(st.sampled_from([bytes([kind]) for kind in b"00000125LKSxgV7"]))
        member.size = data.draw(st.sampled_from([0, 1, 30, 30, 512, -1, -512, -1024, 1 << 21, 1 << 40, 1 << 80]))
        member.linkname = data.draw(st.text("ab.", max_size=3))
        fields = [b"13 size=-999\n", b"11 size=ab\n", b"12 path=a.b\n", b"22 GNU.sparse.map=1,x\n", b"99999999999 a=\n"]
        fields += [b"22 GNU.sparse.major=1\n22 GNU.sparse.minor=0\n", b"0 a=b\n", b"21 GNU.sparse.size=9\n"]
        body = data.draw(st.sampled_from(fields) | st.binary(max_size=30))
        blocks += [member.tobuf(tarfile.GNU_FORMAT), body.ljust(512, b"\0")][: data.draw(st.integers(1, 2))]
    whole = b"".join(blocks) + bytes(1024)
    records, _ = read_all(lambda: fl.data.Tar(saved(folder / "a.tar", whole)))
    values = [value for found in records.values() for record in found for value in record.values()]
    assert all(value in whole for value in values)


@fuzz
@given(keys, st.sampled_from(["zip", "tar.gz"]), st.data())
def test_compressed_archives(folder, keys, suffix, data):
    members = {f"k{key}.x": key.encode() * 40 for key in keys}
    sound = zip_bytes(members) if suffix == "zip" else gzip.compress(tar_bytes(members), mtime=0)
    places = [at + step for at in range(len(sound)) if sound[at : at + 2] == b"PK" for step in range(0, 46, 2)]
    corrupted, changed = damaged(data.draw, sound, [0, *places])
    records, told = read_all(lambda: Archive(saved(folder / f"a.{suffix}", corrupted)))
    expected = {name[:-2]: [{"x": value}] for name, value in members.items()}
    assert (told and changed.any() and all(expected[key] == records[key] for key in records)) or records == expected


@fuzz
@given(keys, st.sampled_from([encode_record, encode_datum]), st.booleans(), st.data())
def test_shards(folder, keys, encode, alike, data):
    written, tuples = [], []
    for number, key in enumerate(keys):
        size = 24 if alike else data.draw(st.integers(1, 200))
        image = np.resize(data.draw(st.lists(st.sampled_from([0, 0, 0, 0, 8, 65]), min_size=1, max_size=17)), size)
        written.append({"image": image.astype(np.uint8).reshape(1, 1, -1), "label": number})
        tuples.append(tuple_bytes(key.encode(), encode(written[-1])))
    starts = np.cumsum([0, *map(len, tuples)]).tolist()
    lengths = [at for start, key in zip(starts, keys, strict=False) for at in (start, start + 8 + len(key.encode()))]
    corrupted, changed = damaged(data.draw, b"".join(tuples), lengths)
    records, told = read_all(lambda: fl.data.Shard(saved(folder / "shard.dat", corrupted)))
    count = sum(map(len, records.values()))
    # A shard has no count, so it may end after any tuple, and zeros may follow.
    ends_early = not any(corrupted[starts[min(count, len(keys))] :])
    assert count == len(keys) or told or ends_early
    assert not told or changed.any()
    for number, key in enumerate(keys):
        if not changed[starts[number] : starts[number + 1]].any():
            found = [(each["image"].tolist(), each["label"]) for each in records.get(key, ())]
            is_found = (written[number]["image"].tolist(), number) in found
            is_beside_damage = changed[starts[number + 1] : starts[number + 1] + 16].any()
            assert is_found or (told and is_beside_damage)


@functools.cache
def databases(folder):
    """Trees of one to three levels, with overflow pages and freed ones. Each value starts with its key."""
    made = []
    for engine in ENGINES:
        for count, width in ((3, 4), (60, 8), (120, 480)):
            items = {(b"%03d" % n).ljust(width, b"k"): (b"%03d" % n) * (1, 30, 1500)[n % 7 % 3] for n in range(count)}
            path = folder / f"{len(made)}.mdb"
            with lmdb.open(str(path), subdir=False, lock=False, sync=False, **engine) as database:
                for part in (list(items)[::2], list(items)[1::2]):
                    with database.begin(write=True) as transaction:
                        transaction.cursor().putmulti((key, items[key]) for key in part)
            source = fl.data.Lmdb(path, decoder=lambda value: {"value": value})
            made.append((path.read_bytes(), items, source._index.spans[:, 1].tolist()))
    return made


@fuzz
@given(st.data())
def test_lmdb_pages(folder, data):
    sound, items, offsets = databases(folder)[data.draw(st.integers(0, len(databases(folder)) - 1))]
    pages = [page + at for page in range(0, len(sound), 4096) if not sound[page + 7] for at in range(0, 40, 2)]
    metas = [page + at for page in (0, 4096) for at in range(16, 168, 4)]
    nodes = [sound.rfind(key, 0, offset + 1) - 8 for key, offset in zip(items, offsets, strict=True)]
    places = [pages, metas, [at for at in nodes if at > 0]][data.draw(st.integers(0, 2))]
    corrupted, changed = damaged(data.draw, sound, places)
    path = saved(folder / "a.mdb", corrupted)
    records, told = read_all(lambda: fl.data.Lmdb(path, decoder=lambda value: {"value": value}))
    assert told or sum(map(len, records.values())) == len(items)
    assert not told or changed.any()
    for (key, value), offset in zip(items.items(), offsets, strict=True):
        if records and records.get(key.decode()) != [{"value": value}]:
            copies = [
                at
                for at in np.flatnonzero(changed).tolist()
                if key in sound[max(at - len(key) - 8, 0) : at + len(key) + 8]
            ]
            assert copies or changed[offset : offset + len(value)].any()


@fuzz
@given(st.sampled_from([(8, "u1"), (9, "i1"), (11, ">i2"), (12, ">i4"), (13, ">f4"), (14, ">f8")]), st.data())
def test_idx_files(folder, kind, data):
    shape = data.draw(st.lists(st.integers(1, 5), min_size=1, max_size=4))
    header = struct.pack(f">2xBB{len(shape)}I", kind[0], len(shape), *shape)
    sound = header + np.arange(np.prod(shape)).astype(kind[1]).tobytes()
    packing = data.draw(st.sampled_from([None, "before", "after"]))
    before = gzip.compress(sound, mtime=0) if packing == "before" else sound
    corrupted, changed = damaged(data.draw, before, range(len(header)))
    path = saved(folder / "images", gzip.compress(corrupted) if packing == "after" else corrupted)
    with capped():
        try:
            array = np.array(read_idx(path))
        except DataError:
            event("refused")
            assert changed.any()
            return
    stored = sound if packing == "before" else corrupted
    assert struct.pack(f">B{array.ndim}I", array.ndim, *array.shape) + array.tobytes() == stored[3:]
    assert changed[2] or array.dtype == kind[1]
