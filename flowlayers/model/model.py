"""A net with values, on a device."""

from __future__ import annotations

import functools
import math
import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np

from flowlayers.backends.opening import open_device
from flowlayers.checks import whole
from flowlayers.compiler.device import Device
from flowlayers.compiler.views import View
from flowlayers.errors import DataError, DivergedError, NetError, SettingError
from flowlayers.model import model_file
from flowlayers.model.description import describe
from flowlayers.model.dump import Dump, first_fault
from flowlayers.model.feeding import arrays_for
from flowlayers.model.net import Net
from flowlayers.model.preprocessing import needs_preparing, prepare_pixels
from flowlayers.model.profile import Profile, measure
from flowlayers.model.review import Review
from flowlayers.model.runner import Runner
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


def _locked(method: _Method) -> _Method:
    """Lets one thread at a time into the methods that use a plan's memory or change the parameters."""

    @functools.wraps(method)
    def in_turn(self: Model, *arguments: Any, **options: Any) -> Any:
        with self._store.lock:
            return method(self, *arguments, **options)

    return cast(_Method, in_turn)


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
        self._copied_metrics: dict[str, float] = {}
        """Those of the ranks' last pass, in the whole model that is made from their parts."""
        self._evaluating = threading.RLock()
        self._learned, self._evaluated = Tally(self._store, by_count=False), Tally(self._store, by_count=True)
        self._shown = tuple(dict.fromkeys(net.outputs + net.predictions))
        self._seeds: tuple[str, ...] = ()
        self._pending: tuple[Plan, Clock] | None = None
        self._last: tuple[Plan, Clock] | None = None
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
        return self._measured[0].metrics(self._measured[1]) if self._measured else dict(self._copied_metrics)

    @property
    def prediction_inputs(self) -> list[str]:
        """The fields that `predict` needs."""
        return list(self._runner.fields(Request("test", (), self.net.predictions, measured=False)))

    @_locked
    def forward(self, batch: Fields, *, phase: str = "train", outputs: Sequence[str] | None = None) -> dict[str, Any]:
        """The metrics, and `outputs` by name: by default the net's own, and the scores that its losses judge.

        Only the "train" phase sets memory aside for gradients. Raises DivergedError if the loss is not finite.
        """
        clock = self._clock
        plan = self._forward(batch, phase, _names(outputs, self._shown))
        metrics = self.metrics
        if plan.has_loss and not math.isfinite(metrics["loss"]):
            self._diverged(Fault(phase, clock, plan.read(plan.inputs)))
        return plan.read(plan.outputs) | metrics

    def backward(self, gradients: Fields | None = None, *, accumulate: bool = False) -> None:
        """Finds the gradients for the last `forward`: of its loss, plus those given for any values by name.

        One given for a Loss layer stands in for its 1. With `accumulate` they are averaged, by records, with those
        found since the last update.
        """
        if self._pending is None:
            raise NetError("backward needs a forward in the train phase before it, each time")
        (plan, clock), given = self._pending, gradients or {}
        if not plan.has_loss and not given:
            raise NetError(f"the net has no loss, so backward needs gradients: backward({{{self._shown[0]!r}: array}})")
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
        """`forward` and an accumulating `backward` that read nothing back. `take_metrics` gives their metrics.

        After a loss that is not finite, updates do nothing. DivergedError comes at once on a CPU, and otherwise from
        `take_metrics` or `evaluate`.
        """
        self._seeds = ()
        with self.device.batched_launches():
            clock, plan = self._clock, self._forward(batch, "train", ())
            self.backward(accumulate=True)
            self._learned.add(plan, clock)
        if not self.device.queues_work:
            self._diverged(self._learned.fault())

    def take_metrics(self) -> dict[str, float]:
        """The means over the batches that were learned since the last call."""
        self._diverged(self._learned.fault())
        return self._learned.take()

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
        """The net's predictions, or other values by name, in the test phase. It needs no labels.

        Images of uint8 are raw pixels, and get the model's `preprocessing`, as they do from the command line. Any
        other input is what a stream's parsers would give. They go through `batch_size` records at a time.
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

    def evaluate(self, batches: Iterable[Fields], *, phase: str = "test") -> dict[str, float]:
        """The means of the metrics over batches, such as `stream.epoch(0)`."""
        with self._evaluating:
            return self._evaluate(batches, phase, None)

    @_locked
    def dump(
        self, batch: Fields, gradients: Fields | None = None, *, phase: str = "train", curvature: bool = False
    ) -> Dump:
        """Every value and gradient of a batch, or with `curvature` the second-order pass. The model is unchanged."""
        return self._inspect(batch, phase, "curvature" if curvature else "backward", gradients or {})

    @_locked
    def profile(self, batch: Fields, *, phase: str = "train", repeats: int = 10) -> Profile:
        """Times each layer on a batch; print the result. The parameters are unchanged, but the gradients are lost."""
        self._pending = self._last = None
        with self._store.preserved():
            request = Request(phase, (), reverse="backward" if phase == "train" else None)
            return measure(self._runner.forward(request, batch, self._clock), repeats)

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
        model_file.write(Path(path), self.parameters, self._header())

    @_locked
    def _load_weights(self, tensors: Fields, origin: object, partial: bool = False, trim: bool = False) -> LoadReport:
        report = load_by_name(self.parameters, tensors, partial, trim)
        if self._store.ranks.leads:
            warn_of_unused(origin, report.unused)
        return report

    def _open(self) -> tuple[Store, Runner]:
        store = Store(self.net, self.device)
        return store, Runner(store, **self._settings)

    def _whole(self) -> Model:
        """The model as one process can use it."""
        return self

    def _header(self) -> dict[str, Any]:
        return {
            "net": describe(self.net),
            "step": self.step,
            "preprocessing": self.preprocessing,
            "classes": self.classes,
        }

    @property
    def _clock(self) -> Clock:
        return self.seed, self.step, self._passes

    def _evaluate(self, batches: Iterable[Fields], phase: str, review: Review | None) -> dict[str, float]:
        self._diverged(self._learned.fault())
        self._evaluated.take()  # An evaluation that an error cut short may have left sums behind.
        plan = None
        try:
            for batch in batches:
                # The lock is not held while a batch is awaited, since a parser may call `predict`.
                with self._store.lock, self.device.batched_launches():
                    plan = self._forward(batch, phase, review.outputs if review else ())
                    self._evaluated.add(plan, self._clock)
                    if review:
                        review.add(batch, plan.read(plan.outputs))
        finally:
            fault = self._evaluated.fault()  # Left raised, the flag would stop later updates.
        self._diverged(fault)
        if plan is None:
            raise DataError(f"{phase}: there is no batch to evaluate")
        return self._evaluated.take()

    def _forward(self, batch: Fields, phase: str, shown: tuple[str, ...]) -> Plan:
        training = phase == "train"
        request = Request(phase, (), shown, reverse="backward" if training else None, seeds=self._seeds * training)
        self._pending = None
        plan = self._runner.forward(request, batch, self._clock)
        self._pending, self._measured = (plan, self._clock) if training else None, (plan, 1)
        self._passes += training
        return plan

    def _zero(self, views: Iterable[View]) -> None:
        for view in views:
            self.device.write(view, 0)

    def _diverged(self, fault: Fault | None) -> None:
        """Raises if there is a fault, with the model back at the step where it arose."""
        if fault is not None:
            _, self.step, self._passes = fault.clock
            self._pending, self._last, self._records = None, None, 0
            place = first_fault(self.net, self._inspect(fault.batch, fault.phase, None, {}).values, self.parameters)
            raise DivergedError(f"the {fault.phase} loss is not finite after {self.step} updates: {place}")

    @_locked
    def _inspect(self, batch: Fields, phase: str, reverse: str | None, gradients: Fields) -> Dump:
        request = Request(phase, (), reverse=reverse, seeds=tuple(sorted(gradients)), inspect=True)
        with self._store.preserved():
            plan = self._runner.forward(request, batch, self._clock)
            self._runner.reverse(plan, gradients)
        return Dump(plan.read(plan.inputs | plan.outputs), plan.read(plan.gradients))

    @_locked
    def _replay(self, plan: Plan, clock: Clock, **changes: Any) -> Plan:
        """The same forward pass again, under a plan with another reverse pass."""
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


def _names(given: Sequence[str] | None, default: tuple[str, ...]) -> tuple[str, ...]:
    return default if given is None else (given,) if isinstance(given, str) else tuple(given)


def _rebuilt(net: Net, parameters: Fields, settings: dict[str, Any]) -> Model:
    model = Model(net, **settings)
    model.load_weights(parameters)
    return model
