"""Prints messages for the user on standard error."""

import contextlib
import sys

from tqdm import tqdm


def echo(text: str) -> None:
    """Prints a line above any progress bar. It makes one write, so that the lines of several ranks do not mix.

    A closed pipe is ignored. Ctrl-C also ends a `tee` that the output is piped to, and the run must still be saved.
    """
    with contextlib.suppress(OSError):
        tqdm.write(f"{text}\n", file=sys.stderr, end="")
