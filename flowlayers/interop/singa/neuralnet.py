"""Builds a net from a job.conf's `neuralnet`, by translating SINGA's layer types and params to ours."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from flowlayers import layers
from flowlayers.arguments import spelled
from flowlayers.errors import NetError
from flowlayers.interop.documents import Notices, problems_by_type, raise_if_unsupported
from flowlayers.interop.net_builder import NetBuilder, Step, Value, merge_phases
from flowlayers.interop.singa.conf import PARSERS, SOURCES, Conf, layer_key, type_of, warn_of_other_blocks
from flowlayers.layers.layer import as_list, parameter_fields, types_in_files
from flowlayers.layers.parameter import Initializer, Parameter, Slot
from flowlayers.layers.wiring import Input
from flowlayers.model.net import Net
from flowlayers.tensor.shapes import Shape
from flowlayers.wire.text import UnknownField, literal, word

_NEWLY_HONOURED = "is honoured, though SINGA 0.1 ignored it"
_COUNTS_OF_PARTS = {("slice_conf", "slice_num"), ("split_conf", "split_num")}
"""These fields are redundant: the number of parts follows from the layers that read a kSlice or a kSplit."""


def registered(user_type: str) -> type[layers.Layer] | None:
    """Returns the registered layer class for a user_type, with or without SINGA's leading k."""
    types = types_in_files()
    return types.get(user_type) or types.get(user_type.removeprefix("k"))


def is_loss(layer: Any) -> bool:
    if layer.user_type:
        return issubclass(registered(layer.user_type) or object, layers.Loss)
    return type_of(layer) in ("kSoftmaxLoss", "kEuclideanLoss")


def partition_dim(place: object, message: Any) -> Any:
    """Returns the partition_dim of a layer or a net, with SINGA's -1 as None."""
    if message.partition_dim not in (-1, 0, 1):
        raise NetError(f"{place}: partition_dim must be 0, 1, or -1 for none, but is {message.partition_dim}")
    return None if message.partition_dim == -1 else message.partition_dim


class Params:
    """A param with `share_from` uses its owner's Parameter, whose gradient is then the mean over all its users."""

    def __init__(self, layers: Sequence[Any], trained: Sequence[Any], gain: float, notices: Notices) -> None:
        """`trained` are the layers of the training phase. Every gradient is multiplied by `gain`."""
        self._specs: dict[str, Any] = {}
        users: dict[str, str] = {}
        for layer in layers:
            for at, spec in enumerate(layer.param):
                name = _param_name(layer, at)
                if users.setdefault(name, layer.name) != layer.name and not spec.share_from:
                    raise NetError(
                        f"{layer.name}: {users[name]} also has a param {name!r}; to share it, use share_from"
                    )
                self._specs.setdefault(name, spec)
                if spec.share_from:
                    reason = "has no effect beside share_from, which takes the owner's settings"
                    notices.warn_if_set(name, spec, ("lr_scale", "wd_scale", "init"), reason)
        owners = (self._owner(_param_name(layer, at)) for layer in trained for at in range(len(layer.param)))
        self._share_counts, self._gain = collections.Counter(owners), gain
        self._made: dict[str, Parameter] = {}
        self.names: dict[str, str] = {}
        """SINGA's name for each parameter of the net."""

    def of(self, layer: Any, at: int, name: str) -> Parameter:
        """Returns the Parameter for the layer's param `at`. It is called `name` unless an earlier layer shares it."""
        owner = self._owner(_param_name(layer, at))
        if owner not in self._made:
            spec = self._specs[owner]
            name = f"{name}~{len(self.names)}" if name in self.names else name
            gain = self._gain / max(self._share_counts[owner], 1)
            self._made[owner] = Parameter(
                _initializer(spec.init), rate=spec.lr_scale, decay=spec.wd_scale, gain=gain, name=name
            )
            self.names[name] = owner
        return self._made[owner]

    def _owner(self, name: str) -> str:
        chain = [name]
        while shared := self._specs[chain[-1]].share_from:
            if shared not in self._specs or shared in chain:
                problem = "leads back to it" if shared in chain else "no layer has"
                raise NetError(f"{chain[-1]}: has share_from {shared!r}, which {problem}")
            chain.append(shared)
        return chain[-1]


