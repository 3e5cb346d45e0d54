import copy
import math
import pickle
import threading

import ml_dtypes
import numpy as np
import pytest

import tarry as ty
from tarry.frontend import storage


def test_views_of_evaluated_data_are_read_without_a_program():
    x = ty.asarray(np.arange(12.0).reshape(3, 4))
    before = ty.metrics()
    assert x.T[::-1, 1].tolist() == [7, 6, 5, 4]
    assert float(x[2, 1]) == 9
    assert np.shares_memory(x[1:].eval().numpy(), x.numpy())
    assert (ty.metrics() - before).programs_run == 0


def test_reading_elements_one_by_one_computes_the_tensor_once():
    x = ty.arange(5) * 2
    before = ty.metrics()
    assert [int(each) for each in x] == [0, 2, 4, 6, 8]
    assert (ty.metrics() - before).programs_run == 1


def test_data_is_copied_in_and_snapshots_never_change():
    array = np.ones(3, ">f4")
    x = ty.asarray(array)
    array[0] = 5
    snapshot = x.numpy()
    x[1] = 7
    assert (x.tolist(), snapshot.tolist()) == ([1, 7, 1], [1, 1, 1])
    with pytest.raises(ValueError, match="WRITEABLE"):
        snapshot.flags.writeable = True


def test_narrow_storage_costs_nothing_and_rounds_writes():
    weights = ty.asarray(np.array([[1.5, 2.0]], ml_dtypes.bfloat16))
    before = ty.metrics()
    x = weights.astype(ty.float32).stored_as(ty.bfloat16).eval()
    spent = ty.metrics() - before
    assert (spent.programs_run, spent.bytes_allocated) == (0, 0)
    x[0, 0] = 257.0
    assert x.numpy().dtype == np.float32
    assert ((x + 1).tolist(), x[0, 0].item(), weights[0, 0].item()) == ([[257, 3]], 256, 1.5)
    assert x.copy().storage_dtype is copy.deepcopy(x).storage_dtype is ty.bfloat16


def test_a_chain_that_is_never_read_is_flushed():
    x = ty.zeros(2)
    steps = int(storage.MAX_DEPTH * storage.MAX_OVERLOAD) + 10
    for _ in range(steps):
        x = x + 1
    assert x._storage.node.depth < storage.MAX_DEPTH
    assert x.tolist() == [steps] * 2


def test_sync_computes_this_threads_work_and_raises_its_errors_once():
    seen = []

    def work():
        with ty.options(device="reference"):
            sound, failing = ty.arange(3) + 1, ty.arange(3)[ty.arange(2) + 2]
        with pytest.raises(IndexError):
            ty.sync()
        ty.sync()
        seen.append([storage.is_pending(x._storage) for x in (sound, failing, others)])

    others = ty.arange(3) * 2
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert seen == [[False, False, True]]


def test_eager_mode_runs_each_operation_at_its_line():
    with ty.options(eager=True):
        x = ty.arange(3) + 1
        x[0] = 9
        assert not storage.is_pending(x._storage)


def test_numpy_functions_and_operators_meet_tensors():
    x, array = ty.asarray([1.0, 4.0]), np.ones(2, np.float32)
    assert isinstance(array + x, ty.Tensor) and np.sqrt(x).tolist() == [1, 2]
    assert (float(np.mean(x)), float(np.var(x)), float(np.max(x))) == (2.5, 2.25, 4)
    assert np.cumsum(x).tolist() == np.add.accumulate(x).tolist() == [1, 5]
    alias = array
    array += x
    assert array is alias and array.tolist() == [2, 5]


def test_text():
    x = ty.Tensor(np.arange(2000), name="ids")
    assert repr(x) == (
        "Tensor([   0,    1,    2, ..., 1997, 1998, 1999], "
        "dtype=int64, device=reference, shape=(2000,), name='ids')"
    )
    assert f"{x[3] / 2:.2e} {x[3]}" == "1.50e+00 3"


def test_a_chain_that_holds_much_data_is_flushed_sooner(monkeypatch):
    monkeypatch.setattr(storage, "MAX_IMPORTED_BYTES", 100_000)
    total = ty.zeros(1000).eval()
    for _ in range(200):
        total += np.ones(1000, np.float32)
        assert total._storage.node.depth <= storage.MAX_LADEN_DEPTH * storage.MAX_OVERLOAD
    assert total[0].item() == 200


