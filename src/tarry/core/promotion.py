"""Which dtype mixed operands are computed in, and which casts a write may make."""

from __future__ import annotations

from collections.abc import Iterable
from enum import IntEnum
from functools import cache, reduce
from itertools import combinations
from typing import NamedTuple

from tarry.core import dtypes
from tarry.core.dtypes import DType
from tarry.core.errors import DTypeError
from tarry.core.options import Promotion


class Tier(IntEnum):
    """An operand of a lower tier counts only if its kind is higher."""

    NUMBER = 0
    ZERO_DIMENSIONAL = 1
    TENSOR = 2


class Operand(NamedTuple):
    dtype: DType
    """For a Python number: bool, int64, the default float or its complex dtype."""
    tier: Tier


def category(dtype: DType) -> int:
    """Bools, integers, floats and complex numbers, in ascending order."""
    return 3 if dtype.is_complex else 2 if dtype.is_float else 1 if dtype.is_integer else 0


def _refuse_if_unmixable(left: DType, right: DType) -> None:
    for one, other in ((left, right), (right, left)):
        if one is dtypes.uint64 and other.is_signed:
            raise DTypeError(f"no dtype holds both {left} and {right}: convert one with astype")
        if one in dtypes.QUANTIZED:
            raise DTypeError(f"{one} is never promoted, here with {other}: convert one with astype")


def _across_tiers(higher: DType, lower: DType) -> DType:
    if lower.is_complex and higher.is_float:
        return higher.complex
    return max(higher, lower, key=category)


@cache
def promote(left: DType, right: DType) -> DType:
    """The array API standard's table, extended across kinds as PyTorch extends it."""
    if left is right:
        return left
    _refuse_if_unmixable(left, right)
    if left.is_inexact and right.is_inexact and (left.is_complex or right.is_complex):
        return promote(left.real, right.real).complex
    if category(left) != category(right):
        return max(left, right, key=category)
    if left.kind is right.kind:
        if left.bits == right.bits:  # float16 and bfloat16: neither holds the other.
            return dtypes.float32
        return left if left.bits > right.bits else right
    signed, unsigned = (left, right) if left.is_signed else (right, left)
    return dtypes.integer(max(signed.bits, 2 * unsigned.bits), signed=True)


@cache
def _result_type(operands: tuple[Operand, ...], mode: Promotion) -> DType:
    tiers: dict[Tier, list[DType]] = {}
    for dtype, tier in operands:
        if tier is Tier.ZERO_DIMENSIONAL and mode != "torch":
            tier = Tier.TENSOR
        tiers.setdefault(tier, []).append(dtype)
    if mode == "strict" and len(distinct := dict.fromkeys(tiers.get(Tier.TENSOR, ()))) > 1:
        raise DTypeError(
            f"{' and '.join(map(str, distinct))} do not mix under promotion='strict': "
            "convert one with astype"
        )
    tensors = dict.fromkeys(dtype for dtype, tier in operands if tier is not Tier.NUMBER)
    for left, right in combinations(tensors, 2):
        _refuse_if_unmixable(left, right)
    # Highest kind first, so that the answer does not depend on the operands' order.
    results = [
        reduce(promote, sorted(tiers[tier], key=category, reverse=True))
        for tier in sorted(tiers, reverse=True)
    ]
    return reduce(_across_tiers, results)


def result_type(operands: Iterable[Operand], mode: Promotion) -> DType:
    return _result_type(tuple(operands), mode)


def can_write(value: DType, target: DType) -> bool:
    """Whether `out=` or an in-place operator may cast so: within a kind, or upward."""
    return category(value) <= category(target)
