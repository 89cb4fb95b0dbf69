"""A model's arrays on its device, which all its plans share."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Iterator

import numpy as np

from flowlayers.errors import NetError
from flowlayers.kernels.device import Device
from flowlayers.kernels.views import Shape, View
from flowlayers.net.net import Net


class Store:
    """The parameters, and arrays that are made when first asked for: gradients, optimizer state, layers' memories."""

    def __init__(self, net: Net, device: Device) -> None:
        self.net, self.device, self.version = net, device, 0
        self.parameters = {name: device.array(variable.slot.shape) for name, variable in net.variables.items()}
        self.fault = device.array(())
        """1 from a loss that is not finite until the host has dealt with it. Updates do nothing meanwhile."""
        self._companions: dict[tuple[str, str], View] = {}
        self._memories: dict[tuple[str, Shape], tuple[View, float]] = {}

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
            self.device.write(self.parameters[name], values if slot.mask is None else values * slot.mask)

    def companion(self, kind: str, name: str, start: float = 0.0) -> View:
        """An array of a parameter's shape, such as its "gradient"."""
        if (kind, name) not in self._companions:
            self._companions[kind, name] = self.device.array(self.parameters[name].shape, start)
        return self._companions[kind, name]

    def memory(self, key: str, shape: Shape, start: float) -> View:
        if (key, shape) not in self._memories:
            self._memories[key, shape] = self.device.array(shape, start), start
        return self._memories[key, shape][0]

    def forget(self) -> None:
        for view, start in self._memories.values():
            self.device.write(view, start)

    @contextlib.contextmanager
    def preserved(self) -> Iterator[None]:
        """Undoes what passes through the net do to running statistics and memories."""
        views = [view for name, view in self.parameters.items() if not self.net.variables[name].slot.learned]
        before = {view: self.device.read(view) for view in (*views, *(view for view, _ in self._memories.values()))}
        try:
            yield
        finally:
            self.forget()
            self.touch()
            for view, values in before.items():
                self.device.write(view, values)
