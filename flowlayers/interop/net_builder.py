"""Builds one net from the separate nets that a Caffe or SINGA job describes for each phase."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from flowlayers.errors import NetError
from flowlayers.layers import Accuracy, BatchNorm, Identity, Layer, Loss
from flowlayers.layers.layer import as_list
from flowlayers.layers.wiring import Input, Output
from flowlayers.model.net import Net
from flowlayers.net.node import LayerNode
from flowlayers.tensor.shapes import Shape


@dataclass(frozen=True, eq=False)
class Value:
    """An output of a layer in the net being built, with its name and its batch shape."""

    symbol: Input | Output
    name: str
    shape: Shape


@dataclass(eq=False)
class Step:
    """A Caffe or SINGA layer. `spec` is its protobuf message, `bottoms` name its inputs, and `tops` its outputs.

    Steps of different phases that have the same `key` are one layer. `specs` keeps the message of each phase.
    """

    name: str
    bottoms: Sequence[str]
    tops: Sequence[str]
    spec: Any
    key: Hashable
    specs: dict[str, Any] = field(default_factory=dict)


def merge_phases(steps_by_phase: Mapping[str, Sequence[Step]]) -> list[Step]:
    """Merges the phases' steps into one list that keeps each phase's order, and has shared steps once."""
    steps: list[Step] = []
    for phase, own in steps_by_phase.items():
        at = 0
        for step in own:
            same = next((k for k in range(at, len(steps)) if steps[k].key == step.key), None)
            if same is None:
                steps.insert(at, step)
            at = (at if same is None else same) + 1
            steps[at - 1].specs[phase] = step.spec
    return steps


def foreign_name(name: str) -> str:
    """Returns a node's name without the `~2` that was added to make it unique."""
    return re.sub(r"~\d+$", "", name)


