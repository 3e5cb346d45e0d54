"""Run the benchmarks of speed, and make one report of them.

`python -m benchmarks.PART` runs one, or some of one, and its --help gives the method. What it saves
can be given to --reuse here.
"""

import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks import arrays, chart, decode, inference, report, startup, training
from benchmarks.report import Report

PARTS = {
    "arrays": arrays,
    "inference": inference,
    "decode": decode,
    "startup": startup,
    "training": training,
}
_BY_COMMAND = {f"python -m benchmarks.{name}": name for name in PARTS}


def run(names: Sequence[str], saved: dict[str, Report]) -> Report:
    # The arrays go last, so that a model which cannot be downloaded costs few measurements.
    ordered = sorted(dict.fromkeys(names), key=lambda name: name == "arrays")
    parts = {name: saved.get(name) or PARTS[name].run() for name in ordered}
    return parts | {
        "failures": [failure for part in parts.values() for failure in part["failures"]]
    }


def render(results: Report) -> list[str]:
    sections = []
    for name, module in PARTS.items():
        if part := results.get(name):
            sections += module.render(part)
            if "machine" in part:
                sections.append(f"`{name}` was saved from {report.describe(part['machine'])}")
    return sections


def main(argv: Sequence[str] | None = None) -> int:
    parser = report.make_parser("benchmarks", __doc__, has_chart=True)
    report.add_selection(parser, "-p", "--parts", PARTS)
    parser.add_argument(
        "--reuse",
        nargs="+",
        type=Path,
        default=[],
        metavar="FILE",
        help="saved parts, which are not measured again",
    )
    flags = parser.parse_args(argv)
    if flags.chart and "arrays" not in flags.parts:
        parser.error("the chart is of `arrays`, which is not among the parts")
    loaded = [report.load(parser, path, list(_BY_COMMAND)) for path in flags.reuse]
    saved = {_BY_COMMAND[part["command"]]: part for part in loaded}
    return report.publish(
        parser,
        flags,
        lambda: run(flags.parts, saved),
        render,
        lambda results: chart.draw(results["arrays"]),
    )


if __name__ == "__main__":
    sys.exit(main())
