"""The interface that both back ends stand behind."""

from __future__ import annotations

import contextlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from flowlayers.compiler.kernels import Operation
from flowlayers.compiler.views import Buffer, View, channels_last
from flowlayers.tensor.shapes import FLOAT, Shape


class Caches(NamedTuple):
    """The threads of a device, and the words that one operation on a tile may move to stay in each one's caches."""

    workers: int
    inner: int
    outer: int

    def keeps_busy(self, units: int) -> bool:
        """Whether so many equal units of work leave the workers idle for little of the time."""
        return units >= 0.85 * self.workers * -(-units // self.workers)

    def has_many(self, tiles: int) -> bool:
        """Whether the tiles in the workers' hands are at most half of them all."""
        return tiles >= max(4, 2 * self.workers)


class Device(ABC):
    """Memory, and a way to run operations on it. `str(device)` says which hardware it is."""

    precision = "float32"

    suits_winograd = False
    """Whether a kernel may take the dozens of arrays of a Winograd transform."""

    caches: Caches | None = None
    """A device that has these also runs Chains."""

    vectorises_stacks = False
    """Whether a stack of products with one column each is fast if the stack lies along memory."""

    least_contiguous_run = 1
    """A Reduce combines at least so many values at a time if they are neighbours in memory."""

    queues_work = False
    """Whether a call returns before its work is done, so that reading a result makes the host wait."""

    weights_channels_last = False
    """Whether arrays of four axes, such as a convolution's weights, are stored channels-last and not row-major."""

    parameter_order: Shape | None = None
    """The order in memory of a parameter's four axes, if it is not that of other arrays."""

    splits_biased_sums = False
    """Whether a Product may have both `splits` and a bias."""

    max_padding_overhead = 1.2
    """A convolution's input gradient pads dy instead of scattering it, while that is at most this times the work."""

    @abstractmethod
    def allocate(self, size: int, fill: float) -> Any:
        """A flat float32 array."""

    @abstractmethod
    def write(self, view: View, values: Any) -> None:
        """Copies from the host to a view that covers its whole buffer."""

    @abstractmethod
    def read(self, view: View) -> np.ndarray:
        """A host copy that no later step changes."""

    @abstractmethod
    def depth_splits(self, stack: int, rows: int, columns: int, depth: int) -> int:
        """Into how many parts to cut the sum of a matrix product, so that a small result still occupies the device."""

    @abstractmethod
    def bind(self, operations: Sequence[Operation]) -> Callable[[], None]:
        """Compiles what is missing and fixes every argument. Calling the result runs the operations in order."""

    def run_length(self, length: int, columns: int) -> int:
        """How many of `length` rows one Reduce combines. The next combines the results."""
        return min(256, max(32, 8192 // columns))

    def panel_width(self, columns: int) -> int | None:
        """If products are faster on weights that are laid out in panels of a few columns: how many."""
        return None

    def batched_launches(self) -> contextlib.AbstractContextManager[None]:
        """A block in which bound operations may be held back, to be started as one. Their order is kept."""
        return contextlib.nullcontext()

    def flush(self) -> None:  # noqa: B027  A CPU holds nothing back.
        """Starts what `batched_launches` has held back so far."""

    def part(self, storage: Any, start: int, size: int) -> Any:
        """A stretch of what `allocate` gave."""
        return storage[start : start + size]

    def wait(self) -> None:  # noqa: B027  On a CPU, a call has finished when it returns.
        """Returns once all that was started has finished."""

    def uploader(self, fields: Collection[str], depth: int) -> Callable[[Mapping[str, Any]], Mapping[str, Any]] | None:
        """For a Prefetch of `depth`: starts the copies of `fields` that `write` will finish. A CPU needs none."""
        return None

    def array(
        self, shape: Shape, fill: float = 0.0, order: Sequence[int] | None = None, dtype: np.dtype = FLOAT
    ) -> View:
        """An array that outlives the programs that use it."""
        if order is None and self.weights_channels_last:
            order = channels_last(len(shape))
        buffer = Buffer(math.prod(shape))
        buffer.storage = self.allocate(buffer.size, fill)
        return View.dense(shape, order, buffer, dtype)

    def parameter(self, shape: Shape, fill: float = 0.0) -> View:
        """An array for a parameter, or for what goes with one, such as its gradient."""
        return self.array(shape, fill, self.parameter_order if len(shape) == 4 else None)


class HostMemory(Device):
    """A device whose arrays are NumPy's."""

    def write(self, view: View, values: Any) -> None:
        target = view.over(view.buffer.storage)
        if len(view.shape) == 4 and view.strides[1] == 1 < view.shape[1] <= 4 and np.shape(values) == view.shape:
            # NumPy's inner loop would run along these few channels, which takes several times as long.
            for channel, plane in enumerate(np.moveaxis(np.asarray(values), 1, 0)):
                target[:, channel] = plane
        else:
            target[...] = values

    def read(self, view: View) -> np.ndarray:
        return view.over(view.buffer.storage).copy()


class MetaDevice(Device):
    """A device with no memory, for plans that are only looked at. Its products are plain, so FLOPs are as defined."""

    def allocate(self, size: int, fill: float) -> object:
        return object()

    def write(self, view: View, values: Any) -> None:
        pass

    def depth_splits(self, stack: int, rows: int, columns: int, depth: int) -> int:
        return 1

    def read(self, view: View) -> np.ndarray:
        raise TypeError("the meta device holds no values")

    def bind(self, operations: Sequence[Operation]) -> Callable[[], None]:
        raise TypeError("the meta device runs nothing")
