"""The reference is current, every public function has an example, and the pages' examples run."""

import doctest
import inspect
import re
from pathlib import Path

import numpy as np
import pytest

import tarry as ty
from scripts import write_reference

ROOT = Path(__file__).parents[1]
# The reference's examples are the docstrings', which have a test of their own.
PAGES = sorted({ROOT / "README.md", *ROOT.glob("docs/*.md")} - {write_reference.PAGE})
BLOCK = re.compile(r"^```(?:python|pycon)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
DOWNLOADS = re.compile(r"""models\.load\(["'][\w.-]+/""")


def test_the_reference_is_current():
    written = write_reference.PAGE.read_text(encoding="utf-8")
    is_current = written == write_reference.page()
    assert is_current, "run `python scripts/write_reference.py`"


@pytest.mark.parametrize("module", write_reference.MODULES)
def test_every_public_function_has_an_example(module):
    functions = {
        name: member
        for name, member in write_reference.public(module).items()
        if inspect.isroutine(member)
    }
    assert functions
    assert [name for name, each in functions.items() if ">>> " not in (each.__doc__ or "")] == []


def examples():
    """Each page's examples, as one session. Those that download a model are a slow one."""
    for page in PAGES:
        blocks = BLOCK.findall(page.read_text(encoding="utf-8"))
        if quick := [block for block in blocks if not DOWNLOADS.search(block)]:
            yield pytest.param(quick, id=page.name)
        if len(quick) < len(blocks):
            yield pytest.param(blocks, id=f"{page.name}-with-models", marks=pytest.mark.slow)


@pytest.mark.parametrize("blocks", list(examples()))
def test_the_examples_in_a_page(blocks, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"ty": ty, "np": np}
    for number, block in enumerate(blocks):
        if block.startswith(">>>"):
            session = doctest.DocTestParser().get_doctest(block, names, "example", None, 0)
            runner, report = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS), []
            outcome = runner.run(session, out=report.append, clear_globs=False)
            assert not outcome.failed, "".join(report)
            names = session.globs
        else:
            # From a file, since errors quote the user's lines.
            script = tmp_path / f"example{number}.py"
            script.write_text(block, encoding="utf-8")
            exec(compile(block, str(script), "exec"), names)
