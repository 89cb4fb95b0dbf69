"""What a user sees with a card, a driver or an install that cannot be used."""

import sys
from importlib import metadata

import pytest

from flowlayers.backends import cuda
from flowlayers.backends.opening import open_device
from flowlayers.errors import DeviceError, SettingError
from tests.emulator.running import emulated, emulated_python, succeeded

OPENING = """
from flowlayers.errors import DeviceError
from flowlayers.backends.opening import open_device
print(open_device("auto", 1, precision="PRECISION"), open_device("auto", 1, precision="PRECISION"), sep="\\n")
try:
    open_device("cuda", precision="PRECISION")
except DeviceError as error:
    print(error)
"""


def opening(before="", precision="float32", **settings):
    done = emulated_python(before + OPENING.replace("PRECISION", precision), **settings)
    return succeeded(done).splitlines(), done.stderr.splitlines()


# As with a cuda-bindings that is too old for cuda-core.
BROKEN_INSTALL = """
import sys
class Broken:
    def find_spec(self, name, *_):
        if name == "cuda.core":
            raise ImportError("cuda.core requires cuda-bindings >= 99.\\nUpgrade it.")
sys.meta_path.insert(0, Broken())
"""


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"cards": "7.0"}, "compute capability 7.0, and the kernels need 7.5"),
        ({"cards": "9.0:busy"}, "it is busy"),
        ({"driver": 12080}, "needs release 580"),
        ({"mib": 0}, "too little free memory"),
        ({"before": BROKEN_INSTALL}, "do not work together (cuda.core requires cuda-bindings >= 99."),
        ({"wrong": "shfl"}, "self-check: a sum differs"),
        ({"wrong": "fma"}, "self-check: an elementwise formula differs"),
        ({"wrong": "mma", "precision": "tf32"}, "self-check: a matrix product differs"),
    ],
    ids=["old card", "busy", "old driver", "full", "broken install", "bad sums", "bad maps", "bad tensor cores"],
)
def test_auto_takes_the_cpu_and_says_why_in_one_line_while_cuda_refuses(settings, reason):
    printed, warned = opening(**settings)
    assert printed[:2] == ["cpu (1 thread)"] * 2 and reason in printed[2]
    assert len(warned) == 1 and warned[0].startswith("using the CPU, because") and reason in warned[0]


def test_with_no_gpu_auto_says_nothing():
    printed, warned = opening(cards="")
    assert printed[0] == "cpu (1 thread)" and "found no GPU" in printed[2] and not warned


@pytest.mark.parametrize(("card", "name"), [("9.0", "sm_90, tf32"), ("7.5", "sm_75, which lacks tf32")])
def test_auto_takes_a_card_that_works_and_says_what_it_computes_in(card, name):
    assert opening(cards=card, precision="tf32") == ([f"cuda:0 (emulated {name})"] * 2, [])


def test_cards_of_two_kinds_work_side_by_side_and_a_busy_one_is_left_alone():
    script = """
    import pickle, numpy as np, flowlayers as fl
    net, batch = fl.Net(fl.layers.InnerProduct(3, name="y")(fl.Input("x", (4,)))), {"x": np.ones((2, 4))}
    first, second = (fl.Model(net, device=name) for name in ("cuda:1", "cuda:2"))
    copy, uploaded = pickle.loads(pickle.dumps(second)), first.device.uploader({"x"}, 1)(batch)
    print(copy.device, len({model.forward(uploaded)["y"].tobytes() for model in (first, second, copy, first)}))
    """
    assert succeeded(emulated_python(script, cards="9.0:busy,8.0,9.0")) == "cuda:2 (emulated sm_90) 1\n"


def test_too_little_memory_is_explained_and_the_card_stays_usable():
    script = """
    import numpy as np, flowlayers as fl
    model = fl.Model(fl.Net(fl.layers.ReLU(name="y")(fl.Input("x", (2**18,)))), device="cuda")
    try:
        model.forward({"x": np.ones((8, 2**18))}, phase="test")
    except fl.errors.DeviceError as error:
        print(error)
    for _ in range(10):  # The memory of a model that is gone is free again.
        fl.Model(model.net, device="cuda").forward({"x": np.ones((1, 2**18))}, phase="test")
    """
    said = succeeded(emulated_python(script, mib=6))
    assert "too little free memory for 16 MiB more; use a smaller batch" in said


def test_a_second_process_compiles_nothing(tmp_path):
    script = """
    import logging, numpy as np, flowlayers as fl
    logging.basicConfig(level="INFO")
    model = fl.Model(fl.Net(fl.layers.SumLoss()(fl.layers.InnerProduct(3)(fl.Input("x", (4,))))), device="cuda")
    model.learn({"x": np.ones((2, 4))})
    model.update(fl.optim.SGD(0.1))
    """
    first, second = (emulated_python(script, environment={"FLOWLAYERS_CACHE": str(tmp_path)}) for _ in range(2))
    assert succeeded(first) == succeeded(second) == ""
    assert "compiling kernels for this GPU" in first.stderr and "compiling" not in second.stderr
    for path in (tmp_path / "cuda").iterdir():  # As after a full disk or a careless copy.
        path.write_bytes(path.read_bytes()[:2000])
    third = emulated_python(script, environment={"FLOWLAYERS_CACHE": str(tmp_path)})
    assert succeeded(third) == "" and "compiling kernels for this GPU" in third.stderr


def test_a_newer_numpy_is_explained(monkeypatch):
    versions = {"numba-cuda": "0.30.4", "numpy": "2.5.0", "cuda-bindings": "13.5.1"}
    monkeypatch.setattr(metadata, "version", versions.get)
    with pytest.raises(DeviceError, match=r"numpy<2\.5"):
        cuda._check_packages(13)


def test_impossible_cards_and_precisions_are_refused():
    with pytest.raises(DeviceError, match="cuda:99: GPUs are numbered from 0"):
        open_device("cuda:99")
    with pytest.raises(SettingError, match="precision: expects float32 or tf32, but got 'half'"):
        open_device("cpu", precision="half")


def test_numbas_simulator_still_checks_layers_and_trains():
    """It is what a user with no GPU has. These tests run in it, with a GPU in sight that "auto" must not take."""
    tests = ["tests/layers/test_every_layer.py", "tests/cuda/test_training.py", "-k"]
    tests.append("Convolution or Pooling or BatchNorm or InnerProduct or Dropout or a_caffe_solver")
    done = emulated("env", "NUMBA_ENABLE_CUDASIM=1", sys.executable, "-m", "pytest", "-q", *tests)
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout[-3000:]
    printed, warned = opening("import os; os.environ['NUMBA_ENABLE_CUDASIM'] = '1'")
    assert (printed, warned) == (["cpu (1 thread)"] * 2, [])
