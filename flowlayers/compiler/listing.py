"""A program as text."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from flowlayers.compiler.kernels import Chain, Map, Product, Reduce, Step
from flowlayers.compiler.views import Buffer
from flowlayers.tensor.graph import Origin


class Listing:
    """A line for each operation, with the buffers that it writes and reads, and their `places` in the arena."""

    def __init__(self, operations: Sequence[Step], origins: Sequence[Origin], places: Mapping[Buffer, int]) -> None:
        self._origins = dict(zip(map(_identity, operations), origins, strict=True))
        self._places, self._names = places, dict[Buffer, str]()

    def of(self, steps: Sequence[Step]) -> str:
        return "\n".join(map(self._line, steps))

    def _line(self, step: Step) -> str:
        if isinstance(step, Chain):
            return "\n    ".join([f"in {step.tiles} tiles:", *map(self._line, step.members)])
        formula = f"[{step.formula}]" if isinstance(step, Map) else ""
        if isinstance(step, Reduce):
            formula = f"[{step.formula}; {step.combine}]"
        if isinstance(step, Product) and step.tail:
            formula = f"[{step.tail.formula}]"
        text = f"{self._named(step.writes)} = {type(step).__name__}{formula}({self._named(step.reads)})"
        origin = self._origins[_identity(step)]
        return f"{text}  # {origin}" if origin.layer else text

    def _named(self, buffers: Sequence[Buffer]) -> str:
        for buffer in buffers:
            place = f"@{self._places[buffer]}" if buffer in self._places else ""
            self._names.setdefault(buffer, f"b{len(self._names)}{place}")
        return ", ".join(self._names[buffer] for buffer in dict.fromkeys(buffers))


def _identity(step: Step) -> int:
    """A product that has taken on a tail is a new object, but has its first operand still."""
    return id(step.a if isinstance(step, Product) else step)
