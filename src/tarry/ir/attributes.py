"""The sizes in a node: those of its shape, and those among its attributes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tarry.core.sizes import Expression, Size, Symbol
from tarry.ir.node import Node


def symbols_in(node: Node) -> set[Symbol]:
    found: set[Symbol] = set()
    pending: list[Any] = [*node.shape, *node.attributes]
    while pending:
        part = pending.pop()
        if isinstance(part, Expression):
            found |= part.symbols
        elif type(part) is tuple:
            pending += part
    return found


def map_expressions(attribute: Any, change: Callable[[Expression], Size]) -> Any:
    """An attribute, or a tuple of them, with each symbolic size in it changed."""
    if type(attribute) is tuple:
        return tuple([map_expressions(part, change) for part in attribute])
    return change(attribute) if isinstance(attribute, Expression) else attribute
