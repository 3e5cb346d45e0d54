"""Checkpoints with no mesh, no launcher and no JAX."""

import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import tarry as ty
from tarry.core import dtypes
from tarry.transforms import archive
from tarry.transforms.checkpoints import folder as folders
from tarry.transforms.checkpoints import pieces

pytestmark = pytest.mark.usefixtures("on_reference")

SAMPLE = Path(__file__).parents[1] / "files" / "checkpoint-1"


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_BYTES", 16)
    monkeypatch.setattr(pieces, "FILE_BYTES", 128)


def state(step):
    return {"step": step, "weight": np.arange(48, dtype=np.float32).reshape(6, 8) * step}


def step_in(folder):
    """Which save is there, given that all of it is."""
    found = ty.load_checkpoint(folder, missing_ok=True)
    if found is not None:
        assert found["weight"].tolist() == state(found["step"])["weight"].tolist()
    return found and found["step"]


def shard_files(folder):
    return sorted(folder.glob("tarry-shards-*/*"))


@pytest.mark.usefixtures("small_pieces")
@pytest.mark.parametrize("dtype", dtypes.ALL, ids=str)
def test_every_dtype_and_shape_keeps_its_bits(dtype, run):
    values = np.random.default_rng(0).integers(-7, 8, 105).astype(np.float32)
    values = np.abs(values) if dtype.name.startswith("uint") else values
    values = values.astype(np.int8 if dtype.is_packed else np.float32).astype(dtype.numpy)
    arrays = [values.reshape(3, 5, 7), values[:1].reshape(()), values[:0].reshape(2, 0)]
    ty.save_checkpoint(run, [ty.asarray(array) for array in arrays])
    for x, array in zip(ty.load_checkpoint(run), arrays, strict=True):
        assert (x.dtype, x.shape, x.numpy().tobytes()) == (dtype, array.shape, array.tobytes())


def test_a_tree_comes_back_as_from_save(run, tmp_path):
    tied = ty.arange(6).reshape(2, 3)
    tree = {
        "a.b": tied,
        "a": {"b": tied.T * 2, 3: (tied, tied[:, ::-1])},
        "naïve@1 \ud800": [np.ones(2, np.float16), np.float32(0.5), -np.inf, None, True, "é", {}],
    }
    ty.save_checkpoint(run, tree)
    ty.save(tmp_path / "file", tree)
    found = ty.load_checkpoint(run)
    assert repr(found) == repr(ty.load(tmp_path / "file"))
    assert found["a.b"] is found["a"][3][0]


def test_the_shards_are_plain_safetensors(run):
    ty.save_checkpoint(run, state(2))
    (file,) = shard_files(run)
    assert (safetensors.numpy.load_file(file)["weight[0:6,0:8]"] == state(2)["weight"]).all()


def test_the_sample_of_version_1_opens_without_jax():
    """Two processes with two devices each wrote it."""
    code = f"""if True:
        import sys, warnings
        sys.modules["jax"] = None
        import tarry as ty
        found = ty.load_checkpoint({str(SAMPLE)!r})
        print({{key: getattr(x, "tolist", lambda: x)() for key, x in found.items()}})
    """
    ran = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    expected = {
        "step": 7,
        "tiled": np.arange(15.0).reshape(5, 3).tolist(),
        "replicated": [1.5, -2.0],
        "plain": [True, False],
        "own": [0, 10],
        "rank": 0,
    }
    assert ran.stdout == f"{expected}\n", ran.stderr
    assert "had their own 'own', 'rank'. There are now 1, so all get that of rank 0" in ran.stderr


@pytest.mark.usefixtures("small_pieces")
@pytest.mark.parametrize("before", [None, 1])
def test_a_kill_at_any_instant_leaves_a_whole_checkpoint(before, run, tmp_path):
    """What a kill would leave is the folder as it is between any two calls into C."""
    run.mkdir()
    if before:
        ty.save_checkpoint(run, state(before))
    copies = {}

    def copy_if_new(frame, event, _):
        if event == "c_return":
            paths = list(run.rglob("*"))
            key = frozenset((path, path.stat().st_size, path.stat().st_ino) for path in paths)
            if key not in copies:
                copies[key] = shutil.copytree(run, tmp_path / str(len(copies)))

    sys.setprofile(copy_if_new)
    try:
        ty.save_checkpoint(run, state(2))
    finally:
        sys.setprofile(None)
    steps = [step_in(copy) for copy in copies.values()]
    assert steps.count(before) > 8
    assert steps == [before] * steps.count(before) + [2] * max(1, steps.count(2))
    for copy in copies.values():
        ty.save_checkpoint(copy, state(3))
        assert step_in(copy) == 3
        assert len(list(copy.iterdir())) == 2


