"""What format version 1 stored can be read for ever. The files in version1/ must never be made again.

`flowlayers pack` wrote them from `records()`, as raw BGR, and `positions.json` holds where `streams()` stood after one
batch, with the records and the sum of the images of the next.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import flowlayers as fl
from flowlayers.data.stored_index import StoredIndex
from flowlayers.tools.index import index
from flowlayers.wire.binary import read_mean
from tests.stream.sources import plain

FOLDER = Path(__file__).with_name("version1")
PACKED = {"lmdb": fl.data.Lmdb, "shard": fl.data.Shard, "packed.tar": fl.data.Tar}


def records(**settings):
    images = (np.arange(5 * 3 * 6 * 5) * 7 % 256).astype(np.uint8).reshape(5, 3, 6, 5)
    return fl.data.Arrays({"image": images, "label": np.arange(5) % 2}, classes=["cat", "é"], **settings)


def streams(folder):
    image = fl.parsers.Image(4, crop="padded", padding=1, mirror=True, mean=(1, 2, 3))
    order = {"batch_size": 2, "seed": 3}
    sources = {name: read(folder / name, shuffle=True, **order) for name, read in PACKED.items()}
    sources["blocks"] = records(shuffle="block", block_size=2, block_window=2, **order)
    sources["split"] = records(balanced=True, **order).split(0.2)[0]
    found = {name: source | image | fl.parsers.Label() for name, source in sources.items()}
    others = fl.parsers.Mnist(norm_a=2), fl.parsers.Array("label", shape=(1,)), fl.parsers.Map(abs, field="label")
    return found | {"mix": fl.data.Mix([records(), records()], [1, 2], **order) | others[0] | others[1] | others[2]}


@pytest.mark.parametrize("name", PACKED)
def test_packed_data_opens(name):
    source = PACKED[name](FOLDER / name)
    assert (plain(source), source.classes, source.color_order) == (plain(records()), ["cat", "é"], "bgr")


def test_a_packed_mean_opens():
    expected = np.mean([record["image"] for record in records()], axis=0)[::-1]
    np.testing.assert_allclose(read_mean(FOLDER / "mean.binaryproto"), expected, rtol=1e-6)


@pytest.mark.parametrize("name", PACKED)
def test_packed_data_and_its_positions_survive_indexing(tmp_path, name):
    folder = shutil.copytree(FOLDER, tmp_path / "copy")
    index([str(folder / name)])
    source = PACKED[name](folder / name)
    assert isinstance(source._index, StoredIndex)
    assert (plain(source), source.classes, source.color_order) == (plain(records()), ["cat", "é"], "bgr")
    test_a_position_resumes_at_the_same_batch(name, folder)


@pytest.mark.parametrize("name", [*PACKED, "blocks", "split", "mix"])
def test_a_position_resumes_at_the_same_batch(name, folder=FOLDER):
    saved = json.loads((FOLDER / "positions.json").read_text("utf-8"))[name]
    with streams(folder)[name].run(start=saved["position"]) as batches:
        assert batches.position == saved["position"]
        batch = next(batches)
    assert (batch.step, batch.records.tolist(), batch["image"].sum()) == (1, saved["records"], saved["sum"])
