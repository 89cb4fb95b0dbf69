"""The package's own interface to a model, for the training loop and the tools."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np

from flowlayers.compiler.differentiate import Method
from flowlayers.layers.call import RANDOM_KEY
from flowlayers.model.model import Dump, Fields, Model
from flowlayers.model.reviews import Review
from flowlayers.model.weights import NamedArrays
from flowlayers.net.ranks import Ranks
from flowlayers.stream import Prefetch, Stream

_AVERAGED_UPDATES = "averaged updates"
_TRANSIENT = ("backward", "curvature", "held")
"""The kinds of per-parameter buffer that every step overwrites, and that a checkpoint therefore leaves out."""


class TrainingModel(Model):
    """A Model with the further methods that a job needs. Users never get one, so these are not public names."""

    __slots__ = ("plain",)
    plain: Model

    @classmethod
    def view(cls, model: Model) -> Self:
        """Returns `model` as this subclass, like PyTorch's `Tensor.as_subclass`. The two share all their attributes."""
        view = cls.__new__(cls)
        view.__dict__, view.plain = vars(model), model
        return view

    @property
    def ranks(self) -> Ranks:
        return self._store.ranks

    @property
    def version(self) -> int:
        """A counter that rises whenever a parameter changes."""
        return self._store.version

    def whole(self) -> Model:
        """Returns the plain Model, with all its parameters, for a user to hold. All ranks must call this together."""
        return self.plain

    def device_stream(self, stream: Stream) -> Stream:
        """Returns this rank's share of `stream`, set to upload its batches to the device while the model computes."""
        if self.ranks.size > 1:
            stream = stream.with_settings(rank=self.ranks.rank, world_size=self.ranks.size)
        prefetch = stream.prefetch or Prefetch()
        upload = prefetch.upload or self.device.uploader(self.net.inputs, prefetch.depth)
        return replace(stream, prefetch=replace(prefetch, upload=upload)) if upload else stream

    def evaluate_and_review(self, batches: Iterable[Fields], phase: str, review: Review | None) -> dict[str, float]:
        """Does what `evaluate` does, and also adds each batch to `review` if there is one."""
        if review is None:
            return self._evaluate(batches, phase)
        return self._evaluate(batches, phase, review.outputs, review.add)

    def changing_parameters(self) -> dict[str, np.ndarray]:
        """Returns the parameters that training may change: all but the frozen weights."""
        return {name: self.parameters[name] for name in self._changing}

    def update_average(self, decay: float) -> None:
        """Moves the exponential moving average of those parameters. The division leaves out its starting zeros."""
        counters = self._store.counters
        counters[_AVERAGED_UPDATES] += 1
        self._blend("average", None, self._changing)((1 - decay) / (1 - decay ** counters[_AVERAGED_UPDATES]))

    def averaged_parameters(self) -> dict[str, np.ndarray] | None:
        store = self._store
        if not store.counters[_AVERAGED_UPDATES]:
            return None
        return {name: store.read(name, store.buffer_for("average", name)) for name in self._changing}

    @contextlib.contextmanager
    def using(self, weights: Mapping[str, np.ndarray] | None) -> Iterator[None]:
        """Gives some parameters other values inside the `with` block."""
        live = {name: self.parameters[name] for name in weights or ()}
        self.assign(weights or {})
        try:
            yield
        finally:
            self.assign(live)

    def assign(self, weights: Mapping[str, np.ndarray]) -> None:
        for name, values in weights.items():
            self.parameters[name] = values

    @functools.cached_property
    def _changing(self) -> tuple[str, ...]:
        return tuple(name for name, each in self.net.variables.items() if each.trainable or not each.slot.learned)

    def training_state(self) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        """Returns the optimizer's state, the layers' memories and the running metrics, as arrays and JSON values.

        All ranks must call this together, between steps. Random draws follow from the seed and the step, so they have
        no state.
        """
        self._raise_if_diverged(self._train_metrics.fault())
        store = self._store
        arrays = {
            f"optimizer:{kind}:{name}": store.read(name, store.buffers[kind, name])
            for kind, name in sorted(store.buffers)
            if kind not in _TRANSIENT
        }
        memories = self._gather_memories()
        arrays |= {f"memory:{number}": values for number, (_, values) in enumerate(memories.values())}
        return arrays, {
            "counters": dict(store.counters),
            "memories": [{"key": key, "start": str(start)} for (key, _), (start, _) in memories.items()],
            "metric sums": self._train_metrics.state(),
        }

    def load_training_state(self, arrays: Mapping[str, np.ndarray], metadata: Mapping[str, Any]) -> None:
        store = self._store
        for key, values in arrays.items():
            if key.startswith("optimizer:"):
                _, kind, name = key.split(":", 2)
                store.write(name, store.buffer_for(kind, name), values)
        for number, entry in enumerate(metadata["memories"]):
            values = arrays[f"memory:{number}"]
            store.device.write(store.memory(entry["key"], values.shape, float(entry["start"])).view, values)
        store.counters.update(metadata["counters"])
        self._train_metrics.restore(metadata["metric sums"])

    def copy_from(self, part: Model, passes: int) -> None:
        """Takes over the parameters, gradients and metrics of a model that is spread over ranks."""
        self.load_weights(dict(part.parameters))
        self.step, self._passes = part.step, passes
        self.preprocessing, self.classes = part.preprocessing, part.classes
        self._measured, self._gathered_metrics = None, part.metrics
        views = {name: self._store.buffer_for("backward", name) for name in part.gradients}
        self.gradients = NamedArrays(self._store, views)
        for name, gradient in part.gradients.items():
            self.gradients[name] = gradient

    def inspect(self, batch: Fields, phase: str, reverse: Method | None, gradients: Fields) -> Dump:
        return self._inspect(batch, phase, reverse, gradients)

    def _gather_memories(self) -> dict[Any, tuple[float, np.ndarray]]:
        """Returns the initial value and the contents of each layer's memory, joined from all ranks' regions."""
        own = {
            key: (memory.start, memory.region, self.device.read(memory.view))
            for key, memory in self._store.memories.items()
            if key[0] != RANDOM_KEY
        }
        found: dict[Any, tuple[float, np.ndarray]] = {}
        for memories in self.ranks.gather(own):
            for key, (start, region, values) in memories.items():
                _, whole = found.setdefault(key, (start, values))
                if region is not None:
                    whole[region] = values[region]
        return dict(sorted(found.items()))
