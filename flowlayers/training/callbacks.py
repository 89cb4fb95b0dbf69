"""What a job's callbacks are given."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from flowlayers.model.model import Model
from flowlayers.net.ranks import Ranks


class Progress:
    """A run after `step` of its `steps` updates. `lines` are those that this step has added to its metrics."""

    def __init__(self, step: int, steps: int, lines: Sequence[Mapping[str, Any]], fetch: Callable[[], Model]) -> None:
        self.step, self.steps, self.lines = step, steps, lines
        self._fetch, self._stops = fetch, False
        self._model: Model | None = None
        self._version = 0

    @property
    def model(self) -> Model:
        """The model with its live weights. Changes to its parameters carry on into training."""
        if self._model is None:
            self._model = self._fetch()
            self._version = self._model._store.version
        return self._model

    def stop(self) -> None:
        """Ends the run after this step, as if it were the last."""
        self._stops = True


Callback = Callable[[Progress], object]


def call_back(
    callbacks: Sequence[Callback], model: Model, ranks: Ranks, steps: int, lines: Sequence[Mapping[str, Any]]
) -> bool:
    """Calls them on the leading rank, while the others stand by to hand it their parts. Says whether to stop."""

    def fetch() -> Model:
        ranks.gather(None)
        return model._whole()

    if ranks.leads:
        progress = Progress(model.step, steps, [dict(line) for line in lines], fetch)
        for callback in callbacks:
            callback(progress)
        copy = progress._model
        changed = copy is not None and copy is not model and copy._store.version != progress._version
        outcome: Any = ranks.gather((progress._stops, dict(copy.parameters) if copy and changed else None))[0]
    else:
        while (outcome := ranks.gather(None)[0]) is None:
            model._whole()
    stops, parameters = outcome
    if parameters:
        model.load_weights(parameters)
    return stops
