"""Turning what users hold (numbers, nested lists, NumPy arrays) into nodes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tarry.core import guards, promotion
from tarry.core.buffer import Buffer
from tarry.core.device import Device
from tarry.core.dtypes import DType, bool_, complex128, float64, int64
from tarry.core.errors import ArgumentError, DTypeError, RangeError, ShapeError
from tarry.core.options import current
from tarry.core.promotion import Tier
from tarry.frontend import arguments, reading, record
from tarry.frontend.storage import fit, imported, static
from tarry.frontend.symbolic import Symbolic
from tarry.frontend.tensor import Tensor
from tarry.ir import build
from tarry.ir.node import Node

_SEQUENCES = (list, tuple, range)
_RAGGED = "the nested sequences have different lengths, so they do not make a tensor"
_TOO_LARGE = "the data has an integer that does not fit in {}"


def is_number(value: Any) -> bool:
    return isinstance(value, (int, float, complex))


def full_name(value: Any) -> str:
    """Its class with the library's name, since other libraries have a `Tensor` too."""
    return f"{type(value).__module__.partition('.')[0]}.{type(value).__name__}"


def weak(value: Any) -> Any:
    """A NumPy scalar as the Python number that it counts as. Anything else is unchanged."""
    return value.item() if isinstance(value, np.generic) else value


def dtype_of_number(value: Any) -> DType:
    if type(value) is bool:
        return bool_
    if isinstance(value, int):
        return int64
    default = current().default_float
    return default.complex if isinstance(value, complex) else default


def refuse_lost_part(source: DType, target: DType, value: Any = None) -> None:
    if source.is_complex and not (target.is_complex or target is bool_):
        raise DTypeError(
            f"converting {source} to {target} would drop the imaginary part: "
            "take ty.real or ty.abs first",
            origins=record.origins(("the tensor", value)),
        )


def promoted(operands: Sequence[Any]) -> DType:
    """The dtype that some tensors and Python numbers are computed in."""
    shared = {x._storage.dtype if isinstance(x, Tensor) else None for x in operands}
    if len(shared) == 1 and (only := shared.pop()) is not None:
        return only
    described = [
        promotion.Operand(x._storage.dtype, Tier.TENSOR if x._shape else Tier.ZERO_DIMENSIONAL)
        if isinstance(x, Tensor)
        else promotion.Operand(dtype_of_number(x), Tier.NUMBER)
        for x in operands
    ]
    try:
        return promotion.result_type(described, current().promotion)
    except DTypeError as error:
        raise DTypeError(error.message, origins=record.operand_origins(operands)) from None


def from_array(array: NDArray[Any], dtype: DType | None) -> Node:
    """A copy of `array`."""
    own = arguments.dtype(array.dtype)
    if dtype is None or dtype is own:
        buffer = Buffer.copy_of(array, own)
        imported(buffer.nbytes)
        return build.data(buffer, array.shape, own)
    refuse_lost_part(own, dtype)
    # NumPy's casts from floats to integers do not saturate. Those of ml_dtypes, which defines the
    # dtypes that NumPy lacks, may round twice or be missing.
    is_numpy_cast = own.numpy.isbuiltin == dtype.numpy.isbuiltin == 1
    copied = dtype if is_numpy_cast and not (own.is_float and dtype.is_integer) else own
    with np.errstate(over="ignore", invalid="ignore"):
        buffer = Buffer.copy_of(array, copied)
    imported(buffer.nbytes)
    return build.convert(build.data(buffer, array.shape, copied), dtype)


def _leaf_types(data: Sequence[Any]) -> set[type]:
    found: set[type] = set()
    level: Sequence[Any] = data
    for _ in range(arguments.MAX_RANK):
        types = set(map(type, level))
        nested = {kind for kind in types if issubclass(kind, _SEQUENCES)}
        found |= types - nested
        if not nested:
            return found
        level = [item for part in level if type(part) in nested for item in part]
    raise ShapeError(f"the sequences are nested more than {arguments.MAX_RANK} deep")


def _leaves(data: Any) -> list[Any]:
    if not isinstance(data, _SEQUENCES):
        return [data]
    return [leaf for part in data for leaf in _leaves(part)]


def _stacked(data: Any, dtype: DType) -> Node:
    if isinstance(data, Tensor) and data.device.kind == "cuda":
        reading.eval(data)  # The result may be for the host, which must not do a GPU's work.
    if not isinstance(data, _SEQUENCES) or not data:
        return node_of(data, dtype)
    parts = [_stacked(part, dtype) for part in data]
    shape = parts[0].shape
    for part in parts:
        if len(part.shape) != len(shape) or not all(map(guards.equal, part.shape, shape)):
            raise ShapeError(f"{_RAGGED}: {static(shape)} and {static(part.shape)}")
    return build.concat([build.reshape(fit(part, shape), (1, *shape)) for part in parts], 0)


