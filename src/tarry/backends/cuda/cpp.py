"""The builder that writes CUDA C++, with no header and no undefined behaviour.

Each dtype is a C++ type of the same name, and a narrow float is the unsigned integer of its bits.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache

from tarry.backends.cuda.steps import KERNEL
from tarry.codegen import casts, elements
from tarry.codegen.builder import Binary, Builder, Comparison, Unary, Value
from tarry.core import dtypes
from tarry.core.dtypes import DType, bfloat16, bool_, float16, float32, float64, uint32, uint64
from tarry.ir.literal import Literal
from tarry.ir.primitives import Primitive

_TYPES = """\
typedef signed char int8; typedef short int16; typedef int int32; typedef long long int64;
typedef unsigned char uint8, float8_e4m3fn, float8_e5m2;
typedef unsigned short uint16, float16, bfloat16;
typedef unsigned uint32; typedef unsigned long long uint64;
typedef float float32; typedef double float64;"""
_FROM_FLOAT16 = """\
static __device__ __forceinline__ float32 from_float16(float16 x) {
  float32 wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x));
  return wide;
}"""
_TO_FLOAT16 = """\
static __device__ __forceinline__ float16 to_float16(float32 x) {
  float16 narrow;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(narrow) : "f"(x));
  return narrow;
}"""
# The form for pairs is the faster, and leaves its first operand where a float32 has those bits.
_TO_BFLOAT16 = """\
#if __CUDA_ARCH__ >= 800
static __device__ __forceinline__ bfloat16 to_bfloat16(float32 x) {{
  uint32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(x), "f"(0.0f));
  return pair >> 16;
}}
#else
{}
#endif"""
_NEVER_ROUNDING = ("select", "negate", "abs", "maximum", "minimum", "bitcast")
_OPERATORS = {
    "add": "+", "subtract": "-", "multiply": "*", "divide": "/", "remainder": "%",
    "and": "&", "or": "|", "xor": "^",
}  # fmt: skip
_WRAPPING = ("add", "subtract", "multiply", "shift_left")
_FUNCTIONS = {"abs": "fabs", "round": "rint"}
# For each float: from its bits, to its bits, and the integer that those two use.
_BITCASTS = {
    float32: ("__uint_as_float", "__float_as_uint", uint32),
    float64: ("__longlong_as_double", "__double_as_longlong", dtypes.int64),
}


def unsigned(dtype: DType) -> DType:
    return dtypes.integer(dtype.bits, signed=False)


class Cell:
    """A C++ variable that changes, unlike a `Value`."""

    def __init__(self, code: Code, initial: Value) -> None:
        self.code, self.name, self.dtype = code, code.fresh("c"), initial.dtype
        code.line(f"{self.dtype} {self.name} = {initial.name};")

    def get(self) -> Value:
        return self.code.effect(self.name, self.dtype)

    def set(self, value: Value) -> None:
        self.code.line(f"{self.name} = {value.name};")


