"""What evaluating some nodes would do, as text."""

from __future__ import annotations

from collections.abc import Sequence

from tarry.core import options
from tarry.core.device import Device
from tarry.core.errors import ArgumentError
from tarry.ir.graph import Graph
from tarry.ir.node import Node
from tarry.ir.primitives import DATA
from tarry.ir.printer import format_graph
from tarry.passes.index_checks import expose_index_ranges
from tarry.runtime import holders
from tarry.runtime.backends import KINDS, backend_for
from tarry.runtime.evaluate import Plan, Recording, graph_lock
from tarry.runtime.programs import lower


def explain(nodes: Sequence[Node], device: Device, stage: str) -> str:
    """One stage of the program that `evaluate(nodes, device)` would run now. Nothing is run."""
    stages = ("trace", "ir", *KINDS[device.kind].stages)
    if stage not in stages:
        raise ArgumentError(
            f"there is no stage {stage!r} on the {device.kind} device: "
            f"choose from {', '.join(map(repr, stages))}"
        )
    with graph_lock():
        if stage == "trace":
            return format_graph(Graph.of(nodes), recorded=True)
        graph, donated = _planned(nodes)
    graph = lower(expose_index_ranges(graph), device)
    if stage == "ir":
        return format_graph(graph)
    text = backend_for(device).explain(graph, donated, options.current().fuse, stage)
    assert text is not None, f"the {device.kind} back end lacks its stage {stage!r}"
    return text


def _planned(nodes: Sequence[Node]) -> tuple[Graph, frozenset[int]]:
    pending = [node for node in dict.fromkeys(nodes) if node.primitive is not DATA]
    recording = Recording(pending or nodes)
    is_held = recording.census.held(recording.nodes, holders.unheld_counts(recording.nodes))
    plan = Plan.of(recording, is_held)
    return plan.graph(recording), plan.donated(recording)
