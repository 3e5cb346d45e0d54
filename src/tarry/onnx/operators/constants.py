"""Operators that compute nothing: their results are known on import, or are their inputs."""

from __future__ import annotations

import math

import numpy as np
from onnx import TensorProto

import tarry as ty
from tarry.onnx.interpreter import Scope
from tarry.onnx.table import operator
from tarry.onnx.values import Known, Operand, Value


@operator("Constant", 1, 25)
def constant(
    *,
    value: Known | None = None,
    sparse_value: Known | None = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
    value_int: int | None = None,
    value_ints: list[int] | None = None,
    value_string: str | None = None,
    value_strings: list[str] | None = None,
) -> Known:
    given = [each for each in (value, sparse_value) if each is not None]
    for forms, dtype, code in (
        ((value_float, value_floats), np.float32, TensorProto.FLOAT),
        ((value_int, value_ints), np.int64, TensorProto.INT64),
        ((value_string, value_strings), object, TensorProto.STRING),
    ):
        given += [Known(np.array(each, dtype), code) for each in forms if each is not None]
    if len(given) != 1:
        raise ty.ModelError(f"it needs one attribute that gives its value, and has {len(given)}")
    return given[0]


@operator("Identity", 1, 25)
def identity(x: Value, /) -> Value:
    return x


@operator("Shape", 1, 25)
def shape(x: Operand, /, *, start: int = 0, end: int | None = None, scope: Scope) -> Known:
    sizes = scope.sizes_of(x)[start:end]
    return Known.of(sizes, (len(sizes),))


@operator("Size", 1, 25)
def size(x: Operand, /, *, scope: Scope) -> Known:
    return Known.of([math.prod(scope.sizes_of(x))], ())
