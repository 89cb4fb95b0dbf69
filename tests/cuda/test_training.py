"""Whole jobs on "cuda": their results, and what a step asks of the driver."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import flowlayers as fl
from flowlayers.backends.cuda.driver import PackedLaunch
from flowlayers.cli import main
from flowlayers.tools.demo import SAMPLE
from flowlayers.tools.jobs import load_job
from flowlayers.training.run_folder import read_metrics
from tests.emulator.running import FLOWLAYERS, ROOT, emulated, emulated_python, read_log, succeeded
from tests.interop.writing import initial_weights
from tests.training import job_file
from tests.training.comparing import CPU, assert_close

L = fl.layers
SOLVER = str(Path(__file__).with_name("toy_solver.prototxt"))
MPIEXEC = Path(sys.executable).with_name("mpiexec")


def training_losses(folder):
    return [line["loss"] for line in read_metrics(folder) if line["phase"] == "train"]


@pytest.mark.parametrize("kind", ["SGD", "Adam"])
def test_a_caffe_solver_on_cuda_matches_the_cpu(kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    images = np.random.default_rng(0).integers(256, size=(5, 1, 3, 3), dtype=np.uint8)
    fl.data.write_lmdb("lmdb", fl.data.Arrays({"image": images, "label": np.arange(5) % 2}))
    for device in ("cpu", "cuda"):
        result = CliRunner().invoke(
            main, ["train", SOLVER, "--set", f"type={kind}", "--device", device, "--out", device, "--log-every", "1"]
        )
        assert f"training on {device}" in result.output and result.exit_code == 0, result.output
    assert len(training_losses(tmp_path / "cpu")) == 3
    assert training_losses(tmp_path / "cuda") == pytest.approx(training_losses(tmp_path / "cpu"), abs=1e-5)


@pytest.mark.parametrize(
    ("solver", "ranks"),
    [("sgd", 1), ("sgd", 2), *((name, 1) for name in ("nesterov", "adagrad", "rmsprop", "adadelta", "adam"))],
)
def test_caffes_recorded_runs_with_a_card_for_each_rank(solver, ranks, shared, tmp_path):
    runs, launcher = shared / "caffe/runs/branches", [MPIEXEC, "-n", ranks] if ranks > 1 else []
    train = [FLOWLAYERS, "train", runs / f"{solver}.prototxt", "--weights", initial_weights(runs, solver, tmp_path)]
    options = ["--device", "cuda", "--log-every", 1, "--out", tmp_path / "run"]
    succeeded(emulated(*launcher, *train, *options, cwd=shared / "caffe", cards="9.0,9.0", log=tmp_path / "log"))
    expected = json.loads((runs / f"{solver}.losses.json").read_text())
    assert training_losses(tmp_path / "run") == pytest.approx(expected, abs=1e-4, rel=0)
    assert sorted(line["context"] for line in read_log(tmp_path / "log") if "context" in line) == list(range(ranks))


def test_two_ranks_each_take_their_own_card_and_follow_the_cpu(tmp_path):
    train = [FLOWLAYERS, "train", job_file.__file__, "--set", "way=hybrid", "--out", tmp_path / "ranks"]
    succeeded(done := emulated(MPIEXEC, "-n", 2, *train, cards="9.0,9.0", log=tmp_path / "log"))
    assert "training on 2 ranks: cuda:0 (emulated sm_90), cuda:1 (emulated sm_90)" in done.stderr
    used = {(line["process"], line.get("card", line.get("context"))) for line in read_log(tmp_path / "log")}
    assert sorted(card for _, card in used) == [0, 1]
    job_file.build().run(tmp_path / "alone", **CPU)
    assert_close(tmp_path / "ranks", tmp_path / "alone")


@pytest.mark.parametrize("precision", ["float32", "tf32"])
def test_lenet_learns_fashion_through_the_uploader_and_graphs(precision, tmp_path, driver_calls):
    built = load_job(str(ROOT / "pipelines" / "lenet.py"), data=str(SAMPLE), settings={"batch_size": 16})
    job = fl.Job(built.net, train=built.train, optimizer=built.optimizer, steps=30, log_every=5)
    before = [driver_calls(name) for name in ("cuGraphLaunch", "cuStreamWaitEvent")]
    job.run(tmp_path / "cuda", device="cuda", precision=precision, quiet=True)
    assert driver_calls("cuGraphLaunch") - before[0] >= 29 and driver_calls("cuStreamWaitEvent") - before[1] >= 60
    job.run(tmp_path / "cpu", **CPU)
    on_gpu, on_cpu = training_losses(tmp_path / "cuda"), training_losses(tmp_path / "cpu")
    assert on_gpu[-1] < 0.6 * on_gpu[0]
    assert on_gpu[:2] == pytest.approx(on_cpu[:2], abs=1e-4 if precision == "float32" else 1e-2)


def small_model():
    x = L.Convolution(6, 3, 2, bias=fl.Parameter(rate=2, decay=0))(fl.Input("x", (3, 7, 7)))
    x = L.Dropout(0.2)(L.PReLU()(L.BatchNorm()(x)))
    return fl.Model(fl.Net(L.SoftmaxLoss()(L.InnerProduct(3)(x), fl.Input("label"))), device="cuda")


BATCH = {"x": np.random.default_rng(0).normal(size=(5, 3, 7, 7)), "label": np.arange(5) % 3}
STARTS = ("cuGraphLaunch", "cuLaunchKernel", "cuMemAlloc", "cuStreamSynchronize")


@pytest.mark.parametrize("optimizer", [fl.optim.SGD(0.1, 0.9), fl.optim.AdamW(weight_decay=0.1)], ids=["SGD", "AdamW"])
def test_learning_is_one_graph_and_an_update_one_kernel(optimizer, driver_calls):
    model = small_model()
    for _ in range(3):
        counts = [[driver_calls(name) for name in STARTS]]
        for call in (lambda: model.learn(BATCH), lambda: model.update(optimizer)):
            call()
            counts.append([driver_calls(name) for name in STARTS])
    assert np.diff(counts, axis=0).tolist() == [[1, 0, 0, 0], [0, 1, 0, 0]]


def test_graphs_and_plain_launches_give_the_same_bits(monkeypatch):
    starts, results, start = [], [], PackedLaunch.start
    monkeypatch.setattr(PackedLaunch, "start", lambda *arguments: (starts.append(graphs), start(*arguments)))
    for graphs in ("1", "0"):
        monkeypatch.setenv("FLOWLAYERS_CUDA_GRAPHS", graphs)
        model = small_model()
        for step in range(6):
            for _ in range(1 + step % 2):
                model.learn(BATCH)
            model.update(fl.optim.Adam(0.01, clip_norm=1))
        results.append((model.take_metrics(), [values.tobytes() for values in model.parameters.values()]))
    assert results[0] == results[1]
    assert starts.count("0") > 2 * starts.count("1")


def test_a_residual_block_uses_the_sectors_that_it_moves_and_has_no_bank_conflicts(tmp_path):
    script = """
    import numpy as np, flowlayers as fl
    L, x = fl.layers, fl.Input("x", (32, 12, 12))
    y = L.ReLU()(L.BatchNorm()(L.Convolution(64, 3, 2, 1, bias=False)(x)))
    y = L.Pooling("max", 2)(L.Add()(y, L.Convolution(64, 3, pad=1)(y)))
    for precision in ("float32", "tf32"):
        model = fl.Model(fl.Net(L.SumLoss()(y)), device="cuda", precision=precision)
        model.learn({"x": np.ones((4, 32, 12, 12))})
        model.update(fl.optim.SGD(0.1, 0.9))
    """
    succeeded(emulated_python(script, log=tmp_path / "log"))
    launches = [line for line in read_log(tmp_path / "log") if "kernel" in line]
    assert sum(line["shared_requests"] > 100 for line in launches) > 10
    for line in launches:
        assert line["loaded"] <= 1.25 * line["loads_need"] and not line["bank_conflicts"], line
