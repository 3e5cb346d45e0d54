import gc

import ml_dtypes
import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import tarry as ty
from tarry.frontend import storage

LAYOUTS = {
    "whole": lambda a: a,
    "reversed": lambda a: a[::-1, :, ::-1],
    "permuted": lambda a: a.transpose((2, 0, 1)),
    "gaps": lambda a: a[1:, ::-2, 1:4].T,
    "new axis": lambda a: a[:, None, 1],
    "element": lambda a: a[1, 2, 3, ...],
    "empty": lambda a: a[:, :0],
}
devices = pytest.mark.parametrize("device", ["reference", "cpu"])


def block():
    return np.arange(60, dtype=np.float32).reshape(3, 4, 5)


@devices
@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_import_of_any_strides_is_shared_both_ways(layout, device):
    base, expected, view = block(), block(), LAYOUTS[layout]
    x = ty.from_dlpack(view(base), device=device)
    assert x.is_contiguous() == view(base).flags.c_contiguous
    doubled, copied, snapshot = x * 2, x.copy(), x.numpy()
    base += 100
    for found in (doubled / 2, copied, snapshot, x - 100):
        np.testing.assert_array_equal(found, view(expected), strict=True)
    x *= -1
    expected += 100
    view(expected)[...] *= -1
    np.testing.assert_array_equal(base, expected)
    assert ty.shares_memory(x, base) == bool(x.size)


@devices
@pytest.mark.parametrize("layout", LAYOUTS)
def test_shared_tensors_under_compile(layout, device):
    base, expected, view = block(), block(), LAYOUTS[layout]
    x, captured = (ty.from_dlpack(each, device=device) for each in (view(base), np.zeros(())))
    counter = np.from_dlpack(captured)

    @ty.compile
    def step(x):
        before = x.copy()
        x += captured
        captured[...] += 1
        return before

    for _ in range(2):
        before, old = step(x), view(expected).copy()
        view(expected)[...] += counter - 1
        np.testing.assert_array_equal(base, expected)
        base += 1
        expected += 1
        counter += 10
        np.testing.assert_array_equal(before, old)
    assert counter == 22


@devices
def test_one_trace_serves_imports_with_gaps_of_many_sizes(device):
    @ty.compile
    def step(x):
        x[1:] += x[:-1]
        return x.sum(0)

    for rows, columns in ((2, 3), (3, 4), (4, 2), (5, 5)):
        base = np.arange(120).reshape(10, 12)
        expected, key = base.copy(), np.s_[: 2 * rows : 2, columns:0:-1]
        total = step(ty.from_dlpack(base[key], device=device))
        assert total.tolist() == step.__wrapped__(expected[key]).tolist()
        np.testing.assert_array_equal(base, expected)


def test_compile_refuses_a_write_to_one_of_two_imports_of_the_same_memory():
    array = np.zeros(3)
    with pytest.raises(ty.TarryError, match="overlap"):
        ty.compile(lambda a, b: a.__iadd__(1) * b)(ty.from_dlpack(array), ty.from_dlpack(array))
    assert not array.any()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_export_detaches_readers_and_ends_when_it_is_let_go(layout):
    x, expected, view = ty.asarray(block()), block(), LAYOUTS[layout]
    pending, copied, snapshot = x + 0, x.copy(), x.numpy()
    array = np.from_dlpack(view(x))
    array[...] = view(expected)[...] = -1
    for found in (pending, copied, snapshot):
        np.testing.assert_array_equal(found, block())
    x += 1
    np.testing.assert_array_equal(x, expected + 1)
    np.testing.assert_array_equal(array, view(expected) + 1, strict=True)
    assert not storage.is_pending((x * 2)._storage)
    del array
    gc.collect()
    assert storage.is_pending((x * 2)._storage)
    np.testing.assert_array_equal(x, expected + 1)


def test_an_export_copies_nothing_and_outlives_its_tensor():
    x = ty.asarray(block())
    before = ty.metrics()
    first, second = np.from_dlpack(x), np.from_dlpack(x[1])
    assert (ty.metrics() - before).bytes_allocated == 0 and np.shares_memory(first, second)
    del x, first
    others = [ty.asarray(-block()) for _ in range(4)]
    np.testing.assert_array_equal(second, block()[1])
    assert not any(ty.shares_memory(each, second) for each in others)


def test_read_only_memory_stays_so():
    array = np.arange(3)
    array.flags.writeable = False
    x = ty.from_dlpack(array)
    for write in (lambda x: x.__setitem__(0, 5), lambda x: x.__setitem__([1], 5)):
        for function in (write, ty.compile(write)):
            with pytest.raises(ty.ArgumentError, match="read-only"):
                function(x)
    assert not np.from_dlpack(x).flags.writeable and array.tolist() == [0, 1, 2]
    assert not np.from_dlpack(ty.broadcast_to(ty.ones(2), (2, 2))).flags.writeable


def test_imports_that_repeat_elements_are_read_but_not_written():
    line = np.arange(12)
    for array in (as_strided(line, (3, 4), (16, 8)), as_strided(line, (3, 4), (0, 24))):
        x = ty.from_dlpack(array)
        np.testing.assert_array_equal(x + 0, array)
        with pytest.raises(ty.ArgumentError, match="share memory"):
            x += 1


