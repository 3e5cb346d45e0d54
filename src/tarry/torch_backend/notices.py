"""Telling the user, at their own line, what was left to PyTorch."""

from __future__ import annotations

import os
import re
import warnings

import torch

from tarry.torch_backend.nodes import Node

_FRAME = re.compile(r'^\s*File "(.*)", line (\d+)', re.MULTILINE)
_PYTORCH = os.path.dirname(torch.__file__) + os.sep

# Python's own record of what it has shown is wiped whenever Dynamo changes the warning filters.
given: set[str] = set()


def line_of(node: Node) -> tuple[str, int] | None:
    """The innermost line outside PyTorch that led to the node."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    outside = [(file, int(line)) for file, line in frames if not file.startswith(_PYTORCH)]
    return outside[-1] if outside else None


def warn_once(message: str, node: Node) -> None:
    if message not in given:
        file, line = line_of(node) or ("<torch.compile>", 0)
        warnings.warn_explicit(message, UserWarning, file, line, module=__package__)
        given.add(message)


def warn_of_graph(reason: str, first: Node) -> None:
    warn_once(f"PyTorch runs a graph that Tarry could not: {reason}", first)
