"""The results of `arrays` as Markdown."""

from benchmarks.libraries import COMPILED, LAZY, OURS
from benchmarks.report import Report, figure, ratio, table
from benchmarks.summary import FASTEST, fastest_peer, groups, overall, speed_up

_WARM = [(COMPILED, FASTEST), (LAZY, FASTEST), (LAZY, COMPILED)]
_WARM += [(COMPILED, peer) for peer in ("jax.jit", "torch.compile", "torch", "numpy")]
_FIRST = [(ours, peer) for ours in OURS for peer in ("jax.jit", "torch.compile")]


def render(results: Report) -> list[str]:
    workloads = results["workloads"]
    limits = [
        f"- {x['name']} in {name}: {problem['kind']} (`{problem['reason'].replace('`', '')}`)"
        for x in workloads
        for name, problem in x["problems"].items()
    ]
    sections = [
        _means(results, "Warm call: times as fast", _WARM, "median"),
        _means(results, "First call with empty caches: times as fast", _FIRST, "first_call"),
        _by_library(results, f"Warm call, ms (median of {results['rounds']} rounds)", "median"),
        _speed_ups(workloads),
        _floors(workloads),
        _processor(results["processor"]),
        _by_library(results, "First call with empty caches, ms", "first_call"),
        _by_library(
            results,
            "Peak memory above the inputs in the first call, with results and compiling, MB",
            "peak_bytes",
            scale=1e-6,
        ),
        _fixed_costs(results),
        _comparisons(results),
        table("Inputs", ["workload", "inputs"], ([x["name"], x["inputs"]] for x in workloads)),
        "\n".join(["No time was taken for:", "", *limits]) if limits else "",
    ]
    return [section for section in sections if section]


def _cells(results: Report, workload: Report, field: str, scale: float) -> list[str]:
    measured, problems = workload["measured"], workload["problems"]
    return [
        figure(measured[name][field], scale) if name in measured else problems[name]["kind"]
        for name in results["libraries"]
    ]


def _by_library(results: Report, title: str, field: str, scale: float = 1e3) -> str:
    rows = ([x["name"], *_cells(results, x, field, scale)] for x in results["workloads"])
    return table(title, ["workload", *results["libraries"]], rows)


def _means(results: Report, title: str, pairs: list[tuple[str, str]], time: str) -> str:
    columns = groups(results) | {"all": results["workloads"]}
    rows = []
    for ours, other in pairs:
        found = [overall(workloads, ours, other, time) for workloads in columns.values()]
        if whole := found[-1]:
            # A mean that leaves a workload out must not pass for the whole group's.
            means = [
                ratio(x and x["mean"])
                + (f" (of {x['count']})" if x and x["count"] < len(group) else "")
                for x, group in zip(found, columns.values())
            ]
            worst = f"{ratio(whole['worst'])} {whole['worst_workload']}"
            rows.append([f"{ours} vs {other}", *means, worst])
    header = ["", *(f"{name} ({len(group)})" for name, group in columns.items()), "worst"]
    return table(f"{title}, geometric mean", header, rows) if rows else ""


def _speed_ups(workloads: list[Report]) -> str:
    def row(name: str, measured: Report) -> list[str]:
        kernels = (str(measured[ours]["kernels"]) if ours in measured else "-" for ours in OURS)
        ratios = (ratio(speed_up(measured, *pair)) for pair in _WARM[:3])
        return [name, fastest_peer(measured) or "-", *ratios, " / ".join(kernels)]

    header = ["workload", FASTEST, COMPILED, LAZY, "lazy vs compiled", "kernels"]
    title = "Times as fast as the fastest peer, and kernels in a compiled / lazy call"
    return table(title, header, (row(x["name"], x["measured"]) for x in workloads))


def _floors(workloads: list[Report]) -> str:
    def row(workload: Report) -> list[str]:
        floor, measured = workload["floor"], workload["measured"]
        memory, arithmetic = floor["memory_seconds"], floor["arithmetic_seconds"]
        return [
            workload["name"],
            figure(floor["bytes"], 1e-6),
            figure(memory, 1e3),
            figure(arithmetic or None, 1e3),
            *(
                ratio(
                    measured[name]["median"] / max(memory, arithmetic) if name in measured else None
                )
                for name in (COMPILED, fastest_peer(measured))
            ),
        ]

    title = (
        "Floors, and times as multiples of the higher one. The memory floor reads each input and\n"
        "writes each result once, at the bandwidth measured over as many bytes. The FMA floor\n"
        "counts only matrix products and pairwise sums, so no program that is bound by other\n"
        "arithmetic, such as `exp` or sorting, can reach its floor"
    )
    header = ["workload", "MB", "memory, ms", "FMA, ms", COMPILED, FASTEST]
    return table(title, header, map(row, workloads))


def _processor(processor: Report) -> str:
    over = f"over {figure(processor['footprint'], 1e-6)} MB, GB/s"
    rows = [
        *([f"{kind} {over}", figure(x, 1e-9)] for kind, x in processor["bandwidths"].items()),
        *([f"{t} FMA, GFLOP/s", figure(2 * x, 1e-9)] for t, x in processor["peaks"].items()),
    ]
    title = "The processor, on every core (a copy counts the bytes read and the bytes written)"
    return table(title, ["", "best rate"], rows)


def _fixed_costs(results: Report) -> str:
    tiny = results["overhead"]
    rows = [
        ["bias_gelu on 16 elements, evaluated, µs", *_cells(results, tiny, "median", 1e6)],
        [
            "start-up (the import and a trivial program), ms",
            *_cells(results, tiny, "start_up", 1e3),
        ],
    ]
    return table("Fixed costs. A first call leaves out start-up", ["", *results["libraries"]], rows)


def _comparisons(results: Report) -> str:
    times = {name: x["median"] for name, x in results["overhead"]["measured"].items()}
    imports = results["imports"]
    pairs = [
        (f"a call on 16 elements: {ours} and {peer}, µs", 1e6, times[ours], times[peer])
        for ours, peer in [(COMPILED, "jax.jit"), (LAZY, "torch")]
        if ours in times and peer in times
    ]
    pairs.append(("`import tarry` and `import numpy`, ms", 1e3, imports["tarry"], imports["numpy"]))
    rows = (
        [label, figure(ours, scale), figure(peer, scale), ratio(ours / peer)]
        for label, scale, ours, peer in pairs
    )
    return table("Fixed costs beside their rivals", ["", "Tarry", "peer", "times as long"], rows)