def test_overlapping_and_failing_writes_to_shared_memory():
    array = np.arange(5)
    x, y = ty.from_dlpack(array), ty.from_dlpack(array[::-1])
    x[1:] += x[:-1]
    x[...] = y
    x[x > 5] = 9
    x[[1, 2]] = x[[2, 1]]
    assert array.tolist() == [9, 3, 5, 1, 0]
    with pytest.raises(IndexError):
        x[ty.arange(2) * 9] = 1
    assert array.tolist() == [9, 3, 5, 1, 0]


def test_a_kept_traceback_does_not_make_the_thread_eager():
    x = ty.from_dlpack(np.ones(3))
    with pytest.raises(IndexError) as kept:
        x[ty.arange(2) * 9] = 1
    for _ in range(2 * storage.MAX_RESULTS_ON_LOAN):
        y = ty.ones(2)
    assert kept.value and storage.is_pending(y._storage)


def at_an_odd_address(values):
    array = np.zeros(values.nbytes + 1, np.uint8)[1:].view(values.dtype).reshape(values.shape)
    array[...] = values
    assert not array.flags.aligned
    return array


@pytest.mark.parametrize("device", ["cpu", pytest.param("xla", marks=pytest.mark.slow)])
def test_memory_at_an_odd_address_is_shared(device):
    if device == "xla":
        pytest.importorskip("jax")
    draws = np.random.default_rng(0)
    array = at_an_odd_address(draws.integers(-9, 9, (40, 40)).astype(np.float64))
    places = at_an_odd_address(draws.integers(0, 40, 50))
    x, indices = (ty.asarray(each, device=device, copy=False) for each in (array, places))
    for use in (
        lambda xp, x, indices: x.T + x,
        lambda xp, x, indices: x @ x,
        lambda xp, x, indices: xp.sum(x[indices], axis=1),
        lambda xp, x, indices: xp.sort(indices),
        lambda xp, x, indices: xp.linalg.inv(x),
        lambda xp, x, indices: x[3, 5],
    ):
        np.testing.assert_allclose(use(ty, x, indices).numpy(), use(np, array, places), atol=1e-12)
    expected = array * 2
    x *= 2
    x[1, 1:] = expected[1, 1:] = 7
    np.testing.assert_array_equal(array, expected)
    assert np.shares_memory(np.from_dlpack(x), array)


def test_copy_says_whether_to_share():
    array, swapped = np.zeros(3), np.ones(3, ">f4")
    shared, copied = ty.asarray(array, copy=False), ty.from_dlpack(array, copy=True)
    np.from_dlpack(copied, copy=True)[...] = 3
    array += 1
    assert (shared.tolist(), copied.tolist()) == ([1, 1, 1], [0, 0, 0])
    assert ty.from_dlpack(swapped).tolist() == [1, 1, 1]
    field = np.zeros(3, "u1,f4")["f1"]
    for data, options in ([1], {}), (swapped, {}), (field, {}), (array, {"dtype": ty.int8}):
        with pytest.raises(ValueError, match="copy=False"):
            ty.asarray(data, copy=False, **options)
    narrow = ty.ones(2).stored_as(ty.bfloat16)
    assert np.from_dlpack(narrow).tolist() == [1, 1]
    with pytest.raises(BufferError, match="stored as bfloat16"):
        np.from_dlpack(narrow, copy=False)


@pytest.mark.parametrize("name", ["bool", "uint16", "bfloat16", "float8_e5m2", "complex64"])
@pytest.mark.parametrize("version", [None, (1, 0)])
def test_capsules_of_both_versions_carry_every_dtype(name, version):
    array = np.arange(6).reshape(2, 3).astype(getattr(ml_dtypes, name, name))

    class Producer:
        def __dlpack__(self, **_):
            return ty.asarray(array).T.__dlpack__(max_version=version)

    np.testing.assert_array_equal(ty.from_dlpack(Producer()).numpy(), array.T, strict=True)


@pytest.mark.peers
@pytest.mark.parametrize("name", ["float32", "bfloat16", "float8_e4m3fn", "bool", "complex64"])
def test_pytorch_both_ways(name):
    import torch

    theirs = torch.arange(12).reshape(3, 4).to(getattr(torch, name))
    x = ty.from_dlpack(theirs.T[1:])
    assert x.dtype.name == name and x.tolist() == theirs.T[1:].tolist()
    x[0, 0] = 0
    assert theirs[0, 1].item() == 0
    own = x.copy()
    back = torch.from_dlpack(own.T)
    back[1, 1] = 0
    assert back.dtype is theirs.dtype and own.T.tolist() == back.tolist()
    assert torch.from_dlpack(own[::-1]).tolist() == own[::-1].tolist()


@pytest.mark.peers
@pytest.mark.parametrize("name", ["float32", "bfloat16"])
def test_jax_both_ways(name):
    import jax.numpy as jnp

    theirs = jnp.arange(6, dtype=name).reshape(2, 3)
    x = ty.from_dlpack(theirs)
    assert x.dtype.name == name and x.tolist() == theirs.tolist()
    with pytest.raises(ty.ArgumentError, match="read-only"):
        x += 1
    for each in (x, (x + 1).T, (x + 1)[:, ::2], (x + 1)[::-1]):
        assert jnp.from_dlpack(each).tolist() == each.tolist()


def test_an_export_drops_what_was_derived_from_the_memory():
    x = ty.asarray([1.0, 2.0])
    x._storage.node.payload.derived = {"packed": None}
    np.from_dlpack(x)[0] = 5
    assert x.tolist() == [5, 2]
    assert x._storage.node.payload.derived is None
