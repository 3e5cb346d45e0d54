"""What the two commands share: their flags, their tables and the description of the machine."""

import argparse
import json
import os
import platform
import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from rich.console import Console

Report = dict[str, Any]

_VECTOR_FEATURES = ("avx2", "fma", "avx512f", "avx512_bf16", "amx_tile", "asimd", "sve")
_PACKAGES = ("tarry", "llvmlite", "numpy", "torch", "jax", "transformers")

progress = Console(stderr=True, markup=False, highlight=False)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def make_parser(
    module: str, description: str, libraries: Collection[str], rounds: int
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=f"python -m benchmarks.{module}",
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add_selection(parser, "-l", "--libraries", libraries)
    parser.add_argument(
        "-r", "--rounds", type=positive, default=rounds, metavar="N", help=f"default: {rounds}"
    )
    parser.add_argument("--json", action="store_true", help="print JSON in place of the tables")
    return parser


def add_selection(
    parser: argparse.ArgumentParser, short: str, long: str, names: Collection[str]
) -> None:
    parser.add_argument(
        short,
        long,
        nargs="+",
        choices=list(names),
        default=list(names),
        metavar="NAME",
        help=f"default: {' '.join(names)}",
    )


def machine() -> Report:
    """The hardware, the versions and the settings that a timing depends on."""
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    facts = {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in lines)}
    features = facts.get("flags", facts.get("Features", "")).split()
    installed = {x.name.lower(): x.version for x in metadata.distributions()}
    return {
        "processor": facts.get("model name") or platform.processor() or platform.machine(),
        "features": [name for name in _VECTOR_FEATURES if name in features],
        "cores": len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count(),
        "memory_gib": round(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30),
        "system": f"{platform.system()} {platform.machine()}",
        "load_before": round(os.getloadavg()[0], 2),
        "versions": {"python": platform.python_version()}
        | {name: installed[name] for name in _PACKAGES if name in installed},
        "settings": {
            name: value
            for name, value in os.environ.items()
            if name in ("TARRY_DEVICE", "XLA_FLAGS") or name.endswith("_THREADS")
        },
    }


def describe(machine: Report) -> str:
    hardware = (
        f"{machine['processor']} ({', '.join(machine['features']) or 'features unknown'}), "
        f"{machine['cores']} cores, {machine['memory_gib']} GiB, {machine['system']}; "
        f"load average {machine['load_before']} before the run"
    )
    versions = [f"{name} {version}" for name, version in machine["versions"].items()]
    settings = [f"{name}={value}" for name, value in machine["settings"].items()]
    return f"{hardware}\n{', '.join(versions + settings)}"


def figure(value: float | None, scale: float = 1) -> str:
    """Three significant digits, without an exponent for large values."""
    if value is None:
        return "-"
    value *= scale
    return f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}"


def ratio(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}x"


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A Markdown table, aligned for reading as text and never cut to fit a terminal."""
    lines = [header, *rows]
    widths = [max(3, *map(len, column)) for column in zip(*lines)]
    lines.insert(1, ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])])
    aligned = (
        [first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])] for first, *rest in lines
    )
    return "\n".join([title, "", *(f"| {' | '.join(cells)} |" for cells in aligned)])


def publish(run: Callable[[], Report], render: Callable[[Report], list[str]], as_json: bool) -> int:
    """Run a benchmark and print its report. The exit status is 1 if anything in it failed."""
    try:
        report = {"machine": machine(), **run()}
    except KeyboardInterrupt:
        return 130
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        failures = [f"FAILED {failure}" for failure in report["failures"]]
        print(*render(report), describe(report["machine"]), *failures, sep="\n\n")
    return 1 if report["failures"] else 0
