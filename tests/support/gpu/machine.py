"""The GPU that tests run on: an emulated one, or with TARRY_TEST_GPU=real the machine's own.

A test takes the fixture `gpu`. A process of its own calls `plug_in()` before it uses the device.
"""

import os
from collections import Counter
from functools import cache

import pytest

import tarry as ty
from tarry.backends.cuda import (
    cublaslt,
    devices,
    dividing,
    generated,
    memory,
    nvrtc,
    points,
    scans,
    teams,
    tiles,
)
from tarry.backends.cuda import driver as real_driver
from tarry.backends.cuda.gpu import Gpu
from tests.support.gpu import libcuda
from tests.support.gpu import nvrtc as compiling
from tests.support.gpu.blas import StandIn
from tests.support.gpu.driver import Driver, image_of

IS_REAL = os.environ.get("TARRY_TEST_GPU") == "real"

needs_emulator = pytest.mark.skipif(IS_REAL, reason="it looks inside the emulated driver")
needs_real_gpu = pytest.mark.skipif(not IS_REAL, reason="it is too large to emulate")


class RealGpu:
    """As much of `Driver` as a test may use and still run on either."""

    def __init__(self, patch):
        self.calls = Counter()
        patch.setattr(real_driver, "cuda", _Counting(real_driver.cuda, self.calls))

    def orders(self):
        """The hardware chooses its own. The second round still finds every cache warm."""
        return (False, True)

    def finish(self):
        """Wait, so that a kernel's fault fails its own test. Every later one would fail too."""
        try:
            devices.wait()
        except real_driver.DriverError as error:
            if "PYTEST_XDIST_WORKER" in os.environ:
                os._exit(1)  # xdist reports the test, and starts another process.
            pytest.exit(error.message, returncode=1)


class _Counting:
    """A module that counts how often each of its names is looked up."""

    def __init__(self, module, counts):
        self._module, self._counts = module, counts

    def __getattr__(self, name):
        self._counts[name] += 1
        return getattr(self._module, name)


@cache
def emulated_driver():
    """The one of this process: cuda.bindings never looks for a library twice."""
    driver = Driver()
    driver.blas = StandIn(driver.memory_at, lambda stream, work: driver.enqueue(stream or 0, work))
    libcuda.install(lambda name: hasattr(driver, name), driver.call)
    return driver


def plug_in(patch=None):
    """Emulate the driver, and skip NVRTC. Its cubins would be of no use, and take long to make."""
    driver, patch, key_of = emulated_driver(), patch or pytest.MonkeyPatch(), nvrtc._key_of
    driver.reset()
    patch.setattr(nvrtc, "compile_source", image_of)
    patch.setattr(nvrtc, "_key_of", lambda source, target: key_of("emulated" + source, target))
    patch.setattr(cublaslt, "load", lambda: driver.blas)
    return driver


@pytest.fixture
def gpu(monkeypatch):
    """The emulated `Driver`, or a `RealGpu`. A fault fails the test even if nothing raised it."""
    if IS_REAL:
        yield (real := RealGpu(monkeypatch))
        real.finish()
        return
    driver = plug_in(monkeypatch)
    yield driver
    try:
        driver.finish()
        assert not driver.faults
    finally:
        driver.reset()
        driver.device_count = 0


@pytest.fixture
def on_gpu(gpu, monkeypatch):
    """As `gpu`, with "cuda" as the default device and a pool that hides no fault.

    A block ends where its array does, and counts as unwritten each time that it is reused.
    """
    monkeypatch.setattr(memory, "capacity_for", lambda nbytes: max(nbytes, 1))
    if not IS_REAL:
        allocate = Gpu.allocate

        def allocate_unwritten(self, *arguments, **settings):
            block = allocate(self, *arguments, **settings)
            gpu.enqueue(int(self.stream), gpu.memory_at(*block).forget)
            return block

        monkeypatch.setattr(Gpu, "allocate", allocate_unwritten)
    with ty.options(device="cuda"):
        yield gpu
    if not IS_REAL:
        gpu.finish()
        compiling.check_new_constructs({launch.source for launch in gpu.launches})


@pytest.fixture
def as_if_large(monkeypatch):
    """Small arrays get the kernels that large ones would: vectors, tiles and blocked reductions."""
    for module in (points, scans, teams, tiles):
        monkeypatch.setattr(module, "SMALL", 4)
    for name in ("ROWS", "COLUMNS", "LINES", "ADJACENT_LINES"):
        lowered = getattr(dividing, name)._replace(enough_rows=64, longest=24, shortest_block=16)
        monkeypatch.setattr(dividing, name, lowered)
    decisions = (dividing._divided, generated._prepared)
    for each in decisions:
        each.cache_clear()
    yield
    for each in decisions:
        each.cache_clear()
