"""A job's layers, phase by phase, as one net."""

from __future__ import annotations

from collections.abc import Mapping

from flowlayers.interop.documents import Notices
from flowlayers.interop.singa.conf import PARSERS, SOURCES, Conf, signature, type_of
from flowlayers.interop.singa.layers import TYPES, Translation, is_loss, partition_dim, registered
from flowlayers.interop.singa.params import Params
from flowlayers.interop.wiring import Step, Wiring, by_type, merged, refuse
from flowlayers.model.net import Net
from flowlayers.tensor.shapes import Shape
from flowlayers.wire.text import UnknownField

_COUNTS_OF_PARTS = {("slice_conf", "slice_num"), ("split_conf", "split_num")}
"""SINGA's own fields for what the layers that read a kSlice or a kSplit already say."""


def check_supported(conf: Conf, notices: Notices) -> None:
    layers, known = conf.all_layers, (*TYPES, *SOURCES, *PARSERS, "kPrefetch")
    built_in = [(type_of(each), each.name) for each in layers if not each.user_type and type_of(each) not in known]
    users = [(each.user_type, each.name) for each in layers if each.user_type and not registered(each.user_type)]
    advice = "is a user_type that is not registered; write it with @fl.layers.register, and give its file to --import"
    refuse(conf.document.path, by_type(built_in, "is not supported") + by_type(users, advice))
    taken = [stray for layer in layers for stray in conf.extensions(layer)]
    conf.document.report_strays(notices, _may_change_result, taken)


def _may_change_result(stray: UnknownField) -> bool:
    """Whether a field that we do not know lies among the settings of a layer, a param or the updater."""
    block, name = stray.owner.DESCRIPTOR.name, stray.entry.name
    if (block, name) in _COUNTS_OF_PARTS or (name == "bias_term" and stray.entry.value == "true"):
        return False
    return block.endswith("_conf") or block in ("init", "learning_rate", "updater")


def build_net(conf: Conf, inputs: Mapping[str, Mapping[str, Shape]], notices: Notices) -> tuple[Net, dict[str, str]]:
    """The net for the phases of `inputs`, and SINGA's name for each of its parameters."""
    steps = merged({phase: _steps(conf, phase) for phase in inputs})
    trained = [layer for layer, _ in conf.layers("train")] if "train" in inputs else []
    scale, gain = _euclidean_weights(conf, {type_of(layer) for layer in trained if is_loss(layer)}, notices)
    params, wiring = Params(conf.all_layers, trained, gain, notices), Wiring(steps, inputs)
    net = wiring.build(Translation(conf, wiring, params, notices, scale), lambda step: is_loss(step.spec))
    net.partition_dim = partition_dim("neuralnet", conf.job.neuralnet)
    return net, params.names


def _euclidean_weights(conf: Conf, losses: set[str], notices: Notices) -> tuple[float, float]:
    """The scale of a kEuclideanLoss, and the gain of every gradient.

    SINGA reports Σd²/N, which is twice our loss. Release 0.1.0 then follows only half of that figure's gradient.
    """
    if conf.is_early or "kEuclideanLoss" not in losses:
        return 2, 1
    if len(losses) == 1:
        return 2, 0.5
    notices.say("beside other losses, a kEuclideanLoss is reported as half of SINGA's figure; its gradient is SINGA's")
    return 1, 1


def _steps(conf: Conf, phase: str) -> list[Step]:
    """A kSlice has a top for each layer that reads it, in the order of the file."""
    layers = [(layer, sources) for layer, sources in conf.layers(phase) if layer.user_type or type_of(layer) in TYPES]
    parts: dict[str, list[str]] = {layer.name: [] for layer, _ in layers if type_of(layer) == "kSlice"}
    position = [layer.name for layer in conf.all_layers].index
    for _, sources in sorted(layers, key=lambda pair: position(pair[0].name)):
        for at, source in enumerate(sources):
            if source in parts:
                sources[at] = f"{source}@{len(parts[source]):02}"
                parts[source].append(sources[at])
    return [
        Step(layer.name, sources, parts.get(layer.name) or [layer.name], layer, signature(layer, sources))
        for layer, sources in layers
    ]
