from xml.etree import ElementTree

import pytest

from benchmarks import chart
from benchmarks.summary import FASTEST, overall


def workload(name, group, seconds):
    return {
        "name": name,
        "group": group,
        "measured": {k: {"median": x} for k, x in seconds.items()},
    }


WORKLOADS = [
    workload("a", "core", {"ty.compile": 1, "ty.lazy": 0.1, "torch": 2, "jax.jit": 8}),
    workload("b", "core", {"ty.compile": 2, "torch": 64, "jax.jit": 16}),
    workload("c", "core", {"torch": 1, "jax.jit": 1}),
    workload("d<", "applications", {"ty.compile": 4, "torch": 1}),
]


def test_geometric_means_take_each_workloads_fastest_peer():
    found = overall(WORKLOADS[:3], "ty.compile", FASTEST, "median")
    assert found == {"mean": pytest.approx(4), "worst": 2, "worst_workload": "a", "count": 2}
    assert overall(WORKLOADS, "ty.compile", "jax.jit", "median")["mean"] == pytest.approx(8)
    assert overall(WORKLOADS, "ty.compile", "numpy", "median") is None


def test_the_chart_draws_ratios_to_a_logarithmic_scale_and_marks_losses():
    svg = ElementTree.fromstring(chart.draw({"workloads": WORKLOADS}))
    bars = svg.findall("{*}rect")[2:]  # The legend comes first.
    widths = [float(bar.get("width")) for bar in bars]
    assert [width / widths[0] for width in widths] == pytest.approx([1, 3, 2], abs=0.01)
    assert [bar.get("fill") for bar in bars] == [chart.FASTER, chart.FASTER, chart.SLOWER]
    assert {"d<", "geometric mean 4.00x", "geometric mean 0.25x"} <= set(svg.itertext())
