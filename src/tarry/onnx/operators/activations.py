"""Activation functions, softmax and dropout."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Literal

import tarry as ty
from tarry import Tensor
from tarry.onnx.operators.common import axis_of, converted, positions, widened
from tarry.onnx.table import operator
from tarry.onnx.values import Unsupported


@operator("LeakyRelu", 6, 16)
def leaky_relu(x: Tensor, /, *, alpha: float = 0.01) -> Tensor:
    return ty.where(x < 0, x * alpha, x)


@operator("PRelu", 7, 16)
def parametric_relu(x: Tensor, slope: Tensor, /) -> Tensor:
    return ty.where(x < 0, x * slope, x)


@operator("ThresholdedRelu", 10, 22)
def thresholded_relu(x: Tensor, /, *, alpha: float = 1.0) -> Tensor:
    return ty.where(x > alpha, x, 0)


@operator("Elu", 6, 22)
def elu(x: Tensor, /, *, alpha: float = 1.0) -> Tensor:
    return ty.where(x < 0, converted(alpha * ty.expm1(widened(x)), x.dtype), x)


@operator("Selu", 6, 22)
def selu(
    x: Tensor, /, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323
) -> Tensor:
    return converted(gamma * elu(widened(x), alpha=alpha), x.dtype)


@operator("Celu", 12, 28)
def celu(x: Tensor, /, *, alpha: float = 1.0) -> Tensor:
    return ty.where(x < 0, converted(alpha * ty.expm1(widened(x) / alpha), x.dtype), x)


@operator("HardSigmoid", 6, 22)
def hard_sigmoid(x: Tensor, /, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return converted(ty.clip(widened(x) * alpha + beta, 0, 1), x.dtype)


@operator("HardSwish", 14, 22)
def hard_swish(x: Tensor, /) -> Tensor:
    return converted(x * hard_sigmoid(widened(x), alpha=1 / 6), x.dtype)


@operator("Softplus", 1, 22)
def softplus(x: Tensor, /) -> Tensor:
    return ty.logaddexp(x, 0.0)


@operator("Softsign", 1, 22)
def softsign(x: Tensor, /) -> Tensor:
    return converted(x / (1 + abs(widened(x))), x.dtype)


@operator("Mish", 18, 22)
def mish(x: Tensor, /) -> Tensor:
    return converted(x * ty.tanh(softplus(widened(x))), x.dtype)


@operator("Swish", 24, 24)
def swish(x: Tensor, /, *, alpha: float = 1.0) -> Tensor:
    return ty.silu(x) if alpha == 1 else converted(x * ty.sigmoid(widened(x) * alpha), x.dtype)


@operator("SwiGLU", 28, 28)
def swish_gate(gate: Tensor, x: Tensor, /, *, alpha: float = 1.0) -> Tensor:
    return swish(gate, alpha=alpha) * x


@operator("Gelu", 20, 20)
def gelu(x: Tensor, /, *, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    if approximate == "none":
        return ty.gelu(x)
    # As a sigmoid, the tail keeps the digits that `1 + tanh` cancels.
    wide = widened(x)
    curve = ty.sigmoid((wide + wide * wide * wide * 0.044715) * math.sqrt(8 / math.pi))
    return converted(wide * curve, x.dtype)


@operator("GeGLU", 29, 29)
def gelu_gate(
    gate: Tensor, x: Tensor, /, *, approximate: Literal["none", "tanh"] = "none"
) -> Tensor:
    return gelu(gate, approximate=approximate) * x


@operator("Shrink", 9, 9)
def shrink(x: Tensor, /, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    return converted(ty.where(x < -lambd, x + bias, ty.where(x > lambd, x - bias, 0)), x.dtype)


def log_softmax(x: Tensor, axis: int) -> Tensor:
    """The peak's own 1 is left out of the sum, so a probability near 1 keeps its tiny logarithm."""
    if x.shape[axis] == 0:
        return x
    shifted = widened(x) - ty.max(x, axis=axis, keepdims=True)
    peaks = converted(shifted == 0, shifted.dtype)
    ties = ty.sum(peaks, axis=axis, keepdims=True) - 1
    others = ty.sum(ty.exp(shifted) - peaks, axis=axis, keepdims=True)
    return converted(shifted - ty.log1p(others + ties), x.dtype)


def _hardmax(x: Tensor, axis: int) -> Tensor:
    if x.shape[axis] == 0:
        return x
    best = ty.argmax(x, axis=axis, keepdims=True)
    return converted(positions(x.shape[axis], axis, x.ndim) == best, x.dtype)


def _enter_normaliser(name: str, function: Callable[[Tensor, int], Tensor]) -> None:
    @operator(name, 1, 11)
    def over_the_rest(x: Tensor, /, *, axis: int = 1) -> Tensor:
        """Before opset 13, every axis from `axis` on is part of the row."""
        axis = axis_of(axis, x.ndim)
        rows = ty.reshape(x, (*x.shape[:axis], math.prod(x.shape[axis:])))
        return ty.reshape(function(rows, axis), x.shape)

    @operator(name, 13, 13)
    def over_one_axis(x: Tensor, /, *, axis: int = -1) -> Tensor:
        return function(x, axis_of(axis, x.ndim))


_enter_normaliser("Softmax", ty.softmax)
_enter_normaliser("LogSoftmax", log_softmax)
_enter_normaliser("Hardmax", _hardmax)


@operator("Dropout", 10, 10)
def dropout_10(x: Tensor, /, *, ratio: float = 0.5) -> tuple[Tensor, Tensor]:
    return dropout(x)


@operator("Dropout", 12, 22)
def dropout(
    x: Tensor, ratio: float | None = None, is_training: int | None = None, /, *, seed: int = 0
) -> tuple[Tensor, Tensor]:
    if is_training and ratio != 0:
        raise Unsupported("training_mode=True, which is random")
    return x, ty.ones_like(x, dtype=ty.bool)
