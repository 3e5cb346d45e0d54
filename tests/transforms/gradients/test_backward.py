"""The backward pass on random programs, and the graphs that it records."""

import re
from unittest import mock

import numpy as np
import pytest

import tarry as ty
from tarry import nn
from tarry.frontend import record
from tarry.ir.graph import in_order
from tests.support.finite_differences import check_gradient, projected
from tests.support.random_programs import generate

pytestmark = pytest.mark.filterwarnings("ignore:this gradient is zero")


def random_function(seed, scale):
    """A program with views, writes and reads, as a function of its floats, all in float64."""
    program, names = generate(seed, scale, length=16, rough=True), {}
    exec(re.sub("float(16|32)", "float64", program.source()), names)
    rng, given = np.random.default_rng(seed), [each.array() for each in program.calls[0]]
    varied = [k for k, array in enumerate(given) if array.dtype.kind == "f"]

    def function(*xs):
        tensors = [*map(ty.asarray, given)]
        for k, x in zip(varied, xs):
            tensors[k] = x.copy()
        log = mock.Mock(see=ty.eval, hold=ty.eval, near=ty.eval)
        results = names["program"](ty, log, *tensors)
        return [y for y in results if y.dtype.is_float]

    arrays = [rng.normal(size=given[k].shape) for k in varied]
    # Beside a NaN or a huge number, a small difference would not show.
    if arrays and all(ty.all(abs(y) < 1e4) for y in function(*map(ty.asarray, arrays))):
        return function, arrays
    return random_function(seed + 1000, scale)


def seeds(quick, slow):
    return [*range(quick), *(pytest.param(k, marks=pytest.mark.slow) for k in range(quick, slow))]


@pytest.mark.parametrize("seed", seeds(25, 150))
def test_random_programs_agree_with_finite_differences(seed):
    function, arrays = random_function(seed, "small")
    check_gradient(function, *arrays, order=1)


@pytest.mark.parametrize("seed", seeds(2, 20))
def test_random_programs_have_the_same_gradient_on_the_cpu(seed):
    function, arrays = random_function(seed, "medium")
    gradient = ty.grad(projected(function), range(len(arrays)))
    expected = gradient(*arrays)
    with ty.options(device="cpu"):
        found = (ty.compile(gradient) if seed % 2 else gradient)(*map(ty.asarray, arrays))
    for x, wanted in zip(found, expected, strict=True):
        scale = np.abs(wanted.numpy()).max(initial=1)
        np.testing.assert_allclose(x.numpy(), wanted.numpy(), rtol=0, atol=1e-9 * scale)


def backward_nodes(function, *shapes):
    """The names of the primitives that the backward pass adds and that the gradients need."""
    xs = [ty.asarray(np.ones(shape, np.float32)) for shape in shapes]
    y, pull = ty.vjp(function, *xs)
    cotangent = ty.asarray(np.ones(y.shape, np.float32))
    nodes = in_order([record.read(x) for x in pull(cotangent)])
    return [str(node.primitive) for node in nodes if node.serial > record.read(cotangent).serial]


def test_a_weight_shared_by_a_batch_has_one_product_in_its_own_layout():
    _, pull = ty.vjp(lambda w: ty.ones((2, 3, 4)) @ w.T, ty.ones((5, 4)))
    node = record.read(pull(ty.ones((2, 3, 5)))[0])
    assert (str(node.primitive), [x.shape for x in node.operands]) == ("dot", [(5, 6), (6, 4)])


def test_the_parts_of_a_split_are_joined_once_with_no_zeros():
    def function(x):
        a, b, c = ty.unstack(ty.permute_dims(x.reshape(4, 3, 2), (1, 0, 2)))
        return a * b * c

    made = backward_nodes(function, (4, 6))
    assert made.count("concat") == 1 and {"constant", "update_slice", "add"}.isdisjoint(made)


@pytest.mark.parametrize("function", [ty.softmax, ty.log_softmax])
def test_nothing_flows_through_the_maximum_of_a_softmax(function):
    made = backward_nodes(function, (2, 3))
    assert made.count("reduce") == 1 and "equal" not in made


def test_a_cross_entropy_builds_no_one_hot():
    made = backward_nodes(lambda x: nn.cross_entropy(x, ty.asarray([0, 2])), (2, 3))
    assert {"scatter", "update_slice"}.isdisjoint(made)


def test_a_tied_embedding_adds_into_the_gradient_of_the_head():
    made = backward_nodes(lambda table: table[ty.asarray([0, 2])] @ table.T, (5, 3))
    assert made.count("scatter") == 1 and {"constant", "add"}.isdisjoint(made)
