"""Every row of the operation table, to second order, against finite differences."""

import math
import pathlib
import re

import numpy as np
import pytest

import tarry as ty
from tarry.core.sizes import Symbol
from tarry.frontend.declaration import REGISTRY
from tarry.ir import primitives
from tarry.ir.host_functions import HOST_FUNCTIONS
from tarry.ir.primitives import Family
from tarry.transforms.gradients.rules import HOST_RULES, RULES
from tarry.transforms.signature import SizeHistory
from tests.support.finite_differences import check_gradient, drawn

ty.fft, ty.linalg, ty.random  # noqa: B018 (their operations are declared when they load)

pytestmark = pytest.mark.filterwarnings("ignore:this gradient is zero")

# They take no floats, give none, or give floats that do not depend on any.
NO_DERIVATIVE = """
    all allclose any arange argmax argmin argsort bitwise_and bitwise_invert bitwise_left_shift
    bitwise_or bitwise_right_shift bitwise_xor broadcast_shapes count_nonzero empty equal eye
    fft.fftfreq fft.rfftfreq greater greater_equal iota isfinite isin isinf isnan less less_equal
    linalg.matrix_rank logical_and logical_not logical_or logical_xor nonzero not_equal ones
    quantize random.categorical random.integers searchsorted signbit zeros
""".split()  # noqa: SIM905
FLAT = "ceil empty_like floor floor_divide iota_like ones_like round trunc zeros_like".split()  # noqa: SIM905

ROWS = np.array([2, 0, 2, -1])
MASK = np.arange(12).reshape(3, 4) % 3 == 1
linalg = ty.linalg


def hermitian(x):
    return x @ ty.conj(x.mT) + ty.eye(x.shape[-1], dtype=x.dtype)


def powers(x):
    """Free of the sign or phase that a decomposition picks."""
    return ty.real(x * ty.conj(x))


def svd_parts(x):
    u, s, vh = linalg.svd(x, full_matrices=False)
    return powers(u), s, powers(vh), u @ vh


def eigen_parts(pair):
    return pair[0], powers(pair[1])


def largest_and_sum(left, right):
    return ty.maximum(left[0], right[0]), ty.logaddexp(left[1], right[1])


def case(function, *shapes):
    return function, shapes or [(3, 4)]


