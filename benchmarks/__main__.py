"""Run both benchmarks whole, and make one report of them.

`python -m benchmarks.arrays` and `python -m benchmarks.decode` run one, or a part of one, and
their --help gives the method.
"""

import sys
from collections.abc import Sequence

from benchmarks import arrays, chart, decode, report, tables
from benchmarks.report import Report


def run() -> Report:
    # First, so that a model which cannot be downloaded costs no measurements.
    decoding = decode.run()
    programs = arrays.run()
    failures = programs["failures"] + decoding["failures"]
    return {"arrays": programs, "decode": decoding, "failures": failures}


def main(argv: Sequence[str] | None = None) -> int:
    parser = report.make_parser("benchmarks", __doc__, has_chart=True)
    return report.publish(
        parser,
        parser.parse_args(argv),
        run,
        lambda results: [*tables.render(results["arrays"]), *decode.render(results["decode"])],
        lambda results: chart.draw(results["arrays"]),
    )


if __name__ == "__main__":
    sys.exit(main())
