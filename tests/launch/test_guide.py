"""The scripts in docs/sharding.md print what it says. They need processes of their own."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.launching import PATIENCE

PAGE = (Path(__file__).parents[2] / "docs" / "sharding.md").read_text(encoding="utf-8")
EXAMPLE = re.compile(
    r"^```py\n(# (\S+)\n.*?)^```\n\n```console\n\$ (.*?)\n(.*?)^```$", re.MULTILINE | re.DOTALL
)
PROGRAMS = {"python": [sys.executable], "tarry": [sys.executable, "-m", "tarry"]}


@pytest.mark.peers
@pytest.mark.slow
def test_the_examples(tmp_path):
    examples = EXAMPLE.findall(PAGE)
    assert len(examples) == PAGE.count("```py\n") > 0
    for script, name, command, expected in examples:
        (tmp_path / name).write_text(script, encoding="utf-8")
        words = shlex.split(command)
        variables = {"JAX_PLATFORMS": "cpu", "TARRY_XLA_CPU_DEVICES": ""}
        while "=" in words[0]:
            variables.update([words.pop(0).split("=")])
        ran = subprocess.run(
            [*PROGRAMS[words[0]], *words[1:]],
            cwd=tmp_path,
            env=os.environ | variables,
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )
        failure = ran.stderr if ran.returncode else ""
        assert re.sub(r".*\[Gloo\].*\n", "", ran.stdout) + failure == expected, ran.stderr
