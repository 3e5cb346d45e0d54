import numpy as np
import pytest

import tarry as ty

devices = pytest.mark.parametrize("device", ["reference", "cpu"])
GRID = np.random.default_rng(0).integers(1, 50, (7, 131))


@devices
def test_many_inputs_and_outputs_are_one_kernel(device):
    def function(xp, a, b, scale):
        return xp.where(a > b, a - b, b * scale), a < 9, a + b

    x, row = ty.asarray(GRID, device=device), ty.asarray(GRID[:, 0], device=device)
    before = ty.metrics()
    found = [each.numpy() for each in ty.elementwise(lambda *a: function(ty, *a))(x.T, row, 3)]
    assert device != "cpu" or (ty.metrics() - before).kernels_run == 1
    for ours, theirs in zip(found, function(np, GRID.T, GRID[:, 0], 3), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)
        assert ours.strides == theirs.strides


def test_a_function_may_close_over_values_and_tables_or_ignore_its_inputs():
    table, offset = ty.arange(50) * 2, np.zeros((), np.int64)
    shared = ty.from_dlpack(offset)
    function = ty.elementwise(lambda i: table[i] + shared)
    for eager in (False, True):
        with ty.options(eager=eager):
            found = function(GRID)
        offset += 1
        np.testing.assert_array_equal(found, GRID * 2 + eager)
    x = ty.ones(2)
    same, constant = ty.elementwise(lambda a: (a, 7))(x)
    same += 1
    assert (x.tolist(), constant.tolist()) == ([1, 1], [7, 7])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda a: a if a > 0 else -a, "Choose between values with ty.where"),
        (lambda a: a + ty.ones(2), "must return single elements"),
        (lambda a: ty.sum(a + ty.ones(2)), "must work on single elements"),
        (lambda a: None, "not NoneType"),
    ],
)
def test_what_is_not_element_wise_is_refused(function, message):
    with pytest.raises(ty.TarryError, match=message):
        ty.elementwise(function)(ty.ones(2))
    ty.sync()


@devices
@pytest.mark.parametrize("axis", [0, 1, None, ()])
def test_init_counts_once_and_need_not_be_an_identity(axis, device):
    found = ty.reduce(ty.asarray(GRID, device=device).T, 100, lambda a, b: a + b, axis)
    np.testing.assert_array_equal(found, GRID.T.sum(axis) + 100, strict=True)


@devices
def test_a_tuple_of_accumulators_is_one_kernel(device):
    def last_greatest(a, b):
        wins = (a[0] > b[0]) | ((a[0] == b[0]) & (a[1] > b[1]))
        return ty.where(wins, a[0], b[0]), ty.where(wins, a[1], b[1])

    x, before = ty.asarray(GRID, device=device), ty.metrics()
    values, places = ty.reduce((x, ty.arange(131, device=device)), (-1, -1), last_greatest, 1)
    assert values.tolist() == GRID.max(1).tolist()
    assert places.tolist() == (130 - GRID[:, ::-1].argmax(1)).tolist()
    assert device != "cpu" or (ty.metrics() - before).kernels_run == 1


@devices
def test_what_a_combiner_closes_over_is_read_at_each_call_with_no_new_code(device):
    def total(x, modulus, cap):
        return ty.reduce(x, 0, lambda a, b: (a + b) % modulus % cap, axis=1)

    x, compiled = ty.asarray(GRID, device=device), ty.compile(total)
    for step, modulus in enumerate((211, 223, 227)):
        before = ty.metrics()
        for function in (total, compiled):
            found = function(x, modulus * 2, ty.asarray(modulus, device=device))
            assert found.tolist() == (GRID.sum(1) % modulus).tolist()
        assert step == 0 or (ty.metrics() - before).kernels_compiled == 0


def test_two_combiners_never_share_code():
    x = ty.asarray(GRID, device="cpu")
    for ours, theirs in ((ty.bitwise_xor, np.bitwise_xor), (ty.bitwise_or, np.bitwise_or)):
        assert ty.reduce(x, 0, ours).item() == theirs.reduce(GRID, None)


def test_empty_rows_halves_and_mistakes():
    assert ty.reduce(ty.zeros((2, 0)), 5, ty.add, 1, keepdims=True).tolist() == [[5], [5]]
    assert ty.reduce(ty.ones(4096, dtype=ty.bfloat16), 0, ty.add).item() == 4096
    with pytest.raises(ty.DTypeError, match="combine's result is float32"):
        ty.reduce(GRID, 0, lambda a, b: (a + b) / 2)
    with pytest.raises(ty.DTypeError, match="init is float32"):
        ty.reduce(GRID, 0.5, ty.add)
    with pytest.raises(ty.ArgumentError, match="1 values for 2 accumulators"):
        ty.reduce((GRID, GRID), (0, 0), lambda a, b: a[0] + b[0])
