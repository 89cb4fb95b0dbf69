"""Builds a net from Caffe's layers, by translating each layer type to ours."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from flowlayers import layers
from flowlayers.errors import NetError
from flowlayers.interop.caffe.data_layers import BLOCKS
from flowlayers.interop.caffe.fork_layers import FORK_TYPES
from flowlayers.interop.caffe.parameters import Parameters
from flowlayers.interop.caffe.prototxt import layer_key
from flowlayers.interop.caffe.translator import LOSSES, Translator
from flowlayers.interop.documents import Notices, problems_by_type
from flowlayers.interop.net_builder import NetBuilder, Step, Value, merge_phases
from flowlayers.layers.from_caffe import CaffeArgMax, PoolingMask
from flowlayers.model.net import Net
from flowlayers.tensor.shapes import Shape
from flowlayers.wire.text import word

_NORMALIZATIONS = {"VALID": "valid", "FULL": "all", "BATCH_SIZE": "batch", "NONE": "none"}
_POOLS = {"MAX": "max", "AVE": "average"}


def _windowed(kind: type[layers.Convolution | layers.Deconvolution]) -> Callable[..., Value]:
    def translate(to: Translator, block: Any, *bottoms: Value) -> Any:
        to.require(to.axis(bottoms[0], block.axis) == 1, f"axis {block.axis} is not supported; channels must be axis 1")
        sizes = to.windows(block)
        layer = kind(block.num_output, *sizes, groups=block.group, **to.weight_and_bias(block))  # type: ignore[misc]
        return [to.add(layer, x) for x in bottoms]

    return translate


def _pooling(to: Translator, block: Any, x: Value) -> Any:
    to.require(word(block, "pool") in _POOLS, "STOCHASTIC pooling is not supported; use MAX or AVE")
    kind: Any = _POOLS[word(block, "pool")]
    stride, pad = to.sides(block, "stride", 1), to.sides(block, "pad", 0)
    if block.global_pooling:
        plain = to.sides(block, "kernel_size", 0) == pad == (0, 0) and stride == (1, 1)
        to.require(plain, "global_pooling takes no kernel, stride or pad")
        return _pooled(to, x, kind, "global")
    kernel, ceil = to.sides(block, "kernel_size", None), word(block, "round_mode") == "CEIL"
    tops = _pooled(to, x, kind, kernel, stride, pad, "ceil" if ceil else "floor")
    if ceil and tops[0].shape[2:] != pooled_size(x.shape[2:], kernel, stride, pad):
        to.notices.warn(f"{to.step.name}: leaves out a last window that Caffe lays wholly outside the image")
    return tops


def _pooled(to: Translator, x: Value, *settings: Any) -> list[Value]:
    """Adds the pooling, and for a second top the places of its maxima."""
    layer = layers.Pooling(*settings)
    tops = [to.add(layer, x)]
    if len(to.step.tops) > 1:
        tops.append(to.add(PoolingMask(*settings), x, role="mask"))
        to.masks[tops[1].name] = layer, x
    return tops


def pooled_size(
    size: Sequence[int], kernel: Sequence[int], stride: Sequence[int], pad: Sequence[int]
) -> tuple[int, ...]:
    """Returns the height and width of the output of Caffe's pooling."""
    counts = [math.ceil((size[k] + 2 * pad[k] - kernel[k]) / stride[k]) + 1 for k in (0, 1)]
    for k in (0, 1):
        if any(pad) and (counts[k] - 1) * stride[k] >= size[k] + pad[k]:
            counts[k] -= 1  # The last window would start in the padding.
    return tuple(counts)


def _lrn(to: Translator, block: Any, x: Value) -> Any:
    if word(block, "norm_region") == "ACROSS_CHANNELS":
        return to.add(layers.LRN(block.local_size, block.alpha, block.beta, block.k), x)
    to.notices.warn_if_set(to.step.name, block, ["k"], "has no effect within a channel, as in Caffe")
    return to.add(layers.LRN(block.local_size, block.alpha, block.beta, region="within"), x)


def _inner_product(to: Translator, block: Any, x: Value) -> Any:
    return to.add(layers.InnerProduct(block.num_output, block.axis, block.transpose, **to.weight_and_bias(block)), x)


