"""Straight-line arithmetic on elements and vectors."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from tarry.backends.cpu.llvm.syntax import (
    instruction_for,
    literal,
    suffix_of,
    type_of,
    typed,
    vector_of,
)
from tarry.codegen.builder import Binary, Builder, Comparison, Operand, Unary, Value
from tarry.core.dtypes import DType, bfloat16, bool_, float16, float32, int64, uint8, uint16, uint32

if TYPE_CHECKING:
    from tarry.backends.cpu.llvm.module import Module

_FLOAT_INTRINSICS = {"abs": "fabs", "round": "roundeven"}
# Instructions that must stay where they are written: they could trap, or are not arithmetic.
_PINNED = ("load", "phi", "call {")
_DIVISIONS = ("sdiv", "udiv", "srem", "urem")
_NAME = re.compile(r"%v\d+")


class Instructions(Builder):
    """One function's instructions. A single element beside a vector is spread over its lanes."""

    def __init__(self, module: Module, name: str, parameters: Sequence[DType]) -> None:
        self.module, self.name = module, name
        self.has_fma = module.target.has_fma
        self.has_rounding = not module.target.is_x86 or module.target.has("sse4.1")
        self.has_float16_conversion = module.target.has_float16_conversion
        self.is_cold = False
        self.parameters = [Value(self, f"%p{k}", dtype) for k, dtype in enumerate(parameters)]
        self._numbers = itertools.count()
        self._lines: list[str] = []
        # For each open loop, the instructions just before it; and how many loops each value is in.
        self._preheaders: list[list[str]] = []
        self._hoisted: dict[int, list[str]] = {}
        self._depths: dict[str, int] = {}
        self._pinned: tuple[str, ...] | None = None
        self._loops_closed = 0
        self._block = "entry"
        self._returns = "void"

    def __str__(self) -> str:
        parameters = ", ".join(map(typed, self.parameters))
        linkage, attributes = ("internal ", "cold noinline") if self.is_cold else ("", "")
        # Without these two, LLVM may cut wide vectors in half.
        bits = self.module.target.vector_bits
        attributes += f' nounwind "min-legal-vector-width"="{bits}" "prefer-vector-width"="{bits}"'
        header = f"define {linkage}{self._returns} @{self.name}({parameters}) {attributes} {{"
        lines = [
            each for k, line in enumerate(self._lines) for each in (*self._hoisted.get(k, ()), line)
        ]
        return "\n".join([header, "entry:", *lines, "}"])

    def emit(self, text: str) -> None:
        self._lines.append(f"  {text}")

    def assign(self, text: str) -> str:
        name = f"%v{next(self._numbers)}"
        depth = len(self._preheaders)
        if self._pinned is not None and text and not text.startswith(self._pinned):
            depth = max(map(self._depths.get, _NAME.findall(text), itertools.repeat(0)), default=0)
        self._depths[name] = depth
        lines = self._preheaders[depth] if depth < len(self._preheaders) else self._lines
        lines.append(f"  {name} = {text}")
        return name

    @contextmanager
    def hoisting(self, *, divisors_are_positive: bool = False) -> Iterator[None]:
        """Put arithmetic in front of the loops that it does not depend on.

        An operation on a vector and a scalar may do much to the scalar alone, such as inverting a
        divisor, and LLVM's code generator leaves most of that in the loop.
        """
        outer = self._pinned
        self._pinned = _PINNED if divisors_are_positive else _PINNED + _DIVISIONS
        yield
        self._pinned = outer

    def value(self, text: str, dtype: DType, lanes: int = 1) -> Value:
        return Value(self, self.assign(text), dtype, lanes)

    def finish(self, *results: Value) -> None:
        """Return. Every return of a function gives the same types."""
        if not results:
            self.emit("ret void")
        elif len(results) == 1 and not self.is_cold:
            self._returns = type_of(results[0].dtype)
            self.emit(f"ret {typed(results[0])}")
        else:
            self._returns = "{" + ", ".join(type_of(result.dtype) for result in results) + "}"
            packed = "poison"
            for k, result in enumerate(results):
                packed = self.assign(f"insertvalue {self._returns} {packed}, {typed(result)}, {k}")
            self.emit(f"ret {self._returns} {packed}")

    # Elements.

    def constant(self, value: float, dtype: DType) -> Value:
        return Value(self, literal(value, dtype), dtype)

    def integer(self, value: Operand) -> Value:
        return value if isinstance(value, Value) else self.constant(value, int64)

    def _together(self, *values: Value) -> list[Value]:
        lanes = max(value.lanes for value in values)
        return [self.splat(value, lanes) for value in values]

    def _intrinsic(self, name: str, *operands: Value, flags: str = "") -> Value:
        values = self._together(*operands)
        dtype, lanes = values[0].dtype, values[0].lanes
        assert all(value.dtype is dtype for value in values) and not dtype.is_narrow_float
        head = f"{type_of(dtype, lanes)} @llvm.{name}.{suffix_of(dtype, lanes)}"
        types = ", ".join([type_of(dtype, lanes)] * len(values))
        self.module.declare(f"{head}({types}{', i1' if flags else ''})")
        return self.value(f"call {head}({', '.join(map(typed, values))}{flags})", dtype, lanes)

    def unary(self, operation: Unary, x: Value) -> Value:
        if operation == "negate":
            return self.value(f"fneg {typed(x)}", x.dtype, x.lanes) if x.dtype.is_float else 0 - x
        if x.dtype.is_float:
            return self._intrinsic(_FLOAT_INTRINSICS.get(operation, operation), x)
        assert operation == "abs"
        return self._intrinsic("abs", x, flags=", i1 false") if x.dtype.is_signed else x

    def binary(self, operation: Binary, left: Value, right: Value) -> Value:
        assert left.dtype is right.dtype, f"{operation} of {left.dtype} and {right.dtype}"
        if operation == "copysign":
            return self._intrinsic("copysign", left, right)
        left, right = self._together(left, right)
        if operation in ("min", "max"):
            return self.select(left < right if operation == "min" else left > right, left, right)
        text = f"{instruction_for(operation, left.dtype)} {typed(left)}, {right.name}"
        return self.value(text, left.dtype, left.lanes)

    def compare(self, comparison: Comparison, left: Value, right: Value) -> Value:
        assert left.dtype is right.dtype, f"{left.dtype} {comparison} {right.dtype}"
        left, right = self._together(left, right)
        text = f"{instruction_for(comparison, left.dtype)} {typed(left)}, {right.name}"
        return self.value(text, bool_, left.lanes)

    def select(self, condition: Value, if_true: Value, if_false: Value) -> Value:
        assert condition.dtype is bool_ and if_true.dtype is if_false.dtype
        operands = self._together(condition, if_true, if_false)
        text = f"select {', '.join(map(typed, operands))}"
        return self.value(text, if_true.dtype, operands[0].lanes)

    def multiply_add(self, left: Value, right: Value, addend: Value) -> Value:
        if self.has_fma and left.dtype.is_float:
            return self._intrinsic("fma", left, right, addend)
        return left * right + addend

    def convert(self, x: Value, dtype: DType) -> Value:
        source, half = x.dtype, vector_of("half", x.lanes)
        if (source, dtype) == (bfloat16, float32):
            return self._widen_bfloat16(x)
        if (source, dtype) == (float16, float32):
            narrow = self.assign(f"bitcast {typed(x)} to {half}")
            return self.value(f"fpext {half} {narrow} to {type_of(dtype, x.lanes)}", dtype, x.lanes)
        if (source, dtype) == (float32, float16):
            narrow = self.assign(f"fptrunc {typed(x)} to {half}")
            return self.value(
                f"bitcast {half} {narrow} to {type_of(dtype, x.lanes)}", dtype, x.lanes
            )
        assert not (source.is_narrow_float or dtype.is_narrow_float or dtype is bool_)
        if source.is_float and dtype.is_float:
            cast = "fpext" if dtype.bits > source.bits else "fptrunc"
        elif source.is_float:
            cast = "fptosi" if dtype.is_signed else "fptoui"
        elif dtype.is_float:
            cast = "sitofp" if source.is_signed else "uitofp"
        elif source is bool_ or dtype.bits > source.bits:
            cast = "sext" if source.is_signed else "zext"
        else:
            cast = "trunc" if dtype.bits < source.bits else "bitcast"
        return self.value(f"{cast} {typed(x)} to {type_of(dtype, x.lanes)}", dtype, x.lanes)

    def _widen_bfloat16(self, x: Value) -> Value:
        if x.lanes != 8 or not self.module.target.has("avx2"):
            return (x.bitcast(uint16).to(uint32) << 16).bitcast(float32)
        # A broadcast is free as it loads, so one shuffle does the work of an extend and a shift.
        twice = self.shuffle(x, x, [*range(8)] * 2).bitcast(uint8)
        picks = [byte for k in range(8) for byte in (-1, -1, 2 * k, 2 * k + 1)]
        return self.avx2("pshuf.b", uint8, twice, self.constants(picks, uint8)).bitcast(float32)

    def avx2(self, instruction: str, dtype: DType, *operands: Value) -> Value:
        """One of AVX2's instructions on whole registers, by LLVM's name for it."""
        values, lanes = self._together(*operands), 256 // dtype.bits
        head = f"{type_of(dtype, lanes)} @llvm.x86.avx2.{instruction}"
        self.module.declare(f"{head}({', '.join(type_of(x.dtype, x.lanes) for x in values)})")
        return self.value(f"call {head}({', '.join(map(typed, values))})", dtype, lanes)

    def bitcast(self, x: Value, dtype: DType) -> Value:
        lanes = x.lanes * x.dtype.bits // dtype.bits
        return self.value(f"bitcast {typed(x)} to {type_of(dtype, lanes)}", dtype, lanes)

    # Vectors.

    def splat(self, x: Value, lanes: int) -> Value:
        if x.lanes == lanes:
            return x
        assert x.lanes == 1, f"{x.lanes} lanes beside {lanes}"
        if not x.name.startswith("%"):
            return Value(self, f"splat ({typed(x)})", x.dtype, lanes)
        vector = type_of(x.dtype, lanes)
        first = self.assign(f"insertelement {vector} poison, {typed(x)}, i32 0")
        text = f"shufflevector {vector} {first}, {vector} poison, <{lanes} x i32> zeroinitializer"
        return self.value(text, x.dtype, lanes)

    def constants(self, values: Sequence[float], dtype: DType) -> Value:
        elements = [self.constant(value, dtype) for value in values]
        if len(elements) == 1:
            return elements[0]
        return Value(self, f"<{', '.join(map(typed, elements))}>", dtype, len(elements))

    def ramp(self, lanes: int) -> Value:
        return self.constants(range(lanes), int64)

    def lane(self, x: Value, lane: Operand) -> Value:
        if x.lanes == 1:
            return x
        return self.value(f"extractelement {typed(x)}, {typed(self.integer(lane))}", x.dtype)

    def with_lane(self, x: Value, lane: Operand, element: Value) -> Value:
        if x.lanes == 1:
            return element
        text = f"insertelement {typed(x)}, {typed(element)}, {typed(self.integer(lane))}"
        return self.value(text, x.dtype, x.lanes)

    def split(self, x: Value) -> list[Value]:
        return [self.lane(x, lane) for lane in range(x.lanes)]

    def join(self, elements: Sequence[Value]) -> Value:
        vector = Value(self, "poison", elements[0].dtype, len(elements))
        for lane, element in enumerate(elements):
            vector = self.with_lane(vector, lane, element)
        return vector

    def shuffle(self, left: Value, right: Value, picks: Sequence[int]) -> Value:
        """Lanes picked from those of `left` followed by those of `right`."""
        if len(picks) == 1:
            return self.lane((left, right)[picks[0] // left.lanes], picks[0] % left.lanes)
        mask = f"<{len(picks)} x i32> <{', '.join(f'i32 {pick}' for pick in picks)}>"
        text = f"shufflevector {typed(left)}, {typed(right)}, {mask}"
        return self.value(text, left.dtype, len(picks))

    def any_lane(self, condition: Value) -> Value:
        if condition.lanes == 1:
            return condition
        mask = self.assign(f"bitcast {typed(condition)} to i{condition.lanes}")
        return self.value(f"icmp ne i{condition.lanes} {mask}, 0", bool_)
