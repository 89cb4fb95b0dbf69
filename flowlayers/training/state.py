"""All that a model needs, besides its parameters, to go on as if it had never stopped. It comes whole."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from flowlayers.layers.call import RANDOM_KEY
from flowlayers.model.model import Model
from flowlayers.net.store import Store

_PASSING = ("backward", "curvature", "held")
"""The companions that each step makes anew. Random draws need no state: they follow from the seed and the step."""


def model_state(model: Model) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """Arrays, and notes for JSON. It is taken between steps, by all ranks together."""
    model._diverged(model._learned.fault())
    store = model._store
    arrays = {
        f"optimizer:{kind}:{name}": store.read(name, store.buffers[kind, name])
        for kind, name in sorted(store.buffers)
        if kind not in _PASSING
    }
    memories = _memories(store)
    arrays |= {f"memory:{number}": values for number, (_, values) in enumerate(memories.values())}
    return arrays, {
        "counters": dict(store.counters),
        "memories": [{"key": key, "start": str(start)} for (key, _), (start, _) in memories.items()],
        "metric sums": model._learned.state(),
    }


def restore_state(model: Model, arrays: Mapping[str, np.ndarray], notes: Mapping[str, Any]) -> None:
    store = model._store
    for key, values in arrays.items():
        if key.startswith("optimizer:"):
            _, kind, name = key.split(":", 2)
            store.write(name, store.buffer_for(kind, name), values)
    for number, entry in enumerate(notes["memories"]):
        values = arrays[f"memory:{number}"]
        store.device.write(store.memory(entry["key"], values.shape, float(entry["start"])).view, values)
    store.counters.update(notes["counters"])
    model._learned.restore(notes["metric sums"])


def _memories(store: Store) -> dict[Any, tuple[float, np.ndarray]]:
    own = {
        key: (memory.start, memory.region, store.device.read(memory.view))
        for key, memory in store.memories.items()
        if key[0] != RANDOM_KEY
    }
    found: dict[Any, tuple[float, np.ndarray]] = {}
    for key, (start, region, values) in (item for each in store.ranks.gather(own) for item in each.items()):
        _, whole = found.setdefault(key, (start, values))
        if region is not None:
            whole[region] = values[region]
    return dict(sorted(found.items()))
