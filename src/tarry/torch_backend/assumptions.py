"""What PyTorch assumes about later calls of a graph and has no guard for.

Under any back end, a call that breaks one of these assumptions would get a wrong answer. Here it is
run by PyTorch itself.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._guards import TracingContext
from torch.autograd import forward_ad

from tarry.torch_backend import notices


def checked(
    compiled: Callable[..., Any], module: Any, examples: Sequence[Any]
) -> Callable[..., Any]:
    """`compiled`, which has just been made from `module`, for the calls that it holds for."""
    written = _written(len(examples))
    expected = _sharers(examples, written) if written else []
    first = next(node for node in module.graph.nodes if node.op != "placeholder")

    def run(*inputs: Any) -> Any:
        if written and _sharers(inputs, written) != expected:
            reason = "an input that it writes shares memory in a new way"
        elif forward_ad._current_level >= 0:
            reason = "it is differentiated in forward mode"
        else:
            return compiled(*inputs)
        notices.warn_of_graph(reason, first)
        return module(*inputs)

    return run


def _written(count: int) -> Sequence[int]:
    """The positions of the inputs that the graph may write."""
    context = TracingContext.try_get()
    if context is None or context.fw_metadata is None:
        return range(count)
    uses = context.fw_metadata.input_info
    places = [place for place, use in enumerate(uses) if use.mutates_data]
    # PyTorch makes one input of those that overlap, and the positions are then no longer ours.
    return range(count) if places and len(uses) != count else places


def _sharers(inputs: Sequence[Any], written: Sequence[int]) -> list[list[tuple[int, int]]]:
    """For each storage that is written and comes twice, its inputs' positions and offsets."""
    groups: dict[Any, list[int]] = {}
    for place, x in enumerate(inputs):
        if isinstance(x, torch.Tensor) and x.layout is torch.strided:
            groups.setdefault(x.untyped_storage(), []).append(place)
    return [
        [(place, inputs[place].storage_offset()) for place in places]
        for places in groups.values()
        if len(places) > 1 and any(place in written for place in places)
    ]
