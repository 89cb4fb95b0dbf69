"""Imports what an optional extra installs."""

import importlib
from typing import Any

from flowlayers.errors import SettingError


def install_command(name: str) -> str:
    return f"in flowlayers' repository, run: pip install '.[{name}]'"


def extra(module: str, name: str, purpose: str = "this") -> Any:
    """A module that comes with the extra `name`, or an error that says how to get it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise SettingError(f"{purpose} needs the `{name}` extra ({error}); {install_command(name)}") from None
