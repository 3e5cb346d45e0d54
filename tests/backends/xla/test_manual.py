"""The examples that the quick tests skip, because they need jax or several devices."""

import doctest
import re
from pathlib import Path

import numpy as np
import pytest

import tarry as ty

pytestmark = [pytest.mark.peers, pytest.mark.usefixtures("on_xla")]

PAGE = Path(__file__).parents[3] / "docs" / "xla.md"
DOCUMENTED = (ty.shard, ty.shard_map, ty.all_reduce, ty.all_gather, ty.shard_index)
TEXTS = {each.__name__: each.__doc__ for each in (*DOCUMENTED, ty.Executable.stablehlo)}
TEXTS[PAGE.name] = "\n".join(re.findall(r"```pycon\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL))


@pytest.mark.parametrize("name", TEXTS)
def test_examples(name):
    text, report = TEXTS[name].replace("# doctest: +SKIP", ""), []
    examples = doctest.DocTestParser().get_doctest(text, {"ty": ty, "np": np}, name, None, 0)
    outcome = doctest.DocTestRunner(verbose=False).run(examples, out=report.append)
    assert outcome.attempted and not outcome.failed, "".join(report)