# Any other operation is called on a 3 x 4 matrix for each tensor that it declares.
CASES = {
    "acosh": [case(lambda x: ty.acosh(x + 1))],
    "asarray": [case(lambda x: ty.asarray([[x[0, 1], 2.0], [x[1, 1], x[0, 1]]], ty.float64))],
    "astype": [case(lambda x: ty.astype(x, ty.complex128))],
    "avg_pool": [
        case(lambda x: ty.avg_pool(x, 3, stride=2, padding=1, ceil_mode=True), (2, 1, 5, 6)),
        case(lambda x: ty.avg_pool(x, 30, stride=2), (1, 2, 35)),
    ],
    "bincount": [case(lambda x: ty.bincount(ty.asarray([1, 3, 1]), x), (3,))],
    "broadcast_arrays": [case(ty.broadcast_arrays, (3, 1), (2, 1, 4))],
    "broadcast_to": [case(lambda x: ty.broadcast_to(x, (2, 3, 4)), (3, 1))],
    "clip": [case(lambda x, low: ty.clip(x, low * 0.5, 0.7), (3, 4), (4,))],
    "concat": [case(lambda x, y: ty.concat([x, y, x[:, :0], x], axis=1), (3, 4), (3, 1))],
    "conv": [
        case(lambda x, w: ty.conv(x, w, padding=1), (2, 2, 4, 5), (3, 2, 3, 2)),
        case(lambda x, w: ty.conv(x, w, stride=3, dilation=2, groups=2), (2, 4, 10), (6, 2, 3)),
    ],
    "conv_transpose": [
        case(lambda x, w: ty.conv_transpose(x, w, stride=2, padding=1), (2, 2, 3, 3), (2, 3, 3, 2))
    ],
    "copysign": [case(lambda x, y: ty.copysign(x - 0.5, y - 0.5), (3, 4), (4,))],
    "cumulative_prod": [
        case(lambda x: ty.cumulative_prod(x, axis=1, include_initial=True), (2, 5)),
        case(lambda x: ty.cumulative_prod(x, axis=0), (1, 2)),
    ],
    "cumulative_sum": [case(lambda x: ty.cumulative_sum(x, axis=0))],
    "dequantize": [
        case(lambda s: ty.dequantize(ty.asarray(MASK, ty.int8), s, ty.float64, axis=0), (3,))
    ],
    "diff": [case(lambda x: ty.diff(x, n=2, prepend=x[:, :1] ** 2))],
    "einsum": [
        case(lambda x, y: ty.einsum("bii,bij->jb", x, y), (2, 3, 3), (2, 3, 4)),
        case(lambda x, y: ty.einsum("bhqd,bhkd->bqhk", x, y), (2, 2, 3, 4), (2, 2, 5, 4)),
    ],
    "expand_dims": [case(lambda x: ty.expand_dims(x, axis=1))],
    "fft.fft": [case(lambda x: ty.fft.fft(x, n=6, norm="ortho"))],
    "fft.ifft": [case(lambda x: ty.fft.ifft(x, n=2, axis=0, norm="forward"))],
    "fft.irfft": [case(ty.fft.irfft), case(lambda x: ty.fft.irfft(x, n=7))],
    "fft.irfftn": [case(ty.fft.irfftn), case(lambda x: ty.fft.irfftn(x, (3, 5), (1, 0)))],
    "fft.rfft": [case(ty.fft.rfft), case(lambda x: ty.fft.rfft(x, axis=0))],
    "full": [case(lambda x: ty.full((2, 3), x), ())],
    "full_like": [case(lambda x: ty.full_like(x, x[0, 0]))],
    "from_dlpack": [case(ty.from_dlpack)],
    "index_add": [case(lambda x, y: ty.index_add(x, ty.asarray(ROWS), y), (3, 4), (4, 4))],
    "interpolate": [
        case(lambda x: ty.interpolate(x, size=(5, 3), mode="linear"), (1, 2, 3, 4)),
        case(lambda x: ty.interpolate(x, scale_factor=2), (1, 2, 3, 4)),
    ],
    "linalg.cholesky": [
        case(lambda x: linalg.cholesky(hermitian(x)), (2, 3, 3)),
        case(lambda x: linalg.cholesky(hermitian(x), upper=True), (3, 3)),
    ],
    "linalg.cross": [case(linalg.cross, (2, 3), (3,))],
    "linalg.det": [case(linalg.det, (2, 3, 3))],
    "linalg.eig": [case(lambda x: eigen_parts(linalg.eig(x)), (2, 3, 3))],
    "linalg.eigh": [case(lambda x: eigen_parts(linalg.eigh(hermitian(x))), (2, 3, 3))],
    "linalg.eigvals": [case(linalg.eigvals, (2, 3, 3))],
    "linalg.eigvalsh": [case(lambda x: linalg.eigvalsh(hermitian(x)), (2, 3, 3))],
    "linalg.inv": [case(lambda x: linalg.inv(hermitian(x) + x), (2, 3, 3))],
    "linalg.matrix_norm": [
        case(lambda x: [linalg.matrix_norm(x, ord=k) for k in ("fro", "nuc", 2, -2, 1, math.inf)])
    ],
    "linalg.matrix_power": [
        case(lambda x: [linalg.matrix_power(hermitian(x), n) for n in (-2, 0, 3)], (2, 2))
    ],
    "linalg.outer": [case(linalg.outer, (3,), (4,))],
    "linalg.pinv": [case(linalg.pinv, (2, 4)), case(linalg.pinv, (2, 4, 2))],
    "linalg.qr": [case(linalg.qr, shape) for shape in [(2, 4, 3), (3, 3), (2, 4)]],
    "linalg.slogdet": [case(linalg.slogdet, (2, 3, 3))],
    "linalg.solve": [
        case(lambda a, b: linalg.solve(hermitian(a) + a, b), *shapes)
        for shapes in [((2, 3, 3), (3,)), ((3, 3), (2, 3, 2)), ((2, 1, 3, 3), (2, 3, 1))]
    ],
    "linalg.svd": [case(svd_parts, shape) for shape in [(2, 4, 3), (3, 3), (2, 4)]]
    + [case(lambda x: (linalg.svd(x).S, powers(linalg.svd(x).U)), (3, 3))],
    "linalg.vector_norm": [
        case(lambda x: [linalg.vector_norm(x, axis=1, ord=k) for k in (2, 1, 3, -1, math.inf)])
    ],
    "linspace": [case(lambda a, b: ty.linspace(a, b, 4, dtype=a.dtype), (), ())],
    "masked_fill": [case(lambda x, y: ty.masked_fill(x, ty.asarray(MASK), y), (3, 4), ())],
    "matmul": [
        case(ty.matmul, *shapes)
        for shapes in [
            ((3, 4), (4, 2)),
            ((4,), (4,)),
            ((2, 3, 4), (4,)),
            ((2, 2, 3, 4), (4, 5)),
            ((3, 4), (2, 4, 5)),
            ((2, 1, 3, 4), (3, 4, 2)),
            ((2, 1, 3, 4), (1, 2, 5, 4, 2)),
            ((3, 0), (0, 2)),
        ]
    ]
    + [case(lambda x, w: (x @ w.T, x.mT @ x, w @ x.mT), (2, 3, 4), (5, 4))],
    "max_pool": [
        case(lambda x: ty.max_pool(x, 2), (2, 2, 4, 5)),
        case(lambda x: ty.max_pool(x, 3, stride=2, padding=1, dilation=2), (1, 2, 6, 7)),
    ],
    "meshgrid": [case(ty.meshgrid, (3,), (4,))],
    "moveaxis": [case(lambda x: ty.moveaxis(x, 0, -1), (2, 3, 4))],
    "pad": [
        case(lambda x, mode=mode: ty.pad(x, ((1, 2), (0, 5)), mode=mode))
        for mode in ("constant", "edge", "reflect", "wrap")
    ],
    "permute_dims": [case(lambda x: ty.permute_dims(x, (2, 0, 1)), (2, 3, 4))],
    "pow": [case(ty.pow, (3, 4), (4,)), case(lambda x: [x**k for k in (2, 3, 0.5, -1, 0, 1, 2.5)])],
    "prod": [case(ty.prod), case(lambda x: ty.prod(x, axis=(0, 2)), (2, 3, 4))],
    "random.normal": [case(lambda a, b: ty.random.Generator(0).normal(a, b), (3,), (2, 1))],
    "random.permutation": [case(lambda x: ty.random.Generator(0).permutation(x))],
    "random.uniform": [case(lambda a, b: ty.random.Generator(0).uniform(a, b + 1), (3,), ())],
    "reduce": [
        case(lambda x, y: ty.reduce((x, y), (0.5, x[0, 0]), largest_and_sum, axis=1), (3, 5), (5,)),
        case(lambda x, k: ty.reduce(x, 0.0, lambda a, b: a + b + k * a * b), (2, 3), ()),
    ],
    "repeat": [
        case(lambda x: ty.repeat(x, 2, axis=0)),
        case(lambda x: ty.repeat(x, ty.asarray([2, 0, 3]), axis=0)),
    ],
    "reshape": [case(lambda x: ty.reshape(x.T, (2, 6)))],
    "roll": [case(lambda x: ty.roll(x, (1, -1), axis=(0, 1)))],
    "sliding_window_view": [
        case(lambda x: ty.sliding_window_view(x, (2, 3))),
        case(lambda x: ty.sliding_window_view(x, 30, axis=0)[::2], (33, 2)),
    ],
    "split": [case(lambda x: ty.split(x, [1, 3], axis=1)), case(lambda x: ty.split(x, 3)[::2])],
    "squeeze": [case(ty.squeeze, (3, 1, 2))],
    "stack": [case(lambda x, y: ty.stack([x, y, x], axis=1), (3, 4), (3, 4))],
    "take": [case(lambda x: ty.take(x, ty.asarray(ROWS), axis=1))],
    "take_along_axis": [
        case(lambda x: ty.take_along_axis(x, ty.asarray(ROWS[:3, None]), axis=1)),
        case(lambda x: ty.take_along_axis(x, ty.asarray([[1, 1, 3]]), axis=1)),
        case(lambda x: ty.take_along_axis(x, ty.asarray(ROWS[:, None]), axis=1), (1, 4)),
    ],
    "tensordot": [case(lambda x, y: ty.tensordot(x, y, ([0], [1])), (3, 4), (2, 3))],
    "tile": [case(lambda x: ty.tile(x, (2, 1, 2)))],
    "topk": [case(lambda x: ty.topk(x, 2)), case(lambda x: ty.topk(x, 1, axis=0))],
    "where": [case(lambda x, y: ty.where(ty.asarray(MASK), x, y), (3, 4), (4,))],
    "gelu": [case(lambda x, way=way: ty.gelu(x * 6 - 3, way)) for way in ("none", "tanh")],
    **{
        name: [case(lambda x, name=name: getattr(ty, name)(x * 6 - 3))]
        for name in ("abs", "relu", "sigmoid", "silu")
    },
    **{
        name: [
            case(lambda x, name=name, axis=axis: getattr(ty, name)(x.T, axis=axis), (2, 3, 4))
            for axis in (None, 1, (0, 2))
        ]
        for name in "sum mean max min var std var_mean logsumexp softmax log_softmax".split()  # noqa: SIM905
    },
    **{
        name: [case(lambda x, name=name, k=k: getattr(ty, name)(x, axis=k)) for k in (None, 0)]
        for name in ("max_with_index", "min_with_index")
    },
}
DIFFERENTIABLE = sorted(REGISTRY.keys() - NO_DERIVATIVE)
# Their declarations speak of other operands, or of none.
ALSO_COMPLEX = {"concat", "einsum", "stack", "where"}
ONLY_REAL = {"interpolate", "unique_all", "unique_counts", "unique_inverse", "unique_values"}


