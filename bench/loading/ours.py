"""flowlayers, as a contender."""

from harness import WORKERS, Epoch, serve

import flowlayers as fl

NORMALISE = {"mean": (124, 116, 104), "std": (58, 57, 57)}


def _epochs(source: fl.data.Source, image: fl.parsers.Image) -> Epoch:
    stream = source | image | fl.parsers.Label() | fl.Prefetch(depth=2)
    return lambda number: (batch["image"].shape for batch in stream.epoch(number, workers=WORKERS))


def photos(listing: str) -> Epoch:
    # Reduced-size decoding is off, so that every contender resizes the same pixels.
    image = fl.parsers.Image(size=224, crop="random_resized", mirror=True, reduced_decoding=False, **NORMALISE)
    return _epochs(fl.data.Folder(listing, batch_size=32, shuffle=True), image)


def parquet(folder: str) -> Epoch:
    image = fl.parsers.Image(size=224, crop="random_resized", mirror=True, reduced_decoding=False, **NORMALISE)
    return _epochs(fl.data.Table(folder, batch_size=32, shuffle=True), image)


def datums(path: str) -> Epoch:
    image = fl.parsers.Image(size=32, crop="padded", padding=4, mirror=True, **NORMALISE)
    return _epochs(fl.data.Lmdb(path, batch_size=128, shuffle=True), image)


if __name__ == "__main__":
    serve({"photos": photos, "parquet": parquet, "datums": datums})
