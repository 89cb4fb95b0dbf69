"""What a fine-tuning does around the training loop: it keeps a frozen backbone's features, and audits the data."""

from __future__ import annotations

import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tqdm import tqdm

from flowlayers.compiler.device import Device
from flowlayers.console import echo
from flowlayers.data.source import Source
from flowlayers.layers.wiring import Input
from flowlayers.model.model import Model
from flowlayers.model.reviews import Review, review_for
from flowlayers.model.reviews.records import StoredRecords
from flowlayers.stream import Stream
from flowlayers.tools.finetune.audit import write_audit
from flowlayers.tools.finetune.heads import STANDARDISE, Head
from flowlayers.tools.finetune.kept_features import MIRRORED, KeptFeatures, LookUp, RecordNumbers, check_room
from flowlayers.tools.finetune.recipe import Recipe
from flowlayers.tools.finetune.splits import Splits
from flowlayers.tools.finetune.streams import Streams
from flowlayers.training.hooks import AnyJob, Hooks
from flowlayers.training.run_state import RunState


@dataclass(frozen=True)
class Setup:
    """What a fine-tuning's Job was built from."""

    splits: Splits
    recipe: Recipe
    streams: Streams
    head: Head

    def parts(self) -> dict[str, Source]:
        """Returns the sources by their phase."""
        parts = {"train": self.splits.train, "validation": self.splits.validation, "test": self.splits.test}
        return {phase: source for phase, source in parts.items() if source is not None}


class FinetuneHooks(Hooks):
    logs_reviews = True

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self.keeps_best = bool(setup.recipe.patience) and setup.splits.validation is not None
        self._standardisation: dict[str, Any] = {}

    def trained_part(
        self, job: AnyJob, device: Device, workers: int | None, quiet: bool
    ) -> tuple[AnyJob, Model | None]:
        """With a frozen backbone, computes its values for every record, and returns a job for the head alone."""
        recipe, streams, head = self._setup.recipe, self._setup.streams, self._setup.head
        if not recipe.keeps_features:
            return job, None
        model = Model(job.net, device=device, seed=job.seed)
        model.preprocessing, model.classes = streams.preprocessing, self._setup.splits.targets.names
        kept = self._kept_features(model, workers, quiet)
        if f"{STANDARDISE}.weight" in model.parameters:
            names = f"{STANDARDISE}.weight", f"{STANDARDISE}.bias"
            self._standardisation = dict(zip(names, kept["train"].standardisation(), strict=True))
        shapes = job.net.shapes()
        plain, mirrored = (
            {name: Input(prefix + name, shapes[name][1:]) for name in head.reads} for prefix in ("", MIRRORED)
        )

        def of_features(phase: str) -> Stream:
            source = RecordNumbers(getattr(job, phase).source, kept[phase])
            return streams.described(source, LookUp(kept[phase], phase == "train"))

        changes: dict[str, Any] = {phase: of_features(phase) for phase in kept}
        return replace(job, net=head.net({**plain}, {**mirrored} if recipe.tta else None), **changes), model

    def on_start(self, state: RunState) -> str:
        state.model.assign(self._standardisation)
        return ""

    def review(self, model: Model, phase: str) -> Review | None:
        setup = self._setup
        if (source := setup.parts().get(phase)) is None:
            return review_for(model, phase)
        settings, targets = setup.streams.preprocessing["fields"]["image"], setup.splits.targets
        shape = settings["channels"], *settings["size"]
        records = StoredRecords(source, setup.streams.preprocessing, shape, targets.field if targets.masks else None)
        return review_for(model, phase, records)

    def after_run(self, model: Model, folder: Path, workers: int | None, quiet: bool) -> None:
        setup = self._setup
        if setup.recipe.audit:
            streams = {phase: setup.streams.evaluation(source) for phase, source in setup.parts().items()}
            summary = write_audit(folder, model, streams, setup.recipe.keeps_features, workers, quiet)
            if not quiet:
                echo(summary)

    def _kept_features(self, model: Model, workers: int | None, quiet: bool) -> dict[str, KeptFeatures]:
        setup, start = self._setup, time.perf_counter()
        target = "mask" if setup.splits.targets.masks else "label"
        mirrors = {"train": setup.recipe.mirror, "validation": False, "test": setup.recipe.tta}
        kept = {
            phase: KeptFeatures(model, setup.head.reads, target, setup.streams.evaluation(source), 1 + mirrors[phase])
            for phase, source in setup.parts().items()
        }
        check_room(sum(each.nbytes for each in kept.values()))
        views = sum(each.views * len(each.is_good) for each in kept.values())
        if not quiet:
            echo(f"computing the frozen backbone's features of {views:,} views, on {model.device}")
        with tqdm(total=views, unit=" views", disable=quiet or None, leave=False) as bar:
            for each in kept.values():
                each.compute(workers, bar.update)
        if not quiet:
            echo(f"the features took {time.perf_counter() - start:.1f} s")
        return kept
