"""The typed builder for LLVM IR. No other file spells out LLVM's syntax."""

from __future__ import annotations

import itertools
import math
import re
import struct
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from tarry.backends.cpu.target import Target
from tarry.codegen.builder import Binary, Builder, Comparison, Operand, Unary, Value
from tarry.core.dtypes import (
    DType,
    bfloat16,
    bool_,
    float16,
    float32,
    float64,
    int32,
    int64,
    uint8,
    uint16,
    uint32,
)
from tarry.ir.literal import Literal

# For floats, signed integers and the rest.
_INSTRUCTIONS = {
    "add": ("fadd", "add", "add"),
    "subtract": ("fsub", "sub", "sub"),
    "multiply": ("fmul", "mul", "mul"),
    "divide": ("fdiv", "sdiv", "udiv"),
    "remainder": (None, "srem", "urem"),
    "and": (None, "and", "and"),
    "or": (None, "or", "or"),
    "xor": (None, "xor", "xor"),
    "shift_left": (None, "shl", "shl"),
    "shift_right": (None, "ashr", "lshr"),
    "==": ("fcmp oeq", "icmp eq", "icmp eq"),
    "!=": ("fcmp une", "icmp ne", "icmp ne"),
    "<": ("fcmp olt", "icmp slt", "icmp ult"),
    "<=": ("fcmp ole", "icmp sle", "icmp ule"),
    ">": ("fcmp ogt", "icmp sgt", "icmp ugt"),
    ">=": ("fcmp oge", "icmp sge", "icmp uge"),
}
_FLOAT_INTRINSICS = {"abs": "fabs", "round": "roundeven"}
# Instructions that must stay where they are written: they could trap, or are not arithmetic.
_PINNED = ("load", "phi", "call {", "sdiv", "udiv", "srem", "urem")
_NAME = re.compile(r"%v\d+")
_UNLIKELY = '!prof !{!"branch_weights", i32 1, i32 2000}'


def _instruction(operation: str, dtype: DType) -> str:
    found = _INSTRUCTIONS[operation][0 if dtype.is_float else 1 if dtype.is_signed else 2]
    assert found is not None and not dtype.is_narrow_float, f"no {operation} on {dtype}"
    return found


def _type(dtype: DType, lanes: int = 1) -> str:
    element = {float32: "float", float64: "double", bool_: "i1"}.get(dtype, f"i{dtype.bits}")
    return _vector(element, lanes)


