"""The public `Model`: a net with parameters, on a device."""

from __future__ import annotations

import functools
import math
import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np

from flowlayers.backends.opening import open_device
from flowlayers.checks import whole
from flowlayers.compiler.device import Device
from flowlayers.compiler.differentiate import Method
from flowlayers.compiler.views import View
from flowlayers.errors import DataError, DivergedError, NetError, SettingError
from flowlayers.model import model_file
from flowlayers.model.description import describe
from flowlayers.model.net import Net
from flowlayers.model.predicting import (
    File,
    checked_files,
    image_batches,
    joined,
    masks_of,
    meanings,
    only_input,
    size_of,
)
from flowlayers.model.preprocessing import needs_preparing, prepare_pixels
from flowlayers.model.profile import Profile, measure
from flowlayers.model.runner import Runner, arrays_for
from flowlayers.model.tally import Clock, Fault, Tally
from flowlayers.model.weights import LoadReport, NamedArrays, load_by_name, warn_of_unused
from flowlayers.net.algorithms import Algorithm
from flowlayers.net.plan import Plan, Request
from flowlayers.net.store import Store
from flowlayers.net.topology import check_names
from flowlayers.optim.optimizers import LevenbergMarquardt, Optimizer, rate_at
from flowlayers.optim.updating import Blend, Update

Fields = Mapping[str, Any]
_Method = TypeVar("_Method", bound=Callable[..., Any])


@dataclass(frozen=True)
class Dump:
    """What a pass computed, by name.

    `values` has the inputs and each layer's output. `gradients` has the gradients of these and of the parameters.
    """

    values: dict[str, np.ndarray]
    gradients: dict[str, np.ndarray]


def _locked(method: _Method) -> _Method:
    """Makes a method hold the model's lock, as all must that use a plan's memory or change the parameters."""

    @functools.wraps(method)
    def locked(self: Model, *arguments: Any, **options: Any) -> Any:
        with self._store.lock:
            return method(self, *arguments, **options)

    return cast(_Method, locked)


