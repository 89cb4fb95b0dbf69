"""The fields that forks of Caffe add: those that are honoured, those that are harmless, and those that are refused."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from flowlayers.errors import SettingError
from flowlayers.interop.caffe.prototxt import is_active
from flowlayers.interop.documents import Notices
from flowlayers.wire.text import UnknownField, given, word

_HONOURED = {
    "convolution_param": ("hole", "hole_h", "hole_w"),
    "data_param": ("shuffle",),
    "dropout_param": ("scale_train",),
    "image_data_param": ("images_in_color",),
    "pooling_param": ("ceil_mode", "torch_pooling"),
    "transform_param": ("crop_h", "crop_w"),
}
_ONLY_WHEN_OFF = {
    "batch_norm_param": ("scale_bias", "use_weight_bias"),
    "convolution_param": ("relu",),
    "dropout_param": ("sample_weights_test",),
    "transform_param": ("bgr2rgb",),
}
"""Switches that leave the layer as it is in Caffe if they are false, and that are not supported otherwise."""
_HARMLESS = re.compile(r"engine|cudnn_\w+|conv_algo\w+|use_gpu_transform|(\w+_)?threads|cache|verbose")
"""Fields in a layer's settings that affect only its speed."""
_CHANGES_LAYER = re.compile(
    r"blobs|bn_param|\w*(quant|prun|spars|binar|ternar|compress|mask|activ|relu|fuse|noise|augment|transform)\w*"
)
_CHANGES_TRAINING = re.compile(
    r"\w*(warm|ramp|plateau|cycl|policy|lars|larc|momentum|decay|clip|prun|spars|quant|regulari)\w*|(\w+_)?lr(_\w+)?"
)


def may_change_result(stray: UnknownField, states: Sequence[Any], training: bool, borrowed: Any = None) -> bool:
    """Returns whether an unknown field must be refused, in a net that is built for the NetStates `states`.

    A fork changes what a layer computes through that layer's `_param` blocks, so any unknown field in one is refused.
    Elsewhere most fields concern the fork's own layer types or its hardware, so only suspicious names are. `borrowed`
    is a layer that is used although its include and exclude rules leave it out.
    """
    name, blocks = stray.entry.name, [message.DESCRIPTOR.name for message in stray.parents]
    layer = next((each for each in stray.parents if each.DESCRIPTOR.name in ("layer", "layers")), None)
    if layer is None:
        return blocks == ["solver"] and bool(_CHANGES_TRAINING.fullmatch(name))
    if blocks[-1] == "Rule":
        return True
    is_borrowed = borrowed is not None and all(
        getattr(layer, field) == getattr(borrowed, field) for field in ("name", "top", "include", "exclude")
    )
    if not is_borrowed and not any(is_active(layer, state) for state in states):
        return False
    if stray.owner is layer:
        return bool(_CHANGES_LAYER.fullmatch(name))
    if blocks[-1] == "SaveOutput" or (blocks[-1] in ("Filler", "param") and not training):
        return False
    return not _HARMLESS.fullmatch(name)


def honour_fork_fields(layer: Any, notices: Notices) -> None:
    """Rewrites forks' fields that are another spelling of Caffe's own, and refuses those that we do not support."""
    for block, fields in _ONLY_WHEN_OFF.items():
        for field in fields:
            if getattr(getattr(layer, block), field):
                raise SettingError(
                    f"{layer.name}: {field} is a fork's field that changes the result; it is not supported"
                )
    for block, fields in _HONOURED.items():
        notices.warn_if_set(block, getattr(layer, block), fields, "is a field of a fork of Caffe, and is honoured")
    _resolve_rounding(layer)
    convolution, images = layer.convolution_param, layer.image_data_param
    if holes := set(given(convolution)).intersection(_HONOURED["convolution_param"]):
        if convolution.dilation or ("hole" in holes and len(holes) > 1):
            raise SettingError(f"{layer.name}: takes only one of dilation, hole, and hole_h with hole_w")
        convolution.dilation[:] = [convolution.hole] if "hole" in holes else [convolution.hole_h, convolution.hole_w]
    if images.HasField("images_in_color"):
        if images.HasField("is_color") and images.is_color != images.images_in_color:
            raise SettingError(f"{layer.name}: is_color and images_in_color disagree; keep one")
        images.is_color = images.images_in_color


def _resolve_rounding(layer: Any) -> None:
    block = layer.pooling_param
    rounds_up = {
        "round_mode": word(block, "round_mode") == "CEIL",
        "ceil_mode": block.ceil_mode,
        "torch_pooling": not block.torch_pooling,
    }
    written = {field: rounds_up[field] for field in given(block) if field in rounds_up}
    if len(set(written.values())) > 1:
        raise SettingError(f"{layer.name}: {' and '.join(written)} disagree on how to round; keep one")
    if written:
        block.round_mode = "CEIL" if all(written.values()) else "FLOOR"
