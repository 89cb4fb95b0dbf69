"""One call that tests a layer in every way that we know."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from flowlayers.compiler.differentiate import NoCurvature
from flowlayers.distributed.placement import is_dense
from flowlayers.errors import DeviceError, DivergedError, ModelFileError, NetError
from flowlayers.layers.layer import Layer, as_list
from flowlayers.layers.loss import Loss
from flowlayers.layers.wiring import Input
from flowlayers.model.description import describe
from flowlayers.model.loading import load
from flowlayers.model.model import Dump, Model
from flowlayers.model.net import Net
from flowlayers.testing.differences import NEGLIGIBLE, Columns, columns
from flowlayers.testing.interpreting import InterpretedNet
from flowlayers.testing.splitting import whole_and_split

TOLERANCE = 1e-4
"""The largest error, as a share of the largest expected value, however small that is."""
ROUNDING, ROUNDING_SHARE = 1e-6, 2e-2
"""What float32 may leave of terms near 1 that cancel, and the largest share of a result that is put down to that."""
STEP = 1e-4
"""The step of the finite differences."""
MOST_PROBES = 48
"""Elements of each input and parameter at which differences are taken."""


@dataclass
class Report:
    """The checks that `passed`, and the reason for each that was `skipped`."""

    passed: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        return "\n".join([f"passed: {', '.join(self.passed)}", *(f"skipped {k}: {v}" for k, v in self.skipped.items())])


def check_layer(
    layer: Layer,
    *inputs: np.ndarray,
    reference: Callable[..., Any] | None = None,
    phase: str = "train",
    constant: Collection[int] = (),
    seed: int = 0,
) -> Report:
    """Raises AssertionError at the first check that fails, and otherwise says what was checked and what was not.

    reference: the layer in NumPy. It gets float64 inputs, and the parameters by name. With none, the layer's own
        `forward` stands in for it, run by the float64 interpreter.
    constant: the positions of float inputs that must get no gradient. Whole-number inputs never get one.

    Parameters and upstream gradients are random. A NaN always fails.
    """
    try:
        trial = _Trial(layer, inputs, reference, phase, constant, np.random.default_rng(seed))
        trial.check_values()
        trial.check_derivatives()
        trial.check_fusion()
        trial.check_ranks()
        trial.check_cuda()
        trial.check_round_trip()
    except (NetError, DivergedError) as error:
        raise AssertionError(str(error)) from error
    return trial.report


class _Trial:
    def __init__(
        self,
        layer: Layer,
        inputs: Sequence[np.ndarray],
        reference: Callable[..., Any] | None,
        phase: str,
        constant: Collection[int],
        random: np.random.Generator,
    ) -> None:
        self.layer, self.reference, self.phase, self.random, self.report = layer, reference, phase, random, Report()
        given = {f"input{k}": np.asarray(x) for k, x in enumerate(inputs)}
        self.constant = {name for k, (name, x) in enumerate(given.items()) if k in constant or x.dtype.kind != "f"}
        self.batch = {name: x.astype(np.int32 if x.dtype.kind in "iu" else np.float32) for name, x in given.items()}
        symbols = [Input(name, x.shape[1:], batch_size=len(x), dtype=x.dtype) for name, x in self.batch.items()]
        self.net = Net(*as_list(layer(*symbols, name="layer")))
        self.parameters = {
            name: random.uniform(-1 if variable.slot.learned else 0.5, 1, variable.slot.shape).astype(np.float32)
            for name, variable in self.net.variables.items()
        }
        self.model = self._model("cpu")
        shapes = self.net.shapes({name: x.shape for name, x in self.batch.items()})
        self.upstream = {name: random.normal(size=shapes[name]).astype(np.float32) for name in self.net.outputs}
        self.seeds = {name: random.uniform(0.5, 2, shapes[name]).astype(np.float32) for name in self.net.outputs}
        self.first = self.model.dump(self.batch, self.upstream, phase=phase)
        self.interpreted = InterpretedNet(self.net, self.batch, phase)
        self.report.passed.append("shape rule")
        self.second: Dump | None = None
        try:
            self.second = self.model.dump(self.batch, self.seeds, phase=phase, curvature=True)
        except NoCurvature:
            self.report.skipped["curvature"] = "the layer does not define it, and it cannot be derived"

    def check_values(self) -> None:
        for dump in filter(None, (self.first, self.second)):
            for kind, arrays in (("value", dump.values), ("derivative", dump.gradients)):
                for name, array in arrays.items():
                    _assert(bool(np.isfinite(array).all()), f"the {kind} of {name} holds NaN or infinity")
        expected, rounding = self._expected(self._point()), self.interpreted.rounding(self._point())
        _assert(len(expected) == len(self.net.outputs), f"the reference gives {len(expected)} outputs")
        for name, values in zip(self.net.outputs, expected, strict=True):
            _compare(f"the values of {name}", self.first.values[name], values, TOLERANCE, _allowance(rounding, name))
        if self.reference:
            self.report.passed.append("values")
        else:
            self.report.skipped["values"] = "no reference was given, so they were compared only with the interpreter's"

    def check_derivatives(self) -> None:
        is_loss, point = isinstance(self.layer, Loss), self._point()
        upstream, seeds = (_flat(each.values()) for each in (self.upstream, self.seeds))
        rounding = self.interpreted.rounding(point, "backward", self.upstream)
        second_rounding = self.interpreted.rounding(point, "curvature", self.seeds) if self.second else {}
        for name, values in point.items():
            gradient = self.first.gradients.get(name, np.zeros(values.shape))
            if name in self.constant or (name in self.net.variables and not self.net.variables[name].slot.learned):
                _assert(not gradient.any(), f"{name} is constant, but got a gradient")
                continue
            places = self.random.permutation(values.size)[:MOST_PROBES]
            found = columns(lambda moved: _flat(self._expected(moved)), point, name, places, STEP)
            if not found.places.size:
                self.report.skipped[f"derivatives for {name}"] = "every element that was tried lies at a kink"
                continue
            noise = _noise(found, upstream) + _allowance(rounding, name)
            _compare(f"the gradient of {name}", gradient.flat[found.places], found.first @ upstream, TOLERANCE, noise)
            if self.second:
                actual = self.second.gradients.get(name, np.zeros(values.shape)).flat[found.places]
                expected = (found.second if is_loss else found.first**2) @ seeds
                noise = _noise(found, seeds) * (4 / STEP if is_loss else 2 * abs(found.first).max() + found.noise)
                _compare(
                    f"the curvature of {name}", actual, expected, TOLERANCE, noise + _allowance(second_rounding, name)
                )
        self.report.passed += ["gradients", *(["curvature"] if self.second else [])]

    def check_fusion(self) -> None:
        """A dump runs each layer alone; training fuses, and drops the gradients that it does not need."""
        model = self._model("cpu")
        outputs = model.forward(self.batch, phase=self.phase)
        if self.phase == "train":
            model.backward(self.upstream)
        fused = Dump({name: outputs[name] for name in self.net.outputs}, dict(model.gradients))
        self._agree("fused", fused, self.first)
        self.report.passed.append("fusion")

    def check_ranks(self) -> None:
        """A layer that is separable along no axis runs whole on one rank, which is always right."""
        for axis in sorted({*self.layer.separable, *([1] if is_dense(self.layer) else [])}):
            whole, split = whole_and_split(self.layer, axis, self.batch, self.constant, self.parameters)
            noise = _shared_noise([values for name, values in whole.items() if name.startswith("the gradient")])
            for name, values in whole.items():
                _compare(f"split along axis {axis}, {name}", split[name], values, TOLERANCE, noise)
        self.report.passed.append("ranks")

    def check_cuda(self) -> None:
        try:
            model = self._model("cuda")
        except DeviceError as error:
            self.report.skipped["cuda"] = f"{error}. NUMBA_ENABLE_CUDASIM=1 checks it in the simulator"
            return
        self._agree("on cuda", model.dump(self.batch, self.upstream, phase=self.phase), self.first)
        if self.second:
            self._agree("on cuda", model.dump(self.batch, self.seeds, phase=self.phase, curvature=True), self.second)
        self.report.passed.append("cuda")

    def check_round_trip(self) -> None:
        try:
            describe(self.net)
        except ModelFileError as error:
            self.report.skipped["round trip"] = str(error)
            return
        with tempfile.TemporaryDirectory() as folder:
            self.model.save(Path(folder, "model"))
            loaded = load(Path(folder, "model"), device="cpu")
        self._agree("after loading", loaded.dump(self.batch, self.upstream, phase=self.phase), self.first, 0)
        self.report.passed.append("round trip")

    def _model(self, device: str) -> Model:
        model = Model(self.net, device=device)
        model.load_weights(self.parameters)
        return model

    def _point(self) -> dict[str, np.ndarray]:
        return {name: values.astype(np.float64) for name, values in (self.batch | self.parameters).items()}

    def _expected(self, point: Mapping[str, np.ndarray]) -> list[Any]:
        if self.reference is None:
            return self.interpreted.outputs(point)
        parameters = {key: point[name] for key, name in self.net.nodes[0].parameters.items()}
        return as_list(self.reference(*(point[name] for name in self.batch), **parameters))

    def _agree(self, where: str, actual: Dump, expected: Dump, tolerance: float = TOLERANCE) -> None:
        results = [*(expected.values[name] for name in self.net.outputs), *expected.gradients.values()]
        noise = _shared_noise(results)
        for name, values in actual.values.items():
            _compare(f"the values of {name} {where}", values, expected.values[name], tolerance, noise)
        for name, values in actual.gradients.items():
            _compare(f"the derivative for {name} {where}", values, expected.gradients[name], tolerance, noise)


def _flat(arrays: Any) -> np.ndarray:
    return np.concatenate([np.ravel(array) for array in arrays], dtype=np.float64)


def _allowance(rounding: Mapping[str, float], name: str) -> float:
    """What float32 cannot hold of a result, such as the slope of a saturated sigmoid. It is never over TOLERANCE."""
    return NEGLIGIBLE + min(2 * rounding.get(name, 0.0), TOLERANCE)


def _noise(found: Columns, weights: np.ndarray) -> float:
    """How far rounding may have moved `found.first @ weights`. Outputs that did not move add none."""
    return found.noise * float(max(np.sqrt((found.first != 0) @ weights**2).max(), abs(weights).max()))


def _shared_noise(results: Sequence[Any]) -> float:
    """Between two float32 runs, a result whose terms cancel is mere rounding, and is judged beside the others."""
    return ROUNDING + TOLERANCE * min(1.0, max((float(np.abs(each).max()) for each in results), default=0.0))


def _compare(what: str, actual: Any, expected: Any, tolerance: float, noise: float = NEGLIGIBLE) -> None:
    """`noise` is how far `expected` itself may be off. A `tolerance` of 0 asks for equal values."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    _assert(actual.shape == expected.shape, f"{what}: got the shape {actual.shape}, expected {expected.shape}")
    _assert(bool(np.isfinite(expected).all()), f"{what}: what is expected holds NaN or infinity")
    errors = np.abs(actual - expected)
    worst = np.argmax(errors)  # A NaN, if there is one; and that fails the comparison.
    size = np.abs(expected).max()
    rounding = ROUNDING if size <= noise else min(ROUNDING, ROUNDING_SHARE * size)
    close = errors.flat[worst] <= (tolerance * size + max(noise, rounding) if tolerance else 0)
    _assert(close, f"{what}: got {actual.flat[worst]:.7g}, expected {expected.flat[worst]:.7g}")


def _assert(condition: bool, message: str) -> None:
    if not condition:
        raise AssertionError(message)