@dataclasses.dataclass
class Translator:
    """Translates steps. Calling it with a step and its sources adds our layers to the net, and returns the outputs."""

    conf: Conf
    builder: NetBuilder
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
        warn_of_other_blocks(layer, blocks, self.notices)
        return as_list(translate(self, *(getattr(layer, block) for block in blocks), *sources))

    def add(self, layer: layers.Layer, *sources: Value, role: str = "") -> Any:
        if self.step.spec.HasField("partition_dim"):
            layer = dataclasses.replace(layer, partition_dim=partition_dim(self.step.name, self.step.spec))
        return self.builder.add(layer, *sources, role=role)

    def learned(self, at: int, field: str, layer: Any = None) -> Any:
        layer = self.step.spec if layer is None else layer
        if at >= len(layer.param):
            raise NetError(f"{layer.name}: needs a param for its {field.replace('_', ' ')}")
        return self.params.of(layer, at, f"{self.step.name}.{field}")

    def weight_and_bias(self, block: Any) -> dict[str, Any]:
        if not block.bias_term:
            self.notices.warn_if_set(self.step.name, block, ["bias_term"], _NEWLY_HONOURED)
        return {"weight": self.learned(0, "weight"), "bias": block.bias_term and self.learned(1, "bias")}

    def require(self, condition: bool, message: str) -> None:
        if not condition:
            raise NetError(f"{self.step.name}: {message}")


def _convolution(to: Translator, block: Any, x: Value) -> Any:
    return to.add(
        layers.Convolution(block.num_filters, block.kernel, block.stride, block.pad, **to.weight_and_bias(block)), x
    )


def _inner_product(to: Translator, block: Any, x: Value) -> Any:
    return to.add(layers.InnerProduct(block.num_output, transposed=block.transpose, **to.weight_and_bias(block)), x)


def _pooling(ties: Any) -> Callable[..., Any]:
    def translate(to: Translator, block: Any, x: Value) -> Any:
        if block.pad:
            to.notices.warn_if_set(to.step.name, block, ["pad"], _NEWLY_HONOURED)
        kind: Any = "max" if word(block, "pool") == "MAX" else "average"
        return to.add(layers.Pooling(kind, block.kernel, block.stride, block.pad, ties=ties), x)

    return translate


def _lrn(to: Translator, block: Any, x: Value) -> Any:
    region: Any = "across" if word(block, "norm_region") == "ACROSS_CHANNELS" else "within"
    return to.add(layers.LRN(block.local_size, block.alpha, block.beta, block.knorm, region), x)


def _relu(to: Translator, block: Any, x: Value) -> Any:
    if block.negative_slope:
        to.notices.warn_if_set(to.step.name, block, ["negative_slope"], _NEWLY_HONOURED)
    return to.add(layers.ReLU(block.negative_slope), x)


def _tanh(to: Translator, block: Any, x: Value) -> Any:
    usual = type(block)()
    if abs(block.outer_scale - usual.outer_scale) + abs(block.inner_scale - usual.inner_scale) > 1e-6:
        to.notices.warn(f"{to.step.name}: tanh_conf {_NEWLY_HONOURED}")
    return to.add(layers.Tanh(block.outer_scale, block.inner_scale), x)


def _euclidean_loss(to: Translator, x: Value, target: Value) -> Any:
    if not isinstance(target.symbol, Input):
        target = to.add(layers.StopGradient(), target, role="target")
    return to.add(layers.EuclideanLoss(scale=to.euclidean_scale), x, target)


def _visible(to: Translator, block: Any, x: Value) -> Value:
    """Adds nothing: a kRBMVis and its kRBMHid are one RBM layer, which `_hidden` adds."""
    to.visible[to.step.name] = to.step.spec
    return x


def _hidden(to: Translator, block: Any, early: Any, x: Value) -> Any:
    to.require(to.step.bottoms[0] in to.visible, "its source must be a kRBMVis layer")
    visible, units = to.visible[to.step.bottoms[0]], block.hdim or early.hid_dim
    to.require(
        visible.rbm_conf.hdim in (0, units), f"has {units} units, but {visible.name} has hdim {visible.rbm_conf.hdim}"
    )
    weight = to.learned(0, "weight")
    to.require(weight is to.learned(0, "weight", visible), f"must share its first param with {visible.name}")
    biases = to.learned(1, "bias"), to.learned(1, "visible_bias", visible)
    return to.add(layers.RBM(units, block.gaussian or early.gaussian, weight, *biases), x)


def _slice(to: Translator, block: Any, x: Value) -> Any:
    """Makes one part for each layer that reads the kSlice. The last part takes the remainder."""
    to.require(0 <= block.slice_dim < len(x.shape), f"has no axis {block.slice_dim} in {x.name}, which is {x.shape}")
    parts = len(to.step.tops)
    size, left = divmod(x.shape[block.slice_dim], parts)
    cuts: dict[str, Any] = {"points": tuple(size * k for k in range(1, parts))} if left else {"parts": parts}
    return to.add(layers.Slice(axis=block.slice_dim, **cuts), x)