@pytest.mark.parametrize("dtype", [ty.bfloat16, ty.int4])
def test_narrow_dtypes_are_abbreviated_as_numpy_would(dtype):
    values = np.arange(6000).reshape(3, 40, 50) % 7
    shown = values.astype(np.float32 if dtype is ty.bfloat16 else np.int8)
    text = np.array2string(shown, separator=", ", prefix="Tensor(")
    assert repr(ty.asarray(values).astype(dtype)).startswith(f"Tensor({text}, dtype={dtype}")


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_clones_keep_everything_but_the_storage(clone):
    x = (ty.reshape(ty.arange(6.0), (2, 3)).stored_as(ty.bfloat16)).T
    x.name, x.axis_names = "weights", ("in", None)
    y, again = clone([x, x])
    assert y is again and repr(y) == repr(x)
    y[0] = 9
    assert x[0].tolist() == [0, 3]


def test_the_standards_hooks():
    x = ty.asarray(1 + 2j)
    assert x.__array_namespace__() is x.__array_namespace__(api_version="2024.12") is ty
    assert (complex(x), x.real.item(), x.imag.item(), x.conj().item()) == (1 + 2j, 1, 2, 1 - 2j)
    with pytest.raises(ValueError, match="no array API version"):
        x.__array_namespace__(api_version="1999.12")
    with pytest.raises(ty.ArgumentError, match="not a view"):
        x.real[...] = 0


def test_out_casts_within_a_kind_and_reaches_strided_targets():
    x, target = ty.asarray([[1.5, 2.0], [3.0, 4.0]]), ty.zeros((2, 4), dtype=ty.float16)
    ty.add(x, 1, out=target[:, ::-2].T)
    ty.sum(ty.ones((2, 3), dtype=ty.int8), axis=1, out=target[:, 0])
    assert target.tolist() == [[3, 4, 0, 2.5], [3, 5, 0, 3]]
    with pytest.raises(ty.DTypeError, match="float32 into a tensor of int64"):
        ty.max(x, axis=0, out=ty.arange(2))
    with pytest.raises(ty.ShapeError, match="out has"):
        ty.max(x, out=ty.zeros(2))


def test_only_an_empty_out_is_resized():
    x = ty.reshape(ty.arange(6.0), (2, 3)).T
    for function in (ty.negative, lambda x, out=None: ty.sum(x, axis=0, out=out)):
        out = ty.empty(0, dtype=ty.float64)
        assert function(x, out=out) is out and out.dtype is ty.float64
        assert out.tolist() == function(x).tolist()
        assert out.is_contiguous() == function(x).is_contiguous()
    empty = ty.empty(0)
    with pytest.raises(ty.ShapeError, match="cannot write"):
        empty += ty.ones((3, 1))
    with pytest.raises(ty.ShapeError, match="cannot resize"):
        ty.exp(x, out=x[:0])
    with pytest.raises(ty.TraceError, match="cannot resize"):
        ty.compile(lambda x, out: ty.exp(x, out=out))(x, empty)


def test_pythons_own_functions_and_errors_through_numpy():
    x = ty.asarray([7.25, -1.0])
    assert [each.tolist() for each in divmod(x, 2)] == [[3, -1], [1.25, 1]]
    assert (round(x[0]), round(x[0], 1)) == (7, 7.2)
    with pytest.raises(ty.ShapeError, match=r"np.sum\(x, axis=3\)"):
        np.sum(x, axis=3)


@pytest.mark.parametrize("rounding", [math.floor, math.ceil, math.trunc])
@pytest.mark.parametrize("number", [-1.5, 2**60 + 1])
def test_python_rounds_a_tensor_as_it_does_the_number(rounding, number):
    assert rounding(ty.asarray(number)) == rounding(number)


@pytest.mark.parametrize("part", [ty.real, ty.imag])
def test_a_write_to_a_part_is_never_lost(part):
    z, x = ty.asarray([1 + 2j], axis_names=("time",)), ty.zeros(1)
    with pytest.raises(ty.ArgumentError, match="not a view"):
        part(z)[0] = 7
    ty.real(x)[0] = 7
    assert x.tolist() == [7] and part(z).axis_names == ("time",)
