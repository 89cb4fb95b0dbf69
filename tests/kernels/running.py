from flowlayers.kernels.device import open_device
from flowlayers.kernels.linking import Layout
from flowlayers.kernels.program import Program


def run(function, *arrays, device="cpu", threads=None):
    """Records `function` on tensors, runs it, and returns its results as arrays."""
    program = Program(open_device(device, threads))
    results = function(*map(program.constant, arrays))
    views = [result.stored() for result in (results if isinstance(results, tuple) else [results])]
    Layout(program, views).link()[0]()
    values = tuple(map(program.device.read, views))
    return values if isinstance(results, tuple) else values[0]
