"""`fl.pretrained`: finds a published model's family, wires it, and checks that the net and the weights agree."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from flowlayers.backbones.backbone import Backbone, wire
from flowlayers.backbones.builder import Builder, Family, Tensors
from flowlayers.backbones.config import Config, complete, describe_pixels, identify, sides
from flowlayers.backbones.convnext import CONVNEXT
from flowlayers.backbones.dinov2 import DINOV2
from flowlayers.backbones.efficientnet import EFFICIENTNET
from flowlayers.backbones.mobilenetv3 import MOBILENETV3
from flowlayers.backbones.repository import Repository
from flowlayers.backbones.resnet import RESNET
from flowlayers.backbones.vit import VIT
from flowlayers.checks import whole
from flowlayers.errors import ModelFileError, NetError, SettingError
from flowlayers.layers import validation
from flowlayers.layers.wiring import Input
from flowlayers.model.net import Net
from flowlayers.parsers.prepare import preparer
from flowlayers.stream.stream import PREPROCESSING_VERSION

FAMILIES = (RESNET, MOBILENETV3, EFFICIENTNET, CONVNEXT, VIT, DINOV2)

_THROUGH_ONNX = 'For any other model, export it with torch.onnx.export, and open that file with fl.load("model.onnx")'
_HARMLESS = r"num_classes|in_chans|img_size|global_pool|zero_init_last|head_init_scale|\w*drop\w*_rate"
"""The `model_args` that are allowed in every family. Rates of dropout matter only to the publisher's own training."""


def pretrained(
    name: str | os.PathLike[str],
    classes: int | Sequence[str] | None = None,
    size: int | tuple[int, int] | None = None,
    *,
    device: str = "auto",
    threads: int | None = None,
    precision: str = "float32",
) -> Backbone:
    """Loads a published image model, by its Hugging Face name or from a folder. No code is run from its files.

    The input is `image`, already normalised; `predict` gives uint8 pixels the publisher's preprocessing. The outputs
    are `features` and, if there is a head, `scores`. `classes`, a number or a list of names, gives a new head, and 0
    none. `size` is the input's side, or (height, width), in place of the publisher's.
    """
    count, names = _new_classes(classes)
    size = None if size is None else sides("size", size)
    repository = Repository(name)
    config = identify(repository)
    family = _family_of(repository.name, config)
    with _blamed(repository.name):
        config = complete(config, repository)
        _check_arguments(family, config)
    tensors = repository.tensors()
    with _blamed(repository.name if size is None else f"{repository.name} at size {size}"):
        size = size or config.size
        validation.fits_an_array("the input image", (1, 1, *size))
        tensors = family.convert(tensors, config, size) if family.convert else tensors
        config = _with_head_of(tensors, family, replace(config, size=size))
        net = _checked_net(family, config, tensors)
        if count is not None:
            tensors = _with_new_head(tensors, family.head, count, net.shapes()["features"][1])
            net = _checked_net(family, config, tensors)
        pixels = describe_pixels(repository.name, config, net.inputs["image"].shape[0], size)
        preprocessing = pixels and {"version": PREPROCESSING_VERSION, "fields": {"image": pixels}}
        if preprocessing:
            preparer(preprocessing, "image", net.inputs["image"].shape)  # This refuses settings that cannot work.
    model = Backbone(net, family, config, device=device, threads=threads, precision=precision)
    model.preprocessing, model.classes = preprocessing, config.class_names if count is None else names
    return model


def _new_classes(classes: Any) -> tuple[int | None, list[str] | None]:
    if isinstance(classes, Mapping | set | frozenset):
        raise SettingError(
            f"classes must be a number, or names in the order of their labels, not a {type(classes).__name__}"
        )
    if np.iterable(classes) and not isinstance(classes, str | bytes):
        names = list(map(str, classes))
        return len(names), names or None
    return None if classes is None else whole("classes", classes, 0), None


def _family_of(origin: str, config: Config) -> Family:
    for family in FAMILIES:
        if family.library == config.library and re.fullmatch(family.architectures, config.architecture):
            return family
    raise ModelFileError(
        f"{origin}: the architecture {config.architecture!r} of {config.library} is not one that fl.pretrained builds. "
        "It builds the usual forms of ResNet, MobileNetV3, EfficientNet, ConvNeXt and ViT as timm publishes them, and "
        f"DINOv2. {_THROUGH_ONNX}"
    )


def _check_arguments(family: Family, config: Config) -> None:
    """Refuses a timm model that was made with an argument which may change what its tensors mean."""
    if config.library == "timm":
        odd = [key for key in config.arguments if key not in family.arguments and not re.fullmatch(_HARMLESS, key)]
        odd += ["global_pool"] if config.arguments.get("global_pool", family.pools[0]) not in family.pools else []
        if odd:
            given = ", ".join(f"{key}={config.arguments[key]!r}" for key in odd)
            raise ModelFileError(f"fl.pretrained does not build {config.architecture} with {given}. {_THROUGH_ONNX}")


def _with_head_of(tensors: Tensors, family: Family, config: Config) -> Config:
    """Returns the config with the number of classes that the weights have, which must be the stated one."""
    count = len(tensors.get(f"{family.head}.weight", ()))
    if config.classes not in (None, count):
        raise ModelFileError(f"its config states {config.classes} classes, but {family.head}.weight has {count}")
    names = config.class_names if len(config.class_names or ()) == count else None
    return replace(config, classes=count, class_names=names)


def _with_new_head(tensors: Tensors, head: str, classes: int, features: int) -> Tensors:
    kept = {name: values for name, values in tensors.items() if name not in (f"{head}.weight", f"{head}.bias")}
    if classes:
        kept[f"{head}.weight"] = np.random.default_rng(0).normal(0, 0.01, (classes, features)).astype(np.float32)
        kept[f"{head}.bias"] = np.zeros(classes, np.float32)
    return kept


def _checked_net(family: Family, config: Config, tensors: Tensors) -> Net:
    """Wires the net, and checks that its parameters and the tensors are the same, in name and in shape."""
    builder = Builder(config, {name: values.shape for name, values in tensors.items()}, tensors)
    first = next(filter(builder.has, family.first), family.first[0])
    outputs = wire(family, builder, Input("image", (builder.shape(f"{first}.weight")[1], *config.size)))
    net = Net(outputs.features, *filter(None, [outputs.scores]))
    for name, variable in net.variables.items():
        if builder.shape(name) != variable.slot.shape:
            raise ModelFileError(f"{name} is {builder.shape(name)}, but the net needs {variable.slot.shape}")
    if unused := [name for name in tensors if name not in net.variables]:
        more = f" and {len(unused) - 3} more" if len(unused) > 3 else ""
        raise ModelFileError(f"{config.architecture} has no place for {', '.join(unused[:3])}{more}. {_THROUGH_ONNX}")
    return net


@contextlib.contextmanager
def _blamed(origin: str) -> Iterator[None]:
    """Names the model in the errors that its config and its tensors cause."""
    try:
        yield
    except (ModelFileError, SettingError, NetError) as error:
        raise ModelFileError(str(error) if str(error).startswith(origin) else f"{origin}: {error}") from error
    except KeyError as error:
        raise ModelFileError(f"{origin}: its config or its weights lack {error}") from error
    except (IndexError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise ModelFileError(f"{origin}: its config or its weights are malformed ({error!r})") from error
