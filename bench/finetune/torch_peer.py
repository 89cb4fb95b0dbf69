"""The recipe of `flowlayers train finetune` in PyTorch and timm. `tasks.py` runs it, and reads its last line.

    PEER bench/finetune/torch_peer.py SPEC.json SEED

The spec has the recipe, and the files and targets of each part. So that PyTorch is at its best, the images are decoded
once and held in memory, the net is channels-last, and AdamW and the moving average are fused over all parameters.
"""

import copy
import json
import math
import sys
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from sklearn.metrics import average_precision_score, jaccard_score, mean_absolute_error
from torch import nn
from torch.nn import functional
from torchvision.transforms.v2 import RandomResizedCrop

HEAD_RATE, IGNORED = 10, -1


def normed(inputs: int, outputs: int, kernel: int) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False)
    nn.init.kaiming_normal_(convolution.weight)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class Decoder(nn.Module):
    def __init__(self, channels: list[int], classes: int) -> None:
        super().__init__()
        widths = [64, 64, 64, 64, 32, 32]
        self.context = nn.Linear(channels[-1], widths[0], bias=False)
        self.lateral = nn.ModuleList(normed(*each, 1) for each in zip(channels[::-1], widths, strict=False))
        self.levels = nn.ModuleList(normed(widths[k], widths[k + 1], 3) for k in range(5))
        self.scores = nn.ModuleList(nn.Conv2d(width, classes, 1) for width in widths[1:])
        nn.init.zeros_(self.context.weight)
        for convolution in self.scores:
            nn.init.normal_(convolution.weight, std=0.1)
            nn.init.zeros_(convolution.bias)

    def forward(self, stages: list[torch.Tensor], size: torch.Size) -> torch.Tensor:
        x, scores = self.context(stages[-1].mean((2, 3)))[..., None, None], 0
        for number, stage in enumerate(stages[::-1]):
            if number:
                x, scores = (functional.interpolate(each, stage.shape[2:], mode="bilinear") for each in (x, scores))
            x = self.levels[number]((self.lateral[number](stage) + x).relu()).relu()
            scores = scores + self.scores[number](x)
        return functional.interpolate(scores, size, mode="bilinear")


