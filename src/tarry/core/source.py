"""Places in the user's code. Noting one is cheap; its line and columns are found on demand."""

from __future__ import annotations

import itertools
import linecache
import opcode
import os
import sys
from types import CodeType, FrameType
from typing import NamedTuple

import numpy as np

PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
# `np.mean(x)` reaches Tarry through NumPy's own Python code, which is not the user's either.
_NOT_THE_USERS = (PACKAGE_FOLDER, os.path.dirname(np.__file__) + os.sep)


class Source(NamedTuple):
    """One instruction of the user's program."""

    code: CodeType
    offset: int

    def _position(self) -> tuple[int | None, int | None, int | None, int | None]:
        positions = itertools.islice(self.code.co_positions(), max(self.offset, 0) // 2, None)
        return next(positions, (None, None, None, None))

    @property
    def file(self) -> str:
        return self.code.co_filename

    @property
    def line(self) -> int:
        return self._position()[0] or self.code.co_firstlineno

    @property
    def function(self) -> str:
        return self.code.co_name

    @property
    def text(self) -> str:
        """The line as written, or nothing if its file cannot be read."""
        return linecache.getline(self.file, self.line).rstrip()

    def excerpt(self, *, carets: bool, width: int = 0) -> list[str]:
        """The line, numbered in `width` columns, and perhaps carets under the call."""
        text = self.text
        if not text:
            return []
        number = str(self.line).rjust(width)
        lines = [f"{number} | {text}"]
        first, last, start, end = self._position()
        if carets and start is not None:
            # Columns count bytes of UTF-8.
            encoded = text.encode()
            before = encoded[:start].decode(errors="replace")
            marked = encoded[start : end if first == last else None].decode(errors="replace")
            margin = "".join(character if character == "\t" else " " for character in before)
            lines.append(f"{' ' * len(number)} | {margin}{'^' * len(marked)}")
        return lines

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"

    def __repr__(self) -> str:
        return str(self)


# The last place that was noted at each offset. Hashing a code object would cost more than it saves.
_recent: dict[int, Source] = {}


def here(depth: int = 1) -> Source | None:
    """The innermost call from outside Tarry, looking outwards from `depth` frames up."""
    frame: FrameType | None = sys._getframe(depth)
    while frame is not None:
        code, offset = frame.f_code, frame.f_lasti
        source = _recent.get(offset)
        if source is not None and source.code is code:
            return source
        if not code.co_filename.startswith(_NOT_THE_USERS):
            source = _recent[offset] = tuple.__new__(Source, (code, offset))
            return source
        frame = frame.f_back
    return None


def is_method_call(name: str, depth: int) -> bool:
    """Whether the code `depth` frames up is looking up `name` in order to call it."""
    frame = sys._getframe(depth)
    code, offset = frame.f_code.co_code, frame.f_lasti
    operation, argument = opcode.opname[code[offset]], code[offset + 1]
    if sys.version_info >= (3, 12):
        is_method, argument = operation == "LOAD_ATTR" and argument & 1 == 1, argument >> 1
    else:
        is_method = operation == "LOAD_METHOD"
    return is_method and frame.f_code.co_names[argument] == name
