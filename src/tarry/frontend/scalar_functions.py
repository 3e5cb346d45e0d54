"""Users' functions of single elements, mapped over tensors or folded along them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from tarry.core import promotion
from tarry.core.device import Device
from tarry.core.dtypes import ORDERED, DType, bool_, float32
from tarry.core.errors import ArgumentError, DTypeError, ShapeError
from tarry.core.sizes import Shape
from tarry.frontend import broadcasting, importing, naming, record, storage
from tarry.frontend.arguments import Axes
from tarry.frontend.declaration import operation
from tarry.frontend.formulas import Term
from tarry.frontend.reductions import Rows
from tarry.frontend.tensor import Tensor
from tarry.ir import build, primitives
from tarry.ir.combiners import Combiner
from tarry.ir.literal import Literal
from tarry.ir.node import Node
from tarry.ir.primitives import CHECK_INDEX, CONSTANT, GATHER, Family
from tarry.ir.tape import Marked
from tarry.runtime.evaluate import graph_lock

is_on_stand_ins = ContextVar("is_on_stand_ins", default=False)
"""Whether a user's function of single elements is running."""


@contextmanager
def _on_stand_ins() -> Iterator[None]:
    token = is_on_stand_ins.set(True)
    try:
        with storage.paused():
            yield
    finally:
        is_on_stand_ins.reset(token)


class Formula:
    """What a function does to 0-d stand-ins, ready to be repeated in any shape."""

    def __init__(
        self, function: Callable[..., Any], dtypes: Sequence[DType], device: Device
    ) -> None:
        self._parameters = [build.parameter(-1, (), dtype) for dtype in dtypes]
        with _on_stand_ins():
            returned = function(*[record.result(node, device) for node in self._parameters])
            self.is_single = not isinstance(returned, (tuple, list))
            results = [returned] if self.is_single else returned
            self.outputs = [self._output(each, device) for each in results]
        self.steps: list[Node] = []
        """The nodes that depend on the stand-ins, in order."""
        self.free: dict[Node, None] = {}
        """What else they use: the numbers and 0-d tensors that the function brought along."""
        with graph_lock():
            self._sort_out()

    @staticmethod
    def _output(value: Any, device: Device) -> Node:
        if not (isinstance(value, Tensor) or importing.is_number(importing.weak(value))):
            raise DTypeError(
                f"the function must return a value or a tuple of them, not {type(value).__name__}"
            )
        x = importing.as_tensor(value, device)
        if x.ndim:
            raise ShapeError(
                f"the function must return single elements, not {record.describe(x)}: pass "
                "any tensor with axes as an operand",
                origins=record.origins(("the result", x)),
            )
        return record.read(x)

    def _sort_out(self) -> None:
        # Nothing older than the stand-ins can depend on them, so history is not walked.
        oldest = self._parameters[0].serial
        seen, waiting = set(self.outputs), list(self.outputs)
        while waiting:
            node = waiting.pop()
            if node.serial > oldest:
                waiting += set(node.operands) - seen
                seen.update(node.operands)
        dependent = set(self._parameters)
        for node in sorted(seen, key=lambda each: each.serial):
            if dependent.isdisjoint(node.operands):
                continue
            is_lookup = node.primitive is GATHER and node.operands[0] not in dependent
            is_simple = node.primitive.family is Family.ELEMENTWISE or node.primitive is CHECK_INDEX
            if node.shape or not (is_simple or is_lookup):
                raise ArgumentError(
                    "the function must work on single elements, and this step of it does not",
                    source=node.source or ...,
                )
            dependent.add(node)
            self.steps.append(node)
            used = node.operands[is_lookup:]
            self.free |= dict.fromkeys(each for each in used if each not in dependent)
        self.free |= dict.fromkeys(each for each in self.outputs if each not in dependent)

    def apply(
        self, operands: Sequence[Node], shape: Shape, free: Mapping[Node, Node] | None = None
    ) -> list[Node]:
        """The results for operands of `shape`. `free` may stand other nodes in for free ones."""
        values = {node: _everywhere(node, shape) for node in self.free}
        values |= {**(free or {}), **dict(zip(self._parameters, operands))}
        for node in self.steps:
            tables = node.operands[: node.primitive is GATHER]
            others = [values[each] for each in node.operands[len(tables) :]]
            copy = values[node] = node.with_operands((*tables, *others))
            copy.shape = shape
            if type(node) is Marked and (definition := node.definition):
                inputs = [values.get(x) or _everywhere(x, shape) for x in definition.operands]
                values[node] = Marked(others[0], definition._replace(operands=tuple(inputs)))
        return [values[node] for node in self.outputs]


