"""Worker processes that call a user's function, so that plain Python runs in parallel.

A process is a new interpreter that runs this file. A fork would inherit the locks of the parent's other threads, and
`multiprocessing` would run the user's main program again. The function travels by value, through cloudpickle, so it
may be a lambda or come from a notebook. This file imports little, so that a process starts quickly.
"""

import contextlib
import functools
import io
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, Pipe
from types import FunctionType
from typing import Any

from numba import cloudpickle

from flowlayers.errors import DataError, Error, SettingError

Arguments = tuple[Any, ...]
_THREAD_COUNTS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "OPENCV_FOR_THREADS_NUM")
_PARENT_CHECK_SECONDS = 0.5


class ProcessPool:
    """The processes of one run. It starts another whenever a thread calls it and none is idle."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self._pickled = function, b""
        self._lock = threading.Lock()
        self._processes: list[subprocess.Popen[bytes]] = []
        self._idle: list[tuple[subprocess.Popen[bytes], Connection]] = []
        self._is_closed = False

    def call_each(self, calls: Sequence[Arguments]) -> list[Any]:
        """Makes the calls in one process. Returns each one's result or `DataError`, and raises any other error."""
        request = _pickled(calls, "a record")
        process, connection = self._take()
        try:
            connection.send_bytes(request)
            reply = connection.recv_bytes()
        except (EOFError, OSError):
            connection.close()
            raise _ended(process) from None
        with self._lock:
            if self._is_closed:
                connection.close()
            else:
                self._idle.append((process, connection))
        results, error = pickle.loads(reply)
        if error is not None:
            raise error
        return list(results)

    def close(self) -> None:
        """Ends every process at once, also in the middle of a call, which then fails."""
        with self._lock:
            self._is_closed = True
            for process in self._processes:
                process.kill()
            while self._idle:
                self._idle.pop()[1].close()
        for process in self._processes:
            process.wait()

    def _take(self) -> tuple[subprocess.Popen[bytes], Connection]:
        with self._lock:
            if self._is_closed:
                raise Error("the stream has been closed")
            if self._idle:
                return self._idle.pop()
            self._pickled = self._pickled or _pickled(self._function, "the function, or something that it uses,")
            ours, theirs = Pipe()
            environment = dict.fromkeys(_THREAD_COUNTS, "1") | dict(os.environ)
            environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
            command = [sys.executable, "-P", "-u", __file__, str(theirs.fileno()), str(os.getpid())]
            with theirs:  # In a session of its own, the process does not get the terminal's Ctrl-C.
                process = subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    env=environment,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                )
            self._processes.append(process)
        with contextlib.suppress(OSError):  # If the process has ended, the call will say so.
            ours.send_bytes(self._pickled)
        return process, ours


def _ended(process: subprocess.Popen[bytes]) -> Error:
    status = process.wait()
    how = f"was killed by signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"exited with {status}"
    advice = "it may have run out of memory" if status == -signal.SIGKILL else "leave out processes= to debug it"
    return Error(f"a worker process of Map {how} before its function returned; {advice}")


class _Pickler(cloudpickle.Pickler):
    """Also sends by value what comes from a module that was loaded from a path, which a process could not import."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | FunctionType):
            module = sys.modules.get(value.__module__)
            if module is not None and not _is_importable(module.__name__.partition(".")[0]):
                cloudpickle.register_pickle_by_value(module)
        return super().reducer_override(value)


@functools.cache
def _is_importable(name: str) -> bool:
    return any(finder.find_spec(name, None) for finder in sys.meta_path if hasattr(finder, "find_spec"))


def _pickled(value: Any, what: str) -> bytes:
    try:
        _Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(value)
        return file.getvalue()
    except Exception as error:
        raise SettingError(
            f"Map with processes= must send {what} to another process, but it cannot be pickled ({error}); "
            "open files and connections inside the function, or leave out processes="
        ) from error


def _unpickled(data: bytes, what: str) -> Any:
    try:
        return pickle.loads(data)
    except Exception as error:
        raise SettingError(
            f"a worker process of Map cannot load {what} ({error!r}); what it imports must be found on sys.path"
        ) from error


def _serve(connection: Connection) -> None:
    """Answers each list of calls with (results, None), or with (None, error)."""
    pickled, function = connection.recv_bytes(), None
    while True:
        request = connection.recv_bytes()
        try:
            if function is None:
                function = _unpickled(pickled, "the function")
            results = [_outcome_of(function, arguments) for arguments in _unpickled(request, "a record")]
            reply = _pickled((results, None), "the function's result")
        except BaseException as error:
            reply = _pickled_error(error)
        connection.send_bytes(reply)


def _outcome_of(function: Callable[..., Any], arguments: Arguments) -> Any:
    """Returns the result of a call, or the `DataError` that it raised."""
    try:
        return function(*arguments)
    except DataError as error:
        return error


def _pickled_error(error: BaseException) -> bytes:
    """Returns the reply that raises `error` in the parent, with its traceback as a note, since pickling drops that."""
    where = "In a worker process of Map:\n" + "".join(traceback.format_exception(error)).rstrip()
    try:
        error.add_note(where)
        reply = bytes(cloudpickle.dumps((None, error)))
        pickle.loads(reply)
    except Exception:
        substitute = RuntimeError(f"Map's function raised {error!r}, which cannot be pickled")
        substitute.add_note(where)
        reply = pickle.dumps((None, substitute))
    return reply


def _exit_with(parent: int) -> None:
    """Ends this process once its parent has been killed, even if the function never returns."""
    while os.getppid() == parent:
        time.sleep(_PARENT_CHECK_SECONDS)
    os._exit(1)


if __name__ == "__main__":
    descriptor, parent = map(int, sys.argv[1:])
    os.set_inheritable(descriptor, False)
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()
    with contextlib.suppress(EOFError, ConnectionError):
        _serve(Connection(descriptor))
