"""Shape arithmetic: operators on a few numbers that are known on import, and may be symbolic.

A rule gives exactly what the operator's converter would, or declines, and then the converter runs.
So faults in a node are reported in one place. A symbolic truth is a size that is 0 or 1, which
lets one program serve both answers.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

import tarry as ty
from tarry.onnx.graph import Node
from tarry.onnx.values import (
    MALFORMED,
    SMALL,
    Known,
    Operand,
    Unsupported,
    Value,
    code_of,
    dtype_of,
    is_symbolic,
)

Array = np.ndarray[Any, Any]
Rule = Callable[..., Known]

_RULES: dict[str, Rule] = {}
_DTYPES = (ty.bool, ty.int32, ty.int64, ty.float32, ty.float64)
# Up to here a float32 holds every integer.
_EXACT = 1 << 24


class _Declined(Exception):
    pass


def fold(node: Node, inputs: Sequence[Value], attributes: Mapping[str, Any]) -> Known | None:
    name = node.operator
    if name == "CastLike" and inputs and isinstance(like := inputs[-1], Operand):
        code = like.code if isinstance(like, Known) else code_of(like.dtype)
        name, inputs, attributes = "Cast", inputs[:-1], {"to": code}
    is_known = all(each is None or (isinstance(each, Known) and each.is_small) for each in inputs)
    if node.domain or name not in _RULES or not is_known:
        return None
    try:
        return _RULES[name](*inputs, **attributes)
    except ty.TraceError:
        raise
    except (_Declined, Unsupported, *MALFORMED):
        return None


def _rule(name: str) -> Callable[[Rule], Rule]:
    return lambda rule: _RULES.setdefault(name, rule)


def _require(condition: Any) -> None:
    if not condition:
        raise _Declined


def _made(numbers: Sequence[Any], shape: Sequence[int], dtype: ty.DType) -> Known:
    _require(dtype in _DTYPES)
    return Known.of([_held(each, dtype) for each in numbers], tuple(shape), dtype)


def _held(number: Any, dtype: ty.DType) -> Any:
    """A number as a dtype holds it. Whatever would wrap or overflow is left to the converter."""
    if dtype is ty.bool:
        return number if is_symbolic(number) else bool(number)
    if dtype.is_integer:
        limits = ty.iinfo(dtype)
        is_size = dtype is ty.int64 and is_symbolic(number)
        _require(is_size or limits.min <= number <= limits.max)
        return number
    if is_symbolic(number):
        _require(isinstance(number, float) or -_EXACT <= number <= _EXACT)
        return number
    # An integer must not be rounded twice, by way of a float64.
    _require(abs(number) <= (1 << 53 if isinstance(number, int) else ty.finfo(dtype).max))
    return float(np.float32(number) if dtype is ty.float32 else number)


def _moved(x: Known, move: Callable[[Array], Any]) -> Known:
    """Rearrange positions rather than elements, since NumPy would ask a symbol for its value."""
    places = np.asarray(move(np.arange(math.prod(x.shape)).reshape(x.shape)))
    _require(places.size <= SMALL)
    if x.is_constant:
        return Known(x.array.reshape(-1)[places], x.code)
    return Known.of(x.array.reshape(-1)[places.reshape(-1)].tolist(), places.shape, x.dtype)


def _integers(x: Known | Sequence[int]) -> list[int]:
    if not isinstance(x, Known):
        return list(x)
    _require(x.is_constant and x.dtype.is_integer)
    return x.numbers()


def _small_shape(shape: Known) -> list[int]:
    sizes = _integers(shape)
    _require(math.prod(max(size, 1) for size in sizes) <= SMALL)
    return sizes


@_rule("Gather")
def _gather(x: Known, indices: Known, /, *, axis: int = 0) -> Known:
    chosen = np.array(_integers(indices), np.int64).reshape(indices.shape)
    _require(x.ndim)
    return _moved(x, lambda places: places.take(chosen, axis))


@_rule("Slice")
def _slice(
    x: Known, /, starts: Known, ends: Known, axes: Known | None = None, steps: Known | None = None
) -> Known:
    firsts = _integers(starts)
    chosen = range(len(firsts)) if axes is None else _integers(axes)
    strides = [1] * len(firsts) if steps is None else _integers(steps)
    index = [slice(None)] * x.ndim
    for axis, first, end, stride in zip(chosen, firsts, _integers(ends), strides, strict=True):
        # Going backwards from before the start, ONNX takes the first element and Python none.
        index[axis] = slice(max(first, -x.shape[axis]), end, stride)
    return _moved(x, lambda places: places[tuple(index)])


@_rule("Concat")
def _concat(*parts: Known, axis: int) -> Known:
    _require(all(each.code == parts[0].code for each in parts))
    joined = np.concatenate([each.array for each in parts], axis)
    return _moved(Known(joined, parts[0].code), lambda places: places)


@_rule("Reshape")
def _reshape(x: Known, shape: Known, /, *, allowzero: int = 0) -> Known:
    sizes = [size if size or allowzero else x.shape[k] for k, size in enumerate(_integers(shape))]
    _require(min(sizes, default=0) >= -1)
    return _moved(x, lambda places: places.reshape(sizes))


@_rule("Squeeze")
def _squeeze(x: Known, /, axes: Known | list[int] | None = None) -> Known:
    chosen = None if axes is None else tuple(_integers(axes))
    _require(chosen != ())
    return _moved(x, lambda places: places.squeeze(chosen))


@_rule("Unsqueeze")
def _unsqueeze(x: Known, /, axes: Known | list[int]) -> Known:
    return _moved(x, lambda places: np.expand_dims(places, _integers(axes)))


@_rule("Transpose")
def _transpose(x: Known, /, *, perm: list[int] | None = None) -> Known:
    return _moved(x, lambda places: places.transpose(perm))


@_rule("Expand")
def _expand(x: Known, shape: Known, /) -> Known:
    whole = np.broadcast_shapes(x.shape, tuple(_small_shape(shape)))
    return _moved(x, lambda places: np.broadcast_to(places, whole))


@_rule("ConstantOfShape")
def _constant_of_shape(shape: Known, /, *, value: Known | None = None) -> Known:
    sizes, element = _small_shape(shape), value or Known(np.float32(0))
    return _moved(element, lambda places: np.broadcast_to(places.reshape(()), sizes))


@_rule("Range")
def _range(start: Known, limit: Known, delta: Known, /) -> Known:
    (first,), (end,), (step,) = map(_integers, (start, limit, delta))
    numbers = range(first, end, step)
    _require(len(numbers) <= SMALL)
    return _made(numbers, (len(numbers),), start.dtype)


@_rule("Cast")
def _cast(x: Known, /, *, to: int, **_: Any) -> Known:
    dtype, numbers = dtype_of(to), x.numbers()
    _require(x.dtype in _DTYPES)
    if dtype is ty.bool:
        return _made([1 - _equal(each, 0) for each in numbers], x.shape, dtype)
    if dtype.is_integer:
        numbers = [_truncated(each) for each in numbers]
    _require(dtype is x.dtype or not any(map(_is_fraction, numbers)))
    return _made(numbers, x.shape, dtype)


def _is_fraction(number: Any) -> bool:
    """Whether it is a symbolic quotient. That has yet to be rounded, so few rules may use it."""
    return is_symbolic(number) and isinstance(number, float)


def _truncated(number: Any) -> Any:
    if not isinstance(number, float):
        return number + 0
    return math.floor(number) if number >= 0 else math.ceil(number)


def _whole(number: Any) -> Any:
    """As an integer, for arithmetic with a size."""
    _require(not _is_fraction(number) and (isinstance(number, int) or number.is_integer()))
    return _truncated(number)


def _exactly(function: Callable[..., Any]) -> Callable[..., Any]:
    def apply(*numbers: Any) -> Any:
        return function(*map(_whole, numbers) if any(map(is_symbolic, numbers)) else numbers)

    return apply


def _less(left: Any, right: Any) -> Any:
    if is_symbolic(left) or is_symbolic(right):
        return min(max(_whole(right) - _whole(left), 0), 1)
    _require(not (math.isnan(left) or math.isnan(right)))
    return int(left < right)


def _equal(left: Any, right: Any) -> Any:
    return 1 - _less(left, right) - _less(right, left)


def _multiply(left: Any, right: Any) -> Any:
    size, factor = (left, right) if is_symbolic(left) else (right, left)
    if is_symbolic(size) and type(factor) is float and not factor.is_integer():
        above, below = factor.as_integer_ratio()
        _require(max(abs(above), below) <= 1 << 10)
        return _held(_whole(size) * above, ty.float32) / below
    return _exactly(operator.mul)(left, right)


def _quotient(left: Any, right: Any) -> Any:
    """Of integers, rounded towards zero."""
    _require(right != 0)
    if right < 0:
        left, right = -left, -right
    return max(left, 0) // right - max(-left, 0) // right


def _elementwise(
    function: Callable[..., Any], dtype: ty.DType | None, *operands: Known, skip: int = 0
) -> Known:
    own = operands[skip].dtype
    _require(own in _DTYPES and all(each.dtype is own for each in operands[skip:]))
    shape = np.broadcast_shapes(*(each.shape for each in operands))
    _require(math.prod(shape) <= SMALL)
    columns = [np.broadcast_to(each.array, shape).reshape(-1).tolist() for each in operands]
    return _made(list(map(function, *columns)), shape, dtype or own)


@_rule("Div")
def _divide(left: Known, right: Known, /) -> Known:
    function = _quotient if left.dtype.is_integer else _exactly(operator.truediv)
    return _elementwise(function, None, left, right)


@_rule("Mod")
def _modulo(left: Known, right: Known, /, *, fmod: int = 0) -> Known:
    _require(left.dtype.is_integer)
    function = (lambda a, b: a - b * _quotient(a, b)) if fmod else operator.mod
    return _elementwise(function, None, left, right)


@_rule("Where")
def _where(condition: Known, then: Known, otherwise: Known, /) -> Known:
    def choose(truth: Any, a: Any, b: Any) -> Any:
        if is_symbolic(truth):
            return _whole(b) + truth * (_whole(a) - _whole(b))
        return a if truth else b

    _require(condition.dtype is ty.bool)
    return _elementwise(choose, None, condition, then, otherwise, skip=1)


@_rule("Clip")
def _clip(x: Known, low: Known | None = None, high: Known | None = None, /) -> Known:
    raised = x if low is None else _RULES["Max"](x, low)
    return raised if high is None else _RULES["Min"](raised, high)


def _on_integers(function: Callable[..., Any], *operands: Known) -> Known:
    _require(operands[0].dtype.is_integer)
    return _elementwise(function, None, *operands)


def _rounded(function: Callable[..., Any], number: Any) -> Any:
    return function(number) if is_symbolic(number) else math.copysign(function(number), number)


def _root(number: Any) -> float:
    _require(type(number) is float)
    return math.sqrt(number)


def _reduce(
    function: Callable[[list[Any]], Any],
    x: Known,
    /,
    axes: Known | list[int] | None = None,
    *,
    keepdims: int = 1,
) -> Known:
    _require(x.ndim == 1 and x.dtype.is_integer)
    _require(axes is None or _integers(axes) in ([0], [-1]))
    return _made([function(x.numbers())], (1,) * bool(keepdims), x.dtype)


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Add": _exactly(operator.add),
    "Sub": _exactly(operator.sub),
    "Mul": _multiply,
    "Neg": _exactly(operator.neg),
    "Abs": _exactly(abs),
    "Floor": functools.partial(_rounded, math.floor),
    "Ceil": functools.partial(_rounded, math.ceil),
    "Sqrt": _root,
}
_TRUTHS: dict[str, Callable[..., Any]] = {
    "Equal": _equal,
    "Less": _less,
    "Greater": lambda a, b: _less(b, a),
    "LessOrEqual": lambda a, b: 1 - _less(b, a),
    "GreaterOrEqual": lambda a, b: 1 - _less(a, b),
    "Not": lambda a: 1 - a,
    "And": operator.mul,
    "Or": lambda a, b: a + b - a * b,
    "Xor": lambda a, b: a + b - 2 * a * b,
}
_RULES |= {name: functools.partial(_elementwise, each, None) for name, each in _ARITHMETIC.items()}
_RULES |= {name: functools.partial(_elementwise, each, ty.bool) for name, each in _TRUTHS.items()}
# The builtins are looked up when they are called: a trace has its own, which keep sizes symbolic.
_RULES |= {
    "Min": functools.partial(_on_integers, lambda *numbers: min(numbers)),
    "Max": functools.partial(_on_integers, lambda *numbers: max(numbers)),
    "ReduceMin": functools.partial(_reduce, lambda numbers: min(numbers)),
    "ReduceMax": functools.partial(_reduce, lambda numbers: max(numbers)),
    "ReduceSum": functools.partial(_reduce, sum),
    "ReduceProd": functools.partial(_reduce, math.prod),
}
