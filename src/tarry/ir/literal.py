"""Numbers as they appear in keys."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tarry.core.dtypes import DType


class Literal(NamedTuple):
    """One element, compared by its bits: to Python, `0.0 == -0.0` and `1 == 1.0 == True`."""

    encoded: bytes
    dtype: DType

    @staticmethod
    def of(value: complex, dtype: DType) -> Literal:
        with np.errstate(over="ignore"):
            return Literal(np.asarray(value, dtype.numpy).tobytes(), dtype)

    @property
    def value(self) -> int | float:
        assert not self.dtype.is_complex
        element = np.frombuffer(self.encoded, self.dtype.numpy)[0]
        return float(element) if self.dtype.is_float else int(element)

    @property
    def parts(self) -> tuple[Literal, Literal]:
        """The real and the imaginary part of a complex literal."""
        half, dtype = len(self.encoded) // 2, self.dtype.real
        return Literal(self.encoded[:half], dtype), Literal(self.encoded[half:], dtype)

    def __repr__(self) -> str:
        if self.dtype.is_complex:
            return repr(complex(*(part.value for part in self.parts)))
        return repr(self.value)
