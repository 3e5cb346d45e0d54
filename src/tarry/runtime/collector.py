"""Holding off Python's cycle collector while a program is built.

Building makes tens of thousands of objects, nearly all of which live until it ends. That growth
sets off collections, some of the whole heap, which find nothing.
"""

from __future__ import annotations

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

_is_paused = False


@contextmanager
def paused() -> Iterator[None]:
    """A collector that is already off, for the user or for another build, is left alone."""
    global _is_paused
    if not gc.isenabled():
        yield
        return
    try:
        _is_paused = True
        gc.disable()
        yield
    finally:
        _resume()


def _resume() -> None:
    global _is_paused
    _is_paused = False
    gc.enable()


if hasattr(os, "register_at_fork"):
    # The thread that paused it may not be the one that the child keeps.
    os.register_at_fork(after_in_child=lambda: _resume() if _is_paused else None)
