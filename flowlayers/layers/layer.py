"""The base of all layers, and the registry by which a model file finds them."""

from __future__ import annotations

import copy
import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Literal, TypeVar, dataclass_transform

from flowlayers.compiler.differentiate import Method, NoCurvature, pull_back
from flowlayers.errors import NetError, SettingError
from flowlayers.layers.call import Call, repeated
from flowlayers.layers.parameter import Parameter, Slot
from flowlayers.layers.wiring import Input, Output, Use
from flowlayers.tensor.graph import Tape
from flowlayers.tensor.ops import Alias
from flowlayers.tensor.shapes import Shape
from flowlayers.tensor.tensor import Tensor, placeholder

Span = tuple[int, int]
"""The first and the last position along one axis."""

Learned = Parameter | bool
"""A field that holds a parameter: its settings, True for the default ones, or False for none."""


@dataclass_transform(frozen_default=True, eq_default=False)
class _Settings:
    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, eq=False)(cls)


class Layer(_Settings):
    """A layer is its `forward`, from which its shapes and gradients are derived. Its annotated fields are its settings.

    Every subclass is a frozen dataclass. `phases` limits it to some of "train", "validation" and "test". In the others
    it passes its input on where that has the output's shape, and otherwise drops out with all that depends on it. A
    `frozen` layer's parameters stay fixed.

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
        # A user's arithmetic may mix records where that of the base does not.
        has_own_arithmetic = own & {"forward", "gradient"} or ("value" in own and hasattr(cls, "gradient"))
        if not _is_built_in(cls) and "separable" not in own and has_own_arithmetic:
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
        """The output's shape. Raises NetError for settings or inputs that cannot work.

        By default it is found by recording `forward`.
        """
        try:
            return _recorded_shape(self, shapes)
        except Exception:
            # With a written backward, the default is the input's shape, even at a batch size that `forward` refuses.
            if overrides(self, "backward") or type(self).forward is Layer.forward:
                return shapes[0]
            raise

    def slots(self, *shapes: Any, **_: Any) -> dict[str, Slot]:
        """The parameters, by the name of their field. Those whose field is False are left out afterwards."""
        return {}

    def forward(self, call: Call, *inputs: Any, **parameters: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no forward method")

    def backward(self, call: Call, dy: Any, /, *inputs: Any, **parameters: Any) -> Any:
        """Jᵀ·dy for each input and then each parameter; None, or nothing at the end, where there is no gradient.

        By default it is derived from `forward`. What nobody needs is dropped before it runs.
        """
        return _derived(self, "backward", call, dy, inputs, parameters)

    def curvature(self, call: Call, h: Any, /, *inputs: Any, **parameters: Any) -> Any:
        """(J∘J)ᵀ·h, the diagonal Gauss-Newton pass, in the form that `backward` returns.

        By default it is derived from `forward`, if one path at most leads from each input value to each output value.
        """
        if overrides(self, "backward") and overrides(self, "forward"):
            raise NoCurvature("has a backward method but no curvature method, which LevenbergMarquardt needs")
        return _derived(self, "curvature", call, h, inputs, parameters)

    def narrowed(self, features: int) -> Layer | None:
        """For a layer each of whose output features reads all its input: the same layer with only so many."""
        return None

    def reach(self, axis: int, span: Span, source: Shape, result: Shape) -> Span:
        """The input rows (`axis` 0) or columns (1) on which those in `span` of the output depend."""
        return span if source[2:] == result[2:] else (0, source[2 + axis] - 1)


def _is_built_in(kind: type) -> bool:
    return kind.__module__.startswith("flowlayers.")


def overrides(layer: Layer, method: str) -> bool:
    """Whether a method of the layer was written outside flowlayers."""
    return any(method in vars(kind) and not _is_built_in(kind) for kind in type(layer).__mro__)


def derivative_of(layer: Layer, formula: str, derivative: str) -> Callable[..., Any]:
    """The layer's method `derivative`. One that a built-in layer wrote does not hold for a subclass's own `formula`."""
    first, *others = (kind for kind in type(layer).__mro__ if derivative in vars(kind))
    is_outdated = overrides(layer, formula) and _is_built_in(first) and first in _BUILT_IN.values()
    return getattr(others[0] if is_outdated else first, derivative)


def formula_behind(layer: Layer, formula: str, derivative: str) -> Callable[..., Any]:
    """The method `formula`, as the classes have it that come after the user's own methods named `derivative`.

    One of those that calls super() means the derivative of its base's formula, and not of its own.
    """
    kinds = type(layer).__mro__
    written = [place for place, kind in enumerate(kinds) if derivative in vars(kind) and not _is_built_in(kind)]
    owners = [kind for kind in kinds[max(written, default=-1) + 1 :] if formula in vars(kind)]
    return getattr(owners[0] if len(owners) > 1 else type(layer), formula)


def derive(
    formula: Callable[..., Any], method: Method, seeds: Any, inputs: Sequence[Any], parameters: Mapping[str, Any]
) -> list[Any]:
    """Records `formula(*inputs, **parameters)` anew, and carries the seeds back to each of its arguments."""
    arguments = [None if x is None else x.apply(Alias()) for x in (*inputs, *parameters.values())]
    copies = [None if x is None else x.copy() for x in arguments]
    results = formula(*copies[: len(inputs)], **dict(zip(parameters, copies[len(inputs) :], strict=True)))
    found = iter(pull_back(as_list(results), as_list(seeds), [x for x in arguments if x is not None], method))
    return [None if x is None else next(found) for x in arguments]


def _derived(
    layer: Layer, method: Method, call: Call, seeds: Any, inputs: Sequence[Any], parameters: Mapping[str, Any]
) -> list[Any]:
    forward = formula_behind(layer, "forward", method)
    given = [getattr(x, "node", None) for x in (*inputs, *parameters.values())]
    if call.layer is layer and forward is type(layer).forward and given == [x.node for x in call.arguments]:
        arguments = list(itertools.compress(call.arguments, call.learned))
        return pull_back(as_list(call.output), as_list(seeds), arguments, method)
    return derive(functools.partial(forward, layer, repeated(call)), method, seeds, inputs, parameters)


def _recorded_shape(layer: Layer, shapes: Sequence[Shape]) -> Any:
    with Tape(shapes_only=True):

        def state(key: str, shape: Shape, *_: object) -> Tensor:
            return placeholder(key, shape)

        call = Call(layer.name or "", layer.phases is None or "train" in layer.phases, state)
        parameters = {field: placeholder(field, slot.shape) for field, slot in used_slots(layer, shapes).items()}
        results = as_list(layer.forward(call, *(placeholder("", shape) for shape in shapes), **parameters))
    for result in results:
        if not isinstance(result, Tensor):
            raise NetError(f"forward must give a tensor, but gave a {type(result).__name__}")
    return [result.shape for result in results] if len(results) != 1 else results[0].shape


def used_slots(layer: Layer, shapes: Sequence[Shape]) -> dict[str, Slot]:
    """The layer's slots, without those whose field is False."""
    fields = parameter_fields(layer)
    return {field: slot for field, slot in layer.slots(*shapes).items() if field not in fields or getattr(layer, field)}


