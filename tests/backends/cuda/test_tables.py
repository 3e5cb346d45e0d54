"""The shared tables of operations and known faults, and the edge values of every dtype."""

import itertools

import numpy as np
import pytest

import tarry as ty
from tarry.core import dtypes
from tarry.frontend.declaration import REGISTRY
from tests import fault_cases
from tests import test_declarations as table
from tests import test_fault_cases as faults
from tests.frontend.test_operations import EDGES, ELEMENTWISE
from tests.support.differential import quietly
from tests.support.operation_table import check_operations

SLOW = pytest.mark.slow
REAL = [each for each in dtypes.ALL if not (each.is_complex or each.is_packed)]


def cases_of(name):
    return [(name, *case) for case in table.cases(name, allowed=True)]


@pytest.mark.parametrize("first", range(8))
def test_each_operation_in_one_dtype(first, on_gpu):
    """Neighbours take different dtypes. A group is one program, which is cheaper to compile."""
    groups = list(enumerate(map(cases_of, table.DECLARED)))[first::8]
    for _ in on_gpu.orders():
        check_operations([cases[number % len(cases)] for number, cases in groups])


@SLOW
@pytest.mark.parametrize("name", table.DECLARED)
def test_each_operation_in_every_dtype(name, on_gpu):
    for _ in on_gpu.orders():
        check_operations(cases_of(name))


@pytest.mark.parametrize("fuse", [True, pytest.param(False, marks=SLOW)])
@pytest.mark.parametrize("name", faults.CASES)
def test_known_faults(name, fuse, on_gpu):
    with quietly():
        expected = faults.results(name, np)
    for _ in on_gpu.orders():
        with ty.options(fuse=fuse):
            found = faults.results(name, ty)
        for ours, theirs in zip(found, expected, strict=True):
            if name in fault_cases.APPROXIMATE:
                np.testing.assert_allclose(ours, theirs, rtol=1e-5, strict=True)
            else:
                np.testing.assert_array_equal(ours, theirs, strict=True)


def edges_of(dtype):
    """Sixteen values, so that they fill whole vectors."""
    if dtype.is_float:
        limits = ty.finfo(dtype)
        values = [*EDGES, limits.max, limits.smallest_normal / 2, 2.0**31, -(2.0**63), 255.5]
        edges = ty.asarray(np.array(values), device="reference").astype(dtype).numpy().copy()
        # The NaN that a GPU makes has every bit set but the sign, and so may carry when rounded.
        edges.view(f"u{dtype.itemsize}")[len(EDGES) - 1] = (1 << dtype.bits - 1) - 1
        return edges
    ends = [dtype.lowest, dtype.lowest + 1, dtype.highest, dtype.highest // 2 + 1]
    values = [*ends, 0, 1, 2, 3, 7, -1, -2, -7, dtype.bits - 1, dtype.bits, 100, (1 << 24) + 1]
    return np.array([each % (1 << 64) for each in values], np.uint64).astype(dtype.numpy)


def compare_with_reference(functions, arrays, gpu, ulps=0):
    def results():
        tensors = [ty.asarray(each) for each in arrays]
        ty.eval(found := [function(*tensors) for function in functions.values()])
        return found

    with ty.options(device="reference"), quietly():
        expected = results()
    for _ in gpu.orders():
        for name, found, wanted in zip(functions, results(), expected):
            ours, theirs = found.numpy(), wanted.numpy()
            if not wanted.dtype.is_float:
                np.testing.assert_array_equal(ours, theirs, err_msg=name, strict=True)
                continue
            limits = ty.finfo(wanted.dtype)
            ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
            share = ulps * limits.eps
            np.testing.assert_allclose(
                ours, theirs, share, share * limits.smallest_normal, err_msg=name
            )
            if name not in ("maximum", "minimum", "relu"):  # Which zero these pick is unspecified.
                assert (np.signbit(ours) == np.signbit(theirs))[theirs == 0].all(), name


def quick_for(*quick):
    return [pytest.param(each, marks=[] if each in quick else SLOW, id=str(each)) for each in REAL]


@pytest.mark.parametrize("dtype", quick_for(ty.float32))
def test_casts_of_edge_values(dtype, on_gpu, as_if_large):
    casts = {str(target): lambda x, target=target: x.astype(target) for target in REAL}
    compare_with_reference(casts, [edges_of(dtype)], on_gpu)


@pytest.mark.parametrize("dtype", quick_for(ty.int32))
def test_elementwise_operations_on_every_pair_of_edge_values(dtype, on_gpu, as_if_large):
    def applied(operation):
        return lambda *pair: operation.function(*pair[: len(operation.dtypes)])

    functions = {
        name: applied(REGISTRY[name])
        for name in ELEMENTWISE
        if all(dtype in allowed for allowed in REGISTRY[name].dtypes.values())
    }
    pairs = np.array(list(itertools.product(edges_of(dtype), repeat=2)), dtype.numpy)
    compare_with_reference(functions, pairs.T, on_gpu, ulps=1 if dtype.is_narrow_float else 8)
