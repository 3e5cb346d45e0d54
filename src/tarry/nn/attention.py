"""Attention, and the rotary embedding of its queries and keys."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

import tarry as ty
from tarry.nn import checks
from tarry.nn.module import Module


def scaled_dot_product_attention(
    query: ty.Tensor,
    key: ty.Tensor,
    value: ty.Tensor,
    mask: ty.Tensor | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
) -> ty.Tensor:
    """`softmax(query @ key.mT * scale + mask) @ value`, over `(..., heads, length, width)`.

    `key` and `value` may have fewer heads than `query`; each then serves a group of consecutive
    query heads. `mask` broadcasts to `(..., heads, queries, keys)`, and is either bool, True where
    a query may look, or a float added to the scores. A query that may look nowhere gives zeros.
    With `causal` the queries are the *last* positions of the keys, as when decoding from a cache,
    and none sees a later one. `scale` defaults to `1 / sqrt(width)`.

    >>> from tarry import nn
    >>> x, value = ty.zeros((2, 4)), ty.asarray([[2.0], [4.0]])
    >>> nn.scaled_dot_product_attention(x, x, value, causal=True).tolist()
    [[2.0], [3.0]]
    """
    query, key, value = ty.asarray(query), ty.asarray(key), ty.asarray(value)
    _check_shapes(query, key, value, causal)
    dtype = ty.result_type(query, key, value)
    query, key, value = (checks.widened("attention", x) for x in (query, key, value))
    queries, keys = query.shape[-2], key.shape[-2]

    scores = _grouped_matmul(query, key.mT)
    scores = scores * (max(query.shape[-1], 1) ** -0.5 if scale is None else scale)
    if mask is not None:
        scores = _masked(scores, ty.asarray(mask))
    # A single query is the last position and sees every key, so decoding needs no mask.
    if causal and not (type(queries) is int and queries == 1):
        rows = ty.iota((queries, 1), axis=0, dtype=ty.int32, device=query.device)
        columns = ty.iota((1, keys), axis=1, dtype=ty.int32, device=query.device)
        scores = ty.where(columns <= rows + (keys - queries), scores, -math.inf)
    weights = ty.softmax(scores, axis=-1) if mask is None else _softmax_or_zeros(scores)
    return _grouped_matmul(weights, value).astype(dtype, copy=False)


def _grouped_matmul(many: ty.Tensor, few: ty.Tensor) -> ty.Tensor:
    """A product in which each head of `few` is broadcast over a group of `many`'s, not repeated."""
    if min(many.ndim, few.ndim) < 3 or few.shape[-3] in (many.shape[-3], 1):
        return many @ few
    *batch, heads, rows, depth = many.shape
    groups = few.shape[-3]
    grouped = ty.reshape(many, (*batch, groups, heads // groups, rows, depth))
    product = grouped @ few[..., None, :, :]
    return ty.reshape(product, (*product.shape[:-4], heads, rows, few.shape[-1]))


def _masked(scores: ty.Tensor, mask: ty.Tensor) -> ty.Tensor:
    try:
        mask = ty.broadcast_to(mask, scores.shape)
    except ty.ShapeError:
        raise ty.ShapeError(
            f"an attention mask of shape {mask.shape} does not broadcast to the scores' shape "
            f"{scores.shape}, which is (..., heads, queries, keys)"
        ) from None
    if mask.dtype == ty.bool:
        return ty.where(mask, scores, -math.inf)
    if not ty.isdtype(mask.dtype, "real floating"):
        raise ty.DTypeError(
            f"an attention mask is bool (True to attend) or a float to add to the scores, not "
            f"{mask.dtype}: for ones and zeros, pass `mask != 0`"
        )
    return scores + mask.astype(scores.dtype, copy=False)


def _softmax_or_zeros(scores: ty.Tensor) -> ty.Tensor:
    """Softmax, but zeros for a row that is all masked, where NaN would spread to other rows."""
    peak = ty.stop_gradient(ty.max(scores, axis=-1, keepdims=True))
    weights = ty.exp(scores - ty.where(peak == -math.inf, 0.0, peak))
    total = ty.sum(weights, axis=-1, keepdims=True)
    return weights / ty.where(total == 0, 1.0, total)


def _check_shapes(query: ty.Tensor, key: ty.Tensor, value: ty.Tensor, causal: bool) -> None:
    if min(query.ndim, key.ndim, value.ndim) < 2:
        reason = "each needs a length and a width"
    elif query.shape[-1] != key.shape[-1]:
        reason = "the query and the key differ in width"
    elif key.shape[-2] != value.shape[-2]:
        reason = "the key and the value differ in length"
    elif not (_heads_divide(query, key) and _heads_divide(query, value)):
        reason = "the query's heads are not a multiple of the key's and the value's"
    elif causal and query.shape[-2] > key.shape[-2]:
        reason = "causal attention needs at least as many keys as queries"
    else:
        return
    raise ty.ShapeError(
        f"cannot attend with query {query.shape}, key {key.shape} and value {value.shape}: {reason}"
    )


def _heads_divide(many: ty.Tensor, few: ty.Tensor) -> bool:
    if min(many.ndim, few.ndim) < 3 or many.shape[-3] == few.shape[-3]:
        return True
    return few.shape[-3] > 0 and many.shape[-3] % few.shape[-3] == 0


class RotaryEmbedding(Module):
    """Turns features `i` and `i + dim / 2` as a pair, by an angle proportional to the position.

    The input has shape `(..., length, dim)`. Pair `i` turns by `base ** (-2 * i / dim)` radians per
    position, unless `frequencies` gives all `dim / 2` rates. There are no parameters.

    >>> from tarry import nn
    >>> turned = nn.RotaryEmbedding(2)(ty.asarray([[1.0, 0.0]]), position=1)
    >>> [round(x, 4) for x in turned[0].tolist()]
    [0.5403, 0.8415]
    """

    def __init__(self, dim: int, base: float = 10000.0, *, frequencies: Any = None) -> None:
        self.dim = checks.size(self, "dim", dim)
        if dim % 2:
            raise ty.ArgumentError(f"RotaryEmbedding turns pairs, so dim must be even, not {dim}")
        if not base > 0:
            raise ty.ArgumentError(f"RotaryEmbedding's base must be positive, not {base}")
        if frequencies is None:
            frequencies = base ** (-np.arange(0, dim, 2) / dim)
        rates = np.asarray(frequencies, np.float32)
        if rates.shape != (dim // 2,):
            raise ty.ShapeError(
                f"a RotaryEmbedding of dim {dim} takes {dim // 2} frequencies, "
                f"not shape {rates.shape}"
            )
        # A pair (a, b) becomes (a cos - b sin, b cos + a sin). Turning the first half by the
        # negated angle leaves its cosine alone and gives its sine the minus sign.
        self._signed_frequencies = ty.asarray(np.stack([-rates, rates]))

    def forward(self, x: ty.Tensor, position: int = 0) -> ty.Tensor:
        """`x` turned as if its first row stood at `position`."""
        x = ty.asarray(x)
        if x.ndim < 2:
            raise ty.ShapeError(
                f"RotaryEmbedding takes an input of shape (..., length, {self.dim}), not {x.shape}"
            )
        return self.at(position, x.shape[-2])(x)

    def at(self, position: int, length: int) -> Callable[[ty.Tensor], ty.Tensor]:
        """The rotation of `length` rows from `position` on. All its uses share one sine table.

        >>> from tarry import nn
        >>> rotate = nn.RotaryEmbedding(4).at(position=7, length=3)
        >>> rotate(ty.ones((8, 3, 4))).shape
        (8, 3, 4)
        """
        rates = self._signed_frequencies
        positions = ty.iota((length, 1, 1), dtype=ty.int32, device=rates.device) + position
        angles = positions.astype(ty.float32) * rates
        cosines, sines = ty.cos(angles), ty.sin(angles)

        def rotate(x: ty.Tensor) -> ty.Tensor:
            checks.trailing_shape(self, x, (length, self.dim))
            # Swapping the halves by a flip is index arithmetic, where a concat would be kernels.
            halves = ty.reshape(checks.widened("RotaryEmbedding", x), (*x.shape[:-1], *rates.shape))
            turned = halves * cosines + ty.flip(halves, axis=-2) * sines
            return ty.reshape(turned, x.shape).astype(x.dtype, copy=False)

        return rotate
