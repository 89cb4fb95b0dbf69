"""Loads ten torchvision nets from ONNX files, compares them with onnxruntime, and takes a training step with each.

    python bench/onnx_models.py FOLDER --peers PYTHON [--only NAME ...]

PYTHON is an interpreter with torch, torchvision, onnxscript and onnxruntime. It writes the files into FOLDER, in a
process of its own. Files that are there already are used again. The exit status is 1 if any check fails.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import numpy as np

SIDES = {
    "resnet18": 64,
    "resnext50_32x4d": 64,
    "densenet121": 64,
    "mobilenet_v3_small": 64,
    "efficientnet_b0": 64,
    "shufflenet_v2_x0_5": 64,
    "convnext_tiny": 64,
    "vit_b_32": 64,
    "swin_t": 64,
    "lraspp_mobilenet_v3_large": 64,
}
EXPORTERS = ("torchscript", "dynamo")
TOLERANCE = 1e-4
TRACED_BATCH, TESTED_BATCH = 2, 3


def random_net(name):
    """Returns a net in which every weight matters: none starts as 0 or 1, and BatchNorm has measured statistics."""
    import torch
    import torchvision

    torch.manual_seed(0)
    options = {"vit_b_32": {"image_size": SIDES[name]}, "lraspp_mobilenet_v3_large": {"weights_backbone": None}}
    net = torchvision.models.get_model(name, **options.get(name, {}))
    with torch.no_grad():
        for parameter in net.parameters():
            if parameter.min() == parameter.max():
                parameter += 0.05 * torch.randn_like(parameter)
        for module in net.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.momentum = 1.0
        net.train()(torch.randn(16, 3, SIDES[name], SIDES[name]))
    return net.eval()


def export(name, exporter, path):
    """Writes the net with a free batch axis, and beside it a batch of another size with onnxruntime's outputs."""
    import onnxruntime
    import torch

    torch.set_num_threads(1)
    net, side = random_net(name), SIDES[name]
    if exporter == "dynamo":
        options = {"dynamo": True, "dynamic_shapes": [{0: "batch"}], "verbose": False}
    else:
        options = {"dynamo": False, "opset_version": 17, "dynamic_axes": {"input": {0: "batch"}}}
    example = torch.randn(TRACED_BATCH, 3, side, side)
    torch.onnx.export(net, (example,), path, input_names=["input"], output_names=["output"], **options)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    x = torch.randn(TESTED_BATCH, 3, side, side).numpy()
    (y,) = onnxruntime.InferenceSession(path, settings).run(None, {"input": x})
    np.savez(path.with_suffix(".npz"), x=x, y=y)


def check(path):
    """Returns the number of parameters, the error, and how much of the predicted fall in a loss one step brings.

    The loss is the outputs' product with a fixed random array. A step of -rate·gradient lowers it by rate·‖gradient‖²
    to first order, so the last figure is near 1 if the gradients are right.
    """
    import flowlayers as fl

    saved, model = np.load(path.with_suffix(".npz")), fl.load(path, device="cpu", threads=1)
    batch, expected = {"input": saved["x"]}, saved["y"]
    error = np.abs(model.predict(batch)["output"] - expected).max() / np.abs(expected).max()
    upstream = np.random.default_rng(0).normal(size=expected.shape)
    before = model.forward(batch)["output"]
    model.backward({"output": upstream})
    square = sum(np.square(gradient, dtype=float).sum() for gradient in model.gradients.values())
    predicted = 0.01 * float(np.linalg.norm(before))
    model.update(fl.optim.SGD(float(predicted / square)))
    fall = ((before - model.predict(batch)["output"]) * upstream).sum()
    return sum(gradient.size for gradient in model.gradients.values()), error, fall / predicted


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--peers", default=sys.executable)
    parser.add_argument("--only", nargs="+", choices=SIDES, default=list(SIDES))
    parser.add_argument("--export", action="store_true", help="Only write the files, with this interpreter.")
    arguments = parser.parse_args()
    folder = arguments.folder
    paths = {(name, exporter): folder / f"{name}-{exporter}.onnx" for name in arguments.only for exporter in EXPORTERS}
    missing = {key: path for key, path in paths.items() if not path.with_suffix(".npz").exists()}
    if arguments.export:
        folder.mkdir(parents=True, exist_ok=True)
        for key, path in missing.items():
            export(*key, path)
        return 0
    if missing:
        command = [arguments.peers, __file__, folder, "--export", "--only", *arguments.only]
        subprocess.run(command, check=True, stdout=sys.stderr)
    print("| net | exporter | learned values | error | fall in the loss, as a share of the predicted |")
    print("| --- | --- | --- | --- | --- |")
    passed = True
    for (name, exporter), path in paths.items():
        count, error, fall = check(path)
        passed &= bool(error <= TOLERANCE and 0.9 < fall < 1.1)
        print(f"| {name} | {exporter} | {count:,} | {error:.1e} | {fall:.3f} |", flush=True)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
