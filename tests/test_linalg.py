import numpy as np
import pytest

import tarry as ty
from tests.support.against_numpy import agrees, agrees_compiled, assert_same, sample

TOLERANCES = {"float32": 1e-4, "float64": 1e-11, "complex64": 1e-4, "complex128": 1e-11}
ORDERS = [1, -1, 2, -2, np.inf, -np.inf]


@pytest.fixture(autouse=True)
def _on_the_reference_device():
    with ty.options(device="reference"):
        yield


def definite(order, dtype="float64", batch=(2,)):
    x = sample((*batch, order, order), dtype)
    return x @ x.mT.conj() + 9 * np.eye(order, dtype=dtype)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("order", [0, 1, 4])
@pytest.mark.parametrize("name", ["cholesky", "det", "slogdet", "eigh", "eigvalsh", "inv", "trace"])
def test_square_matrices(name, order, dtype):
    agrees(lambda xp, x: getattr(xp.linalg, name)(x), definite(order, dtype), tolerance=1e-6)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("shape", [(3, 5), (2, 5, 3)])
def test_any_matrices(shape, dtype):
    def program(xp, x):
        linalg = xp.linalg
        return (
            *linalg.qr(x),
            *linalg.qr(x, mode="complete"),
            *linalg.svd(x),
            *linalg.svd(x, full_matrices=False),
            linalg.svdvals(x),
            linalg.pinv(x),
            linalg.pinv(x, rtol=0.6),
            linalg.matrix_rank(x),
            linalg.matrix_rank(x, rtol=0.6),
            linalg.diagonal(x, offset=-1),
            *(linalg.matrix_norm(x, ord=ord, keepdims=True) for ord in [*ORDERS, "fro", "nuc"]),
        )

    agrees(program, sample(shape, dtype), tolerance=TOLERANCES[dtype])


@pytest.mark.parametrize("values", [definite(3), sample((3, 3))])
def test_eig_is_complex_even_where_numpy_would_be_real(values):
    expected = [part.astype(np.complex128) for part in np.linalg.eig(values)]
    assert_same(ty.linalg.eig(ty.asarray(values)), expected)
    assert_same(ty.linalg.eigvals(ty.asarray(values)), expected[0], tolerance=1e-12)


@pytest.mark.parametrize("right", [(3,), (3, 1), (4, 1, 3, 2)])
def test_solve(right):
    agrees(lambda xp, a, b: xp.linalg.solve(a, b), definite(3), sample(right))


@pytest.mark.parametrize("n", [0, 1, 2, 5, -1, -3])
def test_matrix_power(n):
    agrees(lambda xp, x: xp.linalg.matrix_power(x, n), definite(3), tolerance=1e-12)


@pytest.mark.parametrize("ord", [*ORDERS, 0, 3, 0.5])
@pytest.mark.parametrize("axis", [None, 0, (0, 2)])
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_vector_norm(ord, axis, dtype):
    values = sample((2, 3, 4), dtype) + 0.5
    agrees(lambda xp, x: xp.linalg.vector_norm(x, ord=ord, axis=axis), values, tolerance=1e-12)


def test_products():
    a, b = sample((4, 3, 1), "int16"), sample((3, 2), "int8")
    agrees(lambda xp, a, b: xp.linalg.cross(a, b, axis=-2), a, b)
    agrees(lambda xp, a, b: xp.linalg.outer(a[:, 0, 0], b[0]), a, b)


def test_halves_are_worked_on_in_float32():
    x = ty.asarray([[300.0, 0.0], [0.0, 400.0]], ty.float16)
    for norm in (ty.linalg.matrix_norm(x), ty.linalg.vector_norm(ty.linalg.svdvals(x))):
        assert (norm.dtype, norm.item()) == (ty.float16, 500)


def test_a_singular_matrix_fails_only_what_depends_on_it():
    x = ty.zeros((2, 2), device="cpu")
    inverse, other = ty.linalg.inv(x) + 1, x + 1
    assert other.sum().item() == 4
    with pytest.raises(ty.TarryError, match=r"(?is)singular.*test_linalg\.py"):
        inverse.tolist()


def test_symbolic_sizes():
    def program(xp, x):
        linalg = xp.linalg
        return linalg.solve(x, x[0]) * 2, linalg.pinv(x[:, :3]), linalg.trace(linalg.cholesky(x))

    with ty.options(device="cpu"):
        agrees_compiled(program, lambda n: [definite(n, batch=())], tolerance=1e-11)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ty.linalg.inv(x), r"inv takes square matrices, not shape \(2, 3\)"),
        (lambda x: ty.linalg.svd(x[0]), "svd takes a matrix"),
        (lambda x: ty.linalg.solve(x[:, :2], x[0]), "as many rows"),
        (lambda x: ty.linalg.cross(x, x, axis=0), "vectors of 3"),
        (lambda x: ty.linalg.outer(x, x), "two vectors"),
        (lambda x: ty.linalg.qr(x, mode="r"), "'reduced' or 'complete'"),
        (lambda x: ty.linalg.matrix_norm(x, ord=3), "order of a matrix norm"),
        (lambda x: ty.linalg.vector_norm(x, ord="fro"), "order of a vector norm"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(ValueError, match=message):
        call(ty.zeros((2, 3)))
