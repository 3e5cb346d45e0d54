"""Choosing the next token from a language model's logits."""

from __future__ import annotations

import math
import numbers
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

import tarry as ty


@dataclass(frozen=True)
class Sampler:
    temperature: float
    top_k: int | None
    top_p: float | None
    draws: np.random.Generator

    @staticmethod
    def of(
        temperature: float | None, top_k: int | None, top_p: float | None, seed: int | None
    ) -> Sampler | None:
        """The checked settings, or None if they mean that the likeliest token is always taken."""
        if temperature is None:
            temperature = 0.0 if top_k is None and top_p is None else 1.0
        if not (_is_number(temperature) and 0 <= temperature < math.inf):
            raise ty.ArgumentError(f"temperature must be a number, at least 0, not {temperature!r}")
        if top_k is not None and not (is_count(top_k) and top_k >= 1):
            raise ty.ArgumentError(f"top_k must be an integer, at least 1, not {top_k!r}")
        if top_p is not None and not (_is_number(top_p) and 0 < top_p <= 1):
            raise ty.ArgumentError(f"top_p must be above 0 and at most 1, not {top_p!r}")
        if seed is not None and not is_count(seed):
            raise ty.ArgumentError(f"seed must be an integer, at least 0, not {seed!r}")
        if temperature == 0:
            return None
        return Sampler(float(temperature), top_k, top_p, np.random.default_rng(seed))

    def draw(self, logits: NDArray[Any]) -> int:
        weights = self._weights(logits)
        if self.top_k is not None or self.top_p is not None:
            weights *= self._candidates(logits)
        return int(self.draws.choice(len(weights), p=weights / weights.sum()))

    def _weights(self, logits: NDArray[Any]) -> NDArray[np.float64]:
        # A tiny temperature sends all but the peak to -inf, rightly.
        with np.errstate(over="ignore"):
            return np.asarray(np.exp((logits.astype(np.float64) - logits.max()) / self.temperature))

    def _candidates(self, logits: NDArray[Any]) -> NDArray[np.bool_]:
        """The `top_k` likeliest, and of those the fewest that hold `top_p` of their probability."""
        # Sorting the values alone is many times faster than finding their order.
        ranked = np.sort(logits)[::-1][: self.top_k]
        if self.top_p is not None and self.top_p < 1:
            totals = np.cumsum(self._weights(ranked))
            ranked = ranked[: np.searchsorted(totals, self.top_p * totals[-1]) + 1]
        kept: NDArray[np.bool_] = logits > ranked[-1]
        # Of tokens that tie for the last place the first come in, as they do when greedy.
        kept[np.flatnonzero(logits == ranked[-1])[: len(ranked) - np.count_nonzero(kept)]] = True
        return kept


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real)


def is_count(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= 0
