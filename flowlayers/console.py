"""Lines for the user, on standard error."""

import contextlib
import sys

from tqdm import tqdm


def tell(text: str) -> None:
    """Prints above any progress bar, in one write, so that the lines of several ranks do not mix.

    That nobody reads any more is no reason to lose a run: Ctrl-C also ends the `tee` that a run is piped to.
    """
    with contextlib.suppress(OSError):
        tqdm.write(f"{text}\n", file=sys.stderr, end="")
