import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import flowlayers
from flowlayers.backends.opening import open_device
from flowlayers.errors import SettingError

ROOT = Path(__file__).resolve().parents[2]


def python(*arguments, cwd=ROOT, **environment):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.mark.parametrize(("name", "threads"), [("gpu", None), ("cuda:x", None), ("cpu", 0)])
def test_impossible_devices_are_refused(name, threads):
    with pytest.raises(SettingError, match="expects"):
        open_device(name, threads)


def test_the_kernel_cache_is_hit_by_new_shapes_and_dropped_when_a_helper_changes(tmp_path):
    shutil.copytree(
        Path(flowlayers.__file__).parent, tmp_path / "flowlayers", ignore=shutil.ignore_patterns("__pycache__")
    )
    shutil.copy(Path(__file__).with_name("running.py"), tmp_path)
    script = (
        "import logging, sys, numpy as np, running\n"
        "logging.basicConfig(level='INFO', stream=sys.stdout)\n"
        "print(running.run(lambda x: -x, np.ones(int(sys.argv[1])))[0])"
    )
    assert "compiling" in python("-c", script, 5, cwd=tmp_path)
    assert python("-c", script, 99, cwd=tmp_path) == "-1.0\n"
    helper = tmp_path / "flowlayers" / "backends" / "llvm.py"
    helper.write_text(helper.read_text("utf-8").replace('"subtract", -0.0 if', '"subtract", 8.0 if'), "utf-8")
    assert python("-c", script, 5, cwd=tmp_path).endswith("\n7.0\n")


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="narrows an x86 CPU")
def test_products_are_right_on_a_cpu_with_narrower_vectors():
    test = "tests/compiler/test_products.py::test_matrix_products"
    assert "1 passed" in python("-m", "pytest", "-q", test, NUMBA_CPU_NAME="x86-64", NUMBA_CPU_FEATURES="")


@pytest.mark.parametrize("vectors", ["16,32", "4,32"], ids=["AVX-512", "NEON"])
def test_kernels_are_right_with_the_wider_or_narrower_tiles_of_other_processors(vectors):
    tests = ["tests/compiler/test_products.py", "tests/compiler/test_cpu_kernels.py", "tests/compiler/test_chains.py"]
    assert " passed" in python(
        "-m", "pytest", "-q", *tests, "-k", "not cuda and not numpy", FLOWLAYERS_TEST_VECTORS=vectors
    )
    script = "from flowlayers.backends.cpu.vectors import LANES, REGISTERS; print(f'{LANES},{REGISTERS}')"
    assert python("-c", script, FLOWLAYERS_TEST_VECTORS=vectors).strip() == vectors