def takes_complex(name):
    allowed = next(iter(REGISTRY[name].dtypes.values()), ())
    return name in ALSO_COMPLEX or (ty.complex128 in allowed and name not in ONLY_REAL)


def check_row(name, is_complex, **options):
    declared = REGISTRY[name]
    cases = CASES.get(name) or [(declared.function, [(3, 4)] * len(declared.dtypes))]
    rng, varies = np.random.default_rng(0), False
    for function, shapes in cases:
        assert shapes, f"{name} needs a case here, or a place in NO_DERIVATIVE"
        arrays = [np.asarray(rng.uniform(0.1, 0.9, shape)) for shape in shapes]
        if is_complex:
            arrays = [np.asarray(x + 0.4j * drawn(rng, x.shape)) for x in arrays]
        varies |= check_gradient(function, *arrays, **options)
    is_flat = name in FLAT or (not is_complex and name in ("imag", "sign"))
    assert varies is not is_flat


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_each_operation_agrees_with_finite_differences(name):
    check_row(name, is_complex=False)


@pytest.mark.parametrize("name", list(filter(takes_complex, DIFFERENTIABLE)))
def test_each_operation_agrees_on_complex_numbers(name):
    check_row(name, is_complex=True)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_each_operation_agrees_when_every_step_is_evaluated(name):
    with ty.options(eager=True):
        check_row(name, is_complex=False, order=1)


