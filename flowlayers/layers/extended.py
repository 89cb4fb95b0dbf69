"""Keeps users' subclasses working where a released layer has gained settings."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any, ClassVar

from flowlayers.layers.layer import Layer, overrides

_ARITHMETIC = ("forward", "backward", "curvature", "value", "gradient", "hessian")


class Extended(Layer):
    """The base for a layer with settings whose names a subclass may already use, as a focal loss does `gamma`.

    Such settings are keyword-only, so that a subclass's fields keep their positions.
    """

    _added: ClassVar[Mapping[str, Any]] = {}
    """Those settings, each with the default that leaves the layer as it was released."""

    def __post_init__(self) -> None:
        for name, default in self._added.items():
            # The field's default would hide a constant of the subclass.
            if overrides(self, name) and not self._redeclares(name) and _is(getattr(self, name), default):
                object.__delattr__(self, name)
        super().__post_init__()

    def _setting(self, name: str) -> Any:
        """An added setting. A subclass that defines the name and has its own arithmetic applies it itself."""
        is_own = (overrides(self, name) or self._redeclares(name)) and any(overrides(self, m) for m in _ARITHMETIC)
        return self._added[name] if is_own else getattr(self, name)

    def _redeclares(self, name: str) -> bool:
        return sum(name in inspect.get_annotations(kind) for kind in type(self).__mro__) > 1


def _is(value: Any, default: Any) -> bool:
    return type(value) is type(default) and value == default