class Net(nn.Module):
    def __init__(self, kind: str, count: int, targets: torch.Tensor) -> None:
        super().__init__()
        self.kind, self.backbone = kind, timm.create_model("resnet18.a1_in1k", pretrained=True, features_only=True)
        self.mean, self.deviation = (targets.mean(0), targets.std(0, correction=0)) if kind == "regression" else (0, 1)
        if kind == "segmentation":
            self.head = Decoder(self.backbone.feature_info.channels(), count)
            return
        self.head = nn.Linear(512, count)
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)
        if kind == "multilabel":
            self.head.bias.data = ((targets.sum(0) + 1) / ((1 - targets).sum(0) + 1)).log()

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        stages = self.backbone(images.contiguous(memory_format=torch.channels_last))
        if self.kind == "segmentation":
            return self.head(stages, images.shape[2:])
        return self.head(stages[-1].mean((2, 3))) * self.deviation + self.mean

    def loss(self, scores: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        if self.kind == "multilabel":
            return functional.binary_cross_entropy_with_logits(scores, targets)
        if self.kind == "regression":
            return functional.huber_loss(scores / self.deviation, targets / self.deviation)
        probabilities = scores.softmax(1) * (targets != IGNORED)[:, None]
        wanted = targets[:, None] == torch.arange(scores.shape[1])[:, None, None]
        overlap, size = (probabilities * wanted).sum((0, 2, 3)), (probabilities + wanted).sum((0, 2, 3))
        dice = (1 - (2 * overlap + 1) / (size + 1)).mean()
        return functional.cross_entropy(scores, targets, ignore_index=IGNORED) + dice

    def groups(self, recipe: dict) -> list[dict]:
        """Freezes the first stages, and returns the optimizer's groups for the other parameters."""
        found: dict[tuple[float, float], list] = {}
        for name, parameter in self.named_parameters():
            stage = int(name[len("backbone.layer")]) if name.startswith("backbone.layer") else 0
            factor = recipe["layer_decay"] ** (4 - stage)
            if name.startswith("head"):
                factor = 1 if "context" in name else HEAD_RATE
            elif stage < recipe["frozen_stages"]:
                parameter.requires_grad = False
                continue
            found.setdefault((recipe["rate"] * factor, recipe["weight_decay"] * (parameter.ndim > 1)), []).append(
                parameter
            )
        return [{"params": each, "lr": rate, "weight_decay": decay} for (rate, decay), each in found.items()]


class Part:
    def __init__(self, spec: dict, phase: str) -> None:
        self.size, self.is_masks = tuple(spec["recipe"]["size"]), spec["kind"] == "segmentation"
        files = spec["parts"][phase]
        pixels = torch.from_numpy(np.stack([np.asarray(Image.open(path).convert("RGB")) for path in files["images"]]))
        self.images = ((pixels - torch.tensor(spec["mean"])) / torch.tensor(spec["std"])).permute(0, 3, 1, 2)
        if self.is_masks:
            masks = torch.from_numpy(np.stack([np.asarray(Image.open(path)) for path in files["targets"]])).long()
            self.targets = masks.where(masks != 255, IGNORED)
        else:
            self.targets = torch.tensor(files["targets"], dtype=torch.float32)

    def resized(self, images: torch.Tensor, targets: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        if self.is_masks:
            targets = functional.interpolate(targets[:, None].float(), self.size, mode="nearest-exact")[:, 0].long()
        return functional.interpolate(images, self.size, mode="bilinear"), targets

    def plain(self, batch_size: int):
        return map(self.resized, self.images.split(batch_size), self.targets.split(batch_size))

    def augmented(self, recipe: dict):
        for rows in torch.randperm(len(self.images)).split(recipe["batch_size"]):
            images, targets = self.images[rows], self.targets[rows]
            if recipe["augment"]:
                images, targets = map(torch.cat, zip(*map(self.cropped, images, targets), strict=True))
            else:
                images, targets = self.resized(images, targets)
            if recipe["mirror"]:
                flips = torch.rand(len(rows)) < 0.5
                images[flips] = images[flips].flip(3)
                targets[flips] = targets[flips].flip(2) if self.is_masks else targets[flips]
            yield images, targets

    def cropped(self, image: torch.Tensor, mask: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        top, left, height, width = RandomResizedCrop.get_params(image, [0.5, 1], [3 / 4, 4 / 3])
        return self.resized(*(each[None, ..., top : top + height, left : left + width] for each in (image, mask)))


def train(spec: dict, parts: dict[str, Part]) -> Net:
    recipe = spec["recipe"]
    net = Net(spec["kind"], spec["count"], parts["train"].targets).to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(net.groups(recipe), fused=True)
    steps, warm_up = recipe["epochs"] * math.ceil(len(parts["train"].images) / recipe["batch_size"]), recipe["warm_up"]
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer,
        lambda t: (t + 1) / warm_up if t < warm_up else (1 + math.cos(math.pi * (t - warm_up) / (steps - warm_up))) / 2,
    )
    net.backbone.eval()
    average = copy.deepcopy(net).eval()
    live, averaged = (
        [
            *(x.data for x in each.parameters() if x.requires_grad),
            *(x for x in each.head.buffers() if x.is_floating_point()),
        ]
        for each in (net, average)
    )
    best, losses = average, []
    for _ in range(recipe["epochs"]):
        for images, targets in parts["train"].augmented(recipe):
            optimizer.zero_grad()
            net.loss(net(images), targets).backward()
            optimizer.step()
            schedule.step()
            torch._foreach_lerp_(averaged, live, (1 - recipe["ema"]) / (1 - recipe["ema"] ** schedule.last_epoch))
        with torch.inference_mode():
            batches = parts["validation"].plain(recipe["batch_size"])
            losses.append(sum(float(net.loss(average(images), targets)) * len(images) for images, targets in batches))
        if losses[-1] == min(losses):
            best = copy.deepcopy(average)
        elif len(losses) - 1 - np.argmin(losses) >= recipe["patience"]:
            break
    return best


@torch.inference_mode()
def test(net: Net, part: Part, recipe: dict) -> dict[str, float]:
    found = []
    for images, _ in part.plain(recipe["batch_size"]):
        scores = net(images)
        if recipe["tta"]:
            mirrored = net(images.flip(3))
            scores = (scores + (mirrored.flip(3) if part.is_masks else mirrored)) / 2
        if part.is_masks:
            scores = functional.interpolate(scores, part.targets.shape[1:], mode="bilinear").argmax(1)
        found.append(scores)
    true, guesses = part.targets.numpy(), torch.cat(found).numpy()
    if part.is_masks:
        return {"mean_iou": jaccard_score(true[true != IGNORED], guesses[true != IGNORED], average="macro")}
    if net.kind == "multilabel":
        return {"mean_average_precision": average_precision_score(true, guesses)}
    return {"mae": mean_absolute_error(true, guesses)}


if __name__ == "__main__":
    given = json.loads(Path(sys.argv[1]).read_text())
    torch.manual_seed(int(sys.argv[2]))
    data = {phase: Part(given, phase) for phase in given["parts"]}
    print(json.dumps({name: float(x) for name, x in test(train(given, data), data["test"], given["recipe"]).items()}))
