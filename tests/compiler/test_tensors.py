import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flowlayers.compiler.views import Buffer, View
from flowlayers.errors import NetError
from flowlayers.tensor import randomness
from flowlayers.tensor.functions import erf
from flowlayers.testing import arrays
from tests.compiler.running import run

WIDE = np.geomspace(1e-30, 1e30, 4001)


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (np.exp, np.linspace(-87, 88.5, 4001)),
        (np.log, np.concatenate([WIDE, np.linspace(0.5, 2, 1001)])),
        (np.tanh, np.concatenate([WIDE, -WIDE, np.linspace(-3, 3, 1001)])),
        (np.log1p, np.concatenate([WIDE, np.linspace(-0.99, 2, 1001)])),
        (np.expm1, np.concatenate([WIDE[:2000], np.linspace(-20, 20, 1001)])),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_functions_are_accurate_over_their_range(function, x):
    x = x.astype(np.float32)
    np.testing.assert_allclose(run(function, x), function(x.astype(np.float64)), rtol=6e-7)


@pytest.mark.parametrize(
    "function", [np.exp, np.log, np.tanh, np.sqrt, abs, lambda x: np.maximum(x, 0), lambda x: np.minimum(0, x)]
)
def test_special_values_are_as_in_numpy(function):
    x = np.array([0, -1, np.inf, -np.inf, np.nan, 200, -200], np.float32)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(run(function, x), function(x), rtol=1e-6)


@given(st.data())
def test_reductions_over_any_axes_of_any_layout(data):
    shape = tuple(data.draw(st.lists(st.sampled_from([1, 2, 3, 9, 17]), min_size=1, max_size=4)))
    shape += (data.draw(st.sampled_from([1, 5, 257, 600])),) if math.prod(shape) < 2000 else ()
    order = data.draw(st.permutations(range(len(shape))))
    axes = tuple(data.draw(st.sets(st.integers(0, len(shape) - 1), min_size=1)))
    x = data.draw(arrays(shape))
    total, top = run(lambda x: (x.transpose(*order).sum(axes), x.transpose(*order).max(axes)), x, threads=3)
    np.testing.assert_allclose(total, x.transpose(order).sum(axes, dtype=np.float64), rtol=1e-5, atol=2e-4)
    np.testing.assert_array_equal(top, x.transpose(order).max(axes))


def test_erf_is_accurate_over_its_range():
    x = np.concatenate([WIDE, -WIDE, np.linspace(-5, 5, 2001)]).astype(np.float32)
    np.testing.assert_allclose(run(erf, x), [math.erf(each) for each in x], rtol=2e-6)


def test_long_sums_on_cuda_cross_runs():
    x = np.random.default_rng(0).normal(size=(300, 3))
    columns, total = run(lambda x: (x.sum(0), x.sum()), x, device="cuda")
    np.testing.assert_allclose([*columns, total], [*x.sum(0), x.sum()], atol=1e-4)


def test_a_sum_of_millions_keeps_its_digits():
    assert run(lambda x: x.sum(), np.full(3_000_017, 0.1)) == pytest.approx(300_001.7, rel=1e-5)


@given(st.data())
def test_reshaping_a_view_agrees_with_numpy(data):
    x = data.draw(arrays((2, 6, 4, 3)))
    order, step = data.draw(st.permutations(range(4))), data.draw(st.sampled_from([1, 2, -1]))
    sizes = data.draw(st.sampled_from([(-1,), (2, -1), (-1, 3), (2, 3, -1, 1), (1, -1, 2, 2)]))

    def rearrange(x):
        return x[:, ::step].transpose(*order).reshape(*sizes)

    np.testing.assert_array_equal(run(rearrange, x), rearrange(x))


def test_an_expression_with_many_operands_is_cut_and_still_right():
    parts = np.random.default_rng(0).normal(size=(20, 3, 11))
    np.testing.assert_allclose(run(lambda *xs: sum(xs[1:], xs[0]), *parts), parts.sum(0), atol=1e-5)


def test_random_draws_have_the_right_distribution_and_are_independent():
    shape = (20, 30, 20, 20)

    def draws(key):
        return randomness.uniform(key, 0, shape), randomness.uniform(key, 2, shape), randomness.normal(key, 4, shape)

    first, second, normal = run(draws, randomness.key_for(0, 0))
    later = run(draws, randomness.key_for(0, 1))[0]
    assert first.min() > 0 and first.max() < 1
    assert np.histogram(first, 10, (0, 1))[0] == pytest.approx(first.size / 10, rel=0.03)
    for other in (second, later, np.roll(first, 1), np.roll(first, 1, 0), np.roll(first, 1, 1)):
        assert abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) < 0.01
    assert [normal.mean(), normal.std(), (abs(normal) > 1.96).mean()] == pytest.approx([0, 1, 0.05], abs=0.006)


@pytest.mark.parametrize(
    ("formula", "advice"),
    [(lambda x: x if x > 0 else 0, "np.where"), (math.exp, "np.exp"), (np.arctan, "np.arctan has no kernel")],
)
def test_what_a_formula_cannot_use_is_explained(formula, advice):
    with pytest.raises(NetError, match=advice):
        run(formula, np.ones(3))


def test_an_array_past_32_bit_indices_is_refused_before_it_is_allocated():
    with pytest.raises(NetError, match="smaller batch"):
        View.dense((2**16, 2**15))
    assert Buffer(2**31 - 1).storage is None
