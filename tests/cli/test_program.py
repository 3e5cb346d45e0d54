import os
import subprocess
import sys

import pytest

from tarry.cli import generate, main, terminal
from tarry.runtime.info import describe
from tests.models import tiny


def test_info_shows_every_fact(capsys):
    assert main(["info"]) == 0
    lines = capsys.readouterr().out.splitlines()
    for line, (name, value) in zip(lines, describe().items(), strict=True):
        assert line.startswith(name) and line.endswith(value)


def test_no_command_is_a_usage_error(capsys):
    with pytest.raises(SystemExit, match="2"):
        main([])
    assert "usage: tarry" in capsys.readouterr().err


def test_a_closed_pipe_ends_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "tarry", "info"]
    result = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (141, b"")


def test_an_interrupt_ends_quietly(monkeypatch, capsys):
    def interrupt(name):
        raise KeyboardInterrupt

    monkeypatch.setattr(generate, "locate", interrupt)
    assert main(["generate", "model", "Hello"]) == 130
    assert capsys.readouterr() == ("", "")


def test_a_missing_extra_is_named(tmp_path, monkeypatch, capsys):
    tiny.write_model(tmp_path, "llama")
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    assert main(["generate", str(tmp_path), "Hello"]) == 1
    assert "needs the package tokenizers" in capsys.readouterr().err


def test_a_float32_model_in_a_folder_makes_no_slow_import(tmp_path):
    tiny.write_model(tmp_path, "bert")
    script = (
        "import sys; from tarry.cli import main; main(sys.argv[1:]);"
        "print({'huggingface_hub', 'rich', 'jinja2', 'ml_dtypes', 'torch'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", script, "embed", str(tmp_path), "cat"]
    vector, imported = subprocess.check_output(command, text=True).splitlines()
    assert (len(vector.split()), imported) == (16, "set()")


def test_a_terminal_gets_progress_and_is_given_no_markup_or_escapes(monkeypatch, capsys):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    for stream in (sys.stdout, sys.stderr):
        monkeypatch.setattr(stream, "isatty", lambda: True)
    with terminal.progress("[/red]Loading") as advance:
        advance(1, 2)
    terminal.write("[bold]a\x1b[2J\tb\n")
    out, err = capsys.readouterr()
    assert out == "[bold]a\\x1b[2J\tb\n"
    assert "[/red]Loading" in err and "50%" in err
