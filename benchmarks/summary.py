"""From each library's times to Tarry's speed-ups."""

import statistics
from collections.abc import Collection

from benchmarks.libraries import PEERS
from benchmarks.report import Report

FASTEST = "fastest peer"


def fastest_peer(measured: Report, time: str = "median") -> str | None:
    peers = [name for name in measured if name in PEERS]
    return min(peers, key=lambda name: measured[name][time], default=None)


def speed_up(measured: Report, ours: str, other: str, time: str = "median") -> float | None:
    """How many times as fast `ours` is as `other`, which may be FASTEST, if both have a time."""
    name = fastest_peer(measured, time) if other == FASTEST else other
    if ours not in measured or name not in measured:
        return None
    return measured[name][time] / measured[ours][time]


def overall(workloads: Collection[Report], ours: str, other: str, time: str) -> Report | None:
    """The geometric mean and the worst of the speed-ups, over the workloads that both sides ran."""
    ratios = {x["name"]: speed_up(x["measured"], ours, other, time) for x in workloads}
    ratios = {name: found for name, found in ratios.items() if found is not None}
    if not ratios:
        return None
    worst = min(ratios, key=ratios.get)
    return {
        "mean": statistics.geometric_mean(ratios.values()),
        "worst": ratios[worst],
        "worst_workload": worst,
        "count": len(ratios),
    }


def groups(results: Report) -> dict[str, list[Report]]:
    found: dict[str, list[Report]] = {}
    for workload in results["workloads"]:
        found.setdefault(workload["group"], []).append(workload)
    return found
