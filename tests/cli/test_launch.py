"""Mistakes on the command line. tests/launch runs real jobs."""

import socket

import pytest

from tarry.cli import main
from tarry.launch.network import Address

HOST_0 = "--hosts 2 --host-rank 0 --coordinator"


@pytest.fixture(autouse=True)
def _script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.py").touch()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("missing.py", "cannot read missing.py: no such file"),
        (".", "cannot read .: is a directory"),
        ("python3 a.py", "name the script without python3"),
        ("-n 0 a.py", "-n is from 1 to 128, not 0"),
        ("-n 100000 a.py", "-n is from 1 to 128"),
        ("--timeout 0 a.py", "--timeout is at least 1 second"),
        ("--timeout nan a.py", "--timeout is at least 1 second"),
        ("--hosts 2 a.py", "give --host-rank and --coordinator too"),
        ("--hosts 0 --host-rank 0 --coordinator 127.0.0.1:7 a.py", "--hosts is from 1"),
        ("--hosts 2 --host-rank 2 --coordinator 127.0.0.1:7 a.py", "--host-rank is from 0 to 1"),
        (f"{HOST_0} 127.0.0.1 a.py", "address and a port"),
        (f"{HOST_0} 127.0.0.1:70000 a.py", "address and a port"),
        (f"{HOST_0} :7700 a.py", "address and a port"),
        (f"{HOST_0} ::1:7700 a.py", "address and a port"),
        (f"{HOST_0} 0.0.0.0:7700 a.py", "would mean every interface"),
        (f"{HOST_0} [::]:7700 a.py", "would mean every interface"),
    ],
)
def test_a_bad_value_is_explained(line, message, capsys):
    assert main(["launch", *line.split()]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "message"),
    [("-n 2", "required: SCRIPT"), ("-n two a.py", "invalid int"), ("--nodes=2 a.py", "--nodes")],
)
def test_a_bad_command_line_shows_the_usage(line, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["launch", *line.split()])
    assert message in capsys.readouterr().err


def test_a_port_that_is_taken(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        assert main(["launch", *HOST_0.split(), address, "a.py"]) == 1
    assert f"cannot listen on {address}: address already in use" in capsys.readouterr().err


@pytest.mark.parametrize("text", ["127.0.0.1:7700", "[::1]:7700", "localhost:1"])
def test_an_address_is_written_as_it_was_given(text):
    assert str(Address.parse(text)) == text
