"""Random programs in NumPy's notation, which run on arrays and on tensors alike.

Their values stay moderate and their functions are smooth but for kinks, so that float32 can follow them.
"""

import math
from dataclasses import dataclass

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices

from flowlayers import layers
from flowlayers.tensor.functions import relu
from flowlayers.tensor.tensor import Tensor
from tests.layers.references import REFERENCES

UNARY = [
    np.tanh,
    abs,
    lambda x: -x,
    lambda x: relu(x) if isinstance(x, Tensor) else np.maximum(x, 0),
    lambda x: np.exp(-x * x),
    lambda x: np.log1p(x**2),
    lambda x: (1 + x * x) ** -0.75,
    lambda x: 2 ** np.tanh(x),
    lambda x: np.clip(x, -0.4321, 0.789),
    lambda x: np.where(x > 0.1234, np.sqrt(x), 0.5 * x),
    lambda x: x * 1 + 0,
]
BINARY = [
    np.add,
    np.subtract,
    np.logaddexp,
    lambda a, b: np.maximum(a, b + 0.01234),
    lambda a, b: a * np.tanh(b),
    lambda a, b: a / (1 + b * b),
    lambda a, b: np.where(a > b + 0.01234, a, b * b / 4),
]


def sample(draw, choices):
    return draw(st.sampled_from(list(choices)))


