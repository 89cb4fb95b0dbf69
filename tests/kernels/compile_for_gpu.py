"""Compiles to PTX the kernels of every layer and optimizer. A script, since the tests' process is the simulator's."""

import json
import re
import sys
from types import SimpleNamespace

import numpy as np
from hypothesis import Phase, given, settings
from numba import cuda
from numba.cuda import dispatcher
from numba.cuda.typing.typeof import typeof

import flowlayers as fl
from flowlayers.kernels.cpu.device import Cpu
from flowlayers.kernels.cuda.launches import GPU, Storage, launches
from flowlayers.net.algorithms import BackPropagation
from flowlayers.net.node import as_list
from flowlayers.net.plan import Plan, Request
from flowlayers.net.store import Store
from flowlayers.training.updating import Update
from tests.layers.cases import CASES


class Collector(Cpu):
    """Holds host memory, and notes the launches that a GPU would be given."""

    suits_winograd = False

    def __init__(self):
        super().__init__(1)
        self.kernels = {}

    def bind(self, operations):
        for launch in (launch for operation in operations for launch in launches(operation, GPU)):
            self.kernels.setdefault(launch.kernel, tuple(typeof(on_host(each)) for each in launch.arguments))


def on_host(argument):
    if isinstance(argument, tuple):
        return tuple(map(on_host, argument))
    return np.empty(2, np.float32) if isinstance(argument, Storage) else argument


def collect(device, name):
    @settings(max_examples=2, derandomize=True, database=None, deadline=None, phases=[Phase.generate])
    @given(CASES[name])
    def record(case):
        layer, inputs, options = case
        net = fl.Net(
            *as_list(layer(*(fl.Input(f"x{k}", x.shape[1:], batch_size=len(x)) for k, x in enumerate(inputs))))
        )
        shapes = tuple((f"x{k}", x.shape) for k, x in enumerate(inputs))
        request = Request(options.get("phase", "train"), shapes, reverse="backward", seeds=net.outputs, inspect=True)
        Plan(Store(net, device), request, BackPropagation(), fuse=True).link()

    record()


def main(names):
    device = Collector()
    for name in names:
        if name in CASES:
            collect(device, name)
        else:
            net = fl.Net(fl.layers.InnerProduct(3, name="fc")(fl.Input("x", (4,))))
            Update(Store(net, device), getattr(fl.optim, name)(0.1, clip_norm=1), ["fc.weight"])
    found = []
    for number, (kernel, signature) in enumerate(device.kernels.items()):
        capability = [(8, 0), (9, 0)][number % 2]
        # A device function asks the driver which GPU it is for.
        dispatcher.get_current_device = lambda capability=capability: SimpleNamespace(compute_capability=capability)
        ptx, _ = cuda.compile(kernel.py_func, signature, device=False, abi="numba", cc=capability, output="ptx")
        found.append(
            {
                "kernel": kernel.py_func.__name__,
                "entries": ptx.count(".entry"),
                "doubles": len(re.findall(r"\.f64", ptx)),
                "local": ptx.count(".local"),
            }
        )
    print(json.dumps(found))


if __name__ == "__main__":
    main(sys.argv[1:])
