"""The GPU that tests run on: an emulated one, or with TARRY_TEST_GPU=real the machine's own.

A test takes the fixture `gpu`. A process of its own calls `plug_in()` before it uses the device.
"""

import os
from functools import cache

import pytest

from tarry.backends.cuda import cublaslt, nvrtc
from tests.support.gpu import libcuda
from tests.support.gpu.blas import StandIn
from tests.support.gpu.driver import Driver, image_of

IS_REAL = os.environ.get("TARRY_TEST_GPU") == "real"

needs_emulator = pytest.mark.skipif(IS_REAL, reason="it looks inside the emulated driver")


class RealGpu:
    """As much of `Driver` as a test may use and still run on either."""

    def orders(self):
        """The hardware chooses its own. The second round still finds every cache warm."""
        return (False, True)


@cache
def emulated_driver():
    """The one of this process: cuda.bindings never looks for a library twice."""
    driver = Driver()
    driver.blas = _blas_on(driver)
    libcuda.install(lambda name: hasattr(driver, name), driver.call)
    return driver


def _blas_on(driver):
    named = []

    def enqueue(stream, work):
        memories = named.copy()
        named.clear()

        def action():
            work()
            # Bytes that it read before anything wrote them are NaNs, and show in its result.
            for memory in memories:
                memory.count_as_written()

        driver.enqueue(stream or 0, action)

    def check(address, nbytes):
        if nbytes:
            named.append(driver.memory_at(address, nbytes))

    return StandIn(check, enqueue)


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
        yield RealGpu()
        return
    driver = plug_in(monkeypatch)
    yield driver
    try:
        driver.finish()
        assert not driver.faults
    finally:
        driver.reset()
        driver.device_count = 0