def _user(to: Translator, *sources: Value) -> Any:
    """Adds a user's layer. Settings come from `[extension] { ... }` blocks; params fill its parameters in order."""
    spec, found = to.step.spec, dict[str, list[Any]]()
    entry: Any
    kind: Any = registered(spec.user_type)
    for entry in (entry for stray in to.conf.extensions(spec) for entry in stray.entry.value):
        to.require(isinstance(entry.value, str), f"{entry.name} (line {entry.line}) must be a value, not a block")
        found.setdefault(entry.name, []).append(literal(entry.value))
    settings = {name: tuple(values) if len(values) > 1 else values[0] for name, values in found.items()}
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


def check_supported(conf: Conf, notices: Notices) -> None:
    layers, known = conf.all_layers, (*TYPES, *SOURCES, *PARSERS, "kPrefetch")
    built_in = [(type_of(each), each.name) for each in layers if not each.user_type and type_of(each) not in known]
    users = [(each.user_type, each.name) for each in layers if each.user_type and not registered(each.user_type)]
    then = spelled("import its module first", "give its file to --import")
    advice = f"is a user_type that is not registered; write it with @fl.layers.register, and {then}"
    raise_if_unsupported(
        conf.document.path, problems_by_type(built_in, "is not supported") + problems_by_type(users, advice)
    )
    taken = [stray for layer in layers for stray in conf.extensions(layer)]
    conf.document.check_unknown(notices, _may_change_result, taken)


def _may_change_result(stray: UnknownField) -> bool:
    """Returns whether an unknown field lies among the settings of a layer, a param or the updater."""
    block, name = stray.owner.DESCRIPTOR.name, stray.entry.name
    if (block, name) in _COUNTS_OF_PARTS or (name == "bias_term" and stray.entry.value == "true"):
        return False
    return block.endswith("_conf") or block in ("init", "learning_rate", "updater")


def build_net(conf: Conf, inputs: Mapping[str, Mapping[str, Shape]], notices: Notices) -> tuple[Net, dict[str, str]]:
    """Returns the net for the phases of `inputs`, and SINGA's name for each of its parameters."""
    steps = merge_phases({phase: _steps(conf, phase) for phase in inputs})
    trained = [layer for layer, _ in conf.layers("train")] if "train" in inputs else []
    scale, gain = _euclidean_weights(conf, {type_of(layer) for layer in trained if is_loss(layer)}, notices)
    params, builder = Params(conf.all_layers, trained, gain, notices), NetBuilder(steps, inputs)
    net = builder.build(Translator(conf, builder, params, notices, scale), lambda step: is_loss(step.spec))
    net.partition_dim = partition_dim("neuralnet", conf.job.neuralnet)
    return net, params.names


def _euclidean_weights(conf: Conf, losses: set[str], notices: Notices) -> tuple[float, float]:
    """Returns the scale of a kEuclideanLoss, and a factor on every gradient.

    SINGA reports Σd²/N, which is twice our loss, but release 0.1.0 applies only half of that value's gradient.
    """
    if conf.is_early_dialect or "kEuclideanLoss" not in losses:
        return 2, 1
    if len(losses) == 1:
        return 2, 0.5
    notices.warn("beside other losses, a kEuclideanLoss is reported as half of SINGA's figure; its gradient is SINGA's")
    return 1, 1


def _steps(conf: Conf, phase: str) -> list[Step]:
    """Returns a phase's steps. A kSlice gets a top for each layer that reads it, in the order of the file."""
    layers = [(layer, sources) for layer, sources in conf.layers(phase) if layer.user_type or type_of(layer) in TYPES]
    parts: dict[str, list[str]] = {layer.name: [] for layer, _ in layers if type_of(layer) == "kSlice"}
    position = [layer.name for layer in conf.all_layers].index
    for _, sources in sorted(layers, key=lambda pair: position(pair[0].name)):
        for at, source in enumerate(sources):
            if source in parts:
                sources[at] = f"{source}@{len(parts[source]):02}"
                parts[source].append(sources[at])
    return [
        Step(layer.name, sources, parts.get(layer.name) or [layer.name], layer, layer_key(layer, sources))
        for layer, sources in layers
    ]


def _initializer(init: Any) -> Initializer:
    kind = word(init, "type")

    def fill(slot: Slot, random: np.random.Generator) -> np.ndarray:
        rows, columns = (
            (slot.shape[0], math.prod(slot.shape[1:])) if len(slot.shape) > 1 else (1, math.prod(slot.shape))
        )
        fans = {"kGaussianSqrtFanIn": columns, "kUniformSqrtFanIn": columns / 3, "kUniformSqrtFanInOut": rows + columns}
        values = np.ones(slot.shape)
        if kind.startswith("kGaussian"):
            values = init.mean + init.std * random.standard_normal(slot.shape)
        elif kind.startswith("kUniform"):
            values = init.low + (init.high - init.low) * random.random(slot.shape)
        return values * (init.value / math.sqrt(fans.get(kind, 1)))

    return fill


def _param_name(layer: Any, at: int) -> str:
    return str(layer.param[at].name or f"{layer.name}_param{at}")
