"""An exported file is right at every batch size, or else it takes only one and says so."""

import math

import numpy as np
import onnx
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException

import flowlayers as fl
from flowlayers import layers as L
from tests.interop.onnx_running import check_any_batch, compare, exported, layer_of, model_of, operators
from tests.interop.writing import CPU, noise


def with_last_record_doubled(x):
    x = x.copy()
    x[-1, 1:] = 2 * x[-1, 1:]
    x[::2] += 1
    return x


def by_record(x):
    return np.arange(len(x))[:, None, None]


FREE = {
    "merged with another axis": lambda x: np.tanh(x.reshape(-1, 3)).reshape(len(x), 2, -1),
    "flattened": lambda x: x.ravel(),
    "moved last": lambda x: x.T.reshape(3, -1),
    "reshaped to a shape that it has at one size": lambda x: x[:, :, 0].reshape(4, -1),
    "pairs of records": lambda x: (x[:, None] - x[None]).reshape(-1, 12),
    "similarities": lambda x: x[:, 0] @ x[:, 1].T,
    "a product over the batch": lambda x: np.einsum("nij,nkj->ik", x, x) / len(x),
    "a broadcast product": lambda x: x[:1].mT @ x,
    "all but the first": lambda x: x[1:] - x[:-1],
    "the last": lambda x: x - x[-1],
    "every third": lambda x: x[1::3] * 2,
    "reversed": lambda x: x[::-1, ::-2],
    "the first half": lambda x: x[: len(x) // 2].reshape(-1),
    "the second half": lambda x: x[len(x) // 2 :].sum(0),
    "the first four": lambda x: x[:4].mean(0),
    "the first twenty": lambda x: x[:20],
    "the last ten": lambda x: x[-10:],
    "all but five": lambda x: x[5:],
    "rolled": lambda x: np.roll(x, 1, 0),
    "joined": lambda x: np.concatenate([x, x[:1], -x]),
    "repeated": lambda x: x.repeat(3, 0),
    "padded": lambda x: np.pad(x, [(1, len(x)), (0, 0), (0, 1)]),
    "padded with ones": lambda x: np.pad(x, 1, constant_values=1),
    "assigned to": with_last_record_doubled,
    "centred": lambda x: x - x.mean(0),
    "centred and pooled": lambda x: L.Pooling("max", 2).forward(None, (x - x.mean(0))[:, None]),
    "its largest": lambda x: x.max(0) + x.argmax(0),
    "divided by it": lambda x: x / len(x),
    "times its inverse": lambda x: x * np.float32(0.3 / len(x)),
    "times its root": lambda x: x * math.sqrt(len(x)) - len(x) ** -0.5,
    "plus its logarithm": lambda x: x + math.log(len(x)),
    "times a ratio": lambda x: x * (len(x) / (len(x) + 1)),
    "as a whole number": lambda x: x.argmax(1) * len(x) + x.size,
    "in a table": lambda x: x * np.array([1, len(x), 2.5 * len(x)]),
    "numbered": lambda x: x + by_record(x),
    "numbered in whole numbers": lambda x: x.argmax(1, keepdims=True) + 4 * by_record(x),
    "a ramp": lambda x: x * np.linspace(1, 2, len(x) + 1)[1:, None, None] - by_record(x) / len(x),
    "numbered by element": lambda x: x.T + np.arange(x.size).reshape(x.shape[::-1]),
    "a constant of its shape": lambda x: np.concatenate([np.ones(x.shape) * [1, 2, 3], np.zeros_like(x), x], 1),
    "an index for each record": lambda x: x[np.arange(len(x)), x[:, :, 0].argmax(1)],
    "constant indices": lambda x: x[np.arange(len(x))[::-1], 1],
    "computed indices": lambda x: x[x.sum(2).argmax(0)],
    "a diagonal": lambda x: np.where(np.eye(len(x), dtype=bool), -1, x[:, 0] @ x[:, 0].T),
    "a running sum": lambda x: x.cumsum(0),
}
FIXED = {
    "a loop over the records": (lambda x: np.stack([row * k for k, row in enumerate(x)]), "takes other steps at each"),
    "a special case for one": (lambda x: x if len(x) == 1 else x - x.mean(0), "other steps at a batch size of 1"),
    "a special case for many": (lambda x: np.tanh(x) if len(x) > 5000 else x, "other steps at a batch size of 999999"),
    "a factor that jumps": (lambda x: x * (2.0 if len(x) > 500 else 3.0), "no formula"),
    "a wave": (lambda x: x + np.sin(by_record(x)), "no formula"),
    "a power of two": (lambda x: x * 0.5 ** len(x), "no formula"),
    "a size of its own": (lambda x: x.reshape(6, 6), "refuses other batch sizes"),
}


@pytest.mark.parametrize("name", FREE)
def test_a_layer_may_use_the_batch_size(name, tmp_path, caplog):
    check_any_batch(model_of(FREE[name]), tmp_path / "net.onnx")
    assert not caplog.records


@pytest.mark.parametrize("name", FIXED)
def test_where_no_formula_holds_the_batch_size_is_fixed_and_the_layer_is_named(name, tmp_path, caplog):
    (function, reason), path = FIXED[name], tmp_path / "net.onnx"
    model = model_of(function, batch_size=3)
    runtime = exported(model, path)
    for note in (caplog.text, onnx.load(path).doc_string):
        assert "the batch size is fixed at 3, since own (Own) " in note
        assert reason in note
    compare(runtime, model, {"x": noise(3, 4, 3)})
    with pytest.raises(InvalidArgument, match="Got: 4 Expected: 3"):
        runtime.run(None, {"x": noise(4, 4, 3)})


def test_a_bound_that_only_a_large_batch_reaches_is_kept(tmp_path):
    check_any_batch(model_of(lambda x: x[:5000], (1,)), tmp_path / "net.onnx", (4999, 5001))


def test_a_layer_that_refuses_one_record_exports_for_more(tmp_path):
    model = model_of(lambda x: x.var(0) * (len(x) / (len(x) - 1)), batch_size=2)
    check_any_batch(model, tmp_path / "net.onnx", (2, 9, 37))


def test_sizes_pass_from_layer_to_layer(tmp_path):
    rows = L.InnerProduct(5)(L.Flatten(0, 1)(fl.Input("x", (4, 3))))
    kept = layer_of(lambda x: x[1::3] / len(x))(rows)
    runtime = check_any_batch(fl.Model(fl.Net(L.Softmax(0)(kept)), **CPU), tmp_path / "net.onnx")
    assert runtime.get_outputs()[0].shape[1] == 5


def test_a_net_of_pairs_takes_any_even_batch_and_refuses_an_odd_one(tmp_path):
    halves = L.Slice(2, axis=0)(fl.Input("x", (4, 3), batch_size=2))
    runtime = check_any_batch(fl.Model(fl.Net(L.Subtract()(*halves)), **CPU), tmp_path / "net.onnx", (2, 14, 38))
    with pytest.raises((Fail, RuntimeException), match="needs a multiple of 2 records"):
        runtime.run(None, {"x": noise(5, 4, 3)})


def test_a_usual_net_computes_no_shapes(tmp_path):
    tokens = L.Attention(2)(L.Reshape((0, 4, -1))(L.Convolution(4, 2)(fl.Input("x", (2, 3, 4)))))
    check_any_batch(fl.Model(fl.Net(L.InnerProduct(3)(tokens)), **CPU), tmp_path / "net.onnx")
    assert "Shape" not in operators(tmp_path / "net.onnx")
