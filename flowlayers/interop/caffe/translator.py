"""What the translations of all Caffe's layer types share: wiring, parameters, and reading sizes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from flowlayers import layers
from flowlayers.errors import NetError
from flowlayers.interop.caffe.parameters import Parameters
from flowlayers.interop.caffe.prototxt import warn_of_other_blocks
from flowlayers.interop.documents import Notices
from flowlayers.interop.net_builder import NetBuilder, Step, Value
from flowlayers.layers.layer import as_list
from flowlayers.layers.wiring import Input
from flowlayers.wire.text import given

LOSSES = ("SoftmaxWithLoss", "EuclideanLoss", "SigmoidCrossEntropyLoss", "ContrastiveLoss")


class Translator:
    """Translates steps. Calling it with a step and its bottoms adds our layers to the net, and returns the tops."""

    def __init__(self, types: Mapping[str, Any], builder: NetBuilder, parameters: Parameters, notices: Notices) -> None:
        self.add, self.notices, self._parameters = builder.add, notices, parameters
        self.batch_norms: dict[object, layers.BatchNorm] = {}
        self.masks: dict[str, tuple[layers.Pooling, Value]] = {}
        """For the name of each Pooling's second top: that layer, and its input."""
        self.step: Step
        self._types = types
        self._blobs = 0
        self._blob_owners: dict[tuple[str, str], Step] = {}

    def __call__(self, step: Step, *bottoms: Value) -> Sequence[Value]:
        self.step, self._blobs, layer = step, 0, step.spec
        translate, (fewest, most), *blocks = self._types[layer.type]
        self.require(fewest <= len(bottoms) <= most, f"a {layer.type} layer cannot take {len(bottoms)} bottoms")
        self.require(len(layer.propagate_down) in (0, len(bottoms)), "needs a propagate_down for each bottom, or none")
        self.require(len(layer.loss_weight) in (0, len(layer.top) or 1), "needs a loss_weight for each top, or none")
        warn_of_other_blocks(layer, blocks, self.notices)
        passed = [
            value if passes or isinstance(value.symbol, Input) else self.add(layers.StopGradient(), value, role="stop")
            for value, passes in zip(bottoms, layer.propagate_down or [True] * len(bottoms), strict=True)
        ]
        tops = as_list(translate(self, *(getattr(layer, block) for block in blocks), *passed))
        blobs = 3 if layer.type == "BatchNorm" else self._blobs
        self.require(len(layer.param) <= blobs, f"has {len(layer.param)} param blocks, but {blobs} parameters")
        if blobs and any(self._blob_owners.setdefault((phase, step.name), step) is not step for phase in step.specs):
            raise NetError(f"two layers with parameters are named {step.name!r}; weights go by name, so rename one")
        for at, (top, weight) in enumerate(zip(tops, layer.loss_weight, strict=False)):
            if weight and not (at == 0 and layer.type in LOSSES):
                self.add(layers.SumLoss(scale=weight), top, role="loss")
        return tops

    @property
    def loss_weight(self) -> float:
        return next(iter(self.step.spec.loss_weight), 1.0)

    def learned(self, field: str, block: Any, filler: str, start: float | None = None) -> Any:
        """Returns the Parameter for the layer's next blob. It starts at `start` unless `block` sets the filler."""
        self._blobs += 1
        start = None if block.HasField(filler) else start
        return self._parameters.of(self.step.spec, self._blobs - 1, field, getattr(block, filler), start)

    def weight_and_bias(self, block: Any) -> dict[str, Any]:
        self.require(block.num_output > 0, "needs a num_output")
        weight = self.learned("weight", block, "weight_filler")
        return {"weight": weight, "bias": block.bias_term and self.learned("bias", block, "bias_filler")}

    def require(self, condition: bool, message: str) -> None:
        if not condition:
            raise NetError(f"{self.step.name}: {message}")

    def axis(self, x: Value, axis: int) -> int:
        self.require(-len(x.shape) <= axis < len(x.shape), f"has no axis {axis} in {x.name}, which is {x.shape}")
        return axis % len(x.shape)

    def windows(self, block: Any) -> list[Any]:
        """Returns a convolution's kernel, stride, pad and dilation."""
        fields = {"kernel_size": None, "stride": 1, "pad": 0, "dilation": 1}
        return [self.sides(block, field, default) for field, default in fields.items()]

    def sides(self, block: Any, field: str, default: int | None) -> Any:
        """Returns (height, width) from `field`, or from its _h and _w forms."""
        stem, written = field.removesuffix("_size"), given(block)
        if f"{stem}_h" in written or f"{stem}_w" in written:
            self.require(field not in written, f"takes {field} or {stem}_h and {stem}_w, not both")
            return getattr(block, f"{stem}_h"), getattr(block, f"{stem}_w")
        self.require(field in written or default is not None, f"needs a {field}")
        value = getattr(block, field) if field in written else default
        values = [value] if isinstance(value, int | float) else list(value or ())
        self.require(len(values) <= 2, f"has {len(values)} {field} values, but only 2-D images are supported")
        return values[0], values[-1]
