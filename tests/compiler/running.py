import numpy as np

from flowlayers.backends.opening import open_device
from flowlayers.compiler.passes import compile_graph
from flowlayers.tensor.graph import Tape
from flowlayers.tensor.shapes import FLOAT, INT
from flowlayers.tensor.tensor import output, placeholder


def on_device(device, name, values):
    """A graph's input that holds `values`: as int32 if they are that, and otherwise as floats."""
    values = np.asarray(values)
    view = device.array(values.shape, dtype=INT if values.dtype == INT else FLOAT)
    device.write(view, values)
    return placeholder(name, values.shape, view.dtype, view)


def executed(allocation):
    """The outputs of one run, by name."""
    for stage in allocation.link():
        stage()
    read = allocation.program.device.read
    return {
        name: read(view) if all(view.shape) else np.empty(view.shape)
        for name, view in allocation.program.outputs.items()
    }


def run(function, *arrays, device="cpu", threads=None):
    """Records `function` on tensors, runs it, and returns its results as arrays."""
    device = open_device(device, threads)
    with Tape() as tape:
        results = function(*(on_device(device, "", x) for x in arrays))
        for number, result in enumerate(results if isinstance(results, tuple) else [results]):
            output(str(number), result)
    values = tuple(executed(compile_graph(tape.graph(), device)).values())
    return values if isinstance(results, tuple) else values[0]
