import inspect
import itertools
import math

import numpy as np
import pytest

import tarry as ty
from tarry.frontend.declaration import REGISTRY

EDGES = [0.0, -0.0, 0.5, -1.5, 2.0, 2.5, 1e-30, -3e30, math.inf, -math.inf, math.nan]
ORACLES = {
    "erf": np.vectorize(math.erf),
    "floor_divide": lambda x, y: np.where(np.isinf(x) | np.isinf(y), x / y, x // y),
    "gelu": lambda x: x * 0.5 * (1 + np.vectorize(math.erf)(x / math.sqrt(2))),
    "relu": lambda x: np.maximum(x, 0),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "silu": lambda x: x / (1 + np.exp(-x)),
}
ELEMENTWISE = [
    name
    for name, declared in REGISTRY.items()
    if declared.function.__module__.rpartition(".")[2]
    in ("arithmetic", "maths", "logic", "activations")
    and name not in ("clip", "where", "softmax", "log_softmax")
]
CUBE = np.random.default_rng(0).integers(-9, 9, (2, 3, 4)).astype(np.float64)


def assert_same(found, expected, rtol=0.0):
    np.testing.assert_allclose(found.numpy(), expected, rtol=rtol, strict=True)


def test_every_operation_is_public_and_has_an_example():
    assert {name.partition(".")[0] for name in REGISTRY} <= set(ty.__all__)
    for name in ty.__all__:
        if inspect.isfunction(function := getattr(ty, name)):
            assert ">>>" in function.__doc__, name


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_elementwise_operations_agree_with_numpy(name):
    declared = REGISTRY[name]
    allowed = next(iter(declared.dtypes.values()))
    values = np.array(EDGES if ty.float64 in allowed else [0, 1, 2, 5, 62])
    operands = [values[:, None], values][: len(declared.dtypes)]
    with np.errstate(all="ignore"):
        expected = (ORACLES.get(name) or getattr(np, name))(*operands)
    found = declared.function(*map(ty.asarray, operands))
    assert_same(found, expected, rtol=1e-14)
    zeros = expected == 0
    if name not in ("maximum", "minimum", "relu"):  # Which zero these pick is unspecified.
        assert (np.signbit(found.numpy()) == np.signbit(expected))[zeros].all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_hypot_spans_the_whole_range(dtype):
    info = np.finfo(dtype)
    powers = np.exp2(np.linspace(info.minexp, info.maxexp - 2, 200)).astype(dtype)
    a, b = powers[:, None], powers * dtype(0.7)
    assert_same(ty.hypot(a, b), np.hypot(a, b), rtol=2 * info.eps)


@pytest.mark.parametrize(
    "name", ["sum", "prod", "max", "min", "mean", "var", "std", "any", "all", "argmax", "argmin"]
)
def test_reductions_agree_with_numpy_in_any_memory_order(name):
    axes = [None, 0, -1] + ([] if name.startswith("arg") else [(2, 0), ()])
    for order, axis, keepdims in itertools.product([(0, 1, 2), (2, 0, 1)], axes, [False, True]):
        x = ty.permute_dims(ty.asarray(CUBE), order)
        expected = getattr(np, name)(CUBE.transpose(order), axis=axis, keepdims=keepdims)
        assert_same(getattr(x, name)(axis, keepdims=keepdims), expected, rtol=1e-13)


def test_reductions_of_narrow_and_empty_tensors():
    assert ty.sum(ty.full(4, 100, dtype=ty.int8)).item() == 400
    assert ty.sum(ty.ones(4096, dtype=ty.bfloat16)).item() == 4096
    assert math.isnan(ty.mean(ty.zeros(0)))
    assert ty.max(ty.zeros((0, 2)), axis=1).shape == (0,)
    assert ty.softmax(ty.zeros((2, 0))).tolist() == [[], []]
    with pytest.raises(ty.ShapeError, match="axis 0 of shape"):
        ty.argmax(ty.zeros((0, 2)), axis=0)


@pytest.mark.parametrize("axis", [0, -1, (0, 2)])
def test_softmax(axis):
    weights = np.exp(CUBE.T) / np.exp(CUBE.T).sum(axis, keepdims=True)
    assert_same(ty.softmax(ty.asarray(CUBE + 1000).T, axis), weights, rtol=1e-13)
    np.testing.assert_allclose(
        ty.log_softmax(ty.asarray(CUBE).T, axis), np.log(weights), atol=1e-13
    )


@pytest.mark.parametrize(
    "function",
    [
        lambda xp, x: xp.roll(x, 5),
        lambda xp, x: xp.roll(x, (1, -2), axis=(0, 2)),
        lambda xp, x: xp.roll(x, 0, axis=1),
        lambda xp, x: xp.roll(x[:0], 1, axis=0),
        lambda xp, x: xp.concat([x, x[:, :1], x[:, :0]], axis=-2),
        lambda xp, x: xp.concat([x, x[0]], axis=None),
        lambda xp, x: xp.stack([x, x * 2], axis=-1),
        lambda xp, x: xp.stack(xp.unstack(x, axis=1)),
        lambda xp, x: xp.concat(xp.split(x, [1, -1, 9], axis=2)[::-1], axis=2),
        lambda xp, x: xp.moveaxis(x, (0, 1), (-1, 0)),
        lambda xp, x: xp.squeeze(xp.expand_dims(x, axis=(0, -2)), axis=0),
        lambda xp, x: xp.broadcast_arrays(x[:, :1], x[0])[0],
        lambda xp, x: xp.tril(x, k=1) + 2 * xp.triu(x, k=-1),
        lambda xp, x: xp.clip(x, -2, x[0]),
        lambda xp, x: xp.where(x > 0, x[0], -1),
        lambda xp, x: x @ x.mT,
        lambda xp, x: x[:, None] @ x.mT,
        lambda xp, x: x @ x[0, 0],
        lambda xp, x: x[0, :, 0] @ x,
        lambda xp, x: x[0, 0] @ x[1, 1],
        lambda xp, x: xp.arange(7, -3, -3),
        lambda xp, x: xp.arange(3, 1),
        lambda xp, x: xp.arange(0.5, 2, 0.25, dtype=xp.float64),
        lambda xp, x: xp.asarray([[x[0, 0, 1], 2], [3, x[1, 1, 1]]]),
        lambda xp, x: xp.astype(abs(x), xp.uint8) < 300,
        lambda xp, x: xp.astype(x, xp.int8) > -(2**70),
        lambda xp, x: (x > 0) + (x < -3),
        lambda xp, x: x**2,
    ],
)
def test_other_operations_agree_with_numpy(function):
    assert_same(function(ty, ty.asarray(CUBE)), function(np, CUBE))


def test_out_and_in_place_operators_cast_only_upward():
    target = ty.zeros((2, 2))
    assert ty.add(ty.arange(2), 1, out=target.T).tolist() == [[1, 2], [1, 2]]
    assert target.tolist() == [[1, 1], [2, 2]]
    whole = ty.arange(2)
    with pytest.raises(ty.DTypeError, match="float32 into a tensor of int64"):
        whole /= 2
    with pytest.raises(ty.ShapeError):
        whole += ty.ones((2, 2), dtype=ty.int64)
    with pytest.raises(ty.ShapeError):
        ty.sum(whole, out=target)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: ty.sum(x, dim=0), TypeError, "write axis="),
        (lambda x: x.var(keepdim=True), TypeError, "correction=1"),
        (lambda x: x.sum(2), ValueError, "use -2 to 1"),
        (lambda x: x.sum((0, -2)), ValueError, "one axis twice"),
        (lambda x: x.reshape(4, -1), ValueError, "6 elements do not divide by 4"),
        (lambda x: x.T.reshape(6, copy=False), ValueError, "copy=False"),
        (lambda x: x @ x, ValueError, "rows of 3 and the right has columns of 2"),
        (lambda x: x & 1, TypeError, "bools or integers, not float32"),
        (lambda x: x + "a", TypeError, "unsupported operand"),
        (lambda x: x.__iadd__(1j), TypeError, "complex"),
        (lambda x: x + ty.ones(3, device="cpu"), ValueError, "different devices"),
        (lambda x: ty.concat([x, x.T]), ValueError, "other axes must match"),
        (lambda x: ty.split(x, 2, axis=1), ValueError, "equal sections"),
        (lambda x: ty.split(x, [2, 1], axis=1), ValueError, "do not ascend"),
        (lambda x: bool(x), ValueError, "ty.any or ty.all"),
        (lambda x: ty.arange(3) ** -1, ValueError, "negative powers"),
        (lambda x: ty.ones(1, dtype=ty.uint8) + 256, OverflowError, "does not fit"),
        (lambda x: ty.asarray([1, 2**63]), OverflowError, "does not fit"),
        (lambda x: ty.asarray([[1], [2, 3]]), ValueError, "different lengths"),
        (lambda x: ty.asarray(["1"]), TypeError, "str"),
        (lambda x: ty.asarray(None), TypeError, "NoneType"),
        (lambda x: ty.zeros(-1), ValueError, "negative"),
        (lambda x: ty.zeros((2**40, 2**40)), ValueError, "too many elements"),
        (lambda x: ty.zeros((2**40, 1)) + ty.zeros(2**40), ValueError, "too many elements"),
        (lambda x: ty.sliding_window_view(ty.zeros(2**41), 2**40), ValueError, "too many elements"),
        (lambda x: x[:0].reshape(0, 2**40, 2**40), ValueError, "too many elements"),
        (lambda x: ty.zeros(2.0), TypeError, "must be an integer"),
        (lambda x: ty.zeros(2, device="tpu"), ValueError, "no device 'tpu'"),
    ],
)
def test_mistakes_raise_at_the_call(call, error, message):
    with pytest.raises(error, match=message):
        call(ty.ones((2, 3)))
