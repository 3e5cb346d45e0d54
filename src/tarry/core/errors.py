"""Errors that say what went wrong, at which of the user's lines, and with which operands."""

from __future__ import annotations

from collections.abc import Sequence
from types import EllipsisType
from typing import Any, NamedTuple

from tarry.core.source import Source, here


class Origin(NamedTuple):
    """Where something that an error speaks of was made."""

    subject: str
    """Such as "the right operand, float32[64],"."""
    source: Source


class TarryError(Exception):
    """The base of Tarry's errors. Each subclass is also the builtin that a user would catch.

    >>> try:
    ...     ty.zeros(2) + ty.zeros(3)
    ... except ty.TarryError as error:
    ...     print(error.message)
    cannot add shapes (2,) and (3,): the last axis is 2 in one and 3 in the other
    """

    def __init__(
        self,
        message: str,
        *,
        source: Source | EllipsisType | None = ...,
        origins: Sequence[Origin] = (),
    ) -> None:
        super().__init__(message)
        self.message = message
        self.source = here() if source is ... else source
        self.origins = tuple(origins)

    def __str__(self) -> str:
        places = [origin.source for origin in self.origins] + [self.source]
        width = max((len(str(place.line)) for place in places if place), default=0)
        lines = []
        if self.source is not None:
            lines.append(f"{self.source} in {self.source.function}")
            lines += self.source.excerpt(carets=True, width=width)
        for subject, source in self.origins:
            lines.append(f"{subject} was made at {source}")
            lines += source.excerpt(carets=False, width=width)
        if not lines:
            return self.message
        return "\n".join([self.message, "", *(f"  {line}" for line in lines)])

    def __reduce__(self) -> tuple[Any, ...]:
        # Code objects cannot cross to another process, so the excerpt goes as text.
        return type(self), (str(self),), {"source": None}


class ShapeError(TarryError, ValueError):
    """Shapes or axes do not fit together."""


class DTypeError(TarryError, TypeError):
    """An operand's dtype or type is not one that the operation takes."""


class IndexingError(TarryError, IndexError):
    """An index is out of range, or of a kind that cannot index."""


class ArgumentError(TarryError, ValueError):
    """An argument has a value that makes no sense for the call."""


class RangeError(ArgumentError, OverflowError):
    """A Python number does not fit the dtype that it has to take."""


class KeywordError(ArgumentError, TypeError):
    """A call names a parameter that the operation does not have."""


class AttributeLookupError(TarryError, AttributeError):
    """A tensor or the package has no attribute of some name."""


class ExchangeError(ArgumentError, BufferError):
    """Memory cannot be shared with another library. The standard asks for both builtins."""


class TraceError(TarryError, TypeError):
    """A compiled function did something that its trace could not repeat."""


class DeviceError(TarryError, ValueError):
    """A device is unknown, or operands are on different ones."""


class FileError(TarryError, ValueError):
    """A file is missing, damaged or of the wrong kind."""


class ModelError(TarryError, ValueError):
    """A model cannot be found, or asks for something that is not implemented."""


class EvaluationError(TarryError, RuntimeError):
    """A recorded computation could not be run."""