def _from_python(data: Any, dtype: DType | None) -> Node:
    types = _leaf_types(data) if isinstance(data, _SEQUENCES) else {type(data)}
    if any(issubclass(kind, (Tensor, Symbolic)) for kind in types):
        return _stacked(data, dtype or promoted(as_operands(_leaves(data))))
    for kind in types:
        if not issubclass(kind, (int, float, complex, np.generic)) and not hasattr(
            kind, "__array__"
        ):
            raise DTypeError(f"a tensor holds numbers, and this data has a {kind.__name__}")
    if not types <= {bool, int, float, complex}:
        return from_array(_array_of(data, None), dtype)
    if dtype is None:
        dtype = promoted([kind() for kind in types or [float]])
    if not dtype.is_integer or not types <= {bool, int}:
        return from_array(_array_of(data, complex128 if complex in types else float64), dtype)
    # Whole numbers go straight to an integer dtype, so that NumPy checks their range.
    if not dtype.is_packed:
        return from_array(_array_of(data, dtype), dtype)
    array = _array_of(data, int64)
    if ((array < dtype.lowest) | (array > dtype.highest)).any():
        raise RangeError(_TOO_LARGE.format(dtype))
    return from_array(array.astype(dtype.numpy), dtype)


def _array_of(data: Any, dtype: DType | None) -> NDArray[Any]:
    try:
        return np.asarray(data, None if dtype is None else dtype.numpy)
    except OverflowError:
        raise RangeError(_TOO_LARGE.format(dtype)) from None
    except ValueError:
        raise ShapeError(_RAGGED) from None


def node_of(data: Any, dtype: DType | None) -> Node:
    """The value of anything that `asarray` takes."""
    if isinstance(data, Tensor):
        refuse_lost_part(data.dtype, dtype or data.dtype, data)
        return record.read(data, dtype)
    if isinstance(data, np.ndarray) and hasattr(data, "mask"):
        raise ArgumentError("a tensor has no mask: pass the masked array's .filled(value)")
    if isinstance(data, (np.ndarray, np.generic)):
        return from_array(np.asarray(data), dtype)
    if isinstance(data, Symbolic):
        own = getattr(data.value, "dtype", dtype_of_number(data))
        return record.number(data, (), dtype or arguments.dtype(own))
    if is_number(data) or isinstance(data, _SEQUENCES):
        return _from_python(data, dtype)
    try:
        array = np.asarray(data)
    except TypeError as error:
        advice = ". Try ty.from_dlpack" if hasattr(data, "__dlpack__") else ""
        raise DTypeError(
            f"cannot read this {full_name(data)} as an array: {error}{advice}"
        ) from error
    if array.dtype.kind in "OUS":
        raise DTypeError(
            f"cannot make a tensor from {type(data).__name__}: "
            "pass a number, nested lists of numbers, or an array"
        )
    return from_array(array, dtype)


def as_tensor(data: Any, device: Device | None = None) -> Tensor:
    if isinstance(data, Tensor):
        return data
    return record.result(node_of(data, None), device or current().device)


def _is_double(x: Any) -> bool:
    if isinstance(x, Tensor):
        return x.dtype is float64 or x.dtype is complex128
    return isinstance(x, np.ndarray) and x.dtype in (np.float64, np.complex128)


def as_tensor_among(data: Any, operands: Sequence[Any], device: Device | None = None) -> Tensor:
    """One of `operands` as a tensor, on the device of the others unless one is given.

    Beside double precision, Python's floats are read as they are. By way of the default float they
    would lose digits, and the result's dtype would not show it.
    """
    if isinstance(data, Tensor):
        return data
    dtype = None
    if any(map(_is_double, operands)):
        types = _leaf_types([data])
        if types <= {bool, int, float, complex} and types & {float, complex}:
            dtype = complex128 if complex in types else float64
    return record.result(node_of(data, dtype), device or record.device_of(operands))


def as_operands(operands: Sequence[Any]) -> list[Any]:
    """Each as a Python number or a tensor. Host data goes to the device of the tensors."""
    return [
        x if isinstance(x, Tensor) or is_number(x) else as_tensor_among(x, operands)
        for x in map(weak, operands)
    ]