def test_nothing_of_the_users_is_removed(run, tmp_path):
    ty.save_checkpoint(run, state(1))
    (tmp_path / "elsewhere").mkdir()
    (run / f"tarry-shards-{'a' * 16}").symlink_to(tmp_path / "elsewhere")
    (run / "tarry-shards-backup").mkdir()
    theirs = [
        run / "rank-0-0.safetensors",
        run / "tarry-shards-backup" / "rank-0-0.safetensors",
        tmp_path / "elsewhere" / "rank-0-0.safetensors",
        run / folders.read_index(run)["folder"] / "notes.txt",
    ]
    for path in theirs:
        path.write_text("mine")
    ty.save_checkpoint(run, state(2))
    assert [path.read_text() for path in theirs] == ["mine"] * 4
    assert step_in(run) == 2


@pytest.mark.usefixtures("small_pieces")
def test_a_full_disk_loses_nothing_and_leaves_nothing(run, monkeypatch):
    ty.save_checkpoint(run, state(1))
    before, calls = shard_files(run), []

    def fail_later(descriptor):
        calls.append(descriptor)
        if len(calls) > 1:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail_later)
    with pytest.raises(ty.FileError, match="no space left"):
        ty.save_checkpoint(run, state(2))
    assert (step_in(run), shard_files(run)) == (1, before)


def test_two_saves_cannot_share_a_folder(run):
    with folders.locked(run), pytest.raises(ty.FileError, match="another save"):
        ty.save_checkpoint(run, state(1))


def test_a_save_during_a_load_is_reported(run, monkeypatch):
    ty.save_checkpoint(run, state(1))
    places = pieces._places
    monkeypatch.setattr(
        pieces, "_places", lambda path: ty.save_checkpoint(run, state(2)) or places(path)
    )
    with pytest.raises(ty.FileError, match="saved over while it was being read"):
        ty.load_checkpoint(run)


def flip(path, place):
    data = bytearray(path.read_bytes())
    data[place] ^= 1
    path.write_bytes(data)


def from_another(path):
    other = path.parents[2] / "other"
    ty.save_checkpoint(other, state(2))
    shutil.copy(shard_files(other)[0], path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (Path.unlink, "incomplete: .*rank-0-0.safetensors is missing"),
        (lambda path: shutil.rmtree(path.parent), "is missing"),
        (lambda path: os.truncate(path, 100), "has 100 bytes, and should have"),
        (lambda path: flip(path, -1), r"checksum of weight\[0:6,0:8\] does not match"),
        (lambda path: flip(path, 8), "damaged or not safetensors"),
        (from_another, "from another checkpoint"),
        (lambda path: os.truncate(path.parents[1] / folders.INDEX, 50), "cut off"),
        (lambda path: ty.save(path.parents[1] / folders.INDEX, 1), "holds a saved tree"),
    ],
)
def test_damage_is_named_and_never_taken_for_absence(damage, message, run):
    ty.save_checkpoint(run, state(1))
    damage(shard_files(run)[0])
    with pytest.raises(ty.FileError, match=message):
        ty.load_checkpoint(run, missing_ok=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda index: index.update(folder="../other"), "nothing named '../other'"),
        (lambda index: index["files"].update({"/etc/hosts": 1}), "nothing named"),
        (lambda index: index["tensors"]["weight"]["pieces"][0].__setitem__(0, "../x"), "file"),
        (lambda index: index["tensors"]["weight"]["pieces"][0][2].__setitem__(0, 1), "outside"),
        (lambda index: index["tensors"]["weight"].update(shape=[1 << 40, 8]), "do not add up"),
        (lambda index: index["tensors"]["weight"].update(stored_as="int8"), "does not hold"),
        (lambda index: index["tensors"].clear(), "tensor"),
        (lambda index: index.update(tree={"each": []}), "not valid"),
        (lambda index: index.pop("tree"), "'tree' is missing"),
    ],
)
def test_an_index_is_not_trusted(change, message, run):
    ty.save_checkpoint(run, state(1))
    index = folders.read_index(run)
    change(index)
    archive.write(run / folders.INDEX, "checkpoint", index, {})
    with pytest.raises(ty.FileError, match=message):
        ty.load_checkpoint(run)


