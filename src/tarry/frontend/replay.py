"""Replaying an operation that has been recorded before, without running its Python code again.

What an operation records follows from the options, its plain arguments and the *forms* of its
tensors: their shapes, views, dtypes and devices. The second time that it meets the same ones, it is
rehearsed on stand-ins, and what it did is kept as a recipe. From then on it costs one look-up and
the making of its nodes. Whatever goes beyond a recipe, such as an error, takes the ordinary path.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from types import EllipsisType, NoneType
from typing import TYPE_CHECKING, Any, TypeVar, cast

from tarry.core.device import Device
from tarry.core.dtypes import DType
from tarry.core.options import Options, current
from tarry.core.source import here
from tarry.frontend import recipes, storage, tensor
from tarry.frontend.recipes import Recipe
from tarry.frontend.storage import Storage, active_recording
from tarry.ir import build
from tarry.ir.graph import in_order
from tarry.ir.primitives import Family
from tarry.ir.tape import tapes

if TYPE_CHECKING:
    from tarry.frontend.tensor import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])

# When this many calls are remembered, all are forgotten: those that still recur are soon relearnt.
MAX_CALLS = 1 << 13
# Longer sequences are data rather than shapes or axes.
MAX_ITEMS = 64

_PLAIN = frozenset({int, bool, str, NoneType, EllipsisType, range, DType, Device})
_BOUNDS = frozenset({int, NoneType})
_ONE_OFF = (Family.INPUT, Family.CHECK, Family.HOST)

_new = object.__new__


@functools.lru_cache(MAX_CALLS)
def _token(*_: Hashable) -> object:
    return object()


def form_of(x: Tensor) -> object | None:
    """An object that only tensors laid out like `x` share. A tensor of a trace has none."""
    cell = x._storage
    if cell.recording is not None:
        return None
    node, view = cell.node, x._view
    # Steps are tuples, and compare equal whatever their classes.
    x._form = _token(node.shape, node.dtype, cell.dtype, cell.device, view, *map(type, view))
    return x._form


def _describe(
    values: Iterable[Any], key: list[Any], tensors: list[Tensor], is_nested: bool = False
) -> bool:
    """Add all that an operation can learn of some arguments to `key`, if that can be done."""
    for value in values:
        kind = type(value)
        if kind is tensor.Tensor:
            form = value._form or form_of(value)
            if form is None or value._names:
                return False
            key.append(form)
            tensors.append(value)
        elif kind is float:
            key += kind, value or repr(value)  # The zeros are equal, and yet differ.
        elif kind in _PLAIN:
            key += kind, value
        elif kind is slice:
            start, stop, step = value.start, value.stop, value.step
            if not (type(start) in _BOUNDS and type(stop) in _BOUNDS and type(step) in _BOUNDS):
                return False
            key += kind, start, stop, step
        elif (kind is tuple or kind is list) and len(value) <= MAX_ITEMS:
            # Only the outermost level is opened, so a list that holds itself does no harm.
            if is_nested or not _describe(value, key, tensors, True):
                return False
            key += kind, len(value)
        else:
            return False
    return True


def _stand_in(value: Any, made: list[Tensor]) -> Any:
    """An argument with each tensor's value replaced by a parameter."""
    if type(value) in (tuple, list):
        return type(value)([_stand_in(each, made) for each in value])
    if type(value) is not tensor.Tensor:
        return value
    cell, x = value._storage, _new(tensor.Tensor)
    node = build.parameter(len(made), cell.node.shape, cell.node.dtype)
    x._storage = Storage(node, cell.dtype, cell.device, None)
    x._view, x._shape, x._form = value._view, value._shape, value._form
    x._source = x._names = x.name = None
    made.append(x)
    return x