def _batch_norm(to: Translator, block: Any, x: Value) -> Any:
    running = {phase: spec.batch_norm_param.use_global_stats for phase, spec in to.step.specs.items()}
    usual = all(flag == (phase != "train") for phase, flag in running.items())
    to.require(
        usual or len(set(running.values())) == 1, "use_global_stats in training but not in tests is not supported"
    )
    if any(spec.HasField("lr_mult") and spec.lr_mult for spec in to.step.spec.param):
        to.notices.warn(f"{to.step.name}: lr_mult has no effect on a BatchNorm layer, whose statistics are not learned")
    layer = layers.BatchNorm(
        momentum=1 - block.moving_average_fraction,
        epsilon=block.eps,
        running=None if usual else block.use_global_stats,
        weight=False,
        bias=False,
        debiased=True,
    )
    shared = tuple(spec.name for spec in to.step.spec.param if spec.name)
    return to.add(to.batch_norms.setdefault(shared or to.step.name, layer), x)


def _dropout(to: Translator, block: Any, x: Value) -> Any:
    own_phase = word(to.step.spec, "phase") if to.step.spec.HasField("phase") else None
    to.require(
        own_phase != "TRAIN" or set(to.step.specs) == {"train"},
        "has phase: TRAIN, so Caffe would drop values in tests too, which is not supported; delete that field",
    )
    layer = layers.Identity() if own_phase == "TEST" else layers.Dropout(block.dropout_ratio)
    if block.scale_train:
        return to.add(layer, x)
    # This fork leaves the kept values as they are in training, and scales all of them down in tests.
    return to.add(layers.Power(scale=1 - block.dropout_ratio), to.add(layer, x, role="mask"))


def _scale(to: Translator, block: Any, x: Value, factor: Value | None = None) -> Any:
    if factor is None:
        weight = to.learned("weight", block, "filler", 1.0)
        bias = block.bias_term and to.learned("bias", block, "bias_filler")
        return to.add(layers.Scale(weight, bias, axis=block.axis, axes=block.num_axes), x)
    role = "product" if block.bias_term else ""
    y = to.add(layers.Multiply(), x, _aligned(to, factor, x, block.axis), role=role)
    if not block.bias_term:
        return y
    return to.add(layers.Bias(to.learned("bias", block, "bias_filler"), axis=block.axis, axes=len(factor.shape)), y)


def _bias(to: Translator, block: Any, x: Value, term: Value | None = None) -> Any:
    if term is None:
        return to.add(layers.Bias(to.learned("bias", block, "filler"), axis=block.axis, axes=block.num_axes), x)
    return to.add(layers.Add(), x, _aligned(to, term, x, block.axis))


def _aligned(to: Translator, part: Value, x: Value, axis: int) -> Value:
    """Reshapes `part`, with axes of size 1 around it, to broadcast against the axes of `x` from `axis` on."""
    first = to.axis(x, axis) if part.shape else 0
    fits = x.shape[first : first + len(part.shape)] == part.shape
    to.require(
        fits, f"{part.name} is {part.shape}, which is not the shape of {x.name}, {x.shape}, from axis {first} on"
    )
    if part.shape == x.shape:
        return part
    sizes = (1,) * first + (part.shape if first else (0,) * len(part.shape))
    return to.add(layers.Reshape(sizes + (1,) * (len(x.shape) - len(sizes))), part, role="aligned")


def _eltwise(to: Translator, block: Any, *bottoms: Value) -> Any:
    operation, shapes = word(block, "operation"), [x.shape for x in bottoms]
    to.require(len(set(shapes)) == 1, f"expects bottoms of one shape, but they are {', '.join(map(str, shapes))}")
    if operation == "SUM":
        return to.add(layers.Add(tuple(block.coeff) or None), *bottoms)
    to.notices.warn_if_set(to.step.name, block, ["coeff"], "has no effect except on SUM")
    if operation == "PROD":
        return to.add(layers.Multiply(), *bottoms)
    # In a tie between the first two, Caffe gives the gradient to the second.
    return to.add(layers.Maximum(), bottoms[1], bottoms[0], *bottoms[2:])


def _slice(to: Translator, block: Any, x: Value) -> Any:
    axis, count = block.slice_dim if block.HasField("slice_dim") else block.axis, len(to.step.tops)
    to.require(len(block.slice_point) in (0, count - 1), f"needs {count - 1} slice_point for its {count} tops")
    cuts: dict[str, Any] = {"points": tuple(block.slice_point)} if block.slice_point else {"parts": count}
    return to.add(layers.Slice(axis=axis, **cuts), x)


def _concat(to: Translator, block: Any, *bottoms: Value) -> Any:
    return to.add(layers.Concat(block.concat_dim if block.HasField("concat_dim") else block.axis), *bottoms)


