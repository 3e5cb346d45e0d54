"""The loop planner: as few loops as a kernel's indices allow, in memory order."""

from __future__ import annotations

from functools import lru_cache
from itertools import pairwise

from tarry.core import sizes
from tarry.core.sizes import Size, Variable
from tarry.schedule.indexing import operations_in, typical, variable
from tarry.schedule.kernel import Fold, Kernel, Load, Loops, Panels, Scan, Stage, in_order


@lru_cache(maxsize=1024)
def plan_loops(kernel: Kernel) -> Kernel:
    kernel = _merge_all(kernel)
    while (split := _split_one(kernel)) is not None:
        kernel = split
    for loops in [fold.loops for fold in kernel.find(Fold)]:
        kernel = _order_fold(kernel, loops)
    return _merge_all(kernel)


def _nests(kernel: Kernel) -> list[Loops]:
    return [kernel.loops, *(stage.loops for stage in kernel.find(Stage))]


def _merge_all(kernel: Kernel) -> Kernel:
    while (merged := _merge_one(kernel)) is not None:
        kernel = merged
    return kernel


def _merge_one(kernel: Kernel) -> Kernel | None:
    """Make one loop of two neighbours that every index uses only as `outer * extent + inner`."""
    for nest in _nests(kernel):
        for position, (outer, inner) in enumerate(pairwise(nest)):
            together: dict[sizes.Symbol, Size] = {outer: 0, inner: outer * inner.extent + inner}
            if all(sizes.substitute(index, together) == index for index in kernel.indices):
                merged = variable(outer.name, outer.extent * inner.extent)
                loops = (*nest[:position], merged, *nest[position + 2 :])
                return kernel.with_loops(nest, loops, {outer: 0, inner: merged})
    return None


def _split_one(kernel: Kernel) -> Kernel | None:
    """Make two loops of one that a reshape divides, so that its indices are linear again."""
    whole = {loop for f in kernel.find(Fold) if f.is_matrix_product for loop in f.loops}
    whole |= {loop for scan in kernel.find(Scan) for loop in scan.loops}
    whole |= {loop for panels in kernel.find(Panels) for loop in panels.variables}
    nests = {loop: nest for nest in _nests(kernel) for loop in nest if loop not in whole}
    for index in kernel.indices:
        for operation in operations_in(index):
            if operation.name not in ("div", "mod"):
                continue
            for loop, nest in nests.items():
                if sizes.coefficient_of(operation.left, loop) not in (1, -1):
                    continue
                count = sizes.exact_quotient(loop.extent, operation.right)
                if count is None or count == 1 or operation.right == 1:
                    continue
                outer = variable(f"{loop.name}o", count)
                inner = variable(f"{loop.name}i", operation.right)
                values: dict[sizes.Symbol, Size] = {loop: outer * operation.right + inner}
                if operations_in(sizes.substitute(operation, values)):
                    continue
                position = nest.index(loop)
                loops = (*nest[:position], outer, inner, *nest[position + 1 :])
                return kernel.with_loops(nest, loops, values)
    return None


def distance(loads: list[Load], loop: Variable) -> int:
    """How far a step of `loop` moves through memory, summed over `loads`."""
    strides = [load.stride(loop) for load in loads]
    return sum(1 << 40 if stride is None else magnitude(stride) for stride in strides)


def magnitude(stride: Size) -> int:
    return abs(stride) if isinstance(stride, int) else max(typical(stride), typical(-stride))


def _order_fold(kernel: Kernel, loops: Loops) -> Kernel:
    """Put the loop with the shortest steps innermost.

    Outer loops need no ordering: they follow the output, which was laid out like the inputs.
    """
    if len(loops) < 2:
        return kernel
    fold = next((fold for fold in kernel.find(Fold) if fold.loops == loops), None)
    body = in_order(fold.operands) if fold else []
    if any(isinstance(term, Stage) for term in body) or (fold and fold.is_convolution):
        # Fusion counted on each inner stage staying outside the loops that it does not use, and
        # a window is read in the order of its image.
        return kernel
    loads = [term for term in body if isinstance(term, Load)]
    ordered = sorted(loops, key=lambda loop: -distance(loads, loop))
    return kernel.with_loops(loops, tuple(ordered), {})
