"""Exports six pretrained models to ONNX, and compares what onnxruntime makes of each file with our own prediction.

    python bench/onnx_export.py [NAME ...]

The published weights are fetched from Hugging Face. The inputs are seeded normal noise, in batches of 1 and of 9; the
exporter never records a net at 9. The exit status is 1 if any difference is over 1e-4 of the largest output.
"""

import argparse
import collections
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import flowlayers as fl

NAMES = (
    "timm/resnet50.a1_in1k",
    "timm/mobilenetv3_small_100.lamb_in1k",
    "timm/efficientnet_b0.ra_in1k",
    "timm/convnext_atto.d2_in1k",
    "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k",
    "facebook/dinov2-small",
)
BATCHES = (1, 9)
TOLERANCE = 1e-4
COUNTED = ("Conv", "BatchNormalization", "LayerNormalization", "MaxPool", "GlobalAveragePool", "Gemm", "Softmax")


def largest_errors(model, path):
    """Returns the largest difference over all outputs and batches: absolute, and as a share of the largest value."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    runtime = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    random, errors = np.random.default_rng(0), []
    for size in BATCHES:
        batch = {"image": random.standard_normal((size, *model.net.inputs["image"].shape), np.float32)}
        ours = model.predict(batch)
        for expected, found in zip(ours.values(), runtime.run(list(ours), batch), strict=True):
            error = np.abs(found - expected).max()
            errors.append((error, error / np.abs(expected).max()))
    return np.max(errors, 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=NAMES, metavar="NAME")
    names, passed = parser.parse_args().names, True
    print("| model | image side | largest difference | as a share of the largest output | opset | main operators |")
    print("| --- | --- | --- | --- | --- | --- |")
    for name in names:
        model = fl.pretrained(name, device="cpu", threads=1)
        with tempfile.TemporaryDirectory() as folder:
            (path,) = fl.interop.save(model, Path(folder) / "model.onnx")
            onnx.checker.check_model(path, full_check=True)
            written, (absolute, relative) = onnx.load(path), largest_errors(model, path)
        counts = collections.Counter(node.op_type for node in written.graph.node)
        operators = ", ".join(f"{counts[operator]} {operator}" for operator in COUNTED if counts[operator])
        side, opset = model.net.inputs["image"].shape[-1], written.opset_import[0].version
        print(f"| `{name}` | {side} | {absolute:.1e} | {relative:.1e} | {opset} | {operators} |", flush=True)
        passed &= bool(relative <= TOLERANCE)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
