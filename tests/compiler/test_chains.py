"""Whole nets with caches so small that odd little images are cut into tiles, against a device with no chains."""

import collections

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import flowlayers as fl
from flowlayers.backends.opening import open_device
from flowlayers.compiler.allocate import allocate
from flowlayers.compiler.device import Caches
from flowlayers.compiler.formula import ADD
from flowlayers.compiler.kernels import Chain, Gather, Product, Reduce
from flowlayers.compiler.program import Program
from flowlayers.compiler.views import View
from flowlayers.net.algorithms import Algorithm
from flowlayers.net.plan import Plan, Request
from flowlayers.net.store import Store
from tests.compiler.numpy_device import NumpyDevice
from tests.net.test_plans import reference_loss

L = fl.layers


def attention(x, width, size):
    tokens = L.Attention(width // min(k for k in range(2, width + 1) if width % k == 0))(
        L.Permute((0, 2, 1))(L.Flatten(2)(x))
    )
    return L.Reshape((0, width, *size))(L.Permute((0, 2, 1))(tokens))


@st.composite
def nets(draw):
    """Each block keeps the shape. All are smooth, so that rounding cannot send a gradient another way."""
    width, size = (
        draw(st.sampled_from([18, 6, 21])),
        (draw(st.sampled_from([13, 12, 7])), draw(st.sampled_from([11, 16]))),
    )

    def enlarged(x):
        return L.Crop(size, (0, 0))(L.Deconvolution(width, *draw(st.sampled_from([(2, 2), (4, 2)])))(x))

    blocks = [
        lambda x, y: L.Tanh()(L.BatchNorm()(L.Convolution(width, 3, pad=1)(x))),
        lambda x, y: L.Add()(L.BatchNorm()(L.Convolution(width, 1)(L.SiLU()(L.Convolution(35, 1)(x)))), y),
        lambda x, y: L.Scale(bias=True)(L.Convolution(width, 5, pad=2, groups=width)(x)),
        lambda x, y: enlarged(L.Convolution(width, 3, 2, 1, groups=draw(st.sampled_from([width, 3, 1])))(x)),
        lambda x, y: L.GELU()(L.LayerNorm(axis=1)(x)),
        lambda x, y: L.Multiply()(x, L.Sigmoid()(L.Convolution(width, 1)(L.Pooling("average", "global")(y)))),
        lambda x, y: L.Convolution(width, 1)(L.Concat()(L.Concat()(x, y), L.Tanh()(L.Concat()(x, y, L.Bias()(x))))),
        lambda x, y: L.Pooling("average", 3, 1, 1)(x),
        lambda x, y: attention(x, width, size),
    ]
    values = [L.Convolution(width, 3, pad=1)(fl.Input("x", (3, *size)))]
    for _ in range(draw(st.integers(2, 4))):
        values.append(draw(st.sampled_from(blocks))(values[-1], draw(st.sampled_from(values))))
    return fl.Net(L.EuclideanLoss(scale=0.01)(L.Identity(name="y")(values[-1]), fl.Input("target", (width, *size))))


def paths(steps, depth=0):
    """Names for what the steps make a back end do."""
    for step in (step for step in steps if isinstance(step, Chain)):
        yield "inner chain" if depth else "chain"
        yield from ["two sizes of tile"] * (len(step.bodies) - 1)
        for tile in step.bodies:
            yield from ["private buffer"] * bool(tile.private)
            yield from paths(tile.operations, depth + 1)
        for member in step.members:
            if isinstance(member, Product):
                found = {"tail": member.tail, "split sum": member.splits > 1, "scatter": member.scatter}
                found |= {"Winograd": len(member.a.stack) == 36, "depthwise": len(member.b.columns) == 1}
                yield from (name for name, is_so in found.items() if is_so)
            elif isinstance(member, Reduce | Gather):
                yield "sum along memory" if getattr(member, "is_contiguous", False) else type(member).__name__


def results(net, device, batch, reverse):
    shapes = tuple((name, values.shape) for name, values in batch.items())
    store = Store(net, device)
    store.initialize(seed=0)
    plan = Plan(store, Request("train" if reverse else "test", shapes, ("y",), reverse=reverse), Algorithm(), fuse=True)
    plan.link()
    point = {name: device.read(view).astype(np.float64) for name, view in store.parameters.items()} | batch
    for name, values in batch.items():
        device.write(plan.inputs[name], values)
    plan.forward()
    plan.reverse()
    return plan, point, plan.read(plan.outputs | plan.gradients)


