"""Dense layers, lookup tables and chains of layers."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, overload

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

    >>> from tarry import nn
    >>> nn.Embedding(10, 4)(ty.asarray([[1, 2, 3]])).shape
    (1, 3, 4)
    """

    def __init__(self, num_embeddings: int, embedding_dim: int) -> None:
        self.num_embeddings = checks.size(self, "num_embeddings", num_embeddings)
        self.embedding_dim = checks.size(self, "embedding_dim", embedding_dim)
        self.weight = initial.normal((self.num_embeddings, self.embedding_dim))

    def forward(self, ids: ty.Tensor) -> ty.Tensor:
        ids = ty.asarray(ids)
        if not ty.isdtype(ids.dtype, "integral"):
            raise ty.DTypeError(f"Embedding takes integer ids, not {ids.dtype}")
        if ty.isdtype(ids.dtype, "signed integer"):
            # A negative id is a mistake, such as a label of -100. Move it out of range, where
            # indexing reports it, or it would count from the end of the table.
            ids = ids.astype(ty.int64, copy=False)
            ids = ty.where(ids < 0, ids - self.weight.shape[0], ids)
        return self.weight[ids]


class Sequential(Module):
    """Applies modules or plain functions one after another. They are named by position.

    >>> from tarry import nn
    >>> model = nn.Sequential(nn.Linear(4, 8), ty.relu, nn.Linear(8, 2, bias=False))
    >>> list(model.state_dict())
    ['0.weight', '0.bias', '2.weight']
    """

    def __init__(self, *layers: Callable[[Any], Any]) -> None:
        for index, layer in enumerate(layers):
            if not callable(layer):
                hint = ": write Sequential(*layers)" if isinstance(layer, list | tuple) else ""
                raise ty.DTypeError(
                    f"Sequential takes modules and functions, not {type(layer).__name__}{hint}"
                )
            setattr(self, str(index), layer)

    def forward(self, x: Any) -> Any:
        for layer in self:
            x = layer(x)
        return x

    def __iter__(self) -> Iterator[Any]:
        return (layer for name, layer in vars(self).items() if name.isdigit())

    def __len__(self) -> int:
        return sum(1 for _ in self)

    @overload
    def __getitem__(self, index: int) -> Any: ...
    @overload
    def __getitem__(self, index: slice) -> Sequential: ...
    def __getitem__(self, index: int | slice) -> Any:
        layers = list(self)
        return Sequential(*layers[index]) if isinstance(index, slice) else layers[index]
