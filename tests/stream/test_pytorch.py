import runpy
from pathlib import Path

import pytest

import flowlayers as fl
from tests.stream.sources import digits, photo_folder

torch = pytest.importorskip("torch")


def test_pytorch_takes_a_batch_without_copying_and_keeps_it_valid():
    source = digits(400, (3, 32, 32), batch_size=8)
    batches = (source | fl.parsers.Image()).epoch(0)
    array = next(batches)["image"]
    address, tensor = array.ctypes.data, torch.from_numpy(array).contiguous(memory_format=torch.channels_last)
    del array
    assert sum(1 for _ in batches) == 49
    assert (tensor.data_ptr(), tensor[0].tolist()) == (address, source[0]["image"].tolist())


def test_the_example_runs(tmp_path, capsys):
    example = runpy.run_path(str(Path(__file__).parents[2] / "pipelines/feed_pytorch.py"))
    example["main"](str(photo_folder(tmp_path, 10)), 2)
    assert "validation accuracy" in capsys.readouterr().out
