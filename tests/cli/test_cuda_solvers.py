from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import flowlayers as fl
from flowlayers.cli import main
from flowlayers.training.runs.journal import read_metrics

SOLVER = str(Path(__file__).resolve().parents[2] / "bench" / "training" / "toy_solver.prototxt")


@pytest.mark.parametrize("kind", ["SGD", "Adam"])
def test_a_caffe_solver_on_cuda_matches_the_cpu(kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    images = np.random.default_rng(0).integers(256, size=(5, 1, 3, 3), dtype=np.uint8)
    fl.data.write_lmdb("lmdb", fl.data.Arrays({"image": images, "label": np.arange(5) % 2}))
    losses = []
    for device in ("cpu", "cuda"):
        result = CliRunner().invoke(
            main, ["train", SOLVER, "--set", f"type={kind}", "--device", device, "--out", device, "--log-every", "1"]
        )
        assert f"training on {device}" in result.output and result.exit_code == 0, result.output
        losses.append([line["loss"] for line in read_metrics(tmp_path / device)])
    assert len(losses[0]) == 3
    assert losses[1] == pytest.approx(losses[0], abs=1e-5)
