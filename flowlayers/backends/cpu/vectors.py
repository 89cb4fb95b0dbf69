"""The host's vector registers, and loads and stores of them."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator

from llvmlite import binding, ir
from numba import config
from numba.core import cgutils

from flowlayers.backends.llvm import FLOAT, INT, Emitter

CPU_NAME = config.CPU_NAME if config.CPU_NAME is not None else binding.get_host_cpu_name()
FEATURES = config.CPU_FEATURES if config.CPU_FEATURES is not None else binding.get_host_cpu_features().flatten()
X86 = binding.get_process_triple().startswith("x86_64")
LANES = 16 if "+avx512f" in FEATURES.split(",") else 8 if "+avx" in FEATURES.split(",") else 4
REGISTERS = 16 if X86 and LANES < 16 else 32
if "FLOWLAYERS_TEST_VECTORS" in os.environ:
    # The tests take another processor's tiles, as "lanes,registers". LLVM fits any vector to the registers at hand.
    LANES, REGISTERS = map(int, os.environ["FLOWLAYERS_TEST_VECTORS"].split(","))

INDEX = ir.IntType(64)
FLOATS, TABLE = FLOAT.as_pointer(), INT.as_pointer()


class Vectors(Emitter):
    """Emits vector code. Where a method takes `count`, only that many lanes touch memory; None means all."""

    lanes: int

    def __init__(self, builder: ir.IRBuilder, lanes: int = LANES) -> None:
        super().__init__(builder, lanes)

    def at(self, pointer: ir.Value, *offsets: ir.Value | int) -> ir.Value:
        for offset in offsets:
            pointer = self.builder.gep(pointer, [INDEX(offset) if isinstance(offset, int) else offset])
        return pointer

    def entry(self, table: ir.Value, index: ir.Value) -> ir.Value:
        """An int32 from a table, widened for use in an address."""
        return self.builder.sext(self.builder.load(self.at(table, index)), INDEX)

    def words(self, words: ir.Value) -> Iterator[ir.Value]:
        """A kernel's arguments, one after another."""
        while True:
            yield self.builder.load(words)
            words = self.at(words, 1)

    def as_float(self, word: ir.Value) -> ir.Value:
        return self.builder.bitcast(self.builder.trunc(word, INT), FLOAT)

    def splat(self, scalar: ir.Value) -> ir.Value:
        empty = ir.Constant(ir.VectorType(scalar.type, self.lanes), ir.Undefined)
        return self.builder.shuffle_vector(self.builder.insert_element(empty, scalar, INT(0)), empty, self.literal(0))

    def load(self, pointer: ir.Value, count: ir.Value | None = None) -> ir.Value:
        pointer = self.builder.bitcast(pointer, self.floats.as_pointer())
        if count is None:
            return self.builder.load(pointer, align=4)
        name = f"llvm.masked.load.v{self.lanes}f32.p0"
        return self.call(name, self.floats, pointer, INT(4), self.mask(count), self.literal(0.0))

    def store(self, pointer: ir.Value, value: ir.Value, count: ir.Value | None = None) -> None:
        """`value` may be a vector of any length if there is no `count`."""
        pointer = self.builder.bitcast(pointer, value.type.as_pointer())
        if count is None:
            self.builder.store(value, pointer, align=4)
        else:
            name = f"llvm.masked.store.v{self.lanes}f32.p0"
            self.call(name, ir.VoidType(), value, pointer, INT(4), self.mask(count))

    def pick(self, value: ir.Value, lanes: range | list[int]) -> ir.Value:
        return self.builder.shuffle_vector(value, value, ir.Constant(ir.VectorType(INT, len(lanes)), list(lanes)))

    def interleaved(self, a: ir.Value, b: ir.Value) -> list[ir.Value]:
        """a[0], b[0], a[1], b[1] and so on, as two vectors."""
        order = [lane // 2 + lane % 2 * self.lanes for lane in range(2 * self.lanes)]
        halves = order[: self.lanes], order[self.lanes :]
        return [self.builder.shuffle_vector(a, b, ir.Constant(self.ints, half)) for half in halves]

    def collect(self, pointers: list[ir.Value]) -> ir.Value:
        value = self.literal(0.0)
        for lane, pointer in enumerate(pointers):
            value = self.builder.insert_element(value, self.builder.load(pointer), INT(lane))
        return value

    def load_strided(self, pointer: ir.Value, stride: ir.Value, count: ir.Value | None) -> ir.Value:
        return self.collect([self._lane(pointer, stride, lane, count) for lane in range(self.lanes)])

    def store_strided(self, pointer: ir.Value, stride: ir.Value, value: ir.Value, count: ir.Value | None) -> None:
        # Lanes past `count` land on the last real one, so that one is written after them.
        for lane in reversed(range(self.lanes)):
            self.builder.store(self.builder.extract_element(value, INT(lane)), self._lane(pointer, stride, lane, count))

    def fold(self, combine: str, value: ir.Value) -> ir.Value:
        """Combines the lanes of a vector, pair by pair, into one float."""
        lanes = self.lanes
        while (lanes := lanes // 2) >= 1:
            halves = self.pick(value, range(lanes)), self.pick(value, range(lanes, 2 * lanes))
            value = Vectors(self.builder, lanes).primitive(combine, *halves)
        return self.builder.extract_element(value, INT(0))

    @contextlib.contextmanager
    def loop(self, start: ir.Value, stop: ir.Value, step: ir.Value | int = 1) -> Iterator[ir.Value]:
        step = INDEX(step) if isinstance(step, int) else step
        with cgutils.for_range_slice(self.builder, start, stop, step) as (index, _):
            yield index

    def sweep(
        self, start: ir.Value, stop: ir.Value, body: Callable[[Vectors, ir.Value, ir.Value | None], None], wide: int = 1
    ) -> None:
        """Emits `body(vectors, column, count)` from `start` to `stop`.

        It takes `wide` vectors at a time, whose steps then overlap in the processor, then one, and then what is left.
        """
        builder = self.builder
        for lanes in sorted({wide * self.lanes, min(wide, 2) * self.lanes, self.lanes}, reverse=True):
            whole = builder.sub(stop, builder.and_(builder.sub(stop, start), INDEX(lanes - 1)))
            with self.loop(start, whole, lanes) as column:
                body(Vectors(builder, lanes), column, None)
            start = whole
        with builder.if_then(builder.icmp_signed("!=", start, stop)):
            body(self, start, builder.sub(stop, start))

    def variable(self, value: ir.Value) -> ir.Value:
        """A place to load from and store to, which ends up in a register."""
        return cgutils.alloca_once_value(self.builder, value)

    def least(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return self.builder.select(self.builder.icmp_signed("<", a, b), a, b)

    def mask(self, count: ir.Value) -> ir.Value:
        lanes = ir.Constant(self.ints, list(range(self.lanes)))
        return self.builder.icmp_signed("<", lanes, self.splat(self.builder.trunc(count, INT)))

    def relu(self, x: ir.Value) -> ir.Value:
        """One instruction on x86. NaN passes, and so does -0."""
        return self.where(self.primitive("less", x, 0.0), 0.0, x)

    def maximum(self, a: ir.Value, b: ir.Value) -> ir.Value:
        """NaN wins. The inner choice is one instruction on x86, and a constant b is tested outside the loop."""
        return self.where(self.primitive("not_equal", b, b), b, self.where(self.primitive("less", a, b), b, a))

    def minimum(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return self.where(self.primitive("not_equal", b, b), b, self.where(self.primitive("less", b, a), b, a))

    def _lane(self, pointer: ir.Value, stride: ir.Value, lane: int, count: ir.Value | None) -> ir.Value:
        index = INDEX(lane) if count is None else self.least(INDEX(lane), self.builder.sub(count, INDEX(1)))
        return self.at(pointer, self.builder.mul(index, stride))
