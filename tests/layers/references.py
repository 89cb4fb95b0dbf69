"""Each layer in float64 NumPy, as a function of the layer, its inputs and its parameters. No kernel code is used."""

import math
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
    for axis in range(first := layer.axis % x.ndim, x.ndim):
        size = like.shape[axis] if like is not None else np.broadcast_to(layer.size, x.ndim - first)[axis - first]
        offsets = (x.shape[axis] - size) // 2 if layer.offset is None else layer.offset
        x = x.take(np.arange(size) + np.broadcast_to(offsets, x.ndim - first)[axis - first], axis)
    return x


def adaptive_pooling(layer, x):
    for axis, count in zip((2, 3), two(layer.size), strict=True):
        size = x.shape[axis]
        parts = (
            x.take(range(math.floor(i * size / count), math.ceil((i + 1) * size / count)), axis) for i in range(count)
        )
        x = np.stack([part.max(axis) if layer.kind == "max" else part.mean(axis) for part in parts], axis)
    return x


def interpolation(old, new, step, mode, align_corners, antialias):
    """The matrix (new, old) for one axis."""
    if old == new and (mode != "bicubic" or antialias):
        return np.eye(old)
    if mode == "nearest":
        step = 0.5 if new == 2 * old else step
        return np.eye(old)[np.minimum(np.arange(new) * step + 1e-9, old - 1).astype(int)]
    centres = np.arange(new) * step if align_corners and not antialias else (np.arange(new) + 0.5) * step - 0.5
    pixels = np.arange(old) if antialias else np.arange(-4, old + 4)
    d, a = abs(pixels - centres[:, None]) / (max(step, 1) if antialias else 1), -0.5 if antialias else -0.75
    cubic = np.select([d < 1, d < 2], [np.polyval([a + 2, -a - 3, 0, 1], d), a * np.polyval([1, -5, 8, -4], d)])
    weights = np.maximum(1 - d, 0) if mode == "bilinear" else cubic
    return weights / weights.sum(1, keepdims=True) @ np.eye(old)[pixels.clip(0, old - 1)]


def resize(layer, x, like=None):
    old = np.array(x.shape[2:])
    new = (old * two(layer.scale)).astype(int) if layer.scale else two(layer.size or like.shape[2:])
    steps = 1 / two(layer.scale) if layer.scale else old / new
    if layer.align_corners:
        steps = (old - 1) / np.maximum(new - 1, 1) * (new > 1)
    settings = layer.mode, layer.align_corners, layer.antialias
    down, across = (interpolation(*axis, *settings) for axis in zip(old, new, steps, strict=True))
    return down @ x @ across.T


def layer_norm(layer, x, weight=1, bias=0, centred=True):
    axes = tuple(range(x.ndim)[layer.axis :][: None if layer.axes == -1 else layer.axes])
    last = tuple(range(-len(axes), 0))
    x = np.moveaxis(x, axes, last)
    mean = x.mean(last, keepdims=True) if centred else 0
    y = (x - mean) / np.sqrt(np.square(x - mean).mean(last, keepdims=True) + layer.epsilon)
    return np.moveaxis(y * weight + bias, last, axes)


def group_norm(layer, x, weight=1, bias=0):
    rows = x.reshape(len(x) * layer.groups, -1).T
    normal = ((rows - rows.mean(0)) / np.sqrt(rows.var(0) + layer.epsilon)).T.reshape(x.shape)
    return normal * by_channel(weight, x) + by_channel(bias, x)


def gelu(layer, x):
    if layer.approximate:
        return x * sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))
    return x * np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2


def attention(layer, x, context=None, *, qkv_weight, out_weight, qkv_bias=0, out_bias=0):
    context, width = x if context is None else context, x.shape[2]
    own, other = (tokens @ qkv_weight.T + qkv_bias for tokens in (x, context))
    kept = draws((len(x), layer.heads, x.shape[1], context.shape[1])) >= layer.dropout
    heads = []
    for head, columns in enumerate(np.arange(width).reshape(layer.heads, -1)):
        powers = np.exp(np.einsum("ntd,nsd->nts", own[..., columns], other[..., width + columns]) / len(columns) ** 0.5)
        powers = np.tril(powers) if layer.causal else powers
        weights = powers / powers.sum(2, keepdims=True) * kept[:, head] / (1 - layer.dropout)
        heads.append(weights @ other[..., 2 * width + columns])
    return np.concatenate(heads, 2) @ out_weight.T + out_bias


