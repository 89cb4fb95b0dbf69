"""Translates the layer types that only forks of Caffe have."""

from __future__ import annotations

import math
from typing import Any

from flowlayers import layers
from flowlayers.interop.caffe.translator import Translator
from flowlayers.interop.net_builder import Value
from flowlayers.layers import detection, from_caffe
from flowlayers.layers.pooling import pooling_windows
from flowlayers.wire.text import given, word


def _axpy(to: Translator, factor: Value, x: Value, y: Value) -> Any:
    """SENet's factor·x + y, with a factor for each channel of each image."""
    fits = x.shape == y.shape and factor.shape[:2] == x.shape[:2] and math.prod(factor.shape[2:]) == 1
    to.require(fits, f"expects (N, C, 1, 1) and two of (N, C, H, W), but got {factor.shape}, {x.shape} and {y.shape}")
    if len(factor.shape) != len(x.shape):
        factor = to.add(layers.Reshape((0, 0) + (1,) * (len(x.shape) - 2)), factor, role="aligned")
    return to.add(layers.Add(), to.add(layers.Multiply(), x, factor, role="product"), y)


def _depthwise(to: Translator, block: Any, x: Value) -> Any:
    """One filter for each channel. The fork reads neither num_output nor group."""
    channels = x.shape[to.axis(x, 1)]
    unread = [field for field in ("num_output", "group") if getattr(block, field) not in (1, channels)]
    to.notices.warn_if_set(to.step.name, block, unread, f"has no effect: each of {channels} channels has one filter")
    weight = to.learned("weight", block, "weight_filler")
    bias = block.bias_term and to.learned("bias", block, "bias_filler")
    kernel, stride, pad, dilation = to.windows(block)
    return to.add(layers.Convolution(channels, kernel, stride, pad, dilation, channels, weight=weight, bias=bias), x)


def _interp(to: Translator, block: Any, *bottoms: Value) -> Any:
    written = set(given(block)) - {"pad_beg", "pad_end"}
    ways = [len(bottoms) == 2, bool(written & {"height", "width"}), bool(written & {"shrink_factor", "zoom_factor"})]
    to.require(
        sum(ways) == 1, "needs exactly one of a second bottom, height with width, and zoom_factor or shrink_factor"
    )
    to.require(max(block.pad_beg, block.pad_end) <= 0, "pad_beg and pad_end can only crop, so cannot be above 0")
    size = (block.height, block.width) if ways[1] else None
    layer = from_caffe.Interp(size, block.shrink_factor, block.zoom_factor, (-block.pad_beg, -block.pad_end))
    return to.add(layer, *bottoms)


def _normalize(to: Translator, block: Any, x: Value) -> Any:
    weight = to.learned("weight", block, "scale_filler", 1.0)
    return to.add(from_caffe.Normalize(block.across_spatial, block.channel_shared, block.eps, weight), x)


def _permute(to: Translator, block: Any, x: Value) -> Any:
    rest = (axis for axis in range(len(x.shape)) if axis not in block.order)
    return to.add(layers.Permute((*block.order, *rest)), x)


def _upsample(to: Translator, block: Any, x: Value, mask: Value | None = None) -> Any:
    """With one bottom this is YOLO's layer, which repeats pixels. With a mask it is SegNet's unpooling."""
    if mask is None:
        to.require(list(given(block)) == ["scale"], "with one bottom, needs a scale and takes no other field")
        return to.add(layers.Upsample(block.scale), x)
    to.require(mask.name in to.masks, f"its second bottom must be the second top of a MAX Pooling, not {mask.name}")
    pooling, pooled = to.masks[mask.name]
    kernel, stride, pad = pooling_windows(pooling, pooled.shape)
    to.require(kernel[0] <= stride[0] and kernel[1] <= stride[1], "undoing windows that overlap is not supported")
    size = (block.upsample_h, block.upsample_w)
    if not all(size):
        scales = (block.scale_h, block.scale_w) if block.HasField("scale_h") else (block.scale, block.scale)
        size = (mask.shape[2] * scales[0] - block.pad_out_h, mask.shape[3] * scales[1] - block.pad_out_w)
    height, width = pooled.shape[2:]
    to.require(
        size == (height, width),
        f"gives {size[0]}x{size[1]}, but its mask is for {height}x{width}; set upsample_h and upsample_w to that",
    )
    return to.add(from_caffe.Unpool((stride[0], stride[1]), (pad[0], pad[1])), x, mask, pooled)


