"""Counters of the work that the process has done."""

from dataclasses import dataclass, fields, replace


@dataclass(slots=True)
class Metrics:
    """Totals since the process started. Subtract two snapshots to measure a stretch of code."""

    traces: int = 0
    """Times that `compile` ran a function's Python code."""
    programs_built: int = 0
    """Graphs that were scheduled, because no cached program matched."""
    programs_run: int = 0
    kernels_compiled: int = 0
    """Kernels that went through the code generator's compiler."""
    kernels_loaded: int = 0
    """Kernels that came from the cache on disk."""
    kernels_run: int = 0
    bytes_allocated: int = 0
    """Bytes handed out for tensors and temporaries, whether fresh or from the pool."""

    def __sub__(self, earlier: "Metrics") -> "Metrics":
        return Metrics(
            *(getattr(self, field.name) - getattr(earlier, field.name) for field in fields(self))
        )


counters = Metrics()


def metrics() -> Metrics:
    """A snapshot of the process's counters.

    >>> x = ty.asarray([1.0, 2.0])
    >>> before = ty.metrics()
    >>> (x * 2 + 1).tolist()
    [3.0, 5.0]
    >>> (ty.metrics() - before).kernels_run
    1
    """
    return replace(counters)
