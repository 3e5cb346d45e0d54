"""`tarry launch`: run a script as several processes, on one host or on many."""

from __future__ import annotations

import argparse
import math
import os
from pathlib import Path

import tarry as ty
from tarry.cli.terminal import note
from tarry.launch.network import Address
from tarry.launch.supervisor import Job, launch

SUMMARY = "run a script as several processes, on one host or on many"
MAX_PROCESSES = 128
MAX_HOSTS = 512
MIN_TIMEOUT = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] SCRIPT [ARGUMENT ...]"
    parser.add_argument(
        "-n", "--processes", metavar="N", type=int, default=1, help="how many on this host (1)"
    )
    parser.add_argument(
        "--timeout",
        metavar="SECONDS",
        type=float,
        default=600.0,
        help="stop them all when one has stalled for this long (600)",
    )
    several = parser.add_argument_group("several hosts", "Give all three, on every host.")
    several.add_argument("--hosts", metavar="N", type=int, help="how many hosts there are")
    several.add_argument("--host-rank", metavar="K", type=int, help="which this is, from 0")
    several.add_argument("--coordinator", metavar="ADDRESS:PORT", help="where host 0 listens")
    parser.add_argument(
        "script",
        metavar="SCRIPT",
        nargs=argparse.REMAINDER,
        help="a Python file. All that follows it is passed to it",
    )


def run(options: argparse.Namespace) -> None:
    if os.name != "posix":
        raise ty.ArgumentError("tarry launch needs process groups, as on Linux and macOS")
    status, reason = launch(_job(options), lambda text: note(f"tarry: {text}"))
    if status:
        note(f"tarry: error: {reason}")
        raise SystemExit(status)


def _job(options: argparse.Namespace) -> Job:
    command = options.script[1:] if options.script[:1] == ["--"] else options.script
    if not command:
        options.parser.error("the following arguments are required: SCRIPT")
    _require_script(command[0])
    _require_within("-n", options.processes, 1, MAX_PROCESSES)
    if math.isnan(options.timeout) or options.timeout < MIN_TIMEOUT:
        raise ty.ArgumentError(
            f"--timeout is at least {MIN_TIMEOUT} second, or inf for none, not {options.timeout:g}"
        )
    job = Job(command, options.processes, options.timeout)
    several = {
        "--hosts": options.hosts,
        "--host-rank": options.host_rank,
        "--coordinator": options.coordinator,
    }
    missing = [flag for flag, value in several.items() if value is None]
    if len(missing) == len(several):
        return job
    if missing:
        raise ty.ArgumentError(f"to join several hosts, give {' and '.join(missing)} too")
    _require_within("--hosts", options.hosts, 1, MAX_HOSTS)
    _require_within("--host-rank", options.host_rank, 0, options.hosts - 1)
    coordinator = Address.parse(options.coordinator)
    return job._replace(coordinator=coordinator, hosts=options.hosts, host=options.host_rank)


def _require_script(name: str) -> None:
    if Path(name).name.startswith("python") and not name.endswith(".py"):
        raise ty.ArgumentError(f"name the script without {name}: it runs on the launcher's Python")
    try:
        with open(name, "rb"):
            pass
    except OSError as error:
        raise ty.FileError(f"cannot read {name}: {(error.strerror or '').lower()}") from None


def _require_within(flag: str, value: int, least: int, most: int) -> None:
    if not least <= value <= most:
        raise ty.ArgumentError(f"{flag} is from {least} to {most}, not {value}")