def _rehearse(
    function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> Recipe | None:
    operands: list[Tensor] = []
    args = [_stand_in(each, operands) for each in args]
    kwargs = {name: _stand_in(each, operands) for name, each in kwargs.items()}
    bases = [x._storage.node for x in operands]
    try:
        returned, is_repeatable = storage.rehearse(lambda: function(*args, **kwargs))
    except Exception:  # It wants a value, or is mistaken and will say so for the real operands.
        return None
    if not is_repeatable:
        return None
    written = [x for x, base in zip(operands, bases) if x._storage.node is not base]
    if written:
        outcome = written[0]
        if len(written) > 1 or not (returned is None or returned is outcome):
            return None
    elif type(returned) is tensor.Tensor and not any(returned is x for x in operands):
        outcome = returned
    else:
        return None
    made = set(in_order([outcome._storage.node])).difference(bases)
    if outcome._names or outcome.name or any(node.primitive.family in _ONE_OFF for node in made):
        return None
    if not written:
        return recipes.of_result(operands, bases, outcome, form_of(outcome))
    target = [x is outcome for x in operands].index(True)
    return recipes.of_write(bases, target, outcome._storage.node, returned is not None)


_recipes: dict[tuple[Any, ...], Recipe | None] = {}
"""None for a call that cannot be replayed."""
_met_once: set[tuple[Any, ...]] = set()
_keyed_options: dict[int, Options] = {}
"""Their ids are in the recipes' keys, and must not be reused."""


def _learn(key: tuple[Any, ...], args: Sequence[Any], kwargs: dict[str, Any]) -> Recipe | None:
    if key in _recipes or current().eager or storage.is_paused():
        return None
    if key not in _met_once:
        if len(_met_once) >= MAX_CALLS:
            _met_once.clear()
        _met_once.add(key)
        return None
    if len(_recipes) >= MAX_CALLS:
        # In this order, no recipe that another thread adds meanwhile can outlast its options.
        _keyed_options.clear()
        _recipes.clear()
    recipe = _recipes[key] = _rehearse(key[0], args, kwargs)
    _keyed_options[key[1]] = current()
    return recipe


def replayed(function: Function) -> Function:
    """Let calls of `function` be replayed.

    It must depend on nothing but its arguments and the options, and not on which of its tensors
    share a storage. Code that looks at how a tensor's value came about calls `storage.improvise`.
    """

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if tapes or active_recording() is not None:
            return function(*args, **kwargs)
        options = current()
        if len(args) == 1 and not kwargs and type(x := args[0]) is tensor.Tensor and not x._names:
            recipe = _recipes.get((function, id(options), x._form))
            if recipe is not None:
                made = recipe(here(2) if options.capture_source else None, x)
                return function(x) if made is NotImplemented else made
        parts: list[Any] = [function, id(options)]
        operands: list[Tensor] = []
        if not _describe(args, parts, operands):
            return function(*args, **kwargs)
        if kwargs:
            parts.append(tuple(kwargs))
            if not _describe(kwargs.values(), parts, operands):
                return function(*args, **kwargs)
        key = tuple(parts)
        recipe = _recipes.get(key) or _learn(key, args, kwargs)
        if recipe is None:
            return function(*args, **kwargs)
        made = recipe(here(2) if options.capture_source else None, *operands)
        return function(*args, **kwargs) if made is NotImplemented else made

    return cast(Function, call)


def replayed_operator(method: Function) -> Function:
    """`replayed` for `x + y`, but not `x += y`. Its usual keys can be written down at once."""
    general = replayed(method)

    @functools.wraps(method)
    def call(x: Tensor, other: Any) -> Any:
        options, kind = current(), type(other)
        if not (x._names or tapes) and active_recording() is None:
            if kind is tensor.Tensor:
                recipe = _recipes.get((method, id(options), x._form, other._form))
                if recipe is not None and not other._names:
                    return recipe(here(2) if options.capture_source else None, x, other)
            elif kind is float or kind is int:
                recipe = _recipes.get((method, id(options), x._form, kind, other))
                if recipe is not None:
                    return recipe(here(2) if options.capture_source else None, x)
        return general(x, other)

    return cast(Function, call)