class Model:
    """`forward`, `backward` and `update` make one step. The same seed and thread count give the same bits.

    `parameters` and `gradients` map names to arrays, and can be assigned to. `step` counts updates. `fuse=False` gives
    each layer its own kernels. A copy has the parameters but no optimizer state.
    `precision="tf32"` lets a GPU use its tensor cores, which round the factors of matrix products to 10 bits.

    Any number of threads may call `predict`, also while one thread trains or loads weights; the calls take turns.
    """

    def __init__(
        self,
        net: Net,
        *,
        device: str | Device = "auto",
        threads: int | None = None,
        precision: str = "float32",
        seed: int = 0,
        algorithm: Algorithm | None = None,
        fuse: bool = True,
    ) -> None:
        if not isinstance(net, Net):
            raise SettingError(f"expects an fl.Net, but got a {type(net).__name__}; wrap the loss in fl.Net(...)")
        if not isinstance(algorithm, Algorithm | None):
            raise SettingError(f"algorithm must be an fl.optim.Algorithm, but is {algorithm!r}")
        seed = whole("seed", seed, 0)
        self.net, self.device, self.seed, self.step = net, open_device(device, threads, precision=precision), seed, 0
        self.preprocessing: Any = None
        self.classes: list[str] | None = None
        self._settings: dict[str, Any] = {"algorithm": algorithm or Algorithm(), "fuse": fuse}
        self._store, self._runner = self._open()
        self._store.initialize(seed)
        self.parameters = NamedArrays(self._store, self._store.parameters)
        self.gradients = NamedArrays(self._store, {})
        self._measured: tuple[Plan, int] | None = None
        """The plan of the last pass, and how much of it has run: 1 after `forward`, and 2 after `backward`."""
        self._gathered_metrics: dict[str, float] = {}
        """In a model that was gathered from several ranks, these are the metrics of their last pass."""
        self._eval_lock = threading.RLock()
        self._train_metrics, self._eval_metrics = Tally(self._store, by_count=False), Tally(self._store, by_count=True)
        self._default_outputs = tuple(dict.fromkeys(net.outputs + net.predictions))
        self._seeds: tuple[str, ...] = ()
        self._pending: tuple[Plan, Clock] | None = None
        """The forward pass that awaits `backward`."""
        self._last: tuple[Plan, Clock] | None = None
        """The pass whose gradients await `update`."""
        self._passes = self._records = 0
        self._update = functools.lru_cache(4)(functools.partial(Update, self._store))
        self._blend = functools.cache(functools.partial(Blend, self._store))

    def __reduce__(self) -> tuple[Any, ...]:
        settings = {"device": self.device, "seed": self.seed, **self._settings}
        notes = {"step": self.step, "preprocessing": self.preprocessing, "classes": self.classes}
        return _rebuilt, (self.net, dict(self.parameters), settings), notes

    @property
    def metrics(self) -> dict[str, float]:
        """The loss, accuracy and other reports of the last `forward` and `backward`."""
        return self._measured[0].metrics(self._measured[1]) if self._measured else dict(self._gathered_metrics)

    @property
    def prediction_inputs(self) -> list[str]:
        """The fields that `predict` needs."""
        return list(self._runner.fields(Request("test", (), self.net.predictions, measured=False)))

    @_locked
    def forward(self, batch: Fields, *, phase: str = "train", outputs: Sequence[str] | None = None) -> dict[str, Any]:
        """Runs a forward pass, and returns the metrics and the values named in `outputs`.

        By default those are the net's outputs and the scores that go into its losses. Only the "train" phase keeps what
        `backward` needs. Raises DivergedError if the loss is not finite.
        """
        clock = self._clock
        plan = self._forward(batch, phase, _names(outputs, self._default_outputs))
        metrics = self.metrics
        if plan.has_loss and not math.isfinite(metrics["loss"]):
            self._raise_if_diverged(Fault(phase, clock, plan.read(plan.inputs)))
        return plan.read(plan.outputs) | metrics

    def backward(self, gradients: Fields | None = None, *, accumulate: bool = False) -> None:
        """Computes the gradients of the last `forward`: those of its loss, plus any output `gradients` given by name.

        A gradient given for a Loss layer replaces its usual 1. With `accumulate`, the result is averaged with the
        gradients since the last update, weighted by their numbers of records.
        """
        if self._pending is None:
            raise NetError("backward needs a forward in the train phase before it, each time")
        (plan, clock), given = self._pending, gradients or {}
        if not plan.has_loss and not given:
            raise NetError(
                f"the net has no loss, so backward needs gradients: backward({{{self._default_outputs[0]!r}: array}})"
            )
        if plan.request.seeds != tuple(sorted(given)):
            # Later forward passes plan for these gradients from the start.
            check_names(self.net, given)
            self._seeds = tuple(sorted(given))
            plan = self._replay(plan, clock, seeds=self._seeds)
        records, earlier = plan.request.records, self._records if accumulate else 0
        names = tuple(dict.fromkeys([*(self.gradients if earlier else ()), *plan.gradients]))
        views = {name: self._store.buffer_for("backward", name) for name in names}
        if earlier:
            self._zero(view for name, view in views.items() if name not in self.gradients)
            self._blend("held", "backward", names)(1.0)
            self._zero(view for name, view in views.items() if name not in plan.gradients)
        self._runner.reverse(plan, given)
        if earlier:
            self._blend("backward", "held", names)(earlier / (earlier + records))
        self._pending, self._last, self._records = None, (plan, clock), earlier + records
        self.gradients = NamedArrays(self._store, views)
        self._measured = (plan, 2)

    @_locked
    def learn(self, batch: Fields) -> None:
        """Runs `forward` and an accumulating `backward` without waiting for the device. See `take_metrics`.

        After a loss that is not finite, updates do nothing. DivergedError comes at once on a CPU, and otherwise from
        `take_metrics` or `evaluate`.
        """
        self._seeds = ()
        with self.device.batched_launches():
            clock, plan = self._clock, self._forward(batch, "train", ())
            self.backward(accumulate=True)
            self._train_metrics.add(plan, clock)
        if not self.device.queues_work:
            self._raise_if_diverged(self._train_metrics.fault())

    def take_metrics(self) -> dict[str, float]:
        """Returns the mean of each metric over the batches passed to `learn` since the last call."""
        self._raise_if_diverged(self._train_metrics.fault())
        return self._train_metrics.take()

    @_locked
    def update(self, optimizer: Optimizer) -> None:
        """Applies the gradients. State such as momentum stays with the model, so the optimizer may be a new object."""
        if self._last is None:
            raise NetError("update needs a backward before it, each time")
        if isinstance(optimizer, LevenbergMarquardt):
            self._measure_curvature(optimizer, *self._last)
        rate = rate_at(optimizer, self.step)
        counters, updates = self._store.counters, f"{type(optimizer).__name__} updates"
        self._update(replace(optimizer, rate=1.0, schedule=None), tuple(self.gradients))(rate, counters[updates])
        counters[updates] += 1
        self._pending, self._last, self._passes, self._records = None, None, 0, 0
        self.step += 1

    @_locked
    def predict(self, inputs: Fields, *, outputs: Sequence[str] | None = None, batch_size: int = 64) -> dict[str, Any]:
        """Returns the net's predictions, or the values named in `outputs`, in the test phase. It needs no labels.

        Images of uint8 are raw pixels, and get the model's `preprocessing`, as they do from the command line. Any other
        input must be what a stream's parsers would give. The net runs on `batch_size` records at a time.
        """
        request = Request("test", (), _names(outputs, self.net.predictions), measured=False)
        arrays = arrays_for(self.net, inputs, self._runner.fields(request))
        if len(counts := {len(array) for array in arrays.values()}) > 1 or batch_size < 1:
            raise NetError(f"expects inputs of one length and a positive batch_size, not {counts} and {batch_size}")
        raw = [name for name, x in arrays.items() if needs_preparing(self.net, self.preprocessing, name, inputs, x)]
        parts = []
        for start in range(0, counts.pop(), batch_size):
            batch = {name: array[start : start + batch_size] for name, array in arrays.items()}
            for name in raw:
                batch[name] = prepare_pixels(self.net, self.preprocessing, name, batch[name])
            plan = self._runner.forward(request, batch, self._clock)
            parts.append(plan.read(plan.outputs))
        return {name: np.concatenate([np.atleast_1d(part[name]) for part in parts]) for name in parts[0]}

    def predict_files(self, files: Sequence[File], *, outputs: Sequence[str] | None = None) -> dict[str, Any]:
        """Runs `predict` on image files, given as paths or as their bytes, with the model's `preprocessing`.

        Besides the net's outputs, such as "scores", the result has an entry for each file in some of these:

        "probabilities": (N, classes), if the net gives classes to whole images.
        "classes": the name of the likeliest class; or, if an image may have several, a list of those over a half.
        "masks": for a segmenter, the (H, W) labels at the image's own size. They index the model's `classes`.

        Any number of threads may call this. They decode their files in parallel, and take turns at the net.
        """
        files = checked_files(files)
        field = only_input(self.prediction_inputs, "give predict an array for each")
        batches = image_batches(self.net, self.preprocessing, field, files)
        found = joined(
            [self.predict({field: images}, outputs=outputs, batch_size=len(images)) for _, images in batches]
        )
        masks = masks_of(self.net, found, (size_of(files, number) for number in range(len(files))))
        return meanings(self.net, self.classes, found) | ({} if masks is None else {"masks": masks}) | found

    def evaluate(self, batches: Iterable[Fields], *, phase: str = "test") -> dict[str, float]:
        """Returns the mean of each metric over `batches`, such as `stream.epoch(0)`."""
        with self._eval_lock:
            return self._evaluate(batches, phase)

    @_locked
    def dump(
        self, batch: Fields, gradients: Fields | None = None, *, phase: str = "train", curvature: bool = False
    ) -> Dump:
        """Returns every value and gradient of a batch, or with `curvature` its second-order pass. Changes nothing."""
        return self._inspect(batch, phase, "curvature" if curvature else "backward", gradients or {})

    @_locked
    def profile(self, batch: Fields, *, phase: str = "train", repeats: int = 10) -> Profile:
        """Times each layer on a batch; print the result. The parameters are unchanged, but the gradients are lost."""
        self._pending = self._last = None
        with self._store.preserved():
            request = Request(phase, (), reverse="backward" if phase == "train" else None, profile=True)
            return measure(self._runner.forward(request, batch, self._clock), repeats)

    @_locked
    def graph(self, batch: Fields, *, after: str = "allocate", phase: str = "train") -> str:
        """Returns the step for a batch's shapes as text, as one of the compiler's passes leaves it. Nothing is run.

        In their order, `after` is record, differentiate, fold, decompose, fuse, layouts, lower or allocate.
        """
        request = Request(phase, (), self._default_outputs, reverse="backward" if phase == "train" else None)
        return self._runner.printed(request, batch, after)

    @_locked
    def forget(self) -> None:
        """Clears what layers remember between batches, as FeatureMemory must between videos."""
        self._store.forget()

    def load_weights(
        self, source: str | os.PathLike[str] | Fields, *, partial: bool = False, trim: bool = False
    ) -> LoadReport:
        """Takes parameters by name from a safetensors file or a mapping.

        With `partial`, those that are missing or of another shape keep their values. With `trim`, one that has fewer
        or more features takes the leading ones that both sides have. Tensors that go unused are named in a warning.
        """
        if isinstance(source, Mapping):
            return self._load_weights(source, "the weights", partial, trim)
        return self._load_weights(model_file.read(Path(source))[0], source, partial, trim)

    @_locked
    def save(self, path: str | os.PathLike[str]) -> None:
        model_file.write(Path(path), self.parameters, header_of(self))

    @_locked
    def _load_weights(self, tensors: Fields, origin: object, partial: bool = False, trim: bool = False) -> LoadReport:
        report = load_by_name(self.parameters, tensors, partial, trim, self.net)
        if self._store.ranks.leads:
            warn_of_unused(origin, report.unused)
        return report

    def _open(self) -> tuple[Store, Runner]:
        store = Store(self.net, self.device)
        return store, Runner(store, **self._settings)

    @property
    def _clock(self) -> Clock:
        """The seed, the step and the number of passes within the step, which together fix all random draws."""
        return self.seed, self.step, self._passes

    def _evaluate(
        self,
        batches: Iterable[Fields],
        phase: str,
        outputs: tuple[str, ...] = (),
        observe: Callable[[Fields, Fields], None] | None = None,
    ) -> dict[str, float]:
        """Implements `evaluate`. `observe` is called with each batch and the values of `outputs` for it."""
        self._raise_if_diverged(self._train_metrics.fault())
        self._eval_metrics.take()  # An evaluation that an error cut short may have left sums behind.
        plan = None
        try:
            for batch in batches:
                # The lock is not held while a batch is awaited, since a parser may call `predict`.
                with self._store.lock, self.device.batched_launches():
                    plan = self._forward(batch, phase, outputs)
                    self._eval_metrics.add(plan, self._clock)
                    if observe:
                        observe(batch, plan.read(plan.outputs))
        finally:
            fault = self._eval_metrics.fault()  # This clears the flag, which would block later updates.
        self._raise_if_diverged(fault)
        if plan is None:
            raise DataError(f"{phase}: there is no batch to evaluate")
        return self._eval_metrics.take()

    def _forward(self, batch: Fields, phase: str, outputs: tuple[str, ...]) -> Plan:
        training = phase == "train"
        if training:
            request = Request(phase, (), outputs, reverse="backward", seeds=self._seeds)
        else:
            request = Request(phase, (), outputs)
        self._pending = None
        plan = self._runner.forward(request, batch, self._clock)
        self._measured = (plan, 1)
        if training:
            self._pending = (plan, self._clock)
            self._passes += 1
        return plan

    def _zero(self, views: Iterable[View]) -> None:
        for view in views:
            self.device.write(view, 0)

    def _raise_if_diverged(self, fault: Fault | None) -> None:
        """If there is a fault, rewinds the step counter to it and raises a DivergedError that names the layer."""
        if fault is not None:
            _, self.step, self._passes = fault.clock
            self._pending, self._last, self._records = None, None, 0
            place = _first_non_finite(
                self.net, self._inspect(fault.batch, fault.phase, None, {}).values, self.parameters
            )
            raise DivergedError(f"the {fault.phase} loss is not finite after {self.step} updates: {place}")

    @_locked
    def _inspect(self, batch: Fields, phase: str, reverse: Method | None, gradients: Fields) -> Dump:
        request = Request(phase, (), reverse=reverse, seeds=tuple(sorted(gradients)), inspect=True)
        with self._store.preserved():
            plan = self._runner.forward(request, batch, self._clock)
            self._runner.reverse(plan, gradients)
        return Dump(plan.read(plan.inputs | plan.outputs), plan.read(plan.gradients))

    @_locked
    def _replay(self, plan: Plan, clock: Clock, **changes: Any) -> Plan:
        """Repeats a forward pass, with the same random draws, under a plan that has another backward pass."""
        with self._store.preserved():
            return self._runner.forward(replace(plan.request, **changes), plan.read(plan.inputs), clock)

    def _measure_curvature(self, optimizer: LevenbergMarquardt, plan: Plan, clock: Clock) -> None:
        if plan.seeds:
            raise SettingError("LevenbergMarquardt needs the loss to be a layer of the net, to take its curvature")
        if self._pending:
            raise NetError("LevenbergMarquardt needs the batch of the last backward; update before the next forward")
        counters = self._store.counters
        if self.step % optimizer.every == 0:
            counters["curvature records"] = 0
        if counters["curvature records"] < optimizer.samples:
            second = self._replay(plan, clock, reverse="curvature")
            second.reverse()
            records = plan.request.records
            counters["curvature records"] += records
            self._blend("mean curvature", "curvature", tuple(second.gradients))(records / counters["curvature records"])


