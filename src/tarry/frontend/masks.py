"""Finding, counting and replacing the elements that meet a condition."""

from __future__ import annotations

from tarry.core import promotion
from tarry.core.dtypes import ALL, bool_, float32, float64
from tarry.core.errors import DTypeError, ShapeError
from tarry.frontend import (
    broadcasting,
    creation,
    importing,
    logic,
    mapping,
    record,
    reductions,
    selection,
)
from tarry.frontend.arguments import Axes, Operand
from tarry.frontend.declaration import operation
from tarry.frontend.formulas import Term
from tarry.frontend.storage import static
from tarry.frontend.tensor import Tensor
from tarry.ir import build, primitives


@operation(x=ALL)
def nonzero(x: Tensor, /) -> tuple[Tensor, ...]:
    """The indices of the elements that are not zero, in row-major order: a vector for each axis.

    >>> [along.tolist() for along in ty.nonzero(ty.asarray([[0, 5], [7, 0]]))]
    [[0, 1], [1, 0]]
    """
    if x.ndim == 0:
        raise ShapeError(
            "a 0-d tensor has no indices: give it an axis with x[None]",
            origins=record.origins(("the tensor", x)),
        )
    rest, indices = Term(record.read(selection.positions_of(x))), []
    for extent in reversed(x._shape[1:]):
        divisor = Term(build.size(extent, rest.node.shape))
        quotient = rest.apply(primitives.FLOOR_DIVIDE, divisor)
        indices.append(rest - quotient * divisor)
        rest = quotient
    return tuple(record.result(each.node, x.device) for each in [rest, *reversed(indices)])


@operation(x=ALL)
def count_nonzero(x: Tensor, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """How many elements are not zero.

    >>> ty.count_nonzero(ty.asarray([[0, 5], [7, 2]]), axis=1).tolist()
    [1, 2]
    """
    return reductions.sum(x.astype(bool_, copy=False), axis, keepdims=keepdims)


@operation(x=ALL, mask=(bool_,))
def masked_fill(x: Tensor, mask: Tensor, /, value: Operand) -> Tensor:
    """A copy of `x` with `value` where `mask` is true. It keeps the shape and dtype of `x`.

    >>> ty.masked_fill(ty.ones(3), ty.asarray([False, True, False]), -ty.inf).tolist()
    [1.0, -inf, 1.0]
    """
    _, value = importing.as_operands([x, value])
    for role, each in (("the mask", mask), ("the value", value)):
        if isinstance(each, Tensor) and not broadcasting.stretching(each._shape, x._shape):
            raise ShapeError(
                f"{role} has shape {static(each._shape)}, which does not broadcast to "
                f"{static(x._shape)}",
                origins=record.origins(("the tensor", x), (role, each)),
            )
    own = value.dtype if isinstance(value, Tensor) else importing.dtype_of_number(value)
    if not promotion.can_write(own, x.dtype):
        raise DTypeError(
            f"cannot fill a tensor of {x.dtype} with a value of {own}: convert one of them",
            origins=record.origins(("the tensor", x)),
        )
    return mapping.mapped(
        "fill",
        lambda kept, flags, filler: build.elementwise(primitives.SELECT, flags, filler, kept),
        [x, mask, value],
        [x.dtype, bool_, x.dtype],
    )


@operation(a=ALL, b=ALL, promotes=True)
def allclose(
    a: Operand, b: Operand, /, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    """Whether `abs(a - b) <= atol + rtol * abs(b)` everywhere, as a 0-d bool tensor.

    An infinity is close only to itself, and NaN to nothing unless `equal_nan` is set.

    >>> bool(ty.allclose(ty.asarray([1.0, 2.0]), ty.asarray([1.0, 2.000001])))
    True
    """
    dtype = importing.promoted([a, b])
    dtype = float32 if dtype.is_narrow_float else dtype if dtype.is_inexact else float64
    device = record.device_of([a, b])
    left, right = (creation.asarray(each, dtype, device=device) for each in (a, b))
    is_near = abs(left - right) <= atol + rtol * abs(right)
    is_close = is_near & logic.isfinite(right) | (left == right)
    if equal_nan:
        is_close = is_close | logic.isnan(left) & logic.isnan(right)
    return reductions.all(is_close)
