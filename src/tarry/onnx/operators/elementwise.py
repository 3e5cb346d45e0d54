"""Arithmetic, comparisons, logic and the elementary functions."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Literal

import tarry as ty
from tarry import Tensor
from tarry.onnx.operators.common import converted, is_float, widened
from tarry.onnx.table import operator
from tarry.onnx.values import Known, Operand, tensor_of

# Operators that mean just what one of Tarry's functions does, with their first and last versions.
_Rows = dict[str, tuple[int, int, Callable[..., Tensor]]]
_UNARY: _Rows = {
    "Abs": (6, 13, ty.abs),
    "Acos": (7, 22, ty.acos),
    "Acosh": (9, 22, ty.acosh),
    "Asin": (7, 22, ty.asin),
    "Asinh": (9, 22, ty.asinh),
    "Atan": (7, 22, ty.atan),
    "Atanh": (9, 22, ty.atanh),
    "BitwiseNot": (18, 18, ty.bitwise_invert),
    "Ceil": (6, 13, ty.ceil),
    "Cos": (7, 22, ty.cos),
    "Cosh": (9, 22, ty.cosh),
    "Exp": (6, 13, ty.exp),
    "Expm1": (29, 29, ty.expm1),
    "Floor": (6, 13, ty.floor),
    "IsNaN": (9, 20, ty.isnan),
    "Log": (6, 13, ty.log),
    "Log1p": (29, 29, ty.log1p),
    "Neg": (6, 13, ty.negative),
    "Not": (1, 1, ty.logical_not),
    "Reciprocal": (6, 13, ty.reciprocal),
    "Relu": (6, 14, ty.relu),
    "Round": (11, 22, ty.round),
    "Sigmoid": (6, 13, ty.sigmoid),
    "Sign": (9, 13, ty.sign),
    "Sin": (7, 22, ty.sin),
    "Sinh": (9, 22, ty.sinh),
    "Sqrt": (6, 13, ty.sqrt),
    "Tan": (7, 22, ty.tan),
    "Tanh": (6, 13, ty.tanh),
}
_BINARY: _Rows = {
    "Add": (7, 14, ty.add),
    "And": (7, 7, ty.logical_and),
    "BitwiseAnd": (18, 18, ty.bitwise_and),
    "BitwiseOr": (18, 18, ty.bitwise_or),
    "BitwiseXor": (18, 18, ty.bitwise_xor),
    "Equal": (7, 19, ty.equal),
    "Greater": (7, 13, ty.greater),
    "GreaterOrEqual": (12, 16, ty.greater_equal),
    "Less": (7, 13, ty.less),
    "LessOrEqual": (12, 16, ty.less_equal),
    "Mul": (7, 14, ty.multiply),
    "Or": (7, 7, ty.logical_or),
    "Sub": (7, 14, ty.subtract),
    "Xor": (7, 7, ty.logical_xor),
}
_VARIADIC: _Rows = {"Max": (8, 13, ty.maximum), "Min": (8, 13, ty.minimum), "Sum": (8, 13, ty.add)}


def _unary(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def convert(x: Tensor, /) -> Tensor:
        return function(x)

    return convert


def _binary(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def convert(a: Tensor, b: Tensor, /) -> Tensor:
        return function(a, b)

    return convert


def _variadic(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def convert(first: Tensor, /, *others: Tensor) -> Tensor:
        return functools.reduce(function, others, first)

    return convert


for _rows, _converter in ((_UNARY, _unary), (_BINARY, _binary), (_VARIADIC, _variadic)):
    for _name, (_first, _last, _function) in _rows.items():
        operator(_name, _first, _last)(_converter(_function))


@operator("Mean", 8, 13)
def mean(first: Tensor, /, *others: Tensor) -> Tensor:
    total = functools.reduce(ty.add, map(widened, others), widened(first))
    return converted(total / (1 + len(others)), first.dtype)


@operator("Erf", 9, 13)
def erf(x: Tensor, /) -> Tensor:
    return converted(ty.erf(x), x.dtype)


def _rounds_away(a: Tensor, b: Tensor) -> Tensor:
    """Where rounding the quotient of integers down takes it away from zero."""
    return (a % b != 0) & ((a < 0) != (b < 0))


@operator("Div", 7, 14)
def divide(a: Tensor, b: Tensor, /) -> Tensor:
    if is_float(a):
        return a / b
    return a // b + converted(_rounds_away(a, b), a.dtype)


@operator("Mod", 10, 28)
def modulo(a: Tensor, b: Tensor, /, *, fmod: Literal[0, 1] = 0) -> Tensor:
    if not fmod:
        return a % b
    if is_float(a):
        return ty.copysign(abs(a) % abs(b), a)
    return ty.where(_rounds_away(a, b), a % b - b, a % b)


def _small_number(value: Operand) -> float | None:
    """The only element of a constant, if a float32 can tell whether it is odd."""
    if not (isinstance(value, Known) and value.is_constant and value.array.size == 1):
        return None
    number: float = value.numbers()[0]
    return number if abs(number) <= 1 << 24 else None


@operator("Pow", 7, 15)
def power(x: Tensor, exponent: Operand, /) -> Tensor:
    """The result has the dtype of the base, whatever that of the exponent."""
    if is_float(x) and exponent.ndim <= x.ndim and (number := _small_number(exponent)) is not None:
        # As a number, it lets a square be a multiplication.
        return converted(widened(x) ** number, x.dtype)
    y = tensor_of(exponent)
    if is_float(x) and is_float(y):
        return converted(widened(x) ** widened(y), x.dtype)
    dtype = ty.float64 if is_float(x) or is_float(y) else ty.int64
    return converted(converted(x, dtype) ** converted(y, dtype), x.dtype)


@operator("BitShift", 11, 28)
def shift(x: Tensor, y: Tensor, /, *, direction: Literal["LEFT", "RIGHT"]) -> Tensor:
    return x << y if direction == "LEFT" else x >> y


@operator("IsInf", 10, 20)
def is_infinite(x: Tensor, /, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    x = widened(x)
    return ty.isinf(x) & ty.where(x < 0, bool(detect_negative), bool(detect_positive))


@operator("Where", 9, 16)
def where(condition: Tensor, x: Tensor, y: Tensor, /) -> Tensor:
    return ty.where(condition, x, y)


@operator("Clip", 11, 13)
def clip(x: Tensor, low: Tensor | None = None, high: Tensor | None = None, /) -> Tensor:
    """Where the limits cross, the upper one wins."""
    if low is not None:
        x = ty.maximum(x, ty.reshape(low, ()))
    return x if high is None else ty.minimum(x, ty.reshape(high, ()))
