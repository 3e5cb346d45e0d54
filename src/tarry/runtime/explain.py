"""What evaluating some nodes would do, or what a compiled function does."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

from tarry.core import options
from tarry.core.device import CUDA, XLA, Device
from tarry.core.errors import ArgumentError
from tarry.ir.graph import Graph, in_order
from tarry.ir.node import Node
from tarry.ir.primitives import DATA
from tarry.ir.printer import format_graph, format_type
from tarry.passes.index_checks import expose_index_ranges
from tarry.runtime import holders, placement
from tarry.runtime.backends import KINDS, backend_for
from tarry.runtime.evaluate import graph_lock
from tarry.runtime.outline import Job, outline
from tarry.runtime.recording import Plan, Recording
from tarry.runtime.wording import Wording

# A tensor on any device can show what it would be on these.
_BORROWED_STAGES = {"stablehlo": XLA, "cuda": CUDA}


class Explanation(str):
    """Text that shows as itself at a prompt too, and may show as a picture in a notebook."""

    page: str | None = None

    __repr__ = str.__str__

    def _repr_html_(self) -> str | None:
        return self.page


def explain(
    nodes: Sequence[Node], device: Device, stage: str, names: Sequence[str | None] = ()
) -> Explanation:
    """One stage of the program made for `nodes` at their present sizes. Nothing is run."""
    _check_stage(stage, device)
    with graph_lock():
        if stage == "trace":
            return Explanation(format_graph(Graph.of(nodes), recorded=True))
        pending = [node for node in dict.fromkeys(nodes) if node.primitive is not DATA]
        found = in_order(pending or nodes)
        is_held = holders.held(found, holders.unheld_counts(found))
        recording = Recording(found, pending or nodes)
        plan = Plan.of(recording, set(itertools.compress(found, is_held)))
        donated = plan.donated(recording.nodes)
        graph = placement.with_input_shardings(plan.graph(recording), recording.capture.inputs)
        job = Job(graph, placement.device_for(graph, device), donated, options.current().fuse)
        _check_stage(stage, job.device)
        given = dict(zip(nodes, names))
        labels = [given.get(root) or "result" for root in recording.capture.outputs]
    return _explained(job, stage, dict(enumerate(labels)))


def explain_job(job: Job, stage: str) -> Explanation:
    _check_stage(stage, job.device)
    if stage == "trace":
        return Explanation(format_graph(job.graph))
    return _explained(job, stage, dict.fromkeys(range(len(job.graph.outputs)), "result"))


def _check_stage(stage: str, device: Device) -> None:
    stages = ("trace", "ir", *KINDS[device.kind].stages)
    if stage not in (*stages, *_BORROWED_STAGES):
        raise ArgumentError(
            f"there is no stage {stage!r} on the {device.kind} device: "
            f"choose from {', '.join(map(repr, stages))}"
        )


def _explained(job: Job, stage: str, names: Mapping[int, str]) -> Explanation:
    if stage not in KINDS[job.device.kind].stages:
        job = job._replace(device=_BORROWED_STAGES.get(stage, job.device))
    if stage in ("kernels", "html"):
        from tarry.runtime import picture  # Deferred: `import tarry` must be quick.

        found, wording = outline(job.with_sources()), Wording()
        page = picture.page(found, wording, names)
        explanation = Explanation(page if stage == "html" else wording.text(found))
        explanation.page = page
        return explanation
    backend, texts = backend_for(job.device), []
    for work, _, _, _, donated in job.steps(expose_index_ranges(job.graph)):
        if isinstance(work, Graph):
            is_ir = stage == "ir"
            texts.append(
                format_graph(work) if is_ir else backend.explain(work, donated, job.fuse, stage)
            )
        elif stage == "ir":
            texts.append(f"on the host: {format_type(work)} = {work.primitive}{work.attributes}")
    return Explanation("\n\n".join(texts))
