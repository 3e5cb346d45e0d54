"""Declared arguments: `Dim` and `InputInfo`, and matching a call against them."""

from __future__ import annotations

import dataclasses
import inspect
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tarry.core import sizes, tree
from tarry.core.device import Device
from tarry.core.dtypes import DType, float32
from tarry.core.errors import ArgumentError, DeviceError, DTypeError, KeywordError, ShapeError
from tarry.core.sizes import Shape, Symbol
from tarry.frontend import arguments, record
from tarry.frontend.tensor import Tensor
from tarry.transforms.signature import INT_LIMIT

# Kernels are planned for this size where no `opt` is given: large enough for vectors and threads.
TYPICAL_SIZE = 256


def _whole(value: Any, what: str) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, np.integer)):
        raise DTypeError(f"{what} must be an integer, not {value!r}")
    if not -INT_LIMIT < value < INT_LIMIT:
        raise ArgumentError(f"{what} must be below 2^62 in magnitude, not {value}")
    return operator.index(value)


@dataclasses.dataclass(frozen=True)
class Dim:
    """A size that may be anything from `min` to `max`, both included. One name means one size.

    In an `InputInfo` it is an axis. By itself in `args=`, it declares an int argument.

    >>> length = ty.Dim("length", max=512)
    >>> count = ty.compile(lambda n: ty.arange(n), args=[length])
    >>> count(3).tolist()
    [0, 1, 2]
    """

    name: str
    min: int = 0
    max: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise ArgumentError(f"a Dim needs a name, such as 'batch', not {self.name!r}")
        object.__setattr__(self, "min", _whole(self.min, f"the min of {self.name}"))
        if self.max is not None:
            object.__setattr__(self, "max", _whole(self.max, f"the max of {self.name}"))
            if self.max < self.min:
                raise ArgumentError(f"{self.name} has min {self.min}, above its max {self.max}")


Axis: TypeAlias = "int | Dim | tuple[int, int, int]"


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class InputInfo:
    """The shape and dtype of a tensor argument. An axis is an int, a `Dim` or `(min, opt, max)`.

    `opt` is the size that kernels are planned for.

    >>> ty.InputInfo((ty.Dim("batch"), (1, 64, 512), 384), ty.float32)
    float32[batch, (1, 64, 512), 384]
    """

    shape: tuple[Axis, ...]
    dtype: DType

    def __init__(self, shape: Sequence[Axis], dtype: DType = float32) -> None:
        if not isinstance(shape, (tuple, list)):
            raise DTypeError(f"the shape must be a tuple of axes, such as ({shape!r},)")
        arguments.check_rank(len(shape))
        object.__setattr__(self, "shape", tuple(map(_checked_axis, shape)))
        object.__setattr__(self, "dtype", arguments.dtype(dtype))

    def __repr__(self) -> str:
        axes = (axis.name if isinstance(axis, Dim) else str(axis) for axis in self.shape)
        return f"{self.dtype}[{', '.join(axes)}]"


def _checked_axis(axis: Any) -> Axis:
    if isinstance(axis, Dim):
        least = axis.min
    elif isinstance(axis, (tuple, list)):
        axis = tuple(_whole(each, "each of (min, opt, max)") for each in axis)
        if len(axis) != 3 or sorted(axis) != list(axis):
            raise ArgumentError(f"an axis's (min, opt, max) must be three ascending ints: {axis}")
        least = axis[0]
    else:
        least = axis = _whole(axis, "an axis that is not a Dim or a (min, opt, max)")
    if least < 0:
        raise ShapeError(f"an axis cannot be negative, and {axis} can. For any size, use a ty.Dim")
    return axis  # type: ignore[no-any-return]


class TensorArgument(NamedTuple):
    shape: Shape
    """Ints and symbols."""
    dtype: DType


Argument: TypeAlias = "TensorArgument | Symbol"


def _labels(names: Sequence[str], structure: tree.Structure) -> list[str]:
    return [
        names[first] + "".join(f"[{key!r}]" for key in rest)
        for first, *rest in tree.paths(structure)
    ]


def span(symbol: Symbol) -> str:
    low, high = symbol.bounds
    return f"at least {low}" if high == math.inf else f"from {low} to {high}"


def _dim_of(symbol: Symbol) -> Dim:
    low, high = symbol.bounds
    return Dim(symbol.name, int(low), None if high == math.inf else int(high))


