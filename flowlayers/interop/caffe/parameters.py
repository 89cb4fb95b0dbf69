"""Which of a Caffe net's blobs are one and the same Parameter."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from flowlayers.errors import NetError
from flowlayers.interop.caffe.fillers import initializer
from flowlayers.interop.wiring import Step
from flowlayers.layers.initializers import Constant
from flowlayers.layers.parameter import Parameter


class Parameters:
    """Blobs are shared by their `param` name, and between the phases by their layer's name."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self._made: dict[object, Parameter] = {}
        self._multipliers: dict[tuple[str, str], float] = {}
        for step in steps:
            for spec in step.spec.param:
                for field in ("lr_mult", "decay_mult"):
                    value = getattr(spec, field)
                    if (
                        spec.name
                        and spec.HasField(field)
                        and self._multipliers.setdefault((spec.name, field), value) != value
                    ):
                        raise NetError(f"{step.name}: gives the shared parameter {spec.name!r} another {field}")

    def of(self, layer: Any, index: int, field: str, filler: Any, start: float | None = None) -> Parameter:
        """The layer's blob number `index`. `start` is its value if the filler is not given."""
        spec = layer.param[index] if index < len(layer.param) else type(layer)().param.add()
        own = (layer.name, index)
        if (found := self._made.get(spec.name) or self._made.get(own)) is None:
            rate, decay = (self._multipliers.get((spec.name, m), getattr(spec, m)) for m in ("lr_mult", "decay_mult"))
            if min(rate, decay) < 0:
                raise NetError(f"{layer.name}: lr_mult and decay_mult cannot be negative")
            found = Parameter(
                Constant(start) if start is not None else initializer(filler, layer.name),
                rate=rate,
                decay=decay,
                frozen=rate == 0,
                name=f"{layer.name or 'layer'}.{field}",
            )
        self._made |= dict.fromkeys([own, spec.name] if spec.name else [own], found)
        return found
