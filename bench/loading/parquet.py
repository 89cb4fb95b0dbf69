"""JPEG photos in Hugging Face's Parquet to normalised 224-pixel crops, beside `datasets` with PyTorch's DataLoader."""

import os
import subprocess
import sys
from pathlib import Path

from harness import HERE, photo_options, race, report

RECORDS = 3072


def main() -> None:
    arguments = photo_options(__doc__).parse_args()
    folder = arguments.scratch / "parquet"
    peers = [arguments.peers, str(HERE / "parquet_peers.py")]
    offline = {"HF_DATASETS_OFFLINE": "1", "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    offline |= {"HF_HOME": str(folder / "home"), "HF_DATASETS_DISABLE_PROGRESS_BARS": "1"}
    write = [*peers, "write", str(Path(arguments.photos).resolve()), str(RECORDS), str(folder)]
    subprocess.run(write, env=os.environ | offline, check=True)

    ours = [sys.executable, str(HERE / "ours.py"), "parquet", str(folder)]
    entries = {"flowlayers": (ours, {"FLOWLAYERS_TURBOJPEG": "off"})}
    if arguments.turbojpeg:
        entries["flowlayers, libturbojpeg 3"] = ours, {"FLOWLAYERS_TURBOJPEG": arguments.turbojpeg}
    for name, peer in (
        ("datasets, its own decoding with Pillow", "pillow"),
        ("datasets, undecoded, with OpenCV", "opencv"),
    ):
        entries[name] = [*peers, peer, str(folder)], offline
    report(race(entries, arguments.rounds, [RECORDS, [3, 224, 224]]))


if __name__ == "__main__":
    main()
