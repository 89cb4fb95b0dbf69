"""A net's recorded graph, run in float64 by the interpreter."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from flowlayers.compiler.device import MetaDevice
from flowlayers.compiler.differentiate import Method
from flowlayers.layers.call import RANDOM_KEY
from flowlayers.net.algorithms import Algorithm
from flowlayers.net.plan import GRADIENT_OUTPUT, Plan, Request
from flowlayers.net.store import Store
from flowlayers.net.topology import Topology
from flowlayers.tensor.graph import Graph
from flowlayers.tensor.interpreter import interpret
from flowlayers.tensor.randomness import key_for

ROUNDED_RUNS = 4
Point = Mapping[str, np.ndarray]
"""The inputs and the parameters by name."""


class InterpretedNet:
    """The first pass of a new model with the seed 0, for batches shaped like `batch`."""

    def __init__(self, net: Topology, batch: Point, phase: str) -> None:
        self._net, self._phase, self._store = net, phase, Store(net, MetaDevice())
        self._shapes = tuple((name, x.shape) for name, x in batch.items())
        self._forward = self._graph(None)

    def outputs(self, point: Point) -> list[np.ndarray]:
        results = interpret(self._forward, self._inputs(point))
        return [results[name] for name in self._net.outputs]

    def rounding(self, point: Point, method: Method | None = None, seeds: Point | None = None) -> dict[str, float]:
        """How far float32's rounding moves each value or, with a `method`, what that brings to each from the seeds."""
        graph, random = self._graph(method), np.random.default_rng(0)
        inputs = self._inputs(point) | {f"gradient of {name}": seed for name, seed in (seeds or {}).items()}
        exact, runs = interpret(graph, inputs), [interpret(graph, inputs, random) for _ in range(ROUNDED_RUNS)]
        names = [name for name in exact if name.startswith(GRADIENT_OUTPUT)] if method else self._net.outputs
        return {
            name.removeprefix(GRADIENT_OUTPUT): max(float(abs(run[name] - exact[name]).max()) for run in runs)
            for name in names
        }

    def _graph(self, method: Method | None) -> Graph:
        seeds = self._net.outputs if method else ()
        request = Request(self._phase, self._shapes, self._net.outputs, False, method, seeds, inspect=True)
        return Plan(self._store, request, Algorithm(), fuse=False).graph.pruned()

    def _inputs(self, point: Point) -> dict[str, Any]:
        memories = {key: np.full(shape, memory.start) for (key, shape), memory in self._store.memories.items()}
        return {**memories, RANDOM_KEY: key_for(0, 0, 0), **point}
