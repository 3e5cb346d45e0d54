import copy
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
    for _ in range(storage.MAX_DEPTH + 10):
        x = x + 1
    assert x._storage.node.depth < 20
    assert x.tolist() == [storage.MAX_DEPTH + 10] * 2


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
        assert total._storage.node.depth <= storage.MAX_LADEN_DEPTH
    assert total[0].item() == 200
