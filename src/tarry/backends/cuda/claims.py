"""Which launches go to cuBLASLt or to a kernel of their own, and which are left to be generated."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby

from tarry.backends.cuda import attention, gemv, products, sorting, tiled
from tarry.backends.cuda.epilogues import move_epilogues
from tarry.backends.cuda.generated import generate
from tarry.backends.cuda.inlining import Uses
from tarry.backends.cuda.softmax_chain import attention_at
from tarry.backends.cuda.steps import Step, Target
from tarry.backends.cuda.strips import gather_strips
from tarry.schedule.launch import Array, Launch

# Each may take what a later one would.
_CLAIMS = (sorting.claim, gemv.claim, products.claim, tiled.claim)


def lower(launch: Launch, target: Target) -> list[Step]:
    """The steps of one launch."""
    pieces = next(filter(None, (claim(launch, target) for claim in _CLAIMS)), [launch])
    return [
        step
        for piece in pieces
        for step in (generate(piece, target) if isinstance(piece, Launch) else [piece])
    ]


def join_chains(
    launches: Sequence[Launch], kept: frozenset[Array], target: Target
) -> Iterator[Launch | Step]:
    """`launches`, with steps in place of those that are better run together."""
    items = _with_attention(launches, kept, target)
    # Chains are looked for between the steps, so whatever crosses one must exist whole.
    runs = [list(run) for _, run in groupby(items, lambda each: isinstance(each, Launch))]
    users: dict[Array | None, set[int]] = {}
    for number, run in enumerate(runs):
        for launch in (each if isinstance(each, Launch) else each.launch for each in run):
            for array in (*launch.reads, *launch.writes, launch.base):
                users.setdefault(array, set()).add(number)
    whole = kept.union(array for array in users if array is not None and len(users[array]) > 1)
    for run in runs:
        plain = [each for each in run if isinstance(each, Launch)]
        if plain:
            yield from gather_strips(
                move_epilogues(plain, whole), whole, partial(lower, target=target)
            )
        else:
            yield from run


def _with_attention(
    launches: Sequence[Launch], kept: frozenset[Array], target: Target
) -> list[Launch | Step]:
    uses = Uses(launches, kept)
    items: list[Sequence[Launch | Step]] = [[launch] for launch in launches]
    for position in range(len(launches)):
        found = attention_at(uses, position)
        if found is None or not all(_is_launch(items[member]) for member in found[1]):
            continue
        if (steps := attention.claim(found[0], target)) is not None:
            items[position] = steps
            for member in found[1]:
                items[member] = []
    return [each for item in items for each in item]


def _is_launch(item: Sequence[Launch | Step]) -> bool:
    return len(item) == 1 and isinstance(item[0], Launch)
