import copy
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tarry as ty
from tarry.ir import file_form, primitives
from tarry.transforms import archive

KEPT = Path(__file__).parent / "files" / "executable-1.safetensors"
ARGS = [ty.InputInfo((ty.Dim("n", 1), 2)), ty.InputInfo((4, 2)), ty.Dim("k", max=3)]


def make_model():
    weight, calls = ty.asarray([[1.0, 2.0], [3.0, 4.0]]), ty.zeros((), dtype=ty.int64)

    def model(x, cache, k):
        calls[...] += 1
        cache[k] = ty.sum(x @ weight, axis=0) / x.shape[0]
        best = ty.argmax(x[:, 0])
        return {"row": x[best], "rest": [x[1:].T, x[x > 2]], "calls": calls * 1, "half": k / 2}

    return model


def check_model(loaded):
    x, cache = np.array([[1, 2], [5, 0]], np.float32), ty.asarray(np.zeros((4, 2), np.float32))
    for count in (1, 2):
        found = loaded(x, k=count, cache=cache)
        assert (found["row"].tolist(), found["calls"].item()) == ([5, 0], count)
        assert ([x.tolist() for x in found["rest"]], found["half"]) == (
            [[[5], [0]], [5]],
            count / 2,
        )
    assert cache.tolist() == [[0, 0], [6, 10], [6, 10], [0, 0]]
    assert list(loaded.signature.parameters) == ["x", "cache", "k"]
    assert loaded.metadata == {"labels": ["a", "b"]}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def test_everything_survives_and_can_be_saved_again(path, on_reference):
    ty.compile(make_model(), args=ARGS).save(path, {"labels": ["a", "b"]})
    ty.Executable.load(path).save(path)
    check_model(ty.Executable.load(path))


def test_version_1_loads_for_good():
    check_model(ty.Executable.load(KEPT))


def test_it_runs_in_a_process_without_the_source_and_compiles_nothing_there(path):
    ty.compile(lambda x: ty.sum(x * 2), args=[ty.InputInfo((ty.Dim("n"),))]).save(path)
    code = (
        "import sys, numpy as np, tarry as ty; exe = ty.Executable.load(sys.argv[1]);"
        "print(exe(np.ones(3, np.float32)).item(), ty.metrics().kernels_compiled)"
    )
    done = subprocess.run([sys.executable, "-c", code, path], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("6.0 0\n", "")


def test_every_primitive_has_a_file_form_that_is_documented():
    families = {name: each.family for name, each in primitives.BY_NAME.items()}
    saved = {name for name, family in families.items() if family is not primitives.Family.PLACEMENT}
    assert file_form.ATTRIBUTES.keys() == saved - {"data"}
    text = (Path(__file__).parents[2] / "docs" / "formats.md").read_text()
    for name, fields in file_form.ATTRIBUTES.items():
        assert all(f"`{word}`" in text for word in (name, *fields))


def test_host_calls_complex_values_and_narrow_weights_survive(path, on_reference):
    weight = ty.asarray([0.5, 2.0]).stored_as(ty.bfloat16)
    packed = ty.asarray([-3, 7]).astype(ty.int4)

    def function(x):
        spectrum = ty.fft.fft(x * weight * 1j, axis=0)
        return ty.real(spectrum), ty.linalg.inv(x.T @ x), x * packed.astype(ty.float32)

    ty.compile(function, args=[ty.InputInfo((ty.Dim("n", 2), 2))]).save(path)
    x = ty.asarray([[1.0, 0.0], [2.0, 1.0], [0.0, 3.0]])
    found = ty.Executable.load(path)(x)
    assert [each.tolist() for each in found] == [each.tolist() for each in function(x)]


def test_what_a_file_cannot_hold_is_refused(path, on_reference):
    with pytest.raises(ty.DTypeError, match="metadata holds only JSON"):
        ty.compile(lambda: 1, args=[]).save(path, {"when": object()})
    with pytest.raises(ty.DTypeError, match="returns a DType"):
        ty.compile(lambda: ty.int8, args=[]).save(path)
    assert not path.exists()


def edited(path, change):
    """The kept file with other contents, and a checksum that agrees with them."""
    contents, arrays = archive.read(KEPT, "executable")
    change(contents)
    archive.write(path, "executable", contents, arrays)
    return path


def first(contents, op):
    return next(node for node in contents["graph"]["nodes"] if node["op"] == op)


def deep_size(contents):
    table = contents["sizes"]
    for _ in range(100):
        table.append({"op": "div", "of": [{"size": len(table) - 1}] * 2})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: first(c, "dot").update(op="os.system"), "no primitive 'os.system'"),
        (lambda c: first(c, "dot").update(of=[0, 9999]), "not there"),
        (lambda c: first(c, "dot").update(shape=[1] * 65), "limit is 64"),
        (lambda c: first(c, "slice").update(steps=[0, 0]), "a step"),
        (lambda c: first(c, "parameter").update(position=99), "not there"),
        (lambda c: c["weights"][-1].update(shape=[2, 200]), "another shape"),
        (lambda c: c.update(writes=[0, 0]), "writes"),
        (lambda c: c.update(names=["x; import os", "cache", "k"]), "not a valid parameter name"),
        (lambda c: c.pop("graph"), "'graph' is missing"),
        (deep_size, "beyond the limit"),
    ],
)
def test_a_graph_that_breaks_a_rule_is_refused_on_load(path, change, message):
    with pytest.raises(ty.FileError, match=message):
        ty.Executable.load(edited(path, change))


