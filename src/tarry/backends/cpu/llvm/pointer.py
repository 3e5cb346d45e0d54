"""Loads, stores and atomic operations."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tarry.backends.cpu.llvm.syntax import suffix_of, type_of, typed
from tarry.codegen.builder import Operand, Value
from tarry.core.dtypes import DType, bool_, int64, uint8

if TYPE_CHECKING:
    from tarry.backends.cpu.llvm.function import Function


@dataclass(frozen=True)
class Pointer:
    """The address of an array, which may be any: weights mapped from a file often lie at odd ones.

    Bools take a byte each.
    """

    code: Function
    name: str
    dtype: DType

    def __add__(self, index: Operand) -> Pointer:
        offset = typed(self.code.integer(index))
        element = f"i{self.dtype.bits}"
        name = self.code.assign(f"getelementptr {element}, ptr {self.name}, {offset}")
        return Pointer(self.code, name, self.dtype)

    def of(self, dtype: DType) -> Pointer:
        return Pointer(self.code, self.name, dtype)

    @property
    def address(self) -> Value:
        return self.code.value(f"ptrtoint ptr {self.name} to i64", int64)

    def load(self, lanes: int = 1) -> Value:
        if self.dtype is bool_:
            return self.of(uint8).load(lanes).differs(0)
        text = f"load {type_of(self.dtype, lanes)}, ptr {self.name}, align 1"
        return self.code.value(text, self.dtype, lanes)

    def store(self, value: Operand) -> None:
        stored = value if isinstance(value, Value) else self.code.constant(value, self.dtype)
        assert stored.dtype is self.dtype
        if self.dtype is bool_:
            stored = stored.to(uint8)
        self.code.emit(f"store {typed(stored)}, ptr {self.name}, align 1")

    def load_where(self, mask: Value) -> Value:
        """The lanes in `mask`, and zeros. The memory of the other lanes is not touched."""
        if self.dtype is bool_:
            return self.of(uint8).load_where(mask).differs(0)
        vector = type_of(self.dtype, mask.lanes)
        head = f"{vector} @llvm.masked.load.{suffix_of(self.dtype, mask.lanes)}.p0"
        self.code.module.declare(f"{head}(ptr, {type_of(bool_, mask.lanes)}, {vector})")
        text = f"call {head}(ptr {self.name}, {typed(mask)}, {vector} zeroinitializer)"
        return self.code.value(text, self.dtype, mask.lanes)

    def store_where(self, mask: Value, value: Value) -> None:
        assert value.dtype is self.dtype
        stored = value.to(uint8) if self.dtype is bool_ else value
        head = f"void @llvm.masked.store.{suffix_of(stored.dtype, mask.lanes)}.p0"
        vector = type_of(stored.dtype, mask.lanes)
        self.code.module.declare(f"{head}({vector}, ptr, {type_of(bool_, mask.lanes)})")
        self.code.emit(f"call {head}({typed(stored)}, ptr {self.name}, {typed(mask)})")

    def prefetch(self, level: int = 1) -> None:
        """Start to bring this line into a cache. Any address will do, even one that is not mapped.

        The second level can wait for more lines at once than the first.
        """
        self.code.module.declare("void @llvm.prefetch(ptr, i32, i32, i32)")
        self.code.emit(f"call void @llvm.prefetch(ptr {self.name}, i32 0, i32 {4 - level}, i32 1)")

    def publish(self, value: Value) -> None:
        """Store an int64 without waiting. A thread that sees it sees all that was stored before."""
        self.code.emit(f"store atomic {typed(value)}, ptr {self.name} release, align 8")

    # The atomic operations are on int64, and are sequentially consistent.

    def atomic_load(self) -> Value:
        return self.code.value(f"load atomic i64, ptr {self.name} seq_cst, align 8", int64)

    def atomic_exchange(self, value: Operand) -> Value:
        operand = typed(self.code.integer(value))
        return self.code.value(f"atomicrmw xchg ptr {self.name}, {operand} seq_cst", int64)

    def atomic_add(self, value: Operand) -> Value:
        operand = typed(self.code.integer(value))
        return self.code.value(f"atomicrmw add ptr {self.name}, {operand} seq_cst", int64)

    def replace_if(self, expected: Operand, value: Operand) -> Value:
        """Compare and swap; true if it swapped."""
        operands = ", ".join(typed(self.code.integer(each)) for each in (expected, value))
        pair = self.code.assign(f"cmpxchg ptr {self.name}, {operands} seq_cst seq_cst")
        return self.code.value(f"extractvalue {{i64, i1}} {pair}, 1", bool_)
