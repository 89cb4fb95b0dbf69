"""The base of all layers, and the registry by which a model file finds them."""

from __future__ import annotations

import copy
import dataclasses
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Literal, TypeVar, dataclass_transform

from flowlayers.errors import NetError, SettingError
from flowlayers.layers.call import Call
from flowlayers.layers.initializers import Slot
from flowlayers.layers.parameter import Parameter
from flowlayers.layers.wiring import Input, Output, Use
from flowlayers.tensor.shapes import Shape

Span = tuple[int, int]
"""The first and the last position along one axis."""

Learned = Parameter | bool
"""A field that holds a parameter: its settings, True for the default ones, or False for none."""


class NoCurvature(NetError):
    """The layer has no second-order pass."""


@dataclass_transform(frozen_default=True, eq_default=False)
class _Settings:
    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, eq=False)(cls)


class Layer(_Settings):
    """A layer's annotated fields are its settings; every subclass is a frozen dataclass.

    `phases` limits it to some of "train", "validation" and "test". In the others it passes its input on where that has
    the output's shape, and otherwise drops out with all that depends on it. A `frozen` layer's parameters stay fixed.

    On several ranks, `partition_dim` 0 splits the layer's batch and 1 its features, and None keeps it whole on the rank
    `on_rank`. By default it does as the net says.
    """

    _: KW_ONLY
    name: str | None = None
    phases: tuple[str, ...] | None = None
    frozen: bool = False
    partition_dim: Literal[0, 1, "net"] | None = "net"
    on_rank: int = 0

    takes: ClassVar[tuple[int, int | None]] = (1, 1)
    """The fewest and the most inputs."""
    optional: ClassVar[tuple[str, ...]] = ("bias",)
    """The parameter fields that may be False."""
    separable: ClassVar[tuple[int, ...]] = ()
    """The axes, of 0 and 1, along which the layer may be run on slices of its inputs. Along no other is it split."""

    def __init_subclass__(cls) -> None:
        own = vars(cls).keys()
        # Arithmetic from outside may mix records where that of the base does not.
        if not cls.__module__.startswith("flowlayers.") and "separable" not in own and own & {"forward", "gradient"}:
            cls.separable = ()
        super().__init_subclass__()

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if _holds_parameter(field) and value is True:
                object.__setattr__(self, field.name, Parameter())
            elif isinstance(value, Parameter) and value is field.default:
                # Left as it is, the class's one default would tie all its layers together.
                object.__setattr__(self, field.name, copy.copy(value))

    def __call__(self, *inputs: Input | Output, name: str | None = None) -> Any:
        """Wires the layer in, and returns its output, or a tuple of several. Each call shares the parameters."""
        for source in inputs:
            if not isinstance(source, Input | Output):
                label = name or self.name or type(self).__name__
                raise NetError(f"{label}: expects fl.Input or a layer's output, but got a {type(source).__name__}")
        use = Use(self, inputs, name)
        outputs = tuple(Output(use, index) for index in range(self.gives))
        return outputs[0] if self.gives == 1 else outputs

    @property
    def gives(self) -> int:
        """The number of outputs. With several, `shape` and `forward` return lists, and `backward` gets one."""
        return 1

    def shape(self, *shapes: Any, **_: Any) -> Any:
        """The output's shape. Raises NetError for settings or inputs that cannot work."""
        return shapes[0]

    def slots(self, *shapes: Any, **_: Any) -> dict[str, Slot]:
        """The parameters, by the name of their field. Those whose field is False are left out afterwards."""
        return {}

    def forward(self, call: Call, *inputs: Any, **parameters: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no forward method")

    def backward(self, call: Call, dy: Any, /, *inputs: Any, **parameters: Any) -> Any:
        """Jᵀ·dy for each input and then each parameter; None, or nothing at the end, where there is no gradient.

        What nobody needs is dropped before it runs, so a layer simply gives them all.
        """
        raise NetError("has no backward method; write one, or put StopGradient after the layer")

    def curvature(self, call: Call, h: Any, /, *inputs: Any, **parameters: Any) -> Any:
        """(J∘J)ᵀ·h, the diagonal Gauss-Newton pass, in the form that `backward` returns."""
        raise NoCurvature("has no curvature method, which LevenbergMarquardt needs")

    def _mixes(self, axis: int, *shapes: Any) -> bool:
        """Whether the values at one index of `axis` depend on those at another."""
        return axis not in self.separable

    def narrowed(self, features: int) -> Layer | None:
        """For a layer each of whose output features reads all its input: the same layer with only so many."""
        return None

    def reach(self, axis: int, span: Span, source: Shape, result: Shape) -> Span:
        """The input rows (`axis` 0) or columns (1) on which those in `span` of the output depend."""
        return span if source[2:] == result[2:] else (0, source[2 + axis] - 1)


def _holds_parameter(field: dataclasses.Field[Any]) -> bool:
    return field.type in (Learned, Parameter) or str(field.type).rpartition(".")[2] in ("Learned", "Parameter")


def parameter_fields(layer: Layer) -> list[str]:
    return [field.name for field in dataclasses.fields(layer) if _holds_parameter(field)]


REGISTRY: dict[str, type[Layer]] = {}

Kind = TypeVar("Kind", bound=type[Layer])


def register(kind: Kind) -> Kind:
    """A class decorator that lets model files hold the layer, under the name of its class."""
    known = REGISTRY.get(kind.__name__)
    if known and known.__module__ != kind.__module__ and known.__module__.startswith("flowlayers."):
        raise SettingError(f"{kind.__name__} is the name of a built-in layer; give the class another")
    REGISTRY[kind.__name__] = kind
    return kind
