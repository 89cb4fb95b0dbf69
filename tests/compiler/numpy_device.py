"""The four operations in NumPy. Nothing is compiled, so the last passes can be tried on many graphs."""

import numpy as np

from flowlayers.compiler.device import HostMemory
from flowlayers.compiler.kernels import Chain, Gather, Product, Reduce
from flowlayers.tensor.elementwise import FUNCTIONS

STEPS = {name: function.meaning for name, function in FUNCTIONS.items()} | {
    "integer": np.int32,
    "to_float": lambda x: np.asarray(x).astype(np.float32),
    "from_word": lambda x: x.view(np.int32),
    "to_word": lambda x: np.asarray(x, np.int32).view(np.float32),
}


class NumpyDevice(HostMemory):
    """`splits`, `run` and `panel` say how products, sums and weights are cut. Other keywords set a device's traits."""

    def __init__(self, splits=1, run=4, panel=None, **traits):
        self._splits, self._run, self._panel = splits, run, panel
        vars(self).update(traits)

    def allocate(self, size, fill):
        return np.full(size, fill, np.float32)

    def depth_splits(self, stack, rows, columns, depth):
        return min(self._splits, depth)

    def run_length(self, length, columns):
        return self._run

    def panel_width(self, columns):
        return self._panel and min(self._panel, columns)

    def bind(self, operations):
        def run():
            with np.errstate(all="ignore"):
                execute(operations)

        return run


def execute(operations):
    for operation in operations:
        {Product: product, Gather: gather, Chain: chain}.get(type(operation), elementwise)(operation)


def chain(operation):
    """The last tile runs first, and each finds NaN in its workspace. A stand-in ends where its tile does."""
    units, tiles, part = operation.units, operation.tiles, operation.workspace.size // operation.workers
    for number in reversed(range(tiles)):
        first, last = units * number // tiles, units * (number + 1) // tiles
        tile = operation.bodies[last - first - units // tiles]
        workspace = operation.workspace.storage[number % operation.workers * part :][:part]
        workspace.fill(np.nan)
        for stand_in, (buffer, step) in tile.moving.items():
            stand_in.storage = buffer.storage[first * step :][: stand_in.size]
        for stand_in, start in tile.private.items():
            stand_in.storage = workspace[start:][: stand_in.size]
        execute(tile.operations)


def places(view):
    return view.offset + view.offsets(range(len(view.shape))).reshape(view.shape)


def elementwise(operation):
    """All is read before anything is written, so an output must not overlap an input except element for element."""
    reads = [(view.buffer.storage, places(view)) for view in operation.inputs]
    arguments = [storage[at] for storage, at in reads] + list(np.float32(operation.constants))
    results = operation.formula.evaluate(arguments, lambda name, *values: STEPS[name](*values))
    for view, result in zip(operation.outputs, results, strict=True):
        result, at = np.broadcast_to(np.asarray(result, np.float32), view.shape), places(view)
        if isinstance(operation, Reduce):
            function, _, whole = operation.combine.partition("_")
            starts = range(0, view.shape[2], operation.chunk)
            terms = result.copy().view(np.int32) if whole else result
            result = getattr(np, function).reduceat(terms, starts, 2, terms.dtype).view(np.float32)
            at = at[:, :, : len(starts)]
        written = view.buffer.storage.ctypes.data + 4 * at.astype(np.int64)
        for storage, read in reads:
            read = storage.ctypes.data + 4 * read.astype(np.int64)
            assert np.array_equal(read, written) or not np.isin(read, written).any(), "a kernel races with itself"
        view.buffer.storage[at] = result


def product(operation):
    a, b, out = (
        m.stack[:, None, None] + m.rows[:, None] + m.columns for m in (operation.a, operation.b, operation.out)
    )
    a, b, target = operation.a.buffer.storage[a], operation.b.buffer.storage[b], operation.out.buffer.storage
    for split, terms in enumerate(np.array_split(np.arange(a.shape[2]), operation.splits)):
        result = a[:, :, terms] @ b[:, terms]
        if operation.bias and split == 0:
            result += operation.bias.over(operation.bias.buffer.storage).reshape(len(result), 1, -1)
        if operation.scatter:
            np.add.at(target, out, result)
        else:
            start = split * operation.out.buffer.size // operation.splits
            result = np.maximum(result, 0) if operation.rectify else result
            target[start + out] = with_tail(operation.tail, result) if operation.tail else result


def with_tail(tail, result):
    """The channels of a depthwise product are the stack of its result, but the columns of the tail's operands."""
    operands = [m.buffer.storage[m.stack[:, None, None] + m.rows[:, None] + m.columns] for m in tail.operands]
    arguments = [x.T if len(result) > 1 else x for x in operands]
    arguments.insert(tail.position, result)
    return tail.formula.evaluate([*arguments, *np.float32(tail.constants)], lambda name, *x: STEPS[name](*x))[0]


def gather(operation):
    x, out, choices = (view.over(view.buffer.storage) for view in (operation.x, operation.out, operation.choices))
    for pixel in range(out.shape[1]):
        entries = slice(operation.starts[pixel], operation.starts[pixel + 1])
        sources = operation.sources[entries]
        if operation.rule == "sum":
            out[:, pixel] = (x[:, sources] * operation.weights[entries, None]).sum(1)
        elif operation.rule == "chosen":
            out[:, pixel] = np.where(choices[:, sources] == pixel, x[:, sources], 0).sum(1)
        else:
            out[:, pixel] = x[:, sources].max(1)
            choices[:, pixel] = sources[x[:, sources].argmax(1)] if operation.notes_choices else np.nan
