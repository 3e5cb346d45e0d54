"""Running matrix products through cuBLASLt, in its own column-major terms."""

from __future__ import annotations

import ctypes
import math
import weakref
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from tarry.backends.cuda import cublaslt
from tarry.backends.cuda.cublaslt import Attribute, Status, load
from tarry.backends.cuda.steps import VECTOR_BYTES, Address
from tarry.core.dtypes import DType, bfloat16, float16, float32, float64
from tarry.core.errors import EvaluationError

__all__ = ["Blas", "Layout", "Multiplication", "Problem", "load"]

DATA_TYPES = {
    float16: cublaslt.CUDA_R_16F,
    bfloat16: cublaslt.CUDA_R_16BF,
    float32: cublaslt.CUDA_R_32F,
    float64: cublaslt.CUDA_R_64F,
}
WORKSPACE_ALIGNMENT = 256
# Problems whose descriptors and algorithm are kept. Each is about a kilobyte.
REMEMBERED = 4096


class Layout(NamedTuple):
    """A batch of column-major matrices. Distances count elements."""

    dtype: DType
    rows: int
    columns: int
    leading: int
    batch_stride: int


class Problem(NamedTuple):
    """`result = op(left) @ op(right)`, where `op` transposes a factor if asked. None is empty."""

    left: Layout
    right: Layout
    result: Layout
    transposes: tuple[bool, bool]
    batch: int
    tf32: bool
    workspace: int
    """In bytes, with those that aligning it may cost."""


class Multiplication(NamedTuple):
    """What a step may ask for in place of a call of a kernel."""

    problem: Problem
    addresses: tuple[Address, ...]
    """Of the left factor, the right factor, the result and the workspace."""


class Blas:
    """cuBLASLt on the current device. Any number of threads may use it at once."""

    def __init__(self, library: Any) -> None:
        self._library, self._handle = library, ctypes.c_void_p()
        _call(library, "cublasLtCreate", ctypes.byref(self._handle))
        self._prepare = lru_cache(REMEMBERED)(
            lambda problem, alignments: _Prepared(library, self._handle, problem, alignments)
        )

    def multiply(self, problem: Problem, pointers: Sequence[int], stream: int) -> None:
        """Enqueue the product. It neither allocates nor waits, so a graph may capture it."""
        left, right, result, workspace = pointers
        prepared = self._prepare(problem, tuple(map(_alignment, pointers, problem[:3])))
        one, zero = map(ctypes.byref, prepared.scales)
        left_layout, right_layout, result_layout = prepared.layouts
        _call(
            self._library,
            "cublasLtMatmul",
            self._handle,
            prepared.operation,
            *(one, left, left_layout, right, right_layout),
            *(zero, result, result_layout, result, result_layout),
            ctypes.byref(prepared.choice.algo),
            workspace + -workspace % WORKSPACE_ALIGNMENT,
            problem.workspace - WORKSPACE_ALIGNMENT,
            stream,
        )


def _alignment(pointer: int, layout: Layout) -> int:
    """What every column of every matrix is aligned to.

    It stops at what all of Tarry's arrays have, or the algorithm, and with it the result's last
    bits, would depend on where the allocator happened to put them.
    """
    size = layout.dtype.itemsize
    return math.gcd(VECTOR_BYTES, pointer, layout.leading * size, layout.batch_stride * size)


class _Prepared:
    """The descriptors of one problem, and the algorithm that the library prefers for it."""

    def __init__(
        self, library: Any, handle: ctypes.c_void_p, problem: Problem, alignments: tuple[int, ...]
    ) -> None:
        self._library = library
        is_double = problem.result.dtype is float64
        self.scales = [(ctypes.c_double if is_double else ctypes.c_float)(x) for x in (1, 0)]
        self.operation = self._operation(problem, is_double)
        self.layouts = [self._layout(layout, problem.batch) for layout in problem[:3]]
        self.choice, found = cublaslt.HeuristicResult(), ctypes.c_int()
        _call(
            library,
            "cublasLtMatmulAlgoGetHeuristic",
            *(handle, self.operation, *self.layouts, self.layouts[-1]),
            self._preference(problem, alignments),
            *(1, ctypes.byref(self.choice), ctypes.byref(found)),
        )
        if found.value == 0 or self.choice.state != Status.SUCCESS:
            result = problem.result
            raise EvaluationError(
                f"cuBLASLt has no algorithm for a {problem.left.dtype} product with a result of "
                f"{problem.batch} x {result.columns} x {result.rows} on this GPU"
            )

    def _operation(self, problem: Problem, is_double: bool) -> ctypes.c_void_p:
        if is_double:
            types = cublaslt.CUBLAS_COMPUTE_64F, cublaslt.CUDA_R_64F
        elif problem.tf32 and problem.left.dtype is float32:
            types = cublaslt.CUBLAS_COMPUTE_32F_FAST_TF32, cublaslt.CUDA_R_32F
        else:
            types = cublaslt.CUBLAS_COMPUTE_32F, cublaslt.CUDA_R_32F
        left, right = (
            cublaslt.CUBLAS_OP_T if each else cublaslt.CUBLAS_OP_N for each in problem.transposes
        )
        settings = {
            cublaslt.CUBLASLT_MATMUL_DESC_TRANSA: left,
            cublaslt.CUBLASLT_MATMUL_DESC_TRANSB: right,
        }
        return self._descriptor("MatmulDesc", types, settings)

    def _layout(self, layout: Layout, batch: int) -> ctypes.c_void_p:
        arguments = DATA_TYPES[layout.dtype], layout.rows, layout.columns, layout.leading
        settings = {
            cublaslt.CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT: batch,
            cublaslt.CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET: layout.batch_stride,
        }
        return self._descriptor("MatrixLayout", arguments, settings)

    def _preference(self, problem: Problem, alignments: tuple[int, ...]) -> ctypes.c_void_p:
        left, right, result = alignments
        settings = {
            cublaslt.CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES: (
                problem.workspace - WORKSPACE_ALIGNMENT
            ),
            # The other ways to split the depth round their partial sums to the result's dtype.
            cublaslt.CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK: (
                cublaslt.CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE
            ),
            cublaslt.CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES: left,
            cublaslt.CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES: right,
            cublaslt.CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES: result,
            cublaslt.CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES: result,
        }
        return self._descriptor("MatmulPreference", (), settings)

    def _descriptor(
        self, kind: str, arguments: Sequence[int], settings: Mapping[Attribute, int]
    ) -> ctypes.c_void_p:
        """A descriptor that lives as long as this object, which a thread holds during its call."""
        library, made = self._library, ctypes.c_void_p()
        _call(library, f"cublasLt{kind}Create", ctypes.byref(made), *arguments)
        weakref.finalize(self, _call, library, f"cublasLt{kind}Destroy", made).atexit = False
        for attribute, value in settings.items():
            held = attribute.kind(value)
            place = ctypes.byref(held), ctypes.sizeof(held)
            _call(library, f"cublasLt{kind}SetAttribute", made, attribute.number, *place)
        return made


def _call(library: Any, name: str, *arguments: object) -> None:
    status = getattr(library, name)(*arguments)
    if status != Status.SUCCESS:
        names = {int(each): f"CUBLAS_STATUS_{each.name}" for each in Status}
        advice = ": the GPU is out of memory" if status == Status.ALLOC_FAILED else ""
        raise EvaluationError(f"{name} failed with {names.get(status, status)}{advice}")
