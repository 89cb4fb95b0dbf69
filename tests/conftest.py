import os
import signal
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# With NUMBA_ENABLE_CUDASIM=0 the same tests run on a real GPU.
os.environ.setdefault("NUMBA_ENABLE_CUDASIM", "1")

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
def simulator():
    """The simulator polls its threads while it holds the GIL, so it is far quicker when threads take short turns."""
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(usual)
