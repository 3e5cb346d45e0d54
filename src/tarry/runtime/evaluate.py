"""Evaluation: pending nodes become data, by way of a cache of programs."""

from __future__ import annotations

import math
import os
import threading
from collections.abc import Sequence
from contextlib import suppress

from tarry.core import sizes
from tarry.core.buffer import Buffer
from tarry.core.device import Device
from tarry.ir.node import Node
from tarry.ir.primitives import CONSTANT, DATA, SCALAR
from tarry.ir.tape import remember, tapes
from tarry.runtime.program_cache import CACHE_NODES, ProgramCache

# Less than this shares its pages with other things.
UNTOUCHED_BYTES = 1 << 17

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
        if len(nodes) != 1 or not nodes[0].operands:
            nodes = [x for x in dict.fromkeys(nodes) if x.operands or _needs_program(x, device)]
        if nodes:
            cache.run(nodes, device)


def _needs_program(leaf: Node, device: Device) -> bool:
    """Many zeros do not: they are settled here, on pages that take no memory until written to."""
    if device.kind == "cpu" and _is_zero(leaf):
        nbytes = leaf.dtype.nbytes(sizes.product(leaf.shape))
        if isinstance(nbytes, int) and nbytes >= UNTOUCHED_BYTES:
            with suppress(MemoryError):  # The program will say what could not be allocated.
                leaf.settle(Buffer.zeros(nbytes))
    return leaf.primitive is not DATA


def _is_zero(leaf: Node) -> bool:
    if leaf.primitive is CONSTANT:
        return not any(leaf.attributes[0].encoded)
    return leaf.primitive is SCALAR and leaf.payload == 0 and math.copysign(1, leaf.payload) > 0
