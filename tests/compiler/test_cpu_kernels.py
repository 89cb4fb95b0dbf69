"""The CPU's special paths, at sizes that leave part of a vector, a tile and a block over."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from flowlayers.backends.opening import open_device
from flowlayers.compiler.kernels import Map, Product, Reduce
from flowlayers.compiler.passes import compile_graph
from flowlayers.tensor.graph import Tape
from flowlayers.tensor.tensor import output
from flowlayers.testing import arrays
from tests.compiler.running import executed, on_device
from tests.compiler.test_products import THREADS, assert_close

SIZES = st.integers(2, 70) | st.sampled_from([129, 301, 1100])


def run_fixed(function, *values, threads):
    """The result of `function`, whose arguments but the first are weights, and the operations that gave it."""
    device = open_device("cpu", threads)
    with Tape() as tape:
        inputs = [on_device(device, "", each) for each in values]
        output("y", function(*inputs))
    allocation = compile_graph(tape.graph(), device, fixed=[each.node.op.array for each in inputs[1:]])
    allocation.stages[0][:0] = allocation.preparation.values()
    steps = [member for step in allocation.stages[0] for member in getattr(step, "members", [step])]
    return executed(allocation)["y"], steps


@given(st.data(), SIZES, SIZES, THREADS)
def test_sums_and_maxima_along_memory(data, rows, length, threads):
    x, scale = data.draw(arrays((rows, length))), data.draw(arrays((rows, 1)))
    sums, steps = run_fixed(lambda x, scale: (x * scale).sum(1), x, scale, threads=threads)
    assert isinstance(steps[0], Reduce) and steps[0].is_contiguous
    assert_close(sums, (x.astype(np.float64) * scale).sum(1))
    x = -1 - abs(x)  # An unused lane that held 0 would win.
    np.testing.assert_array_equal(run_fixed(lambda x: x.max(1), x, threads=threads)[0], x.max(1))
    whole = (x * 1000).astype(np.int32)
    for function in (lambda x: x.max(1), lambda x: x.sum(1)):
        np.testing.assert_array_equal(run_fixed(function, whole, threads=threads)[0], function(whole))


@given(st.data(), st.integers(1, 3), SIZES, SIZES, THREADS)
def test_a_transposing_copy(data, count, rows, columns, threads):
    x = data.draw(arrays((count, rows, columns)))
    copied, (step,) = run_fixed(lambda x: x.swapaxes(1, 2).reshape(count, -1), x, threads=threads)
    assert type(step) is Map and step.inputs[0].strides[2] == step.outputs[0].strides[3] == 1
    np.testing.assert_array_equal(copied, x.swapaxes(1, 2).reshape(count, -1))


@settings(max_examples=30)
@given(st.data(), SIZES, st.sampled_from([3, 37, 700]), st.sampled_from([5, 24, 43, 72, 211]), THREADS)
def test_a_product_on_weights_in_panels_with_a_tail(data, rows, depth, columns, threads):
    shapes = (rows, depth), (columns, depth), (columns,), (columns,), (rows, 1), (rows, columns)
    values = [data.draw(arrays(shape)) for shape in shapes]

    def function(x, weight, bias, scale, gate, residual):
        return np.maximum((x @ weight.T + bias) * scale * gate + residual, -0.5)

    result, steps = run_fixed(function, *values, threads=threads)
    assert isinstance(steps[-1], Product) and len(steps[-1].tail.operands) == 3
    assert steps[-1].b.columns[1] - steps[-1].b.columns[0] == 1
    assert_close(result, function(*(each.astype(np.float64) for each in values)))


@settings(max_examples=30)
@given(st.data(), st.sampled_from([24, 41, 75, 131]), SIZES, st.sampled_from([50, 213]), THREADS)
def test_a_product_whose_left_factor_is_transposed(data, rows, depth, columns, threads):
    """A weight gradient is like that, and both its factors are packed."""
    x, dy = data.draw(arrays((depth, rows))), data.draw(arrays((depth, columns)))
    assert_close(run_fixed(lambda dy, x: x.T @ dy, dy, x, threads=threads)[0], x.T.astype(np.float64) @ dy)
