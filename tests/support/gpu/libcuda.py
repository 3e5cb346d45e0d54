"""Puts a Python object in the place of libcuda, beneath the real cuda.bindings.

Each function has the C signature that NVIDIA's header gives it, so arguments arrive as they would.
"""

import ctypes
import re
from collections import defaultdict
from functools import cache, partial
from pathlib import Path

from cuda import pathfinder

from tests.support.gpu import building

VERSION = 13000
_VALUES = {
    "size_t": ctypes.c_size_t,
    "float": ctypes.c_float,
    "unsigned int": ctypes.c_uint,
    "unsigned char": ctypes.c_ubyte,
    "unsigned long long": ctypes.c_uint64,
    **dict.fromkeys(
        ["int", "CUdevice", "CUresult", "CUdevice_attribute", "CUstreamCaptureMode"], ctypes.c_int
    ),
    **dict.fromkeys(
        [
            f"CU{name}"
            for name in [
                "deviceptr",
                "context",
                "stream",
                "event",
                "module",
                "function",
                "graph",
                "graphNode",
                "graphExec",
            ]
        ],
        ctypes.c_uint64,
    ),
}
_FINDER = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int)
_alive = []


class KernelNodeParameters(ctypes.Structure):
    _fields_ = (
        ("function", ctypes.c_uint64),
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("parameters", ctypes.POINTER(ctypes.c_uint64)),
        ("extra", ctypes.c_void_p),
    )


_VALUES["CUDA_KERNEL_NODE_PARAMS"] = KernelNodeParameters


def install(implements, call):
    """From now on, `call(name, *arguments)` gives the status of each function it `implements`."""

    def find(symbol, version):
        # A driver has no function for a caller that asks for a newer version than its own.
        if version > VERSION or not implements(name := symbol.decode()):
            return None
        _, listed = max(each for each in _prototypes()[name] if each[0] <= version)
        types = [] if listed == "void" else map(_type_of, listed.split(","))
        _alive.append(ctypes.CFUNCTYPE(ctypes.c_int, *types)(partial(call, name)))
        return ctypes.cast(_alive[-1], ctypes.c_void_p).value

    # A library that is already loaded is the one that is found under its name.
    path = building.built(
        "libcuda.so.1", "-Wl,-soname,libcuda.so.1", building.NATIVE / "libcuda.cpp"
    )
    library = ctypes.CDLL(path)
    assert hasattr(ctypes.CDLL("libcuda.so.1"), "find_function"), "the real driver came first"
    _alive.append(finder := _FINDER(find))
    ctypes.c_void_p.in_dll(library, "find_function").value = ctypes.cast(
        finder, ctypes.c_void_p
    ).value


@cache
def _prototypes():
    """For each function, its parameters in each version of CUDA that changed them."""
    header = Path(pathfinder.find_nvidia_header_directory("cudart"), "cudaTypedefs.h").read_text()
    found = defaultdict(list)
    for name, version, listed in re.findall(r"\*PFN_(\w+)_v(\d+)\)\(([^)]*)\)", header):
        found[name].append((int(version), listed))
    return found


def _type_of(parameter):
    """A pointer to bytes or to anything is an address."""
    name = re.sub(r"\bconst\b|_v\d\b|\*|\w+$", "", parameter).strip()
    depth = parameter.count("*")
    kind, depth = (
        (ctypes.c_uint64, depth - 1) if name in ("void", "char") else (_VALUES[name], depth)
    )
    return ctypes.POINTER(kind) if depth else kind