def fitted(x, shape):
    """Values of x in any shape."""
    size = math.prod(shape)
    return x if x.shape == tuple(shape) else np.tile(x.reshape(-1), size // x.size + 1)[:size].reshape(shape)


def unary(draw, x, y):
    function = sample(draw, UNARY)
    return lambda x, y: function(x)


def binary(draw, x, y):
    function, shape = sample(draw, BINARY), [sample(draw, [size, size, 1]) for size in x.shape]
    shape = y.shape if y.shape == x.shape else shape[draw(st.integers(0, x.ndim)) :]
    return lambda x, y: function(x, fitted(y, shape))


def indexing(draw, x, y):
    index = draw(basic_indices(x.shape, allow_newaxis=x.ndim < 4))
    return lambda x, y: x[index]


def picking(draw, x, y):
    axis = sample(draw, range(x.ndim))
    numbers = draw(st.lists(st.integers(-x.shape[axis], x.shape[axis] - 1), min_size=1, max_size=4))
    return lambda x, y: np.take(x, numbers, axis)


def whole_numbers(draw, x, y):
    """Indices that are computed, by arithmetic that floats would get wrong."""
    axis, large = sample(draw, range(x.ndim)), 2**27 + 1

    def step(x, y):
        places = np.argmax(x + 1e-3 * np.arange(x.size).reshape(x.shape), axis, keepdims=True)
        shifted = (places + large).sum(axis, keepdims=True) - places.min() // -3
        return np.take_along_axis(x, shifted % x.shape[axis], axis)

    return step


def rearranging(draw, x, y):
    order = draw(st.permutations(range(x.ndim)))
    first = sample(draw, [size for size in range(1, x.size + 1) if x.size % size == 0])
    shape = sample(draw, [None, None, (first, -1), (-1, 1, first), (1, first, -1, 1)])
    return lambda x, y: x.transpose(order).reshape(shape) if shape else x.transpose(order)


def reducing(draw, x, y):
    name, keeps = sample(draw, ["sum", "mean", "max", "min", "var"]), draw(st.booleans())
    axes = tuple(draw(st.sets(st.sampled_from(range(x.ndim)), min_size=1)))
    return lambda x, y: np.tanh(getattr(x, name)(axes, keepdims=keeps) / 4) * 2


def joining(draw, x, y):
    axis, function = sample(draw, range(x.ndim)), sample(draw, [np.concatenate, np.stack])
    return lambda x, y: function([x, fitted(y, x.shape), x], axis)


def splitting(draw, x, y):
    axis = sample(draw, range(x.ndim))
    point = draw(st.integers(0, x.shape[axis]))

    def step(x, y):
        first, second = np.split(x, [point], axis)
        return np.concatenate([np.tanh(second), first / 2], axis)

    return step


def padding(draw, x, y):
    widths = [(sample(draw, [0, 0, 1]), sample(draw, [0, 0, 2])) for _ in x.shape]
    mode = sample(draw, ["constant", "constant", "edge"])
    return lambda x, y: np.pad(x, widths, mode)


def assigning(draw, x, y):
    """Through a view, and with a use of the old values after the assignment."""
    index, order = draw(basic_indices(x.shape[::-1])), range(x.ndim)[::-1]

    def step(x, y):
        changed = x * 0.5
        before, view = changed + 1, changed.transpose(order)
        view[index] = fitted(y, np.shape(view[index]))
        view[...] += 0.25
        return changed * np.tanh(before)

    return step


def multiplying(draw, x, y):
    columns, is_stacked, is_rectified = draw(st.integers(1, 9)), draw(st.booleans()), draw(st.booleans())
    shape = (*(x.shape[:-2] if is_stacked else ()), columns, x.shape[-1])

    def step(x, y):
        product = x @ (fitted(y, shape) / x.shape[-1]).swapaxes(-1, -2) + fitted(x, (columns,))
        return UNARY[3](product) if is_rectified else product

    return step


def windowed(draw, x, y):
    kernel, stride, pad, groups = (sample(draw, each) for each in ([3, 1, 2], [1, 2], [0, 1], [1, 2]))
    layer = sample(
        draw,
        [
            layers.Convolution(4, kernel, stride, pad, groups=groups),
            layers.Convolution(2, kernel, stride, pad, groups=2),
            layers.Deconvolution(2, kernel, stride, pad, groups=2),
            layers.Deconvolution(4, kernel, stride, pad, groups=groups),
            layers.LocallyConnected(2, kernel, stride, pad),
            layers.Pooling("max", 3, stride, pad),
            layers.Pooling("average", 3, stride, pad),
            layers.Upsample(2, "bilinear"),
        ],
    )
    shape = x.shape if x.ndim == 4 and x.shape[1] % 2 == 0 and min(x.shape[2:]) > 2 else (2, 2, 4, 3)

    def step(x, y):
        x = fitted(x, shape)
        parameters = {key: fitted(y, slot.shape) / 4 for key, slot in layer.slots(shape).items()}
        if isinstance(x, Tensor):
            return layer.forward(None, x, **parameters)
        return REFERENCES[type(layer).__name__](layer, x, **parameters)

    return step


KINDS = [unary, unary, binary, binary, indexing, picking, whole_numbers, rearranging, reducing, joining, splitting]
KINDS += [padding, assigning, multiplying, windowed]


@dataclass
class Program:
    inputs: dict
    steps: list
    """Each is a function and the numbers of its two arguments, among the inputs and the results so far."""
    kept: list
    """The numbers of the values that are outputs."""

    def run(self, inputs):
        values = list(inputs.values())
        with np.errstate(invalid="ignore"):
            for function, first, second in self.steps:
                values.append(function(values[first], values[second]))
        return [values[number] for number in self.kept]


@st.composite
def programs(draw, most_steps=8):
    random = np.random.default_rng(draw(st.integers(0, 99)))
    shape = tuple(draw(st.lists(st.integers(1, 5), min_size=1, max_size=4)))
    sizes = {"a": shape, "b": shape, "c": (7, 5)}
    inputs = {name: random.uniform(-2, 2, size).astype(np.float32).astype(float) for name, size in sizes.items()}
    values, steps = list(inputs.values()), []
    for _ in range(draw(st.integers(1, most_steps))):
        usable = [number for number, x in enumerate(values) if np.ndim(x) and np.size(x)][::-1]
        first, second = sample(draw, usable[:3]), sample(draw, usable)
        function = sample(draw, KINDS)(draw, values[first], values[second])
        with np.errstate(invalid="ignore"):
            result = function(values[first], values[second])
        if np.size(result) <= 1500 and np.ndim(result) <= 6:
            values.append(result)
            steps.append((function, first, second))
    return Program(inputs, steps, [len(values) - 1, *draw(st.sets(st.integers(0, len(values) - 1), max_size=2))])
