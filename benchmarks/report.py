"""What the commands share: their flags, their tables and the description of the machine."""

import argparse
import compileall
import json
import os
import platform
import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from importlib import metadata, util
from pathlib import Path
from typing import Any

from rich.console import Console

Report = dict[str, Any]

_VECTOR_FEATURES = ("avx2", "fma", "avx512f", "avx512_bf16", "amx_tile", "asimd", "sve")
_PACKAGES = ("tarry", "llvmlite", "numpy", "torch", "jax", "transformers")
_PACKAGES += ("onnxruntime", "llama_cpp_python")

progress = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def destination(text: str) -> Path:
    """Checked before the run, so that a mistyped name does not cost its measurements."""
    path = Path(text)
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"cannot write a file at {text!r}")
    return path


def make_parser(module: str, description: str, has_chart: bool = False) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=f"python -m {module}",
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--json", action="store_true", help="print JSON in place of the tables")
    files = {"--save": "the measurements, as JSON", "--markdown": "the tables"}
    if has_chart:
        files["--chart"] = "an SVG chart of the speed-ups"
    for flag, content in files.items():
        parser.add_argument(flag, type=destination, metavar="FILE", help=f"also write {content}")
    parser.add_argument(
        "--from-json", type=Path, metavar="FILE", help="report a saved run, and measure nothing"
    )
    return parser


def add_timing_flags(
    parser: argparse.ArgumentParser, libraries: Collection[str], rounds: int
) -> None:
    add_selection(parser, "-l", "--libraries", libraries)
    parser.add_argument(
        "-r", "--rounds", type=positive, default=rounds, metavar="N", help=f"default: {rounds}"
    )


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


def cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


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
        "cores": cores(),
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
    return f"{hardware}.\n{', '.join(versions + settings)}."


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


def load(parser: argparse.ArgumentParser, path: Path, commands: Sequence[str]) -> Report:
    try:
        report = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        parser.error(f"cannot read {path}: {error}")
    if not isinstance(report, dict) or report.get("command") not in commands:
        parser.error(f"{path} was not saved by {' or '.join(f'`{x}`' for x in commands)}")
    return report


def publish(
    parser: argparse.ArgumentParser,
    flags: argparse.Namespace,
    run: Callable[[], Report],
    render: Callable[[Report], list[str]],
    draw: Callable[[Report], str] | None = None,
) -> int:
    """Run a benchmark and report it. The exit status is 1 if anything in it failed."""
    try:
        if flags.from_json:
            report = load(parser, flags.from_json, [parser.prog])
        else:
            # As pip does, except from a checkout: the peers start from bytecode, and so must Tarry.
            compileall.compile_dir(Path(util.find_spec("tarry").origin).parent, quiet=2)
            report = {"command": parser.prog, "machine": machine(), **run()}
    except KeyboardInterrupt:
        return 130
    as_json = json.dumps(report, indent=2)
    if flags.save:
        flags.save.write_text(as_json + "\n")
    failures = [f"FAILED {failure}" for failure in report["failures"]]
    text = "\n\n".join([*render(report), describe(report["machine"]), *failures])
    print(as_json if flags.json else text)
    if flags.markdown:
        flags.markdown.write_text(text + "\n", encoding="utf-8")
    if draw and flags.chart:
        flags.chart.write_text(draw(report), encoding="utf-8")
    return 1 if report["failures"] else 0
