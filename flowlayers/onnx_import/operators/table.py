"""The table of operators. A function's signature says what it supports.

Its positional parameters are the operator's inputs, and its keyword-only parameters are the attributes, whose
annotations give the values that are allowed. It returns its output, or a tuple of several.
"""

from __future__ import annotations

import functools
import inspect
import types
import typing
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import numpy as np

from flowlayers.layers.call import Call
from flowlayers.onnx_import.graph import Node

NEWEST_OPSET = 29
"""A later opset may give an operator another meaning."""

Flag = Literal[0, 1]
Ints = tuple[int, ...]
_Function = TypeVar("_Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Context:
    """What a function gets as `context`, if it asks: the layer's call, its outputs' names, and its inputs' types."""

    call: Call
    outputs: tuple[str, ...]
    types: Sequence[Any]


@dataclass(frozen=True)
class Operator:
    """One version of an operator. The collections hold the places of inputs."""

    function: Callable[..., Any]
    since: int = 1
    """The first opset in which the operator has this meaning."""
    gives: int | None = 1
    """The most outputs, or None for any number."""
    known: Collection[int] = ()
    """Inputs that must be NumPy arrays, such as sizes."""
    settings: Collection[int] = ()
    """Inputs such as bounds and indices, which stay NumPy arrays where they are constant, and are not learned."""
    shape_only: Collection[int] = ()
    """Inputs whose values are not read."""
    folds: bool = True
    """Whether the function also works on NumPy arrays. If not, its constant inputs become tensors."""

    @functools.cached_property
    def kept(self) -> set[int]:
        """The inputs that reach the function as they are."""
        return {*self.known, *self.settings, *self.shape_only}

    @functools.cached_property
    def _parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.function, eval_str=True).parameters.values())

    @functools.cached_property
    def _inputs(self) -> list[inspect.Parameter]:
        return [each for each in self._parameters if each.kind is not each.KEYWORD_ONLY]

    @property
    def input_names(self) -> list[str]:
        return [each.name for each in self._inputs]

    @functools.cached_property
    def takes_context(self) -> bool:
        return any(each.name == "context" for each in self._parameters)

    @functools.cached_property
    def attributes(self) -> dict[str, inspect.Parameter]:
        keywords = (each for each in self._parameters if each.kind is each.KEYWORD_ONLY)
        return {each.name: each for each in keywords if each.name != "context"}

    @functools.cached_property
    def required_attributes(self) -> set[str]:
        return {name for name, each in self.attributes.items() if each.default is each.empty}

    def takes(self, inputs: Sequence[str]) -> bool:
        """Whether no input is missing, and none is too many."""
        if self._inputs[-1].kind is inspect.Parameter.VAR_POSITIONAL:
            return len(inputs) > 0 and all(inputs)
        required = sum(each.default is each.empty for each in self._inputs)
        return required <= len(inputs) <= len(self._inputs) and all(inputs[:required])

    def accepts(self, attribute: str, value: Any) -> bool:
        return value is not None and _is_instance(value, self.attributes[attribute].annotation)


def _is_instance(value: Any, annotation: Any) -> bool:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Literal:
        return not isinstance(value, np.ndarray) and value in arguments
    if origin in (typing.Union, types.UnionType):
        return any(_is_instance(value, each) for each in arguments)
    if origin is tuple:
        return isinstance(value, tuple) and all(isinstance(each, arguments[0]) for each in value)
    return isinstance(value, int | float if annotation is float else annotation)


OPERATORS: dict[str, list[Operator]] = {}
"""The versions of each operator, oldest first."""


def operator(name: str, **traits: Any) -> Callable[[_Function], _Function]:
    """A decorator that enters a function in the table. `traits` are the fields of Operator."""

    def enter(function: _Function) -> _Function:
        OPERATORS.setdefault(name, []).append(Operator(function, **traits))
        OPERATORS[name].sort(key=lambda version: version.since)
        return function

    return enter


def operator_for(node: Node) -> Operator | None:
    return next((each for each in reversed(OPERATORS.get(node.operator, [])) if each.since <= node.opset), None)
