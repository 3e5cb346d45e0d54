"""How LLVM spells types, constants and the names of instructions."""

from __future__ import annotations

import math
import struct
import sys

from tarry.codegen.builder import Value
from tarry.core.dtypes import DType, bool_, float32, float64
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


def instruction_for(operation: str, dtype: DType) -> str:
    found = _INSTRUCTIONS[operation][0 if dtype.is_float else 1 if dtype.is_signed else 2]
    assert found is not None and not dtype.is_narrow_float, f"no {operation} on {dtype}"
    return found


def type_of(dtype: DType, lanes: int = 1) -> str:
    element = {float32: "float", float64: "double", bool_: "i1"}.get(dtype, f"i{dtype.bits}")
    return vector_of(element, lanes)


def vector_of(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


def suffix_of(dtype: DType, lanes: int) -> str:
    """What tells an intrinsic's versions apart."""
    kind = "f" if dtype in (float32, float64) else "i"
    return ("" if lanes == 1 else f"v{lanes}") + f"{kind}{dtype.bits}"


def typed(value: Value) -> str:
    return f"{type_of(value.dtype, value.lanes)} {value.name}"


def literal(value: float, dtype: DType) -> str:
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
