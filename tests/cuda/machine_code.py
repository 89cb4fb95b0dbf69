"""Builds kernels as a user's process does, for an sm_80 and an sm_90 card, and reads the machine code that is loaded.

    tests/emulator/run --dry python -m tests.cuda.machine_code [LAYER or OPTIMIZER or "job" or "products"...]

It fails for float64 arithmetic, for local memory, which is also where registers spill to, and for a product whose
registers or inner loop miss the figures below.
"""

import collections
import itertools
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile

import numpy as np
from cuda.pathfinder import find_nvidia_binary_utility
from hypothesis import Phase, given, settings

import flowlayers as fl
from flowlayers.backends.cuda import compiling, product, tiling
from flowlayers.backends.opening import open_device
from flowlayers.layers.layer import as_list
from flowlayers.optim.optimizers import Optimizer
from tests.layers.cases import CASES

OPTIMIZERS = [name for name in fl.optim.__all__ if Optimizer in getattr(fl.optim, name).__mro__[1:]]
CARDS = ("8.0", "9.0")
MOST_REGISTERS = 128
LEAST_SHARE = 0.75
"""Of FFMA among the instructions of a float32 product's inner loop."""


def build_layer(name, device):
    @settings(max_examples=2, derandomize=True, database=None, deadline=None, phases=[Phase.generate])
    @given(CASES[name])
    def build(case):
        layer, inputs, options = case
        batch = {f"x{k}": x for k, x in enumerate(inputs)}
        net = fl.Net(*as_list(layer(*(fl.Input(key, x.shape[1:], batch_size=len(x)) for key, x in batch.items()))))
        shapes = net.shapes({key: x.shape for key, x in batch.items()})
        seeds = {key: np.ones(shapes[key]) for key in net.outputs}
        fl.Model(net, device=device).dump(batch, seeds, phase=options.get("phase", "train"))

    build()


def build_steps(net, device, optimizer, algorithm=None):
    model = fl.Model(net, device=device, algorithm=algorithm)
    batch = device.uploader({"x"}, 1)({"x": np.ones((4, 3, 6, 6), np.uint8), "label": np.zeros(4)})
    model.learn(batch)
    model.learn(batch)
    model.update(optimizer)


def build_products(device):
    """Every float32 form, and the tensor cores' forms that read both factors alike."""
    floats, table = np.zeros(1, np.float32), np.zeros(1, np.int32)
    arguments = (*[product.Tables(floats, table, table, table)] * 3, floats, product.Settings(*[0] * 10))
    accesses = [product.Access(along_sum, width) for along_sum in (True, False) for width in (4, 1)]
    for tile, a, b, tf32 in itertools.product(tiling.TILES, accesses, accesses, (False, True)):
        if tile.suits(a.width, b.width) and (a == b or not tf32):
            with device.card:
                launch = compiling.Launch(product.kernel_for(tile, a, b, tf32), 1, arguments)
                compiling.function_for(device.card, launch)


def build(name, device):
    layers, x = fl.layers, fl.Input("x", (3, 6, 6))
    if name in CASES:
        build_layer(name, device)
    elif name in OPTIMIZERS:
        net = fl.Net(layers.SumLoss()(layers.InnerProduct(3, weight=fl.Parameter(norm_limit=1))(x)))
        build_steps(net, device, getattr(fl.optim, name)(0.1, clip_norm=1, l1_decay=0.1))
    elif name == "products":
        build_products(device)
    else:  # What only a whole job has: fused layers and sampling.
        y = layers.ReLU()(layers.Add()(x, layers.BatchNorm()(layers.Convolution(3, 3, pad=1)(x))))
        net = fl.Net(layers.SoftmaxLoss()(layers.InnerProduct(3)(layers.Dropout()(y)), fl.Input("label")))
        build_steps(net, device, fl.optim.SGD(0.1, 0.9))
        for gaussian in (False, True):
            rbm = fl.Net(layers.RBM(3, gaussian)(x))
            build_steps(rbm, device, fl.optim.SGD(0.1), fl.optim.ContrastiveDivergence(1, True))


def disassemble(cubin):
    """The count of each instruction in the kernel and in each of its loops, and the number of registers."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        text = subprocess.check_output([find_nvidia_binary_utility("nvdisasm"), file.name], text=True)
    names, labels, loops = [], {}, []
    for label, name, rest in re.findall(r"(?m)^(\.L_x_\d+):|\*/ +(?:@!?\w+ +)?([A-Z][\w.]*)(.*);", text):
        if label:
            labels[label] = len(names)
            continue
        names.append(name)
        target = re.search(r"\.L_x_\d+", rest)
        if name.startswith("BRA") and target and target[0] in labels:
            loops.append(collections.Counter(each.split(".")[0] for each in names[labels[target[0]] :]))
    registers = re.search(r"EIATTR_REGCOUNT(?s:.*?)index@.*\n.*\.word\s+(0x\w+)", text)
    return collections.Counter(names), loops, int(registers[1], 16)


def check_card(number, names):
    """For each kernel: its description, its registers, its inner loop's share of FFMA if it has one, and its faults."""
    cubins, load = {}, compiling.machine_code

    def noting(kernel, *arguments):
        cubins[kernel] = load(kernel, *arguments)
        return cubins[kernel]

    compiling.machine_code = noting
    for name in names:
        build(name, open_device(f"cuda:{number}"))
    found = []
    for kernel, cubin in cubins.items():
        counts, loops, registers = disassemble(cubin)
        is_product, share = kernel.make is product.product_kernel, None
        if is_product and not kernel.settings[-1]:
            share = max(loops, key=lambda loop: loop["FFMA"])
            share = share["FFMA"] / share.total()
        checks = {
            "float64": any(re.match(r"D(ADD|MUL|FMA|SETP)|.*\.F64", name) for name in counts),
            "local memory or spills": any(name.startswith(("LDL", "STL")) for name in counts),
            f"{registers} registers": is_product and registers > MOST_REGISTERS,
            f"an inner loop of {share or 0:.0%} FFMA": share is not None and share < LEAST_SHARE,
            "no tensor cores": is_product and kernel.settings[-1] and "HMMA" not in " ".join(counts),
        }
        title = f"{kernel.make.__name__} {kernel.settings} for {CARDS[number]}"
        found.append(
            (kernel.make.__name__, registers, share, [f"{title}: {k}" for k, failed in checks.items() if failed])
        )
    return found


def main(names):
    os.environ["EMULATOR_CARDS"] = ",".join(CARDS)
    with multiprocessing.get_context("spawn").Pool(len(CARDS), maxtasksperchild=1) as pool:
        tasks = [(number, names or [*CASES, *OPTIMIZERS, "job", "products"]) for number in range(len(CARDS))]
        results = pool.starmap(check_card, tasks, chunksize=1)
    for card, found in zip(CARDS, results, strict=True):
        for kind in sorted({each[0] for each in found}):
            _, registers, shares, _ = zip(*(each for each in found if each[0] == kind), strict=True)
            shares = [share for share in shares if share]
            loop = f", {min(shares):.1%} to {max(shares):.1%} FFMA in the inner loop" if shares else ""
            print(f"{card}: {len(registers)} forms of {kind}, at most {max(registers)} registers{loop}")
    sys.exit("\n".join(fault for found in results for each in found for fault in each[-1]) or None)


if __name__ == "__main__":
    main(sys.argv[1:])
