"""The tensor: a storage cell, a view of it, and methods that hand over to the operations."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import NDArray

from tarry.core import guards, sizes
from tarry.core.device import Device
from tarry.core.dtypes import DType
from tarry.core.errors import ArgumentError, DTypeError
from tarry.core.sizes import Shape
from tarry.core.source import Source
from tarry.frontend.storage import Storage
from tarry.frontend.symbolic import exposed
from tarry.frontend.views import Layout, View
from tarry.ir import primitives

if TYPE_CHECKING:
    from tarry.frontend.arguments import Axes, DeviceLike, Operand


class Tensor:
    """An array whose values are computed when they are needed. It copies `data`.

    >>> x = ty.Tensor([[1, 2], [3, 4]], dtype=ty.float32, name="x")
    >>> x[0] *= 10
    >>> (x.T + 1).tolist()
    [[11.0, 4.0], [21.0, 5.0]]
    """

    __slots__ = ("__weakref__", "_shape", "_source", "_storage", "_view", "name")
    _storage: Storage
    _view: View
    _shape: Shape
    _source: Source | None
    name: str | None
    """What error messages call this tensor."""

    def __init__(
        self,
        data: Any,
        dtype: DType | None = None,
        device: DeviceLike = None,
        name: str | None = None,
    ) -> None:
        made = creation.asarray(data, dtype, device=device, copy=True)
        self._storage, self._view, self._shape = made._storage, made._view, made._shape
        self._source, self.name = made._source, name

    @property
    def shape(self) -> tuple[int, ...]:
        """The size of each axis."""
        if self._storage.recording is None and guards.active() is None:
            return cast("tuple[int, ...]", self._shape)
        return tuple(map(exposed, self._shape))

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._shape)

    rank = ndim

    @property
    def size(self) -> int:
        """The number of elements."""
        return exposed(sizes.product(self._shape))

    @property
    def dtype(self) -> DType:
        """The type of the elements."""
        return self._storage.dtype

    @property
    def storage_dtype(self) -> DType:
        """The type that the elements are held in: see `stored_as`."""
        return self._storage.node.dtype

    @property
    def device(self) -> Device:
        """Where the values are computed."""
        return self._storage.device

    @property
    def T(self) -> Tensor:
        """A view with the axes reversed."""
        return manipulation.permute_dims(self, range(self.ndim)[::-1])

    @property
    def mT(self) -> Tensor:
        """A view with the last two axes swapped."""
        return manipulation.matrix_transpose(self)

    def eval(self) -> Tensor:
        """Compute the values now, and return this tensor."""
        reading.eval(self)
        return self

    def numpy(self) -> NDArray[Any]:
        """A read-only snapshot of the values, made without a copy."""
        return reading.to_numpy(self)

    def tolist(self) -> Any:
        """The values as nested lists of Python numbers."""
        return reading.to_numpy(self).tolist()

    def item(self) -> Any:
        """The only element, as a Python number."""
        return reading.to_number(self, "item()")

    def astype(self, dtype: DType, *, copy: bool = True) -> Tensor:
        """`ty.astype` of this tensor."""
        return datatypes.astype(self, dtype, copy=copy)

    def stored_as(self, dtype: DType) -> Tensor:
        """A copy with the same dtype, held in a narrower float. Writes to it are rounded.

        >>> x = ty.asarray([1.0, 257.0]).stored_as(ty.bfloat16)
        >>> x.dtype, x.storage_dtype, x.tolist()
        (float32, bfloat16, [1.0, 256.0])
        """
        return datatypes.stored_as(self, dtype)

    def to_device(self, device: Device | str, /, *, stream: None = None) -> Tensor:
        """This tensor if it is on `device`, and otherwise a copy there."""
        if stream is not None:
            raise ArgumentError("Tarry has no streams: leave stream as None")
        return datatypes.astype(self, self.dtype, copy=False, device=Device.of(device))

    def copy(self) -> Tensor:
        """A row-major copy. It shares memory with this tensor until either is written to."""
        return record.result(record.stored(self), self.device, self.dtype)

    def is_contiguous(self) -> bool:
        """Whether the elements follow one another in row-major order."""
        return not self._view or record.layout_of(self).is_contiguous()

    def contiguous(self) -> Tensor:
        """This tensor if it is contiguous, and otherwise a copy."""
        return record.view_or_copy(self, Layout.is_contiguous, lambda: self, self.copy)

    def reshape(self, *shape: int | Sequence[int], copy: bool | None = None) -> Tensor:
        """`ty.reshape` of this tensor. The sizes may be given one by one."""
        return manipulation.reshape(
            self, cast(Any, shape[0] if len(shape) == 1 else shape), copy=copy
        )

    def squeeze(self, axis: Axes = None) -> Tensor:
        """`ty.squeeze` of this tensor."""
        return manipulation.squeeze(self, axis)

    def sum(self, axis: Axes = None, **options: Any) -> Tensor:
        """`ty.sum` of this tensor."""
        return reductions.sum(self, axis, **options)

    def prod(self, axis: Axes = None, **options: Any) -> Tensor:
        """`ty.prod` of this tensor."""
        return reductions.prod(self, axis, **options)

    def mean(self, axis: Axes = None, **options: Any) -> Tensor:
        """`ty.mean` of this tensor."""
        return reductions.mean(self, axis, **options)

    def max(self, axis: Axes = None, **options: Any) -> Tensor:
        """`ty.max` of this tensor."""
        return reductions.max(self, axis, **options)

    def min(self, axis: Axes = None, **options: Any) -> Tensor:
        """`ty.min` of this tensor."""
        return reductions.min(self, axis, **options)

    def any(self, axis: Axes = None, **options: Any) -> Tensor:
        """`ty.any` of this tensor."""
        return reductions.any(self, axis, **options)

    def all(self, axis: Axes = None, **options: Any) -> Tensor:
        """`ty.all` of this tensor."""
        return reductions.all(self, axis, **options)

    def argmax(self, axis: int | None = None, **options: Any) -> Tensor:
        """`ty.argmax` of this tensor."""
        return reductions.argmax(self, axis, **options)

    def argmin(self, axis: int | None = None, **options: Any) -> Tensor:
        """`ty.argmin` of this tensor."""
        return reductions.argmin(self, axis, **options)

    def var(
        self, axis: Axes = None, *, dtype: DType | None = None, ddof: float = 0, **options: Any
    ) -> Tensor:
        """`ty.var` of this tensor. It also takes NumPy's `dtype` and `ddof`, for `np.var`."""
        x = self.astype(dtype or self.dtype, copy=False)
        return reductions.var(x, axis, **{"correction": ddof, **options})

    def std(
        self, axis: Axes = None, *, dtype: DType | None = None, ddof: float = 0, **options: Any
    ) -> Tensor:
        """`ty.std` of this tensor. It also takes NumPy's `dtype` and `ddof`, for `np.std`."""
        x = self.astype(dtype or self.dtype, copy=False)
        return reductions.std(x, axis, **{"correction": ddof, **options})

    def __getitem__(self, key: Any) -> Tensor:
        return indexing.get(self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        indexing.put(self, key, value)

    def __len__(self) -> int:
        if not self._shape:
            raise DTypeError("a 0-d tensor has no length, and cannot be iterated over")
        return guards.pin(self._shape[0])

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, value: Operand) -> bool:
        return bool(logic.equal(self, value).any())

    def __bool__(self) -> bool:
        return bool(reading.to_number(self, "bool()"))

    def __int__(self) -> int:
        return int(reading.to_number(self, "int()"))

    def __float__(self) -> float:
        return float(reading.to_number(self, "float()"))

    def __index__(self) -> int:
        if self._shape or not self.dtype.is_integer:
            raise DTypeError(f"only a 0-d integer tensor is an index, not {record.describe(self)}")
        return int(self)

    def __repr__(self) -> str:
        return reading.to_text(self)

    def __format__(self, specification: str) -> str:
        if not specification or reading.has_no_value(self):
            return repr(self) if self._shape or reading.has_no_value(self) else str(self.item())
        return format(reading.to_number(self, f"the format {specification!r}"), specification)

    def __copy__(self) -> Tensor:
        return Tensor(self, name=self.name)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.__copy__()

    def __reduce__(self) -> tuple[Any, ...]:
        whole = Tensor, (self.numpy(), self.dtype, self.device, self.name)
        if self.storage_dtype is self.dtype:
            return whole
        return Tensor.stored_as, (Tensor(*whole[1]), self.storage_dtype)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self.numpy(), dtype, copy=copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        return exchange.call_ufunc(ufunc, method, inputs, keywords)

    def __add__(self, other: Operand) -> Tensor:
        return _quickly(primitives.ADD, arithmetic.add, self, other)

    def __radd__(self, other: Operand) -> Tensor:
        return _quickly(primitives.ADD, arithmetic.add, other, self)

    def __iadd__(self, other: Operand) -> Tensor:
        return arithmetic.add(self, other, out=self)

    def __sub__(self, other: Operand) -> Tensor:
        return _quickly(primitives.SUBTRACT, arithmetic.subtract, self, other)

    def __rsub__(self, other: Operand) -> Tensor:
        return _quickly(primitives.SUBTRACT, arithmetic.subtract, other, self)

    def __isub__(self, other: Operand) -> Tensor:
        return arithmetic.subtract(self, other, out=self)

    def __mul__(self, other: Operand) -> Tensor:
        return _quickly(primitives.MULTIPLY, arithmetic.multiply, self, other)

    def __rmul__(self, other: Operand) -> Tensor:
        return _quickly(primitives.MULTIPLY, arithmetic.multiply, other, self)

    def __imul__(self, other: Operand) -> Tensor:
        return arithmetic.multiply(self, other, out=self)

    def __truediv__(self, other: Operand) -> Tensor:
        return _quickly(primitives.DIVIDE, arithmetic.divide, self, other)

    def __rtruediv__(self, other: Operand) -> Tensor:
        return _quickly(primitives.DIVIDE, arithmetic.divide, other, self)

    def __itruediv__(self, other: Operand) -> Tensor:
        return arithmetic.divide(self, other, out=self)

    def __floordiv__(self, other: Operand) -> Tensor:
        return _operator(arithmetic.floor_divide, self, other)

    def __rfloordiv__(self, other: Operand) -> Tensor:
        return _operator(arithmetic.floor_divide, other, self)

    def __ifloordiv__(self, other: Operand) -> Tensor:
        return arithmetic.floor_divide(self, other, out=self)

    def __mod__(self, other: Operand) -> Tensor:
        return _operator(arithmetic.remainder, self, other)

    def __rmod__(self, other: Operand) -> Tensor:
        return _operator(arithmetic.remainder, other, self)

    def __imod__(self, other: Operand) -> Tensor:
        return arithmetic.remainder(self, other, out=self)

    def __pow__(self, other: Operand) -> Tensor:
        return _operator(arithmetic.pow, self, other)

    def __rpow__(self, other: Operand) -> Tensor:
        return _operator(arithmetic.pow, other, self)

    def __ipow__(self, other: Operand) -> Tensor:
        return arithmetic.pow(self, other, out=self)

    def __matmul__(self, other: Operand) -> Tensor:
        return _operator(linear_algebra.matmul, self, other)

    def __rmatmul__(self, other: Operand) -> Tensor:
        return _operator(linear_algebra.matmul, other, self)

    def __imatmul__(self, other: Operand) -> Tensor:
        return linear_algebra.matmul(self, cast(Tensor, other), out=self)

    def __and__(self, other: Operand) -> Tensor:
        return _operator(logic.bitwise_and, self, other)

    def __rand__(self, other: Operand) -> Tensor:
        return _operator(logic.bitwise_and, other, self)

    def __iand__(self, other: Operand) -> Tensor:
        return logic.bitwise_and(self, other, out=self)

    def __or__(self, other: Operand) -> Tensor:
        return _operator(logic.bitwise_or, self, other)

    def __ror__(self, other: Operand) -> Tensor:
        return _operator(logic.bitwise_or, other, self)

    def __ior__(self, other: Operand) -> Tensor:
        return logic.bitwise_or(self, other, out=self)

    def __xor__(self, other: Operand) -> Tensor:
        return _operator(logic.bitwise_xor, self, other)

    def __rxor__(self, other: Operand) -> Tensor:
        return _operator(logic.bitwise_xor, other, self)

    def __ixor__(self, other: Operand) -> Tensor:
        return logic.bitwise_xor(self, other, out=self)

    def __lshift__(self, other: Operand) -> Tensor:
        return _operator(logic.bitwise_left_shift, self, other)

    def __rlshift__(self, other: Operand) -> Tensor:
        return _operator(logic.bitwise_left_shift, other, self)

    def __ilshift__(self, other: Operand) -> Tensor:
        return logic.bitwise_left_shift(self, other, out=self)

    def __rshift__(self, other: Operand) -> Tensor:
        return _operator(logic.bitwise_right_shift, self, other)

    def __rrshift__(self, other: Operand) -> Tensor:
        return _operator(logic.bitwise_right_shift, other, self)

    def __irshift__(self, other: Operand) -> Tensor:
        return logic.bitwise_right_shift(self, other, out=self)

    def __lt__(self, other: Operand) -> Tensor:
        return _operator(logic.less, self, other)

    def __le__(self, other: Operand) -> Tensor:
        return _operator(logic.less_equal, self, other)

    def __gt__(self, other: Operand) -> Tensor:
        return _operator(logic.greater, self, other)

    def __ge__(self, other: Operand) -> Tensor:
        return _operator(logic.greater_equal, self, other)

    def __eq__(self, other: Operand) -> Tensor:  # type: ignore[override]
        return _operator(logic.equal, self, other)

    def __ne__(self, other: Operand) -> Tensor:  # type: ignore[override]
        return _operator(logic.not_equal, self, other)

    def __neg__(self) -> Tensor:
        return arithmetic.negative(self)

    def __pos__(self) -> Tensor:
        return arithmetic.positive(self)

    def __abs__(self) -> Tensor:
        return arithmetic.abs(self)

    def __invert__(self) -> Tensor:
        return logic.bitwise_invert(self)


_OPERANDS = (Tensor, int, float, complex, np.ndarray, np.generic, list, tuple)


def _operator(operation: Callable[..., Tensor], left: Any, right: Any) -> Tensor:
    if isinstance(left, _OPERANDS) and isinstance(right, _OPERANDS):
        return operation(left, right)
    return cast(Tensor, NotImplemented)


def _quickly(
    primitive: primitives.Primitive, operation: Callable[..., Tensor], left: Any, right: Any
) -> Tensor:
    made = mapping.quick(primitive, left, right)
    return _operator(operation, left, right) if made is None else made


# The operations build tensors, so they can be imported only now that the class exists.
from tarry.frontend import (  # noqa: E402
    arithmetic,
    creation,
    datatypes,
    exchange,
    indexing,
    linear_algebra,
    logic,
    manipulation,
    mapping,
    reading,
    record,
    reductions,
)
