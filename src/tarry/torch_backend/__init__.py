"""The back end of `torch.compile(model, backend="tarry")`.

PyTorch turns what Dynamo captured into graphs of ATen operations that write nothing, one for the
forward pass and one for the gradients, and sees to mutated inputs, aliases and autocast itself.
`partition` cuts such a graph into segments that the table covers, and each is one Tarry program.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._decomp import _core_aten_decompositions_post_autograd, get_decompositions
from torch._dynamo.backends.common import aot_autograd

import tarry as ty
from tarry.torch_backend import assumptions, operations  # noqa: F401
from tarry.torch_backend.partition import partitioned
from tarry.torch_backend.table import RULES

__all__ = ["backend"]

# PyTorch leaves these whole in its core set, and has exact formulas for them in the rest of it.
_ALSO_DECOMPOSED = (
    *("_native_batch_norm_legit", "_native_batch_norm_legit_functional", "native_batch_norm"),
    *("grid_sampler_2d", "upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d"),
    *("upsample_bilinear2d", "upsample_bicubic2d", "upsample_trilinear3d"),
)


@functools.cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    """For what has no rule. A random operation stays whole, so that it draws the same numbers."""
    more = get_decompositions([getattr(torch.ops.aten, name) for name in _ALSO_DECOMPOSED])
    return {
        target: formula
        for target, formula in (_core_aten_decompositions_post_autograd() | more).items()
        if target.name() not in RULES and torch.Tag.nondeterministic_seeded not in target.tags
    }


def backend(graph: Any, example_inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
    """Compile a graph that Dynamo captured. `torch.compile(backend="tarry")` finds this by name."""
    if settings:
        raise ty.ArgumentError(
            f'backend="tarry" takes no {" or ".join(settings)}: leave that out of torch.compile'
        )
    compiler = aot_autograd(fw_compiler=partitioned, decompositions=_decompositions())
    return assumptions.checked(compiler(graph, example_inputs), graph, example_inputs)
