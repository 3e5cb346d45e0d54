import numpy as np
import pytest

import tarry as ty
from tarry import nn
from tests.support.finite_differences import check_gradient

X = np.array([0.5, -1.0, 2.0])


def test_stop_gradient_copies_a_tree():
    x = ty.Tensor(X[None], axis_names=("a", "b")).T
    stopped = ty.stop_gradient({"x": x, "again": x, "n": 3})
    x += 1
    assert stopped["x"] is stopped["again"] and stopped["n"] == 3
    assert (stopped["x"].tolist(), stopped["x"].axis_names) == (X[:, None].tolist(), ("b", "a"))


def test_a_rule_stands_in_for_code_that_is_not_recorded_to_second_order():
    def rule(cotangent, result, x):
        return cotangent / (3 * result * result)

    cube_root = ty.custom_vjp(lambda x: ty.asarray(np.cbrt(x)), rule)
    assert cube_root(ty.asarray(8.0)).item() == 2
    assert check_gradient(lambda x: cube_root(x * 2), X)


@pytest.mark.parametrize("transform", [lambda f: f, ty.compile])
def test_a_rule_for_nested_arguments_and_several_results(transform):
    calls = []

    def function(pair, index, power, *, scale):
        return index + 1, {"product": pair[0] * pair[1] * scale, "power": pair[0] ** power}

    def rule(cotangent, result, pair, index, power, *, scale):
        calls.append(cotangent[0].dtype)
        by_product, by_power = cotangent[1]["product"] * scale, cotangent[1]["power"]
        by_first = by_product * pair[1] + by_power * power * result[1]["power"] / pair[0]
        return [by_first, by_product * pair[0]], None, None

    custom = ty.custom_vjp(function, rule)

    def used(a, b):
        return custom([a, b], ty.arange(2), 3, scale=2.0)

    assert check_gradient(used, X, X + 3, order=1, transform=transform)
    assert calls == [ty.int64]
    assert check_gradient(used, X, X + 3, transform=transform)
    assert check_gradient(lambda a, b: used(a, b)[1]["power"], X, X, order=1)


def test_a_rule_sees_the_values_of_the_call():
    square = ty.custom_vjp(ty.square, lambda cotangent, result, x: cotangent * 2 * result / x)

    def function(x):
        y = x * 1
        z = square(y)
        y += 5
        z += 5
        return ty.sum(z.eval())

    assert ty.grad(function)(X).tolist() == (2 * X).tolist()


def test_a_compiled_gradient_rechecks_what_a_rule_reads():
    settings = {"limit": 1}
    clipped = ty.custom_vjp(lambda x: x, lambda g, y, x: ty.clip(g, None, settings["limit"]))
    gradient = ty.compile(ty.grad(lambda x: 10 * clipped(x)))
    assert gradient(ty.ones(())).item() == 1
    settings["limit"] = 4
    assert gradient(ty.ones(())).item() == 4


def test_stops_and_rules_hold_inside_functions_of_single_elements():
    rounded = ty.custom_vjp(ty.round, lambda cotangent, result, x: cotangent * result)
    scale = ty.asarray(2.0, ty.float64)
    mapped = ty.elementwise(
        lambda x: x * ty.stop_gradient(x) + ty.relu(x - 2) + rounded(x) + ty.logaddexp(scale, -99)
    )
    assert ty.grad(lambda x: ty.sum(mapped(x)))(X).tolist() == [0.5, -2, 4]

    def folded(x):
        return ty.reduce(x, 0.0, lambda a, b: a + b + ty.stop_gradient(a * b))

    assert ty.grad(folded)(X).tolist() == [1, 1, 1]


def writing(x):
    x += 1
    return x


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: ty.custom_vjp(lambda y: y * x, lambda g, *_: g)(x), "knows nothing of"),
        (lambda x: ty.custom_vjp(lambda y: y, lambda g, *_: g)(y=x), "knows nothing of"),
        (ty.custom_vjp(writing, lambda g, *_: g), "must not write"),
        (lambda x: ty.custom_vjp(ty.add, lambda g, *_: g)(x, x), "a tuple of 2"),
        (ty.custom_vjp(ty.sin, lambda g, *_: [g]), "nested as its argument"),
        (ty.custom_vjp(ty.sin, lambda g, *_: g[:1]), r"must have the shape \(3,\)"),
        (lambda x: ty.custom_vjp(ty.sin, None), "two functions"),
    ],
)
def test_mistakes(function, message):
    with pytest.raises(ty.TarryError, match=message):
        ty.grad(lambda x: ty.sum(function(x)))(X)


def test_a_rule_gives_a_modules_cotangent_as_its_gradient():
    model = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3), nn.Linear(3, 1).freeze())
    model[2].weight = model[0].weight

    def call(module, x):
        return ty.sum(module(x))

    recomputed = ty.custom_vjp(call, lambda cotangent, _, *args: ty.vjp(call, *args)[1](cotangent))
    found, expected = (ty.grad(f)(model, ty.ones(3)) for f in (recomputed, call))
    assert list(found) == ["0.weight", "0.bias", "2.bias"]
    for name, gradient in expected.items():
        np.testing.assert_allclose(found[name].numpy(), gradient.numpy(), rtol=1e-5)
    with pytest.raises(ty.ArgumentError, match="no such parameter"):
        ty.grad(ty.custom_vjp(call, lambda *_: ({"weight": 0.0}, None)))(model, ty.ones(3))
