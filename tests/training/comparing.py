import numpy as np
import pytest

import flowlayers as fl
from flowlayers.training.run_folder import read_metrics

CPU = {"device": "cpu", "threads": 1, "quiet": True}


def timeless(folder):
    return [{key: value for key, value in line.items() if key != "seconds"} for line in read_metrics(folder)]


def assert_same_bits(folder, expected):
    assert timeless(folder) == timeless(expected)
    assert (folder / "model.safetensors").read_bytes() == (expected / "model.safetensors").read_bytes()


def assert_close(folder, expected):
    assert timeless(folder) == [pytest.approx(line, abs=1e-4) for line in timeless(expected)]
    found = fl.load(folder, device="cpu").parameters
    for name, values in fl.load(expected, device="cpu").parameters.items():
        np.testing.assert_allclose(found[name], values, rtol=0, atol=1e-4, equal_nan=False, err_msg=name)
