"""Defers Ctrl-C, SIGTERM and SIGHUP until the training loop has finished its step and saved."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterator
from types import FrameType

from flowlayers.distributed.mpi import CoordinatedExit

GRACE_SECONDS = 1.0
"""A second Ctrl-C sooner than this is taken for the same one, as wrappers and launchers may pass one on twice."""


class Interrupted(CoordinatedExit, KeyboardInterrupt):
    def __init__(self, is_silent: bool) -> None:
        super().__init__()
        self.is_silent = is_silent
        """Whether another rank prints the message for it."""


class Terminated(CoordinatedExit, SystemExit):
    pass


def exception_for(number: int, leads: bool) -> BaseException:
    return Interrupted(not leads) if number == signal.SIGINT else Terminated(128 + number)


class Signals:
    """Records signals. `received` is the number of the first one, or 0."""

    def __init__(self, quiet: bool) -> None:
        self.received, self._when, self._quiet = 0, 0.0, quiet

    @contextlib.contextmanager
    def caught(self) -> Iterator[None]:
        """Installs the handlers, if this is the main thread. A signal that the program ignores or handles is left
        alone.
        """
        defaults = {
            signal.SIGINT: signal.default_int_handler,
            signal.SIGTERM: signal.SIG_DFL,
            signal.SIGHUP: signal.SIG_DFL,
        }
        with contextlib.ExitStack() as stack:
            for number, handler in defaults.items():
                if threading.current_thread() is threading.main_thread() and signal.getsignal(number) == handler:
                    stack.callback(signal.signal, number, signal.signal(number, self._handle))
            yield

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if not self.received:
            self.received, self._when = number, time.monotonic()
            if number == signal.SIGINT and not self._quiet:
                with contextlib.suppress(OSError):  # Not through sys.stderr, whose write this may have interrupted.
                    os.write(2, b"\nsaving after this step; a second Ctrl-C stops at once\n")
        elif number == signal.SIGINT and time.monotonic() > self._when + GRACE_SECONDS:
            raise KeyboardInterrupt
