"""The facts of a schedule: each kernel's loops, stages, threads, traffic and arithmetic."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

from tarry.backends.cpu import tiling
from tarry.backends.cpu.plan import plan_kernel
from tarry.backends.cpu.target import Target
from tarry.backends.cpu.vectorise import vectorise
from tarry.backends.facts import (
    KernelFacts,
    LoopFacts,
    ProductFacts,
    ProgramFacts,
    StageFacts,
    Traffic,
)
from tarry.core import options, sizes
from tarry.core.sizes import Shape, Size, Symbol, Variable
from tarry.ir import primitives
from tarry.schedule.indexing import variables_of
from tarry.schedule.kernel import Apply, Argument, Fold, Kernel, Load, Loops, Stage
from tarry.schedule.launch import Array, Launch
from tarry.schedule.scheduler import Schedule

_NOT_ARITHMETIC = (primitives.CONVERT, primitives.BITCAST, primitives.SELECT)


def describe(schedule: Schedule, target: Target) -> ProgramFacts:
    written = {array for launch in schedule.launches for array in launch.writes}
    places = schedule.memory.places
    # Weights that were laid out ahead are shown as the input that they came from.
    originals = {packing.target: packing.source for packing in schedule.packings}
    inputs = tuple(
        (places[originals.get(array, array)].number, array)
        for array, place in places.items()
        if place.space == "input" and array not in written
    )
    kernels = tuple(_kernel(launch, schedule, target) for launch in schedule.launches)
    return ProgramFacts(kernels, inputs, schedule.outputs, schedule.memory.arena)


def _kernel(launch: Launch, schedule: Schedule, target: Target) -> KernelFacts:
    kernel, threads = tiling.flattened(launch.kernel), options.current().threads
    sized = plan_kernel(tiling.flattened((launch.part or launch).kernel), target)
    tasks, strip = sized.tasks, launch.part and launch.part.strip
    if strip:
        tasks = strip.batches * sizes.ceil_divide(strip.rows, strip.height)
    tasks = sizes.substitute(tasks, {tiling.THREADS: threads})
    facts = KernelFacts(
        launch.nodes,
        tuple({term.primitive.name: None for term in kernel.find(Apply) if _is_work(term)}),
        *_traffic(launch, schedule),
        tasks=tasks,
        threads=sizes.maximum(sizes.minimum(tasks, threads), 1),
        strip=(strip.height, strip.rows) if strip else None,
        flops=_flops(kernel),
        code=sized.plan,
    )
    product = tiling.find_product(kernel, target)
    if product is not None:
        batch = tuple(LoopFacts(loop.extent) for loop in kernel.loops if loop not in product.axes)
        (rows, columns, depth), tile = (loop.extent for loop in product.axes), product.tile
        shape = (tile.rows, tile.columns)
        return facts._replace(
            loops=batch, product=ProductFacts(rows, depth, columns, shape, tile.lanes)
        )

    layouts = vectorise(kernel, target).layouts
    shapes = {each.shape: None for node in launch.nodes[::-1] for each in (node, *node.operands)}

    def listed(loops: Loops) -> tuple[LoopFacts, ...]:
        return tuple(
            LoopFacts(
                _extent(loop), _merged(loop, shapes), layouts[loop].lanes, layouts[loop].copies
            )
            for loop in loops
        )

    stages = tuple(
        StageFacts(
            stage.combiner.name if isinstance(stage, Fold) else type(stage).__name__.lower(),
            listed(stage.loops),
        )
        for stage in kernel.find(Stage)
    )
    return facts._replace(loops=listed(kernel.loops), stages=stages)


def _is_work(term: Apply) -> bool:
    """Whether it is more than the rounding of a scalar argument to its dtype."""
    return term.primitive is not primitives.CONVERT or not isinstance(term.operands[0], Argument)


def _extent(loop: Variable) -> Size:
    """Its extent. That of the loop within a block is the first block's."""
    first: dict[Symbol, Size] = dict.fromkeys(variables_of(loop.extent), 0)
    return sizes.substitute(loop.extent, first)


def _points(loops: Iterable[Variable]) -> Size:
    return sizes.product(map(_extent, loops))


def _merged(loop: Variable, shapes: Iterable[Shape]) -> Shape:
    """The neighbouring axes of one of `shapes` whose points are the loop's."""
    for shape in shapes:
        axes = tuple(extent for extent in shape if extent != 1)
        if loop.extent in axes:
            continue
        for first, last in itertools.combinations(range(len(axes)), 2):
            if sizes.product(axes[first : last + 1]) == loop.extent:
                return axes[first : last + 1]
    return ()


def _traffic(launch: Launch, schedule: Schedule) -> tuple[tuple[Traffic, ...], tuple[Traffic, ...]]:
    kernel, places = launch.kernel, schedule.memory.places
    # An update depends on its base without reading it.
    read: dict[Array, Size] = {} if launch.base is None else {launch.base: 0}
    for load in kernel.find(Load):
        array = launch.arrays[load.slot]
        read[array] = read.get(array, 0) + _points(load.variables)
    occupied = [places[array] for array in read]

    def traffic(array: Array, accesses: Size, is_in_place: bool = False) -> Traffic:
        touched = sizes.minimum(accesses, array.count)
        is_cached = launch.part is not None and array in launch.part.strip.private
        return Traffic(array, array.dtype, array.count, touched, is_in_place, is_cached)

    written: dict[Array, Size] = {}
    for store, array in zip(kernel.stores, launch.writes):
        points = _points(variables_of(store.index) | store.value.variables)
        written[array] = written.get(array, 0) + points
    writes = tuple(
        traffic(array, points, places[array] in occupied) for array, points in written.items()
    )
    return tuple(itertools.starmap(traffic, read.items())), writes


def _flops(kernel: Kernel) -> Size:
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
