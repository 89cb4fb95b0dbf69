"""JPEG photos to normalised 224-pixel random-resized crops, beside DALI, PyTorch's DataLoader and SPDL."""

import sys
from pathlib import Path

from harness import HERE, options, race, report

import flowlayers as fl

RECORDS = 3072


def main() -> None:
    parser = options(__doc__)
    parser.add_argument("photos", help="class folders of JPEG photos, which are repeated to 3,072 records")
    parser.add_argument("--turbojpeg", help="the path of libturbojpeg 3, to time region decoding too")
    arguments = parser.parse_args()
    source = fl.data.Folder(Path(arguments.photos).resolve())
    listing = arguments.scratch / "photos.txt"
    listing.parent.mkdir(parents=True, exist_ok=True)
    indices = (number % len(source) for number in range(RECORDS))
    listing.write_text("".join(f"{source.describe(i)} {source.labels()[i]}\n" for i in indices), encoding="utf-8")

    ours = [sys.executable, str(HERE / "ours.py"), "photos", str(listing)]
    entries = {"flowlayers": (ours, {"FLOWLAYERS_TURBOJPEG": "off"})}
    if arguments.turbojpeg:
        entries["flowlayers, libturbojpeg 3"] = ours, {"FLOWLAYERS_TURBOJPEG": arguments.turbojpeg}
    for name, peer in (
        ("DALI on CPU", "dali"),
        ("DataLoader, OpenCV", "loader_opencv"),
        ("DataLoader, torchvision", "loader_torchvision"),
        ("SPDL, OpenCV", "spdl"),
    ):
        entries[name] = [arguments.peers, str(HERE / "peers.py"), peer, str(listing)], {}
    report(race(entries, arguments.rounds, [RECORDS, [3, 224, 224]]))


if __name__ == "__main__":
    main()
