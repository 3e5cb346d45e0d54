"""The part of cuBLASLt's C interface that Tarry calls. A test checks it against the headers."""

from __future__ import annotations

import ctypes
from ctypes import POINTER, c_float, c_int, c_int32, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from enum import IntEnum
from functools import cache
from typing import Any, NamedTuple

from tarry.core.errors import DeviceError


class Status(IntEnum):
    SUCCESS = 0
    NOT_INITIALIZED = 1
    ALLOC_FAILED = 3
    INVALID_VALUE = 7
    ARCH_MISMATCH = 8
    MAPPING_ERROR = 11
    EXECUTION_FAILED = 13
    INTERNAL_ERROR = 14
    NOT_SUPPORTED = 15
    LICENSE_ERROR = 16


CUDA_R_32F, CUDA_R_64F, CUDA_R_16F, CUDA_R_16BF = 0, 1, 2, 14
CUBLAS_COMPUTE_32F, CUBLAS_COMPUTE_64F, CUBLAS_COMPUTE_32F_FAST_TF32 = 68, 70, 77
CUBLAS_OP_N, CUBLAS_OP_T = 0, 1
CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE = 2


class Attribute(NamedTuple):
    """A setting of a descriptor, and the C type of its value."""

    number: int
    kind: Any


CUBLASLT_MATMUL_DESC_TRANSA = Attribute(3, c_int32)
CUBLASLT_MATMUL_DESC_TRANSB = Attribute(4, c_int32)
CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT = Attribute(5, c_int32)
CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET = Attribute(6, c_int64)
CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES = Attribute(1, c_uint64)
CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK = Attribute(3, c_uint32)
CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES = Attribute(5, c_uint32)
CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES = Attribute(6, c_uint32)
CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES = Attribute(7, c_uint32)
CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES = Attribute(8, c_uint32)


class HeuristicResult(ctypes.Structure):
    _fields_ = (
        ("algo", c_uint64 * 8),
        ("workspaceSize", c_size_t),
        ("state", c_int),
        ("wavesCount", c_float),
        ("reserved", c_int * 4),
    )


_MADE = POINTER(c_void_p)
_SETTER = (c_void_p, c_int, c_void_p, c_size_t)

# The parameters of each function. All of them return a status.
SIGNATURES: dict[str, tuple[Any, ...]] = {
    "cublasLtCreate": (_MADE,),
    "cublasLtMatmulDescCreate": (_MADE, c_int, c_int),
    "cublasLtMatmulDescSetAttribute": _SETTER,
    "cublasLtMatmulDescDestroy": (c_void_p,),
    "cublasLtMatrixLayoutCreate": (_MADE, c_int, c_uint64, c_uint64, c_int64),
    "cublasLtMatrixLayoutSetAttribute": _SETTER,
    "cublasLtMatrixLayoutDestroy": (c_void_p,),
    "cublasLtMatmulPreferenceCreate": (_MADE,),
    "cublasLtMatmulPreferenceSetAttribute": _SETTER,
    "cublasLtMatmulPreferenceDestroy": (c_void_p,),
    "cublasLtMatmulAlgoGetHeuristic": (*[c_void_p] * 7, c_int, c_void_p, c_void_p),
    "cublasLtMatmul": (*[c_void_p] * 14, c_size_t, c_void_p),
}


@cache
def load() -> ctypes.CDLL:
    from cuda import pathfinder  # Deferred: it belongs to the `cuda` extra.

    try:
        library = ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cublasLt").abs_path)
    except pathfinder.DynamicLibNotFoundError:
        raise DeviceError(
            'a matrix product on a GPU needs cuBLASLt: pip install "tarry[cuda]"'
        ) from None
    for name, parameters in SIGNATURES.items():
        getattr(library, name).argtypes = parameters
    return library
