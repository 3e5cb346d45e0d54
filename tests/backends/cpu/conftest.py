import platform
from dataclasses import replace

import pytest

from tarry.backends.cpu.backend import CpuBackend
from tarry.backends.cpu.target import host_target
from tarry.runtime import backends, evaluate
from tarry.runtime.disk_cache import DiskCache, default_folder

TARGETS = {f"{bits}-bit": replace(host_target(), vector_bits=bits) for bits in (128, 256, 512)}
if platform.machine() == "x86_64":
    TARGETS["baseline"] = replace(host_target(), cpu="x86-64", features="", vector_bits=128)
    # AVX-512 changes how narrower vectors are masked, and how many registers they have.
    _without_avx512 = (
        host_target().features.replace("+avx512", "-avx512").replace("+avx10", "-avx10")
    )
    TARGETS["256-bit"] = replace(TARGETS["256-bit"], features=_without_avx512)

_backends = {}


@pytest.fixture(params=TARGETS)
def each_target(request, monkeypatch):
    """Run the test on the CPU back end at each vector width, and with no optional instructions."""
    if request.param not in _backends:
        _backends[request.param] = CpuBackend(DiskCache(default_folder()), TARGETS[request.param])
    monkeypatch.setitem(backends._made, "cpu", _backends[request.param])
    monkeypatch.setattr(evaluate, "cache", evaluate.ProgramCache(evaluate.CACHE_NODES))
