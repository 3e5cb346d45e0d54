"""What flows along a graph's edges: tensors, values known on import, sequences, and nothing."""

from __future__ import annotations

import contextvars
import math
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import numpy as np
import onnx

import tarry as ty
from tarry import Tensor

Result = TypeVar("Result")

# The most elements that shape arithmetic works on. A larger constant is a weight.
SMALL = 128
# What Python raises when a node's inputs or attributes are not as ONNX requires.
MALFORMED = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)

_PROTO = onnx.TensorProto
_DTYPES: dict[int, ty.DType] = {
    _PROTO.BOOL: ty.bool,
    _PROTO.INT4: ty.int4,
    _PROTO.INT8: ty.int8,
    _PROTO.INT16: ty.int16,
    _PROTO.INT32: ty.int32,
    _PROTO.INT64: ty.int64,
    _PROTO.UINT8: ty.uint8,
    _PROTO.UINT16: ty.uint16,
    _PROTO.UINT32: ty.uint32,
    _PROTO.UINT64: ty.uint64,
    _PROTO.FLOAT8E4M3FN: ty.float8_e4m3fn,
    _PROTO.FLOAT8E5M2: ty.float8_e5m2,
    _PROTO.FLOAT16: ty.float16,
    _PROTO.BFLOAT16: ty.bfloat16,
    _PROTO.FLOAT: ty.float32,
    _PROTO.DOUBLE: ty.float64,
    _PROTO.COMPLEX64: ty.complex64,
    _PROTO.COMPLEX128: ty.complex128,
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


# Several times as fast as NumPy's copy of a transposed matrix.
_row_major: Callable[[Any], Tensor] = ty.compile(Tensor.copy)


class Unsupported(Exception):
    """Something valid that is not implemented, named by a phrase such as "mode='cubic'"."""


def dtype_of(code: int) -> ty.DType:
    """The dtype for one of ONNX's element types. Those that Tarry lacks are refused by name."""
    if code not in _DTYPES:
        name = _PROTO.DataType.Name(code) if code in _PROTO.DataType.values() else code
        raise Unsupported(f"the element type {name}")
    return _DTYPES[code]


def code_of(dtype: ty.DType) -> int:
    return _CODES[dtype]


def numpy_dtype(dtype: ty.DType) -> np.dtype[Any]:
    return onnx.helper.tensor_dtype_to_np_dtype(_CODES[dtype])


def is_symbolic(number: Any) -> bool:
    """Whether a number stands for one that may differ from call to call."""
    return not isinstance(number, np.generic) and type(number) not in (bool, int, float)


def _outside_traces(function: Callable[[], Result]) -> Result:
    return contextvars.Context().run(function)


class Known:
    """A value that is known on import: a constant, or a few numbers worked out from sizes.

    In the second case `array` holds objects, some of which are symbolic.
    """

    __slots__ = ("_forms", "_held", "code")

    def __init__(self, array: Any, code: int | None = None) -> None:
        self._held: np.ndarray[Any, Any] | Tensor = np.asarray(array)
        self.code = code or onnx.helper.np_dtype_to_tensor_dtype(self._held.dtype)
        """ONNX's element type, which need not be one that Tarry has."""
        self._forms: dict[Callable[[Known], Any], Known] = {}

    @staticmethod
    def stored(array: np.ndarray[Any, Any], code: int, by_columns: bool = False) -> Known:
        """One of a model's constants. A weight is kept once, as a tensor that all traces read."""
        known = Known(array, code)
        if array.size > SMALL and code in _DTYPES:
            is_turned = by_columns and array.ndim == 2
            known._held = _row_major(array.T).T if is_turned else ty.asarray(array).eval()
        return known

    @staticmethod
    def of(numbers: list[Any], shape: tuple[int, ...], dtype: ty.DType = ty.int64) -> Known:
        """From numbers in row-major order, which may be symbolic."""
        if not any(map(is_symbolic, numbers)):
            return Known(np.array(numbers).astype(numpy_dtype(dtype)).reshape(shape))
        return Known(np.fromiter(numbers, object).reshape(shape), _CODES[dtype])

    @property
    def array(self) -> np.ndarray[Any, Any]:
        if isinstance(self._held, Tensor):
            # A trace would not read a tensor from outside, which may change. This one never does.
            return _outside_traces(self._held.numpy)
        return self._held

    @property
    def is_constant(self) -> bool:
        return isinstance(self._held, Tensor) or self._held.dtype != object

    @property
    def is_small(self) -> bool:
        return math.prod(self.shape) <= SMALL

    @property
    def shape(self) -> tuple[int, ...]:
        return self._held.shape

    @property
    def ndim(self) -> int:
        return self._held.ndim

    @property
    def dtype(self) -> ty.DType:
        return dtype_of(self.code)

    def as_made_by(self, make: Callable[[Known], np.ndarray[Any, Any]]) -> Tensor:
        """A constant in another form, which is made once and shared by every trace."""
        if make not in self._forms:
            array = make(self)
            code, device = Known(array).code, ty.empty(0).device

            def store() -> Known:
                with ty.options(device=device):
                    return Known.stored(array, code)

            self._forms[make] = _outside_traces(store)
        return self._forms[make].tensor()

    def numbers(self) -> list[Any]:
        """The elements in row-major order, as Python has them."""
        numbers: list[Any] = self.array.reshape(-1).tolist()
        return numbers

    def tensor(self) -> Tensor:
        if isinstance(self._held, Tensor):
            return self._held
        dtype = self.dtype
        if self.is_constant:
            return ty.asarray(self.array, dtype=dtype)
        elements = [ty.full((), number, dtype=dtype) for number in self.numbers()]
        return ty.stack(elements).reshape(self.shape)


Operand: TypeAlias = Tensor | Known
Value: TypeAlias = Tensor | Known | list[Operand] | None
"""A list is a sequence. None is an input that is left out, or an optional with nothing in it."""


def tensor_of(value: Operand) -> Tensor:
    return value.tensor() if isinstance(value, Known) else value
