"""A schedule as text for people: each kernel's loops, stages, traffic and source lines."""

from __future__ import annotations

from collections.abc import Iterator

from tarry.backends.cpu import tiling
from tarry.backends.cpu.plan import plan_kernel
from tarry.backends.cpu.target import Target
from tarry.backends.cpu.vectorise import vectorise
from tarry.core import options, sizes
from tarry.core.sizes import Size
from tarry.schedule.kernel import Apply, Fold, Kernel, Loops, Stage
from tarry.schedule.launch import Array, Launch
from tarry.schedule.scheduler import Schedule


def describe(schedule: Schedule, target: Target) -> str:
    count = len(schedule.launches)
    lines = [f"{count} kernel{'s' * (count != 1)}, {schedule.memory.arena} bytes of temporaries"]
    for number, launch in enumerate(schedule.launches):
        lines += ["", f"kernel {number}"]
        lines += [f"  {name:<9}{text}" for name, text in _facts(launch, schedule, target) if text]
    return "\n".join(lines)


def _facts(launch: Launch, schedule: Schedule, target: Target) -> Iterator[tuple[str, str]]:
    kernel, places = launch.kernel, schedule.memory.places
    yield "from", ", ".join(dict.fromkeys(map(str, launch.sources)))
    yield "computes", ", ".join({term.primitive.name: None for term in kernel.find(Apply)})
    yield from _loops(kernel, target)
    yield "tasks", str(_typical(plan_kernel(kernel, target).tasks))

    def listed(array: Array) -> str:
        return f"{array.dtype}[{array.count}]"

    sources = [places[array] for array in (*launch.reads, launch.base) if array is not None]
    yield "reads", ", ".join(map(listed, dict.fromkeys(launch.reads)))
    yield (
        "writes",
        ", ".join(
            listed(array) + " in place" * (places[array] in sources) for array in launch.writes
        ),
    )


def _typical(tasks: Size) -> Size:
    return sizes.substitute(tasks, {tiling.THREADS: options.current().threads})


def _loops(kernel: Kernel, target: Target) -> Iterator[tuple[str, str]]:
    product = tiling.find_product(kernel, target)
    if product is not None:
        batch = [str(loop.extent) for loop in kernel.loops if loop not in product.axes]
        rows, columns, depth = (loop.extent for loop in product.axes)
        tile = f"{product.tile.rows} x {product.tile.columns}"
        yield "loops", " x ".join(batch)
        yield "product", f"{rows} x {depth} by {depth} x {columns}, packed, in tiles of {tile}"
        return
    layouts = vectorise(kernel, target).layouts

    def listed(loops: Loops) -> str:
        texts = []
        for loop in loops:
            layout = layouts[loop]
            notes = [f"{layout.lanes} lanes"] * (layout.lanes > 1)
            notes += [f"{layout.copies} copies"] * (layout.copies > 1)
            texts.append(f"{loop.extent} ({', '.join(notes)})" if notes else str(loop.extent))
        return " x ".join(texts)

    yield "loops", listed(kernel.loops)
    for stage in kernel.find(Stage):
        action = stage.combiner.name if isinstance(stage, Fold) else type(stage).__name__.lower()
        yield "stage", f"{action} over {listed(stage.loops) or 1}"
