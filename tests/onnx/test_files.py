import os
import random

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import tarry as ty
import tarry.onnx
from tests.onnx.models import floats, loaded, parsed

SCALE = "g (float[200] x) => (float[200] y) { y = Mul(x, w) }"
WEIGHT = floats(200)


@pytest.fixture(autouse=True)
def _no_kernels():
    with ty.options(device="reference"):
        yield


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "outside.bin").write_bytes(WEIGHT.tobytes())
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "w.bin").write_bytes(WEIGHT.tobytes())
    return tmp_path / "model"


def external(**entries):
    model = parsed(SCALE)
    weight = model.graph.initializer.add(name="w", data_type=TensorProto.FLOAT, dims=[200])
    weight.data_location = TensorProto.EXTERNAL
    for key, value in entries.items():
        weight.external_data.add(key=key, value=str(value))
    return model


def assert_has_the_weight(model):
    np.testing.assert_array_equal(model(ty.ones(200))["y"].numpy(), WEIGHT)


def test_external_data_as_onnx_saves_it(tmp_path, monkeypatch):
    text = "g (float[201] x) => (float[201] y) { w = DequantizeLinear<axis = 0>(codes, scales)"
    codes = (np.arange(201) % 16 - 8).astype(ml_dtypes.int4)
    model = parsed(text + "y = Mul(x, w) }", codes=codes, scales=floats(201))
    onnx.save(model, tmp_path / "M.ONNX", "protobuf", save_as_external_data=True, size_threshold=0)
    monkeypatch.chdir(tmp_path)
    result = tarry.onnx.load("M.ONNX")(ty.ones(201))["y"]
    np.testing.assert_array_equal(result.numpy(), codes.astype(np.float32) * floats(201))


def test_links_within_the_folder_and_to_the_folder_work(folder):
    (folder / "inner").mkdir()
    (folder / "inner" / "link").symlink_to("../w.bin")
    (folder.parent / "alias").symlink_to(folder)
    assert_has_the_weight(loaded(external(location="./inner/link"), folder.parent / "alias"))


@pytest.mark.parametrize("store", ["blobs", "elsewhere"])
def test_a_hugging_face_snapshot_is_links_to_its_blobs(store, tmp_path):
    snapshot = tmp_path / "snapshots" / "commit" / "onnx"
    snapshot.mkdir(parents=True)
    (tmp_path / store).mkdir()
    contents = {"model.onnx": external(location="w").SerializeToString(), "w": WEIGHT.tobytes()}
    for number, (name, content) in enumerate(contents.items()):
        (tmp_path / store / str(number)).write_bytes(content)
        (snapshot / name).symlink_to(f"../../../{store}/{number}")
    if store == "blobs":
        assert_has_the_weight(tarry.onnx.load(snapshot / "model.onnx"))
        (tmp_path / store / "1").rename(tmp_path / "moved")
        (tmp_path / store / "1").symlink_to("../moved")
    with pytest.raises(ty.FileError, match="leads out of the model's folder"):
        tarry.onnx.load(snapshot / "model.onnx")


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"location": "../outside.bin"}, "outside the model's folder"),
        ({"location": "..\\outside.bin"}, "outside the model's folder"),
        ({"location": "{folder}/w.bin"}, "outside the model's folder"),
        ({"location": "link"}, "leads out of the model's folder"),
        ({"location": "up/outside.bin"}, "leads out of the model's folder"),
        ({"location": "loop"}, "cannot read"),
        ({"location": "pipe"}, "not a plain file"),
        ({"location": "."}, "a folder"),
        ({"location": "absent.bin"}, "absent.bin: no such file"),
        ({"location": "w\0.bin"}, "not the name of a file"),
        ({}, "not the name of a file"),
        ({"location": "w.bin", "offset": "-4"}, "not a count of bytes"),
        ({"location": "w.bin", "offset": "1e3"}, "not a count of bytes"),
        ({"location": "w.bin", "offset": "4"}, "ends at byte 804 .* which has 800"),
        ({"location": "w.bin", "length": "400"}, "400 bytes, and its shape needs 800"),
    ],
)
def test_external_data_that_is_refused(entries, message, folder):
    (folder / "link").symlink_to("../outside.bin")
    (folder / "up").symlink_to("..")
    (folder / "loop").symlink_to("loop")
    os.mkfifo(folder / "pipe")
    with pytest.raises(ty.FileError, match=message):
        loaded(external(**{k: text.format(folder=folder) for k, text in entries.items()}), folder)


