"""Measures `flowlayers train finetune` as a user runs it: whole processes, with default settings and warm kernels.

    python bench/finetune/tasks.py folds PHOTOS [--backbone NAME]
    python bench/finetune/tasks.py peer FASHION --peer PYTHON [--rounds N] [--tasks TASK...]

`folds` runs the five folds, starting with no features in the cache. `peer` takes turns with the same recipe in
PyTorch, on the sets that composed.py makes; PYTHON has timm, torchvision and scikit-learn. Each round has its own seed.
Both then export the last model with `convert --uint8`, and compare onnxruntime's scores with ours.
"""

import argparse
import dataclasses
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime
from composed import compose

import flowlayers as fl
from flowlayers.backbones.config import sides
from flowlayers.tools.finetune import build
from flowlayers.training.run_folder import read_metrics

METRICS = {"multilabel": "mean_average_precision", "regression": "mae", "segmentation": "mean_iou"}


def timed(*command: object, **environment: str) -> tuple[float, str]:
    start = time.perf_counter()
    done = subprocess.run(list(map(str, command)), env=os.environ | environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return time.perf_counter() - start, done.stdout


def flowlayers(*words: object, **environment: str) -> float:
    return timed(sys.executable, "-m", "flowlayers", *words, **environment)[0]


def finetune(data: Path, run: Path, *more: object, **environment: str) -> float:
    return flowlayers(
        "train", "finetune", "--data", data, "--out", run, "--overwrite", "--device", "cpu", *more, **environment
    )


def export_error(run: Path, source: fl.data.Source) -> float:
    """Returns the largest difference between onnxruntime's scores and ours, on the uint8 pixels of 8 test images."""
    flowlayers("convert", run, run / "model.onnx", "--uint8", "--overwrite")
    model = fl.load(run, device="cpu")
    stated, files = model.preprocessing["fields"]["image"], [source[index]["image"] for index in range(8)]
    geometry = {name: stated[name] for name in ("size", "crop", "resize", "antialias", "color")}
    pixels = np.stack([fl.parsers.Image(**geometry, dtype="uint8").apply(file) for file in files])
    (theirs,) = onnxruntime.InferenceSession(run / "model.onnx").run(["scores"], {"image": pixels})
    return float(np.abs(theirs - model.predict_files(files)["scores"]).max())


def folds(photos: Path, backbone: str | None, scratch: Path) -> None:
    chosen = ["--set", f"backbone={backbone}"] if backbone else []
    (few := scratch / "few").mkdir()  # Three photos of each class compile the kernels, into a cache of their own.
    for path in (path for folder in photos.glob("*/") for path in sorted(folder.iterdir())[:3]):
        (few / path.parent.name).mkdir(exist_ok=True)
        (few / path.parent.name / path.name).symlink_to(path.resolve())
    finetune(few, scratch / "run", *chosen, "--steps", 3, FLOWLAYERS_CACHE=str(scratch / "warming"))
    print("| fold | photos | accuracy | seconds |\n| --- | --- | --- | --- |")
    right = total = 0
    for fold in range(5):
        seconds = finetune(
            photos, scratch / "run", *chosen, "--set", f"fold={fold}", FLOWLAYERS_CACHE=str(scratch / "cache")
        )
        count = sum(pair[2] for pair in json.loads((scratch / "run/run.json").read_text())["review"]["confusion"])
        accuracy = read_metrics(scratch / "run")[-1]["accuracy"]
        right, total = right + round(accuracy * count), total + count
        print(f"| {fold} | {count} | {accuracy:.1%} | {seconds:.0f} |", flush=True)
    print(f"| all | {total} | {right / total:.1%} | |")
    print(f"onnxruntime differs by {export_error(scratch / 'run', fl.data.Folder(photos)):.1e}")


def write_spec(job: fl.Job, path: Path) -> None:
    """Gives the peer our recipe, and the very records of each of our parts."""
    targets, recipe, parts = job.setup.splits.targets, job.setup.recipe, {}
    for phase, source in job.setup.parts().items():
        files = [source.describe(index).partition(" (")[0].split(" with ") for index in range(len(source))]
        labels = [each[1] if targets.masks else source[index]["label"].tolist() for index, each in enumerate(files)]
        parts[phase] = {"images": [each[0] for each in files], "targets": labels}
    stated = job.train.preprocessing()["fields"]["image"]
    spec = {"kind": targets.kind, "count": len(targets.names), "mean": stated["mean"], "std": stated["std"]}
    recipe = dataclasses.asdict(recipe) | {"size": sides("size", recipe.size)}
    path.write_text(json.dumps(spec | {"recipe": recipe, "parts": parts}))


def beside_peer(fashion: Path, peer: str, rounds: int, tasks: list[str], scratch: Path) -> None:
    print(
        "| task | metric | ours | PyTorch | our seconds | PyTorch's | onnxruntime differs by |\n" + "| --- " * 7 + "|"
    )
    for task, folder in compose(str(fashion), scratch).items():
        if task not in tasks:
            continue
        write_spec(job := build(str(folder)), spec := scratch / "spec.json")
        finetune(folder, scratch / "run", "--steps", job.train.steps_per_epoch)  # This compiles the kernels.
        results = []
        for seed in range(rounds):
            ours = finetune(folder, scratch / "run", "--seed", seed)
            theirs, said = timed(peer, Path(__file__).with_name("torch_peer.py"), spec, seed)
            lines = read_metrics(scratch / "run")[-1], json.loads(said.splitlines()[-1])
            results.append((*(line[METRICS[task]] for line in lines), ours, theirs))
            print(f"{task}, seed {seed}: {results[-1]}", file=sys.stderr, flush=True)
        own, other, ours, theirs = map(statistics.median, zip(*results, strict=True))
        error = export_error(scratch / "run", job.test.source)
        print(
            f"| {task} | {METRICS[task]} | {own:.4g} | {other:.4g} | {ours:.0f} | {theirs:.0f} | {error:.1e} |",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=["folds", "peer"])
    parser.add_argument("data", type=Path)
    parser.add_argument("--backbone", help="by default none, which is ResNet-18")
    parser.add_argument("--peer", default=sys.executable)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tasks", nargs="+", choices=METRICS, default=list(METRICS))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        if options.measure == "folds":
            folds(options.data, options.backbone, Path(name))
        else:
            beside_peer(options.data, options.peer, options.rounds, options.tasks, Path(name))
