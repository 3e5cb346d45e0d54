"""The names that a function's code mentions."""

from __future__ import annotations

import dis
from collections import Counter
from functools import lru_cache
from types import CodeType
from typing import NamedTuple

# Methods that add to a collection and tell nothing of what it holds.
_ADDING = frozenset({"append", "appendleft", "extend", "add"})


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
        instructions = [each for each in dis.get_instructions(code) if _is_relevant(each)]
        names.update(code.co_names, (each.argval for each in instructions if _is_text(each)))
        global_names.update(
            each.argval for each in instructions if each.opname in ("LOAD_GLOBAL", "LOAD_NAME")
        )
        consulted |= _consulted(instructions)
    return Mentions(frozenset(global_names), frozenset(names), frozenset(consulted))


def _is_relevant(instruction: dis.Instruction) -> bool:
    return instruction.opname not in ("LOAD_CLOSURE", "EXTENDED_ARG")


def _is_text(instruction: dis.Instruction) -> bool:
    return instruction.opname == "LOAD_CONST" and isinstance(instruction.argval, str)


def _start(instruction: dis.Instruction) -> tuple[int | None, int | None]:
    """Where the expression that an instruction completes begins."""
    positions = instruction.positions or dis.Positions()
    return positions.lineno, positions.col_offset


def _consulted(instructions: list[dis.Instruction]) -> set[str]:
    """A store excuses one load of its name on its line, as in `calls += 1` or `counts[k] += 1`."""
    targets = {_start(each) for each in instructions if each.opname == "STORE_SUBSCR"}
    lines_with_targets = {line for line, _ in targets}
    loads: Counter[tuple[str, int | None]] = Counter()
    found = set()
    for before, instruction, after in zip(instructions, instructions[1:], instructions[2:]):
        action, name = instruction.opname, instruction.argval
        line, column = _start(instruction)
        if not isinstance(name, str) or "FAST" in action:
            continue
        if action == "LOAD_CONST":
            if line not in lines_with_targets:
                found.add(name)
        elif action.startswith("LOAD_"):
            is_added_to = after.opname in ("LOAD_METHOD", "LOAD_ATTR") and after.argval in _ADDING
            is_target = column is not None and (line, column) in targets
            loads[name, line] += not (is_added_to or is_target)
        elif action.startswith("STORE_") and before.opname != "COPY":  # `:=` passes its value on.
            loads[name, line] -= 1
    return found | {name for (name, _), count in loads.items() if count > 0}
