"""The `tarry` command."""

from tarry.cli.program import main

__all__ = ["main"]