def _prior_box(to: Translator, block: Any, features: Value, image: Value) -> Any:
    numbers = [*block.min_size, *block.max_size, *block.aspect_ratio]
    to.require(all(0 < number < 2**31 for number in numbers), "sizes and aspect ratios must be finite and above 0")
    to.require(len(block.min_size) > 0, "needs a min_size")
    to.require(len(block.max_size) in (0, len(block.min_size)), "needs a max_size for each min_size, or none")
    to.require(
        all(a < b for a, b in zip(block.min_size, block.max_size, strict=False)), "max_size must exceed min_size"
    )
    to.require(len(block.variance) in (0, 1, 4), f"takes one variance or four, but has {len(block.variance)}")
    ratios = [1.0]
    for ratio in block.aspect_ratio:
        if all(abs(ratio - known) >= 1e-6 for known in ratios):
            ratios += [ratio, 1 / ratio] if block.flip else [ratio]
    sizes: list[tuple[float, float]] = []
    for number, side in enumerate(map(int, block.min_size)):  # The fork drops the fractions of both sizes.
        squares = [side, math.sqrt(side * int(block.max_size[number]))] if block.max_size else [side]
        sizes += [(each, each) for each in squares]
        sizes += [(side / math.sqrt(ratio), side * math.sqrt(ratio)) for ratio in ratios[1:]]
    image_size, step = (_optional_sides(to, block, field) for field in ("img_size", "step"))
    variances = (tuple(block.variance or [0.1]) * 4)[:4]
    layer = detection.PriorBox(tuple(sizes), variances, block.clip, image_size, step, block.offset)
    return to.add(layer, features, image)


def _optional_sides(to: Translator, block: Any, field: str) -> Any:
    is_given = any(name.startswith(field.removesuffix("_size")) for name in given(block))
    return to.sides(block, field, None) if is_given else None


def _detection_output(to: Translator, block: Any, *bottoms: Value) -> Any:
    unread = ["save_output_param", "visualize", "visualize_threshold", "save_file"]
    to.notices.warn_if_set(to.step.name, block, unread, "has no effect: detections are neither saved nor drawn")
    to.require(block.num_classes > 0, "needs a num_classes")
    coding: Any = word(block, "code_type").lower()
    layer = detection.DetectionOutput(
        block.num_classes,
        background=block.background_label_id if block.background_label_id >= 0 else None,
        coding=coding,
        shared_boxes=block.share_location,
        uses_variances=not block.variance_encoded_in_target,
        clip=block.clip,
        threshold=block.confidence_threshold if block.HasField("confidence_threshold") else None,
        overlap=block.nms_param.nms_threshold,
        eta=block.nms_param.eta,
        top_k=block.nms_param.top_k if block.nms_param.top_k >= 0 else None,
        keep=block.keep_top_k if block.keep_top_k >= 0 else None,
    )
    return to.add(layer, *bottoms)


def _shuffle_channel(to: Translator, block: Any, x: Value) -> Any:
    return to.add(from_caffe.ShuffleChannel(block.group), x)


FORK_TYPES: dict[str, tuple[Any, ...]] = {
    "Axpy": (_axpy, (3, 3)),
    "ConvolutionDepthwise": (_depthwise, (1, 1), "convolution_param"),
    "DetectionOutput": (_detection_output, (3, 3), "detection_output_param"),
    "Interp": (_interp, (1, 2), "interp_param"),
    "Normalize": (_normalize, (1, 1), "norm_param"),
    "Permute": (_permute, (1, 1), "permute_param"),
    "PriorBox": (_prior_box, (2, 2), "prior_box_param"),
    "ShuffleChannel": (_shuffle_channel, (1, 1), "shuffle_channel_param"),
    "Upsample": (_upsample, (1, 2), "upsample_param"),
}
