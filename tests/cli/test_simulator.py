import numpy as np
import pytest
from click.testing import CliRunner

import flowlayers as fl
from flowlayers.cli import main
from flowlayers.training.runs.journal import read_metrics

NET = """
layer { name: "data" type: "Data" top: "data" top: "label" transform_param { scale: 0.004 }
        data_param { source: "lmdb" backend: LMDB batch_size: 2 } }
layer { name: "conv" type: "Convolution" bottom: "data" top: "conv"
        convolution_param { num_output: 2 kernel_size: 2 weight_filler { type: "xavier" } } }
layer { name: "pool" type: "Pooling" bottom: "conv" top: "pool" pooling_param { pool: MAX kernel_size: 2 } }
layer { name: "loss" type: "SoftmaxWithLoss" bottom: "pool" bottom: "label" top: "loss" }
"""


@pytest.mark.parametrize("kind", ["SGD", "Adam"])
def test_a_caffe_solver_on_cuda_matches_the_cpu(kind, tmp_path, monkeypatch, simulator):
    monkeypatch.chdir(tmp_path)
    images = np.random.default_rng(0).integers(256, size=(5, 1, 3, 3), dtype=np.uint8)
    fl.data.write_lmdb("lmdb", fl.data.Arrays({"image": images, "label": np.arange(5) % 2}))
    settings = f'type: "{kind}" base_lr: 0.1 momentum: 0.9 lr_policy: "fixed" max_iter: 3 iter_size: 2'
    (tmp_path / "solver.prototxt").write_text(f"{settings} net_param {{ {NET} }}")
    losses = []
    for device in ("cpu", "cuda"):
        result = CliRunner().invoke(
            main, ["train", "solver.prototxt", "--device", device, "--out", device, "--log-every", "1"]
        )
        assert f"training on {device}" in result.output and result.exit_code == 0, result.output
        losses.append([line["loss"] for line in read_metrics(tmp_path / device)])
    assert len(losses[0]) == 3
    assert losses[1] == pytest.approx(losses[0], abs=1e-5)