@pytest.mark.slow
@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_each_operation_agrees_when_every_size_is_symbolic(name, monkeypatch):
    def all_symbols(history, values):
        return [Symbol(f"s{place}", hint=value) for place, value in enumerate(values)]

    monkeypatch.setattr(SizeHistory, "generalise", all_symbols)
    check_row(name, is_complex=False, order=1, transform=ty.compile)


@pytest.mark.slow
@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_each_operation_agrees_when_compiled_for_the_cpu(name):
    with ty.options(device="cpu"):
        check_row(name, is_complex=False, order=1, transform=ty.compile)


def test_the_table_has_no_gap():
    def may_vary(primitive):
        """Whether it can make floats from floats."""
        is_source = primitive.family in (Family.INPUT, Family.GENERATOR)
        takes_floats = any(dtype.is_inexact for dtype in primitive.dtypes)
        return takes_floats and not (is_source or primitive.is_predicate)

    gaps = {each.name for each in primitives.BY_NAME.values() if may_vary(each)} - {
        *map(str, RULES)
    }
    # The last two work on integers. The operations that take a float's bits have their own rules.
    # A `shard_like` is made only after tracing, for the inputs that a compiled function writes.
    assert gaps == {"shard_like", "bitcast", "check_index", "measure"}
    # The transforms along one axis are recorded as those along many.
    assert HOST_FUNCTIONS.keys() - HOST_RULES == {"fft", "ifft", "rfft", "irfft", "hfft", "ihfft"}
    sources = "".join(path.read_text() for path in pathlib.Path(ty.__file__).parent.rglob("*.py"))
    assert set(re.findall(r'composite\(\s*"(\w+)"', sources)) <= RULES.keys()
    assert REGISTRY.keys() >= {*NO_DERIVATIVE, *FLAT, *CASES}


