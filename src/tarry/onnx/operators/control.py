"""Control flow, resolved on import: a branch is chosen and a loop is unrolled."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

import numpy as np

import tarry as ty
from tarry import Tensor
from tarry.onnx.graph import Port
from tarry.onnx.interpreter import Scope, Subgraph
from tarry.onnx.table import operator
from tarry.onnx.values import Known, Operand, Unsupported, Value, dtype_of, tensor_of

MAX_ITERATIONS = 1024

Thing = TypeVar("Thing")


@operator("If", 1, 25)
def if_(
    condition: Operand, /, *, then_branch: Subgraph, else_branch: Subgraph, scope: Scope
) -> tuple[Value, ...]:
    return tuple((then_branch if scope.decide(condition, "a condition") else else_branch)())


@operator("Loop", 1, 25)
def loop(
    count: Operand | None,
    condition: Operand | None,
    /,
    *initial: Value,
    body: Subgraph,
    scope: Scope,
) -> tuple[Value, ...]:
    limit = None if count is None else int(scope.decide(count, "a trip count"))
    going = Known(True) if condition is None else condition
    carried, steps = list(initial), list[list[Value]]()
    while limit is None or len(steps) < limit:
        # Without a condition among the inputs, the one that the body gives is ignored.
        if condition is not None and not scope.decide(going, "a condition"):
            break
        _check_length(len(steps) + 1)
        results = body(Known(np.int64(len(steps))), going, *carried)
        going, carried = _operand(results[0]), results[1 : 1 + len(initial)]
        steps.append(results[1 + len(initial) :])
    ports = body.graph.outputs[1 + len(initial) :]
    return *carried, *(_stacked([step[k] for step in steps], port) for k, port in enumerate(ports))


@operator("Scan", 9, 25)
def scan(
    *inputs: Operand,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: list[int] | None = None,
    scan_input_directions: list[int] | None = None,
    scan_output_axes: list[int] | None = None,
    scan_output_directions: list[int] | None = None,
) -> tuple[Value, ...]:
    if not 0 < num_scan_inputs <= len(inputs):
        raise ty.ModelError(f"it has {len(inputs)} inputs, and scans {num_scan_inputs} of them")
    states = len(inputs) - num_scan_inputs
    scanned = []
    for x, axis, is_backwards in _each(inputs[states:], scan_input_axes, scan_input_directions):
        moved = ty.moveaxis(tensor_of(x), axis, 0)
        scanned.append(moved[::-1] if is_backwards else moved)
    lengths = [int(x.shape[0]) for x in scanned]
    if len(set(lengths)) > 1:
        raise ty.ShapeError(f"the inputs that it scans differ in length: {lengths}")
    _check_length(lengths[0])
    carried, steps = list[Value](inputs[:states]), []
    for position in range(lengths[0]):
        results = body(*carried, *(x[position] for x in scanned))
        carried = results[:states]
        steps.append(results[states:])
    ports = _each(body.graph.outputs[states:], scan_output_axes, scan_output_directions)
    for k, (port, axis, is_backwards) in enumerate(ports):
        parts = [step[k] for step in (reversed(steps) if is_backwards else steps)]
        carried.append(_stacked(parts, port, axis))
    return tuple(carried)


@operator("SequenceMap", 17, 17)
def sequence_map(sequence: list[Operand], /, *others: Value, body: Subgraph) -> tuple[Value, ...]:
    columns = [each if isinstance(each, list) else [each] * len(sequence) for each in others]
    steps = [body(*inputs) for inputs in zip(sequence, *columns, strict=True)]
    return tuple([_operand(step[k]) for step in steps] for k in range(len(body.graph.outputs)))


def _each(
    things: Sequence[Thing], axes: list[int] | None, directions: list[int] | None
) -> list[tuple[Thing, int, int]]:
    zeros = [0] * len(things)
    return list(zip(things, axes or zeros, directions or zeros, strict=True))


def _check_length(iterations: int) -> None:
    if iterations > MAX_ITERATIONS:
        raise Unsupported(f"more than {MAX_ITERATIONS:,} iterations")


def _operand(value: Value) -> Operand:
    if not isinstance(value, Operand):
        raise ty.ModelError("its subgraph gives something other than a tensor where one is needed")
    return value


def _stacked(parts: Sequence[Value], port: Port, axis: int = 0) -> Tensor:
    if parts:
        return ty.stack([tensor_of(_operand(each)) for each in parts], axis=axis)
    sizes = [size for size in port.shape or () if isinstance(size, int)]
    if port.shape is None or len(sizes) < len(port.shape) or not port.code:
        raise Unsupported(f"no iterations, and no declared shape for {port.name!r}")
    return ty.moveaxis(ty.zeros((0, *sizes), dtype=dtype_of(port.code)), 0, axis)
