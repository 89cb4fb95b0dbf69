"""Tar shards behind a server: the bytes before the first batch, the rate with 50 ms of latency, and 10,000 shards."""

import dataclasses
import io
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import HERE, WORKERS, Epoch, options, race, serve
from memory import heap
from shard_server import bytes_sent, serving

SHARDS, SHARD_RECORDS = 40, 250
MANY_SHARDS, MANY_SHARD_RECORDS = 10_000, 1_000
LATENCY = 0.05
ORDERS = {"sequential": False, "block": "block", "shuffled": True}


def pattern(folder: object, shards: int = SHARDS) -> str:
    return f"{folder}/{{000000..{shards - 1:06d}}}.tar"


def photo_shards(photos: str, scratch: Path) -> Path:
    """Packs the class folders `photos`, repeated, into 40 shards with an index, the first time that it is asked to."""
    import flowlayers as fl
    from flowlayers.tools.pack import pack

    if not (folder := scratch / "photo-shards").exists():
        source = fl.data.Folder(photos)
        repeated = source.subset([number % len(source) for number in range(SHARDS * SHARD_RECORDS)], shuffle=True)
        pack(repeated, folder, shard_size=SHARD_RECORDS)
    return folder


def photo_stream(path: str, order: str, index: bool):
    from ours import NORMALISE

    import flowlayers as fl

    image = fl.parsers.Image(size=224, crop="random_resized", mirror=True, reduced_decoding=False, **NORMALISE)
    return fl.data.Tar(path, index=index, batch_size=32, shuffle=ORDERS[order]) | image | fl.parsers.Label()


def bytes_before_first_batch(folder: Path) -> dict[tuple[bool, str], float]:
    """Returns, by index and order, the share of the data that has been asked for when the loop gets its first batch."""
    total, shares = sum(path.stat().st_size for path in folder.glob("*.tar")), {}
    for index, order in [*((True, order) for order in ORDERS), (False, "sequential"), (False, "shuffled")]:
        with serving(folder, LATENCY) as url, photo_stream(pattern(url), order, index).run(workers=WORKERS) as batches:
            next(batches)
            shares[index, order] = bytes_sent(url) / total
    return shares


def contender(path: str, order: str, index: str) -> Epoch:
    stream = photo_stream(path, order, index == "index")
    return lambda number: (batch["image"].shape for batch in stream.epoch(number, workers=WORKERS))


def rates_with_latency(folder: Path, order: str, peers: str, rounds: int) -> dict[str, list[float]]:
    """Returns the images a second of each round: from the disk, and from a server that waits before each reply."""
    ours = [sys.executable, __file__, "contender"]
    with serving(folder, LATENCY) as url:
        commands = {
            "flowlayers, local disk": [*ours, pattern(folder), order, "index"],
            "flowlayers, local disk, index=False": [*ours, pattern(folder), order, "none"],
            "flowlayers, server": [*ours, pattern(url), order, "index"],
            "flowlayers, server, index=False": [*ours, pattern(url), order, "none"],
            "webdataset, server": [peers, str(HERE / "shard_peers.py"), "webdataset", pattern(url), order],
        }
        entries = {name: (command, {"no_proxy": "127.0.0.1"}) for name, command in commands.items()}
        return race(entries, rounds, [SHARDS * SHARD_RECORDS, [3, 224, 224]])


def many_shards(scratch: Path) -> Path:
    """Makes 10,000 shards of 1,000 small JPEGs, as hard links to one, and the index that those files would get."""
    import cv2
    import numpy as np

    import flowlayers as fl
    from flowlayers.data.index_file import IndexFile, write_index_file
    from flowlayers.data.storage import INDEX_NAME, LocalFile
    from flowlayers.tools.pack import pack

    if (folder := scratch / "many-shards").exists():
        return folder
    shutil.rmtree(draft := scratch / "many-shards-draft", ignore_errors=True)
    images = np.random.default_rng(0).integers(0, 256, (MANY_SHARD_RECORDS, 32, 32, 3), np.uint8)
    records = [(cv2.imencode(".jpg", image)[1].tobytes(), number % 10) for number, image in enumerate(images)]
    pack(fl.data.Records(records), draft, shard_size=MANY_SHARD_RECORDS)
    index = IndexFile(LocalFile(draft / INDEX_NAME))
    (entry,) = index.entries.values()
    names = [f"{number:06d}.tar" for number in range(MANY_SHARDS)]
    entries = {name: dataclasses.replace(entry, offset=number * entry.length) for number, name in enumerate(names)}
    parts = io.BytesIO(index.packed_part(entry) * MANY_SHARDS)
    with open(draft / INDEX_NAME, "wb") as out:
        write_index_file(out, entries, parts)
    for name in names[1:]:
        os.link(draft / names[0], draft / name)
    return draft.rename(folder)


