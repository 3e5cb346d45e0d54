"""Sequences and optionals. Their lengths are known on import, so they are lists and None."""

from __future__ import annotations

import itertools

import numpy as np

import tarry as ty
from tarry import Tensor
from tarry.onnx.graph import Port
from tarry.onnx.table import operator
from tarry.onnx.values import Known, Operand, Unsupported, Value, tensor_of

MAX_LENGTH = 4096


def _position(position: int, length: int, last: int) -> int:
    if not -length <= position <= last:
        raise ty.IndexingError(f"position {position} is out of range for a sequence of {length}")
    return int(position + length if position < 0 else position)


@operator("SequenceEmpty", 11, 11)
def sequence_empty(*, dtype: int = 1) -> list[Operand]:
    return []


@operator("SequenceConstruct", 11, 11)
def sequence_construct(*parts: Operand) -> list[Operand]:
    return list(parts)


@operator("SequenceLength", 11, 11)
def sequence_length(sequence: list[Operand], /) -> Known:
    return Known(np.int64(len(sequence)))


@operator("SequenceAt", 11, 11)
def sequence_at(sequence: list[Operand], position: int, /) -> Operand:
    return sequence[_position(position, len(sequence), len(sequence) - 1)]


@operator("SequenceInsert", 11, 11)
def sequence_insert(
    sequence: list[Operand], x: Operand, position: int | None = None, /
) -> list[Operand]:
    length = len(sequence)
    place = length if position is None else _position(position, length, length)
    return [*sequence[:place], x, *sequence[place:]]


@operator("SequenceErase", 11, 11)
def sequence_erase(sequence: list[Operand], position: int | None = None, /) -> list[Operand]:
    place = _position(-1 if position is None else position, len(sequence), len(sequence) - 1)
    return [*sequence[:place], *sequence[place + 1 :]]


@operator("ConcatFromSequence", 11, 11)
def concat_from_sequence(sequence: list[Operand], /, *, axis: int, new_axis: int = 0) -> Tensor:
    return (ty.stack if new_axis else ty.concat)(list(map(tensor_of, sequence)), axis=axis)


@operator("SplitToSequence", 11, 24)
def split_to_sequence(
    x: Tensor, split: Known | None = None, /, *, axis: int = 0, keepdims: int = 1
) -> list[Operand]:
    moved = ty.moveaxis(x, axis, 0)
    extent = moved.shape[0]
    if split is not None and split.ndim:
        lengths = split.numbers()
        if sum(lengths) != extent or any(length < 0 for length in lengths):
            raise ty.ShapeError(f"cannot split an axis of {extent} into parts of {lengths}")
    else:
        (length,) = [1] if split is None else split.numbers()
        if length < 1:
            raise ty.ShapeError(f"cannot split an axis into parts of {length}")
        if (count := int(-(-extent // length))) > MAX_LENGTH:
            raise Unsupported(f"more than {MAX_LENGTH:,} parts")
        lengths = [min(length, extent - k * length) for k in range(count)]
    bounds = itertools.pairwise([0, *itertools.accumulate(lengths)])
    parts = [ty.moveaxis(moved[start:stop], 0, axis) for start, stop in bounds]
    return [part if keepdims or split else ty.squeeze(part, axis=axis) for part in parts]


@operator("Optional", 15, 28)
def optional(x: Value = None, /, *, type: Port | None = None) -> Value:
    return x


@operator("OptionalHasElement", 15, 28)
def optional_has_element(x: Value = None, /) -> Known:
    return Known(x is not None)


@operator("OptionalGetElement", 15, 28)
def optional_get_element(x: Value, /) -> Value:
    if x is None:
        raise ty.ArgumentError("the optional is empty")
    return x
