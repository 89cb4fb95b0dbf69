"""A training step of one layer, whole and split over ranks."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from flowlayers.distributed.in_process import in_one_process
from flowlayers.layers import Layer, Loss, Scale, SumLoss, Tanh
from flowlayers.layers.layer import as_list
from flowlayers.layers.wiring import Input
from flowlayers.model.model import Model
from flowlayers.model.net import Net
from flowlayers.model.rank_model import ModelPart
from flowlayers.net.ranks import Ranks


def whole_and_split(
    layer: Layer, axis: Any, batch: Mapping[str, np.ndarray], constant: Collection[str], weights: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The metrics, gradients and running values that one process gets, and those that the last of two ranks gets."""
    inputs: list[Any] = [Input(name, x.shape[1:], batch_size=len(x), dtype=x.dtype) for name, x in batch.items()]
    # A learned factor on each input shows that input's gradient.
    inputs = [x if x.name in constant else Scale(axes=0, name=f"factor of {x.name}")(x) for x in inputs]
    outputs = as_list(replace(layer, partition_dim=axis)(*inputs, name="layer"))
    net = Net(*(outputs if isinstance(layer, Loss) else [SumLoss()(Tanh(inner=0.3)(y)) for y in outputs]))

    def step(ranks: Ranks) -> dict[str, Any]:
        settings: dict[str, Any] = {"device": "cpu", "threads": 1, "fuse": False}
        model = ModelPart(net, ranks, **settings) if ranks.size > 1 else Model(net, **settings)
        model.load_weights({**model.parameters, **weights})
        model.learn({name: np.array_split(x, ranks.size)[ranks.rank] for name, x in batch.items()})
        gradients = {f"the gradient of {name}": values for name, values in model.gradients.items()}
        return {**model.take_metrics(), **gradients, **model.parameters}

    return step(Ranks()), in_one_process(2, step)[-1]
