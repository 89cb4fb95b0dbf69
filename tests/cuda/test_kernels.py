"""The CUDA kernels at sizes that reach all their paths, which the layers' small cases do not."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import flowlayers as fl
from flowlayers import layers
from flowlayers.kernels.cuda import tiling
from flowlayers.kernels.device import open_device
from flowlayers.testing import arrays
from tests.kernels.running import run
from tests.kernels.test_products import assert_close, check_convolution

RANDOM = np.random.default_rng(0)


def to_tf32(x):
    return ((x.astype(np.float32).view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32)


@pytest.mark.parametrize("precision", ["float32", "tf32"])
@pytest.mark.parametrize("tile", tiling.TILES, ids=lambda tile: f"{tile.rows}x{tile.columns}")
def test_every_tile_with_every_way_of_reading_a_factor(tile, precision, monkeypatch):
    """A ragged tile, a short slice and an empty part of the sum. With tf32, the factors' rounding is the only error."""
    monkeypatch.setattr(tiling.Sizes, "best_tile", lambda *_: tile)
    device = open_device("cuda", precision=precision)
    for extra, transposed, splits in ((4, False, 1), (4, True, 4), (3, True, 1), (3, False, 4)):
        monkeypatch.setattr(device, "depth_splits", lambda *sizes, splits=splits: splits)
        rows, columns, depth = tile.rows + extra, tile.columns + extra, 32 + extra
        a, b, bias = (RANDOM.normal(size=shape) for shape in ((2, rows, depth), (2, depth, columns), (2, columns)))
        stored = (a.swapaxes(1, 2), b.swapaxes(1, 2)) if transposed else (a, b)

        def multiply(a, b, bias, spec="gki,gjk->gij" if transposed else "gik,gkj->gij"):
            return a.program.einsum(spec, a, b, bias=bias)

        left, right = (to_tf32(a), to_tf32(b)) if precision == "tf32" else (a, b)
        assert_close(run(multiply, *stored, bias, device=device), left.astype(np.float64) @ right + bias[:, None])


@settings(max_examples=25)
@given(st.data())
def test_convolution_and_both_gradients(data):
    check_convolution(data, device="cuda")


def test_an_infinity_stays_in_its_own_row_and_column():
    a, b = np.ones((5, 11)), np.ones((11, 6))
    a[4, 0] = b[0, 5] = np.inf
    np.testing.assert_array_equal(run(lambda a, b: a @ b, a, b, device="cuda"), (a[:, :, None] * b).sum(1))


def test_small_results_take_small_tiles_or_a_split_sum_to_fill_a_card():
    gradient = tiling.Sizes(1, 64, 576, 800_000, 132)
    splits = gradient.best_splits()
    assert splits * math.prod(gradient.best_tile(splits).count(64, 576)) >= 132
    assert tiling.Sizes(1, 50_176, 256, 2304, 132).best_splits() == 1
    assert tiling.Sizes(1, 4096, 4096, 4096, 132).best_tile(1) == tiling.TILES[0]
    assert tiling.Sizes(1, 64, 500, 64, 132).best_tile(1).thread_rows == 4


SIDES = st.sampled_from([1, 2, 3, 4, 7, 8, 12, 33, 64, 130])


@st.composite
def windows(draw, shape):
    """An array, and slices that cut `shape` out of it: aligned or not, strided, reversed, or to be broadcast."""
    slices, sizes = [], []
    for size in shape:
        size = draw(st.sampled_from([size, size, size, 1]))
        start, step = draw(st.sampled_from([(0, 1), (0, 1), (4, 1), (1, 1), (0, 2), (0, -1)]))
        slices.append(slice(None, None, -1) if step < 0 else slice(start, start + size * step, step))
        sizes.append(size if step < 0 else start + size * step + draw(st.sampled_from([0, -size % 4])))
    return draw(arrays(tuple(sizes))), tuple(slices)


@settings(max_examples=150)
@given(st.data(), st.tuples(st.integers(1, 3), SIDES, SIDES))
def test_maps_over_any_views(data, shape):
    (x, first), (y, second) = data.draw(windows(shape)), data.draw(windows(shape))
    actual = run(lambda x, y: x[first] - 2 * y[second], x, y, device="cuda")
    np.testing.assert_array_equal(actual, x[first] - 2 * y[second])


@settings(max_examples=150)
@given(st.data(), SIDES | st.sampled_from([300, 1024, 1025, 2600]), SIDES, st.booleans(), st.sampled_from([0, 1, None]))
def test_sums_and_maxima_over_any_views(data, long, short, transposed, axis):
    x, window = data.draw(windows((short, long) if transposed else (long, short)))

    def both(x):
        return x[window].sum(axis, keepdims=True), x[window].max(axis, keepdims=True)

    sums, maxima = run(both, x, device="cuda")
    error = np.abs(sums - x[window].sum(axis, np.float64, keepdims=True))
    assert (error <= 1e-6 * np.abs(x[window]).sum(axis, keepdims=True)).all()
    np.testing.assert_array_equal(maxima, x[window].max(axis, keepdims=True))


@pytest.mark.parametrize("place", [0, 31, 32, 999])
def test_a_nan_wins_a_maximum_wherever_it_is(place):
    x = np.ones((1000, 8))
    x[place, 1] = np.nan
    columns, rows = run(lambda x, y: (x.max(0), y.max(1)), x, x.T, device="cuda")
    np.testing.assert_array_equal([columns, rows], [x.max(0)] * 2)


@pytest.mark.parametrize("channels", [8, 6])
@pytest.mark.parametrize("kind", ["max", "average"])
def test_pooling_in_quads_and_singly(kind, channels):
    net = fl.Net(layers.Pooling(kind, 3, 2, name="y")(fl.Input("x", (channels, 21, 18))))
    batch, dy = {"x": RANDOM.normal(size=(3, channels, 21, 18))}, RANDOM.normal(size=(3, *net.shapes()["y"][1:]))
    on_gpu, on_cpu = (fl.Model(net, device=device).dump(batch, {"y": dy}) for device in ("cuda", "cpu"))
    assert_close(on_gpu.values["y"], on_cpu.values["y"])
    assert_close(on_gpu.gradients["x"], on_cpu.gradients["x"])


@settings(max_examples=60)
@given(st.lists(st.tuples(*[st.integers(0, 3)] * 2, st.sampled_from(["scale", "negate", "fill"])), max_size=12))
def test_operations_that_share_a_launch_keep_their_order(steps):
    def apply(*values):
        for number, (target, source, kind) in enumerate(steps):
            x = values[source]
            values[target][:] = x * (number + 2.0) if kind == "scale" else -x if kind == "negate" else float(source)
        return values

    start = RANDOM.normal(size=(4, 9)).astype(np.float32)
    np.testing.assert_array_equal(run(apply, *start, device="cuda"), apply(*start.copy()))
