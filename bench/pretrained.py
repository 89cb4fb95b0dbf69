"""Compares fl.pretrained with timm and transformers. PEER is the interpreter of an environment that has both.

python bench/pretrained.py PEER                   outputs and gradients of six published models, with their real weights
python bench/pretrained.py PEER NAME[@SIZE]...    the same for other published models
python bench/pretrained.py PEER --all [PATTERN]   outputs of each of timm's architectures that is accepted, at random
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

import flowlayers as fl
from flowlayers.backbones.loading import FAMILIES

MODELS = (
    "timm/resnet50.a1_in1k",
    "timm/mobilenetv3_small_100.lamb_in1k",
    "timm/efficientnet_b0.ra_in1k",
    "timm/convnext_atto.d2_in1k",
    "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k",
    "facebook/dinov2-small",
)
OUTPUT_LIMIT, GRADIENT_LIMIT = 1e-4, 1e-3
TOO_LARGE = r"(tf_)?efficientnet_l2"
PEER = Path(__file__).with_name("pretrained_peer.py")
CPU = {"device": "cpu", "threads": 1}

Arrays = dict[str, np.ndarray]


def worst_share(ours: Arrays, theirs: Arrays) -> float:
    """Returns the largest difference in any array, as a share of the peer's largest value in that array."""
    assert ours.keys() == theirs.keys()
    return np.max([np.abs(ours[key].reshape(x.shape) - x).max() / np.abs(x).max() for key, x in theirs.items()])


def gradients_of(model: fl.Model, image: np.ndarray, seeds: Arrays) -> tuple[Arrays, Arrays]:
    """Returns the gradients, and the outputs of the ReLUs by their numbers.

    The peer is in eval mode, so BatchNorm takes its running statistics. A Bias reveals the image's gradient.
    """
    source = fl.Input("image", image.shape[1:], batch_size=len(image))
    wired = model(fl.layers.Bias(axis=0, axes=-1, name="pixels")(source), running=True)
    trained = fl.Model(fl.Net(*(getattr(wired, key) for key in seeds)), **CPU)
    rectified = [node.name for node in trained.net.nodes if isinstance(node.layer, fl.layers.ReLU)]
    values = trained.forward({"image": image}, outputs=[*seeds, *rectified])
    trained.backward(seeds)
    gradients = {"image" if key == "pixels.bias" else key: x for key, x in trained.gradients.items()}
    return gradients, {str(number): np.ascontiguousarray(values[key]) for number, key in enumerate(rectified)}


def from_peer(python: str, folder: str, name: str, size: list[str]) -> list[Arrays]:
    subprocess.run([python, PEER, "published", name, folder, *size], check=True)
    recorded = load_file(f"{folder}/peer.safetensors")
    return [
        {key.partition(":")[2]: values for key, values in recorded.items() if key.startswith(f"{part}:")}
        for part in ("input", "output", "seed", "gradient", "float32 gradient")
    ]


def published(python: str, folder: str, entries: tuple[str, ...]) -> list[str]:
    print("| model | outputs | gradients | PyTorch's own gradients in float32 |\n| --- | --- | --- | --- |")
    missed = []
    for entry in entries:
        name, *size = entry.split("@")
        inputs, outputs, seeds, gradients, single = from_peer(python, folder, name, size)
        model = fl.pretrained(name, size=int(size[0]) if size else None, **CPU)
        ours, rectified = gradients_of(model, inputs["image"], seeds)
        forward, backward = worst_share(model.predict(inputs), outputs), worst_share(ours, gradients)
        print(f"| `{entry}` | {forward:.1e} | {backward:.1e} | {worst_share(single, gradients):.1e} |", flush=True)
        if "resnet" in name:
            # Rounding decides the few ReLUs whose input is all but 0, and each of them changes the gradients by a step.
            save_file(rectified, kinks := Path(folder, "kinks.safetensors"))
            backward = worst_share(ours, from_peer(python, folder, name, size)[3])
            kinks.unlink()
            print(f"| the same, with our side of each kink | | {backward:.1e} | |", flush=True)
        if not (forward <= OUTPUT_LIMIT and backward <= GRADIENT_LIMIT):
            missed.append(entry)
    return missed


def architectures(python: str, folder: str, pattern: str = "") -> list[str]:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([python, PEER, "architectures", folder], **pipes) as peer:
        known, errors = peer.stdout.readline().split(), {}
        accepted = [name for name in known if any(re.fullmatch(each.architectures, name) for each in FAMILIES)]
        for name in (name for name in accepted if re.search(pattern, name) and not re.fullmatch(TOO_LARGE, name)):
            print(name, file=peer.stdin, flush=True)
            assert peer.stdout.readline().strip() == name
            outputs = load_file(f"{folder}/peer.safetensors")
            image = outputs.pop("image")
            model = fl.pretrained(folder, size=image.shape[2:], **CPU)
            errors[name] = worst_share(model.predict({"image": image}), outputs)
            print(f"{name}: {errors[name]:.1e}", flush=True)
    worst = np.max(list(errors.values()))
    print(f"{len(accepted)} of {len(known)} are accepted; the {len(errors)} compared differ by at most {worst:.1e}")
    return [name for name, error in errors.items() if not error <= OUTPUT_LIMIT]


def main(python: str, *names: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        if names[:1] == ("--all",):
            missed = architectures(python, folder, *names[1:])
        else:
            missed = published(python, folder, names or MODELS)
    sys.exit(f"over the limits: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) > 1 else sys.exit(__doc__)
