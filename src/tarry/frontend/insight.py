"""Looking inside: how something is computed, and where the time goes."""

from __future__ import annotations

from typing import Any

from tarry.core.errors import ArgumentError, TraceError
from tarry.frontend import record
from tarry.frontend.reading import has_no_value, tensors_in
from tarry.runtime import explain as explanations
from tarry.runtime.profiling import Profile


def explain(x: Any, stage: str = "kernels") -> str:
    """How a pending tensor, a container of them or a compiled function is computed. Nothing runs.

    The stages are "trace" (as recorded), "ir" (simplified), "kernels", "html" (the kernels as a
    page with a picture), "llvm" and "asm". A notebook shows "kernels" as that picture. "cuda" is
    the source for a GPU, and needs none. With jax there is "stablehlo", and on `xla` also "hlo":
    what each device runs, collectives included.

    >>> "exp" in ty.explain(ty.exp(ty.asarray([1.0, 2.0])), "trace")
    True
    """
    if hasattr(type(x), "_last_program"):
        program = x._last_program()
        if program is None:
            raise ArgumentError("this function has not run a program yet: call it once first")
        if text := program.last_text(stage):
            return explanations.Explanation(text)
        return explanations.explain_job(program.job, stage)
    tensors = tensors_in([x])
    if not tensors:
        raise ArgumentError(
            f"explain takes tensors or a compiled function, and found none in this "
            f"{type(x).__name__}"
        )
    if any(map(has_no_value, tensors)):
        raise TraceError(
            "cannot explain a tensor inside a compiled function: explain the function, from outside"
        )
    names = {each._storage.node: each.name for each in tensors}
    return explanations.explain(list(names), record.device_of(tensors), stage, list(names.values()))


def profile() -> Profile:
    """A context manager that times each kernel that this thread runs inside it.

    Print it for time, GB/s and GFLOP/s against source lines. `.kernels` has the figures, and
    `.save(path)` writes a Chrome trace. It evaluates nothing itself.

    >>> x = ty.asarray([1.0, 2.0], device="cpu")
    >>> with ty.profile() as profile:
    ...     _ = (x * x).eval()
    >>> [(each.operations, each.calls, each.bytes_moved, each.flops) for each in profile.kernels]
    [('multiply', 1, 16, 2)]
    """
    return Profile()
