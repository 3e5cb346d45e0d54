"""Random programs on the GPU against NumPy. A failure prints a small program to run."""

import pytest

from tarry.backends.cuda.steps import Target
from tarry.core.device import Device
from tarry.runtime.backends import backend_for
from tests.support.differential import compiled, lazily
from tests.support.random_programs import check, generate
from tests.test_random_programs import cases


def check_in_both_orders(program, gpu, mode=lazily, **options):
    for _ in gpu.orders():
        check(program, mode=mode, device="cuda", **options)


@pytest.mark.parametrize(("scale", "seed"), cases({"small": 3, "medium": 3}, slow=25))
def test_as_they_come(scale, seed, on_gpu):
    check_in_both_orders(generate(seed, scale), on_gpu)


@pytest.mark.parametrize(("scale", "seed"), cases({"large": 0}, slow=8))
def test_large(scale, seed, on_gpu):
    check_in_both_orders(generate(seed, scale, length=8), on_gpu)


@pytest.mark.parametrize(("scale", "seed"), cases({"medium": 4}, slow=40))
def test_with_the_kernels_of_large_arrays(scale, seed, on_gpu, as_if_large):
    check_in_both_orders(generate(1000 + seed, scale), on_gpu)


@pytest.mark.parametrize(("scale", "seed"), cases({"medium": 1, "growing": 0}, slow=8))
def test_compiled_for_many_sizes(scale, seed, on_gpu, as_if_large):
    check_in_both_orders(generate(seed, scale, calls=4, length=8), on_gpu, compiled)


@pytest.mark.parametrize("option", [{"fuse": False}, {"eager": True}], ids=str)
@pytest.mark.parametrize(("scale", "seed"), cases({"medium": 0}, slow=3))
def test_without_fusion(scale, seed, option, on_gpu):
    check_in_both_orders(generate(seed, scale), on_gpu, **option)


@pytest.mark.parametrize(("scale", "seed"), cases({"medium": 2}, slow=20))
def test_split_by_a_lowered_limit(scale, seed, on_gpu, as_if_large, monkeypatch):
    monkeypatch.setattr(backend_for(Device("cuda")), "target", Target(index_limit=500))
    check_in_both_orders(generate(2000 + seed, scale, length=8), on_gpu)
