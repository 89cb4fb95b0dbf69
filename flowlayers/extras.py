"""Imports what an optional extra installs."""

import importlib
from typing import Any

from flowlayers.errors import SettingError


def install_command(name: str) -> str:
    return f"in flowlayers' repository, run: pip install '.[{name}]'"


def extra(module: str, name: str, purpose: str = "this") -> Any:
    """Imports a module that the extra `name` installs, or raises an error that says how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise SettingError(f"{purpose} needs the `{name}` extra ({error}); {install_command(name)}") from None
