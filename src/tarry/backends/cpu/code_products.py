"""Sums of products of int8 and int4 codes, with AVX2's integer multiply-adds. They are exact."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

from tarry.backends.cpu.llvm import Function, Pointer
from tarry.backends.cpu.parts import Part, codes_of
from tarry.backends.cpu.target import Target
from tarry.codegen.builder import Value
from tarry.core.dtypes import float32, int4, int8, int16, int32, uint32
from tarry.core.sizes import Variable
from tarry.ir import primitives
from tarry.schedule.kernel import Apply, Load, Term

# The products that one step takes, and the sums that it leaves.
RUN, SUMS = 32, 8
# Flipping the top bit of a signed nibble adds eight to it. This does so to both of a byte's.
_EIGHTS = 0x88 - 0x100


class CodeProduct(NamedTuple):
    narrower: Load
    """int4 or int8."""
    other: Load
    """int8."""

    def sums(self, start: Callable[[Load], Pointer]) -> Value:
        """The next `RUN` products, added up to `SUMS` int32 lanes."""
        narrower, other = (start(load).of(int8) for load in self)
        multiply = _nibbles_by_bytes if self.narrower.dtype is int4 else _bytes_by_bytes
        return multiply(narrower.code, narrower, other)

    def pairs_along(self, blocks: Variable) -> bool:
        """Whether two neighbouring blocks of `RUN` int4 codes fill a register between them."""
        return self.narrower.dtype is int4 and all(load.stride(blocks) == RUN for load in self)

    def paired_sums(self, start: Callable[[Load], Pointer]) -> Value:
        """The products of the next two such blocks. Each block's sums take half of the lanes."""
        packed, other = (start(load).of(int8) for load in self)
        code, raised = packed.code, packed.load(RUN) ^ _EIGHTS
        nibbles = raised & 0xF, (raised.bitcast(uint32) >> 4).bitcast(int8) & 0xF
        halves = other.load(RUN), (other + RUN).load(RUN)
        factors = [code.shuffle(*halves, range(first, 2 * RUN, 2)) for first in (0, 1)]
        return _raised_by_bytes(code, nibbles, factors)


def code_product(part: Part, loop: Variable, target: Target) -> CodeProduct | None:
    """The two arrays of codes that `part` multiplies, if both lie in order along `loop`."""
    if not (target.has("avx2") and part.is_fused and part.terms[0].dtype is float32):
        return None
    first, second = (_stored_codes(factor, loop) for factor in part.terms)
    if first is None or second is None or not (part.trip_scales or part.final_scales):
        return None
    product = CodeProduct(*sorted((first, second), key=lambda load: load.dtype.bits))
    return product if product.other.dtype is int8 else None


def _stored_codes(factor: Term, loop: Variable) -> Load | None:
    codes = codes_of(factor)
    if isinstance(codes, Apply) and codes.primitive is primitives.CONVERT and codes.dtype is int8:
        (codes,) = codes.operands
    if not isinstance(codes, Load) or codes.lookups or codes.stride(loop) != 1:
        return None
    is_whole_bytes = codes.dtype is int8 or (codes.dtype is int4 and (codes.index - loop) % 2 == 0)
    return codes if is_whole_bytes else None


def _bytes_by_bytes(code: Function, left: Pointer, right: Pointer) -> Value:
    """Widened first: the instruction for bytes saturates when both have their full range."""
    first, second = (
        code.avx2(
            "pmadd.wd", int32, *((each + at).load(RUN // 2).to(int16) for each in (left, right))
        )
        for at in (0, RUN // 2)
    )
    return first + second


def _nibbles_by_bytes(code: Function, packed: Pointer, other: Pointer) -> Value:
    """The low nibbles come first and then the high ones.

    The bytes are shuffled to match, which rows that share them do once.
    """
    both = packed.load(RUN // 2)
    twice = code.shuffle(both, both, [*range(RUN // 2)] * 2).bitcast(uint32)
    raised = ((twice >> code.constants([0] * 4 + [4] * 4, uint32)).bitcast(int8) & 0xF) ^ 8
    factors = other.load(RUN)
    factors = code.shuffle(factors, factors, [*range(0, RUN, 2), *range(1, RUN, 2)])
    return _raised_by_bytes(code, [raised], [factors])


def _raised_by_bytes(code: Function, raised: Sequence[Value], factors: Sequence[Value]) -> Value:
    """The instruction for bytes wants one side unsigned, so 8 is added there and taken off here."""
    pairs, excess = (
        reduce(operator.add, (code.avx2("pmadd.ub.sw", int16, *two) for two in zip(side, factors)))
        for side in (raised, [each.like(8) for each in raised])
    )
    return code.avx2("pmadd.wd", int32, pairs - excess, pairs.like(1))
