"""What a layer writes in NumPy's notation gives NumPy's answer, or an error that names the layer and the construct."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices

import flowlayers as fl
from flowlayers.errors import DataError, NetError
from tests.compiler.numpy_device import NumpyDevice
from tests.compiler.running import run

X = np.random.default_rng(0).normal(size=(2, 3, 4)).astype(np.float32)
K = np.array([[2, 0, -1], [1, 3, 2]], np.int32)

FORMULAS = """
x[..., 0]; x[:, None]; x[-1, ::-2, None, 1:]; x[:, 5:]; x[()]; x[np.int64(1)]; x[[1, 0, 1]]; x[:, [0, 2], [3, 1]]
x[[0, 1], :, [[1], [2]]]; x[0, :, [1, 2]]; x[..., [True, False, True, True]]; x[np.array([[0, 1, 1], [1, 0, 0]], bool)]
x[:, None, ..., [0]]; x[:, :, k]; x[np.arange(2)[:, None], np.arange(3), k]; x[k[0] % 2, k[1] % 3]; k[:, [2, 0]]
x[:, []]; x.reshape((6, 4)); x.reshape(-1, 2); x.reshape([24]); np.reshape(x, (4, -1)); x.ravel(); x.flatten()
x[:1].squeeze(); x.T; x.mT; x.transpose(); x.transpose((1, 0, 2)); x.swapaxes(0, -1); np.moveaxis(x, 0, -1)
np.moveaxis(x, (0, 1), (2, 0)); np.stack([x, -x], -1); np.stack(list(x), 1); np.concatenate([x, np.ones((2, 1, 4))], 1)
np.split(x, 2, -1)[1]; np.split(x, [1, 9], 1)[1]; np.array_split(x, 2, 1)[0]; np.expand_dims(x, (0, -1))
np.broadcast_to(x[0], (5, 3, 4)); np.flip(x, 1); np.roll(x, -1, 2); np.roll(x, (1, 2), (0, 1)); np.roll(x, 5)
x.repeat(2, 1); x.repeat(2); np.tile(x, (2, 1)); np.pad(x, 1); np.pad(x, (1, 2), constant_values=7)
np.pad(x, ((0, 0), (1, 1), (2, 0)), "reflect"); np.take(x, [3, 3], 2); np.take_along_axis(np.arange(5.0), k[0], 0)
np.take_along_axis(x, k[..., None], 2); x @ x.mT; x @ x[0].T; x[0] @ x.mT; x[:, None] @ x.mT; x @ x[0, 0]
x[0, :, 0] @ x; x[0, 0] @ x[0, 1]; np.ones((5, 3)) @ x; np.dot(x, x[0].T); np.einsum("nij,nkj->nik", x, x)
np.einsum("nij,nij->n", x, x); np.einsum("...j,kj", x, x[0]); np.einsum("nij->ji", x)
np.einsum("ni,nj,nk->ijk", x[:, 0], x[:, 1], x[..., 0]); np.einsum("nij,nij->nij", x, x); x**2; x**-3; x**0
abs(x) ** 0.3; 2**x; abs(x) ** x; x**k[..., None]; x ** np.arange(4); k**2; 2.0**k; np.square(x); x // 0.7; x % 0.7
k // 2; k // -2; k % 3; k / 2; -k; abs(k); k * 100_000_001; k >> 1; k & 5; ~k; np.maximum(k, 1); np.sign(k)
(k * 100_000_001).sum(); (k + 2**30).max(1); (k - 2**30).min(); k.mean(); (x * 3).astype(int); k.astype(bool); k == 2
x.sum((0, -1)); x.mean(1, keepdims=True); x.max(); x.min(2); x.var(1); x.std(2, ddof=1); np.sum(x, axis=1)
x[:, :0].sum(1); x.argmax(); x.argmax(1); x.argmin(-1, keepdims=True); k.argmin(1); (x > 1).any(1); (x > -1).all(2)
(x > 0).sum(); np.linalg.norm(x, axis=1); np.cumsum(x, 1); np.clip(x, None, 0.5); x.clip(-1, 1); np.ceil(x); np.sinh(x)
np.cosh(x); np.log2(abs(x)); np.logaddexp(x, 1); np.reciprocal(x); np.isfinite(1 / k); np.logical_or(x > 1, x < -1)
~(x > 0) ^ (x > 1); np.where(k, x[..., 0], 7); np.full_like(x, 3); np.zeros_like(k); x * len(x) * x.ndim * x.size
k >> 40; k % 0; 2 ** (k + 12); np.floor(k * 100_000_001); np.take(x, [True, False], 1); x.repeat([1, 0, 2], 1)
np.cumsum(x); np.linalg.norm(x, 2, 1); np.linalg.norm(x, 1, 1); (x > 0).sum(1, dtype=bool); abs(x) % np.inf
"""


@pytest.mark.parametrize("formula", [each.strip() for line in FORMULAS.split("\n") for each in line.split(";") if each])
def test_a_formula_gives_numpys_answer(formula):
    def function(x, k):
        return eval(formula, {"np": np, "x": x, "k": k})

    with np.errstate(divide="ignore"):
        expected = function(X, K)
    actual = run(function, X, K, device=NumpyDevice())
    assert actual.shape == np.shape(expected)
    np.testing.assert_allclose(actual, expected, *((0, 0) if expected.dtype.kind != "f" else (1e-5, 1e-6)))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_whole_numbers_are_exact_in_the_kernels(device):
    a = np.array([[7, -7, 2**30 + 1, -(2**31), 5, 0, -1]] * 300, np.int32) + np.arange(300, dtype=np.int32)[:, None]
    b = np.array([2, 2, -3, -1, 0, -4, 1], np.int32)

    def function(a, b):
        return (
            a // b + abs(a) + (a > b).astype(int).astype(a.dtype),
            a.sum(0, dtype=a.dtype),
            a.max(0),
            a[:, 3:4].max(0),
        )

    with np.errstate(all="ignore"):
        for actual, expected in zip(run(function, a, b, device=device), function(a, b), strict=True):
            assert actual.dtype == np.int32
            np.testing.assert_array_equal(actual, expected)


@settings(max_examples=150)
@given(basic_indices(X.shape, allow_newaxis=True), st.data())
def test_assignment_through_views_is_numpys(index, data):
    inner = data.draw(basic_indices(X[index].shape))

    def function(x):
        x = x * 1
        before, view, alias = x + 0, x[(*index, ...) if isinstance(index, tuple) and ... not in index else index], x.T
        if view.ndim:
            view[inner] = view[inner] * 2 + 1
        x[x < -1] = 0
        x[0] -= x[1]
        x[0, 0, 0], x[1, 1, 1] = x[1, 1, 1], x[0, 0, 0]
        total = x[1, 2, 3]
        total += 1
        x[:, [True, False, False], 2] = 7
        return before, x, alias

    for actual, expected in zip(run(function, X, device=NumpyDevice()), function(X), strict=True):
        np.testing.assert_allclose(actual, expected, 1e-6)


def layer_of(formula):
    class Formula(fl.layers.Layer):
        def forward(self, call, x):
            return eval(formula, {"np": np, "x": x})

    return Formula(name="mine")


@pytest.mark.parametrize(
    ("formula", "construct"),
    [
        ("x[0, 0, 0, 0]", "indexing an array of .*too many indices"),
        ("x[:, 7]", "indexing.*out of bounds"),
        ("x[:, [7]]", "indexing.*out of bounds"),
        ("x[0.5]", "indexing"),
        ("x[:, [True]]", "a mask of length 1"),
        ("x[x > 0]", "computed mask"),
        ("x.reshape(5, 5)", "np.reshape"),
        ("x.transpose(0, 1)", "np.transpose"),
        ("x + x[..., :3]", "np.add.*broadcast"),
        ("x @ x", "np.matmul: cannot multiply"),
        ("x & x", "np.bitwise_and: expects whole numbers"),
        ("x.sum(5)", "np.sum.*axis 5"),
        ("x.sum(where=True)", "np.sum.*where"),
        ("x.reshape(-1, order='F')", "order C"),
        ("round(x.sum())", "round"),
        ("x.argmax(1) * 2654435761", "32 bits"),
        ("x.sort()", "no .sort"),
        ("np.sort(x)", "np.sort has no kernel"),
        ("np.add.reduce(x)", "np.add.reduce"),
        ("np.split(x, 2, 1)", "np.split"),
        ("np.stack([x, x[0]])", "np.concatenate"),
        ("np.einsum('nii->n', x)", "np.einsum"),
        ("np.array([x, x])", "cannot be a NumPy array"),
        ("x * int(x.sum())", "Python int"),
        ("x * 1j", "complex"),
        ("x * None", "object"),
        ("x.astype(str)", "floats, whole numbers or booleans"),
        ("x[: x.sum()]", "Python int"),
    ],
)
def test_anything_else_is_an_error_that_names_the_layer_and_the_construct(formula, construct):
    with pytest.raises(NetError, match=f"^mine: .*{construct}"):
        fl.Model(fl.Net(layer_of(formula)(fl.Input("x", (3, 4)))), device="cpu").predict({"x": X})


def test_a_tensor_from_another_plan_is_refused():
    kept = []

    class Hoarder(fl.layers.Layer):
        def forward(self, call, x):
            kept.append(x)
            return x + kept[0]

    with pytest.raises(NetError, match="hoarder1: uses a tensor that was kept from another run"):
        fl.Model(fl.Net(Hoarder()(fl.Input("x", (3, 4)))), device="cpu").predict({"x": X})


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_an_input_of_whole_numbers_keeps_all_its_digits(device, tmp_path):
    ids = fl.Input("id", dtype=int)
    fl.Model(fl.Net(fl.layers.Identity(name="same")(ids)), device="cpu").save(tmp_path / "model")
    model, values = fl.load(tmp_path / "model", device=device), np.array([2**24 + 1, -3, 2**31 - 1])
    assert model.predict({"id": values})["same"].tolist() == values.tolist()
    for bad in (2**31, 0.5):
        with pytest.raises(DataError, match=f"id: expects whole numbers of 32 bits, but the batch has {bad}"):
            model.predict({"id": np.array([bad])})
    with pytest.raises(NetError, match="id: dtype expects float or int"):
        fl.Input("id", dtype=str)


def test_labels_are_whole_numbers_unless_a_layer_reads_them_as_floats():
    scores, label = fl.layers.InnerProduct(3)(fl.Input("x", (3, 4))), fl.Input("label")
    batch, loss = {"x": X, "label": np.array([2.0, 0.0])}, fl.layers.SoftmaxLoss()(scores, label)
    nets = fl.Net(loss), fl.Net(loss, fl.layers.Tanh()(label))
    assert [fl.Model(net, device="cpu").dump(batch).values["label"].dtype for net in nets] == [np.int32, np.float32]