def gradient(function, *values):
    arrays = [np.asarray(each, np.float64) for each in values]
    found = ty.grad(lambda *xs: ty.sum(function(*xs)), range(len(values)))(*arrays)
    return [x.tolist() for x in found] if values[1:] else found[0].tolist()


INF = math.inf


@pytest.mark.parametrize(
    ("function", "operands", "expected"),
    [
        (ty.relu, [[-1, 0, 1]], [0, 0, 1]),
        (ty.abs, [[-1, 0, 1]], [-1, 0, 1]),
        (ty.maximum, [[1, 2], [1, 3]], [[0.5, 0], [0.5, 1]]),
        (ty.minimum, [[1, 2], [1, 3]], [[0.5, 1], [0.5, 0]]),
        (lambda x: ty.clip(x, 0, 1), [[-1, 0, 0.5, 1]], [0, 0.5, 1, 0.5]),
        (ty.max, [[3, 1, 3]], [0.5, 0, 0.5]),
        (ty.max, [[-INF, -INF]], [0.5, 0.5]),
        (lambda x: ty.max_with_index(x)[0], [[3, 1, 3]], [1, 0, 0]),
        (lambda x: ty.max_pool(x[None, None], 2), [[[0, 3], [3, 3]]], [[0, 1], [0, 0]]),
        (lambda x: ty.sort(x)[0], [[1, 1, 2]], [1, 0, 0]),
        (ty.prod, [[2, 0, 3]], [0, 6, 0]),
        (ty.prod, [[0, 0, 3]], [0, 0, 0]),
        (ty.cumulative_prod, [[2, 0, 3]], [1, 8, 0]),
        (ty.pow, [[0, 0, 0], [0, 1, 2]], [[0, 1, 0], [0, 0, 0]]),
        (lambda x: x**4, [[-2, 0]], [-32, 0]),
        (ty.sqrt, [[0, 4]], [INF, 0.25]),
        (ty.hypot, [[0, 3e200], [0, 0]], [[0, 1], [0, 0]]),
        (ty.atan2, [[0], [0]], [[0], [0]]),
        (linalg.vector_norm, [[0, 0]], [0, 0]),
        (lambda x: linalg.vector_norm(x, ord=3), [[0, 0]], [0, 0]),
        (lambda x: linalg.vector_norm(x, ord=0.5), [[0, 4]], [0, 1]),
        (lambda x: abs(x * 1j), [[0, -2]], [0, -1]),
        (lambda x: ty.real(ty.sign(x * 1j)), [[0]], [0]),
        (ty.std, [[2, 2]], [0, 0]),
        (ty.sigmoid, [[-INF, -1e4, 0, 1e4, INF]], [0, 0, 0.25, 0, 0]),
        (ty.silu, [[-1e4, 0, 1e4]], [0, 0.5, 1]),
        (ty.gelu, [[-1e30, 0, 1e30]], [0, 0.5, 1]),
        (lambda x: ty.gelu(x, "tanh"), [[-1e30, 0, 1e30]], [0, 0.5, 1]),
        (ty.tanh, [[-INF, INF]], [0, 0]),
        (ty.asinh, [[2.0**600]], [2.0**-600]),
        (ty.logaddexp, [[-INF, -INF, 1e4], [-INF, 0, 1e4]], [[0.5, 0, 0.5], [0.5, 1, 0.5]]),
        (ty.logsumexp, [[-INF, 1e4]], [0, 1]),
        (ty.logsumexp, [[-INF, -INF]], [0, 0]),
        (lambda x: ty.softmax(x)[1], [[-INF, 1e4, 1e4]], [0, 0.25, -0.25]),
        (lambda x: ty.log_softmax(x)[1], [[-INF, 1e4, -1e4]], [0, 0, 0]),
        (lambda x: ty.where(x > 0, ty.sqrt(x), 0), [[-1, 0, 4]], [0, 0, 0.25]),
        (lambda x: ty.where(x == 0, 0, x * ty.log(x)), [[0, 1]], [0, 1]),
        (lambda x: ty.where(x > 20, x, ty.log1p(ty.exp(x))), [[0, 1e4]], [0.5, 1]),
        (lambda x: ty.where(x.T != 0, (1 / x).T, 0), [[[0, 2], [1, 0]]], [[0, -0.25], [-1, 0]]),
        (linalg.pinv, [np.eye(2)], [[-1, -1], [-1, -1]]),
    ],
)
def test_kinks_ties_and_infinities(function, operands, expected):
    assert gradient(function, *operands) == expected


