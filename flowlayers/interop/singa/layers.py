"""Each of SINGA's layer types in terms of ours."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from flowlayers import layers
from flowlayers.errors import NetError
from flowlayers.interop.documents import Notices
from flowlayers.interop.singa.conf import Conf, type_of
from flowlayers.interop.singa.params import Params
from flowlayers.interop.wiring import Step, Value, Wiring
from flowlayers.layers.layer import REGISTRY, as_list, parameter_fields
from flowlayers.layers.wiring import Input
from flowlayers.wire.text import given, literal, word

_UNFINISHED = "is honoured, though SINGA 0.1 ignored it"


def registered(user_type: str) -> type[layers.Layer] | None:
    """SINGA's names start with a k, which the class may do without."""
    return REGISTRY.get(user_type) or REGISTRY.get(user_type.removeprefix("k"))


def is_loss(layer: Any) -> bool:
    if layer.user_type:
        return issubclass(registered(layer.user_type) or object, layers.Loss)
    return type_of(layer) in ("kSoftmaxLoss", "kEuclideanLoss")


def partition_dim(place: object, message: Any) -> Any:
    """That of a layer or a net, in our terms."""
    if message.partition_dim not in (-1, 0, 1):
        raise NetError(f"{place}: partition_dim must be 0, 1, or -1 for none, but is {message.partition_dim}")
    return None if message.partition_dim == -1 else message.partition_dim


def tell_of_other_blocks(layer: Any, blocks: Sequence[str], notices: Notices) -> None:
    others = [field for field in given(layer) if field.endswith("_conf") and field not in blocks]
    notices.unheeded(layer.name, layer, others, f"has no effect on a {type_of(layer)} layer")


