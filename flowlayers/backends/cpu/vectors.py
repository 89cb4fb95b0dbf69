"""The host's vector registers, and loads and stores of them."""

from __future__ import annotations

from collections.abc import Callable

from llvmlite import binding, ir
from numba import config
from numba.core import cgutils

from flowlayers.backends.llvm import INT, Emitter

_features = config.CPU_FEATURES if config.CPU_FEATURES is not None else binding.get_host_cpu_features().flatten()
X86 = binding.get_process_triple().startswith("x86_64")
LANES = 16 if "+avx512f" in _features.split(",") else 8 if "+avx" in _features.split(",") else 4
REGISTERS = 16 if X86 and LANES < 16 else 32

INDEX = ir.IntType(64)


class Vectors(Emitter):
    """Emits vector code. Where a method takes `count`, only that many lanes touch memory; None means all."""

    def __init__(self, builder: ir.IRBuilder) -> None:
        super().__init__(builder, LANES)

    def at(self, pointer: ir.Value, *offsets: ir.Value | int) -> ir.Value:
        for offset in offsets:
            pointer = self.builder.gep(pointer, [INDEX(offset) if isinstance(offset, int) else offset])
        return pointer

    def entry(self, table: ir.Value, index: ir.Value) -> ir.Value:
        """An int32 from a table, widened for use in an address."""
        return self.builder.sext(self.builder.load(self.at(table, index)), INDEX)

    def splat(self, scalar: ir.Value) -> ir.Value:
        empty = ir.Constant(ir.VectorType(scalar.type, LANES), ir.Undefined)
        return self.builder.shuffle_vector(self.builder.insert_element(empty, scalar, INT(0)), empty, self.literal(0))

    def load(self, pointer: ir.Value, count: ir.Value | None = None) -> ir.Value:
        pointer = self.builder.bitcast(pointer, self.floats.as_pointer())
        if count is None:
            return self.builder.load(pointer, align=4)
        name = f"llvm.masked.load.v{LANES}f32.p0"
        return self.call(name, self.floats, pointer, INT(4), self._mask(count), self.literal(0.0))

    def store(self, pointer: ir.Value, value: ir.Value, count: ir.Value | None = None) -> None:
        pointer = self.builder.bitcast(pointer, self.floats.as_pointer())
        if count is None:
            self.builder.store(value, pointer, align=4)
        else:
            self.call(f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), value, pointer, INT(4), self._mask(count))

    def collect(self, pointers: list[ir.Value]) -> ir.Value:
        value = self.literal(0.0)
        for lane, pointer in enumerate(pointers):
            value = self.builder.insert_element(value, self.builder.load(pointer), INT(lane))
        return value

    def load_strided(self, pointer: ir.Value, stride: ir.Value, count: ir.Value | None) -> ir.Value:
        return self.collect([self._lane(pointer, stride, lane, count) for lane in range(LANES)])

    def store_strided(self, pointer: ir.Value, stride: ir.Value, value: ir.Value, count: ir.Value | None) -> None:
        # Lanes past `count` land on the last real one, so that one is written after them.
        for lane in reversed(range(LANES)):
            self.builder.store(self.builder.extract_element(value, INT(lane)), self._lane(pointer, stride, lane, count))

    def sweep(self, start: ir.Value, stop: ir.Value, body: Callable[[ir.Value, ir.Value | None], None]) -> None:
        """Emits `body(column, count)` for whole vectors from `start` to `stop`, and again for what is left over."""
        builder = self.builder
        left_over = builder.and_(builder.sub(stop, start), INDEX(LANES - 1))
        whole = builder.sub(stop, left_over)
        with cgutils.for_range_slice(builder, start, whole, INDEX(LANES)) as (column, _):
            body(column, None)
        with builder.if_then(builder.icmp_signed("!=", left_over, INDEX(0))):
            body(whole, left_over)

    def variable(self, value: ir.Value) -> ir.Value:
        """A place to load from and store to, which ends up in a register."""
        return cgutils.alloca_once_value(self.builder, value)

    def least(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return self.builder.select(self.builder.icmp_signed("<", a, b), a, b)

    def _mask(self, count: ir.Value) -> ir.Value:
        lanes = ir.Constant(self.ints, list(range(LANES)))
        return self.builder.icmp_signed("<", lanes, self.splat(self.builder.trunc(count, INT)))

    def _lane(self, pointer: ir.Value, stride: ir.Value, lane: int, count: ir.Value | None) -> ir.Value:
        index = INDEX(lane) if count is None else self.least(INDEX(lane), self.builder.sub(count, INDEX(1)))
        return self.at(pointer, self.builder.mul(index, stride))
