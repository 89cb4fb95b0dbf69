"""A layer in its place in a net."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass

from flowlayers.errors import NetError
from flowlayers.layers import validation
from flowlayers.layers.layer import Layer, parameter_fields, used_slots
from flowlayers.layers.parameter import Parameter, Slot
from flowlayers.tensor.shapes import Shape


@dataclass(frozen=True)
class Variable:
    """One of a net's parameters: its settings, and the slot of the first layer that uses it."""

    settings: Parameter
    slot: Slot
    trainable: bool

    @property
    def norm_axes(self) -> tuple[int, ...]:
        """The axes that run over the units whose norms are fixed or limited."""
        return self.slot.units if self.settings.norm_per == "output" else (self.slot.inputs_axis,)


@dataclass(frozen=True, eq=False)
class LayerNode:
    """`inputs` and `outputs` name values; `parameters` maps the layer's fields to the net's names for them."""

    name: str
    layer: Layer
    inputs: tuple[str, ...]
    parameters: dict[str, str]

    @property
    def outputs(self) -> tuple[str, ...]:
        if names := getattr(self.layer, "output_names", None):  # An ONNX graph names its own outputs.
            return names
        count = self.layer.gives
        return (self.name,) if count == 1 else tuple(f"{self.name}:{index}" for index in range(count))

    def runs_in(self, phase: str) -> bool:
        return self.layer.phases is None or phase in self.layer.phases

    @contextlib.contextmanager
    def blamed(self, shapes: Mapping[str, Shape]) -> Iterator[None]:
        """Puts the layer's name and its sources into the errors that it raises."""
        try:
            yield
        except NetError as error:
            sources = ", ".join(f"{name} gives {shapes[name]}" for name in self.inputs)
            error.args = (f"{self.name}: {error} ({sources})" if sources else f"{self.name}: {error}",)
            raise

    def output_shapes(self, shapes: Mapping[str, Shape]) -> dict[str, Shape]:
        fewest, most = self.layer.takes
        with self.blamed(shapes):
            wanted = fewest if fewest == most else f"{fewest} or more" if most is None else f"{fewest} to {most}"
            fits = fewest <= len(self.inputs) <= (most or len(self.inputs))
            validation.require(fits, f"takes {wanted} {'input' if most == 1 else 'inputs'}, but got {len(self.inputs)}")
            phases = self.layer.phases
            validation.require(not isinstance(phases, str), f"phases must be a tuple, such as ({phases!r},)")
            validation.require(
                isinstance(phases, Container | None), f"phases must be a tuple of names, but is {phases!r}"
            )
            validation.one_of("partition_dim", self.layer.partition_dim, 0, 1, None, "net")
            validation.whole("on_rank", self.layer.on_rank, 0)
            for field in dataclasses.fields(self.layer):
                if field.type in (float, "float"):
                    validation.number(field.name, getattr(self.layer, field.name))
            result = self.layer.shape(*(shapes[name] for name in self.inputs))
            listed = result if isinstance(result, list) else [result]
            validation.require(
                len(listed) == len(self.outputs), f"has {len(listed)} outputs, but `gives` is {len(self.outputs)}"
            )
        return {name: tuple(map(int, shape)) for name, shape in zip(self.outputs, listed, strict=True)}

    def check_sizes(self, shapes: Mapping[str, Shape]) -> None:
        """Refuses outputs that no array could hold. `shapes` has the node's inputs and outputs."""
        with self.blamed(shapes):
            for name in self.outputs:
                validation.fits_an_array("its output", shapes[name])

    def slots(self, shapes: Mapping[str, Shape]) -> dict[str, Slot]:
        layer, fields = self.layer, parameter_fields(self.layer)
        with self.blamed(shapes):
            for field in fields:
                value = getattr(layer, field)
                fine = isinstance(value, Parameter) or (not value and field in layer.optional)
                validation.require(fine, f"{field} must be an fl.Parameter, but is {value!r}")
            slots = used_slots(layer, [shapes[name] for name in self.inputs])
            for field, slot in slots.items():
                validation.fits_an_array(f"its {field}", slot.shape)
        return slots
