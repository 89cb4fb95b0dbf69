"""Train conv nets from streamed data.

Names are imported on first use, so a program that only streams does not load the layers, and `--help` starts at once.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from flowlayers import data, errors, init, interop, layers, optim, parsers, report, testing
    from flowlayers.backbones.loading import pretrained
    from flowlayers.layers.parameter import Parameter
    from flowlayers.layers.wiring import Input
    from flowlayers.model.loading import load
    from flowlayers.model.model import Model
    from flowlayers.model.net import Net
    from flowlayers.stream import Batch, Prefetch, Stream
    from flowlayers.training.job import Job
    from flowlayers.training.progress import Progress

__all__ = [
    "Batch",
    "Input",
    "Job",
    "Model",
    "Net",
    "Parameter",
    "Prefetch",
    "Progress",
    "Stream",
    "data",
    "errors",
    "init",
    "interop",
    "layers",
    "load",
    "optim",
    "parsers",
    "pretrained",
    "report",
    "testing",
]

_MODULES = {
    "Batch": "stream",
    "Input": "layers.wiring",
    "Job": "training.job",
    "Model": "model.model",
    "Net": "model.net",
    "Parameter": "layers.parameter",
    "Prefetch": "stream",
    "Progress": "training.progress",
    "Stream": "stream",
    "load": "model.loading",
    "pretrained": "backbones.loading",
}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return getattr(importlib.import_module(f"flowlayers.{_MODULES[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"flowlayers.{name}")
    raise AttributeError(f"module 'flowlayers' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