class Code(Builder):
    """The body of one function, and the definitions that have to come before it."""

    has_fma = has_rounding = has_float16_conversion = True

    def __init__(self) -> None:
        self.definitions: dict[str, None] = {}
        self._lines: list[str] = []
        self._known: list[dict[tuple[str, DType], Value]] = [{}]
        self._count = 0

    def fresh(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def line(self, statement: str) -> None:
        self._lines.append("  " * len(self._known) + statement)

    def define(self, *definitions: str) -> None:
        self.definitions.update(dict.fromkeys(definitions))

    def named(self, name: str, dtype: DType) -> Value:
        """Something that C++ already has a name for."""
        return Value(self, name, dtype)

    def effect(self, expression: str, dtype: DType) -> Value:
        """The value of an expression that must be evaluated here, such as a load."""
        name = self.fresh("v")
        self.line(f"{dtype} {name} = {expression};")
        return Value(self, name, dtype)

    def value(self, expression: str, dtype: DType) -> Value:
        """The value of a pure expression, which is written once for a block and those within."""
        key = expression, dtype
        for known in self._known:
            if key in known:
                return known[key]
        made = self._known[-1][key] = self.effect(expression, dtype)
        return made

    def cell(self, initial: Value) -> Cell:
        return Cell(self, initial)

    def shared(self, dtype: DType, count: int) -> str:
        name = self.fresh("shared")
        self.line(f"__shared__ {dtype} {name}[{count}];")
        return name

    @contextmanager
    def block(self, head: str) -> Iterator[None]:
        """Braces after `head`, which is an `if`, a `for` or the like."""
        self.line(f"{head} {{")
        self._known.append({})
        yield
        self._known.pop()
        self.line("}")

    def function(self, head: str) -> str:
        return "\n".join([f"{head} {{", *self._lines, "}"])

    def kernel(self, parameters: Sequence[str], most_threads: int) -> str:
        """The whole source, with this as the body of its kernel."""
        head = f'extern "C" __global__ void __launch_bounds__({most_threads}) {KERNEL}'
        body = self.function(f"{head}({', '.join(parameters)})")
        return "\n\n".join([_TYPES, *self.definitions, body]) + "\n"

    def apply(self, primitive: Primitive, operands: Sequence[Value], dtype: DType) -> Value:
        """`elements.apply`, as a call if that takes many lines. Unrolled source stays short."""
        types = tuple(operand.dtype for operand in operands)
        found = _element_function(primitive, types, dtype)
        if found is None:
            return elements.apply(primitive, operands, dtype)
        name, definitions = found
        self.define(*definitions)
        return self.value(f"{name}({_listed(operands)})", dtype)

    def constant(self, value: float, dtype: DType) -> Value:
        return Value(self, _literal(value, dtype), dtype)

    def _call(self, name: str, *operands: Value) -> Value:
        dtype = operands[0].dtype
        return self.value(f"{name}{'f' * (dtype is float32)}({_listed(operands)})", dtype)

    def unary(self, operation: Unary, x: Value) -> Value:
        if operation == "negate":
            return self.value(f"-{x.name}", x.dtype) if x.dtype.is_float else 0 - x
        if x.dtype.is_float:
            return self._call(_FUNCTIONS.get(operation, operation), x)
        return (x < 0).choose(-x, x) if x.dtype.is_signed else x

    def binary(self, operation: Binary, left: Value, right: Value) -> Value:
        dtype, a, b = left.dtype, left.name, right.name
        assert dtype is right.dtype and not dtype.is_narrow_float
        if operation == "copysign":
            return self._call("copysign", left, right)
        if operation in ("min", "max"):
            return self.value(f"{a} {'<' if operation == 'min' else '>'} {b} ? {a} : {b}", dtype)
        if dtype is bool_:
            symbol = {"and": "&", "multiply": "&", "or": "|"}.get(operation, "^")
            return self.value(f"{a} {symbol} {b}", dtype)
        # Only unsigned arithmetic wraps, and anything narrower than 32 bits is promoted to signed.
        wrapping = uint64 if dtype.bits == 64 else uint32
        if dtype.is_integer and dtype is not wrapping and operation in _WRAPPING:
            a = f"({wrapping}){a}"
        if operation in ("shift_left", "shift_right"):
            symbol = "<<" if operation == "shift_left" else ">>"
            return self.value(f"{a} {symbol} ({b} & {dtype.bits - 1})", dtype)
        return self.value(f"{a} {_OPERATORS[operation]} {b}", dtype)

    def compare(self, comparison: Comparison, left: Value, right: Value) -> Value:
        assert left.dtype is right.dtype
        return self.value(f"{left.name} {comparison} {right.name}", bool_)

    def select(self, condition: Value, if_true: Value, if_false: Value) -> Value:
        assert if_true.dtype is if_false.dtype
        return self.value(f"{condition.name} ? {if_true.name} : {if_false.name}", if_true.dtype)

    def multiply_add(self, left: Value, right: Value, addend: Value) -> Value:
        if left.dtype.is_float:
            return self._call("fma", left, right, addend)
        return left * right + addend

    def convert(self, x: Value, dtype: DType) -> Value:
        if x.dtype is bfloat16:
            return self.value(f"__uint_as_float((uint32){x.name} << 16)", float32)
        if x.dtype is float16:
            self.define(_FROM_FLOAT16)
            return self.value(f"from_float16({x.name})", float32)
        if dtype is float16:
            self.define(_TO_FLOAT16)
            return self.value(f"to_float16({x.name})", float16)
        return self.value(f"({dtype}){x.name}", dtype)

    def bitcast(self, x: Value, dtype: DType) -> Value:
        if dtype in _BITCASTS:
            return self.value(f"{_BITCASTS[dtype][0]}({x.name})", dtype)
        if x.dtype in _BITCASTS:
            return self.value(f"{_BITCASTS[x.dtype][1]}({x.name})", dtype)
        return self.value(x.name, dtype)

    def look_up(self, table: Sequence[float], dtype: DType, index: Value) -> Value:
        listed = ", ".join(_literal(each, dtype) for each in table)
        name = f"table_{zlib.crc32(listed.encode()):08x}"
        self.define(f"static __device__ const {dtype} {name}[] = {{{listed}}};")
        return self.value(f"{name}[{index.name}]", dtype)

    def repeat_while(
        self,
        condition: Callable[..., Value],
        step: Callable[..., Sequence[Value]],
        state: Sequence[Value],
    ) -> Sequence[Value]:
        cells = list(map(self.cell, state))
        with self.block("while (true)"):
            current = [cell.get() for cell in cells]
            self.line(f"if (!{condition(*current).name}) break;")
            for cell, value in zip(cells, step(*current)):
                cell.set(value)
        return [cell.get() for cell in cells]

    def rarely(
        self,
        condition: Value,
        routine: Callable[..., Sequence[Value]],
        arguments: Sequence[Value],
        otherwise: Sequence[Value],
    ) -> Sequence[Value]:
        name, definitions = _rare_function(routine, tuple(each.dtype for each in arguments))
        self.define(*definitions)
        cells = list(map(self.cell, otherwise))
        with self.block(f"if ({condition.name})"):
            self.line(f"auto found = {name}({_listed(arguments)});")
            for number, cell in enumerate(cells):
                self.line(f"{cell.name} = found.r{number};")
        return [cell.get() for cell in cells]

    @property
    def is_short(self) -> bool:
        return len(self._lines) <= 1


def _listed(values: Sequence[Value]) -> str:
    return ", ".join(value.name for value in values)


def _literal(value: float, dtype: DType) -> str:
    if dtype is bool_:
        return "true" if value else "false"
    if not dtype.is_float:
        wrapped = (int(value) - int(dtype.lowest)) % (1 << dtype.bits) + int(dtype.lowest)
        if dtype.bits == 32 and wrapped >= 0:
            return f"{wrapped}{'' if dtype.is_signed else 'u'}"
        return f"{dtype}({wrapped % (1 << 64)}ull)" if abs(wrapped) >> 31 else f"{dtype}({wrapped})"
    literal = Literal.of(value, dtype)
    bits = int.from_bytes(literal.encoded, "little")
    if dtype.is_narrow_float:
        return f"{dtype}({bits:#x})"
    if not math.isfinite(literal.value):
        return f"{_BITCASTS[dtype][0]}({_literal(bits, _BITCASTS[dtype][2])})"
    digits, exponent = float(literal.value).hex().split("p")
    text = f"{digits.rstrip('0')}p{exponent}{'f' * (dtype is float32)}"
    return f"({text})" if text.startswith("-") else text


def _started(types: Sequence[DType]) -> tuple[Code, list[Value], str]:
    """A new function's body, its parameters, and their declarations."""
    code = Code()
    parameters = [code.named(f"x{number}", dtype) for number, dtype in enumerate(types)]
    return code, parameters, ", ".join(f"{each.dtype} {each.name}" for each in parameters)


@cache
def _to_bfloat16() -> str:
    code, (x,), declared = _started([float32])
    code.line(f"return {casts.convert(x, bfloat16).name};")
    head = f"static __device__ __forceinline__ bfloat16 to_bfloat16({declared})"
    return _TO_BFLOAT16.format(code.function(head))


@cache
def _element_function(
    primitive: Primitive, types: tuple[DType, ...], dtype: DType
) -> tuple[str, tuple[str, ...]] | None:
    """Its name and definitions, or None if one line does the work."""
    code, parameters, declared = _started(types)
    is_rounded = dtype is bfloat16 and primitive.name not in _NEVER_ROUNDING
    if is_rounded and types[-1] in (bfloat16, float32):
        code.define(_to_bfloat16())
        wide = elements.apply(primitive, parameters, float32)
        result = code.value(f"to_bfloat16({wide.name})", dtype)
    else:
        result = elements.apply(primitive, parameters, dtype)
    if code.is_short and not is_rounded:
        return None
    code.line(f"return {result.name};")
    name = f"{primitive.name}_{types[-1]}" + f"_to_{dtype}" * (dtype is not types[-1])
    head = f"static __device__ __forceinline__ {dtype} {name}({declared})"
    return name, (*code.definitions, code.function(head))


@cache
def _rare_function(
    routine: Callable[..., Sequence[Value]], types: tuple[DType, ...]
) -> tuple[str, tuple[str, ...]]:
    code, parameters, declared = _started(types)
    results = routine(*parameters)
    code.line(f"return {{{_listed(results)}}};")
    name = f"{routine.__module__.rpartition('.')[2]}_{routine.__name__.strip('_')}_{types[0]}"
    fields = " ".join(f"{each.dtype} r{number};" for number, each in enumerate(results))
    function = code.function(f"static __device__ __noinline__ {name}_results {name}({declared})")
    return name, (*code.definitions, f"struct {name}_results {{ {fields} }};", function)
