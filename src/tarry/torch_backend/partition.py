"""Cutting an ATen graph into segments that Tarry runs, and what PyTorch does between them.

A view or a sum of sizes belongs to neither side: each works it out again from what it is a view
of. So only whole tensors cross, and PyTorch makes every view that it or the caller sees, which
then has the strides, the offset and the aliases that it would have had anyway.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch._functorch.aot_autograd import make_boxed_func

from tarry.torch_backend import exchange, nodes, notices
from tarry.torch_backend.nodes import Node
from tarry.torch_backend.segment import Segment


def partitioned(module: Any, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    """A function that does what `module` does."""
    graph = list(module.graph.nodes)
    shared, ours = _sides(graph)
    _leave_gaps_to_pytorch(graph, shared, ours)
    stages = _stages(graph, shared, ours)
    members: dict[int, list[Node]] = {}
    for node in graph:
        if node in ours:
            members.setdefault(stages[node], []).append(node)

    position = {node: place for place, node in enumerate(graph)}
    bodies = {
        stage: sorted(_with_shared(each, shared), key=position.__getitem__)
        for stage, each in members.items()
    }
    inputs = {stage: _read_by(body) for stage, body in bodies.items()}
    theirs = [node for node in graph if node not in ours and node not in shared]
    outside = _with_shared(theirs, shared)
    crossing = {*_read_by(outside), *(node for each in inputs.values() for node in each)}

    outer, copies = torch.fx.Graph(), dict[Node, Node]()

    def emit(stage: int) -> None:
        outputs = [node for node in members[stage] if node in crossing]
        run = Segment(bodies.pop(stage), inputs[stage], outputs).run
        results = outer.call_function(_named(run, stage), ([copies[x] for x in inputs[stage]],))
        for place, node in enumerate(outputs):
            copies[node] = outer.call_function(operator.getitem, (results, place))

    # A stage's own PyTorch operations come first, and then its segment.
    for node in sorted(outside, key=lambda node: (stages[node], position[node])):
        for stage in [each for each in bodies if each < stages[node]]:
            emit(stage)
        copies[node] = outer.node_copy(node, copies.__getitem__)
    boxed: Callable[..., Any] = make_boxed_func(torch.fx.GraphModule(module, outer).forward)
    return boxed


def _named(run: Callable[[list[Any]], list[Any]], stage: int) -> Callable[..., Any]:
    """FX calls only plain functions, by their names."""

    def segment(inputs: list[Any]) -> list[Any]:
        return run(inputs)

    segment.__name__ = f"segment_{stage}"
    return segment


def _sides(graph: Sequence[Node]) -> tuple[set[Node], set[Node]]:
    """The nodes that either side can work out, and the others that Tarry can."""
    shared, ours = set[Node](), set[Node]()
    for node in graph:
        if node.op != "call_function":
            continue
        if node.target is operator.getitem:
            for side in (shared, ours):
                if node.args[0] in side:
                    side.add(node)
        elif nodes.is_number(node):
            if all(map(_can_enter, node.all_input_nodes)):
                shared.add(node)
        elif (obstacle := nodes.obstacle(node)) is None:
            (shared if nodes.is_view(node) else ours).add(node)
        elif _computes(node):
            name = nodes.name_of(node).replace("::", ".")
            notices.warn_once(f"Tarry lacks {name}{obstacle}, so PyTorch runs it", node)
    return shared, ours


def _can_enter(node: Node) -> bool:
    return all(map(exchange.is_lendable, nodes.tensors_in(node)))


def _computes(node: Node) -> bool:
    """Whether it works on elements, rather than on sizes and strides."""
    is_about_layout = nodes.is_view(node) or nodes.name_of(node).startswith("aten::sym_")
    return not is_about_layout and any(map(nodes.tensors_in, (node, *node.all_input_nodes)))


def _leave_gaps_to_pytorch(graph: Sequence[Node], shared: set[Node], ours: set[Node]) -> None:
    """Tarry's results are dense. A copy that PyTorch expects to have gaps is made by PyTorch."""
    seen_outside = set[Node]()
    for node in reversed(graph):
        if node in ours and node in seen_outside and node.target is not operator.getitem:
            value = nodes.example(node)
            if isinstance(value, torch.Tensor) and not exchange.fills_its_storage(value):
                ours.remove(node)
        if node not in ours and (node not in shared or node in seen_outside):
            seen_outside.update(node.all_input_nodes)


def _stages(graph: Sequence[Node], shared: set[Node], ours: set[Node]) -> dict[Node, int]:
    """When each node runs. A stage ends where PyTorch needs one of its segment's results."""
    stages: dict[Node, int] = {}
    current = 0
    for node in graph:
        ready = max((stages[each] + (each in ours) for each in node.all_input_nodes), default=0)
        if node in shared or node.op in ("placeholder", "get_attr"):
            stages[node] = ready
        elif node in ours:
            stages[node] = stages[node.args[0]] if node.target is operator.getitem else current
        else:
            writes = (
                isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable
            )
            current = current + 1 if writes or node.op == "output" else max(current, ready)
            stages[node] = current
    return stages


def _with_shared(some: Iterable[Node], shared: set[Node]) -> set[Node]:
    """Those nodes, and the shared ones that they need."""
    found = set(some)
    pending = list(found)
    while pending:
        needed = shared.intersection(pending.pop().all_input_nodes) - found
        found |= needed
        pending += needed
    return found


def _read_by(body: Iterable[Node]) -> list[Node]:
    """The nodes outside `body` that it reads."""
    inside = dict.fromkeys(body)
    return list({x: None for node in inside for x in node.all_input_nodes if x not in inside})
