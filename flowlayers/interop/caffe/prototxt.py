"""Reads a net's prototxt, upgrades it to the current format, and selects the layers of a phase."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from flowlayers.errors import SettingError
from flowlayers.interop.documents import Document, Notices, read_document
from flowlayers.wire.caffe_text import SCHEMA
from flowlayers.wire.text import given, word

_V1_REGULAR = """ACCURACY CONCAT CONTRASTIVE_LOSS CONVOLUTION DATA DECONVOLUTION DROPOUT ELTWISE EUCLIDEAN_LOSS FLATTEN
    IMAGE_DATA INNER_PRODUCT POOLING POWER SIGMOID SIGMOID_CROSS_ENTROPY_LOSS SILENCE SLICE SOFTMAX SPLIT THRESHOLD"""
_V1_TYPES = {kind: kind.title().replace("_", "") for kind in _V1_REGULAR.split()}
_V1_TYPES |= {"SOFTMAX_LOSS": "SoftmaxWithLoss", "RELU": "ReLU", "TANH": "TanH", "ARGMAX": "ArgMax"}
_IMPLEMENTATION_CHOICES = ("engine", "force_nd_im2col", "stable_prod_grad")
_OLD_TRANSFORM = ("scale", "mean_file", "crop_size", "mirror")


def read_net(path: Path) -> Document:
    document = read_document(path, SCHEMA, "net")
    if document.has_unknown_field("net", "train_net", "net_param", "base_lr"):
        raise SettingError(f"{path} is a solver; give the net that it names, or that net's deploy.prototxt")
    if any(stray.entry.name == "layer" for stray in document.unknown_fields):
        raise SettingError(f"{path} is in Caffe's V0 format; upgrade it with Caffe's upgrade_net_proto_text")
    return document


def layers_of(net: Any, path: Path) -> list[Any]:
    """Returns the layers in the current format, with the old `input` fields as an Input layer."""
    if net.layer and net.layers:
        raise SettingError(f"{path}: mixes `layer` with the older `layers`; use one kind throughout")
    if not (net.layer or net.layers):
        raise SettingError(f"{path}: holds no layers, so it is not a Caffe net")
    upgraded = type(net)()
    if net.input:
        inputs = upgraded.layer.add(name="input", type="Input", top=net.input).input_param
        if net.input_dim and len(net.input_dim) != 4 * len(net.input):
            raise SettingError(f"{path}: expects 4 input_dim for each input, but has {len(net.input_dim)} in all")
        inputs.shape.extend(net.input_shape)
        for start in range(0, len(net.input_dim), 4):
            inputs.shape.add(dim=net.input_dim[start : start + 4])
    upgraded.layer.extend(net.layer)
    for old in net.layers:
        _upgrade(old, upgraded.layer.add())
    for layer in upgraded.layer:
        for block in (layer.data_param, layer.image_data_param):
            for field in set(given(block)).intersection(_OLD_TRANSFORM):
                setattr(layer.transform_param, field, getattr(block, field))
        if layer.include and layer.exclude:
            raise SettingError(f"{path}: {layer.name} has both include and exclude rules; use one kind")
    return list(upgraded.layer)


def state_of(net: Any, phase: str, *more: Any) -> Any:
    """Returns a NetState for `phase`, overridden by the net's own state and then by the solver's, in `more`."""
    state = type(net.state)(phase=phase)
    for other in (net.state, *more):
        state.MergeFromString(other.SerializeToString())  # Each file is parsed into classes of its own.
    return state


def active(layers: list[Any], state: Any) -> list[Any]:
    """Returns copies of the layers that `state` includes, with each BatchNorm's use_global_stats filled in."""
    kept = []
    for layer in layers:
        if is_active(layer, state):
            kept.append(layer := copy.deepcopy(layer))
            if layer.type == "BatchNorm" and not layer.batch_norm_param.HasField("use_global_stats"):
                layer.batch_norm_param.use_global_stats = not trains(layer, state)
    return kept


def is_active(layer: Any, state: Any) -> bool:
    """Returns whether the layer's include or exclude rules select it in `state`."""
    return any(_meets(state, rule) for rule in (*layer.include, *layer.exclude)) == bool(layer.include)


def trains(layer: Any, state: Any) -> bool:
    """Returns whether the layer behaves as in training. Its own `phase` field overrides that of the net."""
    return word(layer if layer.HasField("phase") else state, "phase") == "TRAIN"


def layer_key(layer: Any) -> bytes:
    """Returns a key that is equal for layers of two phases that compute the same. Rules and fillers are ignored."""
    bare = copy.deepcopy(layer)
    for field in ("include", "exclude", "param", *([] if layer.type == "Dropout" else ["phase"])):
        bare.ClearField(field)
    for block in (getattr(bare, name) for name in given(bare) if name.endswith("_param")):
        for field in given(block):
            if field.endswith("filler") or field in ("use_global_stats", "moving_average_fraction", "engine"):
                block.ClearField(field)
    return bytes(bare.SerializeToString(deterministic=True))


def _meets(state: Any, rule: Any) -> bool:
    return (
        (not rule.HasField("phase") or rule.phase == state.phase)
        and (not rule.HasField("min_level") or state.level >= rule.min_level)
        and (not rule.HasField("max_level") or state.level <= rule.max_level)
        and set(rule.stage) <= set(state.stage)
        and set(rule.not_stage).isdisjoint(state.stage)
    )


def _upgrade(old: Any, new: Any) -> None:
    shared = [field for field in given(old) if field not in ("type", "param", "blobs_lr", "weight_decay")]
    new.MergeFrom(type(new)(**{field: getattr(old, field) for field in shared}))
    if old.HasField("type"):
        kind = word(old, "type")
        new.type = _V1_TYPES.get(kind, kind)
    for name, rate, decay in itertools.zip_longest(old.param, old.blobs_lr, old.weight_decay):
        new.param.add(name=name, lr_mult=rate, decay_mult=decay)


def warn_of_other_blocks(layer: Any, blocks: Sequence[str], notices: Notices) -> None:
    others = [field for field in given(layer) if field.endswith("_param") and field not in blocks]
    notices.warn_if_set(layer.name, layer, others, f"has no effect on a {layer.type} layer")
    for block in blocks:
        notices.warn_if_set(
            block, getattr(layer, block), _IMPLEMENTATION_CHOICES, "chooses among Caffe's kernels; ignored"
        )