def _everywhere(node: Node, shape: Shape) -> Node:
    if node.primitive.family is not Family.GENERATOR:
        return build.broadcast(node, shape)
    copy = node.with_operands(())
    copy.shape = shape
    return copy


def _mapped(function: Callable[..., Any], given: Sequence[Any]) -> Any:
    operands = importing.as_operands(given)
    device = record.device_of(operands)
    if not any(isinstance(x, Tensor) for x in operands):
        raise DTypeError("an element-wise function needs a tensor among its arguments")
    tensors = [x for x in operands if isinstance(x, Tensor)]
    shape = broadcasting.common_shape([x._shape for x in tensors], "combine", operands)
    names, order = naming.unified(tensors, len(shape)), broadcasting.order_of(tensors, len(shape))

    def on_elements(*elements: Tensor) -> Any:
        supply = iter(elements)
        return function(*[next(supply) if isinstance(x, Tensor) else x for x in operands])

    formula = Formula(on_elements, [x.dtype for x in tensors], device)
    nodes = [broadcasting.read_in(x, shape, order) for x in tensors]
    nodes = formula.apply(nodes, broadcasting.reordered(shape, order))
    with storage.together():
        results = [broadcasting.restored(record.result(node, device), order) for node in nodes]
    for each in results:
        each._names = names
    return results[0] if formula.is_single else tuple(results)


def elementwise(fn: Callable[..., Any]) -> Callable[..., Any]:
    """A function of single elements, made into one of tensors that runs as one kernel.

    `fn` is called once for each call, on 0-d stand-ins, so it chooses with `ty.where` and not with
    `if`. The tensors broadcast, and numbers and keywords reach it as they are. Reading one of
    a tuple of results computes them all.

    >>> @ty.elementwise
    ... def polar(x, y):
    ...     return ty.hypot(x, y), ty.atan2(y, x)
    >>> radius, angle = polar(ty.asarray([3.0, 0.0]), 4.0)
    >>> radius.tolist()
    [5.0, 4.0]
    """
    if not callable(fn):
        raise DTypeError(f"elementwise takes a function, not {type(fn).__name__}")

    @functools.wraps(fn)
    def mapped(*operands: Any, **keywords: Any) -> Any:
        return _mapped(functools.partial(fn, **keywords), operands)

    return mapped


def _select(condition: Node, chosen: Node, otherwise: Node) -> Node:
    return build.elementwise(primitives.SELECT, condition, chosen, otherwise)


def _traced_combiner(
    combine: Callable[..., Any], dtypes: Sequence[DType], is_single: bool, device: Device
) -> Formula:
    count = len(dtypes)

    def on_elements(*both: Tensor) -> Any:
        returned = combine(*both) if is_single else combine(both[:count], both[count:])
        results = list(returned) if isinstance(returned, (tuple, list)) else [returned]
        if len(results) != count:
            raise ArgumentError(f"combine returned {len(results)} values for {count} accumulators")
        return [
            record.result(_accumulator(each, dtype, "combine's result"), device)
            for each, dtype in zip(results, dtypes)
        ]

    formula = Formula(on_elements, [*dtypes, *dtypes], device)
    for node in (*formula.steps, *formula.free):
        if node.primitive in (GATHER, CHECK_INDEX) and node not in formula.free:
            raise ArgumentError("combine cannot index a tensor: look the values up beforehand")
        if node.dtype not in ORDERED or node.dtype.is_packed:
            raise DTypeError(f"combine cannot work in {node.dtype}")
    return formula


def _accumulator(value: Any, dtype: DType, role: str) -> Node:
    """A number or a 0-d tensor as the value of an accumulator."""
    value = importing.weak(value)
    is_tensor = isinstance(value, Tensor)
    if not (value.ndim == 0 if is_tensor else importing.is_number(value)):
        shown = record.describe(value) if is_tensor else type(value).__name__
        raise DTypeError(f"{role} must be a number or a 0-d tensor for each tensor, not {shown}")
    own = value.dtype if is_tensor else importing.dtype_of_number(value)
    if not promotion.can_write(own, dtype):
        raise DTypeError(
            f"{role} is {own}, and accumulates {dtype}: convert the tensor with astype"
        )
    return record.read(value, dtype) if is_tensor else record.number(value, (), dtype)


