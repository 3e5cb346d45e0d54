"""Laying out a contraction's right factor ahead of it, in the order in which it will be read.

Left to itself each task packs the part that it needs, so tasks have to be few. With the factor
laid out by a launch of its own, they can be as small as keeps every thread busy to the end, and
products that share a factor pack it once. A convolution always works this way. Where its weights
are an input, a back end may keep their new form for as long as that input lives.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from tarry.core import sizes
from tarry.core.sizes import Size, Variable
from tarry.ir.literal import Literal
from tarry.schedule.indexing import flatten, flatten_loops, symbols_that_vary, trips, variable
from tarry.schedule.kernel import (
    Argument,
    Constant,
    Fold,
    Kernel,
    Load,
    Loops,
    Panels,
    Stage,
    Store,
    Term,
    in_order,
)
from tarry.schedule.launch import BATCH, FIRST_ROW, Array, Launch, steps_of
from tarry.schedule.loops import distance, plan_loops
from tarry.schedule.products import sides_of, small_group

# The bytes of a factor that is laid out ahead. Below them every task can afford to pack it, and
# above them it has blocks enough to give each task its own.
FACTOR_BYTES = range(1 << 17, 1 << 20)
# Rows over which it is worth the extra trip through memory.
FEWEST_ROWS = 192


class Packing(NamedTuple):
    """Kernels that make `target` from the input `source` alone. They take the two in that order."""

    kernels: tuple[Kernel, ...]
    target: Array
    source: Array


class _Turn(NamedTuple):
    packings: tuple[Kernel, ...]
    """They store to slot 0, and are equal wherever the same work is done on other arrays."""
    length: Size
    sources: tuple[int, ...]
    """The slots of the original kernel that they read, as their slots 1, 2 and so on."""
    reader: Kernel
    may_be_kept: bool
    """Whether it is a weight whose new form follows from its one source alone."""


def lay_out_factors(
    launches: Sequence[Launch], inputs: Mapping[Array, int], panel_bytes: int
) -> tuple[list[Packing], list[Launch]]:
    """The inputs that are laid out as weights, and all other launches in order."""
    ahead: list[Packing] = []
    rest: list[Launch] = []
    packed: dict[object, Array] = {}
    for step in steps_of(launches):
        readers = []
        for launch in step:
            while turn := _turn((launch.part or launch).kernel, len(launch.arrays), panel_bytes):
                last, sources = turn.packings[-1], tuple(launch.arrays[k] for k in turn.sources)
                key = (turn.packings, sources, launch.scalars if last.find(Argument) else ())
                if key not in packed:
                    packed[key] = Array(turn.length, last.stores[0].value.dtype)
                    if turn.may_be_kept and sources[0] in inputs:
                        ahead.append(Packing(turn.packings, packed[key], sources[0]))
                    else:
                        arrays = (packed[key], *sources)
                        rest += [
                            Launch(k, arrays, launch.scalars, launch.nodes) for k in turn.packings
                        ]
                launch = _running(launch, turn.reader, packed[key])
            readers.append(launch)
        rest += readers
    return ahead, rest


def _running(launch: Launch, kernel: Kernel, extra: Array) -> Launch:
    launch = launch._replace(arrays=(*launch.arrays, extra))
    if launch.part is None:
        return launch._replace(kernel=kernel)
    return launch._replace(part=launch.part._replace(kernel=kernel))


@lru_cache(maxsize=1024)
def _turn(kernel: Kernel, free_slot: int, panel_bytes: int) -> _Turn | None:
    if not any(fold.is_convolution or fold.is_matrix_product for fold in kernel.find(Fold)):
        return None
    kernel = plan_loops(kernel)
    for fold in kernel.find(Fold):
        if fold.is_convolution and _can_go_ahead(weight := fold.operands[0].operands[1], fold):
            image = fold.operands[0].operands[0]
            features = [v for v in kernel.loops if v in weight.variables - image.variables]
            has_tiles = fold.is_matrix_product and small_group(kernel) is None
            column = features[0] if has_tiles and len(features) == 1 else None
            return _turned(kernel, fold, image, weight, column, free_slot, panel_bytes)
    if (sides := sides_of(kernel)) is None or not _can_go_ahead(sides.right, sides.fold):
        return None
    fold, row, column, left, right = sides
    elements = trips(right.variables)
    rows = trips(left.variables - right.variables)
    # Weights in a narrow format are never widened whole.
    is_narrow = any(term.dtype.bits < fold.dtype.bits for term in in_order([right]))
    # A matrix times its own transpose may need only half of the work.
    is_mirrored = right is _alone(left).with_loops((), (), {row: column}).stores[0].value
    if (
        is_narrow
        or is_mirrored
        or rows < FEWEST_ROWS
        or elements * fold.dtype.itemsize not in FACTOR_BYTES
        or right.variables != {column, *fold.loops}
    ):
        return None
    return _turned(kernel, fold, left, right, column, free_slot, panel_bytes)


def _alone(term: Term) -> Kernel:
    return Kernel((), (Store(0, 0, term),))


def _can_go_ahead(factor: Term, fold: Fold) -> bool:
    if isinstance(factor, Panels) or factor.variables <= set(fold.loops):
        return False
    alone = _alone(factor)
    used = [*alone.indices, *(loop.extent for loop in factor.variables)]
    is_per_strip = any({BATCH, FIRST_ROW} & sizes.symbols_of(size) for size in used)
    return not is_per_strip and not alone.find(Stage)


def _turned(
    kernel: Kernel,
    fold: Fold,
    left: Term,
    right: Term,
    column: Variable | None,
    slot: int,
    panel_bytes: int,
) -> _Turn:
    """Put `right` in panels along `column`. With none, order it as `left` is in memory."""
    outer = sorted(right.variables - {*fold.loops, column}, key=repr)
    features = small_group(kernel)
    loops: Loops
    if column is None:
        loads, width = [term for term in in_order([left]) if isinstance(term, Load)], 1
        # Loops that `left` ignores go outermost.
        loops = tuple(sorted([*outer, *fold.loops], key=lambda v: -(distance(loads, v) or 1 << 62)))
        if features is not None:
            # Unless they are what takes the lanes. Each group's weights then lie together.
            loops = (*(each for each in outer if each is not features), *fold.loops, features)
        index = flatten_loops(loops)
        packings = [Kernel(loops, (Store(0, index, right),))]
    else:
        width = panel_bytes // fold.dtype.itemsize
        panel = variable("panel", sizes.ceil_divide(column.extent, width))
        lane = variable("lane", width)
        loops = (*outer, panel, *fold.loops, lane)
        whole = Kernel(loops, (Store(0, flatten_loops(loops), right),))
        packings = _in_panels(whole, column, panel, lane)
        place = (*outer, column // width, *fold.loops, column - column // width * width)
        index = flatten(place, tuple(loop.extent for loop in loops))

    product = replace(
        fold.operands[0], operands=(left, Panels(fold.dtype, (), index, (), slot, width))
    )
    has_tiles = fold.is_matrix_product and features is None
    turned = replace(fold, operands=(product,), is_matrix_product=has_tiles)
    reader = kernel.with_terms(lambda original, term: turned if original is fold else term)
    sources = tuple({load.slot: None for load in _alone(right).find(Load)})
    canonical = tuple(_canonical(each, sources) for each in packings)
    count = sizes.product(loop.extent for loop in loops)
    may_be_kept = fold.is_convolution and len(sources) == 1 and all(map(_is_fixed, canonical))
    return _Turn(canonical, count, sources, reader, may_be_kept)


def _in_panels(kernel: Kernel, column: Variable, panel: Variable, lane: Variable) -> list[Kernel]:
    """`kernel` for the whole panels, then what clears any last panel and fills a part of it."""
    (store,), width = kernel.stores, lane.extent
    count = column.extent // width
    whole, last = variable("whole", count), variable("last", panel.extent - count)
    within = variable("within", column.extent % width)
    # The spare lanes' sums are thrown away, but junk in them could be slow denormals.
    zero = Constant(store.value.dtype, (), Literal.of(0, store.value.dtype))

    def part(value: Term, panels: Variable, lanes: Variable, first: Size) -> Kernel:
        loops = tuple({panel: panels, lane: lanes}.get(loop, loop) for loop in kernel.loops)
        values = {panel: first + panels, lane: lanes, column: (first + panels) * width + lanes}
        filled = Kernel(kernel.loops, (replace(store, value=value),))
        return filled.with_loops(kernel.loops, loops, dict(values.items()))

    parts = [
        part(store.value, whole, lane, 0),
        part(zero, last, lane, count),
        part(store.value, last, within, count),
    ]
    return [each for each in parts if all(loop.extent != 0 for loop in each.loops)]


def _canonical(kernel: Kernel, sources: tuple[int, ...]) -> Kernel:
    kernel = kernel.with_terms(
        lambda _, term: (
            replace(term, slot=sources.index(term.slot) + 1) if isinstance(term, Load) else term
        )
    )
    renamed = tuple(variable(f"w{k}", loop.extent) for k, loop in enumerate(kernel.loops))
    return kernel.with_loops(kernel.loops, renamed, dict(zip(kernel.loops, renamed)))


def _is_fixed(kernel: Kernel) -> bool:
    """Whether it only moves elements, and always in the same way."""
    return (
        all(isinstance(term, (Load, Constant)) and not term.operands for term in kernel.terms)
        and all(isinstance(loop.extent, int) for loop in kernel.loops)
        and all(sizes.symbols_of(index) == symbols_that_vary(index) for index in kernel.indices)
    )
