"""The log's lines for a program that has been built, and for each new kernel in it."""

from __future__ import annotations

from collections.abc import Hashable

from tarry.core.metrics import Metrics
from tarry.core.source import here
from tarry.runtime import log
from tarry.runtime.outline import Job, outline, sources_of
from tarry.runtime.wording import Wording, actions, counted

REMEMBERED_KERNELS = 1024
# Beside its dtypes, the facts that a kernel's code depends on.
_COMPARED = ("loops", "product", "stage")

# For each kernel that has been logged, what it does and how.
_logged: dict[Hashable, tuple[str, list[str]]] = {}


def note_program(job: Job, cause: str | None, work: Metrics, seconds: float) -> None:
    kernels = [each for each in outline(job.with_sources()).kernels if each.code is not None]
    log.note(
        f"built a program of {counted(len(kernels), 'kernel')} in {seconds * 1e3:.0f} ms "
        f"({work.kernels_compiled} compiled, {work.kernels_loaded} from disk)"
        + (f": {cause}" if cause else ""),
        here(),
    )
    for kernel in kernels:
        if kernel.code in _logged:
            continue
        action = actions(kernel)
        facts = [f"{k} {text}" for k, text in Wording().plan(kernel) if k in _COMPARED and text]
        dtypes = ([str(use.dtype) for use in uses] for uses in (kernel.reads, kernel.writes))
        facts.append(" to ".join(", ".join(each) or "nothing" for each in dtypes))
        if work.kernels_compiled or work.kernels_loaded:
            source = next(iter(sources_of(kernel)), None)
            log.note(f"new kernel ({action}): {_news(action, facts)}", source)
        _logged[kernel.code] = action, facts
    for code in list(_logged)[:-REMEMBERED_KERNELS]:
        _logged.pop(code, None)


def _news(action: str, facts: list[str]) -> str:
    alike = [theirs for other, theirs in list(_logged.values()) if other == action]
    if not alike:
        return "; ".join(facts)
    nearest = max(reversed(alike), key=lambda theirs: len(set(theirs) & set(facts)))
    now = "; ".join(fact for fact in facts if fact not in nearest)
    before = "; ".join(fact for fact in nearest if fact not in facts)
    if not now and not before:
        return "the nearest cached one has the same loops, but other indices or constants"
    return f"{now or 'no loop'}, where the nearest cached one has {before or 'no such loop'}"
