"""Runs every example in the package's docstrings, with `ty` and `np` defined."""

import doctest
import importlib
from pathlib import Path

import numpy as np
import pytest

import tarry as ty

PACKAGE = Path(ty.__file__).parent
MODULES = sorted(
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")
    for path in PACKAGE.rglob("*.py")
    if ">>> " in path.read_text(encoding="utf-8")
)


@pytest.mark.parametrize("name", MODULES)
def test_examples(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = importlib.import_module(name)
    # Examples see what a user would, and none of their module's own names.
    tests = doctest.DocTestFinder().find(module, globs={"ty": ty, "np": np})
    runner, report = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS), []
    outcomes = [runner.run(test, out=report.append) for test in tests]
    assert not any(outcome.failed for outcome in outcomes), "".join(report)
    assert any(outcome.attempted for outcome in outcomes)
