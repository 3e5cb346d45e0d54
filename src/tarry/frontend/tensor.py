"""The tensor: a storage cell, a view of it, and methods that hand over to the operations."""

from __future__ import annotations

import math
import sys
from collections.abc import Collection, Iterator, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal, cast

import numpy as np
from numpy.typing import NDArray

from tarry.core import guards, sizes
from tarry.core.device import Device
from tarry.core.dtypes import DType
from tarry.core.errors import ArgumentError, DTypeError
from tarry.core.sizes import Shape
from tarry.core.source import Source, is_method_call
from tarry.frontend import suggestions
from tarry.frontend.operators import Operators
from tarry.frontend.replay import replayed
from tarry.frontend.storage import Storage, refuse_if_differentiated
from tarry.frontend.symbolic import exposed
from tarry.frontend.views import View, inverse

if TYPE_CHECKING:
    from tarry.core.mesh import Sharding
    from tarry.frontend.arguments import Axes, Axis, DeviceLike, Operand
    from tarry.frontend.shards import Shard

_API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")


class Tensor(Operators):
    """An array whose values are computed when they are needed. It copies `data`.

    >>> x = ty.Tensor([[1, 2], [3, 4]], dtype=ty.float32, name="x")
    >>> x[0] *= 10
    >>> (x.T + 1).tolist()
    [[11.0, 4.0], [21.0, 5.0]]
    """

    __slots__ = ("__weakref__", "_form", "_names", "_shape", "_source", "_storage", "_view", "name")
    _storage: Storage
    _view: View
    _shape: Shape
    _form: object | None
    """What `replay.form_of` gave, if it has been asked."""
    _source: Source | None
    _names: tuple[str | None, ...] | None
    name: str | None
    """What error messages call this tensor."""

    def __init__(
        self,
        data: Any,
        dtype: DType | None = None,
        device: DeviceLike = None,
        name: str | None = None,
        *,
        axis_names: Sequence[str | None] | None = None,
    ) -> None:
        made = creation.asarray(data, dtype, device=device, copy=True)
        self._storage, self._view, self._shape = made._storage, made._view, made._shape
        self._source, self.name, self._form = made._source, name, None
        self._names = made._names if axis_names is None else naming.checked(axis_names, made)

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
        if is_method_call("size", 2):
            raise DTypeError(
                "x.size is the number of elements, as in NumPy, and is not a method: for PyTorch's "
                "x.size() and x.size(0), write x.shape and x.shape[0]"
            )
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
    def sharding(self) -> Sharding | None:
        """How it is spread over a mesh, if it is. Where that is inferred, asking evaluates it."""
        return shards.sharding_of(self)

    @property
    def local_shards(self) -> list[Shard]:
        """The part that each of this process's devices holds. With no sharding there is one."""
        return shards.local_shards(self)

    @property
    def axis_names(self) -> tuple[str | None, ...]:
        """A name or None for each axis. Set it to None to drop them all.

        >>> x = ty.Tensor([[1, 2], [3, 4]], axis_names=("batch", "time"))
        >>> x.sum(axis="time").axis_names
        ('batch',)
        """
        return self._names or (None,) * len(self._shape)

    @axis_names.setter
    def axis_names(self, names: Sequence[str | None] | None) -> None:
        self._names = naming.checked(names, self)

    @property
    @replayed
    def T(self) -> Tensor:
        """A view with the axes reversed."""
        return manipulation.permute_dims(self, range(self.ndim)[::-1])

    @property
    @replayed
    def mT(self) -> Tensor:
        """A view with the last two axes swapped."""
        return manipulation.matrix_transpose(self)

    @property
    def real(self) -> Tensor:
        """The real part. That of a complex tensor cannot be written to."""
        return arithmetic.real(self)

    @property
    def imag(self) -> Tensor:
        """The imaginary part. It cannot be written to."""
        return arithmetic.imag(self)

    def conj(self) -> Tensor:
        """`ty.conj` of this tensor."""
        return arithmetic.conj(self)

    def eval(self) -> Tensor:
        """Compute the values now, and return this tensor."""
        reading.eval_one(self)
        return self

    def numpy(self) -> NDArray[Any]:
        """A read-only snapshot of the values, made without a copy unless the memory is shared."""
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

    @replayed
    def copy(self) -> Tensor:
        """A row-major copy. It costs nothing until this tensor or the copy is written to."""
        made = record.result(record.stored(self), self.device, self.dtype)
        made._names = self._names
        return made

    def is_contiguous(self, order: Literal["C", "F", "channels_last", "any"] = "C") -> bool:
        """Whether the elements fill a stretch of memory in some order of the axes.

        "C" is row-major and "F" is column-major. "channels_last" is row-major but with axis 1
        innermost, and "any" accepts every order.

        >>> images = ty.permute_dims(ty.zeros((8, 32, 32, 3)), (0, 3, 1, 2))
        >>> [images.is_contiguous(order) for order in ("C", "channels_last", "any")]
        [False, True, True]
        """
        layout = record.layout_of(self)
        if order == "any":
            return layout.is_dense()
        return layout.permuted(arguments.memory_order(order, self)).is_contiguous()

    def contiguous(self, order: Literal["C", "F", "channels_last"] = "C") -> Tensor:
        """This tensor if it is contiguous in `order`, and otherwise a copy that is."""
        axes = arguments.memory_order(order, self)
        return record.view_or_copy(
            self,
            lambda layout: layout.permuted(axes).is_contiguous(),
            lambda: self,
            lambda: self.transpose(axes).copy().transpose(inverse(axes)),
        )

    @replayed
    def reshape(self, *shape: int | Sequence[int], **options: Any) -> Tensor:
        """`ty.reshape` of this tensor. The sizes may be given one by one."""
        given: Any = shape[0] if len(shape) == 1 else shape
        return manipulation.reshape(self, *([] if "shape" in options else [given]), **options)

    @replayed
    def transpose(self, *axes: Any, **options: Any) -> Tensor:
        """`ty.transpose` of this tensor. The axes may be given one by one."""
        # Two bare axes are PyTorch's swap. Only a matrix's (1, 0) means the same in NumPy.
        if len(axes) == 2 and not (self.ndim == 2 and arguments.axes(axes, self) == (1, 0)):
            raise manipulation.refuse_swap(self, *axes)
        return manipulation.transpose(self, *(axes if len(axes) < 2 else [axes]), **options)

    def flatten(self, *axes: Any, **options: Any) -> Tensor:
        """`ty.flatten` of this tensor."""
        return manipulation.flatten(self, *axes, **options)

    def diagonal(self, *given: Any, **options: Any) -> Tensor:
        """`ty.diagonal` of this tensor."""
        return manipulation.diagonal(self, *given, **options)

    def squeeze(self, axis: Axes = None, **options: Any) -> Tensor:
        """`ty.squeeze` of this tensor."""
        return manipulation.squeeze(self, axis, **options)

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

    def argmax(self, axis: Axis | None = None, **options: Any) -> Tensor:
        """`ty.argmax` of this tensor."""
        return reductions.argmax(self, axis, **options)

    def argmin(self, axis: Axis | None = None, **options: Any) -> Tensor:
        """`ty.argmin` of this tensor."""
        return reductions.argmin(self, axis, **options)

    def var(
        self, axis: Axes = None, *, dtype: DType | None = None, ddof: float = 0, **options: Any
    ) -> Tensor:
        """`ty.var` of this tensor. It also takes NumPy's `dtype` and `ddof`, for `np.var`."""
        x = self.astype(dtype or self.dtype, copy=False)
        return reductions.var(x, axis, **_corrected(ddof, options))

    def std(
        self, axis: Axes = None, *, dtype: DType | None = None, ddof: float = 0, **options: Any
    ) -> Tensor:
        """`ty.std` of this tensor. It also takes NumPy's `dtype` and `ddof`, for `np.std`."""
        x = self.astype(dtype or self.dtype, copy=False)
        return reductions.std(x, axis, **_corrected(ddof, options))

    @replayed
    def __getitem__(self, key: Any) -> Tensor:
        return indexing.get(self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        # A value in the same storage may be the very view that is written to: see `indexing.put`.
        is_related = isinstance(value, Tensor) and value._storage is self._storage
        (indexing.put if is_related else indexing.put_unrelated)(self, key, value)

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

    def __complex__(self) -> complex:
        return complex(reading.to_number(self, "complex()"))

    def __round__(self, digits: int | None = None) -> Any:
        return round(reading.to_number(self, "round()"), digits)

    def __trunc__(self) -> int:
        return int(self)

    def __floor__(self) -> int:
        number: float = reading.to_number(self, "floor()")
        return math.floor(number)

    def __ceil__(self) -> int:
        number: float = reading.to_number(self, "ceil()")
        return math.ceil(number)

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
        state = (None, {"name": self.name, "axis_names": self._names})
        if self.storage_dtype is self.dtype:
            return Tensor, (self.numpy(), self.dtype, self.device), state
        return _widened, (self.astype(self.storage_dtype), self.dtype), state

    if not TYPE_CHECKING:  # Or a type checker would accept any attribute.

        def __getattr__(self, name):
            raise suggestions.missing_method(name, vars(Tensor), declaration.REGISTRY)

    def __array_namespace__(self, /, *, api_version: str | None = None) -> ModuleType:
        if api_version is not None and api_version not in _API_VERSIONS:
            known = ", ".join(_API_VERSIONS)
            raise ArgumentError(f"there is no array API version {api_version!r}: use {known}")
        return sys.modules["tarry"]

    def __dlpack__(
        self,
        /,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        return sharing.to_capsule(self, stream, max_version, dl_device, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return sharing.dlpack_device(self.device)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False and (
            self._storage.memory is not None or self.storage_dtype is not self.dtype
        ):
            raise ArgumentError("copy=False, but a snapshot of shared or narrowed memory is a copy")
        refuse_if_differentiated(self._storage.node, "hand a tensor to NumPy")
        return np.asarray(self.numpy(), dtype, copy=copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        return exchange.call_ufunc(ufunc, method, inputs, keywords)

    def __array_function__(
        self, function: Any, types: Collection[type], args: Sequence[Any], keywords: dict[str, Any]
    ) -> Any:
        return exchange.call_function(function, types, args, keywords)


def _corrected(ddof: float, options: dict[str, Any]) -> dict[str, Any]:
    if ddof != 0 and "correction" in options:
        raise ArgumentError("ddof= and correction= mean the same: give only one")
    return {"correction": ddof, **options}


def _widened(x: Tensor, dtype: DType) -> Tensor:
    """How a narrowly stored tensor is unpickled."""
    return x.astype(dtype).stored_as(x.dtype)


# The operations build tensors, so they can be imported only now that the class exists.
from tarry.frontend import (  # noqa: E402
    arguments,
    arithmetic,
    creation,
    datatypes,
    declaration,
    exchange,
    indexing,
    logic,
    manipulation,
    naming,
    reading,
    record,
    reductions,
    shards,
    sharing,
)
