"""The tiny models that record.py wrote."""

import json
import shutil

import numpy as np
from safetensors.numpy import load_file, save_file

import flowlayers as fl
from tests.backbones.inputs import RECORDED, SIZE

NAMES = sorted(folder.name for folder in RECORDED.iterdir())
CPU = {"device": "cpu", "threads": 1}


def tiny(name, classes=None, size=SIZE):
    return fl.pretrained(RECORDED / name, classes, size, **CPU)


def recorded(name, part):
    """What the peer gave: "output", "seed", or a `sample` of each "gradient", "stage" or the "pixels"."""
    found = load_file(RECORDED / name / "peer.safetensors")
    return {key.partition(":")[2]: values for key, values in found.items() if key.startswith(f"{part}:")}


def assert_close(ours, theirs, share, name=""):
    assert ours.shape == theirs.shape, name
    assert np.abs(ours - theirs).max() <= share * np.abs(theirs).max(), name


def edited(name, folder, config=None, tensors=None):
    """Copies a model to `folder`, with changes to its config and its tensors. None removes an entry."""
    shutil.copytree(RECORDED / name, folder, dirs_exist_ok=True)
    settings = json.loads((folder / "config.json").read_text()) | (config or {})
    (folder / "config.json").write_text(json.dumps({key: x for key, x in settings.items() if x is not None}))
    weights = load_file(RECORDED / name / "model.safetensors") | (tensors or {})
    save_file({key: x for key, x in weights.items() if x is not None}, folder / "model.safetensors")
    return folder
