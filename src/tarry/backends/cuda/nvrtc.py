"""From CUDA C++ to a cubin, by NVRTC or from the cache on disk. It needs no driver."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

from cuda.bindings import nvrtc

from tarry.backends.protocol import CodeStore
from tarry.core import options
from tarry.core.errors import DeviceError, EvaluationError
from tarry.core.metrics import counters

# Each compilation takes some tens of megabytes, and few programs have new kernels for more.
MOST_COMPILING_THREADS = 16


def _call(name: str, *arguments: Any) -> Any:
    """The call's last result."""
    returned = getattr(nvrtc, name)(*arguments)
    if returned[0]:
        raise EvaluationError(f"NVRTC's {name} failed: {returned[0].name}")
    return returned[-1]


@cache
def version() -> str:
    try:
        status, major, minor = nvrtc.nvrtcVersion()
    except RuntimeError:  # cuda.bindings could not load the library.
        raise DeviceError(
            "the device cuda needs NVRTC, which is not installed: pip install 'tarry[cuda]'"
        ) from None
    if status:
        raise EvaluationError(f"NVRTC's nvrtcVersion failed: {status.name}")
    return f"{major}.{minor}"


def check_architecture(architecture: int, name: str) -> None:
    """Raise unless there is a compiler for the GPU of that name."""
    release, known = version(), _call("nvrtcGetSupportedArchs")
    if architecture not in known:
        advice = "install a newer nvidia-cuda-nvrtc"
        if architecture < min(known):
            advice = f"the oldest that it supports is {min(known) / 10}"
        raise DeviceError(
            f"NVRTC {release} cannot compile for the {name}, whose compute capability is "
            f"{architecture / 10}: {advice}"
        )


def flags(architecture: int) -> list[str]:
    # A cubin loads on any driver of its major version, where PTX would need one as new as NVRTC.
    target = f"--gpu-architecture=sm_{architecture}"
    # No kernel uses textures or the device's runtime, and parsing their declarations takes time.
    return [target, "--std=c++17", "--fmad=false", "--minimal"]


def compile_source(source: str, architecture: int) -> bytes:
    program = _call("nvrtcCreateProgram", source.encode(), b"kernel.cu", 0, [], [])
    try:
        given = [flag.encode() for flag in flags(architecture)]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(given), given)
        if status:
            log = bytearray(_call("nvrtcGetProgramLogSize", program))
            _call("nvrtcGetProgramLog", program, log)
            text = log.rstrip(b"\0").decode(errors="replace")
            raise EvaluationError(f"NVRTC could not compile a kernel ({status.name}):\n{text}")
        cubin = bytearray(_call("nvrtcGetCUBINSize", program))
        _call("nvrtcGetCUBIN", program, cubin)
        return bytes(cubin)
    finally:
        _call("nvrtcDestroyProgram", program)


def _key_of(source: str, architecture: int) -> str:
    """It is made of everything that NVRTC is given, so it cannot leave anything out."""
    given = f"NVRTC {version()}\n{flags(architecture)}\n{source}"
    return hashlib.sha256(given.encode()).hexdigest()


def cubins(sources: Sequence[str], architecture: int, store: CodeStore) -> list[bytes]:
    """Give all of a program's sources at once: those that are new are compiled side by side."""
    keys = {source: _key_of(source, architecture) for source in sources}
    found = {source: code for source, key in keys.items() if (code := store.get(key)) is not None}
    counters.kernels_loaded += len(found)
    # Longest first, so that the threads finish together.
    missing = sorted(keys.keys() - found, key=len, reverse=True)

    def compiled(source: str) -> bytes:
        cubin = compile_source(source, architecture)
        store.put(keys[source], cubin)
        return cubin

    threads = min(options.current().threads, len(missing), MOST_COMPILING_THREADS)
    if threads < 2:
        found.update(zip(missing, map(compiled, missing)))
    else:
        with ThreadPoolExecutor(threads, "tarry-compile") as executor:
            found.update(zip(missing, executor.map(compiled, missing)))
    counters.kernels_compiled += len(missing)
    return [found[source] for source in sources]
