"""The steps of any launch that has no special kernel."""

from __future__ import annotations

from tarry.backends.cuda.steps import KernelStep, Target
from tarry.schedule.launch import Launch


def generate(launch: Launch, target: Target) -> list[KernelStep]:
    raise NotImplementedError
