"""Picks the command, and turns each way that it can end into one message and an exit status."""

from __future__ import annotations

import argparse
import io
import os
import sys
from collections.abc import Sequence

import tarry as ty
from tarry.cli import cache, classify, embed, generate, info, launch, run
from tarry.cli.terminal import note

# What a shell reports for a process that SIGINT or SIGPIPE ended.
INTERRUPTED = 130
BROKEN_PIPE = 141


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command line, by default the process's own, and return its exit status.

    >>> from tarry.cli import main
    >>> main(["generate", "./nowhere", "Hello"])
    1
    """
    options = _parsed(sys.argv[1:] if arguments is None else arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A model can say anything, and the terminal's encoding may not have the character.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        options.command(options)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        _discard_output()
        return BROKEN_PIPE
    except ty.TarryError as error:
        note(f"tarry: error: {error.message}")
        return 1
    except MemoryError as error:
        note(f"tarry: error: out of memory. {error}".strip())
        return 1
    except OSError as error:
        note(f"tarry: error: {error}")
        _discard_output()
        return 1
    return 0


def _discard_output() -> None:
    """Python flushes once more as it exits, and would complain of the same failed write."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _parsed(arguments: Sequence[str]) -> argparse.Namespace:
    options, left_over = _parser().parse_known_args(arguments)
    if left_over and options.command is launch.run:  # What follows its script is the script's.
        options.parser.error(f"unrecognized arguments: {' '.join(left_over)}")
    if left_over:
        # Only a command's own parser can take options in among its inputs.
        options = options.parser.parse_intermixed_args(arguments[1:])
    return options


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tarry", description="Run models on Tarry, a lazy tensor compiler."
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    modules = {
        "generate": generate,
        "embed": embed,
        "classify": classify,
        "run": run,
        "launch": launch,
        "info": info,
        "cache": cache,
    }
    for name, module in modules.items():
        command = commands.add_parser(name, help=module.SUMMARY, description=module.SUMMARY)
        module.add_arguments(command)
        command.set_defaults(command=module.run, parser=command)
    return parser