class NetBuilder:
    """Walks the steps of all phases at once. Phases that give a step the same inputs share one node for it.

    A node has its layer's name. If another layer, an input or an output has that name, the node gets `~2` and so on.
    """

    def __init__(self, steps: Sequence[Step], inputs: Mapping[str, Mapping[str, Shape]]) -> None:
        """`inputs` has each phase's batch shapes by name."""
        self._steps, self._phases = steps, tuple(inputs)
        sources: dict[str, Value] = {}
        for name, shape in (pair for shapes in inputs.values() for pair in shapes.items()):
            sources.setdefault(name, Value(Input(name, shape[1:], batch_size=shape[0]), name, tuple(shape)))
        self._values = {phase: {name: sources[name] for name in shapes} for phase, shapes in inputs.items()}
        self._used_names = set(sources)
        self._unread: dict[Value, str] = {}
        """The values that no step has read yet, with their foreign names. Those left at the end are outputs."""
        self._outputs: list[Value] = []
        self._aliases: dict[tuple[Value, str], Value] = {}
        self._reserved: dict[str, Step] = {}
        self._step: Step
        self._current_phases: tuple[str, ...] = self._phases

    def build(self, translate: Callable[..., Sequence[Value]], is_metric: Callable[[Step], bool]) -> Net:
        """Builds the net.

        `translate(step, *bottoms)` must call `add` and return the step's tops. `is_metric(step)` says whether a step is
        a loss or an accuracy.
        """
        self._reserve(is_metric)
        silenced: dict[Value, str] = {}
        for step in self._steps:
            self._step, groups = step, self._phases_by_inputs(step)
            for bottoms, phases in groups.items():
                self._current_phases = tuple(phases)
                consumed = {value: self._unread.pop(value) for value in bottoms if value in self._unread}
                if not step.tops and not is_metric(step):
                    silenced |= consumed
                scores = [self._with_name(value, step.bottoms[0]) for value in bottoms[:1] if is_metric(step)]
                tops = translate(step, *scores, *bottoms[len(scores) :])
                self._write(step, bottoms, tops, kept=len(groups) == 1)
        self._current_phases = self._phases
        # If every output goes into a Silence layer, the net would have none, so those values are kept.
        ends = self._unread if self._unread or self._outputs else silenced
        outputs = [*self._outputs, *(self._with_name(value, top) for value, top in ends.items())]
        if not outputs:
            raise NetError("the net has no layer that computes an output; it has only inputs, or Silence after them")
        symbols = [value.symbol for value in outputs]
        net = Net(*(Identity()(symbol) if isinstance(symbol, Input) else symbol for symbol in symbols))
        _check_memory(net)
        return net

    def add(self, layer: Layer, *inputs: Value, role: str = "", name: str | None = None) -> Any:
        """Adds a layer for the current step, and returns its output or a list of them.

        If a step becomes several layers, the extra ones have a `role`, and are named `<step>/<role>`.
        """
        wanted = (name or self._step.name or "layer").replace(":", "_") + (f"/{role}" if role else "")
        step = self._step
        own = self._reserved.get(wanted, step) is step and (wanted not in self._reserved or layer.gives == 1)
        name = self._unique_name(wanted, own)
        # A BatchNorm's statistics belong to the layer object, so each phase must call the same one.
        if self._current_phases != self._phases and not isinstance(layer, BatchNorm):
            layer = replace(layer, phases=self._current_phases)
        node = LayerNode(name, layer, tuple(value.name for value in inputs), {})
        shapes = {value.name: value.shape for value in inputs}
        made = node.output_shapes(shapes)
        node.check_sizes(shapes | made)
        symbols = as_list(layer(*(value.symbol for value in inputs), name=name))
        values = [Value(symbol, *pair) for symbol, pair in zip(symbols, made.items(), strict=True)]
        if isinstance(layer, Loss | Accuracy):
            self._outputs += values
        return values[0] if layer.gives == 1 else values

    def _reserve(self, is_metric: Callable[[Step], bool]) -> None:
        """Reserves the name of each output, and of each metric's scores, for the last step that writes it."""
        writers: dict[str, Step] = {}
        unread: dict[str, Step] = {}
        silenced: dict[str, Step] = {}
        for step in self._steps:
            if is_metric(step) and step.bottoms and step.bottoms[0] in writers:
                self._reserved[step.bottoms[0]] = writers[step.bottoms[0]]
            consumed = {bottom: unread.pop(bottom) for bottom in step.bottoms if bottom in unread}
            if not step.tops:
                silenced |= consumed
            writers |= dict.fromkeys(step.tops, step)
            unread |= dict.fromkeys(step.tops[1:] if is_metric(step) else step.tops, step)
        self._reserved |= unread if unread or any(map(is_metric, self._steps)) else silenced

    def _phases_by_inputs(self, step: Step) -> dict[tuple[Value, ...], list[str]]:
        groups: dict[tuple[Value, ...], list[str]] = {}
        for phase in step.specs:
            values = self._values[phase]
            where = f" in the {phase} phase" if len(self._phases) > 1 else ""
            if missing := [name for name in step.bottoms if name not in values]:
                raise NetError(f"{step.name}: reads {missing[0]!r}, which no layer before it gives{where}")
            for at, top in enumerate(step.tops):
                if top in values and [top] != list(step.bottoms[at : at + 1]):
                    raise NetError(f"{step.name}: writes {top!r}, which an earlier layer already gives{where}")
            groups.setdefault(tuple(values[name] for name in step.bottoms), []).append(phase)
        return groups

    def _write(self, step: Step, bottoms: Sequence[Value], tops: Sequence[Value], kept: bool) -> None:
        if len(step.tops) > len(tops):
            raise NetError(f"{step.name}: names {len(step.tops)} tops, but gives {len(tops)} here")
        phases = list(self._current_phases)
        if len(tops) == 1 and list(step.tops) == list(step.bottoms) and _passes_through(tops[0], bottoms[0]):
            # The other phases skip this node, so what follows it need not be built twice.
            phases += [
                p for p in self._phases if p not in step.specs and self._values[p].get(step.tops[0]) is bottoms[0]
            ]
        for name, value in zip(step.tops, tops, strict=False):
            value = replace(value)  # Each top gets its own Value, so that `_unread` tracks it separately.
            for phase in phases:
                self._values[phase][name] = value
            if kept and not any(value.symbol == output.symbol for output in self._outputs):
                self._unread[value] = name

    def _with_name(self, value: Value, name: str) -> Value:
        """Returns the value under the name that the foreign net gives it, adding an Identity layer if needed."""
        if value.name == name or (foreign_name(value.name) == name and name in self._used_names):
            return value
        if (value, name) not in self._aliases:
            free = self._unique_name(name.replace(":", "_"), own=True)
            self._aliases[value, name] = Value(Identity()(value.symbol, name=free), free, value.shape)
        return self._aliases[value, name]

    def _unique_name(self, wanted: str, own: bool) -> str:
        name, number = wanted, 1
        while name in self._used_names or (name in self._reserved and not own):
            number += 1
            name = f"{wanted}~{number}"
        self._used_names.add(name)
        return name


def _check_memory(net: Net) -> None:
    """Refuses a net whose parameters exceed this machine's memory, as a few lines of text can ask for."""
    sizes = {name: 4 * math.prod(variable.slot.shape) for name, variable in net.variables.items()}
    needed, memory = sum(sizes.values()), os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > memory:
        largest = max(sizes, key=sizes.__getitem__)
        raise NetError(
            f"the parameters would take {needed / 2**30:,.1f} GiB, but this machine has {memory / 2**30:,.1f} GiB of "
            f"memory; the largest is {largest}, {net.variables[largest].slot.shape}"
        )


def _passes_through(top: Value, bottom: Value) -> bool:
    use = top.symbol.use if isinstance(top.symbol, Output) else None
    return bool(use and use.layer.phases and use.inputs == (bottom.symbol,) and top.shape == bottom.shape)