def argmax(layer, x):
    return np.argsort(-x, layer.axis, kind="stable").take(range(layer.top_k) if layer.top_k else 0, layer.axis)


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


def draws(shape):
    """The draws of a layer named "layer" at seed 0, step 0."""

    def scramble(bits):
        bits = (bits ^ bits >> 16) * 0x85EBCA6B % 2**32
        bits = (bits ^ bits >> 13) * 0xC2B2AE35 % 2**32
        return bits ^ bits >> 16

    first, second = (int(word) >> 8 for word in np.random.SeedSequence([0, 0, 0]).generate_state(2))
    salted = scramble((first + (zlib.crc32(b"layer 1") & 0xFFFFFE) * 0x1000193) % 2**32)
    bits = scramble((scramble(np.arange(math.prod(shape), dtype=np.uint64) ^ salted) + second) % 2**32)
    return ((bits % 2**23 + 0.5) / 2**23).reshape(shape)


def dropout(layer, x):
    return x * (draws(x.shape) >= layer.ratio) / (1 - layer.ratio)


def drop_path(layer, x):
    return (x.T * (draws((len(x),)) >= layer.ratio)).T / (1 - layer.ratio)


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


def targets_of(layer, scores, labels):
    """The targets with the classes last, and whether each counts."""
    if labels.shape == scores.shape:
        return np.moveaxis(labels, 1, -1), np.ones(labels[:, 0].shape, bool)
    return labels[..., None] == np.arange(scores.shape[1]), labels != layer.ignore_label


def softmax_loss(layer, scores, labels):
    p = np.moveaxis(np.exp(scores) / np.exp(scores).sum(1, keepdims=True), 1, -1)
    (target, valid), weights = targets_of(layer, scores, labels), np.array(layer.class_weights or 1.0)
    smoothed = target * (1 - layer.smoothing) + layer.smoothing / scores.shape[1]
    terms = -(weights * smoothed * (1 - p) ** layer.gamma * np.log(p)).sum(-1)
    if layer.class_weights and layer.normalization == "valid" and labels.shape != scores.shape:
        return layer.scale * terms[valid].sum() / (weights[labels[valid].astype(int)].sum() or 1)
    return normalized(layer, terms, valid)


def dice_loss(layer, scores, labels):
    if layer.sigmoid:
        p, target, valid = (
            np.moveaxis(each, 1, -1) for each in (sigmoid(scores), labels, labels != layer.ignore_label)
        )
    else:
        p = np.moveaxis(np.exp(scores) / np.exp(scores).sum(1, keepdims=True), 1, -1)
        target, valid = targets_of(layer, scores, labels)
        valid = np.broadcast_to(valid[..., None], p.shape)
    pairs = [(p[..., c][valid[..., c]], target[..., c][valid[..., c]]) for c in range(scores.shape[1])]
    return layer.scale * (
        1 - np.mean([(2 * a @ b + layer.epsilon) / ((a + b).sum() + layer.epsilon) for a, b in pairs])
    )


def standardised_loss(layer, a, b):
    distance = np.abs(a - b) / layer.deviations
    return np.mean(np.minimum(distance, 1) ** 2 / 2 + np.maximum(distance - 1, 0))


def huber_loss(layer, a, b):
    distance = abs(a - b.reshape(a.shape))
    near = np.minimum(distance, layer.delta)
    return normalized(layer, near**2 / 2 + layer.delta * (distance - near), np.ones(a.shape, bool))


def focal_loss(layer, logits, targets):
    p, valid = sigmoid(logits), targets != layer.ignore_label
    targets = targets * valid
    entropy = -targets * np.log(p) - (1 - targets) * np.log(1 - p)
    weights = 1 if layer.alpha is None else np.interp(targets, [0, 1], [1 - layer.alpha, layer.alpha])
    return normalized(layer, weights * (p + targets - 2 * p * targets) ** layer.gamma * entropy, valid)


