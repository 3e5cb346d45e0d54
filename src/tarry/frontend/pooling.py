"""The greatest element and the average of each window. Results keep the input's memory order."""

from __future__ import annotations

from typing import Any

from tarry.core import guards, sizes
from tarry.core.dtypes import FLOATS, ORDERED, int64
from tarry.core.errors import ArgumentError, ShapeError
from tarry.core.sizes import Size
from tarry.frontend import broadcasting, lines, naming, record, windows
from tarry.frontend.declaration import operation
from tarry.frontend.formulas import Term
from tarry.frontend.storage import static
from tarry.frontend.tensor import Tensor
from tarry.frontend.windows import Padding, PerAxis, Sweep
from tarry.ir import build, combiners, primitives
from tarry.ir.node import Node
from tarry.ir.primitives import Primitive
from tarry.ir.tape import composite


class _Pool:
    """A tensor in its memory order, and the windows on it."""

    def __init__(
        self,
        name: str,
        x: Tensor,
        window: Any,
        stride: Any,
        padding: Any,
        dilation: Any,
        ceil: bool,
    ) -> None:
        windows.spatial_rank(name, x)
        taps = windows.counts(window, x, "kernel_size")
        along = windows.sweeps(x, taps, taps if stride is None else stride, padding, dilation)
        for sweep in along:
            if guards.equal(sweep.extent, 0):
                raise ShapeError(
                    f"{name} needs elements, and an axis of shape {static(x._shape)} is empty",
                    origins=record.origins(("the tensor", x)),
                )
            if not isinstance(padding, str):
                _check_padding(sweep)
        windows.require_room(x, along, overhang=ceil)
        self.x, self.ceil = x, ceil
        self.order = windows.order_of(x)
        in_memory = list(self.order or range(x.ndim))
        self.sweeps = {in_memory.index(axis): sweep for axis, sweep in enumerate(along, 2)}

    def places(self, sweep: Sweep) -> Size:
        if not self.ceil:
            return sweep.slack // sweep.stride + 1
        # A last window may hang over the end, but may not start in the padding there.
        inside = sizes.ceil_divide(sweep.before + sweep.extent, sweep.stride)
        return sizes.minimum(sizes.ceil_divide(sweep.slack, sweep.stride) + 1, inside)

    def _after(self, sweep: Sweep) -> Size:
        """The padding at the end that some window reads, or a bound on it that is a plain int."""
        end = (self.places(sweep) - 1) * sweep.stride + sweep.span
        needed = end - sweep.before - sweep.extent
        if isinstance(needed, int):
            return max(needed, 0)
        return sweep.after + (sweep.stride - 1 if self.ceil else 0)

    def fold(self, primitive: Primitive) -> Term:
        node = record.widened(broadcasting.read_in(self.x, self.x._shape, self.order))
        borders = {axis: (each.before, self._after(each)) for axis, each in self.sweeps.items()}
        node = windows.bordered(
            node, borders, 0 if primitive is primitives.ADD else node.dtype.lowest
        )
        for axis, sweep in self.sweeps.items():
            node = build.slide(node, axis, sweep.span)
            node = lines.part(node, axis, 0, self.places(sweep), sweep.stride)
            node = lines.part(node, len(node.shape) - 1, 0, sweep.taps, sweep.dilation)
        taps = tuple(range(self.x.ndim, len(node.shape)))
        folded = Term(build.reduce([node], taps, combiners.folding(primitive, node.dtype))[0])
        if primitive is primitives.ADD:
            return folded
        return composite("max_pool", folded, Term(node), axes=taps)

    def counts(self, sums: Term, with_padding: bool) -> Term:
        """How many elements each of `sums` is of. What hangs over the padding never counts."""
        shape, whole, partial = sums.node.shape, 1, []
        for axis, sweep in self.sweeps.items():
            low, high = sweep.before, sweep.before + sweep.extent
            if with_padding:
                low, high = 0, high + sweep.after
            if low == 0 and sizes.at_most(self._after(sweep), high - sweep.before - sweep.extent):
                whole *= sweep.taps
                continue
            line = build.convert(_taps_between(sweep, shape[axis], low, high), sums.dtype)
            line = build.reshape(line, lines.resized((1,) * len(shape), axis, shape[axis]))
            partial.append(Term(build.broadcast(line, shape)))
        counts = sums.like(whole)
        for each in partial:
            counts *= each
        return counts

    def result(self, values: Term) -> Tensor:
        made = record.result(values.astype(self.x.dtype).node, self.x.device)
        return broadcasting.restored(made, self.order)


def _check_padding(sweep: Sweep) -> None:
    widest = max(sizes.hint(sweep.before), sizes.hint(sweep.after))
    if widest >= sweep.span:
        raise ArgumentError(
            f"padding of {widest} would fill a whole window, which spans {sweep.span}"
        )


def _taps_between(sweep: Sweep, places: Size, low: Size, high: Size) -> Node:
    """For each place of the window, how many of its taps fall in `low <= position < high`."""
    shape = (places, sweep.taps)
    position = (
        Term(build.iota(shape, 0)) * sweep.stride + Term(build.iota(shape, 1)) * sweep.dilation
    )
    inside = ~(position < Term(build.size(low, shape))) & (position < Term(build.size(high, shape)))
    adding = combiners.folding(primitives.ADD, int64)
    return build.reduce([inside.astype(int64).node], (1,), adding)[0]


@operation(x=ORDERED, names=naming.kept)
def max_pool(
    x: Tensor,
    /,
    kernel_size: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """The greatest element of each window on `(batch, channels, *space)`. NaN wins.

    `stride` defaults to `kernel_size`, and the other arguments are those of `conv`. Padding never
    wins. With `ceil_mode`, a last window may hang over the end.

    >>> x = ty.asarray([[[1, 3, 2, 0, 5]]])
    >>> ty.max_pool(x, 2).tolist(), ty.max_pool(x, 2, ceil_mode=True).tolist()
    ([[[3, 2]]], [[[3, 2, 5]]])
    """
    pool = _Pool("max_pool", x, kernel_size, stride, padding, dilation, ceil_mode)
    return pool.result(pool.fold(primitives.MAXIMUM))


@operation(x=FLOATS, names=naming.kept)
def avg_pool(
    x: Tensor,
    /,
    kernel_size: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """The average of each window on `(batch, channels, *space)`, placed as for `max_pool`.

    Padding counts as zeros, or not at all without `count_include_pad`.

    >>> x = ty.asarray([[[2.0, 4.0, 8.0]]])
    >>> ty.avg_pool(x, 2, padding=1).tolist()
    [[[1.0, 6.0]]]
    >>> ty.avg_pool(x, 2, padding=1, count_include_pad=False).tolist()
    [[[2.0, 6.0]]]
    """
    pool = _Pool("avg_pool", x, kernel_size, stride, padding, dilation, ceil_mode)
    sums = pool.fold(primitives.ADD)
    return pool.result(sums / pool.counts(sums, count_include_pad))
