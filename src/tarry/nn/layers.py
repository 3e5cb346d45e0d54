"""Dense layers, lookup tables, and the simplest layers without parameters."""

from __future__ import annotations

import math

import tarry as ty
from tarry.nn import checks, initial
from tarry.nn.module import Module


class Linear(Module):
    """`x @ weight.T + bias`, with a weight of shape `(out_features, in_features)`.

    >>> from tarry import nn
    >>> nn.Linear(4, 2)(ty.ones((3, 4))).shape
    (3, 2)
    """

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        self.in_features = checks.size(self, "in_features", in_features)
        self.out_features = checks.size(self, "out_features", out_features)
        bound = 1 / math.sqrt(in_features) if in_features else 0.0
        self.weight = initial.uniform((self.out_features, self.in_features), bound)
        self.bias = initial.uniform((self.out_features,), bound) if bias else None

    def forward(self, x: ty.Tensor) -> ty.Tensor:
        x = ty.asarray(x)
        checks.trailing_shape(self, x, self.weight.shape[1:])
        product = x @ self.weight.T
        return product if self.bias is None else product + self.bias


class Embedding(Module):
    """Looks up rows of a weight of shape `(num_embeddings, embedding_dim)`.

    Row `padding_idx` starts as zeros and gets no gradient.

    >>> from tarry import nn
    >>> nn.Embedding(10, 4)(ty.asarray([[1, 2, 3]])).shape
    (1, 3, 4)
    """

    def __init__(
        self, num_embeddings: int, embedding_dim: int, padding_idx: int | None = None
    ) -> None:
        self.num_embeddings = checks.size(self, "num_embeddings", num_embeddings)
        self.embedding_dim = checks.size(self, "embedding_dim", embedding_dim)
        self.weight = initial.normal((self.num_embeddings, self.embedding_dim))
        self.padding_idx = padding_idx
        if padding_idx is not None:
            padding_idx = checks.integer("Embedding", "padding_idx", padding_idx)
            if not -num_embeddings <= padding_idx < num_embeddings:
                raise ty.ArgumentError(
                    f"padding_idx is {padding_idx}, but the Embedding has {num_embeddings} rows"
                )
            self.padding_idx = padding_idx % num_embeddings
            self.weight[self.padding_idx] = 0

    def forward(self, ids: ty.Tensor) -> ty.Tensor:
        ids = ty.asarray(ids)
        if not ty.isdtype(ids.dtype, "integral"):
            raise ty.DTypeError(f"Embedding takes integer ids, not {ids.dtype}")
        weight = self.weight
        rows = weight[checks.from_the_start(ids, weight.shape[0])]
        if self.padding_idx is None:
            return rows
        is_padding = ids.astype(ty.int64, copy=False) == self.padding_idx
        return ty.where(is_padding[..., None], ty.stop_gradient(rows), rows)


class Dropout(Module):
    """In training, zeroes each element with probability `p` and divides the rest by `1 - p`.

    It draws from `ty.random`, afresh at each call of a compiled function too.

    >>> from tarry import nn
    >>> set(nn.Dropout(0.5)(ty.ones(100)).tolist()), nn.Dropout(0.5).eval()(ty.ones(2)).tolist()
    ({0.0, 2.0}, [1.0, 1.0])
    """

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        self.p, self.inplace = checks.fraction("Dropout", "p", p), inplace

    def forward(self, x: ty.Tensor) -> ty.Tensor:
        x = ty.asarray(x)
        if not self.training or self.p == 0:
            return x
        scaled = checks.widened("Dropout", x) * (1 / (1 - self.p) if self.p < 1 else 0.0)
        is_kept = ty.random.uniform(size=x.shape, dtype=ty.float32, device=x.device) >= self.p
        # Written into a tensor that is laid out like `x`, since the draws are row-major.
        result = x if self.inplace else scaled
        result[...] = ty.where(is_kept, scaled, 0.0)
        return result.astype(x.dtype, copy=False)


class Flatten(Module):
    """Merges the axes from `start_dim` to `end_dim` into one.

    >>> from tarry import nn
    >>> nn.Flatten()(ty.ones((2, 3, 4))).shape
    (2, 12)
    """

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim = checks.integer("Flatten", "start_dim", start_dim)
        self.end_dim = checks.integer("Flatten", "end_dim", end_dim)

    def forward(self, x: ty.Tensor) -> ty.Tensor:
        x = ty.asarray(x)
        first, last = (axis + x.ndim * (axis < 0) for axis in (self.start_dim, self.end_dim))
        if not 0 <= first <= last < x.ndim:
            raise ty.ShapeError(
                f"cannot flatten axes {self.start_dim} to {self.end_dim} of shape {x.shape}"
            )
        merged = math.prod(x.shape[first : last + 1])
        return ty.reshape(x, (*x.shape[:first], merged, *x.shape[last + 1 :]))


class Identity(Module):
    """Gives back its input, in the place of a layer that is not wanted. It ignores its arguments.

    >>> from tarry import nn
    >>> nn.Identity()(ty.ones(2)).tolist()
    [1.0, 1.0]
    """

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def forward(self, x: ty.Tensor) -> ty.Tensor:
        return x
