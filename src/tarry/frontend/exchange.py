"""What happens when NumPy's functions are called on tensors."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from tarry.frontend import suggestions
from tarry.frontend.declaration import REGISTRY
from tarry.frontend.tensor import Tensor


def call_ufunc(
    ufunc: np.ufunc, method: str, inputs: Sequence[Any], keywords: dict[str, Any]
) -> Any:
    """Record a plain call of a ufunc that Tarry has. NumPy does any other on the values.

    So `array + tensor` is a tensor, and `array += tensor` writes into the array.
    """
    targets = keywords.get("out", ())
    name = ufunc.__name__
    ours = REGISTRY.get(suggestions.our_name(name)) if getattr(np, name, None) is ufunc else None
    is_plain = method == "__call__" and keywords.keys() <= {"out"}
    if ours is not None and is_plain and all(isinstance(each, Tensor) for each in targets):
        return ours.function(*inputs, out=targets[0]) if targets else ours.function(*inputs)
    # NumPy writes to a copy of each tensor that is a target, which is then stored.
    written = inputs[:1] if method == "at" else targets
    copies = [np.array(each) if isinstance(each, Tensor) else each for each in written]
    arrays = list(map(_snapshot, inputs))
    keywords = {key: _snapshot(each) for key, each in keywords.items()}
    if method == "at":
        arrays[:1] = copies
    elif targets:
        keywords["out"] = tuple(copies)
    returned = getattr(ufunc, method)(*arrays, **keywords)
    for target, copy in zip(written, copies):
        if isinstance(target, Tensor):
            target[...] = copy
    originals = {id(copy): target for target, copy in zip(written, copies)}
    if isinstance(returned, tuple):
        return tuple(originals.get(id(each), each) for each in returned)
    return originals.get(id(returned), returned)


# NumPy's functions that write into their first argument, and its name.
_WRITERS: dict[Any, str] = {
    np.copyto: "dst",
    np.fill_diagonal: "a",
    np.place: "arr",
    np.put: "a",
    np.put_along_axis: "arr",
    np.putmask: "a",
}
_DTYPE_QUERIES = (np.can_cast, np.result_type)
_ARRAY = np.empty(0)


def call_function(
    function: Any, types: Collection[type], args: Sequence[Any], keywords: dict[str, Any]
) -> Any:
    """Let one of NumPy's functions run as it would for anything that converts to an array.

    The exceptions are those that would refuse a tensor: they write into it, or want its dtype.
    """
    if not all(issubclass(kind, (Tensor, np.ndarray)) for kind in types):
        return NotImplemented
    target = None
    if function in _DTYPE_QUERIES:
        args = [each.dtype.numpy if isinstance(each, Tensor) else each for each in args]
    elif function in _WRITERS:
        target = args[0] if args else keywords.get(_WRITERS[function])
    if not isinstance(target, Tensor):
        return _ARRAY.__array_function__(function, (np.ndarray,), tuple(args), keywords)
    copy = np.array(target)
    others = {key: _snapshot(each) for key, each in keywords.items() if key != _WRITERS[function]}
    function(copy, *map(_snapshot, args[1:]), **others)
    target[...] = copy
    return None


def _snapshot(value: Any) -> Any:
    return np.asarray(value) if isinstance(value, Tensor) else value