@pytest.mark.parametrize("function", [ty.relu, ty.abs, ty.max, lambda x: ty.maximum(x, 0)])
def test_a_nan_is_not_hidden_behind_a_zero(function):
    assert gradient(lambda x: function(x) ** 2, [math.nan]) != [0]


@pytest.mark.parametrize(
    "function",
    [
        linalg.vector_norm,
        ty.prod,
        ty.cumulative_prod,
        ty.softmax,
        ty.logsumexp,
        lambda x: ty.logaddexp(x[1], x[2]),
        lambda x: (x + 1) ** x,
        lambda x: (ty.sqrt(x + 1) - 1) ** 2,
    ],
)
def test_second_derivatives_at_zeros_and_ties_where_a_function_is_smooth(function):
    check_gradient(function, np.array([0.0, 2.0, 2.0]))


@pytest.mark.parametrize("scale", [1, 1 + 2j])
def test_the_determinant_of_a_singular_matrix(scale):
    stack = np.array([[[1, 2, 0], [2, 4, 0], [0, 1, 3]], np.eye(3)]) * scale
    assert check_gradient(linalg.det, stack, order=1)
    first = ty.grad(lambda x: ty.sum(ty.real(linalg.det(x))))
    second = ty.grad(lambda x: ty.sum(ty.real(first(x))))(stack).numpy()
    assert np.isnan(second[0]).all()
    np.testing.assert_allclose(second[1], np.conj(scale) * (3 * np.eye(3) - 1), atol=1e-12)


def test_third_derivatives():
    assert check_gradient(lambda x: ty.softmax(ty.tanh(x @ x)), np.eye(2) + 0.3, order=3)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: linalg.svd(x).U, "pass full_matrices=False"),
        (lambda x: linalg.qr(x, mode="complete").Q, "complete qr"),
    ],
)
def test_an_operation_with_no_derivative_says_so_at_its_line(function, message):
    with pytest.raises(ty.TraceError, match=message) as caught:
        gradient(function, np.eye(3, 2))
    assert "has no derivative" in caught.value.message
    assert caught.value.source.line == function.__code__.co_firstlineno
