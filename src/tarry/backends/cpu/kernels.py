"""The function that runs one task of a planned kernel."""

from __future__ import annotations

from tarry.backends.cpu.emitter import Emitter
from tarry.backends.cpu.gemm import emit_product
from tarry.backends.cpu.llvm import Module, Pointer
from tarry.backends.cpu.plan import Plan
from tarry.backends.cpu.target import Target
from tarry.core.dtypes import int64, uint8
from tarry.schedule.kernel import Load, Table

KERNEL = "kernel"


def generate(plan: Plan, target: Target) -> Module:
    """`kernel(arguments, task, scratch)`. A matrix product's last argument is its routine."""
    module = Module(target)
    code = module.function(KERNEL, [int64] * 3)
    address, task, scratch_address = code.parameters
    count = len(plan.slots) + len(plan.scalars) + len(plan.parameters) + (plan.product is not None)
    block = code.pointer(address, int64)
    arguments = iter([(block + number).load() for number in range(count)])
    scratch = code.pointer(scratch_address, uint8)

    arrays: dict[int | Table, Pointer] = {
        slot: code.pointer(next(arguments), uint8) for slot in plan.slots
    }
    scalars = {slot: next(arguments) for slot in plan.scalars}
    parameters = {parameter: next(arguments) for parameter in plan.parameters}
    layouts = dict(plan.layouts)
    emitter = Emitter(code, layouts, parameters, scalars, arrays)
    for load, distance in zip(plan.kernel.find(Load), plan.lookaheads):
        if distance is not None:
            emitter.lookaheads[load] = distance
    for table, offset in zip(plan.kernel.find(Table), plan.tables):
        emitter.arrays[table] = scratch + emitter.addressing.index(offset)

    loops = [loop for loop in plan.kernel.loops if not layouts[loop].is_unrolled]
    ranges = {loop: emitter.whole(loop) for loop in loops}
    for number, (loop, size) in reversed(list(enumerate(plan.blocks))):
        length, extent = emitter.addressing.index(size), ranges[loop].stop
        position = task
        if number > 0:
            pieces = (extent + (length - 1)) / length
            position, task = task % pieces, task / pieces
        start = position * length
        ranges[loop] = ranges[loop]._replace(start=start, stop=(start + length).min(extent))

    if plan.product is None:
        emitter.nest(list(ranges.values()), plan.kernel.stores)
    else:
        emit_product(emitter, plan.kernel, plan.product, ranges, scratch, next(arguments))
    code.finish(task)
    return module
