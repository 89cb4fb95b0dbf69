"""Sources and streams can go to other processes; a run stays with the one that started it."""

import json
import pickle

import numpy as np
import pytest

import flowlayers as fl
from flowlayers.errors import SettingError
from tests.stream.forking import in_a_fork
from tests.stream.sources import Numbers, digits, gather


@pytest.mark.parametrize(
    ("write", "read"),
    [(fl.data.write_lmdb, fl.data.Lmdb), (fl.data.write_shard, fl.data.Shard), (fl.data.write_tar, fl.data.Tar)],
)
def test_a_stream_that_has_run_survives_fork_and_pickle(tmp_path, write, read):
    write(tmp_path / "data", digits(40, (3, 48, 48)))
    stream = read(tmp_path / "data", batch_size=16, shuffle=True).split(0.2)[0] | fl.parsers.Image(40, crop="random")

    def images(stream):
        return np.concatenate([batch["image"] for batch in stream.epoch(0)])

    expected = images(stream)
    assert np.array_equal(images(pickle.loads(pickle.dumps(stream))), expected)
    assert np.array_equal(in_a_fork(lambda: images(stream)), expected)


def test_a_forked_child_cannot_use_an_open_run_or_harm_it(tmp_path):
    stream = Numbers(40, batch_size=2) | fl.Prefetch()
    with stream.run(trace=tmp_path / "trace.json") as batches:
        numbers = next(batches)["n"].tolist()
        error = in_a_fork(lambda: next(batches))
        assert isinstance(error, SettingError) and "before the process forked" in str(error)
        assert in_a_fork(batches.close) is None
        assert in_a_fork(lambda: next(stream.run(start=batches.position))["n"].tolist()) == [2, 3]
        numbers += [number for batch in batches for number in batch["n"].tolist()]
    assert numbers == gather(Numbers(40), "n").tolist()
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
