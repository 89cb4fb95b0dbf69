import ctypes
import os
import signal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from flowlayers.backends import cuda
from tests.emulator import build

# "cuda" is the emulator, in this process alone. With NUMBA_ENABLE_CUDASIM=0 it is whatever GPU the machine has.
if "NUMBA_ENABLE_CUDASIM" not in os.environ:
    build.load()

# A test that names no device is about the CPU. What "auto" does with a GPU is tested in processes of their own.
cuda.usable_gpu = lambda turn, precision: None

# Started in the background, a process ignores SIGINT, and so do its children. The tests of Ctrl-C need it.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    """The reference data that is kept beside the repository."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("../shared/data is not here")
    return folder


@pytest.fixture
def driver_calls():
    """driver_calls(name) says how often a function of the CUDA driver has been called so far."""
    if not hasattr(driver := ctypes.CDLL("libcuda.so.1"), "emulator_calls"):
        pytest.skip("only the emulator counts calls")
    return lambda name: driver.emulator_calls(name.encode())