def _crop(to: Translator, block: Any, x: Value, like: Value) -> Any:
    offset = tuple(block.offset) if len(block.offset) > 1 else next(iter(block.offset), 0)
    return to.add(layers.Crop(offset=offset, axis=block.axis), x, like)


def _argmax(to: Translator, block: Any, x: Value) -> Any:
    return to.add(CaffeArgMax(block.axis if block.HasField("axis") else None, block.top_k, block.out_max_val), x)


def _reshape(to: Translator, block: Any, x: Value) -> Any:
    first = block.axis if block.axis >= 0 else len(x.shape) + block.axis + 1
    stop = len(x.shape) if block.num_axes == -1 else first + block.num_axes
    to.require(0 <= first <= stop <= len(x.shape), f"axis and num_axes reach outside {x.name}, which is {x.shape}")
    middle, rest = tuple(block.shape.dim), x.shape[stop:]
    if len(middle) == stop - first:
        rest = (0,) * len(rest)
    elif rest and stop == 0:
        rest = (-1, *rest[1:])  # The batch axis stays free.
    return to.add(layers.Reshape((0,) * first + middle + rest), x)


def _prelu(to: Translator, block: Any, x: Value) -> Any:
    return to.add(layers.PReLU(block.channel_shared, to.learned("weight", block, "filler", 0.25)), x)


def _classes_on_axis_1(to: Translator, axis: int, scores: Value, labels: Value) -> tuple[Value, Value]:
    """Reshapes both for our losses. Caffe allows classes on any axis, and labels of any shape of the right size."""
    axis = to.axis(scores, axis)
    to.require(axis > 0, "the classes cannot be on axis 0")
    rest = scores.shape[axis + 1 :]
    count = math.prod(scores.shape) // scores.shape[axis]
    to.require(
        math.prod(labels.shape) == count, f"{scores.name} {scores.shape} needs {count} labels, not {labels.shape}"
    )
    if axis > 1:
        scores = to.add(layers.Flatten(0, axis - 1), scores, role="scores")
    if labels.shape[:1] != scores.shape[:1] or [n for n in labels.shape[1:] if n > 1] != [n for n in rest if n > 1]:
        labels = to.add(layers.Reshape((-1, *rest)), labels, role="labels")
    return scores, labels


def _reduction(block: Any, default: str) -> dict[str, Any]:
    if block.HasField("normalization"):
        default = _NORMALIZATIONS[word(block, "normalization")]
    elif block.HasField("normalize"):
        default = "valid" if block.normalize else "batch"
    return {"ignore_label": _ignored(block), "normalization": default}


def _ignored(block: Any) -> int | None:
    return block.ignore_label if block.HasField("ignore_label") else None


def _softmax_loss(to: Translator, block: Any, softmax: Any, scores: Value, labels: Value) -> Any:
    layer = layers.SoftmaxLoss(scale=to.loss_weight, **_reduction(block, "valid"))
    tops = [to.add(layer, *_classes_on_axis_1(to, softmax.axis, scores, labels))]
    if len(to.step.tops) > 1:
        tops.append(to.add(layers.Softmax(softmax.axis), scores, role="softmax"))
    return tops


def _accuracy(to: Translator, block: Any, scores: Value, labels: Value) -> Any:
    to.require(len(to.step.tops) < 2, "a second top, with the accuracy of each class, is not supported")
    return to.add(layers.Accuracy(block.top_k, _ignored(block)), *_classes_on_axis_1(to, block.axis, scores, labels))


def _same_shape(to: Translator, a: Value, b: Value) -> tuple[Value, Value]:
    """Reshapes `b` like `a`, since Caffe compares two batches value by value, whatever their shapes."""
    if a.shape != b.shape and a.shape[:1] == b.shape[:1] and math.prod(a.shape) == math.prod(b.shape):
        b = to.add(layers.Reshape((0, *a.shape[1:])), b, role="target")
    return a, b


def _euclidean_loss(to: Translator, a: Value, b: Value) -> Any:
    return to.add(layers.EuclideanLoss(scale=to.loss_weight), *_same_shape(to, a, b))


def _cross_entropy_loss(to: Translator, block: Any, a: Value, b: Value) -> Any:
    layer = layers.SigmoidCrossEntropyLoss(scale=to.loss_weight, **_reduction(block, "batch"))
    return to.add(layer, *_same_shape(to, a, b))


def _contrastive_loss(to: Translator, block: Any, *bottoms: Value) -> Any:
    layer = layers.ContrastiveLoss(block.margin, block.legacy_version, epsilon=1e-4, scale=to.loss_weight)
    return to.add(layer, *bottoms)


