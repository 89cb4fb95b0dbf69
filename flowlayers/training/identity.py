"""What makes two runs the same: those of all ranks, and a resumed one and its checkpoint."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from flowlayers.errors import SettingError
from flowlayers.model.description import describe
from flowlayers.model.net import Net
from flowlayers.net.ranks import Ranks
from flowlayers.stream.position import digest

if TYPE_CHECKING:
    from flowlayers.training.job import Job

_STEERING = ("seed", "accumulate", "optimizer", "algorithm", "average", "plateau")
_TIMING = ("log_every", "test_every", "evaluate_at", "early_stopping", "checkpoint_every")


def steering(job: Job) -> dict[str, str]:
    """The settings, besides the net and the data, on which the weights depend."""
    return {"steps": str(job._steps)} | {name: _text(getattr(job, name)) for name in _STEERING}


def whole_job(job: Job) -> dict[str, Any]:
    """All that the ranks must agree on."""
    streams = {"train": job.train, **job._evaluated}
    return {
        "net": digest(_text((job.net.partition_dim, job.net.nodes, job.net.shapes()))),
        **steering(job),
        **{name: _text(getattr(job, name)) for name in _TIMING},
        "callbacks": len(job.callbacks),
        **{f"{phase} {key}": value for phase, stream in streams.items() for key, value in stream._identity.items()},
    }


def weights(parameters: Mapping[str, np.ndarray]) -> dict[str, str]:
    return {f"first values of {name}": _digest(values) for name, values in parameters.items()}


def insist_on_agreement(ranks: Ranks, own: Mapping[str, Any]) -> None:
    first, *others = ranks.gather(own)
    for rank, other in enumerate(others, 1):
        if changes := differences(first, other):
            raise SettingError(f"all ranks need the same job and data, but from rank 0 to rank {rank}, {changes}")


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> str:
    changed = [key for key in {**old, **new} if old.get(key) != new.get(key)]
    return "; ".join(f"{key} changes from {old.get(key)} to {new.get(key)}" for key in changed[:4])


def check_same_net(saved: Net, own: Net) -> None:
    """How a net is partitioned plays no part."""

    def nodes(net: Net) -> dict[str, Any]:
        unplaced = {"partition_dim": None, "on_rank": None}
        return {
            node["name"]: node | {"settings": node.get("settings", {}) | unplaced} for node in describe(net)["nodes"]
        }

    before, now = nodes(saved), nodes(own)
    if changed := [name for name in now | before if before.get(name) != now.get(name)]:
        raise SettingError(
            f"cannot resume: the checkpoint is of another net, in which {', '.join(changed[:4])} differ"
            f"{'s' * (len(changed) == 1)}; give the same job and settings, or start a new run from it with --weights"
        )


def _text(value: object) -> str:
    """A function's address differs from one process to the next."""
    return re.sub(r" at 0x[0-9a-f]+", "", repr(value))


def _digest(values: np.ndarray) -> str:
    return hashlib.blake2b(values.tobytes(), digest_size=4).hexdigest()
