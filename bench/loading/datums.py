"""Raw 3x32x32 Datums from a shuffled LMDB, with pad-crop, mirror and normalisation, beside PyTorch's DataLoader."""

import sys
from pathlib import Path

import numpy as np
from harness import HERE, options, race, report

import flowlayers as fl

RECORDS = 100_000


def database(scratch: Path, count: int) -> Path:
    """An LMDB of `count` random Datums, written the first time that it is asked for."""
    path = scratch / f"datums-{count}"
    if not path.exists():
        images = np.random.default_rng(0).integers(0, 256, (1000, 3, 32, 32), np.uint8)
        fl.data.write_lmdb(path, ({"image": images[i % 1000], "label": i % 10} for i in range(count)))
    return path


def main() -> None:
    arguments = options(__doc__).parse_args()
    path = str(database(arguments.scratch, RECORDS))
    entries = {
        "flowlayers": ([sys.executable, str(HERE / "ours.py"), "datums", path], {}),
        "DataLoader, py-lmdb": ([arguments.peers, str(HERE / "peers.py"), "loader_datums", path], {}),
    }
    report(race(entries, arguments.rounds, [RECORDS, [3, 32, 32]]))


if __name__ == "__main__":
    main()