def as_list(result: Any) -> list[Any]:
    return list(result) if isinstance(result, list | tuple) else [result]


def _holds_parameter(field: dataclasses.Field[Any]) -> bool:
    return field.type in (Learned, Parameter) or str(field.type).rpartition(".")[2] in ("Learned", "Parameter")


def parameter_fields(layer: Layer) -> list[str]:
    return [field.name for field in dataclasses.fields(layer) if _holds_parameter(field)]


REGISTRY: dict[str, type[Layer]] = {}
"""The registered layers by the name of their class. A user's class takes over any name that is not reserved."""
_BUILT_IN: dict[str, type[Layer]] = {}
_RESERVED = """
    Accuracy Add BatchNorm Bias Binarize Concat ContrastiveLoss Convolution Crop Deconvolution Dropout EuclideanLoss
    FeatureMemory FeatureSum Flatten Identity InnerProduct LRN LocallyConnected Maximum Multiply PReLU Pad Pooling
    Power Probe RBM RangeLookup ReLU Reshape Scale Sigmoid SigmoidCrossEntropyLoss Slice Softmax SoftmaxLoss Split
    StopGradient Subtract SumLoss Tanh Threshold Upsample
""".split()  # noqa: SIM905
"""Users may have given any other name to layers of their own, so in files the other built-in layers have a prefix."""
_PREFIX = "flowlayers."

Kind = TypeVar("Kind", bound=type[Layer])


def register(kind: Kind) -> Kind:
    """A class decorator that lets model files hold the layer, under the name of its class."""
    if _is_built_in(kind):
        _BUILT_IN[name_in_files(kind)] = kind
        REGISTRY.setdefault(kind.__name__, kind)
    elif kind.__name__ in _RESERVED:
        raise SettingError(f"{kind.__name__} is the name of a built-in layer; give the class another")
    else:
        REGISTRY[kind.__name__] = kind
    return kind


def name_in_files(kind: type[Layer]) -> str:
    return _PREFIX + kind.__name__ if _is_built_in(kind) and kind.__name__ not in _RESERVED else kind.__name__


def types_in_files() -> dict[str, type[Layer]]:
    """The layers that a model file can hold, by the name that it gives them."""
    return {name_in_files(kind): kind for kind in REGISTRY.values()} | _BUILT_IN
