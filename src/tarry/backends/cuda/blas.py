"""Running matrix products through cuBLASLt, in its own column-major terms."""

from __future__ import annotations

import ctypes
import math
import weakref
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from tarry.backends.cuda import cublaslt
from tarry.backends.cuda.cublaslt import Attribute, Status
from tarry.backends.cuda.library import Enqueue
from tarry.core.dtypes import DType, bfloat16, float16, float32, float64
from tarry.core.errors import EvaluationError

DATA_TYPES = {
    float16: cublaslt.CUDA_R_16F,
    bfloat16: cublaslt.CUDA_R_16BF,
    float32: cublaslt.CUDA_R_32F,
    float64: cublaslt.CUDA_R_64F,
}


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
    """In bytes."""
    alignments: tuple[int, ...]
    """Of the first elements of the left factor, the right one and the result."""

    def prepare(self, ordinal: int) -> Enqueue:
        return _Prepared(cublaslt.load(), ordinal, self).enqueue

    def __str__(self) -> str:
        left, right = (
            f"{each.dtype}[{each.rows}, {each.columns}]{'.T' * is_transposed}"
            for each, is_transposed in zip((self.left, self.right), self.transposes)
        )
        return f"cuBLASLt, column-major: {self.batch} x {left} @ {right} to {self.result.dtype}"


@cache
def _handle(library: Any, ordinal: int) -> ctypes.c_void_p:
    """It belongs to the GPU whose context is current, and lasts as long as the process."""
    made = ctypes.c_void_p()
    _call(library, "cublasLtCreate", ctypes.byref(made))
    return made


class _Prepared:
    """The descriptors of one problem, and the algorithm that the library prefers for it."""

    def __init__(self, library: Any, ordinal: int, problem: Problem) -> None:
        self._library, self._handle = library, _handle(library, ordinal)
        self._problem = problem
        is_double = problem.result.dtype is float64
        self.scales = [(ctypes.c_double if is_double else ctypes.c_float)(x) for x in (1, 0)]
        self.operation = self._operation(problem, is_double)
        self.layouts = [self._layout(layout, problem.batch) for layout in problem[:3]]
        self.choice, found = cublaslt.HeuristicResult(), ctypes.c_int()
        self._call(
            "cublasLtMatmulAlgoGetHeuristic",
            *(self._handle, self.operation, *self.layouts, self.layouts[-1]),
            self._preference(problem),
            *(1, ctypes.byref(self.choice), ctypes.byref(found)),
        )
        if found.value == 0 or self.choice.state != Status.SUCCESS:
            raise EvaluationError(
                f"cuBLASLt has no algorithm for a {problem.left.dtype} product on this GPU: "
                f"{problem!r}"
            )

    def enqueue(self, stream: int, addresses: Sequence[int]) -> None:
        left, right, result, workspace = addresses
        one, zero = map(ctypes.byref, self.scales)
        left_layout, right_layout, result_layout = self.layouts
        self._call(
            "cublasLtMatmul",
            *(self._handle, self.operation),
            *(one, left, left_layout, right, right_layout),
            *(zero, result, result_layout, result, result_layout),
            *(ctypes.byref(self.choice.algo), workspace, self._problem.workspace, stream),
        )

    def _call(self, name: str, *arguments: object) -> None:
        """A status alone does not say which of a program's products the library refused."""
        try:
            _call(self._library, name, *arguments)
        except EvaluationError as error:
            raise EvaluationError(f"{error.message}, for {self._problem!r}") from None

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

    def _preference(self, problem: Problem) -> ctypes.c_void_p:
        left, right, result = (
            math.gcd(start, each.dtype.itemsize * math.gcd(each.leading, each.batch_stride))
            for start, each in zip(problem.alignments, problem[:3])
        )
        settings = {
            cublaslt.CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES: problem.workspace,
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
        """A descriptor that lives as long as this object does."""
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
    if status == Status.ALLOC_FAILED:
        raise MemoryError(f"the GPU is out of memory, in {name}")
    if status != Status.SUCCESS:
        names = {int(each): f"CUBLAS_STATUS_{each.name}" for each in Status}
        raise EvaluationError(f"{name} failed with {names.get(status, status)}")