def _plain(make: Callable[[Any], layers.Layer]) -> Callable[..., Value]:
    return lambda to, block, x: to.add(make(block), x)


_ONE, _TWO, _ANY = (1, 1), (2, 2), (1, math.inf)

TYPES: dict[str, tuple[Any, ...]] = {
    "Accuracy": (_accuracy, _TWO, "accuracy_param"),
    "ArgMax": (_argmax, _ONE, "argmax_param"),
    "BatchNorm": (_batch_norm, _ONE, "batch_norm_param"),
    "Bias": (_bias, (1, 2), "bias_param"),
    "Concat": (_concat, _ANY, "concat_param"),
    "ContrastiveLoss": (_contrastive_loss, (3, 3), "contrastive_loss_param"),
    "Convolution": (_windowed(layers.Convolution), _ANY, "convolution_param"),
    "Crop": (_crop, _TWO, "crop_param"),
    "Deconvolution": (_windowed(layers.Deconvolution), _ANY, "convolution_param"),
    "Dropout": (_dropout, _ONE, "dropout_param"),
    "Eltwise": (_eltwise, (2, math.inf), "eltwise_param"),
    "EuclideanLoss": (_euclidean_loss, _TWO),
    "Flatten": (_plain(lambda block: layers.Flatten(block.axis, block.end_axis)), _ONE, "flatten_param"),
    "InnerProduct": (_inner_product, _ONE, "inner_product_param"),
    "LRN": (_lrn, _ONE, "lrn_param"),
    "Pooling": (_pooling, _ONE, "pooling_param"),
    "Power": (_plain(lambda block: layers.Power(block.power, block.scale, block.shift)), _ONE, "power_param"),
    "PReLU": (_prelu, _ONE, "prelu_param"),
    "ReLU": (_plain(lambda block: layers.ReLU(block.negative_slope)), _ONE, "relu_param"),
    "Reshape": (_reshape, _ONE, "reshape_param"),
    "Scale": (_scale, (1, 2), "scale_param"),
    "Sigmoid": (_plain(lambda block: layers.Sigmoid()), _ONE, "sigmoid_param"),
    "SigmoidCrossEntropyLoss": (_cross_entropy_loss, _TWO, "loss_param"),
    "Silence": (lambda to, *bottoms: [], _ANY),
    "Slice": (_slice, _ONE, "slice_param"),
    "Softmax": (_plain(lambda block: layers.Softmax(block.axis)), _ONE, "softmax_param"),
    "SoftmaxWithLoss": (_softmax_loss, _TWO, "loss_param", "softmax_param"),
    "Split": (lambda to, x: [x] * len(to.step.tops), _ONE),
    "TanH": (_plain(lambda block: layers.Tanh()), _ONE, "tanh_param"),
    "Threshold": (_plain(lambda block: layers.Binarize(block.threshold)), _ONE, "threshold_param"),
    **FORK_TYPES,
}
"""For each type: its translation, the fewest and the most bottoms, and the blocks of settings that it is given."""


def unsupported(layers: Iterable[Any]) -> list[str]:
    unknown = [layer for layer in layers if layer.type not in (*TYPES, *BLOCKS, "Input")]
    return problems_by_type([(layer.type or '""', layer.name) for layer in unknown], "is not supported")


def build_net(layers: Mapping[str, Sequence[Any]], inputs: Mapping[str, Mapping[str, Shape]], notices: Notices) -> Net:
    """Builds the net from each phase's layers and input shapes. `inputs` replaces the Data and Input layers."""
    steps = merge_phases(
        {phase: [_step(layer) for layer in own if layer.type in TYPES] for phase, own in layers.items()}
    )
    weighted = {step.tops[0] for step in steps if _is_weighted_loss(step)}
    for step in steps:
        if step.spec.type != "Silence" and (read := weighted.intersection(step.bottoms)):
            raise NetError(f"{step.name}: reads the loss {read.pop()!r}, which works only if its loss_weight is 1")
    builder = NetBuilder(steps, inputs)
    return builder.build(Translator(TYPES, builder, Parameters(steps), notices), _is_metric)


def _step(layer: Any) -> Step:
    return Step(layer.name, layer.bottom, layer.top, layer, layer_key(layer))


def _is_metric(step: Step) -> bool:
    return step.spec.type in (*LOSSES, "Accuracy")


def _is_weighted_loss(step: Step) -> bool:
    return step.spec.type in LOSSES and bool(step.tops) and list(step.spec.loss_weight[:1]) not in ([], [1])
