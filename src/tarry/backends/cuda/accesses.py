"""Loads and stores of one element, or of up to 16 bytes at once.

Memory is only ever touched as unsigned integers. A result may overwrite an operand of another
dtype, and a compiler that saw two types would be free to store the one before loading the other.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import reduce

from tarry.backends.cuda.cpp import Code, unsigned
from tarry.codegen.builder import Value
from tarry.core.dtypes import DType, bool_, int8, uint8, uint16, uint32, uint64


def stored_as(dtype: DType) -> DType:
    """What a pointer to elements of `dtype` points to."""
    return uint8 if dtype.is_packed else unsigned(dtype)


def to_bits(value: Value) -> Value:
    return value.to(uint8) if value.dtype is bool_ else value.bitcast(unsigned(value.dtype))


def from_bits(bits: Value, dtype: DType) -> Value:
    """The element in the low bits of an unsigned integer. An int4 comes as an int8."""
    code = bits.code
    assert isinstance(code, Code)
    if dtype.is_packed:
        return code.value(f"(int8)({bits.name} << 4) >> 4", int8)
    if dtype is bool_:
        return code.value(f"(uint8){bits.name} != 0", bool_)
    return bits.bitcast(dtype) if dtype.bits < 32 else bits.to(unsigned(dtype)).bitcast(dtype)


def load(code: Code, pointer: str, index: Value, dtype: DType) -> Value:
    if not dtype.is_packed:
        return from_bits(code.effect(f"{pointer}[{index.name}]", stored_as(dtype)), dtype)
    half = f"{pointer}[{index.name} >> 1] >> ({index.name} & 1) * 4"
    return from_bits(code.effect(half, uint8), dtype)


def store(code: Code, pointer: str, index: Value, value: Value) -> str:
    """The statement, for the caller to guard."""
    return f"{pointer}[{index.name}] = {to_bits(value).name};"


def load_vector(code: Code, pointer: str, index: Value, dtype: DType, lanes: int) -> list[Value]:
    """Neighbours that fill at most 16 bytes, from an address that is a multiple of their size."""
    bits = lanes * dtype.bits
    kind, word = _vector_type(code, bits, dtype)
    place = f"{pointer} + {f'({index.name} >> 1)' if dtype.is_packed else index.name}"
    name = code.fresh("w")
    code.line(f"{kind} {name} = *(const {kind}*)({place});")
    elements = []
    for lane in range(lanes):
        number, shift = divmod(lane * dtype.bits, word.bits)
        whole = f"{name}.word[{number}]" if bits > word.bits else name
        part = code.value(f"{whole} >> {shift}", word) if shift else code.named(whole, word)
        elements.append(from_bits(part, dtype))
    return elements


def store_vector(code: Code, pointer: str, index: Value, values: Sequence[Value]) -> str:
    """The statement that is the reverse of `load_vector`."""
    dtype = values[0].dtype
    kind, word = _vector_type(code, len(values) * dtype.bits, dtype)
    each = word.bits // dtype.bits
    words = []
    for first in range(0, len(values), each):
        parts = [to_bits(value).to(word) for value in values[first : first + each]]
        shifted = (part << k * dtype.bits if k else part for k, part in enumerate(parts))
        words.append(reduce(operator.or_, shifted).name)
    return f"*({kind}*)({pointer} + {index.name}) = {kind}{{{', '.join(words)}}};"


def _vector_type(code: Code, bits: int, dtype: DType) -> tuple[str, DType]:
    """The C++ type of `bits` of elements, and that of the words that it is made of."""
    word = {8: uint8, 16: uint16}.get(bits, uint64 if dtype.bits == 64 else uint32)
    if bits == word.bits:
        return word.name, word
    name = f"{word}x{bits // word.bits}"
    code.define(f"struct alignas({bits // 8}) {name} {{ {word} word[{bits // word.bits}]; }};")
    return name, word
