"""Starts commands under the emulator. A fault ends a process's use of the GPU, so tests of faults need their own."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

RUN = Path(__file__).with_name("run")
ROOT = RUN.parents[2]
FLOWLAYERS = Path(sys.executable).with_name("flowlayers")
FAULT_STATUS = 70


def emulated(*command, cwd=ROOT, dry=False, environment=None, **settings):
    """`settings` are the emulator's, as in cards="7.0"."""
    variables = {f"EMULATOR_{name.upper()}": str(value) for name, value in settings.items()}
    return subprocess.run(
        [RUN, *(["--dry"] if dry else []), *map(str, command)],
        cwd=cwd,
        env=os.environ | variables | (environment or {}),
        capture_output=True,
        text=True,
        timeout=900,
        check=False,
    )


def emulated_python(script, **options):
    return emulated(sys.executable, "-c", textwrap.dedent(script), **options)


def succeeded(done):
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def read_log(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]
