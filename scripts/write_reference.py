"""Writes docs/reference.md from the docstrings and the operations' declarations."""

from __future__ import annotations

import ast
import dataclasses
import importlib
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from tarry.core import dtypes
from tarry.core.dtypes import DType
from tarry.frontend.declaration import REGISTRY

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"
MODULES = (
    "tarry",
    "tarry.linalg",
    "tarry.fft",
    "tarry.random",
    "tarry.nn",
    "tarry.nn.init",
    "tarry.optim",
    "tarry.models",
    "tarry.onnx",
    "tarry.onnx.backend",
)
FAMILIES = {
    "bool": (dtypes.bool_,),
    "integers": dtypes.INTEGERS,
    "floats": dtypes.FLOATS,
    "complex": dtypes.COMPLEX,
}
PREFACE = """\
# Reference

Every public name. `python scripts/write_reference.py` writes this page from the docstrings. The
examples assume `import numpy as np` and `import tarry as ty`.

A function refuses dtypes other than those listed for it. Where operands are promoted, it is their
common dtype that counts, and Python numbers are taken too.
"""


def public(module_name: str) -> dict[str, Any]:
    module = importlib.import_module(module_name)
    return {name: getattr(module, name) for name in sorted(module.__all__, key=str.lower)}


def signature(function: Any) -> str:
    """As it is written in the source, without annotations."""
    definition = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    assert isinstance(definition, ast.FunctionDef)
    for node in ast.walk(definition.args):
        if isinstance(node, ast.arg):
            node.annotation = None
    return re.sub(r"^(self|cls)(, /)?(, |$)", "", ast.unparse(definition.args))


def prose(documented: Any) -> Iterator[str]:
    for paragraph in inspect.cleandoc(documented.__doc__ or "").split("\n\n"):
        if paragraph.startswith(">>>"):
            yield f"```pycon\n{paragraph}\n```"
        elif paragraph:
            yield paragraph


def described(allowed: tuple[DType, ...]) -> str:
    if set(allowed) == set(dtypes.ALL):
        return "any"
    whole = {name: family for name, family in FAMILIES.items() if set(family) <= set(allowed)}
    others = [each.name for each in allowed if not any(each in part for part in whole.values())]
    return ", ".join([*whole, *others])


def dtype_lines(function: Any) -> Iterator[str]:
    for operation in REGISTRY.values():
        if operation.function is function and operation.dtypes:
            parameters: dict[str, list[str]] = {}
            for name, allowed in operation.dtypes.items():
                parameters.setdefault(described(allowed), []).append(f"`{name}`")
            parts = (f"{' and '.join(names)}: {text}" for text, names in parameters.items())
            yield f"Dtypes of {'; '.join(parts)}{', promoted' if operation.promotes else ''}."


def heading(name: str, kind: type) -> str:
    """With its parameters, if users call it."""
    if dataclasses.is_dataclass(kind) and f"ty.{name}(" in (kind.__doc__ or ""):
        fields = inspect.signature(kind).parameters.values()
        return f"{name}({', '.join(str(each.replace(annotation=each.empty)) for each in fields)})"
    constructor = vars(kind).get("__init__")
    if not inspect.isfunction(constructor) or dataclasses.is_dataclass(kind):
        return name
    return f"{name}({signature(constructor)})"


def class_entry(name: str, kind: type, module: dict[str, Any]) -> Iterator[str]:
    yield f"### `{heading(name, kind)}`"
    if issubclass(kind, Exception):
        yield f"Derives from {' and '.join(f'`{base.__name__}`' for base in kind.__bases__)}."
    yield from prose(kind)
    for attribute, member in vars(kind).items():
        function = getattr(member, "__func__", member)
        if attribute.startswith("_") or not function.__doc__:
            continue
        if getattr(module.get(attribute), "__func__", None) is function:
            continue  # It has its entry as a function of the module.
        if inspect.isfunction(function):
            yield f"#### `{name}.{attribute}({signature(function)})`"
            yield from prose(function)
        elif isinstance(member, property):
            yield f"#### `{name}.{attribute}`"
            yield from prose(member)


def section(module_name: str, seen: dict[int, str]) -> Iterator[str]:
    members = public(module_name)
    yield f"## {module_name}"
    yield from prose(importlib.import_module(module_name))
    values = [
        f"`{name}`"
        for name, member in members.items()
        if not callable(member) and not isinstance(member, ModuleType)
    ]
    if values:
        yield textwrap.fill(f"Dtypes and constants: {', '.join(values)}.", 100)
    for name, member in members.items():
        if not callable(member):
            continue
        function = getattr(member, "__func__", member)
        if id(function) in seen:
            yield f"### `{name}`"
            yield f"The same as `{seen[id(function)]}`."
        elif inspect.isclass(member):
            yield from class_entry(name, member, members)
        else:
            seen[id(function)] = f"{module_name}.{name}"
            yield f"### `{name}({signature(function)})`"
            yield from prose(function)
            yield from dtype_lines(member)


def page() -> str:
    rows = [f"| {name} | {', '.join(map(str, each))} |" for name, each in FAMILIES.items()]
    blocks = [PREFACE.strip(), "\n".join(["| family | dtypes |", "|---|---|", *rows])]
    seen: dict[int, str] = {}
    for module_name in MODULES:
        blocks += section(module_name, seen)
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
