"""Caffe's layers, phase by phase, as one net."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from flowlayers.errors import NetError
from flowlayers.interop.caffe.data import BLOCKS
from flowlayers.interop.caffe.layers import LOSSES, TYPES, Translation
from flowlayers.interop.caffe.parameters import Parameters
from flowlayers.interop.caffe.prototxt import essence
from flowlayers.interop.documents import Notices
from flowlayers.interop.wiring import Step, Wiring, by_type, merged
from flowlayers.model.net import Net
from flowlayers.tensor.shapes import Shape


def unsupported(layers: Iterable[Any]) -> list[str]:
    unknown = [layer for layer in layers if layer.type not in (*TYPES, *BLOCKS, "Input")]
    return by_type([(layer.type or '""', layer.name) for layer in unknown], "is not supported")


def build_net(layers: Mapping[str, Sequence[Any]], inputs: Mapping[str, Mapping[str, Shape]], notices: Notices) -> Net:
    """Both mappings are by phase. Data and Input layers are left out, since `inputs` stands for them."""
    steps = merged({phase: [_step(layer) for layer in own if layer.type in TYPES] for phase, own in layers.items()})
    weighted = {step.tops[0] for step in steps if _is_weighted_loss(step)}
    for step in steps:
        if step.spec.type != "Silence" and (read := weighted.intersection(step.bottoms)):
            raise NetError(f"{step.name}: reads the loss {read.pop()!r}, which works only if its loss_weight is 1")
    wiring = Wiring(steps, inputs)
    return wiring.build(Translation(wiring, Parameters(steps), notices), _judges)


def _step(layer: Any) -> Step:
    return Step(layer.name, layer.bottom, layer.top, layer, essence(layer))


def _judges(step: Step) -> bool:
    return step.spec.type in (*LOSSES, "Accuracy")


def _is_weighted_loss(step: Step) -> bool:
    return step.spec.type in LOSSES and bool(step.tops) and list(step.spec.loss_weight[:1]) not in ([], [1])
