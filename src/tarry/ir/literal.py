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
    def of(value: float, dtype: DType) -> Literal:
        with np.errstate(over="ignore"):
            return Literal(np.asarray(value, dtype.numpy).tobytes(), dtype)

    @property
    def value(self) -> int | float:
        element = np.frombuffer(self.encoded, self.dtype.numpy)[0]
        return float(element) if self.dtype.is_float else int(element)

    def __repr__(self) -> str:
        return repr(self.value)
