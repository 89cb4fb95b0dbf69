"""Builds the stand-in driver if its source has changed. As a script, it prints the folder that holds it."""

import ctypes
import fcntl
import hashlib
import importlib.util
import os
import platform
import subprocess
import sys
import sysconfig
from pathlib import Path

HERE = Path(__file__).resolve().parent
BUILT = HERE.parents[1] / "build" / "emulator"
FLAGS = ["-std=c++20", "-O2", "-ftree-vectorize", "-ffp-contract=off", "-fno-math-errno", "-fwrapv"]
FLAGS += ["-fno-strict-aliasing", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-Wl,-Bsymbolic"]
FLAGS += ["-march=x86-64-v3"] if platform.machine() == "x86_64" else []


def library():
    sources = b"".join(path.read_bytes() for path in sorted(HERE.glob("*.[ch]pp")))
    folder = BUILT / hashlib.sha256(sources + repr(FLAGS).encode()).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "libcuda.so.1"
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            headers = Path(sysconfig.get_path("purelib"), "nvidia", "cu13", "include")
            if not (headers / "cuda.h").exists():
                sys.exit(f"the emulator needs the `cuda` extra, and {sys.executable} lacks it")
            compiler = os.environ.get("CXX", "g++")
            subprocess.run([compiler, *FLAGS, f"-I{headers}", HERE / "driver.cpp", "-o", folder / "draft"], check=True)
            (folder / "draft").replace(path)
    return path


def load():
    """Makes the emulator this process's CUDA driver, as `run` does for a whole command."""
    spec = importlib.util.spec_from_file_location("emulator_site", HERE / "site" / "sitecustomize.py")
    spec.loader.exec_module(importlib.util.module_from_spec(spec))
    os.environ.setdefault("FLOWLAYERS_CACHE", str(BUILT / "cache"))
    ctypes.CDLL(library(), ctypes.RTLD_GLOBAL)


if __name__ == "__main__":
    print(library().parent)
