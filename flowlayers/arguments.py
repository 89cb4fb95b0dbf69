"""Lets a message name an argument as its reader writes it: as a flag in a command, and otherwise as in Python."""

import contextlib
from collections.abc import Iterator

_commands_running = 0
"""Not a context variable, since a command's messages also come from the threads of its streams and its ranks."""


def spelled(python: str, flag: str) -> str:
    """Returns `flag` while a command runs, and `python` otherwise."""
    return flag if _commands_running else python


@contextlib.contextmanager
def on_command_line() -> Iterator[None]:
    global _commands_running
    _commands_running += 1
    try:
        yield
    finally:
        _commands_running -= 1
