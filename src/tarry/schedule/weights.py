"""Laying out the weights of a convolution in the order in which its kernel reads them.

Checkpoints hold them by feature, then channel, then tap, and every position of every image reads
them the other way round. So a launch of its own turns them first. Where it reads nothing but an
input, a back end may keep its result for as long as that input lives.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tarry.core import sizes
from tarry.core.sizes import Size, Symbol
from tarry.schedule.indexing import flatten, flatten_loops, symbols_that_vary, variable
from tarry.schedule.kernel import Fold, Kernel, Load, Loops, Panels, Stage, Store, Term, in_order
from tarry.schedule.launch import Array, Launch
from tarry.schedule.loops import distance


def lay_out_weights(
    launches: Sequence[Launch], inputs: Mapping[Array, int], panel_bytes: int
) -> tuple[list[Launch], list[Launch]]:
    """The launches that depend on one input alone, and the rest in order."""
    ahead: list[Launch] = []
    rest: list[Launch] = []
    for launch in launches:
        while (fold := next(filter(_needs_layout, launch.kernel.find(Fold)), None)) is not None:
            turning, launch = _turn(launch, fold, panel_bytes)
            if _is_fixed(turning.kernel) and turning.reads[0] in inputs:
                ahead.append(_alone(turning))
            else:
                rest.append(turning)
        rest.append(launch)
    return ahead, rest


def _needs_layout(fold: Fold) -> bool:
    if not fold.is_convolution:
        return False
    _, weight = fold.operands[0].operands
    return (
        not isinstance(weight, Panels)
        and not weight.variables <= set(fold.loops)
        and not any(isinstance(term, Stage) for term in in_order([weight]))
    )


def _turn(launch: Launch, fold: Fold, panel_bytes: int) -> tuple[Launch, Launch]:
    """The launch that stores the fold's weight, and `launch` reading that."""
    image, weight = fold.operands[0].operands
    loads = [term for term in in_order([image]) if isinstance(term, Load)]
    features = sorted(weight.variables - image.variables - set(fold.loops), key=repr)
    shared = sorted((weight.variables | set(fold.loops)).difference(features), key=repr)
    values: dict[Symbol, Size] = {}
    loops: Loops
    if fold.is_matrix_product and len(features) == 1:
        (feature,), width = features, panel_bytes // fold.dtype.itemsize
        groups = [loop for loop in shared if loop not in fold.loops]
        panel = variable("panel", sizes.ceil_divide(feature.extent, width))
        lane = variable("lane", width)
        loops = (*groups, panel, *fold.loops, lane)
        # The last panel is filled up with the last feature.
        values[feature] = sizes.minimum(panel * width + lane, feature.extent - 1)
        place = (*groups, feature // width, *fold.loops, feature - feature // width * width)
        index = flatten(place, tuple(loop.extent for loop in loops))
    else:
        width = 1
        loops = (*features, *sorted(shared, key=lambda loop: -distance(loads, loop)))
        index = flatten_loops(loops)

    slot = len(launch.arrays)
    arrays = (*launch.arrays, Array(sizes.product(loop.extent for loop in loops), fold.dtype))
    turning = Kernel(loops, (Store(slot, flatten_loops(loops), weight),)).with_loops((), (), values)
    product = replace(
        fold.operands[0], operands=(image, Panels(fold.dtype, (), index, (), slot, width))
    )

    def rule(original: Term, term: Term) -> Term:
        return replace(term, operands=(product,)) if original is fold else term

    return (
        launch._replace(kernel=turning, arrays=arrays, base=None),
        launch._replace(kernel=launch.kernel.with_terms(rule), arrays=arrays),
    )


def _is_fixed(kernel: Kernel) -> bool:
    """Whether it only moves the elements of one array, and always in the same way."""
    (store,) = kernel.stores
    return (
        isinstance(store.value, Load)
        and not store.value.lookups
        and all(isinstance(loop.extent, int) for loop in kernel.loops)
        and sizes.symbols_of(store.value.index) == symbols_that_vary(store.value.index)
    )


def _alone(launch: Launch) -> Launch:
    """A fixed launch in a form that is equal wherever the same weights are turned the same way."""
    kernel, (store,) = launch.kernel, launch.kernel.stores
    assert isinstance(store.value, Load)
    renamed = tuple(variable(f"w{k}", loop.extent) for k, loop in enumerate(kernel.loops))
    alone = Kernel(kernel.loops, (Store(1, store.index, replace(store.value, slot=0)),))
    alone = alone.with_loops(kernel.loops, renamed, dict(zip(kernel.loops, renamed)))
    return Launch(alone, (*launch.reads, *launch.writes), nodes=launch.nodes)
