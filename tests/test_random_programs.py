"""Random programs against NumPy, line by line. A failure prints a small program to run."""

import numpy as np
import pytest

from tarry.backends.reference import elements
from tarry.ir import primitives
from tarry.runtime import families
from tests.support.differential import Input, compare_threads, compiled, lazily
from tests.support.random_programs import Program, check, generate


def cases(quick, slow):
    """The first `quick` seeds at each scale, and then some more that are marked slow."""
    return [
        pytest.param(scale, seed, marks=[pytest.mark.slow] if seed >= count else [])
        for scale, count in quick.items()
        for seed in range(count + slow)
    ]


@pytest.mark.parametrize(("scale", "seed"), cases({"small": 60, "medium": 40}, slow=100))
def test_on_the_reference(scale, seed):
    check(generate(seed, scale, length=20), device="reference")


@pytest.mark.parametrize(
    ("scale", "seed"), cases({"small": 10, "medium": 16, "large": 8}, slow=120)
)
def test_on_the_cpu(scale, seed):
    check(generate(seed, scale), device="cpu")


@pytest.mark.parametrize("option", [{"fuse": False}, {"eager": True}], ids=str)
@pytest.mark.parametrize(("scale", "seed"), cases({"medium": 2, "large": 0}, slow=15))
def test_without_fusion(scale, seed, option):
    check(generate(seed, scale), device="cpu", **option)


@pytest.mark.parametrize(("scale", "seed"), cases({"medium": 4, "growing": 10}, slow=60))
def test_recurring_at_many_sizes_on_the_reference(scale, seed):
    check(generate(seed, scale, calls=6), device="reference")


@pytest.mark.parametrize(("scale", "seed"), cases({"medium": 1, "growing": 3, "large": 0}, slow=40))
def test_recurring_at_many_sizes_on_the_cpu(scale, seed, monkeypatch):
    if seed % 2:
        monkeypatch.setattr(families, "LARGE_RUN", 0)  # A plan for every magnitude.
    check(generate(seed, scale, calls=5, length=8), device="cpu")


@pytest.mark.parametrize("mode", [lazily, compiled])
@pytest.mark.parametrize(("scale", "seed"), cases({"small": 25, "medium": 5}, slow=100))
def test_repeated_until_it_is_replayed_or_has_a_shortcut(scale, seed, mode):
    program = generate(seed, scale, length=20)
    check(Program(program.lines, program.calls * 4), mode=mode, device="reference")


@pytest.mark.parametrize(("scale", "seed"), cases({"small": 15, "medium": 15}, slow=60))
def test_compiled_for_many_sizes_on_the_reference(scale, seed):
    check(generate(seed, scale, calls=5), mode=compiled, device="reference")


@pytest.mark.parametrize(("scale", "seed"), cases({"small": 2, "medium": 3, "large": 1}, slow=30))
def test_compiled_for_many_sizes_on_the_cpu(scale, seed):
    check(generate(seed, scale, calls=4, length=8), mode=compiled, device="cpu")


@pytest.mark.parametrize(("scale", "seed"), cases({"large": 4}, slow=40))
def test_equal_bits_at_any_number_of_threads(scale, seed):
    check(generate(seed, scale, rough=True), compare_threads, device="cpu")


def test_a_wrong_result_is_caught_and_shrunk_to_a_program_that_shows_it(monkeypatch):
    monkeypatch.setitem(elements._EXACT, primitives.NEGATE, np.positive)
    lines = ("v0 = x0 + 1", "v1 = x0 * 2", "v2 = -v0", "log.see(v1)")
    with pytest.raises(AssertionError, match=r"v0 = x0 \+ 1\n +v2 = -v0\n +return") as caught:
        check(Program(lines, ([Input((5,), "int32", 0)],)), device="reference")
    with pytest.raises(AssertionError, match="result 1 of call 0"):
        exec(str(caught.value).partition("\n")[2], {})
