"""The array API standard's linear algebra. Every function works on stacks of matrices.

Decompositions and solvers are lazy calls to NumPy's LAPACK, and the rest is generated code. A
matrix that is singular, or not positive definite, raises when a result that needs it is read.
Integers are taken as the default float, and narrow floats are worked on in float32.

>>> ty.linalg.solve(ty.asarray([[2.0, 0.0], [0.0, 4.0]]), ty.asarray([1.0, 1.0])).tolist()
[0.5, 0.25]
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from tarry.core import guards, sizes
from tarry.core.dtypes import ALL, NUMBERS, DType, float32
from tarry.core.errors import ArgumentError, AttributeLookupError, ShapeError
from tarry.core.options import current
from tarry.core.sizes import Shape
from tarry.frontend import (
    arguments,
    arithmetic,
    broadcasting,
    creation,
    datatypes,
    grids,
    importing,
    logic,
    manipulation,
    masks,
    maths,
    naming,
    record,
    reductions,
)
from tarry.frontend.arguments import Axes
from tarry.frontend.contraction import tensordot, vecdot
from tarry.frontend.declaration import operation
from tarry.frontend.formulas import exact
from tarry.frontend.linear_algebra import matmul
from tarry.frontend.manipulation import matrix_transpose
from tarry.frontend.storage import fit, static
from tarry.frontend.tensor import Tensor
from tarry.ir import build
from tarry.ir.tape import composite, level_at_zero
from tarry.ir.term import Term

__all__ = [
    "cholesky",
    "cross",
    "det",
    "diagonal",
    "eig",
    "eigh",
    "eigvals",
    "eigvalsh",
    "inv",
    "matmul",
    "matrix_norm",
    "matrix_power",
    "matrix_rank",
    "matrix_transpose",
    "outer",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "svd",
    "svdvals",
    "tensordot",
    "trace",
    "vecdot",
    "vector_norm",
]


class EigResult(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class QRResult(NamedTuple):
    Q: Tensor
    R: Tensor


class SlogdetResult(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


class SVDResult(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


def _refuse(name: str, wanted: str, *operands: Tensor) -> ShapeError:
    shapes = " and ".join(str(static(x._shape)) for x in operands)
    return ShapeError(
        f"{name} takes {wanted}, not {'shapes' if operands[1:] else 'shape'} {shapes}",
        origins=record.operand_origins(operands),
    )


def _inexact(*operands: Tensor) -> DType:
    dtype = importing.promoted(operands)
    return dtype if dtype.is_inexact else current().default_float


def _working(dtype: DType) -> DType:
    return float32 if dtype.is_narrow_float else dtype


def _wide(x: Tensor) -> Tensor:
    return x.astype(_working(_inexact(x)), copy=False)


def _matrices(name: str, x: Tensor) -> Shape:
    if x.ndim < 2:
        raise _refuse(name, "a matrix or a stack of them", x)
    return x._shape


def _squares(name: str, x: Tensor) -> Shape:
    *batch, rows, columns = _matrices(name, x)
    if not guards.equal(rows, columns):
        raise _refuse(name, "square matrices", x)
    return (*batch, rows, rows)


def _lapack(
    name: str, x: Tensor, results: Sequence[tuple[Shape, DType]], **settings: Any
) -> list[Tensor]:
    operand = record.read(x, _working(_inexact(x)))
    wide = [(shape, _working(dtype)) for shape, dtype in results]
    nodes = build.host_call(name, [operand], tuple(settings.items()), wide)
    return [
        record.result(build.convert(node, dtype), x.device)
        for node, (_, dtype) in zip(nodes, results)
    ]


@operation(x=NUMBERS)
def cholesky(x: Tensor, /, *, upper: bool = False) -> Tensor:
    """The lower triangle `L` with `L @ conj(L.mT) == x`, or with `upper` its conjugate transpose.

    >>> ty.linalg.cholesky(ty.asarray([[4.0, 2.0], [2.0, 10.0]])).tolist()
    [[2.0, 0.0], [1.0, 3.0]]
    """
    return _lapack("cholesky", x, [(_squares("cholesky", x), _inexact(x))], upper=bool(upper))[0]


@operation(x=NUMBERS)
def det(x: Tensor, /) -> Tensor:
    """The determinant.

    >>> ty.linalg.det(ty.asarray([[2.0, 1.0], [0.0, 4.0]])).item()
    8.0
    """
    return _lapack("det", x, [(_squares("det", x)[:-2], _inexact(x))])[0]


@operation(x=NUMBERS)
def slogdet(x: Tensor, /) -> SlogdetResult:
    """The sign of the determinant and the logarithm of its magnitude, which do not overflow.

    >>> [part.item() for part in ty.linalg.slogdet(ty.asarray([[0.0, 1.0], [1.0, 0.0]]))]
    [-1.0, 0.0]
    """
    batch, dtype = _squares("slogdet", x)[:-2], _inexact(x)
    return SlogdetResult(*_lapack("slogdet", x, [(batch, dtype), (batch, dtype.real)]))


@operation(x=NUMBERS)
def eig(x: Tensor, /) -> EigResult:
    """The eigenvalues, and the right eigenvectors as columns. Both are always complex.

    >>> ty.linalg.eig(ty.asarray([[0.0, -1.0], [1.0, 0.0]])).eigenvalues.tolist()
    [1j, -1j]
    """
    shape, dtype = _squares("eig", x), _inexact(x).complex
    return EigResult(*_lapack("eig", x, [(shape[:-1], dtype), (shape, dtype)]))


@operation(x=NUMBERS)
def eigvals(x: Tensor, /) -> Tensor:
    """The eigenvalues, as complex numbers in no particular order.

    >>> ty.linalg.eigvals(ty.asarray([[2.0, 1.0], [0.0, 3.0]])).tolist()
    [(2+0j), (3+0j)]
    """
    return _lapack("eigvals", x, [(_squares("eigvals", x)[:-1], _inexact(x).complex)])[0]


@operation(x=NUMBERS)
def eigh(x: Tensor, /) -> EigResult:
    """The ascending eigenvalues and the eigenvectors of a Hermitian matrix's lower triangle.

    >>> ty.linalg.eigh(ty.asarray([[2.0, 1.0], [1.0, 2.0]])).eigenvalues.tolist()
    [1.0, 3.0]
    """
    shape, dtype = _squares("eigh", x), _inexact(x)
    return EigResult(*_lapack("eigh", x, [(shape[:-1], dtype.real), (shape, dtype)]))


@operation(x=NUMBERS)
def eigvalsh(x: Tensor, /) -> Tensor:
    """The eigenvalues alone of `eigh`.

    >>> ty.linalg.eigvalsh(ty.asarray([[2.0, 1.0], [1.0, 2.0]])).tolist()
    [1.0, 3.0]
    """
    return _lapack("eigvalsh", x, [(_squares("eigvalsh", x)[:-1], _inexact(x).real)])[0]


@operation(x=NUMBERS)
def inv(x: Tensor, /) -> Tensor:
    """The inverse.

    >>> ty.linalg.inv(ty.asarray([[2.0, 0.0], [0.0, 4.0]])).tolist()
    [[0.5, 0.0], [0.0, 0.25]]
    """
    return _lapack("inv", x, [(_squares("inv", x), _inexact(x))])[0]


@operation(x=NUMBERS)
def qr(x: Tensor, /, *, mode: Literal["reduced", "complete"] = "reduced") -> QRResult:
    """`Q` with orthonormal columns, square if "complete", and upper triangular `R`: `Q @ R == x`.

    >>> [part.shape for part in ty.linalg.qr(ty.ones((3, 2)))]
    [(3, 2), (2, 2)]
    """
    if mode not in ("reduced", "complete"):
        raise ArgumentError(f"the mode of qr is 'reduced' or 'complete', not {mode!r}")
    (*batch, rows, columns), dtype = _matrices("qr", x), _inexact(x)
    inner = rows if mode == "complete" else sizes.minimum(rows, columns)
    results = [((*batch, rows, inner), dtype), ((*batch, inner, columns), dtype)]
    return QRResult(*_lapack("qr", x, results, mode=mode))


@operation(x=NUMBERS)
def svd(x: Tensor, /, *, full_matrices: bool = True) -> SVDResult:
    """The singular value decomposition. `S` descends; `U` and `Vh` are square if `full_matrices`.

    >>> [part.shape for part in ty.linalg.svd(ty.ones((3, 2)), full_matrices=False)]
    [(3, 2), (2,), (2, 2)]
    """
    (*batch, rows, columns), dtype = _matrices("svd", x), _inexact(x)
    inner = sizes.minimum(rows, columns)
    results = [
        ((*batch, rows, rows if full_matrices else inner), dtype),
        ((*batch, inner), dtype.real),
        ((*batch, columns if full_matrices else inner, columns), dtype),
    ]
    return SVDResult(*_lapack("svd", x, results, full_matrices=bool(full_matrices)))


@operation(x=NUMBERS)
def svdvals(x: Tensor, /) -> Tensor:
    """The singular values, in descending order.

    >>> ty.linalg.svdvals(ty.asarray([[3.0, 0.0], [0.0, -4.0]])).tolist()
    [4.0, 3.0]
    """
    *batch, rows, columns = _matrices("svdvals", x)
    return _lapack("svdvals", x, [((*batch, sizes.minimum(rows, columns)), _inexact(x).real)])[0]


@operation(x1=NUMBERS, x2=NUMBERS)
def solve(x1: Tensor, x2: Tensor, /) -> Tensor:
    """The `x` with `x1 @ x == x2`, where `x2` is one vector, or matrices. Stacks broadcast.

    >>> ty.linalg.solve(ty.asarray([[2.0, 0.0], [0.0, 4.0]]), ty.ones((2, 1))).tolist()
    [[0.5], [0.25]]
    """
    operands = [x1, x2]
    device, dtype, order = record.device_of(operands), _inexact(x1, x2), _squares("solve", x1)[-1]
    if x2.ndim == 0 or not guards.equal(order, x2._shape[-min(x2.ndim, 2)]):
        raise _refuse("solve", "a right side with as many rows as the matrix", x1, x2)
    batch = broadcasting.common_shape([x._shape[:-2] for x in operands], "solve", operands)
    shape = (*batch, order, *x2._shape[1:][-1:])
    nodes = [record.read(x, _working(dtype)) for x in operands]
    (solution,) = build.host_call("solve", nodes, (), [(shape, _working(dtype))])
    return record.result(build.convert(solution, dtype), device)


def _counts(values: Tensor, x: Tensor, rtol: float | Tensor | None) -> Tensor:
    """Which of the singular values of `x` are too large to pass for zero."""
    if rtol is None:
        longer = record.result(build.size(sizes.maximum(*x._shape[-2:]), ()), x.device)
        rtol = longer.astype(values.dtype) * datatypes.finfo(values.dtype).eps
    tolerance = creation.asarray(rtol, values.dtype, device=x.device)
    return values > values[..., :1] * tolerance[..., None]


@operation(x=NUMBERS)
def matrix_rank(x: Tensor, /, *, rtol: float | Tensor | None = None) -> Tensor:
    """How many singular values exceed `rtol` times the greatest: by default, `max(M, N) * eps`.

    >>> ty.linalg.matrix_rank(ty.ones((3, 3))).item()
    1
    """
    _matrices("matrix_rank", x)
    return masks.count_nonzero(_counts(svdvals(_wide(x)), x, rtol), axis=-1)


@operation(x=NUMBERS)
def pinv(x: Tensor, /, *, rtol: float | Tensor | None = None) -> Tensor:
    """The Moore-Penrose pseudo-inverse. `rtol` is as for `matrix_rank`.

    >>> ty.linalg.pinv(ty.asarray([[2.0, 0.0], [0.0, 0.0]])).tolist()
    [[0.5, 0.0], [0.0, 0.0]]
    """
    _matrices("pinv", x)
    left, values, right = svd(_wide(x), full_matrices=False)
    scales = logic.where(_counts(values, x, rtol), 1 / values, 0).astype(left.dtype, copy=False)
    inverse = arithmetic.conj(right.mT) @ (scales[..., None] * arithmetic.conj(left.mT))
    marked = composite("pinv", Term(record.read(inverse)), Term(record.read(x, inverse.dtype)))
    return record.result(marked.astype(_inexact(x)).node, x.device)


@operation(x=NUMBERS)
def matrix_power(x: Tensor, n: int, /) -> Tensor:
    """A square matrix multiplied by itself `n` times, or its inverse if `n` is negative.

    >>> ty.linalg.matrix_power(ty.asarray([[1, 1], [1, 0]]), 10).tolist()
    [[89, 55], [55, 34]]
    """
    shape, power = _squares("matrix_power", x), arguments.integer(n, "the power")
    if power == 0:
        identity = record.read(grids.eye(x.shape[-2], dtype=x.dtype, device=x.device))
        return record.result(build.broadcast(identity, shape), x.device)
    dtype = _inexact(x) if power < 0 else x.dtype
    base = record.result(fit(record.read(x, _working(dtype)), shape), x.device)
    product = base = inv(base) if power < 0 else base
    for digit in f"{abs(power):b}"[1:]:
        product = product @ product
        if digit == "1":
            product = product @ base
    return product.astype(dtype, copy=False)


@operation(x=ALL)
def diagonal(x: Tensor, /, *, offset: int = 0) -> Tensor:
    """A diagonal of each matrix: the main one, or so many above it.

    >>> ty.linalg.diagonal(ty.asarray([[1, 2], [3, 4]]), offset=1).tolist()
    [2]
    """
    _matrices("diagonal", x)
    return manipulation.diagonal(x, offset=offset, axis1=-2, axis2=-1)


@operation(x=ALL)
def trace(x: Tensor, /, *, offset: int = 0, dtype: DType | None = None) -> Tensor:
    """The sum of a diagonal of each matrix.

    >>> ty.linalg.trace(ty.asarray([[1, 2], [3, 4]])).item()
    5
    """
    _matrices("trace", x)
    return reductions.sum(diagonal(x, offset=offset), axis=-1, dtype=dtype)


@operation(x1=NUMBERS, x2=NUMBERS, names=naming.dropped)
def outer(x1: Tensor, x2: Tensor, /) -> Tensor:
    """The product of each element of one vector with each of another.

    >>> ty.linalg.outer(ty.asarray([1, 2]), ty.asarray([1, 10])).tolist()
    [[1, 10], [2, 20]]
    """
    if x1.ndim != 1 or x2.ndim != 1:
        raise _refuse("outer", "two vectors", x1, x2)
    return x1[:, None] * x2


@operation(x1=NUMBERS, x2=NUMBERS)
def cross(x1: Tensor, x2: Tensor, /, *, axis: int = -1) -> Tensor:
    """The cross products of the 3-vectors along `axis`. Other axes broadcast.

    >>> ty.linalg.cross(ty.asarray([1, 0, 0]), ty.asarray([0, 1, 0])).tolist()
    [0, 0, 1]
    """
    axes = [arguments.axis(axis, x) for x in (x1, x2)]
    if not all(guards.equal(x._shape[along], 3) for x, along in zip((x1, x2), axes)):
        raise _refuse("cross", f"vectors of 3 along axis {axis}", x1, x2)
    dtype = importing.promoted([x1, x2])
    a, b = (
        manipulation.unstack(x.astype(_working(dtype), copy=False), axis=along)
        for x, along in zip((x1, x2), axes)
    )
    parts = [a[k - 2] * b[k - 1] - a[k - 1] * b[k - 2] for k in range(3)]
    place = axes[0] - x1.ndim if axes[0] - x1.ndim == axes[1] - x2.ndim else axes[0]
    return manipulation.stack(parts, axis=place).astype(dtype, copy=False)


def _greatest(magnitudes: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    """Their maximum, which is zero if there are none."""
    if any(guards.equal(magnitudes._shape[k], 0) for k in arguments.axes(axis, magnitudes)):
        return reductions.sum(magnitudes, axis, keepdims=keepdims)
    return reductions.max(magnitudes, axis, keepdims=keepdims)


@operation(x=NUMBERS)
def vector_norm(
    x: Tensor, /, *, axis: Axes = None, keepdims: bool = False, ord: float = 2
) -> Tensor:
    """`sum(abs(x) ** ord) ** (1 / ord)`, or its limit at infinity. Order 0 counts the non-zeros.

    >>> ty.linalg.vector_norm(ty.asarray([3.0, -4.0])).item()
    5.0
    """
    if not isinstance(ord := importing.weak(ord), (int, float)):
        raise ArgumentError(f"the order of a vector norm is a number, not {ord!r}")
    magnitudes = abs(_wide(x))
    if ord == math.inf:
        norm = _greatest(magnitudes, axis, keepdims)
    elif ord == -math.inf:
        norm = reductions.min(magnitudes, axis, keepdims=keepdims)
    elif ord == 0:
        norm = masks.count_nonzero(x, axis, keepdims=keepdims)
    elif ord == 1:
        norm = reductions.sum(magnitudes, axis, keepdims=keepdims)
    elif ord == 2:
        # Not by way of the magnitudes, whose kink at zero would spoil the second derivative.
        squares = exact(lambda z: (z * z.conjugate()).real, _wide(x), out=None)
        norm = maths.sqrt(reductions.sum(squares, axis, keepdims=keepdims))
    else:
        norm = reductions.sum(magnitudes**ord, axis, keepdims=keepdims) ** (1 / ord)
    return exact(level_at_zero, norm, out=None).astype(_inexact(x).real, copy=False)


@operation(x=NUMBERS)
def matrix_norm(
    x: Tensor, /, *, keepdims: bool = False, ord: float | Literal["fro", "nuc"] = "fro"
) -> Tensor:
    """The Frobenius norm, or with "nuc" the sum of the singular values.

    Orders 1, 2 and infinity give the greatest column sum, singular value and row sum. Their
    negatives give the least.

    >>> ty.linalg.matrix_norm(ty.asarray([[1.0, -2.0], [3.0, 4.0]]), ord=1).item()
    6.0
    """
    _matrices("matrix_norm", x)
    if ord == "fro":
        return vector_norm(x, axis=(-2, -1), keepdims=keepdims)
    if ord in ("nuc", 2, -2):
        candidates = svdvals(_wide(x))
    elif ord in (1, -1, math.inf, -math.inf):
        candidates = reductions.sum(abs(_wide(x)), axis=-2 if ord in (1, -1) else -1)
    else:
        raise ArgumentError(
            f"the order of a matrix norm is 'fro', 'nuc', or plus or minus 1, 2 or inf, not {ord!r}"
        )
    if isinstance(ord, str):
        norm = reductions.sum(candidates, axis=-1)
    else:
        norm = (
            _greatest(candidates, -1, keepdims=False)
            if ord > 0
            else reductions.min(candidates, axis=-1)
        )
    return (norm[..., None, None] if keepdims else norm).astype(_inexact(x).real, copy=False)


if not TYPE_CHECKING:

    def __getattr__(name):
        advice = ": use ty.linalg.vector_norm or ty.linalg.matrix_norm" if name == "norm" else ""
        raise AttributeLookupError(f"module 'tarry.linalg' has no attribute {name!r}{advice}")
