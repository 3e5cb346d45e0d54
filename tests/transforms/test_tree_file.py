import json
import math
import os
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import tarry as ty
from tarry.core import dtypes

pytestmark = pytest.mark.usefixtures("on_reference")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.safetensors"


@pytest.mark.parametrize("dtype", dtypes.ALL, ids=str)
def test_every_dtype_and_view_survives(dtype, path):
    values = np.arange(15).reshape(3, 5) % 7 * (1 + 2j if dtype.is_complex else 1)
    x = ty.asarray(values.astype(dtype.numpy))
    views = [x, x.T, x[::-1, 1::2], x[1, 2], x[:0], ty.broadcast_to(x[0], (2, 5))]
    ty.save(path, views)
    for found, expected in zip(ty.load(path), views, strict=True):
        assert (found.dtype, found.shape) == (dtype, expected.shape)
        assert found.numpy().tobytes() == expected.numpy().tobytes()


def test_containers_scalars_and_awkward_keys_survive(path):
    scalars = [None, True, 1, 1.0, -0.0, math.inf, math.nan, 1 << 70, "é\ud800", (), {}]
    tree = {"a.b": ty.ones(1), "a": {"b": ty.zeros(1)}, "__metadata__": np.ones(2), 3: scalars}
    ty.save(path, tree | {"tensor": {"float": "list"}})
    found = ty.load(path)
    assert (found["a.b"].item(), found["a"]["b"].item()) == (1, 0)
    assert (repr(found[3]), found["tensor"]) == (repr(scalars), {"float": "list"})
    assert found["__metadata__"].tolist() == [1, 1]


def test_ties_storage_dtypes_and_axis_names_survive(path):
    tied = ty.Tensor([1.0], axis_names=["row"])
    ty.save(path, [tied, tied, ty.ones((2, 2)).stored_as(ty.bfloat16).T])
    first, second, narrow = ty.load(path)
    assert first is second and first.axis_names == ("row",)
    assert (narrow.dtype, narrow.storage_dtype) == (ty.float32, ty.bfloat16)


def test_plain_files_go_both_ways(path):
    arrays = {"b": np.arange(3, dtype=np.int16), "a": np.ones((2, 2)), "c": np.zeros(0, bool)}
    safetensors.numpy.save_file(arrays, path, {"format": "pt"})
    loaded = ty.load(path)
    ty.save(path, {"x": loaded})
    again = safetensors.numpy.load_file(path)
    for name, array in arrays.items():
        np.testing.assert_array_equal(loaded[name].numpy(), array, strict=True)
        np.testing.assert_array_equal(again[f"x.{name}"], array, strict=True)


def test_a_failed_save_leaves_the_old_file(path, monkeypatch):
    ty.save(path, [1])
    path.chmod(0o640)
    with pytest.raises(ty.DTypeError, match=r"cannot save a\.0, which is a set"):
        ty.save(path, {"a": [set()]})
    with pytest.raises(IndexError):
        ty.save(path, ty.ones(2)[ty.arange(3) + 1])
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: os.stat(path / "full"))
        with pytest.raises(ty.FileError, match="cannot write"):
            ty.save(path, [2])
    assert (ty.load(path), os.listdir(path.parent)) == ([1], [path.name])
    ty.save(path, [3])
    assert (ty.load(path), path.stat().st_mode & 0o777) == ([3], 0o640)


def test_every_cut_and_every_changed_byte_is_noticed_or_harmless(path):
    ty.save(path, {"w": ty.arange(3), "step": 7})
    whole = path.read_bytes()
    for k in range(len(whole)):
        path.write_bytes(whole[:k])
        with pytest.raises(ty.FileError):
            ty.load(path)
        path.write_bytes(whole[:k] + bytes([whole[k] ^ 1]) + whole[k + 1 :])
        with pytest.raises(ty.FileError):
            ty.load(path)


def test_other_files_are_named_for_what_they_are(path):
    ty.save(path, [])
    with pytest.raises(ty.FileError, match=r"read it with ty\.load"):
        ty.Executable.load(path)
    field = json.dumps({"tarry.version": "1"}, separators=",:")[1:-1].encode()
    path.write_bytes(path.read_bytes().replace(field, field.replace(b"1", b"2")))
    with pytest.raises(ty.FileError, match="upgrade Tarry"):
        ty.load(path)
    for wrong in (path.parent, path.parent / "missing"):
        with pytest.raises(ty.FileError, match="cannot read"):
            ty.load(wrong)


def test_version_1_loads_for_good():
    found = ty.load(Path(__file__).parent / "files" / "tree-1.safetensors")
    assert (found["step"], found["best"], found[7]) == (3, math.inf, ("a", None))
    assert [(str(x.dtype), x.tolist()) for x in found["tensors"]] == [
        ("float32", [[1, 3], [2, 4]]),
        ("int4", [-8, 7, 1]),
        ("complex128", [1 + 2j]),
        ("float8_e4m3fn", [0.5]),
    ]
