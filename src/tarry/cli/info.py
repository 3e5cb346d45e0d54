"""`tarry info`: what Tarry found on this machine."""

from __future__ import annotations

import argparse

from tarry.cli.terminal import write
from tarry.runtime.info import describe

SUMMARY = "show the target, threads, back ends, GPUs and cache"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(options: argparse.Namespace) -> None:
    facts = describe()
    width = max(map(len, facts))
    write("".join(f"{name:<{width}}  {value}\n" for name, value in facts.items()))
