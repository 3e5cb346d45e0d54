"""This process's place among those that `tarry launch` started, and its meetings with them."""

from __future__ import annotations

import os
from typing import Any, Protocol

from tarry.core.errors import EvaluationError

PLACE_VARIABLE = "_TARRY_PROCESS"
"""Holds "rank/count", so that a process's own children, such as data loaders, know it too."""


class Member(Protocol):
    """A process's line to its launcher."""

    address: str
    """The only one that it may listen on."""
    local_rank: int
    local_count: int

    def arrive(self, label: str) -> None: ...

    def exchange(self, label: str, value: Any) -> list[Any]: ...

    def leave(self) -> bool:
        """Wait until every process has finished. False, at once, if this one has failed."""


_member: Member | None = None


def enrol(member: Member | None) -> None:
    global _member
    _member = member


def _place() -> list[str]:
    return os.environ.get(PLACE_VARIABLE, "0/1").split("/")


def process_rank() -> int:
    """Which of the processes of `tarry launch` this is, counting from 0 across all hosts.

    >>> ty.process_rank()
    0
    """
    return int(_place()[0])


def process_count() -> int:
    """How many processes `tarry launch` started on all hosts. Without it, 1.

    >>> ty.process_count()
    1
    """
    return int(_place()[1])


def member() -> Member:
    if _member is None:
        raise EvaluationError(
            f"this is a child of rank {process_rank()}, and only the processes that `tarry launch` "
            "itself started can work with one another"
        )
    return _member


def arrive(label: str) -> None:
    """Say that this process is starting something that all must do, in the same order.

    The launcher stops the job if another comes with a different label, or does not come.
    """
    if _member is not None or process_count() > 1:
        member().arrive(label)


def exchange(label: str, value: Any) -> list[Any]:
    """Arrive, and wait for the value that each rank brought. Values travel as JSON."""
    return member().exchange(label, value) if process_count() > 1 else [value]
