"""The names that a function's code mentions."""

from __future__ import annotations

import dis
from functools import lru_cache
from types import CodeType
from typing import NamedTuple


class Mentions(NamedTuple):
    globals: frozenset[str]
    names: frozenset[str]
    """Globals, attributes, and strings that could be passed to `getattr`."""
    consulted: frozenset[str]
    """Variables, attributes and string keys that are read other than to update themselves."""


@lru_cache(maxsize=4096)
def mentions(function_code: CodeType) -> Mentions:
    """What some code mentions, with the functions and comprehensions nested in it."""
    global_names: set[str] = set()
    names: set[str] = set()
    consulted: set[str] = set()
    pending = [function_code]
    while pending:
        code = pending.pop()
        pending += [each for each in code.co_consts if isinstance(each, CodeType)]
        names.update(code.co_names)
        loads: set[tuple[str, int | None]] = set()
        strings: set[tuple[str, int | None]] = set()
        stores: set[tuple[str, int | None]] = set()
        item_stores: set[int | None] = set()
        for instruction in dis.get_instructions(code):
            action, name = instruction.opname, instruction.argval
            line = instruction.positions.lineno if instruction.positions else None
            if action == "STORE_SUBSCR":
                item_stores.add(line)
            elif not isinstance(name, str) or "FAST" in action or action == "LOAD_CLOSURE":
                continue
            elif action == "LOAD_CONST":
                strings.add((name, line))
            elif action.startswith("LOAD_"):
                loads.add((name, line))
                if action in ("LOAD_GLOBAL", "LOAD_NAME"):
                    global_names.add(name)
            elif action.startswith("STORE_"):
                stores.add((name, line))
        names.update(name for name, _ in strings)
        consulted.update(name for name, _ in loads - stores)
        consulted.update(name for name, line in strings if line not in item_stores)
    return Mentions(frozenset(global_names), frozenset(names), frozenset(consulted))