def _folded(formula: Formula, values: Sequence[Node], axes: tuple[int, ...]) -> Sequence[Node]:
    """Each row's values folded, and then whether the row had any.

    A kernel starts each lane from an identity, which a user's combiner need not have. So one more
    accumulator says whether anything has been seen. The values that the function closed over ride
    along in accumulators too: they are then run-time data, and no part of the code or its key.
    """
    shape, count = values[0].shape, len(values)
    carried = [node for node in formula.free if node.primitive is not CONSTANT]
    operands = [*values, *(_everywhere(node, shape) for node in carried)]
    operands.append(build.constant(1, shape, bool_))

    def combine(*both: Node) -> list[Node]:
        (*left, has_left), (*right, has_right) = both[: len(operands)], both[len(operands) :]
        either = [_select(has_left, a, b) for a, b in zip(left, right)]
        has_both = build.elementwise(primitives.AND, has_left, has_right)
        free = dict(zip(carried, either[count:]))
        merged = formula.apply([*left[:count], *right[:count]], (), free)
        return [
            *(_select(has_both, new, old) for new, old in zip(merged, either)),
            *either[count:],
            build.elementwise(primitives.OR, has_left, has_right),
        ]

    blanks = [Literal.of(0, node.dtype) for node in operands]
    folded = build.reduce(operands, axes, Combiner.of("combine", blanks, combine))
    return (*folded[:count], folded[-1])


@operation()
def reduce(
    xs: Tensor | Sequence[Tensor],
    init: Any,
    combine: Callable[..., Any],
    axis: Axes = None,
    *,
    keepdims: bool = False,
) -> Any:
    """Fold a tensor, or a tuple of tensors together, with a function of two accumulators.

    Kernels fold in any order and grouping, so `combine` must be associative and commutative.
    `init` is combined in exactly once, and is the result for an empty row. For a tuple of tensors,
    which broadcast, `init` and both arguments of `combine` are tuples. Narrow floats accumulate in
    float32. `combine` is called once, on 0-d stand-ins, as for `elementwise`.

    >>> x = ty.asarray([3.0, -1.0, 2.0])
    >>> def widen(a, b):
    ...     return ty.minimum(a[0], b[0]), ty.maximum(a[1], b[1])
    >>> [each.item() for each in ty.reduce((x, x), (ty.inf, -ty.inf), widen)]
    [-1.0, 3.0]
    """
    is_single = not isinstance(xs, (tuple, list))
    given: Any = [xs] if is_single else xs
    starts = [init] if is_single else init
    if not given or not isinstance(starts, (tuple, list)) or len(starts) != len(given):
        raise ArgumentError("reduce takes one or more tensors, and in init a value for each")
    if not callable(combine):
        raise DTypeError(f"combine must be a function, not {type(combine).__name__}")
    device = record.device_of([*given, *starts])
    tensors = [importing.as_tensor(x, device) for x in given]
    for x in tensors:
        if x.dtype.is_complex or x.dtype.is_packed:
            raise DTypeError(f"reduce cannot accumulate {x.dtype}: use real parts or a wider dtype")
    shape = broadcasting.common_shape([x._shape for x in tensors], "reduce", tensors)
    window = broadcasting.stretching(tensors[0]._shape, shape)
    assert window is not None
    first = record.viewed(tensors[0], window)
    first._names = naming.unified(tensors, len(shape))
    rows = Rows(first, axis)
    dtypes = [float32 if x.dtype.is_narrow_float else x.dtype for x in tensors]
    formula = _traced_combiner(combine, dtypes, is_single, device)

    values: Sequence[Node] = [record.widened(rows.matching(x)) for x in tensors]
    has_any = build.constant(1, rows.shape, bool_)
    if rows.axes:
        *values, has_any = _folded(formula, values, rows.axes)
    starts = [
        _everywhere(_accumulator(start, dtype, "init"), has_any.shape)
        for start, dtype in zip(starts, dtypes)
    ]
    finals = formula.apply([*starts, *values], has_any.shape)
    with storage.together():
        results = [
            rows.result(Term(_select(has_any, final, start)).astype(x.dtype), keepdims, None)
            for final, start, x in zip(finals, starts, tensors)
        ]
    return results[0] if is_single else tuple(results)
