"""Compiles the kernels of layers and optimizers to PTX for two generations of GPU, and assembles them.

    python -m tests.kernels.compile_for_gpu [LAYER or OPTIMIZER or "job"...]

It fails for float64 arithmetic, local memory or spilled registers. It is a script because it cannot share a process
with the simulator.
"""

import multiprocessing
import re
import sys
from types import SimpleNamespace

import numpy as np
from cuda.core import Linker, LinkerOptions, ObjectCode
from hypothesis import Phase, given, settings
from numba import cuda
from numba.cuda import dispatcher
from numba.cuda.typing.typeof import typeof

import flowlayers as fl
from flowlayers.kernels.cpu.device import Cpu
from flowlayers.kernels.cuda import copying
from flowlayers.kernels.cuda.launches import GPU, Storage, depth_splits, launches
from flowlayers.net.node import as_list
from flowlayers.threads import available_cpus
from flowlayers.training.optimizers import Optimizer
from tests.layers.cases import CASES

OPTIMIZERS = [name for name in fl.optim.__all__ if issubclass(getattr(fl.optim, name), Optimizer)]
FLOATS = np.empty(2, np.float32)
KERNELS = []
"""(kernel, the types of its arguments). Forked workers inherit it, since kernels cannot be pickled."""


class Collector(Cpu):
    """Holds host memory, and notes the launches that a GPU would be given without running them."""

    suits_winograd = False

    def allocate(self, size, fill):
        return super().allocate(size, 0)

    def depth_splits(self, *sizes):
        return depth_splits(*sizes, GPU)

    def bind(self, operations):
        for launch in (launch for operation in operations for launch in launches(operation, GPU)):
            note(launch.kernel, *launch.arguments)
        return lambda: None


def note(kernel, *arguments):
    def on_host(argument):
        if isinstance(argument, tuple):
            return tuple(map(on_host, argument))
        return FLOATS if isinstance(argument, Storage) else argument

    if (entry := (kernel, tuple(typeof(on_host(each)) for each in arguments))) not in KERNELS:
        KERNELS.append(entry)


def collect_layer(name):
    @settings(max_examples=6, derandomize=True, database=None, deadline=None, phases=[Phase.generate])
    @given(CASES[name])
    def record(case):
        layer, inputs, options = case
        batch = {f"x{k}": x for k, x in enumerate(inputs)}
        net = fl.Net(*as_list(layer(*(fl.Input(key, x.shape[1:], batch_size=len(x)) for key, x in batch.items()))))
        shapes = net.shapes({key: x.shape for key, x in batch.items()})
        seeds = {key: np.ones(shapes[key]) for key in net.outputs}
        for curvature in (False, True):
            fl.Model(net, device=Collector()).dump(
                batch, seeds, phase=options.get("phase", "train"), curvature=curvature
            )

    record()


def collect_steps(net, batch, optimizer, algorithm=None):
    model = fl.Model(net, device=Collector(), algorithm=algorithm)
    model.learn(batch)
    model.learn(batch)
    model.update(optimizer)


def collect(name):
    layers, x = fl.layers, fl.Input("x", (3, 6, 6))
    batch = {"x": np.ones((4, 3, 6, 6)), "label": np.zeros(4)}
    if name in CASES:
        collect_layer(name)
    elif name in OPTIMIZERS:
        net = fl.Net(layers.SumLoss()(layers.InnerProduct(3, weight=fl.Parameter(norm_limit=1))(x)))
        collect_steps(net, batch, getattr(fl.optim, name)(0.1, clip_norm=1, l1_decay=0.1))
    else:  # What only a whole job has: fused layers, sampling, and uploads.
        y = layers.ReLU()(layers.Add()(x, layers.BatchNorm()(layers.Convolution(3, 3, pad=1)(x))))
        net = fl.Net(layers.SoftmaxLoss()(layers.InnerProduct(3)(layers.Dropout()(y)), fl.Input("label")))
        collect_steps(net, batch, fl.optim.SGD(0.1, 0.9))
        for gaussian in (False, True):
            collect_steps(
                fl.Net(layers.RBM(3, gaussian)(x)), batch, fl.optim.SGD(0.1), fl.optim.ContrastiveDivergence(1, True)
            )
        note(copying.poke, FLOATS, (np.float32(0),) * 4)
        for source in (FLOATS, np.empty(2, np.uint8)):
            note(copying.widen, source, FLOATS)


def faults_of(number):
    kernel, signature = KERNELS[number]
    faults = []
    for major in (8, 9):
        # A device function asks the driver which GPU it is for.
        dispatcher.get_current_device = lambda major=major: SimpleNamespace(compute_capability=(major, 0))
        ptx, _ = cuda.compile(kernel.py_func, signature, device=False, abi="numba", cc=(major, 0), output="ptx")
        linker = Linker(
            ObjectCode.from_ptx(ptx.encode()), options=LinkerOptions(arch=f"sm_{major}0", ptxas_options="-v")
        )
        linker.link("cubin")
        memory = re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", linker.get_info_log())
        checks = {
            "no kernel": ".entry" not in ptx,
            "no report from the assembler": not memory,
            "float64": ".f64" in ptx,
            "local memory or spills": any(map(int, memory)),
        }
        faults += [
            f"{kernel.py_func.__name__} {number}, sm_{major}0: {name}" for name, found in checks.items() if found
        ]
    return faults


def main(names):
    for name in names or [*CASES, *OPTIMIZERS, "job"]:
        collect(name)
    with multiprocessing.get_context("fork").Pool(available_cpus()) as pool:
        faults = [fault for found in pool.imap(faults_of, range(len(KERNELS))) for fault in found]
    kinds = ", ".join(sorted({kernel.py_func.__name__ for kernel, _ in KERNELS}))
    print(f"{len(KERNELS)} kernels ({kinds}) compiled and assembled for sm_80 and sm_90, with {len(faults)} faults")
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main(sys.argv[1:])
