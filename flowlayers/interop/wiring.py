"""Builds one net out of the several that a foreign job describes, one for each phase."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from flowlayers.errors import NetError, SettingError
from flowlayers.layers import Accuracy, BatchNorm, Identity, Layer, Loss
from flowlayers.layers.layer import as_list
from flowlayers.layers.wiring import Input, Output
from flowlayers.model.net import Net
from flowlayers.net.node import LayerNode
from flowlayers.tensor.shapes import Shape


@dataclass(frozen=True, eq=False)
class Value:
    symbol: Input | Output
    name: str
    shape: Shape


@dataclass(eq=False)
class Step:
    """A foreign layer: its `spec` reads the values named `bottoms` and writes `tops`.

    Steps of different phases that have the same `key` are one layer. `specs` keeps what each phase said of it.
    """

    name: str
    bottoms: Sequence[str]
    tops: Sequence[str]
    spec: Any
    key: Hashable
    specs: dict[str, Any] = field(default_factory=dict)


def merged(steps_by_phase: Mapping[str, Sequence[Step]]) -> list[Step]:
    """One list that holds each phase's steps in their order."""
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
    """The name that a node's layer had, before it was numbered to tell it from a namesake."""
    return re.sub(r"~\d+$", "", name)


class Wiring:
    """Follows the steps for all phases at once. Phases that feed a step the same values share its node.

    A node has its layer's name. Where that is taken, by a namesake or by an input or an output, it gets `~2` and so on.
    """

    def __init__(self, steps: Sequence[Step], inputs: Mapping[str, Mapping[str, Shape]]) -> None:
        """`inputs` has each phase's batch shapes by name."""
        self._steps, self._phases = steps, tuple(inputs)
        sources: dict[str, Value] = {}
        for name, shape in (pair for shapes in inputs.values() for pair in shapes.items()):
            sources.setdefault(name, Value(Input(name, shape[1:], batch_size=shape[0]), name, tuple(shape)))
        self._values = {phase: {name: sources[name] for name in shapes} for phase, shapes in inputs.items()}
        self._taken = set(sources)
        self._unread: dict[Value, str] = {}
        self._outputs: list[Value] = []
        self._shown: dict[tuple[Value, str], Value] = {}
        self._reserved: dict[str, Step] = {}
        self._step: Step
        self._group: tuple[str, ...] = self._phases

    def build(self, translate: Callable[..., Sequence[Value]], judges: Callable[[Step], bool]) -> Net:
        """`translate(step, *bottoms)` calls `add`, and returns the tops. `judges` tells losses and accuracies."""
        self._reserve(judges)
        silenced: dict[Value, str] = {}
        for step in self._steps:
            self._step, groups = step, self._groups(step)
            for bottoms, phases in groups.items():
                self._group = tuple(phases)
                consumed = {value: self._unread.pop(value) for value in bottoms if value in self._unread}
                if not step.tops and not judges(step):
                    silenced |= consumed
                scores = [self._named(value, step.bottoms[0]) for value in bottoms[:1] if judges(step)]
                tops = translate(step, *scores, *bottoms[len(scores) :])
                self._write(step, bottoms, tops, kept=len(groups) == 1)
        self._group = self._phases
        # A net all of whose ends are silenced would give nothing, so it gives those ends.
        ends = self._unread if self._unread or self._outputs else silenced
        outputs = [*self._outputs, *(self._named(value, top) for value, top in ends.items())]
        if not outputs:
            raise NetError("the net has no layer that computes an output; it has only inputs, or Silence after them")
        symbols = [value.symbol for value in outputs]
        net = Net(*(Identity()(symbol) if isinstance(symbol, Input) else symbol for symbol in symbols))
        _check_memory(net)
        return net

    def add(self, layer: Layer, *inputs: Value, role: str = "", name: str | None = None) -> Any:
        """Wires in a layer for the current step, and returns its output or a list of them. A helper has a `role`."""
        wanted = (name or self._step.name or "layer").replace(":", "_") + (f"/{role}" if role else "")
        step = self._step
        own = self._reserved.get(wanted, step) is step and (wanted not in self._reserved or layer.gives == 1)
        name = self._free(wanted, own)
        # A BatchNorm's statistics belong to the layer object, so each phase must call the same one.
        if self._group != self._phases and not isinstance(layer, BatchNorm):
            layer = replace(layer, phases=self._group)
        node = LayerNode(name, layer, tuple(value.name for value in inputs), {})
        shapes = {value.name: value.shape for value in inputs}
        made = node.output_shapes(shapes)
        node.check_sizes(shapes | made)
        symbols = as_list(layer(*(value.symbol for value in inputs), name=name))
        values = [Value(symbol, *pair) for symbol, pair in zip(symbols, made.items(), strict=True)]
        if isinstance(layer, Loss | Accuracy):
            self._outputs += values
        return values[0] if layer.gives == 1 else values

    def _reserve(self, judges: Callable[[Step], bool]) -> None:
        """Keeps the names of the values that a user will see for the steps that last write them."""
        writers: dict[str, Step] = {}
        unread: dict[str, Step] = {}
        silenced: dict[str, Step] = {}
        for step in self._steps:
            if judges(step) and step.bottoms and step.bottoms[0] in writers:
                self._reserved[step.bottoms[0]] = writers[step.bottoms[0]]
            consumed = {bottom: unread.pop(bottom) for bottom in step.bottoms if bottom in unread}
            if not step.tops:
                silenced |= consumed
            writers |= dict.fromkeys(step.tops, step)
            unread |= dict.fromkeys(step.tops[judges(step) :], step)
        self._reserved |= unread if unread or any(map(judges, self._steps)) else silenced

    def _groups(self, step: Step) -> dict[tuple[Value, ...], list[str]]:
        groups: dict[tuple[Value, ...], list[str]] = {}
        for phase in step.specs:
            values, where = self._values[phase], f" in the {phase} phase" * (len(self._phases) > 1)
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
        phases = list(self._group)
        if len(tops) == 1 and list(step.tops) == list(step.bottoms) and _passes_through(tops[0], bottoms[0]):
            # The other phases skip this node, so what follows it need not be built twice.
            phases += [
                p for p in self._phases if p not in step.specs and self._values[p].get(step.tops[0]) is bottoms[0]
            ]
        for name, value in zip(step.tops, tops, strict=False):
            value = replace(value)  # Copies of one value are read, or left unread, each on its own.
            for phase in phases:
                self._values[phase][name] = value
            if kept and not any(value.symbol == output.symbol for output in self._outputs):
                self._unread[value] = name

    def _named(self, value: Value, name: str) -> Value:
        """The value under the name that the foreign net has for it."""
        if value.name == name or (foreign_name(value.name) == name and name in self._taken):
            return value
        if (value, name) not in self._shown:
            free = self._free(name.replace(":", "_"), own=True)
            self._shown[value, name] = Value(Identity()(value.symbol, name=free), free, value.shape)
        return self._shown[value, name]

    def _free(self, wanted: str, own: bool) -> str:
        name, number = wanted, 1
        while name in self._taken or (name in self._reserved and not own):
            number += 1
            name = f"{wanted}~{number}"
        self._taken.add(name)
        return name


def _check_memory(net: Net) -> None:
    """A few lines of text can ask for more parameters than this machine could hold."""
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


def refuse(path: object, problems: Collection[str]) -> None:
    """Raises one error that names everything which is not supported."""
    if problems:
        raise SettingError(f"{path}: cannot be run:" + "".join(f"\n  {problem}" for problem in dict.fromkeys(problems)))


def by_type(layers: Sequence[tuple[str, str]], what: str) -> list[str]:
    """A line for each type among (type, name) pairs."""
    names: dict[str, dict[str, None]] = {}
    for kind, name in layers:
        names.setdefault(kind, {})[name] = None
    return [f"the layer type {kind} {what} ({', '.join(found)})" for kind, found in names.items()]