@dataclasses.dataclass
class Translation:
    """Called with a step and its sources, it wires our layers in and returns the outputs."""

    conf: Conf
    wiring: Wiring
    params: Params
    notices: Notices
    euclidean_scale: float
    visible: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The kRBMVis layers so far, by name."""

    def __call__(self, step: Step, *sources: Value) -> Sequence[Value]:
        self.step, layer = step, step.spec
        translate, count, params, *blocks = (_user, None, None) if layer.user_type else TYPES[type_of(layer)]
        self.require(count in (None, len(sources)), f"takes {count} srclayers, but has {len(sources)}")
        self.require(params is None or len(layer.param) <= params, f"takes {params} params, but has {len(layer.param)}")
        tell_of_other_blocks(layer, blocks, self.notices)
        return as_list(translate(self, *(getattr(layer, block) for block in blocks), *sources))

    def add(self, layer: layers.Layer, *sources: Value, role: str = "") -> Any:
        if self.step.spec.HasField("partition_dim"):
            layer = dataclasses.replace(layer, partition_dim=partition_dim(self.step.name, self.step.spec))
        return self.wiring.add(layer, *sources, role=role)

    def learned(self, at: int, field: str, layer: Any = None) -> Any:
        layer = self.step.spec if layer is None else layer
        if at >= len(layer.param):
            raise NetError(f"{layer.name}: needs a param for its {field.replace('_', ' ')}")
        return self.params.of(layer, at, f"{self.step.name}.{field}")

    def weight_and_bias(self, block: Any) -> dict[str, Any]:
        if not block.bias_term:
            self.notices.unheeded(self.step.name, block, ["bias_term"], _UNFINISHED)
        return {"weight": self.learned(0, "weight"), "bias": block.bias_term and self.learned(1, "bias")}

    def require(self, condition: bool, message: str) -> None:
        if not condition:
            raise NetError(f"{self.step.name}: {message}")


def _convolution(to: Translation, block: Any, x: Value) -> Any:
    return to.add(
        layers.Convolution(block.num_filters, block.kernel, block.stride, block.pad, **to.weight_and_bias(block)), x
    )


def _inner_product(to: Translation, block: Any, x: Value) -> Any:
    return to.add(layers.InnerProduct(block.num_output, transposed=block.transpose, **to.weight_and_bias(block)), x)


def _pooling(ties: Any) -> Callable[..., Any]:
    def translate(to: Translation, block: Any, x: Value) -> Any:
        if block.pad:
            to.notices.unheeded(to.step.name, block, ["pad"], _UNFINISHED)
        kind: Any = "max" if word(block, "pool") == "MAX" else "average"
        return to.add(layers.Pooling(kind, block.kernel, block.stride, block.pad, ties=ties), x)

    return translate


def _lrn(to: Translation, block: Any, x: Value) -> Any:
    region: Any = "across" if word(block, "norm_region") == "ACROSS_CHANNELS" else "within"
    return to.add(layers.LRN(block.local_size, block.alpha, block.beta, block.knorm, region), x)


def _relu(to: Translation, block: Any, x: Value) -> Any:
    if block.negative_slope:
        to.notices.unheeded(to.step.name, block, ["negative_slope"], _UNFINISHED)
    return to.add(layers.ReLU(block.negative_slope), x)


def _tanh(to: Translation, block: Any, x: Value) -> Any:
    usual = type(block)()
    if abs(block.outer_scale - usual.outer_scale) + abs(block.inner_scale - usual.inner_scale) > 1e-6:
        to.notices.say(f"{to.step.name}: tanh_conf {_UNFINISHED}")
    return to.add(layers.Tanh(block.outer_scale, block.inner_scale), x)


def _euclidean_loss(to: Translation, x: Value, target: Value) -> Any:
    if not isinstance(target.symbol, Input):
        target = to.add(layers.StopGradient(), target, role="target")
    return to.add(layers.EuclideanLoss(scale=to.euclidean_scale), x, target)


def _visible(to: Translation, block: Any, x: Value) -> Value:
    """The two halves of an RBM are one layer, which is added with the hidden half."""
    to.visible[to.step.name] = to.step.spec
    return x


def _hidden(to: Translation, block: Any, early: Any, x: Value) -> Any:
    to.require(to.step.bottoms[0] in to.visible, "its source must be a kRBMVis layer")
    visible, units = to.visible[to.step.bottoms[0]], block.hdim or early.hid_dim
    to.require(
        visible.rbm_conf.hdim in (0, units), f"has {units} units, but {visible.name} has hdim {visible.rbm_conf.hdim}"
    )
    weight = to.learned(0, "weight")
    to.require(weight is to.learned(0, "weight", visible), f"must share its first param with {visible.name}")
    biases = to.learned(1, "bias"), to.learned(1, "visible_bias", visible)
    return to.add(layers.RBM(units, block.gaussian or early.gaussian, weight, *biases), x)


def _slice(to: Translation, block: Any, x: Value) -> Any:
    """A part for each layer that reads it. The last takes what is left over."""
    to.require(0 <= block.slice_dim < len(x.shape), f"has no axis {block.slice_dim} in {x.name}, which is {x.shape}")
    parts = len(to.step.tops)
    size, left = divmod(x.shape[block.slice_dim], parts)
    cuts: dict[str, Any] = {"points": tuple(size * k for k in range(1, parts))} if left else {"parts": parts}
    return to.add(layers.Slice(axis=block.slice_dim, **cuts), x)


def _user(to: Translation, *sources: Value) -> Any:
    """Its settings come from `[extension] { ... }` blocks, and its params fill its parameter fields in order."""
    spec, found = to.step.spec, dict[str, list[Any]]()
    entry: Any
    kind: Any = registered(spec.user_type)
    for entry in (entry for stray in to.conf.extensions(spec) for entry in stray.entry.value):
        to.require(isinstance(entry.value, str), f"{entry.name} (line {entry.line}) must be a value, not a block")
        found.setdefault(entry.name, []).append(literal(entry.value))
    settings = {name: tuple(values) if values[1:] else values[0] for name, values in found.items()}
    fields = parameter_fields(kind)
    to.require(len(spec.param) <= len(fields), f"has {len(spec.param)} params, but {kind.__name__} takes {len(fields)}")
    try:
        layer = kind(**settings, **{field: to.learned(at, field) for at, field in enumerate(fields[: len(spec.param)])})
    except TypeError as error:
        raise NetError(f"{to.step.name}: {error}") from None
    return to.add(layer, *sources)


def _plain(make: Callable[[Any], layers.Layer]) -> Callable[..., Any]:
    return lambda to, block, *sources: to.add(make(block), *sources)


TYPES: dict[str, tuple[Any, ...]] = {
    "kBridgeDst": (lambda to, x: x, 1, 0),
    "kBridgeSrc": (lambda to, x: x, 1, 0),
    "kCConvolution": (_convolution, 1, 2, "convolution_conf"),
    "kConcate": (_plain(lambda block: layers.Concat(block.concate_dim)), None, 0, "concate_conf"),
    "kConvolution": (_convolution, 1, 2, "convolution_conf"),
    "kCPooling": (_pooling("first"), 1, 0, "pooling_conf"),
    "kDropout": (_plain(lambda block: layers.Dropout(block.dropout_ratio)), 1, 0, "dropout_conf"),
    "kEuclideanLoss": (_euclidean_loss, 2, 0),
    "kInnerProduct": (_inner_product, 1, 2, "innerproduct_conf"),
    "kLRN": (_lrn, 1, 0, "lrn_conf"),
    "kPooling": (_pooling("all"), 1, 0, "pooling_conf"),
    "kRBMHid": (_hidden, 1, 2, "rbm_conf", "rbmhid_conf"),
    "kRBMVis": (_visible, 1, 2, "rbm_conf"),
    "kReLU": (_relu, 1, 0, "relu_conf"),
    "kSigmoid": (lambda to, x: to.add(layers.Sigmoid(), x), 1, 0),
    "kSlice": (_slice, 1, 0, "slice_conf"),
    "kSoftmaxLoss": (
        _plain(lambda block: layers.SoftmaxLoss(top_k=block.topk, scale=block.scale)),
        2,
        0,
        "softmaxloss_conf",
    ),
    "kSplit": (lambda to, block, x: x, 1, 0, "split_conf"),
    "kSTanh": (_tanh, 1, 0, "tanh_conf"),
    "kTanh": (_tanh, 1, 0, "tanh_conf"),
}
"""For each type: its translation, how many sources and params it takes, and the blocks of settings that it is given."""
