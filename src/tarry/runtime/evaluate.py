"""Evaluation: pending nodes become data, by way of a cache of programs."""

from __future__ import annotations

import os
import threading
from collections.abc import Sequence

from tarry.core.device import Device
from tarry.ir.node import Node
from tarry.ir.primitives import DATA
from tarry.ir.tape import remember, tapes
from tarry.runtime.program_cache import CACHE_NODES, ProgramCache

cache = ProgramCache(CACHE_NODES)
# Settling a node changes the graph under anyone who is walking it, and a donated input can be
# used only once. It is reentrant for the sake of finalisers and signal handlers.
_lock = threading.RLock()


def graph_lock() -> threading.RLock:
    """The lock to hold while walking pending nodes that another thread might evaluate."""
    return _lock


def _reset_lock() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_lock)


def evaluate(nodes: Sequence[Node], device: Device) -> None:
    """Settle each of `nodes` into a `data` node. A late error is left in its buffer's `error`.

    Reference counts tell who else holds their history, so the caller should keep no stray
    reference to a node that ought to be dead: that costs a stored intermediate or a copy.
    """
    with _lock:
        if tapes:
            remember(nodes)
        if len(nodes) != 1 or nodes[0].primitive is DATA:
            nodes = [node for node in dict.fromkeys(nodes) if node.primitive is not DATA]
        if nodes:
            cache.run(nodes, device)
