"""Arithmetic, comparisons and activations."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tarry as ty
from tarry.torch_backend.table import (
    DTYPES,
    PLAIN,
    Call,
    cast,
    is_float,
    lowers,
    number,
    wide,
    widened,
)


def _operands(call: Call, *given: Any) -> list[Any]:
    operands = [call.operand(x) for x in given]
    if not any(isinstance(x, ty.Tensor) for x in operands):
        operands[0] = cast(operands[0], wide(call.dtype))
    return operands


def _arithmetic(names: str, function: Callable[..., ty.Tensor]) -> None:
    lowers(names)(lambda call, *given: function(*_operands(call, *given)))


def _scaling(names: str, function: Callable[..., ty.Tensor]) -> None:
    lowers(names)(lambda call, x, y: function(widened(call.tensor(x)), call.factor(y)))


def _exact(names: str, function: Callable[..., ty.Tensor]) -> None:
    """For what depends on the width of the dtype."""
    lowers(names)(lambda call, *given: function(*map(call.tensor, given)))


def _comparison(name: str, function: Callable[..., ty.Tensor]) -> None:
    @lowers(f"{name}.Tensor {name}.Scalar")
    def compare(call: Call, x: ty.Tensor, y: Any) -> ty.Tensor:
        dtype = ty.result_type(x, y)
        x, y = cast(x, dtype), cast(y, dtype)
        return function(cast(x, wide(dtype)), cast(y, wide(dtype)))


def _logical(name: str) -> None:
    lowers(name)(lambda call, *given: getattr(ty, name)(*[cast(x, ty.bool) for x in given]))


for _name in (
    *("abs", "acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "ceil", "cos", "cosh"),
    *("erf", "exp", "expm1", "floor", "hypot", "log", "log10", "log1p", "log2", "logaddexp"),
    *("maximum", "minimum", "reciprocal", "relu", "round", "rsqrt", "sigmoid", "silu", "sin"),
    *("sinh", "sqrt", "tan", "tanh", "trunc"),
):
    _arithmetic(_name, getattr(ty, _name))
_arithmetic("neg", ty.negative)
_scaling("mul.Tensor mul.Scalar", ty.multiply)
_scaling("div.Tensor div.Scalar true_divide.Tensor true_divide.Scalar", ty.divide)
_arithmetic("copysign.Tensor copysign.Scalar", ty.copysign)
_arithmetic("exp2", lambda x: ty.pow(2.0, x))
_arithmetic("sign", lambda x: ty.where(x != x, 0, ty.sign(x)))
_arithmetic("fmax", lambda x, y: ty.where((x >= y) | (y != y), x, y))
_arithmetic("fmin", lambda x, y: ty.where((x <= y) | (y != y), x, y))

_exact("nextafter", ty.nextafter)
_exact("bitwise_not", ty.bitwise_invert)
for _name in ("and", "or", "xor", "left_shift", "right_shift"):
    for _form in ("Tensor", "Tensor_Scalar" if "shift" in _name else "Scalar", "Scalar_Tensor"):
        _exact(f"bitwise_{_name}.{_form}", getattr(ty, f"bitwise_{_name}"))
_exact("__lshift__.Tensor __lshift__.Scalar", ty.bitwise_left_shift)
_exact("__rshift__.Tensor __rshift__.Scalar", ty.bitwise_right_shift)

_comparison("eq", ty.equal)
_comparison("ne", ty.not_equal)
_comparison("lt", ty.less)
_comparison("le", ty.less_equal)
_comparison("gt", ty.greater)
_comparison("ge", ty.greater_equal)
for _name in ("logical_and", "logical_or", "logical_xor", "logical_not"):
    _logical(_name)


@lowers("isnan")
def isnan(call: Call, x: ty.Tensor) -> ty.Tensor:
    return x != x


@lowers("isinf")
def isinf(call: Call, x: ty.Tensor) -> ty.Tensor:
    return ty.isinf(x) if is_float(x.dtype) else ty.zeros(x.shape, ty.bool)


@lowers("signbit")
def signbit(call: Call, x: ty.Tensor) -> ty.Tensor:
    return ty.signbit(x) if is_float(x.dtype) else cast(x, wide(x.dtype)) < 0


def scaled(call: Call, x: Any, factor: Any) -> Any:
    """Both are already promoted."""
    return x if type(factor) in PLAIN and factor == 1 else cast(x, wide(call.dtype)) * factor


@lowers("add.Tensor add.Scalar")
def add(call: Call, x: Any, y: Any, alpha: Any) -> ty.Tensor:
    x, y = _operands(call, x, y)
    return ty.add(x, scaled(call, y, call.operand(alpha)))


@lowers("sub.Tensor sub.Scalar")
def subtract(call: Call, x: Any, y: Any, alpha: Any) -> ty.Tensor:
    x, y = _operands(call, x, y)
    return ty.subtract(x, scaled(call, y, call.operand(alpha)))


def _dividing(call: Call, x: Any, y: Any) -> tuple[ty.Tensor, ty.Tensor]:
    """Both as tensors, given a promoted `y`. PyTorch refuses to divide an integer by zero."""
    is_safe = is_float(call.dtype) or (type(y) is int and y != 0)
    x, y = widened(call.tensor(x)), cast(y, wide(call.dtype))
    if not is_safe:
        call.refuse(ty.broadcast_arrays(x, y)[1] == 0)
    return x, y


@lowers("div.Tensor_mode div.Scalar_mode floor_divide floor_divide.Scalar")
def divide(call: Call, x: Any, y: Any, rounding_mode: str | None = "floor") -> ty.Tensor:
    x, y = _dividing(call, x, call.factor(y))
    if rounding_mode is None:
        return ty.divide(x, y)
    if not is_float(call.dtype):
        return ty.floor_divide(x if rounding_mode == "floor" else x - _truncated_remainder(x, y), y)
    if rounding_mode == "trunc":
        return ty.trunc(call.tensor(x / y))
    # At infinities PyTorch follows Python, and Tarry the array API standard.
    is_just_below = ty.isinf(y) & (x != 0) & (x == x) & ((x < 0) != (y < 0))
    floored = ty.where(is_just_below, -1, ty.floor_divide(x, y))
    return ty.where(ty.isinf(x) & (y != 0), ty.nan, floored)


@lowers("remainder.Tensor remainder.Scalar remainder.Scalar_Tensor")
def remainder(call: Call, x: Any, y: Any) -> ty.Tensor:
    return ty.remainder(*_dividing(call, x, call.operand(y)))


@lowers("fmod.Tensor fmod.Scalar")
def fmod(call: Call, x: Any, y: Any) -> ty.Tensor:
    return _truncated_remainder(*_dividing(call, x, call.operand(y)))


def _truncated_remainder(x: ty.Tensor, y: ty.Tensor) -> ty.Tensor:
    if is_float(x.dtype):
        return ty.copysign(ty.remainder(ty.abs(x), ty.abs(y)), x)
    rest = ty.remainder(x, y)
    return ty.where((rest != 0) & ((x < 0) != (y < 0)), rest - y, rest)


# PyTorch computes these powers by formulas, which differ from `pow` at infinities and zeros.
_POWERS: dict[float, Callable[[ty.Tensor], ty.Tensor]] = {
    0.5: ty.sqrt,
    -0.5: ty.rsqrt,
    -2: lambda x: 1 / (x * x),
}


@lowers("pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar")
def power(call: Call, x: Any, y: Any) -> ty.Tensor:
    if not is_float(call.dtype) and not isinstance(y, ty.Tensor) and y < 0:
        call.refuse(ty.asarray(True))
        return call.tensor(x)
    x, y = _operands(call, x, y)
    return _POWERS[y](x) if type(y) is float and y in _POWERS else ty.pow(x, y)


@lowers("round.decimals")
def round_to(call: Call, x: ty.Tensor, decimals: int) -> ty.Tensor:
    x, unit = call.operand(x), 10.0 ** abs(decimals)
    return ty.round(x * unit) / unit if decimals >= 0 else ty.round(x / unit) * unit


def _has_limits_in_range(x: Any, *limits: Any) -> bool:
    """PyTorch refuses some integers that the dtype cannot hold, and wraps others."""
    dtype = DTYPES[x.dtype]
    if not ty.isdtype(dtype, "integral"):
        return True
    return all(number(each, dtype) == each for each in limits if type(each) is int)


@lowers("clamp clamp.Tensor hardtanh", accepts=_has_limits_in_range)
def clamp(call: Call, x: ty.Tensor, low: Any, high: Any) -> ty.Tensor:
    x = call.operand(x)
    for limit, bounded in (low, ty.maximum), (high, ty.minimum):
        if limit is not None:
            x = bounded(x, call.operand(limit))
    return x


@lowers("where.self")
def where(call: Call, condition: ty.Tensor, x: Any, y: Any) -> ty.Tensor:
    return ty.where(cast(condition, ty.bool), call.tensor(x), call.tensor(y))


@lowers("masked_fill.Scalar masked_fill.Tensor")
def masked_fill(call: Call, x: ty.Tensor, mask: ty.Tensor, value: Any) -> ty.Tensor:
    return ty.where(mask, call.tensor(value), x)


@lowers("gelu")
def gelu(call: Call, x: ty.Tensor, approximate: Any) -> ty.Tensor:
    return ty.gelu(x, approximate)


@lowers("leaky_relu")
def leaky_relu(call: Call, x: ty.Tensor, slope: float) -> ty.Tensor:
    x = call.operand(x)
    return ty.where(x > 0, x, x * number(slope, x.dtype))


@lowers("elu")
def elu(call: Call, x: ty.Tensor, alpha: float, scale: float, input_scale: float) -> ty.Tensor:
    x = call.operand(x)
    return ty.where(x > 0, x * scale, ty.expm1(x * input_scale) * (alpha * scale))


@lowers("_assert_async _assert_async.msg")
def assert_true(call: Call, x: ty.Tensor, message: str = "") -> None:
    call.refuse(~cast(x, ty.bool))
