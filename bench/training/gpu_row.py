"""Runs one function for gpu.py, and prints its result as the last line.

    python bench/training/gpu_row.py MODULE.FUNCTION [ARGUMENT...]

It needs no package itself, so that it can name one that is missing.
"""

import importlib
import os
import sys

EMULATED = "EMULATOR_DRY" in os.environ
SKIPPED = 77
"""The exit status of a row that cannot be run here."""


class Unavailable(Exception):
    """A row lacks something that it needs. The message says what."""


def main() -> None:
    module, function = sys.argv[1].split(".")
    try:
        print(getattr(importlib.import_module(module), function)(*sys.argv[2:]))
    except ModuleNotFoundError as error:
        print(f"needs the module {error.name}")
        sys.exit(SKIPPED)
    except Unavailable as reason:
        print(reason)
        sys.exit(SKIPPED)


if __name__ == "__main__":
    # The rows raise the imported module's Unavailable, which is another class than this script's.
    importlib.import_module("gpu_row").main()
