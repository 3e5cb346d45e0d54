import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

import tarry as ty
from tarry.core import options


def test_a_block_affects_only_its_own_thread_and_nests():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        with ty.options(fuse=False), ty.options(threads=7):
            assert (options.current().fuse, options.current().threads) == (False, 7)
            assert pool.submit(options.current).result().fuse
    assert options.current().fuse


def test_tasks_keep_their_own_options():
    async def task(threads):
        with ty.options(threads=threads):
            await asyncio.sleep(0)
            return options.current().threads

    async def both():
        return await asyncio.gather(task(3), task(5))

    assert asyncio.run(both()) == [3, 5]


def test_configure_reaches_other_threads(monkeypatch):
    monkeypatch.setattr(options, "_process", options.current())
    ty.configure(default_float=ty.float64)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(ty.asarray, 1.0).result().dtype is ty.float64


@pytest.mark.parametrize(
    "changes",
    [{"threads": 0}, {"fuse": 1}, {"promotion": "x"}, {"default_float": ty.int8}, {"fast": True}],
)
def test_bad_options_are_named(changes):
    with pytest.raises(ty.ArgumentError, match=next(iter(changes))):
        ty.configure(**changes)


def test_the_environment_sets_the_defaults(monkeypatch):
    monkeypatch.setattr(options, "_process", None)
    monkeypatch.setenv("TARRY_DEVICE", "reference")
    monkeypatch.setenv("TARRY_THREADS", "many")
    with pytest.raises(ty.ArgumentError, match="TARRY_THREADS"):
        options.current()
    monkeypatch.setenv("TARRY_THREADS", "3")
    assert (options.current().threads, ty.zeros(1).device.kind) == (3, "reference")
