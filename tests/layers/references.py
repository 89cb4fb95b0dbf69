"""Each layer in float64 NumPy, as a function of the layer, its inputs and its parameters. No kernel code is used."""

import zlib

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


def two(value):
    return np.broadcast_to(value, 2)


def by_channel(values, x):
    return np.reshape(values, (-1,) + (1,) * (x.ndim - 2))


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def windows(layer, x):
    """(n, group, channel, h, w, i, j)"""
    (top, left), (down, across), dilation = two(layer.pad), two(layer.stride), two(layer.dilation)
    padded = np.pad(x, [(0, 0), (0, 0), (top, top), (left, left)])
    every = sliding_window_view(padded, tuple(dilation * (two(layer.kernel) - 1) + 1), (2, 3))
    taken = every[:, :, ::down, ::across, :: dilation[0], :: dilation[1]]
    return taken.reshape(len(x), layer.groups, -1, *taken.shape[2:])


def convolution(layer, x, weight, bias=0):
    if layer.table:
        weight = weight * np.array([[c in row for c in range(x.shape[1])] for row in layer.table])[..., None, None]
    y = np.einsum("ngchwij,gfcij->ngfhw", windows(layer, x), weight.reshape(layer.groups, -1, *weight.shape[1:]))
    y = y.reshape(len(x), -1, *y.shape[3:])
    return y + by_channel(bias, y)


def deconvolution(layer, x, weight, bias=0):
    (down, across), dilation, (top, left) = two(layer.stride), two(layer.dilation), two(layer.pad)
    size = two(layer.stride) * (np.array(x.shape[2:]) - 1) + dilation * (two(layer.kernel) - 1) + 1
    y = np.zeros((len(x), layer.filters, *size))
    grouped = x.reshape(len(x), layer.groups, -1, *x.shape[2:])
    for i, j in np.ndindex(weight.shape[2:]):
        share = np.einsum("ngchw,gcf->ngfhw", grouped, weight[:, :, i, j].reshape(layer.groups, -1, weight.shape[1]))
        target = y[:, :, i * dilation[0] :: down, j * dilation[1] :: across][:, :, : x.shape[2], : x.shape[3]]
        target += share.reshape(target.shape)
    return y[:, :, top : size[0] - top, left : size[1] - left] + by_channel(bias, y)


def locally_connected(layer, x, weight, bias=0):
    grouped = weight.reshape(*weight.shape[:2], layer.groups, -1, *weight.shape[3:])
    return np.einsum("ngchwij,hwgfcij->ngfhw", windows(layer, x), grouped).reshape(len(x), -1, *weight.shape[:2]) + bias


def inner_product(layer, x, weight, bias=0):
    matrix = weight if layer.transposed else weight.T
    if layer.per_pixel:
        return np.einsum("nchw,cu->nuhw", x, matrix) + by_channel(bias, x)
    return x.reshape(*x.shape[: layer.axis], -1) @ matrix + bias


def pooling(layer, x):
    kernel = np.array(x.shape[2:]) if layer.kernel == "global" else two(layer.kernel)
    stride, pad, size = kernel if layer.stride is None else two(layer.stride), two(layer.pad), np.array(x.shape[2:])
    count = getattr(np, layer.rounding)((size + 2 * pad - kernel) / stride).astype(int) + 1
    count -= (count - 1) * stride >= size + pad
    y = np.empty((*x.shape[:2], *count))
    for place in np.ndindex(*count):
        start = place * stride - pad
        stop = np.minimum(start + kernel, size + pad)
        window = x[:, :, max(start[0], 0) : stop[0], max(start[1], 0) : stop[1]]
        y[:, :, *place] = window.max((2, 3)) if layer.kind == "max" else window.sum((2, 3)) / np.prod(stop - start)
    return y


