from flowlayers.backends.opening import open_device
from flowlayers.compiler.allocate import Layout
from flowlayers.compiler.program import Program


def run(function, *arrays, device="cpu", threads=None):
    """Records `function` on tensors, runs it, and returns its results as arrays."""
    program = Program(open_device(device, threads))
    results = function(*map(program.constant, arrays))
    views = [result.stored() for result in (results if isinstance(results, tuple) else [results])]
    Layout(program, views).link()[0]()
    values = tuple(map(program.device.read, views))
    return values if isinstance(results, tuple) else values[0]
