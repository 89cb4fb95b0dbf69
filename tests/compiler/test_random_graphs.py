"""NumPy judges the interpreter, and the interpreter judges each pass and both back ends."""

import numpy as np
from hypothesis import assume, given, reject, settings
from hypothesis import strategies as st

from flowlayers.backends.opening import open_device
from flowlayers.compiler.device import Caches, MetaDevice
from flowlayers.compiler.differentiate import NoCurvature, differentiate, pull_back
from flowlayers.compiler.passes import PASSES, compile_graph, run_passes
from flowlayers.tensor.effects import Pause
from flowlayers.tensor.graph import Tape, record
from flowlayers.tensor.interpreter import interpret
from flowlayers.tensor.tensor import Tensor, as_tensor, output, write_back
from flowlayers.testing.differences import columns
from tests.compiler.numpy_device import NumpyDevice
from tests.compiler.random_programs import fitted, programs
from tests.compiler.running import executed, on_device

DEVICES = st.builds(
    NumpyDevice,
    splits=st.sampled_from([1, 3]),
    run=st.sampled_from([4, 256]),
    weights_channels_last=st.booleans(),
    splits_biased_sums=st.booleans(),
    panel=st.sampled_from([None, 2]),
    vectorises_stacks=st.booleans(),
    caches=st.none() | st.builds(Caches, st.integers(1, 3), st.sampled_from([4, 32]), st.sampled_from([64, 2**20])),
    max_padding_overhead=st.sampled_from([0, 100]),
)


def seed_for(x):
    return np.random.default_rng(0).uniform(0.5, 1.5, np.shape(x))


def recorded(program, device):
    """A step as a plan has it: outputs, new values for two inputs, a pause, and the gradients of the inputs."""
    with Tape() as tape:
        inputs = {name: on_device(device, name, values) for name, values in program.inputs.items()}
        results = program.run({name: x.copy() for name, x in inputs.items()})
        for number, result in enumerate(results):
            output(f"y{number}", result)
        new = fitted(results[-1], inputs["a"].shape) if results[-1].size else inputs["b"]
        write_back((inputs["a"], new), (inputs["b"], inputs["a"] - inputs["b"] if len(results) > 1 else inputs["a"]))
        record(Pause())
        seeds = {y.node: as_tensor(seed_for(y)).node for y in results[:1]}
    graph = differentiate(tape.graph(), seeds)
    with Tape(graph) as tape:
        for name, x in inputs.items():
            gradient = Tensor(graph.gradients[x.node]) if x.node in graph.gradients else np.zeros_like(x)
            write_back((on_device(device, f"d{name}", np.full(x.shape, np.nan)), gradient))
    return tape.graph()


def assert_agree(actual, expected, tolerance, where):
    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        bound = tolerance * max(1, np.abs(values).max(initial=0))
        assert np.shape(actual[name]) == values.shape, f"{name} {where}"
        np.testing.assert_allclose(actual[name], values, 0, bound, equal_nan=False, err_msg=f"{name} {where}")


@settings(max_examples=300)
@given(programs())
def test_the_interpreter_gives_numpys_values_and_the_gradients_of_finite_differences(program):
    found = interpret(recorded(program, MetaDevice()), program.inputs)
    expected = {f"y{number}": np.asarray(y) for number, y in enumerate(program.run(program.inputs))}
    assert_agree({name: found[name] for name in expected}, expected, 1e-12, "in the interpreter")

    def objective(point):
        return np.array([np.sum(program.run(point)[0] * seed_for(expected["y0"]))])

    for name, values in program.inputs.items():
        slopes = columns(objective, program.inputs, name, np.random.default_rng(0).permutation(values.size)[:3], 1e-5)
        np.testing.assert_allclose(found[f"d{name}"].flat[slopes.places], slopes.first[:, 0], 1e-6, 1e-6, False)


@settings(max_examples=300)
@given(programs(most_steps=4))
def test_a_derived_curvature_is_that_of_the_squared_jacobian(program):
    with Tape() as tape:
        inputs = {name: on_device(MetaDevice(), name, values) for name, values in program.inputs.items()}
        y = program.run({name: x.copy() for name, x in inputs.items()})[0]
        try:
            (curvature,) = pull_back([y], [as_tensor(seed_for(y))], [inputs["c"]], "curvature")
        except NoCurvature:
            reject()
        output("curvature", np.zeros_like(inputs["c"]) if curvature is None else curvature)
    assume(y.size)
    slopes = columns(lambda point: np.ravel(program.run(point)[0]), program.inputs, "c", np.arange(0, 35, 4), 1e-5)
    found = interpret(tape.graph(), program.inputs)["curvature"].flat[slopes.places]
    np.testing.assert_allclose(found, slopes.first**2 @ np.ravel(seed_for(y)), 1e-6, 1e-6, False)


@settings(max_examples=300)
@given(programs(), DEVICES, st.booleans())
def test_each_pass_keeps_the_meaning_of_a_graph(program, device, folds):
    graph = recorded(program, device)
    expected = interpret(graph, program.inputs)
    assume(folds or all(node.size for node in graph.nodes))
    for name, result in zip(PASSES[:4], run_passes(graph, device, folds=folds), strict=False):
        assert_agree(interpret(result, program.inputs), expected, 1e-10, f"after {name}")


def check_on(device, program):
    graph = recorded(program, device)
    expected, random = interpret(graph, program.inputs), np.random.default_rng(0)
    for rounded in (interpret(graph, program.inputs, random) for _ in range(3)):  # A tie can fall either way.
        assume(all(np.allclose(rounded[name], expected[name], 1e-5, 1e-5) for name in expected))
    found = executed(compile_graph(graph, device))
    arrays = {node.op.name: node.op.array for node in graph.nodes if hasattr(node.op, "array")}
    found |= {name: device.read(arrays[name]) for name in expected.keys() - found.keys()}
    assert_agree(found, expected, 1e-4, f"on {device}")


@settings(max_examples=400)
@given(programs(), DEVICES)
def test_lowering_and_allocation_keep_the_meaning_of_a_graph(program, device):
    check_on(device, program)


@settings(max_examples=25)
@given(programs(most_steps=6), st.integers(1, 3))
def test_the_cpu_agrees_with_the_interpreter(program, threads):
    check_on(open_device("cpu", threads), program)


@settings(max_examples=10)
@given(programs(most_steps=6))
def test_cuda_agrees_with_the_interpreter(program):
    check_on(open_device("cuda"), program)
