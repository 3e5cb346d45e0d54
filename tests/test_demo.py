import subprocess
import sys
from pathlib import Path

import pytest

DEMO = Path(__file__).resolve().parents[1] / "examples" / "demo.py"


@pytest.mark.slow
def test_the_demo_fuses_its_program_and_generates_text():
    done = subprocess.run([sys.executable, DEMO], capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    assert "kernels per call: 1\n" in done.stdout
    _, answer = done.stdout.split("--max-tokens 120\n")
    assert "blue" in answer
