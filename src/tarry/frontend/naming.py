"""Axis names: checking them, and the rules by which results get theirs.

Element-wise operations, reductions, views and indexing pass names on by themselves. Any other
result has none, unless its operation declares one of the rules here as `names=`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from tarry.core.errors import DTypeError, ShapeError
from tarry.frontend import record
from tarry.frontend.storage import static
from tarry.frontend.tensor import Tensor

AxisNames: TypeAlias = "Sequence[str | None] | None"
Names: TypeAlias = "tuple[str | None, ...] | None"
"""As a tensor holds them: None unless some axis has a name."""
Rule: TypeAlias = Callable[[Callable[..., Any]], Callable[..., Any]]


def packed(names: Iterable[str | None]) -> Names:
    names = tuple(names)
    return names if any(names) else None


def distinct(names: Sequence[str | None]) -> Names:
    """Without any name that two axes have, as in `x @ x.T`: it would not say which is meant."""
    return packed(name if names.count(name) == 1 else None for name in names)


def _repeated(names: Sequence[str | None]) -> str | None:
    return next((name for name in names if name and names.count(name) > 1), None)


def checked(names: AxisNames, x: Tensor) -> Names:
    """A user's names for the axes of `x`."""
    if names is None:
        return None
    if not isinstance(names, (tuple, list)) or not all(
        name is None or (isinstance(name, str) and name) for name in names
    ):
        raise DTypeError(
            f"axis_names takes a tuple with a name or None for each axis, not {names!r}"
        )
    if len(names) != x.ndim:
        raise ShapeError(
            f"shape {static(x._shape)} has {x.ndim} axes, and axis_names has {len(names)}: "
            "give None for an axis without a name"
        )
    if name := _repeated(names):
        raise ShapeError(f"the name {name!r} is given to two axes")
    return packed(names)


def _alias(x: Tensor, names: Names) -> Tensor:
    alias = record.tensor_on(x._storage, x._view)
    alias.name, alias._source, alias._names = x.name, x._source, names
    return alias


def named(x: Tensor, names: AxisNames) -> Tensor:
    """A view of `x` with a user's names, or `x` itself if they gave none."""
    return x if names is None else _alias(x, checked(names, x))


def _merged(rows: Sequence[Sequence[str | None]], rank: int, operands: Sequence[Any]) -> Names:
    names: list[str | None] = [None] * rank
    for row in rows:
        for axis, name in enumerate(row, rank - len(row)):
            if name and names[axis] not in (None, name):
                raise _clash(
                    rows, f"{names[axis]!r} meets {name!r} on axis {axis - rank}", operands
                )
            names[axis] = name or names[axis]
    if name := _repeated(names):
        raise _clash(rows, f"{name!r} would name two axes", operands)
    return packed(names)


def _clash(
    rows: Sequence[Sequence[str | None]], reason: str, operands: Sequence[Any]
) -> ShapeError:
    return ShapeError(
        f"the axis names {' and '.join(map(str, rows))} do not line up from the right: {reason}. "
        "Move an axis, or set axis_names",
        origins=record.operand_origins(operands),
    )


def unified(operands: Sequence[Any], rank: int) -> Names:
    """The names of a result that the tensors among `operands` are broadcast to."""
    rows = [x._names for x in operands if isinstance(x, Tensor) and x._names]
    return _merged(rows, rank, operands) if rows else None


def kept(function: Callable[..., Any]) -> Callable[..., Any]:
    """The rule for results that have the axes of the first operand, whatever their sizes."""

    def run(x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        made = function(x, *args, **kwargs)
        if isinstance(x, Tensor) and x._names:
            for each in made if isinstance(made, tuple) else (made,):
                if each.ndim == x.ndim and each._names is None:
                    each._names = x._names
        return made

    return run


def _stripped(value: Any) -> Any:
    return _alias(value, None) if isinstance(value, Tensor) and value._names else value


def dropped(function: Callable[..., Any]) -> Callable[..., Any]:
    """The rule for an operation that is built from others in ways that names would not follow."""
    return lambda *args, **kwargs: function(*map(_stripped, args), **kwargs)


def multiplied(function: Callable[..., Any]) -> Callable[..., Any]:
    """The rule for a matrix product: batch axes unify, and the contracted ones go."""

    def run(left: Any, right: Any, /, **kwargs: Any) -> Any:
        operands = (left, right)
        if not all(isinstance(x, Tensor) for x in operands) or not (left._names or right._names):
            return function(left, right, **kwargs)
        batches = [x.axis_names[:-2] for x in operands]
        rank = max(map(len, batches))
        batch = _merged(batches, rank, operands) or (None,) * rank
        names = (*batch, *left.axis_names[-2:-1], *right.axis_names[1:][-1:])
        made = function(left, right, **kwargs)
        if kwargs.get("out") is None:
            made._names = distinct(names)
        return made

    return run
