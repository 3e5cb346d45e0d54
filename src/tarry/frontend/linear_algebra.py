"""Matrix products."""

from __future__ import annotations

from tarry.core import guards, sizes
from tarry.core.dtypes import NUMBERS
from tarry.core.errors import ShapeError
from tarry.frontend import broadcasting, importing, mapping, naming, record
from tarry.frontend.declaration import operation
from tarry.frontend.storage import fit, static
from tarry.frontend.tensor import Tensor
from tarry.ir import build


@operation(x1=NUMBERS, x2=NUMBERS, promotes=True, names=naming.multiplied)
def matmul(x1: Tensor, x2: Tensor, /, *, out: Tensor | None = None) -> Tensor:
    """The matrix product, `x1 @ x2`. Leading axes broadcast, and a vector is a row or a column.

    >>> ty.matmul(ty.asarray([[1, 2], [3, 4]]), ty.asarray([1, 1])).tolist()
    [3, 7]
    """
    operands = [x1, x2]
    if not all(isinstance(x, Tensor) and x.ndim for x in operands):
        raise ShapeError(
            "both operands of a matrix product need an axis: scale by a number with *",
            origins=record.operand_origins(operands),
        )
    device, dtype = record.device_of(operands), importing.promoted(operands)
    left, right = (record.widened(record.read(x, dtype)) for x in operands)
    rows, depth = x1._shape[-2:-1], x1._shape[-1]
    columns, other_depth = (x2._shape[-1:], x2._shape[-2]) if x2.ndim > 1 else ((), x2._shape[0])
    if not guards.equal(depth, other_depth):
        raise ShapeError(
            f"cannot multiply matrices of shapes {static(x1._shape)} and {static(x2._shape)}: the "
            f"left has rows of {sizes.hint(depth)} and the right has columns of "
            f"{sizes.hint(other_depth)}",
            origins=record.operand_origins(operands),
        )
    batches = [x._shape[:-2] for x in operands]
    batch = broadcasting.common_shape(batches, "multiply matrices with the batch", operands)
    left = left if rows else build.reshape(left, (1, depth))
    right = right if columns else build.reshape(right, (other_depth, 1))
    if isinstance(other_depth, int):
        depth = other_depth
    left = fit(left, (*left.shape[:-1], depth))
    right = fit(right, (*right.shape[:-2], depth, right.shape[-1]))
    left, right = (broadcasting.stretched(x, batch + x.shape[-2:]) for x in (left, right))
    product = build.reshape(build.dot(left, right), batch + rows + columns)
    return mapping.deliver(record.result(build.convert(product, dtype), device), out)
