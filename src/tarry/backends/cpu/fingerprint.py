"""Hashes of what generated code is a function of: a record, and the source that generates it."""

from __future__ import annotations

import dataclasses
import enum
import hashlib
import os
import sys
from collections import Counter
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import llvmlite
import numpy as np

from tarry import core
from tarry.core.dtypes import DType
from tarry.core.sizes import Expression, Operation, Symbol
from tarry.ir.primitives import Primitive

# All that a back end may import, as import-linter checks.
GENERATING_PACKAGES = ("backends", "codegen", "schedule", "passes", "ir", "core")
# The coarsest file systems round a time down by this many seconds.
TIME_STEP = 2

_LONGEST_TEXT = 256
_PLAIN = frozenset((type(None), bool, int, float, str, bytes))
# What a symbol makes of itself, and its serial number in this process.
_DERIVED = ("terms", "symbols", "order")


@cache
def of_generator() -> bytes | None:
    """A hash of the code generator that is running, or None if that cannot be known."""
    source = of_source(Path(core.__file__).parents[1], core.IMPORTED_AT)
    return source and source + f"{sys.version} {np.__version__} {llvmlite.__version__}".encode()


def of_source(root: Path, imported_at: float) -> bytes | None:
    """None unless the files are there, and last changed before they were imported."""
    found = hashlib.sha256()
    for package in GENERATING_PACKAGES:
        paths = sorted(
            os.path.join(folder, name)
            for folder, _, names in os.walk(root / package)
            for name in names
            if name.endswith(".py")
        )
        if not paths:
            return None
        for path in paths:
            try:
                with open(path, "rb", buffering=0) as file:
                    text, status = file.read(), os.fstat(file.fileno())
            except OSError:
                return None
            # An installer may give a new file an old time of modification, but not of change.
            if max(status.st_mtime, status.st_ctime) > imported_at - TIME_STEP:
                return None
            found.update(os.fsencode(f"{path.removeprefix(str(root))} {len(text)}\n") + text)
    return found.digest()


def of_record(record: object) -> str | None:
    """A hash of every field, the same in any process. None if one is of a type unknown here."""
    texts: dict[int, str] = {}
    namesakes: Counter[str] = Counter()
    pending: list[tuple[object, Sequence[object] | None]] = [(record, None)]
    while pending:
        value, parts = pending.pop()
        if id(value) in texts:
            continue
        if parts is None:
            if (parts := _parts(value)) is None:
                return None
            pending.append((value, parts))
            pending += [(x, None) for x in parts if type(x) not in _PLAIN and id(x) not in texts]
            continue
        spelled = [repr(x) if type(x) in _PLAIN else texts[id(x)] for x in parts]
        if isinstance(value, frozenset):
            spelled.sort()
        kind = type(value)
        text = f"{kind.__module__}.{kind.__name__}({','.join(spelled)})"
        if isinstance(value, Symbol):
            # Two symbols may be alike in every field, and still be two.
            namesakes[text] += 1
            text += f"#{namesakes[text]}"
        # A part may be shared many times over, and its text would double at each level.
        texts[id(value)] = text if len(text) < _LONGEST_TEXT else _hashed(text)
    return _hashed(texts[id(record)])


def _hashed(text: str) -> str:
    return f"<{hashlib.sha256(text.encode()).hexdigest()}>"


def _parts(value: object) -> Sequence[object] | None:
    """Each part is kept alive by `value`, so its id stands for it."""
    if isinstance(value, (tuple, frozenset)):
        return tuple(value)
    if isinstance(value, Symbol):
        return [part for name, part in vars(value).items() if name not in _DERIVED]
    if type(value) is Operation:
        return (value.name, value.left, value.right)
    if type(value) is Expression:
        return [part for atoms, coefficient in value.terms for part in (coefficient, *atoms)]
    # The source defines each of these once.
    if isinstance(value, (DType, Primitive, enum.Enum)):
        return (value.name,)
    kind: type = type(value)
    if dataclasses.is_dataclass(value):
        return [getattr(value, name) for name in _fields(kind)]
    return None


@cache
def _fields(kind: type) -> list[str]:
    """Those that tell two records apart in memory."""
    return [field.name for field in dataclasses.fields(kind) if field.init and field.compare]
