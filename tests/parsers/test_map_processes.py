"""A Map in worker processes gives what it gives in threads, and its processes end with the run."""

import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import ModuleType

import pytest

import flowlayers as fl
from flowlayers.errors import DataError, Error, SettingError
from flowlayers.parsers import Map
from tests.stream.sources import Numbers, gather

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="processes are looked up in /proc")


def is_running(process):
    try:
        return "zombie" not in Path(f"/proc/{process}/status").read_text()
    except OSError:
        return False


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_the_batches_and_bad_records_are_those_of_threads():
    offset = 100

    def noisy(record, random):
        if record["n"] == 5:
            raise DataError("is unlucky")
        return {"n": record["n"] + offset + random.random(), "process": os.getpid()}

    def run(**settings):
        stream = Numbers(24, batch_size=4, shuffle=True, max_bad_records=1) | Map(noisy, seeded=True, **settings)
        with stream.run(2) as batches:
            found = list(batches)
        processes = {process for batch in found for process in batch["process"].tolist()}
        return ([batch["n"].tolist() for batch in found], batches.bad_records, batches.position), processes

    (expected, _), (found, processes) = run(), run(processes=2)
    assert found == expected and "is unlucky" in found[1][0]
    assert len(processes) == 2 and os.getpid() not in processes and not any(map(is_running, processes))


def test_an_error_arrives_as_itself_after_the_earlier_batches():
    class Unexpected(Exception):
        pass

    def fails_late(numbers):
        if numbers[0] == 4:
            raise Unexpected("four")
        return -numbers

    found = []
    with pytest.raises(Unexpected, match="four") as caught:
        for batch in (Numbers(8, batch_size=2) | Map(fails_late, field="n", per="batch", processes=1)).epoch(0):
            found += batch["n"].tolist()
    assert found == [0, -1, -2, -3] and "in fails_late" in caught.value.__notes__[0]


def test_a_function_may_come_from_a_module_that_cannot_be_imported(monkeypatch):
    module = ModuleType("loaded_from_a_path")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec("def double(n): return 2 * n\ndef quadruple(n): return double(double(n))", vars(module))
    assert gather(Numbers(3) | Map(module.quadruple, field="n", processes=1), "n").tolist() == [0, 4, 8]


def test_a_process_that_dies_is_an_error():
    with pytest.raises(Error, match=r"killed by signal 9 .* out of memory"):
        gather(Numbers(2) | Map(lambda _: os.kill(os.getpid(), signal.SIGKILL), processes=1), "n")


def test_what_cannot_be_sent_is_named():
    lock = threading.Lock()
    with pytest.raises(SettingError, match=r"must send the function.*cannot pickle '_thread\.lock'"):
        gather(Numbers(2) | Map(lambda record: lock and record, processes=1), "n")
    with pytest.raises(SettingError, match="must send the function's result"):
        gather(Numbers(1) | Map(lambda n: (each for each in [n]), field="n", processes=1), "n")


def test_closing_ends_a_process_that_is_stuck(tmp_path):
    def stuck(record):
        Path(tmp_path, str(os.getpid())).touch()
        time.sleep(600)

    with (Numbers(2) | Map(stuck, processes=1)).run():
        wait_for(lambda: any(tmp_path.iterdir()))
    assert not is_running(next(tmp_path.iterdir()).name)
    assert not any(thread.name.startswith("flowlayers Map") for thread in threading.enumerate())


def test_a_script_needs_no_guard_and_leaves_no_process_when_killed(tmp_path):
    (tmp_path / "beside.py").write_text("import os, time\ndef stay(_):\n    print(os.getpid())\n    time.sleep(600)\n")
    (tmp_path / "script.py").write_text(
        "import beside, flowlayers as fl\nprint('started', flush=True)\n"
        "list((fl.data.Records([{'n': 1}]) | fl.parsers.Map(lambda record: beside.stay(record), processes=1)).run())\n"
    )
    environment = os.environ | {"PYTHONPATH": str(Path(fl.__file__).parents[1])}
    with subprocess.Popen([sys.executable, tmp_path / "script.py"], stdout=subprocess.PIPE, env=environment) as script:
        try:
            assert script.stdout.readline() == b"started\n"
            worker = int(script.stdout.readline())
            assert is_running(worker)
        finally:
            script.kill()
    wait_for(lambda: not is_running(worker))


def test_bad_settings_are_refused():
    async def waits(record):
        return record

    for function, settings, message in [
        (abs, {"processes": 0}, "whole number"),
        (abs, {"processes": 2, "concurrency": 2}, "not both"),
        (waits, {"processes": 2}, "takes a plain function"),
    ]:
        with pytest.raises(SettingError, match=message):
            Map(function, **settings)
