"""The facts of a schedule: each kernel's loops, stages, threads, traffic and arithmetic."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

from tarry.backends.cpu import chains, tiling
from tarry.backends.cpu.plan import plan_kernel
from tarry.backends.cpu.product_tasks import THREADS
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
from tarry.core.sizes import Shape, Size, Variable
from tarry.schedule import accounting
from tarry.schedule.kernel import Loops, Stage
from tarry.schedule.launch import Array, Launch
from tarry.schedule.scheduler import Schedule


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
        tasks = chains.tasks_of(strip, tasks)
    tasks = sizes.substitute(tasks, {THREADS: threads})
    facts = KernelFacts(
        launch.nodes,
        accounting.operations(kernel),
        *_traffic(launch, schedule),
        tasks=tasks,
        threads=sizes.maximum(sizes.minimum(tasks, threads), 1),
        strip=(strip.height, strip.rows) if strip else None,
        flops=accounting.flops(kernel),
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
                accounting.extent(loop),
                _merged(loop, shapes),
                layouts[loop].lanes,
                layouts[loop].copies,
            )
            for loop in loops
        )

    stages = tuple(
        StageFacts(accounting.action(stage), listed(stage.loops)) for stage in kernel.find(Stage)
    )
    return facts._replace(loops=listed(kernel.loops), stages=stages)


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
    (read, written), places = accounting.accesses(launch), schedule.memory.places
    occupied = [places[array] for array in read]

    def traffic(array: Array, accesses: Size, is_in_place: bool = False) -> Traffic:
        touched = sizes.minimum(accesses, array.count)
        is_cached = launch.part is not None and array in launch.part.strip.private
        return Traffic(array, array.dtype, array.count, touched, is_in_place, is_cached)

    writes = tuple(
        traffic(array, points, places[array] in occupied) for array, points in written.items()
    )
    return tuple(itertools.starmap(traffic, read.items())), writes