def header_of(model: Model) -> dict[str, Any]:
    """Returns what a model file stores besides the parameters."""
    return {
        "net": describe(model.net),
        "step": model.step,
        "preprocessing": model.preprocessing,
        "classes": model.classes,
    }


def _names(given: Sequence[str] | None, default: tuple[str, ...]) -> tuple[str, ...]:
    if given is None:
        return default
    return (given,) if isinstance(given, str) else tuple(given)


def _rebuilt(net: Net, parameters: Fields, settings: dict[str, Any]) -> Model:
    model = Model(net, **settings)
    model.load_weights(parameters)
    return model


def _first_non_finite(net: Net, values: Mapping[str, np.ndarray], parameters: Mapping[str, np.ndarray]) -> str:
    """Describes where in the net the first NaN or infinity arose."""
    for name in net.inputs:
        if name in values and not np.isfinite(values[name]).all():
            return f"the input {name!r} holds NaN or infinity; check the data"
    for node in net.nodes:
        if any(name in values and not np.isfinite(values[name]).all() for name in node.outputs):
            for name in node.parameters.values():
                if net.variables[name].slot.learned and not np.isfinite(parameters[name]).all():
                    return f"it arose in {node.name}, whose {name} is not finite; lower the rate or set clip_norm"
            largest = max(float(np.abs(values[name]).max()) for name in node.inputs)
            return f"it arose in {node.name}, from inputs up to {largest:.3g}; check their range, or lower the rate"
    return "the layers' values are finite, but their total is not; lower the rate"
