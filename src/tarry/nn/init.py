"""Initialisers with PyTorch's names. Each fills a tensor in place from `ty.random`, and returns it.

For a constant, write `x[...] = value`.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Literal

import tarry as ty
from tarry.nn import advice

__all__ = [
    "calculate_gain",
    "kaiming_normal_",
    "kaiming_uniform_",
    "normal_",
    "uniform_",
    "xavier_normal_",
    "xavier_uniform_",
]

_GAINS = {"linear": 1.0, "sigmoid": 1.0, "tanh": 5 / 3, "relu": math.sqrt(2), "selu": 0.75}
_GAINS |= {f"conv{kind}{rank}d": 1.0 for kind in ("", "_transpose") for rank in (1, 2, 3)}


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor on a weight's deviation that makes up for the activation after it.

    `param` is the slope of "leaky_relu".

    >>> from tarry import nn
    >>> nn.init.calculate_gain("leaky_relu", 1.0)
    1.0
    """
    if isinstance(param, str):
        raise ty.ArgumentError(f"the slope is a number: write nonlinearity={param!r}")
    if nonlinearity == "leaky_relu":
        return math.sqrt(2 / (1 + (0.01 if param is None else param) ** 2))
    if nonlinearity not in _GAINS:
        raise ty.ArgumentError(
            f"the nonlinearity is one of leaky_relu, {', '.join(_GAINS)}, not {nonlinearity!r}"
        )
    return _GAINS[nonlinearity]


def uniform_(x: ty.Tensor, /, a: float = 0.0, b: float = 1.0) -> ty.Tensor:
    """Values spread evenly from `a` up to `b`.

    >>> from tarry import nn
    >>> bool(ty.all(nn.init.uniform_(ty.zeros(4), 2, 3) >= 2))
    True
    """
    _check(x)
    x[...] = ty.random.uniform(a, b, x.shape, dtype=x.dtype, device=x.device)
    return x


def normal_(x: ty.Tensor, /, mean: float = 0.0, std: float = 1.0) -> ty.Tensor:
    """Normal values.

    >>> from tarry import nn
    >>> round(nn.init.normal_(ty.zeros(1000), mean=5, std=0.1).mean().item())
    5
    """
    _check(x)
    x[...] = ty.random.normal(mean, std, x.shape, dtype=x.dtype, device=x.device)
    return x


def xavier_uniform_(x: ty.Tensor, /, gain: float = 1.0) -> ty.Tensor:
    """Uniform values with a deviation of `gain * sqrt(2 / (fan_in + fan_out))`.

    >>> from tarry import nn
    >>> round(nn.init.xavier_uniform_(ty.zeros((100, 100))).std().item(), 2)
    0.1
    """
    return _uniform_with(x, _xavier(x, gain))


def xavier_normal_(x: ty.Tensor, /, gain: float = 1.0) -> ty.Tensor:
    """Normal values with the deviation of `xavier_uniform_`.

    >>> from tarry import nn
    >>> round(nn.init.xavier_normal_(ty.zeros((100, 100))).std().item(), 2)
    0.1
    """
    return normal_(x, std=_xavier(x, gain))


def kaiming_uniform_(
    x: ty.Tensor,
    /,
    a: float = 0.0,
    mode: Literal["fan_in", "fan_out"] = "fan_in",
    nonlinearity: str = "leaky_relu",
) -> ty.Tensor:
    """Uniform values with a deviation of `calculate_gain(nonlinearity, a) / sqrt(fan)`.

    >>> from tarry import nn
    >>> round(nn.init.kaiming_uniform_(ty.zeros((100, 200))).std().item(), 2)
    0.1
    """
    return _uniform_with(x, _kaiming(x, a, mode, nonlinearity))


def kaiming_normal_(
    x: ty.Tensor,
    /,
    a: float = 0.0,
    mode: Literal["fan_in", "fan_out"] = "fan_in",
    nonlinearity: str = "leaky_relu",
) -> ty.Tensor:
    """Normal values with the deviation of `kaiming_uniform_`.

    >>> from tarry import nn
    >>> round(nn.init.kaiming_normal_(ty.zeros((200, 100)), mode="fan_out").std().item(), 2)
    0.1
    """
    return normal_(x, std=_kaiming(x, a, mode, nonlinearity))


def _check(x: ty.Tensor) -> None:
    if not isinstance(x, ty.Tensor):
        raise ty.DTypeError(
            f"an initialiser fills a tensor, such as layer.weight, not a {type(x).__name__}"
        )


def _uniform_with(x: ty.Tensor, deviation: float) -> ty.Tensor:
    bound = math.sqrt(3) * deviation
    return uniform_(x, -bound, bound)


def _fans(x: ty.Tensor) -> dict[str, int]:
    """How many inputs each output has, and the reverse, for `(out, in, *window)`."""
    _check(x)
    if x.ndim < 2:
        raise ty.ShapeError(
            f"this initialiser takes a weight of shape (out, in, *window), not {x.shape}"
        )
    window = math.prod(x.shape[2:])
    return {"fan_in": x.shape[1] * window, "fan_out": x.shape[0] * window}


def _xavier(x: ty.Tensor, gain: float) -> float:
    if isinstance(gain, str):
        raise ty.ArgumentError(f"gain is a number: write nn.init.calculate_gain({gain!r})")
    return gain * math.sqrt(2 / max(sum(_fans(x).values()), 1))


def _kaiming(x: ty.Tensor, slope: float, mode: str, nonlinearity: str) -> float:
    fans = _fans(x)
    if mode not in fans:
        raise ty.ArgumentError(f"mode is 'fan_in' or 'fan_out', not {mode!r}")
    return calculate_gain(nonlinearity, slope) / math.sqrt(max(fans[mode], 1))


if not TYPE_CHECKING:
    __getattr__ = advice.for_missing_names(__name__, advice.INITIALISERS)
