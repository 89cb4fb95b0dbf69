"""A model's arrays on its device, which all its plans share."""

from __future__ import annotations

import collections
import contextlib
import threading
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from flowlayers.compiler.allocate import SharedMemory
from flowlayers.compiler.device import Device
from flowlayers.compiler.views import View
from flowlayers.errors import NetError
from flowlayers.layers.call import Region
from flowlayers.net.ranks import Ranks, Spread
from flowlayers.net.topology import Topology
from flowlayers.tensor.shapes import Shape
from flowlayers.tensor.tensor import placeholder


@dataclass
class Memory:
    """An array that a layer keeps. Each rank has room for all of it, and keeps its `region` up to date."""

    view: View
    start: float
    region: Region | None = None


def array_input(name: str, view: View) -> Any:
    """An array on a device as an input of the graph that is being recorded."""
    return placeholder(name, view.shape, view.dtype, view)


class Store:
    """The parameters, and arrays that are made when first asked for: gradients, optimizer state, layers' memories.

    Of a parameter in `spreads`, and of the buffers that go with it, each of the `ranks` holds only its own part.
    All of them must then call `read` together.
    """

    def __init__(
        self, net: Topology, device: Device, ranks: Ranks | None = None, spreads: Mapping[str, Spread] | None = None
    ) -> None:
        self.net, self.device, self.version = net, device, 0
        self.ranks, self.spreads = ranks or Ranks(), spreads or {}
        self.parameters = {name: device.parameter(self._own_shape(name)) for name in net.variables}
        self.counters: collections.Counter[str] = collections.Counter()
        """Whole numbers that last from step to step, such as an optimizer's count of its updates."""
        self.fault = device.array(())
        """1 from a loss that is not finite until the host has dealt with it. Updates do nothing meanwhile."""
        self.buffers: dict[tuple[str, str], View] = {}
        self.memories: dict[tuple[str, Shape], Memory] = {}
        self.shared = SharedMemory(device)
        self.lock = threading.RLock()
        """Held by the thread that runs a plan or changes a parameter."""

    def holds(self, name: str) -> bool:
        """Whether this rank has any of a parameter."""
        return name not in self.spreads or self.spreads[name].sizes[self.ranks.rank] > 0

    def is_cut(self, name: str) -> bool:
        """Whether the ranks each hold a slice of a parameter."""
        return name in self.spreads and self.spreads[name].axis is not None

    def read(self, name: str, view: View) -> np.ndarray:
        """The whole of `view`, which is the parameter `name` or a buffer that goes with it."""
        if name not in self.spreads:
            return self.device.read(view)
        parts = self.ranks.gather(self.device.read(view) if self.holds(name) else None)
        return self.spreads[name].joined(parts)

    def write(self, name: str, view: View, whole: Any) -> None:
        if self.holds(name):
            spread = self.spreads.get(name)
            self.device.write(view, np.asarray(whole)[spread.region(self.ranks.rank)] if spread else whole)

    def touch(self) -> None:
        """Whoever changes a parameter calls this, so that what plans have derived from it is made again."""
        self.version += 1

    def initialize(self, seed: int) -> None:
        """A parameter's values depend on the seed and its name, so adding a layer leaves the others as they were."""
        for name, variable in self.net.variables.items():
            slot, random = variable.slot, np.random.default_rng([seed, zlib.crc32(name.encode())])
            values = (variable.settings.initializer or slot.default)(slot, random)
            if np.shape(values) != slot.shape:
                raise NetError(f"{name}: its initializer gave {np.shape(values)}, but the layer needs {slot.shape}")
            self.write(name, self.parameters[name], values if slot.mask is None else values * slot.mask)

    def buffer_for(self, kind: str, name: str, start: float = 0.0) -> View:
        """An array of a parameter's shape, such as its "gradient"."""
        if (kind, name) not in self.buffers:
            self.buffers[kind, name] = self.device.parameter(self.parameters[name].shape, start)
        return self.buffers[kind, name]

    def memory(self, key: str, shape: Shape, start: float) -> Memory:
        if (key, shape) not in self.memories:
            self.memories[key, shape] = Memory(self.device.array(shape, start), start)
        return self.memories[key, shape]

    def forget(self) -> None:
        for memory in self.memories.values():
            self.device.write(memory.view, memory.start)

    @contextlib.contextmanager
    def preserved(self) -> Iterator[None]:
        """Undoes what passes through the net do to running statistics and memories."""
        views = [view for name, view in self.parameters.items() if not self.net.variables[name].slot.learned]
        before = {
            view: self.device.read(view) for view in (*views, *(memory.view for memory in self.memories.values()))
        }
        try:
            yield
        finally:
            self.forget()
            self.touch()
            for view, values in before.items():
                self.device.write(view, values)

    def _own_shape(self, name: str) -> Shape:
        """A rank that holds none of a parameter has one unused value in its place, since a GPU has no empty array."""
        shape = self.net.variables[name].slot.shape
        if name not in self.spreads:
            return shape
        return self.spreads[name].shape(shape, self.ranks.rank) if self.holds(name) else (1,)
