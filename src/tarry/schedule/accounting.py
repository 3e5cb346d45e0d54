"""What a launch reads, writes and computes, counted for explanations and profiles."""

from __future__ import annotations

from collections.abc import Iterable

from tarry.core import sizes
from tarry.core.sizes import Size, Symbol, Variable
from tarry.ir import primitives
from tarry.schedule.indexing import variables_of
from tarry.schedule.kernel import Apply, Argument, Fold, Kernel, Load, Stage
from tarry.schedule.launch import Array, Launch

_NOT_ARITHMETIC = (primitives.CONVERT, primitives.BITCAST, primitives.SELECT)


def operations(kernel: Kernel) -> tuple[str, ...]:
    return tuple({term.primitive.name: None for term in kernel.find(Apply) if _is_work(term)})


def _is_work(term: Apply) -> bool:
    """Whether it is more than the rounding of a scalar argument to its dtype."""
    return term.primitive is not primitives.CONVERT or not isinstance(term.operands[0], Argument)


def action(stage: Stage) -> str:
    return stage.combiner.name if isinstance(stage, Fold) else type(stage).__name__.lower()


def extent(loop: Variable) -> Size:
    """Its extent. That of the loop within a block is the first block's."""
    first: dict[Symbol, Size] = dict.fromkeys(variables_of(loop.extent), 0)
    return sizes.substitute(loop.extent, first)


def _points(loops: Iterable[Variable]) -> Size:
    return sizes.product(map(extent, loops))


def accesses(launch: Launch) -> tuple[dict[Array, Size], dict[Array, Size]]:
    """How many loads there are from each array, and how many stores to each."""
    # An update depends on its base without reading it.
    read: dict[Array, Size] = {} if launch.base is None else {launch.base: 0}
    for load in launch.kernel.find(Load):
        array = launch.arrays[load.slot]
        read[array] = read.get(array, 0) + _points(load.variables)
    written: dict[Array, Size] = {}
    for store, array in zip(launch.kernel.stores, launch.writes):
        points = _points(variables_of(store.index) | store.value.variables)
        written[array] = written.get(array, 0) + points
    return read, written


def flops(kernel: Kernel) -> Size:
    applied = (
        _points(term.variables)
        for term in kernel.find(Apply)
        if term.operands[-1].dtype.is_float and term.primitive not in _NOT_ARITHMETIC
    )
    folded = (
        _points({*fold.variables, *fold.loops})
        for fold in kernel.find(Fold)
        for operand in fold.operands
        if operand.dtype.is_float
    )
    return sizes.total([*applied, *folded])
