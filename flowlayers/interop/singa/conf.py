"""Parses a job.conf, detects its dialect, and sorts each phase's layers topologically."""

from __future__ import annotations

import copy
import graphlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flowlayers.errors import NetError, SettingError
from flowlayers.interop.documents import Document, Notices, read_document
from flowlayers.wire.singa_text import SCHEMA
from flowlayers.wire.text import UnknownField, given, word, words

_EXCLUSIONS = {"train": {"kTrain"}, "validation": {"kVal", "kValidation"}, "test": {"kTest"}}
_EARLY_FIELDS = {"valid_freq", "valid_steps", "valid_after", "rbmhid_conf", "tanh_conf"}
SOURCES = {"kShardData": "sharddata_conf", "kLMDBData": "lmdbdata_conf"}
PARSERS = ("kMnist", "kRGBImage", "kLabel")


def type_of(layer: Any) -> str:
    return str(layer.user_type or (word(layer, "type") if layer.HasField("type") else '""'))


@dataclass(frozen=True)
class Conf:
    document: Document

    @property
    def job(self) -> Any:
        return self.document.message

    @property
    def all_layers(self) -> list[Any]:
        return list(_flattened(self.job.neuralnet.layer, set()))

    @property
    def is_early_dialect(self) -> bool:
        """Whether anything shows the dialect of commit 134c891a, which came before release 0.1.0."""
        return (
            any(path.endswith(".bin") for path in self.job.checkpoint_path)
            or any(_EARLY_FIELDS.intersection(given(message)) for message in (self.job, *self.all_layers))
            or any(
                type_of(layer) == "kTanh"
                or word(layer.pooling_conf, "pool") == "AVE"
                or "kValidation" in words(layer, "exclude")
                for layer in self.all_layers
            )
        )

    def extensions(self, layer: Any) -> list[UnknownField]:
        """The `[name] { ... }` blocks of a user's layer."""
        own = (stray for stray in self.document.unknown_fields if stray.owner is layer and layer.user_type)
        return [stray for stray in own if stray.entry.name.startswith("[") and isinstance(stray.entry.value, list)]

    def layers(self, phase: str) -> list[tuple[Any, list[str]]]:
        """Returns the phase's layers in topological order, each with the names of its sources.

        The edge from a kRBMHid back to its kRBMVis is left out.
        """
        by_name: dict[str, Any] = {}
        for layer in _flattened(self.job.neuralnet.layer, _EXCLUSIONS[phase]):
            if not layer.name or layer.name in by_name:
                raise NetError(
                    f"{layer.name or type_of(layer)}: each layer of the {phase} phase needs a name of its own"
                )
            by_name[layer.name] = layer
        sources = {name: _sources(layer, by_name, phase) for name, layer in by_name.items()}
        try:
            graphlib.TopologicalSorter(sources).prepare()
        except graphlib.CycleError as error:
            raise NetError(f"the layers {' -> '.join(error.args[1])} form a cycle") from None
        ordered: dict[str, None] = {}
        while len(ordered) < len(sources):  # Keep to the order of the file where possible.
            ready = (name for name, own in sources.items() if name not in ordered and ordered.keys() >= set(own))
            ordered[next(ready)] = None
        return [(by_name[name], sources[name]) for name in ordered if type_of(by_name[name]) != "kPrefetch"]


def read_conf(path: Path, settings: Mapping[str, Any] | None = None) -> Conf:
    document = read_document(path, SCHEMA, "job")
    if not document.message.neuralnet.layer:
        found = ", ".join(
            f"{s.entry.name} (line {s.entry.line})" for s in document.unknown_fields if s.owner is document.message
        )
        also = f"; it has {found}, which neither dialect of SINGA's job.conf has at the top" if found else ""
        raise SettingError(f"{path}: is not a SINGA job that can be run: it needs a neuralnet with layers{also}")
    document.override(settings or {})
    return Conf(document)


def layer_key(layer: Any, sources: Iterable[str]) -> tuple[Any, ...]:
    """Returns a key that is equal for layers of two phases that compute the same."""
    bare = copy.deepcopy(layer)
    bare.ClearField("exclude")
    bare.ClearField("include")
    return bare.SerializeToString(deterministic=True), *sources


def _flattened(layers: Iterable[Any], excluded: set[str]) -> Iterator[Any]:
    for layer in layers:
        is_included = not (excluded and layer.include) or not excluded.isdisjoint(words(layer, "include"))
        if is_included and excluded.isdisjoint(words(layer, "exclude")):
            yield layer
            yield from _flattened(layer.prefetch_conf.sublayers, excluded)


def _sources(layer: Any, by_name: Mapping[str, Any], phase: str) -> list[str]:
    names = []
    for at, name in enumerate(layer.srclayers):
        if name not in by_name:
            raise NetError(f"{layer.name}: reads {name!r}, but the {phase} phase has no such layer")
        if type_of(by_name[name]) == "kPrefetch":
            names.append(_sublayer(layer, at, by_name[name], phase))
        elif (type_of(layer), type_of(by_name[name])) != ("kRBMVis", "kRBMHid"):
            names.append(name)
    return names


def _sublayer(layer: Any, at: int, prefetch: Any, phase: str) -> str:
    """Returns which parser of a kPrefetch a layer reads: its `datablob`, or else the only one of the right kind."""
    inside = [
        each for each in _flattened(prefetch.prefetch_conf.sublayers, _EXCLUSIONS[phase]) if type_of(each) in PARSERS
    ]
    wants_label = type_of(layer) == "kSoftmaxLoss" and at == 1
    fitting = [each.name for each in inside if (type_of(each) == "kLabel") == wants_label]
    if layer.datablob in [each.name for each in inside] and (layer.datablob in fitting or len(layer.srclayers) == 1):
        return str(layer.datablob)
    if len(fitting) != 1 or layer.datablob not in ("", *(each.name for each in inside)):
        raise NetError(f"{layer.name}: name one of the parsers of {prefetch.name}: {', '.join(e.name for e in inside)}")
    return str(fitting[0])


def warn_of_other_blocks(layer: Any, blocks: Sequence[str], notices: Notices) -> None:
    others = [field for field in given(layer) if field.endswith("_conf") and field not in blocks]
    notices.warn_if_set(layer.name, layer, others, f"has no effect on a {type_of(layer)} layer")
