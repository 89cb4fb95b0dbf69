"""Going on from a .solverstate."""

from pathlib import Path

import numpy as np
import pytest

from flowlayers.errors import ModelFileError, SettingError
from flowlayers.interop.caffe.caffemodel import read_caffemodel
from flowlayers.training.run_folder import read_metrics
from flowlayers.wire.binary import CaffeSolverState, packed
from tests.interop.writing import classify, close, command, conv, data, dense, layer, losses, run, solver

MOMENTUM = 'base_lr: 0.01 momentum: 0.9 lr_policy: "step" gamma: 0.5 stepsize: 3'
TYPES = {
    "SGD": "momentum: 0.9",
    "Nesterov": "momentum: 0.9 snapshot_format: HDF5",
    "AdaGrad": "delta: 1e-3",
    "RMSProp": "delta: 1e-3",
    "AdaDelta": "momentum: 0.9 delta: 1e-3",
    "Adam": "momentum: 0.8 delta: 1e-3",
}


def write_state(history, iteration=2, name="state.solverstate"):
    state = CaffeSolverState(iter=iteration, learned_net=b"elsewhere/solver_iter_2.caffemodel")
    for values in history:
        state.history.add(shape={"dim": values.shape}, data=packed(values))
    Path("run", name).write_bytes(state.SerializeToString())
    return f"run/{name}"


@pytest.fixture
def velocities(folder):
    """Runs four steps of whole batches. With momentum, the history is what the last step took off the weights."""
    run(solver(data(batch=10), classify("data"), more=f"{MOMENTUM} snapshot: 1"))
    before, after = (read_caffemodel(Path(f"run/solver_iter_{step}.caffemodel"))["ip"] for step in (1, 2))
    return [before[number] - after[number] for number in (0, 1)]


@pytest.mark.parametrize("more", [[], ["--ranks", "2"]])
def test_a_run_goes_on_with_its_step_rate_and_momentum(velocities, more):
    done = command("train", "solver.prototxt", "--weights", write_state(velocities), "--out", "second", *more)
    assert done.exit_code == 0, done.output
    assert [(line["step"], line["rate"]) for line in read_metrics(Path("second"))] == [(3, 0.01), (4, 0.005)]
    assert not Path("second/solver_iter_2.caffemodel").exists()
    first, second = (read_caffemodel(Path(run, "solver_iter_4.caffemodel"))["ip"] for run in ("run", "second"))
    close(second[0], first[0], 1e-6)


def test_adam_corrects_its_moments_for_the_states_iteration(velocities):
    state = write_state([0 * values for values in velocities * 2])
    model, _ = run("solver.prototxt", "second", weights=state, settings={"type": "Adam", "max_iter": 3})
    moved = model.parameters["ip.bias"] - read_caffemodel(Path("run/solver_iter_2.caffemodel"))["ip"][1]
    close(abs(moved), np.full(4, 0.01 * 0.1 / (1 - 0.9**3) * np.sqrt((1 - 0.999**3) / 0.001)), 1e-6)


def test_a_state_that_does_not_fit_is_refused(velocities):
    def refused(error, message, *arguments, **options):
        with pytest.raises(error, match=message):
            run("solver.prototxt", "second", weights=write_state(*arguments), **options)

    refused(ModelFileError, "has 2 history blobs, but Adam needs 4", velocities, settings={"type": "Adam"})
    refused(ModelFileError, "for another type of solver", velocities, settings={"type": "AdaGrad"})
    refused(ModelFileError, r"blob 0 of ip is \(4, 168\), but its history is \(4,\)", velocities[::-1])
    refused(ModelFileError, "is not finite", [values * np.nan for values in velocities])
    refused(SettingError, "is at iteration 4, and the job ends at 4", velocities, 4)
    Path("run/solver_iter_2.caffemodel").unlink()
    refused(ModelFileError, "'elsewhere/solver_iter_2.caffemodel', which does not exist", velocities)
    Path("cut.solverstate").write_bytes(Path(write_state(velocities)).read_bytes()[:99])
    with pytest.raises(ModelFileError, match="is truncated or damaged"):
        run("solver.prototxt", "second", weights="cut.solverstate")


@pytest.mark.parametrize("kind", TYPES)
def test_each_solver_goes_on_from_caffes_own_state_as_caffe_does(kind, caffe, folder):
    shared = 'param { name: "w" } param { lr_mult: 2 }'
    layers = [
        data(),
        conv("a", "data", more="param { lr_mult: 1 } param { lr_mult: 0 }"),
        layer("bn", "BatchNorm", "a", "a"),
        dense("unused", "a", 3) + layer("hush", "Silence", "unused", ""),
        dense("b", "a", more=shared) + layer("tanh", "TanH", "a") + dense("c", "tanh", more=shared),
        layer("sum", "Eltwise", "b c"),
        classify("sum"),
    ]
    rates = 'base_lr: 0.01 lr_policy: "multistep" gamma: 0.5 stepvalue: [2, 4] weight_decay: 0.01'
    path = solver(*layers, more=f'type: "{kind}" {TYPES[kind]} {rates} snapshot_prefix: "theirs"', steps=6)
    suffix = ".h5" if "HDF5" in TYPES[kind] else ""
    state = f"theirs_iter_3.solverstate{suffix}"
    expected = caffe("resume", path, "3", state)
    model, lines = run(path, weights=state)
    close(losses(lines), expected)
    close(model.parameters["b.weight"], read_caffemodel(Path("final.caffemodel"))["b"][0])
