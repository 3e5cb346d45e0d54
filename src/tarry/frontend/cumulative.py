"""Running sums and products, and differences."""

from __future__ import annotations

from tarry.core import sizes
from tarry.core.dtypes import ALL, DType, Kind, bool_, int64, uint64
from tarry.core.errors import ArgumentError, ShapeError
from tarry.frontend import arguments, importing, lines, manipulation, naming, record
from tarry.frontend.arguments import Operand
from tarry.frontend.declaration import operation
from tarry.frontend.storage import static
from tarry.frontend.tensor import Tensor
from tarry.ir import build, combiners, primitives
from tarry.ir.primitives import Primitive


def _running(
    primitive: Primitive, x: Tensor, axis: int | None, dtype: DType | None, include_initial: bool
) -> Tensor:
    if axis is None and x.ndim > 1:
        raise ShapeError(
            f"say which axis of shape {static(x._shape)} to run along, or flatten it first",
            origins=record.origins(("the tensor", x)),
        )
    if axis is None:
        x, axis = x if x.ndim else x[None], 0
    along, initial = arguments.axis(axis, x), int(primitive is primitives.MULTIPLY)
    if dtype is None:
        dtype = (
            x.dtype if x.dtype.is_inexact else uint64 if x.dtype.kind is Kind.UNSIGNED else int64
        )
    dtype = arguments.dtype(dtype)
    if dtype is bool_:
        primitive = primitives.MINIMUM if initial else primitives.MAXIMUM
    values = record.widened(record.read(x, dtype))
    totals = build.scan(values, along, combiners.folding(primitive, values.dtype))
    totals = build.convert(totals, dtype)
    if include_initial:
        first = build.constant(initial, lines.resized(x._shape, along, 1), dtype)
        totals = lines.joined([first, totals], along)
    return record.result(totals, x.device)


@operation(x=ALL, names=naming.kept)
def cumulative_sum(
    x: Tensor,
    /,
    axis: int | None = None,
    *,
    dtype: DType | None = None,
    include_initial: bool = False,
) -> Tensor:
    """The sum up to each element, in the dtype that `sum` uses. Only a vector needs no `axis`.

    >>> ty.cumulative_sum(ty.asarray([1, 2, 3]), include_initial=True).tolist()
    [0, 1, 3, 6]
    """
    return _running(primitives.ADD, x, axis, dtype, include_initial)


@operation(x=ALL, names=naming.kept)
def cumulative_prod(
    x: Tensor,
    /,
    axis: int | None = None,
    *,
    dtype: DType | None = None,
    include_initial: bool = False,
) -> Tensor:
    """The product up to each element, in the dtype that `prod` uses.

    >>> ty.cumulative_prod(ty.asarray([[1, 2], [3, 4]]), axis=0).tolist()
    [[1, 2], [3, 8]]
    """
    return _running(primitives.MULTIPLY, x, axis, dtype, include_initial)


@operation(x=ALL, names=naming.kept)
def diff(
    x: Tensor,
    /,
    n: int = 1,
    axis: int = -1,
    *,
    prepend: Operand | None = None,
    append: Operand | None = None,
) -> Tensor:
    """Each element less the one before it, `n` times over. For bools, whether they differ.

    `prepend` and `append` are joined to `x` first. A single number fills a whole slice.

    >>> ty.diff(ty.asarray([1, 4, 9]), prepend=0).tolist()
    [1, 3, 5]
    """
    along, times = arguments.axis(axis, x), arguments.integer(n, "n")
    if times < 0:
        raise ArgumentError(f"cannot take differences {times} times")
    if prepend is not None or append is not None:
        given = importing.as_operands([each for each in (prepend, x, append) if each is not None])
        dtype, edge = importing.promoted(given), lines.resized(x._shape, along, 1)
        pieces = [
            each
            if isinstance(each, Tensor) and each.ndim
            else record.result(build.broadcast(importing.node_of(each, dtype), edge), x.device)
            for each in given
        ]
        x = manipulation.concat(pieces, axis=along)
    values = record.read(x)
    primitive = primitives.NOT_EQUAL if x.dtype is bool_ else primitives.SUBTRACT
    for _ in range(times):
        extent = values.shape[along]
        if extent == 0:
            break
        length = sizes.maximum(extent - 1, 0)
        later = lines.part(values, along, sizes.minimum(extent, 1), length)
        values = build.elementwise(primitive, later, lines.part(values, along, 0, length))
    return record.result(values, x.device)