def test_sizes_that_the_file_wrongly_allows_are_refused_at_the_call(path, on_reference):
    def widen(contents):
        next(each for each in contents["sizes"] if each.get("symbol") == "k")["max"] = None
        contents["conditions"] = []

    loaded, cache = ty.Executable.load(edited(path, widen)), ty.zeros((4, 2))
    loaded(ty.ones((1, 2)), cache, 3)
    with pytest.raises(ty.FileError, match="out of bounds"):
        loaded(ty.ones((1, 2)), cache, 4)
    assert cache.tolist() == [[0, 0]] * 3 + [[4, 6]]


def test_a_symbol_that_is_one_cannot_be_stretched(path, on_reference):
    info = ty.InputInfo((ty.Dim("n"),))
    ty.compile(lambda x, m: ty.broadcast_to(x, (2, x.shape[0])) + 0, args=[info, ty.Dim("m")]).save(
        path
    )
    contents, arrays = archive.read(path, "executable")
    for node in contents["graph"]["nodes"][1:]:
        node["shape"] = [2, {"size": 1}]
    archive.write(path, "executable", contents, arrays)
    with pytest.raises(ty.FileError, match="stretches a symbol"):
        ty.Executable.load(path)(ty.ones(1), 1000)


def places(value):
    pending = [value]
    while pending:
        holder = pending.pop()
        for key in holder if isinstance(holder, dict) else range(len(holder)):
            yield holder, key
            if isinstance(holder[key], (dict, list)):
                pending.append(holder[key])


@pytest.mark.parametrize(
    ("device", "count"), [("reference", 250), pytest.param("cpu", 600, marks=pytest.mark.slow)]
)
def test_random_edits_give_a_clear_error_or_a_program_that_runs(path, device, count):
    rng = random.Random(0)
    values = [-1, 0, 1, 2, 3, 5, 1 << 61, 1 << 70, 0.5, None, "int8", "add", [], {}, {"size": 0}]

    def change(contents):
        spots = list(places(contents))
        holder, key = rng.choice(spots)
        alike = [other[k] for other, k in spots if k == key]
        holder[key] = copy.deepcopy(rng.choice(rng.choice([values, alike])))

    ran = 0
    for _ in range(count):
        try:
            loaded = ty.Executable.load(edited(path, change), device)
            for rows in (1, 3):
                loaded(np.ones((rows, 2), np.float32), np.ones((4, 2), np.float32), rows)
            ran += 1
        except (ty.TarryError, ZeroDivisionError):
            pass
    assert 0 < ran < count


def test_random_numbers_advance_at_each_call_of_a_loaded_executable(path, on_reference):
    ty.random.seed(1)
    ty.compile(lambda n: ty.random.uniform(size=(n,)), args=[ty.Dim("n")]).save(path)
    loaded = ty.Executable.load(path)
    for count in (4, 4, 0, 3):
        assert loaded(count).tolist() == ty.random.uniform(size=(count,)).tolist()
