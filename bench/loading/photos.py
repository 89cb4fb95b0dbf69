"""JPEG photos to normalised 224-pixel random-resized crops, beside DALI, PyTorch's DataLoader and SPDL.

It times the photos as they are and as files of ImageNet's size, and measures the share of the time under the GIL.
"""

import argparse
import statistics
import subprocess
import sys
from pathlib import Path

import numpy as np
import PIL.Image
from harness import HERE, photo_options, race, report

import flowlayers as fl

RECORDS = 3072
PEERS = {
    "DALI on CPU": "dali",
    "DataLoader, OpenCV": "loader_opencv",
    "DataLoader, torchvision": "loader_torchvision",
    "SPDL, OpenCV": "spdl",
}


def imagenet_sized(paths: list[str], folder: Path) -> list[str]:
    """Saves each photo at 500 by 375 and quality 95, with grain that makes the files average about 110 kB."""
    folder.mkdir(parents=True, exist_ok=True)
    copies = [str(folder / f"{number}.jpg") for number in range(len(paths))]
    for number, (path, copy) in enumerate(zip(paths, copies, strict=True)):
        with PIL.Image.open(path) as photo:
            pixels = np.asarray(photo.convert("RGB").resize((500, 375) if photo.width > photo.height else (375, 500)))
        grainy = pixels + np.random.default_rng(number).normal(0, 5, pixels.shape)
        subsampling = ("4:4:4", "4:2:0")[number % 2]
        PIL.Image.fromarray(grainy.clip(0, 255).astype(np.uint8)).save(copy, quality=95, subsampling=subsampling)
    return copies


def measure(title: str, paths: list[str], labels: np.ndarray, arguments: argparse.Namespace) -> list[str]:
    """Prints the table of rates for some photos, and returns their rows of the summary."""
    listing, indices = arguments.scratch / "photos.txt", np.arange(RECORDS) % len(paths)
    listing.write_text("".join(f"{paths[i]} {labels[i]}\n" for i in indices), encoding="utf-8")
    ours = [sys.executable, str(HERE / "ours.py"), "photos", str(listing)]
    entries = {"flowlayers": (ours, {"FLOWLAYERS_TURBOJPEG": "off"})}
    if arguments.turbojpeg:
        entries["flowlayers, libturbojpeg 3"] = ours, {"FLOWLAYERS_TURBOJPEG": arguments.turbojpeg}
    peers = {name: ([arguments.peers, str(HERE / "peers.py"), peer, str(listing)], {}) for name, peer in PEERS.items()}
    rates = race(entries | peers, arguments.rounds, [RECORDS, [3, 224, 224]])
    print(f"\n{title}, {statistics.mean(Path(path).stat().st_size for path in paths) / 1000:.0f} kB on average\n")
    report(rates)
    best = max(statistics.median(rates[name]) for name in peers)
    ratios = [f"{statistics.median(rates[name]) / best:.2f}" for name in entries]
    share = subprocess.check_output([sys.executable, HERE / "gil.py", listing], text=True).strip()
    return [title, ratios[0], ratios[1] if arguments.turbojpeg else "not timed", share]


def main() -> None:
    arguments = photo_options(__doc__).parse_args()
    source = fl.data.Folder(Path(arguments.photos).resolve())
    paths = [source.describe(index) for index in range(min(len(source), RECORDS))]
    larger = imagenet_sized(paths, arguments.scratch.resolve() / "imagenet-sized")
    sets = {"the photos": paths, "ImageNet-sized": larger}
    rows = [measure(title, own, source.labels(), arguments) for title, own in sets.items()]
    print("\n| JPEG files | against the fastest peer, as installed | with libturbojpeg 3 | CPU time under the GIL |")
    for row in (["---"] * 4, *rows):
        print(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    main()
