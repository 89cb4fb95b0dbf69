"""Heap and time to the first batch, over LMDBs of 100,000 and 1,000,000 raw Datums (4 GB). Linux only."""

import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import WORKERS, options


def heap() -> int:
    """The process's anonymous resident bytes: all that it has allocated and touched, but not the page cache."""
    return 1024 * int(re.findall(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def measure(path: str, epochs: int) -> None:
    """Runs in a fresh process."""
    start = time.perf_counter()
    import flowlayers as fl

    image = fl.parsers.Image(size=32, crop="padded", mirror=True, scale=1 / 255)
    make = fl.data.Lmdb
    imported = time.perf_counter()
    stream = make(path, batch_size=128, shuffle=True) | image | fl.parsers.Label() | fl.Prefetch()
    result = {"open": time.perf_counter() - imported, "heap": []}
    every = max(epochs, 1) * len(stream) // 40
    with stream.run(max(epochs, 1), workers=WORKERS) as batches:
        for number, _ in enumerate(batches):
            result.setdefault("first", time.perf_counter() - start)
            if epochs == 0:
                break
            if 40 <= number < 48:
                # The pool of batch buffers grows until a stall has filled every queue, at each batch of a group.
                time.sleep(0.5)
            if number % every == every - 1:
                # Read with the queues full, so that every reading counts the same batches in flight.
                time.sleep(0.1)
                result["heap"].append(heap())
    print(json.dumps(result))


def main() -> None:
    from datums import database

    scratch = options(__doc__).parse_args().scratch
    print("| records | file | index built in | first batch | epochs | heap, first quarter | last quarter |")
    print("| --- | --- | --- | --- | --- | --- | --- |")
    heaps = {}
    with tempfile.TemporaryDirectory() as cache:

        def child(path: Path, epochs: int) -> dict:
            command = [sys.executable, __file__, "measure", str(path), str(epochs)]
            return json.loads(subprocess.check_output(command, env=os.environ | {"FLOWLAYERS_CACHE": cache}))

        for count, epochs in ((100_000, 20), (1_000_000, 2)):
            path = database(scratch, count)
            cold, warm = child(path, 0), child(path, epochs)
            early, heaps[count] = statistics.median(warm["heap"][:10]), statistics.median(warm["heap"][-10:])
            size = (path / "data.mdb").stat().st_size / 1e9
            megabytes = f"{early / 1e6:.1f} MB | {heaps[count] / 1e6:.1f} MB"
            times = f"{cold['open']:.2f} s | {warm['first']:.2f} s"
            print(f"| {count:,} | {size:.1f} GB | {times} | {epochs} | {megabytes} |")
    print(f"\nHeap for each further record: {(heaps[1_000_000] - heaps[100_000]) / 900_000:.1f} bytes")


if __name__ == "__main__":
    measure(sys.argv[2], int(sys.argv[3])) if sys.argv[1:2] == ["measure"] else main()
