"""What a node of an ATen graph is, and how it is recorded in Tarry."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch
from torch.fx.node import map_arg

import tarry as ty
from tarry.torch_backend.table import DTYPES, RULES, Call, Rule, cast

Node: TypeAlias = torch.fx.Node

# The result's dtype and strides already say all that these do.
_DESCRIPTIONS = frozenset(
    {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "requires_grad"}
)

_ON_NUMBERS: dict[Any, Callable[..., Any]] = {
    **{
        function: function
        for function in (
            *(operator.add, operator.sub, operator.mul, operator.neg, operator.pow),
            *(operator.truediv, operator.floordiv, operator.mod),
            *(math.floor, math.ceil, math.trunc),
        )
    },
    torch.sym_max: max,
    torch.sym_min: min,
    torch.sym_sum: sum,
    torch.sym_float: lambda number: number * 1.0,
    torch.ops.aten.sym_size.int: lambda x, axis: x.shape[axis],
    torch.ops.aten.sym_numel.default: lambda x: x.size,
}


def example(node: Node) -> Any:
    """PyTorch's stand-in for the value: it has the dtype, sizes and strides, and no data."""
    if node.op == "get_attr":
        return operator.attrgetter(node.target)(node.graph.owning_module)
    return node.meta.get("val")


def tensors_in(node: Node) -> list[Any]:
    value = example(node)
    values = value if isinstance(value, (tuple, list)) else [value]
    return [each for each in values if isinstance(each, torch.Tensor)]


def name_of(node: Node) -> str:
    target = node.target
    return str(target.name() if isinstance(target, torch._ops.OperatorBase) else target.__name__)


def is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.args[0])
    return node.target is torch.ops.aten._unsafe_view.default or (
        isinstance(node.target, torch._ops.OpOverload) and node.target.is_view
    )


def is_number(node: Node) -> bool:
    """Whether it is arithmetic on sizes that Tarry can do too."""
    return node.target in _ON_NUMBERS and not isinstance(example(node), (bool, torch.SymBool))


def _arguments(node: Node) -> tuple[list[Any], dict[str, Any]]:
    positional, keywords = [], {}
    for place, formal in enumerate(node.target._schema.arguments):
        if not formal.kwarg_only and place < len(node.args):
            positional.append(node.args[place])
        elif not formal.kwarg_only:
            positional.append(node.kwargs.get(formal.name, formal.default_value))
        elif formal.name not in _DESCRIPTIONS:
            keywords[formal.name] = node.kwargs.get(formal.name, formal.default_value)
    return positional, keywords


def _rule(node: Node) -> Rule | None:
    return RULES.get(node.target.name()) if isinstance(node.target, torch._ops.OpOverload) else None


def obstacle(node: Node) -> str | None:
    """Why Tarry cannot do this operation, in words that follow its name. None if it can."""
    rule = _rule(node)
    if rule is None:
        return ""
    for tensor in [x for each in (*node.all_input_nodes, node) for x in tensors_in(each)]:
        if tensor.device.type != "cpu":
            return f" for tensors on {tensor.device.type}"
        if tensor.layout is not torch.strided:
            return f" for {tensor.layout} tensors"
        if tensor.dtype not in DTYPES:
            return f" for {tensor.dtype}"
    if rule.accepts is not None:
        positional, keywords = map_arg(_arguments(node), example)
        if not rule.accepts(*positional, **keywords):
            return " with these arguments"
    return None


def lowered(node: Node, values: Mapping[Node, Any], faults: list[ty.Tensor]) -> Any:
    """The node's value in Tarry, from those of its operands."""
    if node.target is operator.getitem:
        return values[node.args[0]][node.args[1]]
    if node.target in _ON_NUMBERS:
        return _ON_NUMBERS[node.target](*map_arg(node.args, values.__getitem__))
    rule, expected = _rule(node), example(node)
    assert rule is not None
    positional, keywords = map_arg(_arguments(node), values.__getitem__)
    if rule.needs_an_axis:
        positional = [x[None] if isinstance(x, ty.Tensor) and not x.ndim else x for x in positional]
    is_single = not isinstance(expected, (tuple, list))
    examples = [expected] if is_single else expected
    used = [0] if is_single else [user.args[1] for user in node.users]
    dtypes = tuple([None if each is None else DTYPES[each.dtype] for each in examples])
    made = rule.lower(Call(dtypes, frozenset(used), faults), *positional, **keywords)
    if is_single:
        return _as_expected(made, expected)
    return {place: _as_expected(made[place], examples[place]) for place in used}


def _as_expected(x: ty.Tensor, expected: Any) -> ty.Tensor | None:
    if expected is None:
        return None
    if x.ndim and not expected.ndim:
        x = ty.reshape(x, ())
    sizes = zip(x.shape, expected.shape)
    if x.ndim != expected.ndim or any(type(a) is type(b) is int and a != b for a, b in sizes):
        raise ty.ShapeError(f"a result has shape {x.shape}, and should have {[*expected.shape]}")
    return cast(x, DTYPES[expected.dtype])