def test_a_model_in_memory_has_no_folder(folder, monkeypatch):
    monkeypatch.chdir(folder)
    with pytest.raises(ty.FileError, match="load the model by its path"):
        tarry.onnx.backend.prepare(external(location="w.bin"))


def test_a_loaded_model_needs_its_files_no_longer(folder):
    model = loaded(external(location="w.bin"), folder)
    for path in folder.iterdir():
        path.write_bytes(b"")
    assert_has_the_weight(model)


def test_weights_are_held_once(tmp_path):
    weight = floats(1000, 500)
    text = "g (float[n, 1000] x) => (float[n, 500] y) { y = MatMul(x, w) }"
    before = ty.metrics()
    model = loaded(parsed(text, w=weight), tmp_path, device="cpu")
    # An empty input takes a second trace.
    assert model(floats(0, 1000))["y"].shape == (0, 500)
    assert weight.nbytes <= (ty.metrics() - before).bytes_allocated < 1.5 * weight.nbytes


def test_a_sparse_initialiser(tmp_path):
    model = parsed("g (float[2, 2] x) => (float[2, 2] y) { y = Mul(x, w) }")
    values = numpy_helper.from_array(np.float32([5, 6]), "w")
    for places in ([1, 2], [[0, 1], [1, 0]]):
        del model.graph.sparse_initializer[:]
        indices = numpy_helper.from_array(np.int64(places))
        model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [2, 2]))
        assert loaded(model, tmp_path)(ty.ones((2, 2)))["y"].tolist() == [[0, 5], [6, 0]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"<!DOCTYPE html>", "not an ONNX model"),
        (b"version https://git-lfs", "Git LFS pointer"),
        (parsed(SCALE, w=WEIGHT).SerializeToString()[:500], "cut short"),
        (onnx.ModelProto(ir_version=9).SerializeToString(), "lacks a graph"),
    ],
    ids=range(5),
)
def test_a_file_that_is_no_model(content, message, tmp_path):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(ty.FileError, match=message):
        tarry.onnx.load(tmp_path / "model.onnx")


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = Add(x, z)", "reads 'z', which nothing in it defines"),
        ("z = Neg(y) y = Add(x, z)", "cycle"),
        ("y = Neg(x) y = Abs(x)", "'y' is defined twice"),
        ("y = Add(x)", "Add node that makes 'y': its input 1 is missing"),
        ("y = Neg(x, x)", "at most 1 inputs"),
        ("y = Concat(x, x)", "needs the attribute 'axis'"),
        ("y = Cast<to = 7>(x)", r"'y' is declared as float32\[2\], and the graph gives int64"),
        ("y = other.Neg(x)", "gives no opset"),
        ("[turn] y = Transpose<perm = [3]>(x)", "in Transpose node 'turn'"),
    ],
)
def test_a_graph_that_is_not_valid(nodes, message, tmp_path):
    with pytest.raises(ty.TarryError, match=message):
        loaded(parsed(f"g (float[2] x) => (float[2] y) {{ {nodes} }}"), tmp_path)


def test_nodes_may_come_in_any_order_and_any_number(tmp_path):
    nodes = "".join(f"v{k + 1} = Identity(v{k})\n" for k in reversed(range(3000)))
    model = loaded(parsed(f"g (float v0) => (float v3000) {{ {nodes} }}"), tmp_path)
    assert model(2)["v3000"].item() == 2


def test_a_damaged_byte_gives_a_result_or_one_of_tarrys_errors(tmp_path):
    text = """g (float[n, 4] x) => (float[?] y) <int64[1] flat = {-1}, bool yes = {1}> {
        product = Gemm<alpha = 2.0, transB = 1>(x, w)
        shift = Constant<value = float {1.5}>()
        chosen = If(yes) <
            then_branch = t () => (float[n, 2] r) { r = Add(product, shift) },
            else_branch = f () => (float[n, 2] r) { r = Gelu<approximate = "tanh">(product) }
        >
        y = Reshape(chosen, flat)
    }"""
    whole, draws, refused = parsed(text, w=floats(2, 4)).SerializeToString(), random.Random(0), 0
    for _ in range(400):
        content = bytearray(whole)
        content[draws.randrange(len(whole))] = draws.choice([draws.randrange(256), *range(12)])
        (tmp_path / "model.onnx").write_bytes(content)
        try:
            repr(model := tarry.onnx.load(tmp_path / "model.onnx"))
            model(floats(3, 4))
        except ty.TarryError:
            refused += 1
    assert 100 < refused < 400