@pytest.mark.parametrize(("name", "examples"), [("numpy", 20), ("cpu", 25)])
def test_chains_change_no_result(name, examples):
    """The judge has no chains, panels, tails or Winograd's method, and its loss is checked against the references."""
    reached = collections.Counter()

    @settings(max_examples=examples)
    @given(nets(), st.sampled_from([6, 1, 4, 5]), st.integers(1, 3), st.sampled_from([2**9, 2**12]))
    def check(net, records, workers, inner):
        traits = {"suits_winograd": True, "vectorises_stacks": True, "parameter_order": (2, 3, 1, 0)}
        device = NumpyDevice(run=32, panel=4, **traits) if name == "numpy" else open_device("cpu", workers)
        device.caches, random = Caches(workers, inner, 16 * inner), np.random.default_rng(0)
        batch = {key: random.normal(size=(records, *source.shape)) for key, source in net.inputs.items()}
        for reverse in (None, "backward"):
            plan, _, found = results(net, device, batch, reverse)
            judge, point, expected = results(net, NumpyDevice(run=256), batch, reverse)
            reached.update(path for stage in plan.allocation.stages for path in paths(stage))
            for key, values in expected.items():
                np.testing.assert_allclose(found[key], values, 0, 1e-4 * max(1, abs(values).max()), False, key)
        assert judge.metrics(1)["loss"] == pytest.approx(reference_loss(net, point)[0], rel=1e-4)

    check()
    wanted = {"chain", "inner chain", "two sizes of tile", "private buffer", "tail", "split sum", "scatter"}
    assert set(reached) == wanted | {"Winograd", "depthwise", "sum along memory", "Reduce", "Gather"}


def planned(output, records, threads=2):
    net = fl.Net(L.Identity(name="y")(output))
    request = Request("test", (("x", (records, *net.inputs["x"].shape)),), ("y",), measured=False)
    return Plan(Store(net, open_device("cpu", threads)), request, Algorithm(), fuse=True)


def test_a_large_batch_takes_memory_for_its_ends_and_a_tile_for_each_thread():
    x = L.Convolution(64, 3, pad=1)(fl.Input("x", (3, 64, 64)))
    y = L.Pooling("average", "global")(L.Convolution(64, 3, pad=1)(L.SiLU()(x)))
    few, many = (planned(y, records).allocation.arena_floats for records in (8, 64))
    assert many - few < 1.1 * 56 * 3 * 64 * 64


def test_a_batch_that_does_not_divide_among_the_threads_is_not_transformed_all_at_once():
    y = L.Pooling("average", "global")(L.Convolution(64, 3, pad=1)(L.Convolution(64, 1)(fl.Input("x", (3, 128, 128)))))
    assert planned(y, 9, threads=4).allocation.arena_floats < 3 * 9 * 64 * 128 * 128


@settings(max_examples=300)
@given(st.lists(st.tuples(*[st.integers(0, 7)] * 3, st.sampled_from([1, 1, -1])), min_size=6, max_size=16))
def test_operations_that_pass_each_other_keep_their_dependences(sums):
    """Arrays are added into each other at random. A sum that reads its rows backwards cannot join a chain."""
    device = NumpyDevice(caches=Caches(2, 8, 2**10))
    expected, program = list(np.random.default_rng(0).random((8, 4, 3), np.float32)), Program(device)
    arrays = [View.dense((4, 3)) for _ in expected]
    for target, first, second, step in sums:
        step = 1 if second == target else step
        program.map(ADD, (), [arrays[first], arrays[second].select([slice(None, None, step)])], [arrays[target]])
    program.inputs = arrays
    (run,) = allocate(program).link()
    for array, values in zip(arrays, expected, strict=True):
        device.write(array, values)
    run()
    for target, first, second, step in sums:
        expected[target] = expected[first] + expected[second][:: 1 if second == target else step]
    np.testing.assert_array_equal([device.read(array) for array in arrays], expected)


def test_a_growing_concatenation_is_never_copied():
    parts = [x := L.Convolution(8, 1)(fl.Input("x", (3, 5, 5)))]
    for _ in range(4):
        parts.append(L.Convolution(8, 1)(L.Tanh()(x)))
        x = L.Concat()(*parts)
    assert "copy" not in planned(x, 2).printed("allocate").split("for each batch")[1]
