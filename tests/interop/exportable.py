"""Each layer that can be exported, in its various settings, on an image of (4, 7, 6)."""

import flowlayers as fl
from flowlayers import layers as L
from flowlayers.layers import detection, for_tasks, from_caffe


def both(layer):
    return lambda x: layer(x, L.Sigmoid()(x))


def positive(layer):
    return lambda x: layer(L.Sigmoid()(x))


def on_tokens(layer):
    return lambda x: layer(L.Flatten(1, 2)(x))


def unpooled(x):
    mask = from_caffe.PoolingMask("max", 2, rounding="ceil")(x)
    return from_caffe.Unpool(2)(L.Pooling("max", 2, rounding="ceil")(x), mask, x)


FOR_CAFFE = {
    "Add": [both(L.Add()), both(L.Add((0.5, -2))), lambda x: L.Add()(x, L.Pooling("average", "global")(x))],
    "BatchNorm": [
        L.BatchNorm(),
        L.BatchNorm(weight=False),
        L.BatchNorm(weight=False, bias=False, debiased=True),
        L.BatchNorm(running=False),
    ],
    "Bias": [L.Bias(), L.Bias(axis=2, axes=-1)],
    "Binarize": [L.Binarize(), L.Binarize(0.2, -1, 3)],
    "Concat": [both(L.Concat()), both(L.Concat(-1))],
    "Convolution": [
        L.Convolution(6, (3, 2), (2, 1), (1, 2), (1, 2), groups=2),
        L.Convolution(2, 3, table=((0, 1), (1, 2, 3)), bias=False),
    ],
    "Crop": [L.Crop((3, 4)), L.Crop(5, offset=(2, 0)), lambda x: L.Crop()(x, L.Pooling("max", 2)(x))],
    "Deconvolution": [L.Deconvolution(6, (3, 2), (2, 3), (1, 0), (1, 2), groups=2)],
    "Dropout": [L.Dropout()],
    "Flatten": [L.Flatten(), L.Flatten(1, 2), L.Flatten(0, 1)],
    "Identity": [L.Identity()],
    "InnerProduct": [
        L.InnerProduct(5),
        L.InnerProduct(5, transposed=True, bias=False),
        L.InnerProduct(3, axis=2),
        L.InnerProduct(3, per_pixel=True),
    ],
    "LRN": [L.LRN(3, 0.5, 0.6, 2), L.LRN(3, k=2, region="within"), L.LRN(3, alpha=0)],
    "Maximum": [both(L.Maximum())],
    "Multiply": [both(L.Multiply()), lambda x: L.Multiply()(L.Pooling("max", "global")(x), x)],
    "PReLU": [L.PReLU(), L.PReLU(shared=True)],
    "Pooling": [
        *(L.Pooling(kind, "global") for kind in ("max", "average")),
        *(
            L.Pooling(kind, kernel, stride, pad, rounding)
            for kind in ("max", "average")
            for kernel, stride, pad in [(2, None, 0), (3, 2, 1), ((4, 3), (3, 2), (2, 0)), (1, 2, 0)]
            for rounding in ("floor", "ceil")
        ),
    ],
    "Power": [L.Power(2, 0.5, 1), positive(L.Power(-0.5, 2, 1))],
    "Probe": [L.Probe()],
    "RBM": [L.RBM(5), L.RBM(5, gaussian=True)],
    "ReLU": [L.ReLU(), L.ReLU(0.1)],
    "Reshape": [L.Reshape((0, 2, -1, 3))],
    "Scale": [L.Scale(), L.Scale(bias=True, axis=1, axes=2), L.Scale(axes=0)],
    "Sigmoid": [L.Sigmoid()],
    "Slice": [L.Slice(2), L.Slice(points=(1, 5), axis=2), lambda x: L.Slice(3, axis=3)(x)[1]],
    "Softmax": [L.Softmax(), L.Softmax(2)],
    "Split": [L.Split()],
    "StopGradient": [L.StopGradient()],
    "Subtract": [both(L.Subtract())],
    "Tanh": [L.Tanh(), L.Tanh(1.7, 0.6)],
}
ONLY_FOR_ONNX = {
    "AdaptivePooling": [
        L.AdaptivePooling(kind, size) for kind in ("max", "average") for size in (1, (7, 3), (5, 4), 9)
    ],
    "ArgMax": [L.ArgMax(), L.ArgMax(-1, top_k=3)],
    "Attention": [
        on_tokens(L.Attention(2)),
        on_tokens(L.Attention(3, causal=True, qkv_bias=False)),
        on_tokens(lambda x: L.Attention(1)(x, L.Prepend()(x))),
    ],
    "CaffeArgMax": [from_caffe.CaffeArgMax(top_k=2, values=True), from_caffe.CaffeArgMax(1, values=True)],
    "Clip": [L.Clip(0, 1), L.Clip(-0.5), L.Clip(high=0.5)],
    "DropPath": [L.DropPath(0.5)],
    "Embedding": [lambda x: L.Embedding(4, 3)(L.ArgMax()(x))],
    "GELU": [L.GELU(), L.GELU(approximate=True)],
    "GroupNorm": [L.GroupNorm(1), L.GroupNorm(2), L.GroupNorm(4, bias=False)],
    "HardSigmoid": [lambda x: L.HardSigmoid()(L.Power(scale=3)(x))],
    "HardSwish": [lambda x: L.HardSwish()(L.Power(scale=3)(x))],
    "Mirror": [for_tasks.Mirror()],
    "Interp": [from_caffe.Interp(zoom=2, trim=(1, 0))],
    "LayerNorm": [
        L.LayerNorm(),
        L.LayerNorm(axis=1),
        L.LayerNorm(axis=2, axes=2),
        L.LayerNorm(axis=1, axes=2, weight=False),
    ],
    "MatMul": [lambda x: L.MatMul()(x, L.Permute((0, 1, 3, 2))(L.Convolution(1, 1)(x)))],
    "Normalize": [from_caffe.Normalize(), from_caffe.Normalize(record=False, shared=False)],
    "Permute": [L.Permute((0, 2, 3, 1))],
    "PoolingMask": [from_caffe.PoolingMask("max", 3, 2, 1)],
    "PriorBox": [both(detection.PriorBox(((2, 3), (4, 1))))],
    "Prepend": [on_tokens(L.Prepend(2))],
    "Resize": [
        *(
            L.Resize(size, mode=mode)
            for size in [(3, 4), (14, 9), (1, 11)]
            for mode in ("nearest", "bilinear", "bicubic")
        ),
        *(L.Resize((3, 9), mode=mode, align_corners=True) for mode in ("bilinear", "bicubic")),
        *(L.Resize((3, 9), mode=mode, antialias=True) for mode in ("bilinear", "bicubic")),
        L.Resize(scale=1.3),
    ],
    "RMSNorm": [L.RMSNorm(), L.RMSNorm(axis=1, weight=False)],
    "ShuffleChannel": [from_caffe.ShuffleChannel(2)],
    "SiLU": [L.SiLU()],
    "Unpool": [unpooled],
    "Add": [lambda x: L.Add()(x, L.InnerProduct(1, per_pixel=True)(x))],
    "FeatureSum": [L.FeatureSum(), L.FeatureSum(0.75, mean=True)],
    "InnerProduct": [L.InnerProduct(3, per_pixel=True, transposed=True)],
    "LocallyConnected": [L.LocallyConnected(6, (3, 2), (2, 1), (1, 0), (1, 2), groups=2)],
    "Pad": [L.Pad((1, 2, 0, 3)), L.Pad(same=4, mode="mirror")],
    "Pooling": [L.Pooling("average", 3, 2, rounding="ceil")],
    "RangeLookup": [L.RangeLookup(((-0.5, 3), (0.5, 4)), otherwise=5)],
    "Threshold": [L.Threshold(0.2, -1)],
    "Upsample": [L.Upsample((2, 3)), L.Upsample((3, 2), "bilinear")],
}


def net_of(*tables):
    image, outputs = fl.Input("image", (4, 7, 6)), []
    for table in tables:
        for wire in (wire for wires in table.values() for wire in wires):
            made = wire(image)
            outputs += [L.Identity()(each) for each in (made if isinstance(made, tuple) else [made])]
    return fl.Net(*outputs)
