"""Checks our ResNet-18 against the same net in PyTorch, both with the ImageNet weights, on a folder of photos.

python bench/resnet18_logits.py PHOTOS
"""

import sys

import numpy as np
import torch
from safetensors.torch import load_file
from torch.nn import functional

import flowlayers as fl
from flowlayers.tools import finetune

LIMIT = 1e-3


def pytorch_logits(x: torch.Tensor, weights: dict[str, torch.Tensor]) -> torch.Tensor:
    def unit(x: torch.Tensor, convolution: str, norm: str, stride: int = 1) -> torch.Tensor:
        kernel = weights[f"{convolution}.weight"]
        statistics = (weights[f"{norm}.{part}"] for part in ("running_mean", "running_var", "weight", "bias"))
        return functional.batch_norm(functional.conv2d(x, kernel, None, stride, kernel.shape[2] // 2), *statistics)

    x = functional.max_pool2d(unit(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for block in (f"layer{stage}.{number}" for stage in range(1, 5) for number in range(2)):
        shrinks = f"{block}.downsample.0.weight" in weights
        y = unit(unit(x, f"{block}.conv1", f"{block}.bn1", 1 + shrinks).relu(), f"{block}.conv2", f"{block}.bn2")
        x = (y + (unit(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if shrinks else x)).relu()
    return functional.linear(x.mean((2, 3)), weights["fc.weight"], weights["fc.bias"])


def main(folder: str) -> None:
    path = finetune.pretrained_weights()
    model = fl.Model(
        fl.Net(fl.layers.InnerProduct(1000, name="fc")(finetune.resnet18(fl.Input("image", (3, 224, 224)))))
    )
    model.load_weights(path)
    photos = fl.data.Folder(folder, batch_size=32, shuffle=True)
    with (photos | fl.parsers.Image(224, resize=224, crop="center", **finetune.IMAGENET)).run() as batches:
        images = next(iter(batches))["image"]
    theirs = pytorch_logits(torch.from_numpy(images), load_file(path)).numpy()
    difference = np.abs(model.predict({"image": images})["fc"] - theirs).max()
    print(
        f"{len(images)} photos, logits from {theirs.min():.1f} to {theirs.max():.1f}: they differ by {difference:.1e}"
    )
    sys.exit(0 if difference <= LIMIT else f"that is more than {LIMIT}")


if __name__ == "__main__":
    main(sys.argv[1]) if len(sys.argv) == 2 else sys.exit(__doc__)