def upsample(layer, x):
    for axis, factor in zip((2, 3), two(layer.factor), strict=True):
        size = x.shape[axis]
        centres = (np.arange(size * factor) + 0.5) / factor - 0.5
        mix = np.array([np.interp(centres, np.arange(size), unit) for unit in np.eye(size)])
        x = x.repeat(factor, axis) if layer.mode == "nearest" else (x.swapaxes(axis, 3) @ mix).swapaxes(axis, 3)
    return x


def pad(layer, x):
    if layer.same is None:
        sides = np.broadcast_to(layer.sides, 4).reshape(2, 2)
    else:
        sides = [(kernel // 2, kernel // 2 - (kernel % 2 == 0)) for kernel in two(layer.same)]
    return np.pad(x, [(0, 0), (0, 0), *sides], "symmetric" if layer.mode == "mirror" else "constant")


def crop(layer, x, like=None):
    size = two(layer.size if like is None else like.shape[2:])
    top, left = (x.shape[2:] - size) // 2 if layer.offset is None else two(layer.offset)
    return x[:, :, top : top + size[0], left : left + size[1]]


def lrn(layer, x):
    axes = (1,) if layer.region == "across" else (2, 3)
    squares = np.pad(x * x, [(layer.size // 2 * (axis in axes),) * 2 for axis in range(4)])
    mean = sliding_window_view(squares, (layer.size,) * len(axes), axes).reshape(*x.shape, -1).mean(-1)
    return x * (layer.k + layer.alpha * mean) ** -layer.beta


def feature_sum(layer, x):
    groups = np.arange(x.shape[1]) // max(2, int(x.shape[1] * layer.split))
    same = groups[:, None] == groups
    return np.einsum("nc...,cd->nd...", x, same / (same.sum(0) if layer.mean else 1))


def batch_norm(layer, x, running_mean, running_var, weight=1, bias=0, training=True):
    axes = (0, *range(2, x.ndim))
    running = layer.running if layer.running is not None else layer.frozen or not training
    mean, variance = (running_mean, running_var) if running else (x.mean(axes), x.var(axes))
    normal = (x - by_channel(mean, x)) / np.sqrt(by_channel(variance, x) + layer.epsilon)
    return normal * by_channel(weight, x) + by_channel(bias, x)


def softmax(layer, x):
    return np.exp(x) / np.exp(x).sum(layer.axis, keepdims=True)


def dropout(layer, x):
    """The draws of a layer named "layer" at seed 0, step 0."""

    def scramble(bits):
        bits = (bits ^ bits >> 16) * 0x85EBCA6B % 2**32
        bits = (bits ^ bits >> 13) * 0xC2B2AE35 % 2**32
        return bits ^ bits >> 16

    first, second = (int(word) >> 8 for word in np.random.SeedSequence([0, 0, 0]).generate_state(2))
    salted = scramble((first + (zlib.crc32(b"layer 1") & 0xFFFFFE) * 0x1000193) % 2**32)
    bits = scramble((scramble(np.arange(x.size, dtype=np.uint64) ^ salted) + second) % 2**32)
    return x * ((bits % 2**23 + 0.5) / 2**23 >= layer.ratio).reshape(x.shape) / (1 - layer.ratio)


def range_lookup(layer, x):
    return np.select([x < bound for bound, _ in layer.rows], [value for _, value in layer.rows], layer.otherwise)


def rbm(layer, x, weight, bias, visible_bias):
    total = x.reshape(len(x), -1) @ weight.T + bias
    return total if layer.gaussian else sigmoid(total)


def flatten(layer, x):
    return x.reshape(*x.shape[: layer.axis], -1, *x.shape[layer.end_axis % x.ndim + 1 :])


def normalized(layer, terms, valid):
    divisors = {"valid": max(1, valid.sum()), "all": valid.size, "batch": len(valid), "none": 1}
    return layer.scale * terms[valid].sum() / divisors[layer.normalization]


def softmax_loss(layer, scores, labels):
    logs = np.moveaxis(scores - np.log(np.exp(scores).sum(1, keepdims=True)), 1, -1)
    target = (labels[..., None] == np.arange(scores.shape[1])) * (1 - layer.smoothing) + layer.smoothing / scores.shape[
        1
    ]
    return normalized(layer, -(target * logs).sum(-1), labels != layer.ignore_label)


def accuracy(layer, scores, labels):
    rows = zip(np.moveaxis(scores, 1, -1).reshape(labels.size, -1), labels.ravel().astype(int), strict=True)
    return np.mean(
        [(row >= row[label]).sum() <= layer.top_k for row, label in rows if label != layer.ignore_label] or 0
    )


def sigmoid_cross_entropy_loss(layer, logits, targets):
    terms = -targets * np.log(sigmoid(logits)) - (1 - targets) * np.log(sigmoid(-logits))
    return normalized(layer, terms, targets != layer.ignore_label)


def contrastive_loss(layer, a, b, similar):
    distance = np.linalg.norm((a - b).reshape(len(a), -1), axis=1)
    apart = np.maximum(layer.margin - distance**2, 0) if layer.squared else np.maximum(layer.margin - distance, 0) ** 2
    return layer.scale * np.where(similar, distance**2, apart).mean() / 2


def unchanged(layer, x, *others):
    return x


REFERENCES = {
    "Accuracy": accuracy,
    "Add": lambda layer, *xs: sum(c * x for c, x in zip(layer.coefficients or [1] * len(xs), xs, strict=True)),
    "BatchNorm": batch_norm,
    "Bias": lambda layer, x, bias: x + by_channel(bias, x),
    "Binarize": lambda layer, x: np.where(x > layer.threshold, layer.high, layer.low),
    "Concat": lambda layer, *xs: np.concatenate(xs, layer.axis),
    "ContrastiveLoss": contrastive_loss,
    "Convolution": convolution,
    "Crop": crop,
    "Deconvolution": deconvolution,
    "Dropout": dropout,
    "EuclideanLoss": lambda layer, a, b: layer.scale * np.square(a.ravel() - b.ravel()).sum() / (2 * len(a)),
    "FeatureMemory": unchanged,  # On a first frame; later ones have a test of their own.
    "FeatureSum": feature_sum,
    "Flatten": flatten,
    "Identity": unchanged,
    "InnerProduct": inner_product,
    "LRN": lrn,
    "LocallyConnected": locally_connected,
    "Maximum": lambda layer, *xs: np.max(np.broadcast_arrays(*xs), 0),
    "Multiply": lambda layer, *xs: np.prod(np.broadcast_arrays(*xs), 0),
    "PReLU": lambda layer, x, weight: np.maximum(x, 0) + by_channel(weight, x) * np.minimum(x, 0),
    "Pad": pad,
    "Pooling": pooling,
    "Power": lambda layer, x: (layer.shift + layer.scale * x) ** layer.power,
    "Probe": unchanged,
    "RBM": rbm,
    "RangeLookup": range_lookup,
    "ReLU": lambda layer, x: np.maximum(x, 0) + layer.slope * np.minimum(x, 0),
    "Reshape": lambda layer, x: x.reshape([size or x.shape[k] for k, size in enumerate(layer.sizes)]),
    "Scale": lambda layer, x, weight, bias=0: x * by_channel(weight, x) + by_channel(bias, x),
    "Sigmoid": lambda layer, x: sigmoid(x),
    "SigmoidCrossEntropyLoss": sigmoid_cross_entropy_loss,
    "Slice": lambda layer, x: np.split(x, layer.parts or layer.points, layer.axis),
    "Softmax": softmax,
    "SoftmaxLoss": softmax_loss,
    "Split": lambda layer, x: [x] * layer.parts,
    "StopGradient": unchanged,
    "Subtract": lambda layer, a, b: a - b,
    "SumLoss": lambda layer, x: layer.scale * x.sum(),
    "Tanh": lambda layer, x: layer.outer * np.tanh(layer.inner * x),
    "Threshold": lambda layer, x: np.where(x > layer.threshold, x, layer.fill),
    "Upsample": upsample,
}
