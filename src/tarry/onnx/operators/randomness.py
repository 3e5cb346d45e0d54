"""Random tensors. They draw from `tarry.random`, so its `seed` makes a model's runs repeat."""

from __future__ import annotations

from collections.abc import Sequence

import tarry as ty
from tarry import Tensor
from tarry.onnx.operators.common import converted, require_rank
from tarry.onnx.table import operator
from tarry.onnx.values import Unsupported, code_of, dtype_of


def _refuse_seed(seed: float | None) -> None:
    if seed is not None:
        raise Unsupported("a seed of its own")


@operator("RandomNormal", 1, 22)
def normal(
    *,
    dtype: int = 1,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
    shape: Sequence[int],
) -> Tensor:
    _refuse_seed(seed)
    return ty.random.normal(mean, scale, tuple(shape), dtype=dtype_of(dtype))


@operator("RandomNormalLike", 1, 22)
def normal_like(
    x: Tensor,
    /,
    *,
    dtype: int | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Tensor:
    return normal(dtype=dtype or code_of(x.dtype), mean=mean, scale=scale, seed=seed, shape=x.shape)


@operator("RandomUniform", 1, 22)
def uniform(
    *,
    dtype: int = 1,
    high: float = 1.0,
    low: float = 0.0,
    seed: float | None = None,
    shape: Sequence[int],
) -> Tensor:
    _refuse_seed(seed)
    return ty.random.uniform(low, high, tuple(shape), dtype=dtype_of(dtype))


@operator("RandomUniformLike", 1, 22)
def uniform_like(
    x: Tensor,
    /,
    *,
    dtype: int | None = None,
    high: float = 1.0,
    low: float = 0.0,
    seed: float | None = None,
) -> Tensor:
    return uniform(dtype=dtype or code_of(x.dtype), high=high, low=low, seed=seed, shape=x.shape)


@operator("Bernoulli", 15, 22)
def bernoulli(x: Tensor, /, *, dtype: int | None = None, seed: float | None = None) -> Tensor:
    draws = uniform(dtype=code_of(ty.result_type(x, ty.float32)), seed=seed, shape=x.shape)
    return converted(draws < x, x.dtype if dtype is None else dtype_of(dtype))


@operator("Multinomial", 7, 22)
def multinomial(
    logits: Tensor, /, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None
) -> Tensor:
    _refuse_seed(seed)
    require_rank("the input", logits, 2)
    draws = ty.random.categorical(logits[:, None], size=(logits.shape[0], sample_size))
    return converted(draws, dtype_of(dtype))
