"""Installs flowlayers as a user would, from a wheel and from git, and runs the demo in each. `make installs` runs it.

Each goes into a clean venv outside the checkout. The wheel is built from the working tree, by way of an sdist; the git
installation is of the last commit. The two run side by side, since most of the time goes on compiling kernels.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
LEAST_ACCURACY = 80
ENVIRONMENT = {
    name: value for name, value in os.environ.items() if not name.startswith(("PYTHONPATH", "NUMBA_", "FLOWLAYERS_"))
}


def require(condition, message):
    if not condition:
        raise SystemExit(message)


def run(*command, cwd, status=0):
    """What the command prints, if it ends with `status`."""
    done = subprocess.run(command, cwd=cwd, env=ENVIRONMENT, capture_output=True, text=True, check=False)
    said = done.stdout + done.stderr
    require(done.returncode == status, f"{' '.join(map(str, command))} gave status {done.returncode}:\n{said[-4000:]}")
    return said


def new_venv(folder):
    run(sys.executable, "-m", "venv", folder, cwd=folder.parent)
    return folder / "bin"


def wheel(folder):
    """Built from a copy, so that nothing stale from an earlier build gets in, and the checkout stays clean."""
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (folder / "source" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / "source" / name)
    tools = new_venv(folder / "builder")
    run(tools / "pip", "install", "build", cwd=folder)
    run(tools / "python", "-m", "build", "--outdir", "dist", "source", cwd=folder)
    (built,) = (folder / "dist").glob("*.whl")
    return built


def git(folder):
    return f"git+{ROOT.as_uri()}@{run('git', 'rev-parse', 'HEAD', cwd=ROOT).strip()}"


def check(make_requirement):
    start = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="flowlayers-install-") as name:
        folder = Path(name).resolve()
        programs, work = new_venv(folder / "venv"), folder / "work"
        work.mkdir()
        run(programs / "pip", "install", "--no-compile", make_requirement(folder), cwd=work)

        found = run(programs / "python", "-c", "from flowlayers import *; print(errors.__file__)", cwd=work)
        package = Path(found.strip()).parent
        require(package.is_relative_to(folder / "venv"), f"flowlayers was imported from {package}")
        require((package / "py.typed").is_file(), "py.typed was not installed")

        said = run(programs / "flowlayers", "demo", "--out", "run", cwd=work)
        accuracy = re.search(r"Test accuracy ([\d.]+)%", said)
        require(accuracy and float(accuracy[1]) >= LEAST_ACCURACY, f"the demo missed {LEAST_ACCURACY}%:\n{said}")

        for extra, arguments in {
            "onnx": ("convert", "run", "model.onnx"),
            "hdf5": ("convert", "run", "model.h5"),
            "cuda": ("predict", "run", "run/data/ankle-boot.png", "--device", "cuda"),
            "remote": ("inspect", "http:///no-host.tar"),
        }.items():
            said = run(programs / "flowlayers", *arguments, cwd=work, status=1)
            named = f"pip install '.[{extra}]'" in said and "Traceback" not in said
            require(named, f"the missing extra {extra} is not named with its command:\n{said}")
    return f"{make_requirement.__name__}: test accuracy {accuracy[1]}%, in {time.monotonic() - start:.0f} s"


if __name__ == "__main__":
    with ThreadPoolExecutor() as pool:
        for line in pool.map(check, (wheel, git)):
            print(line)