def test_a_newer_version_is_neither_read_nor_saved_over(run, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(archive.VERSIONS, "checkpoint", 2)
        ty.save_checkpoint(run, state(1))
    before = shard_files(run)
    with pytest.raises(ty.FileError, match=r"version 2 .* upgrade Tarry"):
        ty.load_checkpoint(run)
    with pytest.raises(ty.FileError, match="will not save over"):
        ty.save_checkpoint(run, state(2))
    assert shard_files(run) == before


def test_a_place_with_no_checkpoint_says_what_it_is(run, tmp_path):
    ty.save_checkpoint(run, state(1))
    shards = shard_files(run)[0].parent
    (tmp_path / "foreign").mkdir()
    shutil.copytree(shards, tmp_path / "partial" / shards.name)
    for place, message in [
        (tmp_path / "nowhere", "no such folder"),
        (tmp_path / "foreign", "did not write it"),
        (tmp_path / "partial", "first save did not finish"),
        (tmp_path, "run does"),
        (shards, "the folder above it"),
    ]:
        with pytest.raises(ty.FileError, match=message):
            ty.load_checkpoint(place)
        assert ty.load_checkpoint(place, missing_ok=True) is None
    with pytest.raises(ty.FileError, match="not a folder"):
        ty.load_checkpoint(run / folders.INDEX, missing_ok=True)
    with pytest.raises(ty.FileError, match=r"read it with ty\.load_checkpoint"):
        ty.load(run / folders.INDEX)


def test_mistakes_in_a_save_change_nothing(run):
    ty.save_checkpoint(run, state(1))
    before = shard_files(run)
    with pytest.raises(ty.DTypeError, match=r"cannot save a\.0, which is a set"):
        ty.save_checkpoint(run, {"a": [set()]})
    with pytest.raises(ty.DTypeError, match="keys must be strings or ints"):
        ty.save_checkpoint(run, {1.5: ty.ones(2)})
    with pytest.raises(ty.DTypeError, match="the path comes first"):
        ty.save_checkpoint(state(2), run)
    with pytest.raises(ty.FileError, match="it is a file"):
        ty.save_checkpoint(run / folders.INDEX, state(2))
    with pytest.raises(ty.TraceError, match="inside a compiled function"):
        ty.compile(lambda x: ty.save_checkpoint(run, x))(ty.ones(2))
    with pytest.raises(IndexError):
        ty.save_checkpoint(run, ty.ones(2)[ty.arange(3) * 5])
    assert (step_in(run), shard_files(run)) == (1, before)


def test_a_name_is_never_taken_for_a_folder_that_it_does_not_mean(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name, message in [("gs://bucket/run", "is a URL"), ("", "not the"), ("a\0", "not the")]:
        with pytest.raises(ty.ArgumentError, match=message):
            ty.save_checkpoint(name, state(1))
        with pytest.raises(ty.ArgumentError, match=message):
            ty.load_checkpoint(name, missing_ok=True)
    ty.save_checkpoint("~/run", state(1))
    assert (step_in("~/run"), step_in(Path("home/run")), os.listdir()) == (1, 1, ["home"])


def test_like_gives_the_device_and_must_fit(run):
    ty.save_checkpoint(run, {"a": ty.ones(2), "b": ty.ones(3), "step": 1})
    found = ty.load_checkpoint(run, like={"a": ty.asarray([0, 0], device="cpu"), "step": 0})
    assert [str(found[key].device) for key in "ab"] == ["cpu", "reference"]
    assert found["a"].dtype is ty.float32
    with pytest.raises(ty.ShapeError, match=r"'a' has shape \(2,\) .* \(3,\) in `like`"):
        ty.load_checkpoint(run, like={"a": ty.ones(3)})
    with pytest.raises(ty.ArgumentError, match=r"a tensor at 'c'.* It has 'a', 'b'"):
        ty.load_checkpoint(run, like={"c": ty.ones(3)})
    mesh = ty.Mesh({"data": 2})
    for like in ({"a": ty.Sharding(mesh, ("data",))}, mesh, "cpu"):
        with pytest.raises(ty.DTypeError, match="holds tensors, not places"):
            ty.load_checkpoint(run, like=like)


def test_a_reader_takes_only_the_pieces_that_it_needs(tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_BYTES", 256)
    array = np.arange(64 * 64, dtype=np.float32).reshape(64, 64)
    writer = pieces.Writer(tmp_path, 0)
    parts = writer.add("x", pieces.whole(array.shape), array, ty.float32)
    writer.flush()
    fetched, checksum = [], pieces.checksum
    monkeypatch.setattr(pieces, "checksum", lambda data: fetched.append(data) or checksum(data))
    for index, share in [(np.s_[0:64, 16:32], 4), (np.s_[48:64, 0:64], 4), (np.s_[3:13, 5:9], 16)]:
        fetched.clear()
        found = pieces.Reader(tmp_path).read(parts, index, ty.float32)
        assert np.asarray(found).tobytes() == array[index].tobytes()
        assert sum(data.nbytes for data in fetched) == array.nbytes // share