def accuracy(layer, scores, labels):
    rows = zip(np.moveaxis(scores, 1, -1).reshape(labels.size, -1), labels.ravel().astype(int), strict=True)
    return np.mean(
        [(row >= row[label]).sum() <= layer.top_k for row, label in rows if label != layer.ignore_label] or 0
    )


def sigmoid_cross_entropy_loss(layer, logits, targets):
    terms = -by_channel(layer.positive_weight, logits) * targets * np.log(sigmoid(logits)) - (1 - targets) * np.log(
        sigmoid(-logits)
    )
    return normalized(layer, terms, targets != layer.ignore_label)


def contrastive_loss(layer, a, b, similar):
    distance = np.linalg.norm((a - b).reshape(len(a), -1), axis=1)
    apart = np.maximum(layer.margin - distance**2, 0) if layer.squared else np.maximum(layer.margin - distance, 0) ** 2
    return layer.scale * np.where(similar, distance**2, apart).mean() / 2


def unchanged(layer, x, *others):
    return x


REFERENCES = {
    "Accuracy": accuracy,
    "AdaptivePooling": adaptive_pooling,
    "Add": lambda layer, *xs: sum(c * x for c, x in zip(layer.coefficients or [1] * len(xs), xs, strict=True)),
    "ArgMax": argmax,
    "Attention": attention,
    "BatchNorm": batch_norm,
    "Bias": lambda layer, x, bias: x + by_channel(bias, x),
    "Binarize": lambda layer, x: np.where(x > layer.threshold, layer.high, layer.low),
    "Clip": lambda layer, x: x.clip(layer.low, layer.high),
    "Concat": lambda layer, *xs: np.concatenate(xs, layer.axis),
    "ContrastiveLoss": contrastive_loss,
    "Convolution": convolution,
    "Crop": crop,
    "Deconvolution": deconvolution,
    "DiceLoss": dice_loss,
    "DropPath": drop_path,
    "Dropout": dropout,
    "Embedding": lambda layer, x, weight: weight[x.astype(int)],
    "EuclideanLoss": lambda layer, a, b: layer.scale * np.square(a.ravel() - b.ravel()).sum() / (2 * len(a)),
    "FeatureMemory": unchanged,  # On a first frame; later ones have a test of their own.
    "FeatureSum": feature_sum,
    "Flatten": flatten,
    "FocalLoss": focal_loss,
    "GELU": gelu,
    "GroupNorm": group_norm,
    "HardSigmoid": lambda layer, x: (x + 3).clip(0, 6) / 6,
    "HardSwish": lambda layer, x: x * (x + 3).clip(0, 6) / 6,
    "HuberLoss": huber_loss,
    "Identity": unchanged,
    "InnerProduct": inner_product,
    "LRN": lrn,
    "LayerNorm": layer_norm,
    "LocallyConnected": locally_connected,
    "MatMul": lambda layer, a, b: a @ b,
    "Maximum": lambda layer, *xs: np.max(np.broadcast_arrays(*xs), 0),
    "Mirror": lambda layer, x: x[..., ::-1],
    "StandardisedLoss": standardised_loss,
    "Multiply": lambda layer, *xs: np.prod(np.broadcast_arrays(*xs), 0),
    "PReLU": lambda layer, x, weight: np.maximum(x, 0) + by_channel(weight, x) * np.minimum(x, 0),
    "Pad": pad,
    "Permute": lambda layer, x: x.transpose(layer.axes),
    "Pooling": pooling,
    "Power": lambda layer, x: (layer.shift + layer.scale * x) ** layer.power,
    "Prepend": lambda layer, x, weight: np.stack([np.concatenate([weight, record]) for record in x]),
    "Probe": unchanged,
    "RBM": rbm,
    "RMSNorm": lambda layer, x, weight=1: layer_norm(layer, x, weight, centred=False),
    "RangeLookup": range_lookup,
    "ReLU": lambda layer, x: np.maximum(x, 0) + layer.slope * np.minimum(x, 0),
    "Reshape": lambda layer, x: x.reshape([size or x.shape[k] for k, size in enumerate(layer.sizes)]),
    "Resize": resize,
    "Scale": lambda layer, x, weight, bias=0: x * by_channel(weight, x) + by_channel(bias, x),
    "SiLU": lambda layer, x: x * sigmoid(x),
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
