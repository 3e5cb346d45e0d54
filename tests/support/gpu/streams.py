"""Streams that are as late as CUDA allows: work is done only when something waits for it."""

import itertools
from dataclasses import dataclass, field

from tests.support.gpu import building

_serials = itertools.count()


class Work:
    def __init__(self, action, after):
        self.action, self.serial = action, next(_serials)
        self.after = [each for each in after if each and not each.is_done]

    @property
    def is_done(self):
        return self.action is None


@dataclass(eq=False)
class Stream:
    context: "Context"
    is_blocking: bool
    """Whether its work and the legacy stream's run in the order in which they were given."""
    last: Work | None = None
    captured: list | None = None

    def put(self, action, after=None):
        if self.captured is not None:
            self.captured.append(action)
            return
        legacy = self.context.legacy
        if self is legacy:
            others = [each for each in self.context.streams if each.is_blocking]
        else:
            others = [legacy] * self.is_blocking
        self.last = Work(action, [self.last, after, *(each.last for each in others)])


@dataclass(eq=False)
class Context:
    ordinal: int
    streams: list = field(default_factory=list)

    def __post_init__(self):
        self.legacy = self.new_stream(True)
        self.per_thread = {}

    def new_stream(self, is_blocking):
        self.streams.append(Stream(self, is_blocking))
        return self.streams[-1]


def finish(*works):
    """Do these, and all that they must follow, and nothing else."""
    needed, waiting = set(), [each for each in works if each]
    while waiting:
        if not (work := waiting.pop()).is_done and work not in needed:
            needed.add(work)
            waiting += work.after
    actions = []
    # All count as done from here, so that one test's fault is not met again by the next.
    for work in sorted(needed, key=lambda each: each.serial):
        actions.append(work.action)
        work.action, work.after = None, []
    building.load(each.source for each in actions if hasattr(each, "source"))
    for action in actions:
        action()
