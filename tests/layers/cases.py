"""For each layer, a strategy for (layer, inputs, further arguments of check_layer)."""

import numpy as np
from hypothesis import strategies as st

from flowlayers import layers as L
from flowlayers.layers import for_tasks
from flowlayers.testing import arrays, labels, shapes

either = st.sampled_from
IMAGES = shapes(4, max_side=4, max_channels=11)
ANY = st.one_of(IMAGES, shapes(2), shapes(3, max_channels=9))
NORMALIZATIONS = either(["valid", "all", "batch", "none"])
MODES = ["bilinear", "bicubic", "nearest"]
SCALES = either([2, 0.5, 1.25, (0.625, 1.75)])


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


def weights(count):
    return st.tuples(*[either([0.5, 2.0, 0.0, 0.125])] * count)


def simple(kind, /, shape=ANY, least=-2.0, options=None, **settings):
    return st.tuples(st.builds(kind, **settings), st.tuples(arrays(shape, least)), st.just(options or {}))


@st.composite
def windowed(draw, kind):
    kernel, stride, dilation, pad = draw(pairs(1, 3)), draw(pairs(1, 2)), draw(pairs(1, 2)), draw(pairs(0, 2))
    groups, reach = draw(st.integers(1, 2)), np.array(dilation) * (np.array(kernel) - 1) + 1
    channels, filters = groups * draw(st.integers(1, 3)), groups * draw(st.integers(1, 4))
    if kind is L.Deconvolution:
        size, pad = draw(pairs(1, 3)), tuple(np.minimum(pad, (reach - 1) // 2).tolist())
    else:
        size = np.maximum(reach - 2 * np.array(pad), 1) + draw(pairs(0, 1 if kind is L.LocallyConnected else 3))
    more = {}
    if kind is L.Convolution and groups == 1 and draw(st.booleans()):
        rows = st.lists(st.integers(0, channels - 1), min_size=1, unique=True).map(tuple)
        more["table"] = (tuple(range(channels)), *(draw(rows) for _ in range(filters - 1)))
    layer = kind(filters, kernel, stride, pad, dilation, groups, bias=draw(st.booleans()), **more)
    return layer, (draw(arrays((draw(st.integers(1, 2)), channels, *map(int, size)))),), {}


@st.composite
def inner_product(draw):
    x = draw(arrays(st.one_of(shapes(4, max_side=2, max_channels=4), shapes(2))))
    per_pixel = x.ndim == 4 and draw(st.booleans())
    axis = 1 if per_pixel else draw(st.integers(1 - x.ndim, x.ndim - 1))
    return (
        L.InnerProduct(draw(st.integers(1, 9)), axis, draw(st.booleans()), per_pixel, bias=draw(st.booleans())),
        (x,),
        {},
    )


@st.composite
def pooling(draw):
    kind, kernel = draw(either(["max", "average"])), draw(pairs(1, 3))
    x = draw(arrays(shapes(4, min_side=3, max_side=6, max_channels=11)))
    if draw(st.integers(0, 4)) == 4:
        return L.Pooling(kind, "global"), (x,), {}
    pad = tuple(draw(st.integers(0, side - 1)) for side in kernel)
    return L.Pooling(kind, kernel, draw(st.none() | pairs(1, 3)), pad, draw(either(["floor", "ceil"]))), (x,), {}


@st.composite
def batch_norm(draw):
    shape = draw(ANY.map(lambda shape: (shape[0] + 3, *shape[1:])))
    layer = L.BatchNorm(
        epsilon=1e-3,
        running=draw(either([None, None, True, False])),
        weight=draw(st.booleans()),
        bias=draw(st.booleans()),
    )
    return layer, (draw(arrays(shape)),), {}


@st.composite
def crop(draw):
    size, spare = draw(pairs(1, 3)), draw(pairs(0, 3))
    x = draw(arrays((2, draw(st.integers(1, 9)), size[0] + spare[0], size[1] + spare[1])))
    offset = draw(st.none() | st.tuples(*(st.integers(0, room) for room in spare)))
    if draw(st.booleans()):
        return L.Crop(size, offset), (x,), {}
    return L.Crop(offset=offset), (x, draw(arrays((2, 1, *size)))), {}


@st.composite
def crop_from_axis(draw):
    x = draw(arrays(ANY))
    axis = draw(st.integers(1, x.ndim - 1))
    size = tuple(draw(st.integers(1, side)) for side in x.shape[axis:])
    offset = tuple(draw(st.integers(0, side - part)) for side, part in zip(x.shape[axis:], size, strict=True))
    return L.Crop(size, draw(either([offset, None])), axis=draw(either([axis, axis - x.ndim]))), (x,), {}


@st.composite
def resize(draw):
    x, mode = draw(arrays(shapes(4, min_side=2, max_side=6, max_channels=5))), draw(either(MODES))
    flags = {name: mode != "nearest" and draw(st.booleans()) for name in ("align_corners", "antialias")}
    way = draw(either(["size", "scale", "like"]))
    if way == "like":
        return L.Resize(mode=mode, **flags), (x, draw(arrays((len(x), 1, *draw(pairs(1, 7)))))), {}
    return L.Resize(**{way: draw(pairs(1, 8) if way == "size" else SCALES)}, mode=mode, **flags), (x,), {}


@st.composite
def normalisation(draw, kind):
    shape = draw(ANY)
    settings = {name: draw(st.booleans()) for name in ("weight", "bias")[: 1 if kind is L.RMSNorm else 2]}
    if kind is L.GroupNorm:
        settings["groups"] = draw(either([groups for groups in (3, 2, shape[1], 1) if shape[1] % groups == 0]))
    else:
        axis = draw(st.integers(1, len(shape) - 1))
        axes = draw(either([*range(1, len(shape) - axis + 1), -1]))
        settings |= {"axis": draw(either([axis, axis - len(shape)])), "axes": axes}
    return kind(epsilon=draw(either([1e-2, 0.5])), **settings), (draw(arrays(shape)),), {}


@st.composite
def attention(draw):
    heads, records = draw(st.integers(1, 3)), draw(st.integers(1, 3))
    width, flags = heads * draw(st.integers(1, 3)), [draw(st.booleans()) for _ in range(3)]
    layer = L.Attention(heads, draw(either([0.0, 0.25])), flags[0], qkv_bias=flags[1], out_bias=flags[2])
    lengths = draw(st.lists(st.integers(2, 5), min_size=1, max_size=2))
    return layer, [draw(arrays((records, length, width), -1, 1)) for length in lengths], {}


@st.composite
def matmul(draw):
    rows, depth, columns = (draw(st.integers(1, 5)) for _ in range(3))
    first, second = draw(either([((2,), (2,)), ((), ()), ((2, 3), (2, 1)), ((3, 1), (3, 2))]))
    rows = rows if first else depth  # A net is checked at one batch size for all its inputs.
    return L.MatMul(), (draw(arrays((*first, rows, depth))), draw(arrays((*second, depth, columns)))), {}


@st.composite
def permute(draw):
    x = draw(arrays(ANY))
    return L.Permute(tuple(draw(st.permutations(range(x.ndim))))), (x,), {}


@st.composite
def argmax(draw):
    x = draw(arrays(ANY))
    axis = draw(st.integers(1, x.ndim - 1))
    top_k = draw(st.none() | st.integers(1, min(3, x.shape[axis])))
    return L.ArgMax(draw(either([axis, axis - x.ndim])), top_k), (x,), {}


@st.composite
def embedding(draw):
    count = draw(st.integers(1, 9))
    return (
        L.Embedding(count, draw(st.integers(1, 9))),
        (draw(labels(draw(either([(3,), (2, 4), (2, 1, 3)])), count)),),
        {},
    )


@st.composite
def dice(draw):
    shape = draw(ANY.map(lambda shape: (shape[0], shape[1] + 1, *shape[2:])))
    targets = draw(either(["labels", "soft", "masks"]))
    layer = L.DiceLoss(draw(either([1.0, 0.1])), shape[1], targets == "masks", scale=draw(either([1, 0.3])))
    if targets == "labels":
        return layer, (draw(arrays(shape)), draw(labels((shape[0], *shape[2:]), shape[1] + 1))), {}
    given = draw(arrays(shape, 0, 1))
    given = np.where(given > 0.8, np.float32(shape[1]), given) if layer.sigmoid else given
    return layer, (draw(arrays(shape)), given), {"constant": [1]}


@st.composite
def combination(draw, kind):
    shape, count = draw(ANY), 2 if kind is L.Subtract else draw(st.integers(2, 3))
    narrow = tuple(draw(either([size, size, 1])) if axis else size for axis, size in enumerate(shape))
    inputs = [draw(arrays(each)) + np.float32(0.01 * k) for k, each in enumerate([shape, narrow, shape][:count])]
    coefficients = draw(st.none() | st.tuples(*[either([1.0, -0.5, 2.0])] * count))
    return (kind(coefficients) if kind is L.Add else kind()), inputs, {}


@st.composite
def along_axis(draw, kind):
    shape = draw(ANY)
    axis = draw(st.integers(-len(shape), len(shape) - 1))

    def sized(size):
        return arrays(tuple(size if k == axis % len(shape) else old for k, old in enumerate(shape)))

    sizes = draw(st.lists(st.integers(1, 3), min_size=1, max_size=3))
    if kind is L.Softmax:
        return kind(axis), (draw(arrays(shape)),), {}
    if kind is L.Flatten:
        return kind(axis, draw(st.integers(axis % len(shape) - len(shape), -1))), (draw(arrays(shape)),), {}
    if kind is L.Concat:
        return kind(axis), [draw(sized(size)) for size in sizes], {}
    if draw(st.booleans()):
        return kind(len(sizes), axis=axis), (draw(sized(len(sizes) * sizes[0])),), {}
    return kind(points=tuple(np.cumsum(sizes)[:-1].tolist()), axis=axis), (draw(sized(sum(sizes))),), {}


@st.composite
def classifier(draw, kind):
    scores = draw(arrays(ANY))
    classes = scores.shape[1]
    settings = {"top_k": draw(st.integers(1, classes)), "ignore_label": draw(either([None, 0, classes]))}
    if kind is L.SoftmaxLoss:
        settings |= {
            "smoothing": draw(either([0, 0.2])),
            "normalization": draw(NORMALIZATIONS),
            "scale": draw(either([1, 0.3])),
            "class_weights": draw(st.none() | weights(classes)),
            "gamma": draw(either([0, 0, 2, 0.5])) if classes > 1 else 0,
        }
        if classes > 1 and draw(st.integers(0, 2)) == 2:
            return kind(**settings), (scores, draw(arrays(scores.shape, 0, 1))), {"constant": [1]}
    given = draw(labels((len(scores), *scores.shape[2:]), classes + (settings["ignore_label"] == classes)))
    return kind(**settings), (scores, given), {}


@st.composite
def two_alike(draw, kind):
    shape, scale = draw(ANY), draw(either([1, 2.5]))
    a, b = draw(arrays(shape)), draw(arrays(shape, -1, 1.5))
    if kind is L.EuclideanLoss:
        return kind(scale=scale), (a, b.reshape(len(b), -1) if draw(st.booleans()) else b), {}
    if kind is L.HuberLoss:
        return kind(draw(either([1.0, 0.3])), draw(NORMALIZATIONS), scale=scale), (a, b), {}
    if kind is L.ContrastiveLoss:
        shrink = np.float32(a[0].size ** -0.5)
        layer = kind(draw(either([0.5, 3.0])), draw(st.booleans()), scale=scale)
        return layer, (a * shrink, b * shrink, draw(labels(shape[:1], 2))), {}
    targets = np.where(b > 1, -1, abs(b))
    if kind is L.FocalLoss:
        more = {"gamma": draw(either([2, 0.5, 0])), "alpha": draw(either([0.25, None]))}
    else:
        more = {"positive_weight": draw(either([1.0, 3.0]) | weights(shape[1]))}
    return (
        kind(ignore_label=-1, normalization=draw(NORMALIZATIONS), scale=scale, **more),
        (a, targets),
        {"constant": [1]},
    )


@st.composite
def feature_memory(draw):
    x = draw(arrays(IMAGES))
    return (
        L.FeatureMemory(draw(st.integers(-2, 2))),
        (x, draw(labels((len(x), 2, 4), 4))),
        {"phase": draw(either(["test", "train"]))},
    )


CASES = {
    **{kind.__name__: windowed(kind) for kind in (L.Convolution, L.Deconvolution, L.LocallyConnected)},
    **{kind.__name__: combination(kind) for kind in (L.Add, L.Subtract, L.Multiply, L.Maximum)},
    **{kind.__name__: along_axis(kind) for kind in (L.Softmax, L.Flatten, L.Concat, L.Slice)},
    **{kind.__name__: classifier(kind) for kind in (L.SoftmaxLoss, L.Accuracy)},
    **{kind.__name__: two_alike(kind) for kind in (L.EuclideanLoss, L.ContrastiveLoss, L.SigmoidCrossEntropyLoss)},
    **{kind.__name__: simple(kind) for kind in (L.Sigmoid, L.Identity, L.Probe, L.Bias, L.SiLU)},
    **{kind.__name__: two_alike(kind) for kind in (L.HuberLoss, L.FocalLoss)},
    **{kind.__name__: normalisation(kind) for kind in (L.LayerNorm, L.RMSNorm, L.GroupNorm)},
    **{
        kind.__name__: st.tuples(st.just(kind()), st.tuples(arrays(ANY, -5, 5)), st.just({}))
        for kind in (L.HardSigmoid, L.HardSwish)
    },
    "AdaptivePooling": simple(L.AdaptivePooling, IMAGES, kind=either(["max", "average"]), size=pairs(1, 5)),
    "ArgMax": argmax(),
    "Mirror": simple(for_tasks.Mirror, IMAGES),
    "StandardisedLoss": st.tuples(
        st.just(for_tasks.StandardisedLoss((0.5, 3.0, 1.0))), st.tuples(arrays((2, 3)), arrays((2, 3))), st.just({})
    ),
    "Attention": attention(),
    "BatchNorm": batch_norm(),
    "Binarize": simple(L.Binarize, threshold=either([0.0, 0.5]), low=either([0.0, -1.0])),
    "Clip": simple(L.Clip, low=either([None, -1.0, 0]), high=either([0.5, None])),
    "Crop": crop() | crop_from_axis(),
    "DiceLoss": dice(),
    "DropPath": simple(L.DropPath, ANY.map(lambda shape: (5, *shape[1:])), ratio=either([0.5, 0.25, 0.0])),
    "Dropout": simple(L.Dropout, ratio=either([0.5, 0.25, 0.0])),
    "Embedding": embedding(),
    "FeatureMemory": feature_memory(),
    "FeatureSum": simple(L.FeatureSum, split=either([1.0, 0.4, 0.1]), mean=st.booleans()),
    "GELU": simple(L.GELU, least=-4.0, approximate=st.booleans()),
    "InnerProduct": inner_product(),
    "LRN": simple(
        L.LRN,
        IMAGES,
        size=either([3, 5, 1]),
        beta=either([0.75, 0.6]),
        k=either([1.0, 2.0]),
        region=either(["across", "within"]),
    ),
    "MatMul": matmul(),
    "PReLU": simple(L.PReLU, shared=st.booleans()),
    "Pad": st.one_of(
        simple(
            L.Pad,
            IMAGES,
            sides=st.integers(0, 2) | st.tuples(*[st.integers(0, 3)] * 4),
            mode=either(["zero", "mirror"]),
        ),
        simple(L.Pad, IMAGES, same=pairs(1, 4), mode=either(["zero", "mirror"])),
    ),
    "Permute": permute(),
    "Pooling": pooling(),
    "Power": simple(
        L.Power, least=0.25, power=either([2, 0.5, -1.5, 3, 1, 0]), scale=either([1.0, 0.5]), shift=either([0.0, 1.0])
    ),
    "Prepend": simple(L.Prepend, count=st.integers(1, 3)),
    "RBM": simple(L.RBM, shapes(4, max_side=2, max_channels=3), units=st.integers(1, 9), gaussian=st.booleans()),
    "RangeLookup": simple(
        L.RangeLookup, rows=either([((0, 5),), ((-1, 3), (1, 7), (0.5, 9))]), otherwise=either([0, -2])
    ),
    "ReLU": simple(L.ReLU, slope=either([0.0, 0.1, -0.5])),
    "Reshape": simple(L.Reshape, IMAGES, sizes=either([(0, -1), (-1,), (0, 0, -1), (0, -1, 1, 0)])),
    "Resize": resize(),
    "Scale": simple(L.Scale, bias=st.booleans()),
    "Split": simple(L.Split, parts=st.integers(1, 3)),
    "StopGradient": simple(L.StopGradient, options={"constant": [0]}),
    "SumLoss": simple(L.SumLoss, scale=either([1, 0.3])),
    "Tanh": simple(L.Tanh, outer=either([1.0, 1.7159]), inner=either([1.0, 2 / 3])),
    "Threshold": simple(L.Threshold, threshold=either([0.0, 0.5]), fill=either([0.0, -3.0])),
    "Upsample": simple(
        L.Upsample, shapes(4, max_side=3, max_channels=9), factor=pairs(1, 3), mode=either(["nearest", "bilinear"])
    ),
}
