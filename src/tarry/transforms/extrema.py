"""Python's `min` and `max` on sizes that have no value.

The builtins compare and then pick, so a size has no way to answer them with a third one. While a
trace has open sizes they are therefore replaced, by functions that differ only for those sizes.
"""

from __future__ import annotations

import builtins
import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tarry.core import guards
from tarry.core.sizes import Size
from tarry.frontend.symbolic import SymbolicInt, exposed, size_of

_lock = threading.Lock()
_users: list[None] = []


def _extended(builtin: Callable[..., Any], pick: Callable[[Size, Size], Size]) -> Any:
    @functools.wraps(builtin)
    def extreme(*args: Any, **kwargs: Any) -> Any:
        if not kwargs and guards.active() is not None:
            values = args[0] if len(args) == 1 and type(args[0]) in (tuple, list) else args
            kinds = set(map(type, values))
            if len(values) > 1 and SymbolicInt in kinds and kinds <= {int, SymbolicInt}:
                return exposed(functools.reduce(pick, map(size_of, values)))
        return builtin(*args, **kwargs)

    return extreme


_ORIGINAL: dict[str, Any] = {"min": min, "max": max}
_EXTENDED = {"min": _extended(min, guards.minimum), "max": _extended(max, guards.maximum)}


@contextmanager
def on_open_sizes() -> Iterator[None]:
    with _lock:
        _users.append(None)
        vars(builtins).update(_EXTENDED)
    try:
        yield
    finally:
        with _lock:
            _users.pop()
            if not _users:
                vars(builtins).update(_ORIGINAL)