class Declaration:
    """The arguments of an executable: a tuple with one tree for each name."""

    def __init__(
        self, names: Sequence[str], structure: tree.Structure, leaves: Sequence[Argument]
    ) -> None:
        self.names, self.structure, self.leaves = list(names), structure, list(leaves)
        self.labels = _labels(names, structure)
        self.integers = [each for each in leaves if isinstance(each, Symbol)]
        self.tensors = [each for each in leaves if not isinstance(each, Symbol)]
        extents = [extent for each in self.tensors for extent in each.shape]
        found = [each for each in (*extents, *self.integers) if isinstance(each, Symbol)]
        self.symbols = list(dict.fromkeys(found))
        shown = tree.unflatten(structure, map(self._shown, leaves, self.labels))
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        self.signature = inspect.Signature(
            [inspect.Parameter(name, kind, annotation=each) for name, each in zip(names, shown)]
        )

    @staticmethod
    def _shown(leaf: Argument, label: str) -> InputInfo | Dim:
        if isinstance(leaf, Symbol):
            return _dim_of(leaf)
        axes: list[Any] = list(leaf.shape)
        for axis, size in enumerate(axes):
            if isinstance(size, Symbol):
                is_triple = size.name == f"{label}.shape[{axis}]" and size.bounds[1] < math.inf
                low, high = size.bounds
                axes[axis] = (low, size.hint, high) if is_triple else _dim_of(size)
        return InputInfo(axes, leaf.dtype)

    @staticmethod
    def of(args: Any, parameters: Sequence[str]) -> Declaration:
        if not isinstance(args, (list, tuple)):
            raise DTypeError("args must be a list, with an InputInfo or a Dim for each argument")
        infos, structure = tree.flatten(tuple(args), lambda x: isinstance(x, (InputInfo, Dim)))
        names = [*parameters[: len(args)], *(f"arg{k}" for k in range(len(parameters), len(args)))]
        named: dict[str, tuple[Dim, Symbol]] = {}

        def symbol_of(dim: Dim, opt: int | None = None) -> Symbol:
            high = math.inf if dim.max is None else dim.max
            if opt is None:
                middle = TYPICAL_SIZE if dim.max is None else (dim.min + dim.max + 1) // 2
                opt = max(dim.min, min(TYPICAL_SIZE, middle))
            first, symbol = named.setdefault(dim.name, (dim, Symbol(dim.name, dim.min, high, opt)))
            if first != dim:
                raise ArgumentError(f"one name means one size, and there are {first} and {dim}")
            return symbol

        def size_of(axis: Axis, name: str) -> sizes.Size:
            if isinstance(axis, tuple):
                low, opt, high = axis
                return low if low == high else symbol_of(Dim(name, low, high), opt)
            return symbol_of(axis) if isinstance(axis, Dim) else axis

        leaves: list[Argument] = []
        for label, info in zip(_labels(names, structure), infos):
            if isinstance(info, Dim):
                leaves.append(symbol_of(info))
            elif isinstance(info, InputInfo):
                shape = [size_of(axis, f"{label}.shape[{k}]") for k, axis in enumerate(info.shape)]
                leaves.append(TensorArgument(tuple(shape), info.dtype))
            else:
                raise DTypeError(
                    f"{label} is declared as a {type(info).__name__}: use an InputInfo for a "
                    "tensor or a Dim for an int, and fix other values with functools.partial"
                )
        return Declaration(names, structure, leaves)

    def match(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], device: Device
    ) -> tuple[list[Any], dict[Symbol, int]]:
        """A call's leaves and the values of the symbols, or an error that names the argument."""
        if kwargs or len(args) != len(self.names):
            try:
                args = self.signature.bind(*args, **kwargs).args
            except TypeError as error:
                raise KeywordError(f"{error}: it takes ({', '.join(self.names)})") from None
        leaves, structure = tree.flatten(args)
        if structure != self.structure:
            leaves = self._by_path(leaves, structure)
        symbols: dict[Symbol, int] = {}
        for label, declared, leaf in zip(self.labels, self.leaves, leaves):
            if isinstance(declared, Symbol):
                self._bind(declared, _whole(leaf, label), symbols, label, None, leaf)
                continue
            _require_tensor(label, declared, leaf, device)
            for axis, (size, value) in enumerate(zip(declared.shape, leaf.shape)):
                if size != value:
                    self._bind(size, value, symbols, label, axis, leaf)
        return leaves, symbols

    def _by_path(self, leaves: list[Any], structure: tree.Structure) -> list[Any]:
        """A list may stand for a tuple, and a dict's keys may come in any order."""
        given = dict(zip(_labels(self.names, structure), leaves))
        if missing := [label for label in self.labels if label not in given]:
            raise DTypeError(
                f"the call has no tensor or int for {missing[0]}: it takes {self.signature}"
            )
        if extra := given.keys() - self.labels:
            raise DTypeError(f"{min(extra)} was not declared: it takes {self.signature}")
        return [given[label] for label in self.labels]

    def _bind(
        self,
        size: sizes.Size,
        value: int,
        symbols: dict[Symbol, int],
        label: str,
        axis: int | None,
        leaf: Any,
    ) -> None:
        if not isinstance(size, Symbol):
            reason = f"was declared as {size}"
        elif not size.bounds[0] <= value <= size.bounds[1]:
            reason = f"{size} must be {span(size)}"
        elif symbols.setdefault(size, value) != value:
            first = next(
                name
                for name, each in zip(self.labels, self.leaves)
                if each is size or (not isinstance(each, Symbol) and size in each.shape)
            )
            reason = f"{size} is {symbols[size]} in {first}"
        else:
            return
        subject = f"argument {label}" if axis is None else f"axis {axis} of argument {label}"
        raise ShapeError(f"{subject} is {value}, but {reason}", origins=_origins(label, leaf))


def _origins(label: str, leaf: Any) -> list[Any]:
    return record.origins((f"argument {label}", leaf))


def _require_tensor(label: str, declared: TensorArgument, leaf: Any, device: Device) -> None:
    if not isinstance(leaf, (Tensor, np.ndarray)):
        raise DTypeError(
            f"argument {label} must be a tensor or an array, not {type(leaf).__name__}"
        )
    if leaf.dtype is not declared.dtype and arguments.dtype(leaf.dtype) is not declared.dtype:
        raise DTypeError(
            f"argument {label} holds {leaf.dtype}, but was declared as {declared.dtype}: convert "
            "it with .astype()",
            origins=_origins(label, leaf),
        )
    if leaf.ndim != len(declared.shape):
        raise ShapeError(
            f"argument {label} has shape {leaf.shape}, but was declared as {declared.shape}: "
            "the number of axes differs",
            origins=_origins(label, leaf),
        )
    if isinstance(leaf, Tensor) and leaf.device is not device:
        raise DeviceError(
            f"argument {label} is on {leaf.device}, and the function was compiled for {device}: "
            "move it with .to_device()",
            origins=_origins(label, leaf),
        )
