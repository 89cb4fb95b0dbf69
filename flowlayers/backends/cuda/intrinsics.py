"""What kernels need and Numba's CUDA target lacks: 16-byte copies, tensor cores, and formulas.

A quad is four neighbouring values, the first of them at an address that 16 divides. Where a function takes `memory`,
that is a pointer, or a local or shared array.
"""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import cuda
from numba.cuda import types
from numba.cuda.extending import intrinsic
from numpy import float32

from flowlayers.backends.llvm import FLOAT, INT, Emitter
from flowlayers.compiler.formula import Formula

WARP = 32
GLOBAL_SPACE = 1

inlined = cuda.jit(device=True, forceinline=True, debug=False, opt=True)
"""Marks a function that kernels call. Once it is inlined, the local arrays that it is handed can be registers."""


def _element(context: Any, builder: Any, kind: Any, memory: Any, index: Any) -> Any:
    start = memory if isinstance(kind, types.CPointer) else context.make_array(kind)(context, builder, memory).data
    return builder.gep(start, [index])


@intrinsic
def copy_quad(_: Any, target: Any, to: Any, source: Any, at: Any) -> Any:
    """target[to : to + 4] = source[at : at + 4], as one load and one store."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        quad = ir.VectorType(context.get_value_type(source.dtype), 4).as_pointer()
        loaded = builder.load(builder.bitcast(_element(context, builder, source, *values[2:]), quad), align=16)
        builder.store(loaded, builder.bitcast(_element(context, builder, target, *values[:2]), quad), align=16)

    return types.void(target, types.int64, source, types.int64), emit


@intrinsic
def value_at(_: Any, memory: Any, index: Any) -> Any:
    """memory[index], without the instructions that Numba spends on letting an index be negative."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_element(context, builder, memory, *values))

    return memory.dtype(memory, types.int64), emit


@intrinsic
def set_value(_: Any, memory: Any, index: Any, value: Any) -> Any:
    """memory[index] = value, likewise."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[2], _element(context, builder, memory, *values[:2]))

    return types.void(memory, types.int64, memory.dtype), emit


@intrinsic
def pointer_in(_: Any, table: Any, index: Any) -> Any:
    """The floats whose address in global memory stands in table[index : index + 2]."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        place = builder.bitcast(_element(context, builder, table, *values), ir.IntType(64).as_pointer())
        pointer = builder.inttoptr(builder.load(place), FLOAT.as_pointer(GLOBAL_SPACE))
        return builder.addrspacecast(pointer, FLOAT.as_pointer())

    return types.CPointer(types.float32)(table, types.int64), emit


@intrinsic
def round_to_tf32(_: Any, value: Any) -> Any:
    """The nearest float with 10 bits of fraction. Tensor cores would otherwise cut the rest off, which is biased."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        rounded = builder.asm(ir.FunctionType(INT, [FLOAT]), "cvt.rna.tf32.f32 $0, $1;", "=r,f", values, False)
        return builder.bitcast(rounded, FLOAT)

    return types.float32(types.float32), emit


@intrinsic
def tensor_core_product(_: Any, a: Any, b: Any, c: Any) -> Any:
    """A·B + C for a whole warp, where A is 16 by 8 and B is 8 by 8. Each lane gives and gets tuples of its entries.

    With (g, t) = divmod(lane, 4), the PTX manual's "Matrix Fragments for mma.m16n8k8" puts them at
    a: [g, t], [g + 8, t], [g, t + 4], [g + 8, t + 4];  b: [t, g], [t + 4, g];
    c and the result: [g, 2t], [g, 2t + 1], [g + 8, 2t], [g + 8, 2t + 1].
    """

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        entries = [builder.extract_value(each, k) for each in values for k in range(each.type.count)]
        operands = [builder.bitcast(entry, INT) for entry in entries[:6]] + entries[6:]
        kind = ir.FunctionType(ir.LiteralStructType([FLOAT] * 4), [operand.type for operand in operands])
        text = (
            "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {$0,$1,$2,$3},{$4,$5,$6,$7},{$8,$9},{$10,$11,$12,$13};"
        )
        result = builder.asm(kind, text, "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f", operands, True)
        return context.make_tuple(builder, c, [builder.extract_value(result, k) for k in range(4)])

    return c(a, b, c), emit


def formula_function(formula: Formula) -> Any:
    """evaluate(results, values, table, constants, lane), where `results` and `values` have a quad for each operand.

    It works on place `lane` of the quads. The formula's constants stand in `table` from index `constants`.
    """

    @intrinsic
    def evaluate(_: Any, results: Any, values: Any, table: Any, constants: Any, lane: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, given: Any) -> None:
            def place(argument: int, start: Any, step: int) -> Any:
                return _element(
                    context, builder, signature.args[argument], given[argument], builder.add(start, start.type(step))
                )

            arguments = [builder.load(place(1, given[4], 4 * k)) for k in range(formula.inputs)]
            arguments += [builder.bitcast(builder.load(place(2, given[3], k)), FLOAT) for k in range(formula.constants)]
            for k, value in enumerate(Emitter(builder, None).formula(formula, arguments)):
                builder.store(value, place(0, given[4], 4 * k))

        return types.void(results, values, table, types.int64, types.int64), emit

    return evaluate


@intrinsic
def divide(_: Any, a: Any, b: Any) -> Any:
    """divmod for positive int32 values. Numba's own would widen them to 64 bits, which a GPU divides slowly."""
    pair = types.UniTuple(types.int32, 2)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return context.make_tuple(builder, pair, [builder.udiv(*values), builder.urem(*values)])

    return pair(types.int32, types.int32), emit


def unrolled(body: Any, count: int) -> Any:
    """run(arguments) calls body(k, *arguments) for each k in range(count), with no loop.

    A local array can be registers only if all its indices are constants, and the compiler leaves long loops rolled.
    """

    @intrinsic
    def run(typing: Any, arguments: Any) -> Any:
        function = typing.resolve_value_type(body)
        called = typing.resolve_function_type(function, (types.int64, *arguments), {})

        def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
            given = [builder.extract_value(values[0], k) for k in range(len(arguments))]
            for k in range(count):
                context.get_function(function, called)(builder, [context.get_constant(types.int64, k), *given])

        return types.void(arguments), emit

    return run


@inlined
def load_values(target: Any, to: int, source: Any, at: Any, count: Any) -> None:
    """Fills a quad of a local array from the first `count` values of a quad of memory; the last of them repeats."""
    if count == 4:
        copy_quad(target, to, source, at)
    elif count == 1:
        target[to] = target[to + 1] = target[to + 2] = target[to + 3] = value_at(source, at)
    else:
        target[to], target[to + 1] = value_at(source, at), value_at(source, at + 1)
        target[to + 2] = target[to + 3] = value_at(source, at + count - 1)


@inlined
def store_values(target: Any, to: Any, source: Any, at: int, count: Any) -> None:
    """Writes the first `count` values of a quad of a local array to memory."""
    if count == 4:
        copy_quad(target, to, source, at)
    else:
        for k in range(3):
            if k < count:
                set_value(target, to + k, float32(source[at + k]))