def _vector(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


def _suffix(dtype: DType, lanes: int) -> str:
    """What tells an intrinsic's versions apart."""
    kind = "f" if dtype in (float32, float64) else "i"
    return ("" if lanes == 1 else f"v{lanes}") + f"{kind}{dtype.bits}"


def _typed(value: Value) -> str:
    return f"{_type(value.dtype, value.lanes)} {value.name}"


def _literal(value: float, dtype: DType) -> str:
    if dtype is bool_:
        return "true" if value else "false"
    if dtype.is_narrow_float:
        return str(int.from_bytes(Literal.of(value, dtype).encoded, sys.byteorder, signed=True))
    if dtype.is_float:
        # LLVM writes every float as the bits of the double that equals it.
        rounded = value if math.isnan(value) else Literal.of(value, dtype).value
        return "0x" + struct.pack(">d", rounded).hex()
    half = 1 << (dtype.bits - 1)
    return str((int(value) + half) % (2 * half) - half)


class Module:
    """A unit of compilation: functions, and the tables and declarations that they use."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.functions: dict[str, Function] = {}
        self._declarations: dict[str, None] = {}
        self._tables: dict[str, str] = {}
        self._routines: dict[object, tuple[str, list[DType]]] = {}

    def function(self, name: str, parameters: Sequence[DType]) -> Function:
        """Pointers are passed as int64."""
        self.functions[name] = Function(self, name, parameters)
        return self.functions[name]

    def declare(self, signature: str) -> None:
        self._declarations[f"declare {signature}"] = None

    def table(self, values: Sequence[float], dtype: DType) -> str:
        elements = ", ".join(f"{_type(dtype)} {_literal(value, dtype)}" for value in values)
        contents = f"[{len(values)} x {_type(dtype)}] [{elements}]"
        return self._tables.setdefault(contents, f"@table{len(self._tables)}")

    def routine(
        self, body: Callable[..., Sequence[Value]], parameters: Sequence[DType]
    ) -> tuple[str, list[DType]]:
        """The name and result types of `body` as a function that is kept out of line."""
        key = (body, *parameters)
        if key not in self._routines:
            code = self.function(f"routine{len(self.functions)}", parameters)
            code.is_cold = True
            results = body(*code.parameters)
            code.finish(*results)
            self._routines[key] = (code.name, [result.dtype for result in results])
        return self._routines[key]

    def __str__(self) -> str:
        tables = (f"{name} = private constant {text}" for text, name in self._tables.items())
        return "\n".join([*tables, *map(str, self.functions.values()), *self._declarations, ""])

    def close(self) -> str:
        """The text. The functions are in cycles with their values, so they are emptied here."""
        text = str(self)
        for function in self.functions.values():
            vars(function).clear()
        return text


@dataclass(frozen=True)
class Pointer:
    """The address of an array. Bools take a byte each."""

    code: Function
    name: str
    dtype: DType

    def __add__(self, index: Operand) -> Pointer:
        offset = _typed(self.code.integer(index))
        element = f"i{self.dtype.bits}"
        name = self.code.assign(f"getelementptr {element}, ptr {self.name}, {offset}")
        return Pointer(self.code, name, self.dtype)

    def of(self, dtype: DType) -> Pointer:
        return Pointer(self.code, self.name, dtype)

    @property
    def address(self) -> Value:
        return self.code.value(f"ptrtoint ptr {self.name} to i64", int64)

    def load(self, lanes: int = 1, *, is_aligned: bool = True) -> Value:
        if self.dtype is bool_:
            return self.of(uint8).load(lanes).differs(0)
        alignment = self.dtype.itemsize if is_aligned else 1
        text = f"load {_type(self.dtype, lanes)}, ptr {self.name}, align {alignment}"
        return self.code.value(text, self.dtype, lanes)

    def store(self, value: Operand) -> None:
        stored = value if isinstance(value, Value) else self.code.constant(value, self.dtype)
        assert stored.dtype is self.dtype
        if self.dtype is bool_:
            stored = stored.to(uint8)
        self.code.emit(f"store {_typed(stored)}, ptr {self.name}, align {self.dtype.itemsize}")

    def load_where(self, mask: Value) -> Value:
        """The lanes in `mask`, and zeros. The memory of the other lanes is not touched."""
        if self.dtype is bool_:
            return self.of(uint8).load_where(mask).differs(0)
        vector = _type(self.dtype, mask.lanes)
        head = f"{vector} @llvm.masked.load.{_suffix(self.dtype, mask.lanes)}.p0"
        self.code.module.declare(f"{head}(ptr, {_type(bool_, mask.lanes)}, {vector})")
        text = f"call {head}(ptr {self.name}, {_typed(mask)}, {vector} zeroinitializer)"
        return self.code.value(text, self.dtype, mask.lanes)

    def store_where(self, mask: Value, value: Value) -> None:
        assert value.dtype is self.dtype
        stored = value.to(uint8) if self.dtype is bool_ else value
        head = f"void @llvm.masked.store.{_suffix(stored.dtype, mask.lanes)}.p0"
        types = (_type(each.dtype, each.lanes) for each in (stored, mask))
        self.code.module.declare(f"{head}({', ptr, '.join(types)})")
        self.code.emit(f"call {head}({_typed(stored)}, ptr {self.name}, {_typed(mask)})")

    def prefetch(self, level: int = 1) -> None:
        """Start to bring this line into a cache. Any address will do, even one that is not mapped.

        The second level can wait for more lines at once than the first.
        """
        self.code.module.declare("void @llvm.prefetch(ptr, i32, i32, i32)")
        self.code.emit(f"call void @llvm.prefetch(ptr {self.name}, i32 0, i32 {4 - level}, i32 1)")

    def publish(self, value: Value) -> None:
        """Store an int64 without waiting. A thread that sees it sees all that was stored before."""
        self.code.emit(f"store atomic {_typed(value)}, ptr {self.name} release, align 8")

    # The atomic operations are on int64, and are sequentially consistent.

    def atomic_load(self) -> Value:
        return self.code.value(f"load atomic i64, ptr {self.name} seq_cst, align 8", int64)

    def atomic_exchange(self, value: Operand) -> Value:
        operand = _typed(self.code.integer(value))
        return self.code.value(f"atomicrmw xchg ptr {self.name}, {operand} seq_cst", int64)

    def atomic_add(self, value: Operand) -> Value:
        operand = _typed(self.code.integer(value))
        return self.code.value(f"atomicrmw add ptr {self.name}, {operand} seq_cst", int64)

    def replace_if(self, expected: Operand, value: Operand) -> Value:
        """Compare and swap; true if it swapped."""
        operands = ", ".join(_typed(self.code.integer(each)) for each in (expected, value))
        pair = self.code.assign(f"cmpxchg ptr {self.name}, {operands} seq_cst seq_cst")
        return self.code.value(f"extractvalue {{i64, i1}} {pair}, 1", bool_)


class Function(Builder):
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
        self._is_hoisting = False
        self._loops_closed = 0
        self._block = "entry"
        self._returns = "void"

    def __str__(self) -> str:
        parameters = ", ".join(map(_typed, self.parameters))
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
        if self._is_hoisting and text and not text.startswith(_PINNED):
            depth = max(map(self._depths.get, _NAME.findall(text), itertools.repeat(0)), default=0)
        self._depths[name] = depth
        lines = self._preheaders[depth] if depth < len(self._preheaders) else self._lines
        lines.append(f"  {name} = {text}")
        return name

    @contextmanager
    def hoisting(self) -> Iterator[None]:
        """Put arithmetic in front of the loops that it does not depend on.

        An operation on a vector and a scalar may do much to the scalar alone, such as inverting a
        divisor, and LLVM's code generator leaves most of that in the loop.
        """
        self._is_hoisting = True
        yield
        self._is_hoisting = False

    def value(self, text: str, dtype: DType, lanes: int = 1) -> Value:
        return Value(self, self.assign(text), dtype, lanes)

    def finish(self, *results: Value) -> None:
        """Return. Every return of a function gives the same types."""
        if not results:
            self.emit("ret void")
        elif len(results) == 1 and not self.is_cold:
            self._returns = _type(results[0].dtype)
            self.emit(f"ret {_typed(results[0])}")
        else:
            self._returns = "{" + ", ".join(_type(result.dtype) for result in results) + "}"
            packed = "poison"
            for k, result in enumerate(results):
                packed = self.assign(f"insertvalue {self._returns} {packed}, {_typed(result)}, {k}")
            self.emit(f"ret {self._returns} {packed}")

    # Elements.

    def constant(self, value: float, dtype: DType) -> Value:
        return Value(self, _literal(value, dtype), dtype)

    def integer(self, value: Operand) -> Value:
        return value if isinstance(value, Value) else self.constant(value, int64)

    def _together(self, *values: Value) -> list[Value]:
        lanes = max(value.lanes for value in values)
        return [self.splat(value, lanes) for value in values]

    def _intrinsic(self, name: str, *operands: Value, flags: str = "") -> Value:
        values = self._together(*operands)
        dtype, lanes = values[0].dtype, values[0].lanes
        assert all(value.dtype is dtype for value in values) and not dtype.is_narrow_float
        head = f"{_type(dtype, lanes)} @llvm.{name}.{_suffix(dtype, lanes)}"
        types = ", ".join([_type(dtype, lanes)] * len(values))
        self.module.declare(f"{head}({types}{', i1' if flags else ''})")
        return self.value(f"call {head}({', '.join(map(_typed, values))}{flags})", dtype, lanes)

    def unary(self, operation: Unary, x: Value) -> Value:
        if operation == "negate":
            return self.value(f"fneg {_typed(x)}", x.dtype, x.lanes) if x.dtype.is_float else 0 - x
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
        text = f"{_instruction(operation, left.dtype)} {_typed(left)}, {right.name}"
        return self.value(text, left.dtype, left.lanes)

    def compare(self, comparison: Comparison, left: Value, right: Value) -> Value:
        assert left.dtype is right.dtype, f"{left.dtype} {comparison} {right.dtype}"
        left, right = self._together(left, right)
        text = f"{_instruction(comparison, left.dtype)} {_typed(left)}, {right.name}"
        return self.value(text, bool_, left.lanes)

    def select(self, condition: Value, if_true: Value, if_false: Value) -> Value:
        assert condition.dtype is bool_ and if_true.dtype is if_false.dtype
        operands = self._together(condition, if_true, if_false)
        text = f"select {', '.join(map(_typed, operands))}"
        return self.value(text, if_true.dtype, operands[0].lanes)

    def multiply_add(self, left: Value, right: Value, addend: Value) -> Value:
        if self.has_fma and left.dtype.is_float:
            return self._intrinsic("fma", left, right, addend)
        return left * right + addend

    def convert(self, x: Value, dtype: DType) -> Value:
        source, half = x.dtype, _vector("half", x.lanes)
        if (source, dtype) == (bfloat16, float32):
            return self._widen_bfloat16(x)
        if (source, dtype) == (float16, float32):
            narrow = self.assign(f"bitcast {_typed(x)} to {half}")
            return self.value(f"fpext {half} {narrow} to {_type(dtype, x.lanes)}", dtype, x.lanes)
        if (source, dtype) == (float32, float16):
            narrow = self.assign(f"fptrunc {_typed(x)} to {half}")
            return self.value(f"bitcast {half} {narrow} to {_type(dtype, x.lanes)}", dtype, x.lanes)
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
        return self.value(f"{cast} {_typed(x)} to {_type(dtype, x.lanes)}", dtype, x.lanes)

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
        head = f"{_type(dtype, lanes)} @llvm.x86.avx2.{instruction}"
        self.module.declare(f"{head}({', '.join(_type(x.dtype, x.lanes) for x in values)})")
        return self.value(f"call {head}({', '.join(map(_typed, values))})", dtype, lanes)

    def bitcast(self, x: Value, dtype: DType) -> Value:
        lanes = x.lanes * x.dtype.bits // dtype.bits
        return self.value(f"bitcast {_typed(x)} to {_type(dtype, lanes)}", dtype, lanes)

    def look_up(self, table: Sequence[float], dtype: DType, index: Value) -> Value:
        base = Pointer(self, self.module.table(table, dtype), dtype)
        return self.join([(base + each.to(int64)).load() for each in self.split(index)])

    # Vectors.

    def splat(self, x: Value, lanes: int) -> Value:
        if x.lanes == lanes:
            return x
        assert x.lanes == 1, f"{x.lanes} lanes beside {lanes}"
        if not x.name.startswith("%"):
            return Value(self, f"splat ({_typed(x)})", x.dtype, lanes)
        vector = _type(x.dtype, lanes)
        first = self.assign(f"insertelement {vector} poison, {_typed(x)}, i32 0")
        text = f"shufflevector {vector} {first}, {vector} poison, <{lanes} x i32> zeroinitializer"
        return self.value(text, x.dtype, lanes)

    def constants(self, values: Sequence[float], dtype: DType) -> Value:
        elements = [self.constant(value, dtype) for value in values]
        if len(elements) == 1:
            return elements[0]
        return Value(self, f"<{', '.join(map(_typed, elements))}>", dtype, len(elements))

    def ramp(self, lanes: int) -> Value:
        return self.constants(range(lanes), int64)

    def lane(self, x: Value, lane: Operand) -> Value:
        if x.lanes == 1:
            return x
        return self.value(f"extractelement {_typed(x)}, {_typed(self.integer(lane))}", x.dtype)

    def with_lane(self, x: Value, lane: Operand, element: Value) -> Value:
        if x.lanes == 1:
            return element
        text = f"insertelement {_typed(x)}, {_typed(element)}, {_typed(self.integer(lane))}"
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
        text = f"shufflevector {_typed(left)}, {_typed(right)}, {mask}"
        return self.value(text, left.dtype, len(picks))

    def any_lane(self, condition: Value) -> Value:
        if condition.lanes == 1:
            return condition
        mask = self.assign(f"bitcast {_typed(condition)} to i{condition.lanes}")
        return self.value(f"icmp ne i{condition.lanes} {mask}, 0", bool_)

    # Memory and calls.

    def pointer(self, address: Value, dtype: DType) -> Pointer:
        return Pointer(self, self.assign(f"inttoptr {_typed(address)} to ptr"), dtype)

    def local_array(self, count: Operand, dtype: DType) -> Pointer:
        """Stack memory, which lasts until the function returns."""
        text = f"alloca i{dtype.bits}, {_typed(self.integer(count))}, align 64"
        return Pointer(self, self.assign(text), dtype)

    def call(self, callee: Function | Value, *arguments: Operand) -> Value:
        """Call a function of this module, or one at an address. Its int64 result may be junk."""
        name = (
            f"@{callee.name}" if isinstance(callee, Function) else self.pointer(callee, uint8).name
        )
        listed = ", ".join(_typed(self.integer(argument)) for argument in arguments)
        return self.value(f"call i64 {name}({listed})", int64)

    def pause(self) -> None:
        """Tell the processor that this is a spin loop."""
        if self.module.target.is_x86:
            self.module.declare("void @llvm.x86.sse2.pause()")
            self.emit("call void @llvm.x86.sse2.pause()")
        elif self.module.target.is_arm:
            self.module.declare("void @llvm.aarch64.isb(i32)")
            self.emit(f"call void @llvm.aarch64.isb({_typed(self.constant(15, int32))})")

    # Control flow. Values that a block changes travel in a list, which the block assigns to.

    def _label(self) -> str:
        return f"b{next(self._numbers)}"

    def _start(self, label: str) -> None:
        self._lines.append(f"{label}:")
        self._block = label

    def _merge(self, *arrivals: tuple[str, Sequence[Value]]) -> list[Value]:
        blocks = [block for block, _ in arrivals]
        return [
            self.value(self._phi(blocks, values), values[0].dtype, values[0].lanes)
            for values in zip(*(values for _, values in arrivals))
        ]

    @staticmethod
    def _phi(blocks: Sequence[str], values: Sequence[Value]) -> str:
        sources = ", ".join(f"[{value.name}, %{block}]" for block, value in zip(blocks, values))
        return f"phi {_type(values[0].dtype, values[0].lanes)} {sources}"

    @contextmanager
    def when(
        self, condition: Value, carry: list[Value] | None = None, *, unlikely: bool = False
    ) -> Iterator[None]:
        carry = [] if carry is None else carry
        skipped, body, end = (self._block, list(carry)), self._label(), self._label()
        weights = f", {_UNLIKELY}" if unlikely else ""
        self.emit(f"br {_typed(condition)}, label %{body}, label %{end}{weights}")
        self._start(body)
        yield
        taken = (self._block, [self.splat(new, old.lanes) for new, old in zip(carry, skipped[1])])
        self.emit(f"br label %{end}")
        self._start(end)
        carry[:] = self._merge(skipped, taken)

    @contextmanager
    def repeat(self, carry: list[Value]) -> Iterator[list[Value]]:
        """A loop that runs at least once. Its body appends the condition for going on."""
        before, initial, body, end = self._block, list(carry), self._label(), self._label()
        self._preheaders.append([])
        self._hoisted[len(self._lines)] = self._preheaders[-1]
        self.emit(f"br label %{body}")
        self._start(body)
        first_line = len(self._lines)
        current = [self.value("", value.dtype, value.lanes) for value in initial]
        carry[:] = current
        again: list[Value] = []
        yield again
        carry[:] = [self.splat(new, old.lanes) for new, old in zip(carry, initial)]
        for line, values in enumerate(zip(initial, carry), first_line):
            self._lines[line] += self._phi([before, self._block], values)
        self.emit(f"br {_typed(again[0])}, label %{body}, label %{end}")
        self._start(end)
        self._preheaders.pop()

    @contextmanager
    def loop(
        self, start: Operand, stop: Operand, step: Operand = 1, carry: list[Value] | None = None
    ) -> Iterator[Value]:
        """`for index in range(start, stop, step)`."""
        carry = [] if carry is None else carry
        start, stop = self.integer(start), self.integer(stop)
        with self.when(start < stop, carry):
            state = [start, *carry]
            with self.repeat(state) as again:
                index, *carry[:] = state
                with self._hidden_from_inner_loops(index) as seen:
                    yield seen
                following = self.value(f"add nsw {_typed(index)}, {self.integer(step).name}", int64)
                state[:] = [following, *carry]
                again.append(following < stop)
            carry[:] = state[1:]

    @contextmanager
    def _hidden_from_inner_loops(self, index: Value) -> Iterator[Value]:
        """A loop's index, frozen if another loop opens within.

        LLVM rewrites the addresses of innermost loops alone, but is slow to search through terms
        that move with outer ones. It takes `freeze` off an index itself, though not off a copy.
        """
        copy = self.value(f"add {_typed(index)}, 0", int64)
        seen = self.value(f"add {_typed(copy)}, 0", int64)
        line, before = len(self._lines) - 1, self._loops_closed
        yield seen
        if self._loops_closed > before:
            self._lines[line] = f"  {seen.name} = freeze {_typed(copy)}"
        self._loops_closed += 1

    def repeat_while(
        self,
        condition: Callable[..., Value],
        step: Callable[..., Sequence[Value]],
        state: Sequence[Value],
    ) -> Sequence[Value]:
        # A trial step, thrown away, shows whether the step brings in vectors from outside.
        mark, block = len(self._lines), self._block
        lanes = max(value.lanes for value in (*state, condition(*state), *step(*state)))
        del self._lines[mark:]
        self._hoisted = {line: moved for line, moved in self._hoisted.items() if line < mark}
        self._block = block
        carry = [self.splat(value, lanes) for value in state]
        with self.when(self.any_lane(condition(*carry)), carry), self.repeat(carry) as again:
            active = condition(*carry)
            carry[:] = [self.select(active, new, old) for new, old in zip(step(*carry), carry)]
            again.append(self.any_lane(condition(*carry)))
        return carry

    def rarely(
        self,
        condition: Value,
        routine: Callable[..., Sequence[Value]],
        arguments: Sequence[Value],
        otherwise: Sequence[Value],
    ) -> Sequence[Value]:
        name, dtypes = self.module.routine(routine, [argument.dtype for argument in arguments])
        returns = "{" + ", ".join(map(_type, dtypes)) + "}"
        lanes = max(value.lanes for value in (condition, *arguments, *otherwise))
        results = [self.splat(value, lanes) for value in otherwise]
        with self.when(self.any_lane(condition), results, unlikely=True):
            # As integers: picking one lane of a mask at run time is slow to compile.
            needed = condition.to(int32)
            with (
                self.loop(0, lanes, 1, results) as lane,
                self.when(self.lane(needed, lane).differs(0), results),
            ):
                listed = ", ".join(_typed(self.lane(argument, lane)) for argument in arguments)
                packed = self.assign(f"call {returns} @{name}({listed})")
                for k, dtype in enumerate(dtypes):
                    element = self.value(f"extractvalue {returns} {packed}, {k}", dtype)
                    results[k] = self.with_lane(results[k], lane, element)
        return results
