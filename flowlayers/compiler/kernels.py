"""The four operations that a back end runs. Every graph is lowered to these, and a CPU joins them into chains."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from flowlayers.compiler.formula import Formula
from flowlayers.compiler.views import Buffer, View


@dataclass(frozen=True)
class Map:
    """outputs[i] = formula(inputs[i]). All views have the same four axes, the last of them best to vectorise."""

    formula: Formula
    constants: tuple[float, ...]
    inputs: tuple[View, ...]
    outputs: tuple[View, ...]

    @property
    def reads(self) -> list[Buffer]:
        return [view.buffer for view in self.inputs]

    @property
    def writes(self) -> list[Buffer]:
        return [view.buffer for view in self.outputs]


@dataclass(frozen=True)
class Reduce(Map):
    """A Map whose results are combined in runs of `chunk` along axis 2; the outputs have one entry there per run."""

    combine: str
    """One of the COMBINATIONS."""
    chunk: int
    is_contiguous: bool = False
    """Whether the values of a run are neighbours in memory."""


COMBINATIONS = {"add": 0.0, "maximum": -math.inf, "add_int": 0.0, "maximum_int": -0.0}
"""What each kind of Reduce starts from, as a float32. The bits of -0.0 are those of the least int32."""


@dataclass(frozen=True, eq=False)
class Matrices:
    """A stack of matrices scattered over a buffer: [g, i, j] is `buffer[stack[g] + rows[i] + columns[j]]`.

    The tables let a convolution's windows be a matrix without being copied into one.
    """

    buffer: Buffer
    stack: np.ndarray
    rows: np.ndarray
    columns: np.ndarray


@dataclass(frozen=True)
class Tail:
    """A formula on each result of a Product, which is its input at `position`.

    Its other inputs are single matrices with a row for each of the result's. Their columns are dense or all the same.
    """

    formula: Formula
    constants: tuple[float, ...]
    position: int
    operands: tuple[Matrices, ...]


@dataclass(frozen=True)
class Product:
    """out[g] = a[g] @ b[g] + bias[g].

    With `splits` over 1 the sum is cut into that many parts, and each goes to its own copy of `out`, the copies
    filling the buffer one after another. The bias goes to the first.

    With `scatter` the product is added to `out`, whose entries may then coincide. It gives (images, taps): the rows
    fall into `images` equal blocks that never meet, and the columns into `taps` equal blocks, each free of repeats.
    """

    a: Matrices
    b: Matrices
    out: Matrices
    bias: View | None = None
    splits: int = 1
    scatter: tuple[int, int] | None = None
    rectify: bool = False
    """Whether negative results become 0."""
    tail: Tail | None = None

    @property
    def reads(self) -> list[Buffer]:
        others: list[View | Matrices] = [
            *([self.bias] if self.bias else []),
            *(self.tail.operands if self.tail else ()),
        ]
        return [self.a.buffer, self.b.buffer, *(each.buffer for each in others)]

    @property
    def writes(self) -> list[Buffer]:
        return [self.out.buffer]


@dataclass(frozen=True)
class Gather:
    """out[n, p, :] is made from x[n, q, :] for the pixels q in `sources[starts[p]:starts[p + 1]]`.

    "sum" adds them times `weights`. "maximum" takes the first largest and notes its q in `choices`. "chosen" adds
    those whose entry in `choices` is p, which is the gradient of "maximum". Views are dense (images, pixels, channels).
    """

    rule: Literal["sum", "maximum", "chosen"]
    x: View
    out: View
    choices: View
    starts: np.ndarray
    sources: np.ndarray
    weights: np.ndarray
    notes_choices: bool = True
    """Without it, nothing reads the choices of a "maximum", and a back end need not write them."""

    @property
    def reads(self) -> list[Buffer]:
        return [self.x.buffer, *([self.choices.buffer] if self.rule == "chosen" else [])]

    @property
    def writes(self) -> list[Buffer]:
        return [self.out.buffer, *([self.choices.buffer] if self.rule == "maximum" else [])]


Operation = Map | Product | Gather


@dataclass(frozen=True)
class HostCall:
    """Python that runs between two operations, such as a message to another rank. It is never dropped or moved."""

    call: Callable[[], None]
    reads: Sequence[Buffer] = ()
    writes: Sequence[Buffer] = ()


@dataclass(frozen=True, eq=False)
class Tile:
    """The operations for the first tile of a Chain. Their buffers have no memory, but stand in for others."""

    operations: tuple[Operation | Chain, ...]
    moving: dict[Buffer, tuple[Buffer, int]]
    """For stand-ins of buffers outside the chain: that buffer, and the words by which each unit lies further on."""
    private: dict[Buffer, int]
    """For the other stand-ins, their place in a thread's part of the workspace."""


@dataclass(frozen=True, eq=False)
class Chain:
    """Does what its `members` do, but a tile at a time. Tile t has the units from `units·t // tiles` on.

    So tiles have one size or two, and `bodies` has a Tile for each, the smaller first.
    """

    members: tuple[Operation, ...]
    units: int
    tiles: int
    bodies: tuple[Tile, ...]
    workspace: Buffer
    """An equal part for each of the `workers`, which are threads."""
    workers: int

    @functools.cached_property
    def reads(self) -> list[Buffer]:
        return list(dict.fromkeys(buffer for buffer, _ in self.bodies[0].moving.values()))

    @functools.cached_property
    def writes(self) -> list[Buffer]:
        written = {buffer for member in self.members for buffer in member.writes}
        return [self.workspace, *(buffer for buffer in self.reads if buffer in written)]


Step = Operation | Chain | HostCall


def flops(operation: Step) -> int:
    """A multiply-add counts as two, and any other step as one."""
    if isinstance(operation, HostCall):
        return 0
    if isinstance(operation, Chain):
        return sum(map(flops, operation.members))
    if isinstance(operation, Product):
        return 2 * len(operation.a.stack) * len(operation.a.rows) * len(operation.b.rows) * len(operation.b.columns)
    if isinstance(operation, Gather):
        return len(operation.sources) * operation.x.shape[0] * operation.x.shape[2]
    steps = len(operation.formula.steps) + isinstance(operation, Reduce) * len(operation.outputs)
    return math.prod(operation.outputs[0].shape) * steps
