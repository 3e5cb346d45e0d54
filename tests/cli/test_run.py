import numpy as np
import pytest

import tarry as ty
from tarry.cli import main
from tests.onnx.models import parsed


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    def function(x, k):
        x += 1
        return {"part": x[:k]}

    monkeypatch.chdir(tmp_path)
    with ty.options(device="reference"):
        args = [ty.InputInfo((ty.Dim("n", max=8),), ty.int64), ty.Dim("k")]
        ty.compile(function, args=args).save("f", {"by": "Ada"})
        np.save("x.npy", np.arange(3))
        yield


def test_it_shows_the_signature(capsys):
    assert main(["run", "f"]) == 0
    shown = capsys.readouterr().out
    for text in ("x: int64[n]", "n is from 0 to 8", "it writes to x", '{"by": "Ada"}'):
        assert text in shown


def test_it_prints_or_stores_the_results(capsys):
    assert main(["run", "f", "k=2", "x.npy"]) == 0
    assert capsys.readouterr().out == (
        "result.part: int64[2]\n[1, 2]\nargument.x: int64[3]\n[1, 2, 3]\n"
    )
    for name, load in (("out.NPZ", np.load), ("out.safetensors", ty.load)):
        assert main(["run", "f", "x.npy", "1", "-o", name]) == 0
        assert dict(load(name))["result.part"].tolist() == [1]
    assert np.load("x.npy").tolist() == [0, 1, 2]


def test_options_may_come_among_the_inputs():
    assert main(["run", "f", "-o", "out.npz", "x.npy", "2"]) == 0
    assert np.load("out.npz")["result.part"].tolist() == [1, 2]


def test_a_damaged_header_is_one_message(tmp_path, capsys):
    path = tmp_path / "x.npy"
    path.write_bytes(path.read_bytes().replace(b"(3,)", b"(3, "))
    assert main(["run", "f", "x.npy", "1"]) == 1
    assert "not a whole .npy" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["x.npy"], "not safetensors"),
        (["f", "x.npy"], "it takes x, k"),
        (["f", "y=x.npy", "1"], "not y"),
        (["f", "x.npy", "one"], "k is an integer"),
        (["f", "missing.npy", "1"], "cannot read"),
        (["f", "f", "1"], "not a whole .npy"),
        (["f", "objects.npy", "1"], "not a whole .npy"),
        (["f", "long.npy", "1"], "axis 0 of argument x is 9"),
        (["f", "x.npy", "1", "-o", "out.npy"], "use .npz"),
    ],
)
def test_a_mistake_is_one_message(arguments, message, capsys):
    np.save("objects.npy", np.array([None]))
    np.save("long.npy", np.arange(9))
    assert main(["run", *arguments]) == 1
    assert message in capsys.readouterr().err


def test_it_shows_and_runs_an_onnx_model(tmp_path, capsys):
    text = "g (int64[n] x, int64 k, int64 shift) => (int64[n] file) {"
    model = parsed(text + "scaled = Mul(x, k) file = Add(scaled, shift) }", shift=1)
    (tmp_path / "m.ONNX").write_bytes(model.SerializeToString())
    assert main(["run", "m.ONNX"]) == 0
    assert capsys.readouterr().out == (
        "input x: int64[n]\ninput k: int64[]\noutput file: int64[n]\n"
    )
    assert main(["run", "m.ONNX", "k=2", "x.npy"]) == 0
    assert capsys.readouterr().out == "file: int64[3]\n[1, 3, 5]\n"
    assert main(["run", "m.ONNX", "x.npy", "2", "shift=0", "-o", "out.npz", "--device=cpu"]) == 0
    assert np.load("out.npz")["file"].tolist() == [0, 2, 4]
    assert main(["run", "m.ONNX", "x.npy", "2.5"]) == 1
    assert "input 'k' holds float32" in capsys.readouterr().err
