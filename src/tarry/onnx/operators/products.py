"""Matrix products."""

from __future__ import annotations

import tarry as ty
from tarry import Tensor
from tarry.onnx.operators.common import converted, is_float, require_rank, widened
from tarry.onnx.table import operator


@operator("MatMul", 1, 13)
def matmul(a: Tensor, b: Tensor, /) -> Tensor:
    return a @ b


def _scaled(x: Tensor, factor: float) -> Tensor:
    if factor == 1:
        return x
    if is_float(x):
        return x * factor
    if factor % 1:
        return converted(x, ty.float64) * factor
    return x * converted(ty.asarray(int(factor)), x.dtype)


@operator("Gemm", 7, 29)
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    /,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    require_rank("B", b, 2)
    left, right = a.mT if transA and a.ndim > 1 else a, b.mT if transB else b
    # A GPU's tensor cores need halves as they are, but a product that is yet to be scaled may not
    # fit in one.
    result = left @ right if alpha == 1 else _scaled(widened(left) @ widened(right), alpha)
    if c is not None and beta != 0:
        result = result + ty.broadcast_to(_scaled(widened(c), beta), result.shape)
    return converted(result, a.dtype)


@operator("Einsum", 12, 28)
def einsum(first: Tensor, /, *others: Tensor, equation: str) -> Tensor:
    return converted(ty.einsum(equation, first, *others), first.dtype)


@operator("GroupedMatMul", 29, 29)
def grouped_matmul(
    x: Tensor, weights: Tensor, groups: Tensor, bias: Tensor | None = None, /, *, transB: int = 0
) -> Tensor:
    """Each row times the matrices that it chooses, which the sums read where they lie."""
    require_rank("the input", x, 2)
    require_rank("the weights", weights, 3)
    require_rank("group_indices", groups, 2)
    chosen = widened((weights.mT if transB else weights)[groups])
    result = ty.sum(widened(x)[:, None, :, None] * chosen, axis=2)
    return converted(result if bias is None else result + bias[groups], x.dtype)


@operator("Det", 11, 22)
def determinant(x: Tensor, /) -> Tensor:
    return converted(ty.linalg.det(x), x.dtype)
