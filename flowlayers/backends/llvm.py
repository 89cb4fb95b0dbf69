"""Formulas as LLVM instructions: on vectors for the CPU, on scalars for CUDA.

exp, log and tanh are polynomials here, because calls to a maths library would not vectorise. They are within a few
units in the last place; subnormal numbers count as zero.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from flowlayers.compiler.formula import Formula

FLOAT, INT = ir.FloatType(), ir.IntType(32)

ARITHMETIC = {"add": "add", "subtract": "sub", "multiply": "mul", "divide": "div"}
COMPARISONS = {"less": "<", "less_equal": "<=", "equal": "==", "not_equal": "!="}
BITWISE = {"bitwise_and": "and_", "bitwise_or": "or_", "bitwise_xor": "xor", "invert": "not_", "right_shift": "ashr"}


class Emitter:
    """Emits arithmetic on `lanes` floats at once, or on plain floats where `lanes` is None."""

    def __init__(self, builder: ir.IRBuilder, lanes: int | None) -> None:
        self.builder, self.lanes = builder, lanes
        self.floats, self.ints = (ir.VectorType(kind, lanes) if lanes else kind for kind in (FLOAT, INT))

    def formula(self, formula: Formula, arguments: Sequence[ir.Value]) -> list[ir.Value]:
        return formula.evaluate(arguments, self.primitive)

    def primitive(self, name: str, *arguments: Any) -> ir.Value:
        builder, values = self.builder, [self.literal(argument) for argument in arguments]
        real = values[0].type == self.floats
        if name in ARITHMETIC and real:
            return getattr(builder, "f" + ARITHMETIC[name])(*values, flags=["contract"])
        if name in ARITHMETIC:
            return getattr(builder, ARITHMETIC[name])(*values)
        if name in COMPARISONS:
            compare = builder.fcmp_unordered if name == "not_equal" else builder.fcmp_ordered
            return (compare if real else builder.icmp_signed)(COMPARISONS[name], *values)
        if name in BITWISE:
            return getattr(builder, BITWISE[name])(*values)
        if name in ("sqrt", "floor"):
            return self.intrinsic(name, *values)
        return getattr(self, name)(*values)

    def literal(self, value: Any) -> ir.Value:
        if isinstance(value, ir.Value):
            return value
        return ir.Constant(self.floats if isinstance(value, float) else self.ints, self.each_lane(value))

    def each_lane(self, value: float) -> Any:
        return [value] * self.lanes if self.lanes else value

    def call(self, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
        module = self.builder.module
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.builder.call(module.globals.get(name) or ir.Function(module, kind, name), arguments)

    def intrinsic(self, name: str, *arguments: ir.Value) -> ir.Value:
        return self.call(f"llvm.{name}.{f'v{self.lanes}' if self.lanes else ''}f32", self.floats, *arguments)

    def integer(self, value: ir.Value) -> ir.Value:
        return value

    def to_float(self, x: ir.Value) -> ir.Value:
        return (self.builder.sitofp if x.type == self.ints else self.builder.uitofp)(x, self.floats)

    def to_int(self, x: ir.Value) -> ir.Value:
        return (self.builder.fptosi if x.type == self.floats else self.builder.zext)(x, self.ints)

    def from_word(self, x: ir.Value) -> ir.Value:
        return self.bits(x)

    def to_word(self, x: ir.Value) -> ir.Value:
        return self.builder.bitcast(x, self.floats)

    def add_int(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return self.to_word(self.builder.add(self.bits(a), self.bits(b)))

    def maximum_int(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return self.to_word(self.maximum(self.bits(a), self.bits(b)))

    def floor_divide(self, a: ir.Value, b: ir.Value) -> ir.Value:
        """For whole numbers. A divisor of 0 gives 0, as in NumPy. A processor would trap on that and on -2³¹ / -1."""
        step, builder = self.primitive, self.builder
        by_zero, by_minus_one = step("equal", b, 0), step("equal", b, -1)
        divisor = self.where(builder.or_(by_zero, by_minus_one), 1, b)
        quotient = builder.sdiv(a, divisor)
        remainder = step("subtract", a, step("multiply", quotient, divisor))
        rounded_up = builder.and_(step("not_equal", remainder, 0), step("less", step("bitwise_xor", a, divisor), 0))
        quotient = self.where(rounded_up, step("subtract", quotient, 1), quotient)
        return self.where(by_zero, 0, self.where(by_minus_one, self.negative(a), quotient))

    def relu(self, x: ir.Value) -> ir.Value:
        return self.where(self.primitive("less_equal", x, 0.0), 0.0, x)

    def where(self, condition: ir.Value, yes: Any, no: Any) -> ir.Value:
        return self.builder.select(condition, self.literal(yes), self.literal(no))

    def negative(self, x: ir.Value) -> ir.Value:
        return self.primitive("subtract", -0.0 if x.type == self.floats else 0, x)

    def absolute(self, x: ir.Value) -> ir.Value:
        if x.type == self.ints:
            return self.maximum(x, self.negative(x))
        return self.builder.bitcast(self.primitive("bitwise_and", self.bits(x), 0x7FFFFFFF), self.floats)

    def maximum(self, a: ir.Value, b: ir.Value) -> ir.Value:
        """NaN wins, as in NumPy, so that a ReLU cannot hide one."""
        return self.where(self.builder.or_(self.primitive("less", b, a), self.primitive("not_equal", a, a)), a, b)

    def minimum(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return self.where(self.builder.or_(self.primitive("less", a, b), self.primitive("not_equal", a, a)), a, b)

    def bits(self, x: ir.Value) -> ir.Value:
        return self.builder.bitcast(x, self.ints)

    def fma(self, a: Any, b: Any, c: Any) -> ir.Value:
        return self.intrinsic("fmuladd", *map(self.literal, (a, b, c)))

    def polynomial(self, x: ir.Value, coefficients: Sequence[float]) -> ir.Value:
        """Σ coefficients[k]·xᵏ."""
        total = self.literal(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            total = self.fma(total, x, coefficient)
        return total

    def exp(self, x: ir.Value) -> ir.Value:
        """2ⁿ·eʳ, with n the whole number nearest x / ln 2, so that |r| < 0.35."""
        step = self.primitive
        rounder = 1.5 * 2**23  # Adding this leaves the nearest whole number in the low bits.
        rounded = self.fma(x, 1 / math.log(2), rounder)
        n = step("subtract", rounded, rounder)
        ln2_high = 355 / 512  # Few bits, so its product with n is exact.
        r = self.fma(n, ln2_high - math.log(2), self.fma(n, -ln2_high, x))
        # n is added to the exponent of eʳ, which is right wherever the result is a normal number.
        power = self.builder.shl(self.bits(rounded), self.literal(23))
        result = self.to_word(
            step("add", self.bits(self.polynomial(r, [1 / math.factorial(k) for k in range(8)])), power)
        )
        result = self.where(step("less", x, -87.3365), 0.0, result)
        return self.where(step("less", x, 88.72284), result, step("add", x, math.inf))

    def log(self, x: ir.Value) -> ir.Value:
        """n·ln 2 + 2·artanh((m - 1) / (m + 1)), where x = 2ⁿ·m and m lies between √½ and √2."""
        step = self.primitive
        n = step("right_shift", step("subtract", self.bits(x), self.bits(self.literal(math.sqrt(0.5)))), 23)
        m = self.builder.bitcast(step("subtract", self.bits(x), self.builder.shl(n, self.literal(23))), self.floats)
        s = step("divide", step("subtract", m, 1.0), step("add", m, 1.0))
        series = step("multiply", s, self.polynomial(step("multiply", s, s), [2 / k for k in (1, 3, 5, 7, 9)]))
        result = self.where(step("less", x, math.inf), self.fma(self.to_float(n), math.log(2), series), x)
        return self.where(step("less", x, 2.0**-126), self.where(step("less", x, 0.0), math.nan, -math.inf), result)

    def tanh(self, x: ir.Value) -> ir.Value:
        """1 - 2 / (e²ˣ + 1), but the Taylor series near zero, where that would cancel."""
        step = self.primitive
        far = step("subtract", 1.0, step("divide", 2.0, step("add", self.exp(step("add", x, x)), 1.0)))
        series = self.polynomial(step("multiply", x, x), [1.0, -1 / 3, 2 / 15, -17 / 315, 62 / 2835])
        return self.where(step("less", self.absolute(x), 0.3), step("multiply", x, series), far)
