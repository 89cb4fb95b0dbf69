import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

import flowlayers as fl
from flowlayers.wire.binary import mean_bytes


@pytest.fixture
def records():
    random = np.random.default_rng(0)
    return random.integers(0, 256, (10, 3, 8, 7), np.uint8), np.arange(10) % 4


@pytest.fixture
def folder(tmp_path, monkeypatch, records):
    """The working folder. It holds the ten `records` as "lmdb" and as "shard", and their mean."""
    monkeypatch.chdir(tmp_path)
    pairs = [{"image": image, "label": label} for image, label in zip(*records, strict=True)]
    fl.data.write_lmdb("lmdb", pairs)
    fl.data.write_shard("shard", pairs)
    Path("mean.binaryproto").write_bytes(mean_bytes(records[0].mean(0)))
    return tmp_path


@pytest.fixture(scope="session")
def caffe():
    """Runs a function of caffe_peer.py in the Python that has Caffe."""
    python = os.environ.get("FLOWLAYERS_CAFFE_PYTHON")
    if not python:
        pytest.skip("Caffe is not here: set FLOWLAYERS_CAFFE_PYTHON to a Python that can import it")

    def call(function, *arguments):
        command = [python, Path(__file__).with_name("caffe_peer.py"), function, *arguments]
        limits = {"GLOG_minloglevel": "2", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | limits)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return call
