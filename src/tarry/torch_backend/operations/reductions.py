"""Reductions, scans and sorting."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import tarry as ty
from tarry.torch_backend.table import Call, cast, lowers, widened


def _axes(dims: Any) -> Any:
    """To PyTorch an empty list means every axis."""
    return dims if dims is None or isinstance(dims, int) else tuple(dims) or None


def _folding(names: str, function: Callable[..., ty.Tensor]) -> None:
    @lowers(names, needs_an_axis=True)
    def fold(call: Call, x: ty.Tensor, dims: Any = None, keepdim: bool = False) -> ty.Tensor:
        return function(call.operand(x), axis=_axes(dims), keepdims=keepdim)


_folding("sum sum.dim_IntList", ty.sum)
_folding("prod prod.dim_int", ty.prod)
_folding("mean mean.dim", ty.mean)
_folding("amax max", ty.max)
_folding("amin min", ty.min)


def _testing(name: str, function: Callable[..., ty.Tensor]) -> None:
    @lowers(f"{name} {name}.dim {name}.dims", needs_an_axis=True)
    def test(call: Call, x: ty.Tensor, dims: Any = None, keepdim: bool = False) -> ty.Tensor:
        # Here alone an empty list means no axis.
        axes = tuple(dims) if isinstance(dims, list) else dims
        return function(cast(x, ty.bool), axis=axes, keepdims=keepdim)


_testing("any", ty.any)
_testing("all", ty.all)


def _locating(name: str, function: Callable[..., Any]) -> None:
    @lowers(name, needs_an_axis=True)
    def locate(call: Call, x: ty.Tensor, axis: int | None, keepdim: bool) -> Any:
        return function(widened(x), axis=axis, keepdims=keepdim)


_locating("argmax", ty.argmax)
_locating("argmin", ty.argmin)
_locating("max.dim", ty.max_with_index)
_locating("min.dim", ty.min_with_index)


@lowers("var_mean.correction", needs_an_axis=True)
def var_mean(
    call: Call, x: ty.Tensor, dims: Any, correction: float | None, keepdim: bool
) -> tuple[ty.Tensor, ty.Tensor]:
    x, axes = call.operand(x), _axes(dims)
    mean = ty.mean(x, axis=axes, keepdims=True)
    squares = ty.sum(ty.square(x - mean), axis=axes, keepdims=keepdim)
    count = x.size if axes is None else math.prod(x.shape[axis] for axis in axes)
    freedom = cast(count, x.dtype) - (1 if correction is None else correction)
    return squares / ty.maximum(freedom, 0), ty.reshape(mean, squares.shape)


@lowers("var.correction", needs_an_axis=True)
def var(call: Call, x: ty.Tensor, dims: Any, correction: float | None, keepdim: bool) -> ty.Tensor:
    return var_mean(call, x, dims, correction, keepdim)[0]


@lowers("linalg_vector_norm", accepts=lambda x, *rest: x.numel() != 0, needs_an_axis=True)
def vector_norm(call: Call, x: ty.Tensor, order: float, dims: Any, keepdim: bool) -> ty.Tensor:
    sizes, axes = ty.abs(call.operand(x)), _axes(dims)
    if math.isinf(order):
        return (ty.max if order > 0 else ty.min)(sizes, axis=axes, keepdims=keepdim)
    if order in (0, 1):
        return ty.sum(sizes if order else sizes != 0, axis=axes, keepdims=keepdim)
    return ty.pow(ty.sum(ty.pow(sizes, order), axis=axes, keepdims=keepdim), 1 / order)


@lowers("_softmax", needs_an_axis=True)
def softmax(call: Call, x: ty.Tensor, axis: int, half_to_float: bool) -> ty.Tensor:
    return ty.softmax(call.tensor(x), axis=axis)


@lowers("_log_softmax", needs_an_axis=True)
def log_softmax(call: Call, x: ty.Tensor, axis: int, half_to_float: bool) -> ty.Tensor:
    return ty.log_softmax(call.tensor(x), axis=axis)


@lowers("cumsum", needs_an_axis=True)
def cumulative_sum(call: Call, x: ty.Tensor, axis: int) -> ty.Tensor:
    return ty.cumulative_sum(call.operand(x), axis=axis)


@lowers("cumprod", needs_an_axis=True)
def cumulative_product(call: Call, x: ty.Tensor, axis: int) -> ty.Tensor:
    return ty.cumulative_prod(call.operand(x), axis=axis)


@lowers("sort sort.stable", needs_an_axis=True)
def sort(
    call: Call, x: ty.Tensor, dim: int, descending: bool, stable: bool | None = None
) -> tuple[ty.Tensor, ty.Tensor]:
    order = ty.argsort(widened(x), axis=dim, descending=descending)
    return ty.take_along_axis(x, order, axis=dim), order


@lowers("topk", needs_an_axis=True)
def topk(
    call: Call, x: ty.Tensor, count: int, axis: int, largest: bool, is_sorted: bool
) -> tuple[ty.Tensor, ty.Tensor]:
    return ty.topk(widened(x), count, axis=axis, largest=largest)