def measure_many(path: str, order: str, steps: int) -> None:
    """Runs in a fresh process, and prints the seconds from before the import to the first batch, and 40 heaps."""
    start = time.perf_counter()
    import flowlayers as fl

    source = fl.data.Tar(path, batch_size=128, shuffle=ORDERS[order])
    assert len(source) == MANY_SHARDS * MANY_SHARD_RECORDS
    with (source | fl.parsers.Image(32) | fl.parsers.Label()).run(workers=WORKERS) as batches:
        next(batches)
        result = {"first": time.perf_counter() - start, "heap": []}
        for _ in range(40 if steps else 0):
            for _ in range(steps // 40):
                next(batches)
            result["heap"].append(heap())
    print(json.dumps(result))


def start_and_heap(folder: Path, order: str, steps: int, is_remote: bool) -> tuple[float, list[float]]:
    """Returns the seconds to the first batch of 10 million records, and the median heap in each quarter of a run."""
    with serving(folder, LATENCY) as url, tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, __file__, "measure", pattern(url if is_remote else folder, MANY_SHARDS), order]
        for count in (0, steps):  # The first run compiles any kernel that is not cached yet.
            output = subprocess.check_output([*command, str(count)], env=os.environ | {"FLOWLAYERS_CACHE": cache})
    result = json.loads(output)
    return result["first"], [statistics.median(result["heap"][at : at + 10]) for at in range(0, 40, 10)]


def main() -> None:
    parser = options(__doc__)
    parser.add_argument("table", choices=["bytes", "sequential", "block", "many"])
    parser.add_argument("photos", nargs="?", help="class folders of JPEG photos, which every table but `many` needs")
    parser.add_argument("--steps", type=int, default=1600, help="the batches over which `many` watches the heap")
    arguments = parser.parse_args()
    if arguments.table == "many":
        folder = many_shards(arguments.scratch)
        print("| from | order | first batch | heap in each quarter |\n| --- | --- | --- | --- |")
        for order, is_remote in (("shuffled", False), ("block", True)):
            first, heaps = start_and_heap(folder, order, arguments.steps, is_remote)
            quarters = ", ".join(f"{each / 1e6:.0f}" for each in heaps)
            print(f"| {'server' if is_remote else 'local disk'} | {order} | {first:.2f} s | {quarters} MB |")
        return
    if arguments.photos is None:
        parser.error(f"the table {arguments.table} needs photos")
    folder = photo_shards(arguments.photos, arguments.scratch)
    if arguments.table == "bytes":
        print("| index | order | bytes before the first batch |\n| --- | --- | --- |")
        for (index, order), share in bytes_before_first_batch(folder).items():
            print(f"| {'stored' if index else 'none'} | {order} | {share:.2%} |")
        return
    rates = rates_with_latency(folder, arguments.table, arguments.peers, arguments.rounds)
    local = statistics.median(rates["flowlayers, local disk"])
    print("| loader | images/s, median | range | against the local disk with an index |\n| --- | --- | --- | --- |")
    for name, each in rates.items():
        median = statistics.median(each)
        print(f"| {name} | {median:,.0f} | {min(each):,.0f} to {max(each):,.0f} | {median / local:.0%} |")


if __name__ == "__main__":
    if sys.argv[1:2] == ["contender"]:
        serve({"contender": contender})
    elif sys.argv[1:2] == ["measure"]:
        measure_many(sys.argv[2], sys.argv[3], int(sys.argv[4]))
    else:
        main()
