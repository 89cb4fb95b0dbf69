"""The layers that only nets from Caffe use, in float64 NumPy and plain loops. No kernel code is used."""

import numpy as np

from tests.layers.references import by_channel, interpolation, two


def argmax(layer, x):
    def best(row):
        return np.array(sorted(zip(row, range(len(row)), strict=True), reverse=True)[: layer.top_k]).T

    if layer.axis is not None:
        return np.apply_along_axis(lambda row: best(row)[0 if layer.values else 1], layer.axis, x)
    found = np.array([best(record.ravel())[::-1][: 1 + layer.values] for record in x])
    return found.reshape(found.shape + (1,) * (x.ndim - 3))


def interp(layer, x, like=None):
    x = x[:, :, layer.trim[0] : x.shape[2] - layer.trim[1], layer.trim[0] : x.shape[3] - layer.trim[1]]
    shrunk = (np.array(x.shape[2:]) - 1) // layer.shrink + 1
    size = like.shape[2:] if like is not None else two(layer.size or shrunk + (shrunk - 1) * (layer.zoom - 1))
    down, across = (
        interpolation(old, new, (old - 1) / max(new - 1, 1), "bilinear", True, False)
        for old, new in zip(x.shape[2:], size, strict=True)
    )
    return down @ x @ across.T


def normalize(layer, x, weight):
    squares = np.square(x).sum(tuple(range(1, x.ndim if layer.record else 2)), keepdims=True)
    return x * by_channel(weight, x) * (squares + layer.epsilon) ** -0.5


def shuffle_channel(layer, x):
    run = x.shape[1] // layer.groups
    return x[:, [group * run + place for place in range(run) for group in range(layer.groups)]]


def pooling_mask(layer, x):
    """For windows that tile the image, and may hang over its edge."""
    (down, across), numbers = two(layer.kernel), np.arange(x[0, 0].size).reshape(x.shape[2:])
    rows = [
        [
            numbers[i : i + down, j : j + across].ravel()[
                x[:, :, i : i + down, j : j + across].reshape(*x.shape[:2], -1).argmax(2)
            ]
            for j in range(0, x.shape[3], across)
        ]
        for i in range(0, x.shape[2], down)
    ]
    return np.array(rows).transpose(2, 3, 0, 1)


def unpool(layer, x, mask, like):
    y = np.zeros((*x.shape[:2], *like.shape[2:]))
    for place in np.ndindex(x.shape):
        y[place[:2]].flat[int(mask[place])] = x[place]
    return y


def prior_box(layer, features, image):
    (rows, columns), (height, width) = features.shape[2:], layer.image_size or image.shape[2:]
    down, across = layer.step or (height / rows, width / columns)
    boxes = []
    for row, column in np.ndindex(rows, columns):
        x, y = (column + layer.offset) * across, (row + layer.offset) * down
        for h, w in layer.sizes:
            boxes += [(x - w / 2) / width, (y - h / 2) / height, (x + w / 2) / width, (y + h / 2) / height]
    return np.array([[np.clip(boxes, 0, 1) if layer.clip else boxes, layer.variances * (len(boxes) // 4)]])


def decoded(layer, offset, prior, variance):
    (left, top, right, bottom), (a, b, c, d) = prior, offset * (variance if layer.uses_variances else 1)
    w, h = (1, 1) if layer.coding == "corner" else (right - left, bottom - top)
    box = [left + a * w, top + b * h, right + c * w, bottom + d * h]
    if layer.coding == "center_size":
        x, y, w, h = (left + right) / 2 + a * w, (top + bottom) / 2 + b * h, w * np.exp(c), h * np.exp(d)
        box = [x - w / 2, y - h / 2, x + w / 2, y + h / 2]
    return np.clip(box, 0, 1) if layer.clip else box


def jaccard(a, b):
    w, h = min(a[2], b[2]) - max(a[0], b[0]), min(a[3], b[3]) - max(a[1], b[1])
    return w * h / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - w * h) if min(w, h) > 0 else 0


def detection_output(layer, offsets, scores, priors):
    anchors, variances = priors[0].reshape(2, -1, 4)
    count = len(anchors)
    result = np.full((len(scores), 1, layer.keep or layer.classes * min(count, layer.top_k or count), 7), -1.0)
    for image in range(len(scores)):
        rows = []
        for label in sorted(set(range(layer.classes)) - {layer.background}):
            marks, limit, kept = scores[image].reshape(count, -1)[:, label], layer.overlap, []
            offered = [k for k in range(count) if layer.threshold is None or marks[k] > layer.threshold]
            for k in sorted(offered, key=lambda k: -marks[k])[: layer.top_k]:
                offset = offsets[image].reshape(count, -1, 4)[k, 0 if layer.shared_boxes else label]
                box = decoded(layer, offset, anchors[k], variances[k])
                if all(jaccard(box, other[3:]) <= limit for other in kept):
                    kept.append([0, label, marks[k], *box])
                    limit = limit * layer.eta if limit > 0.5 else limit
            rows += kept
        best = sorted(rows, key=lambda row: -row[2])[: layer.keep]
        result[image, 0, : len(best)] = np.reshape(sorted(best, key=lambda row: row[1]), (-1, 7))
    return result


REFERENCES = {
    "CaffeArgMax": argmax,
    "DetectionOutput": detection_output,
    "Interp": interp,
    "Normalize": normalize,
    "PoolingMask": pooling_mask,
    "PriorBox": prior_box,
    "ShuffleChannel": shuffle_channel,
    "Unpool": unpool,
}
