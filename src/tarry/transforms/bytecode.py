"""The names that a function's code mentions."""

from __future__ import annotations

import dis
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
    imports: frozenset[str]
    """The modules of its import statements. A relative name has its leading dots."""


@lru_cache(maxsize=4096)
def mentions(function_code: CodeType) -> Mentions:
    """What some code mentions, with the functions and comprehensions nested in it."""
    global_names: set[str] = set()
    names: set[str] = set()
    consulted: set[str] = set()
    imports: set[str] = set()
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
        if any(each.opname == "MATCH_CLASS" for each in instructions):
            names.add("getattr")  # A class pattern reads attributes that are in no instruction.
        imports.update(
            "." * level.argval + each.argval
            for level, each in zip(instructions, instructions[2:])
            if each.opname == "IMPORT_NAME"
        )
    return Mentions(*map(frozenset, (global_names, names, consulted, imports)))


def _is_relevant(instruction: dis.Instruction) -> bool:
    return instruction.opname not in ("LOAD_CLOSURE", "EXTENDED_ARG")


def _is_text(instruction: dis.Instruction) -> bool:
    return instruction.opname == "LOAD_CONST" and isinstance(instruction.argval, str)


def _start(instruction: dis.Instruction) -> tuple[int | None, int | None]:
    """Where the expression that an instruction completes begins."""
    positions = instruction.positions or dis.Positions()
    return positions.lineno, positions.col_offset


def _consulted(instructions: list[dis.Instruction]) -> set[str]:
    """A load is excused only if its value can go nowhere but back where it came from.

    That is so in `calls += 1`, `calls = calls + 1`, `counts[k] += 1` and `log.append(text)`.
    """
    targets = {_start(each) for each in instructions if each.opname == "STORE_SUBSCR"}
    lines_with_targets = {line for line, _ in targets}
    # An augmented assignment loads and stores one stretch of the source.
    stores = {
        (each.argval, each.positions) for each in instructions if each.opname.startswith("STORE_")
    }
    found = set()
    for place, instruction in enumerate(instructions[:-1]):
        action, name = instruction.opname, instruction.argval
        line, column = _start(instruction)
        if not isinstance(name, str) or "FAST" in action:
            continue
        if action == "LOAD_CONST":
            if line not in lines_with_targets:
                found.add(name)
        elif action.startswith("LOAD_") or action == "IMPORT_FROM":
            after = instructions[place + 1]
            is_added_to = after.opname in ("LOAD_METHOD", "LOAD_ATTR") and after.argval in _ADDING
            is_target = (line, column) in targets or (name, instruction.positions) in stores
            is_stepped = _steps(name, instructions[place + 1 : place + 5])
            if action == "IMPORT_FROM" or not (
                is_added_to or is_stepped or (is_target and column is not None)
            ):
                found.add(name)
    return found


def _steps(name: str, following: list[dis.Instruction]) -> bool:
    """Whether these combine a value that was just loaded with a constant, and store it back."""
    match [each.opname for each in following]:
        case ["LOAD_CONST" | "LOAD_SMALL_INT", "BINARY_OP", "STORE_GLOBAL" | "STORE_DEREF", *_]:
            return bool(following[2].argval == name)
        case ["LOAD_CONST" | "LOAD_SMALL_INT", "BINARY_OP", load, "STORE_ATTR"]:
            return load.startswith("LOAD_") and following[3].argval == name
    return False
