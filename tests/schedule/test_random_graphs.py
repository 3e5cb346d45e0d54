"""Random graphs on the CPU against the reference, with thresholds that small arrays reach."""

import pytest

from tarry.backends.cpu import gemm, plan, product_tasks, tiling
from tarry.backends.cpu.backend import CpuBackend
from tarry.backends.cpu.target import host_target
from tarry.core import sizes
from tarry.ir import primitives
from tarry.schedule import blocking, estimates, fusion, group, panels, recomputing, strips
from tarry.schedule.kernel import Fold, Panels, Ranking, Scan, Scattered, Table
from tarry.schedule.scheduler import schedule
from tests.support.guarded_memory import compare
from tests.support.random_graphs import RandomGraph

THRESHOLDS = {
    fusion: {"NEGLIGIBLE_WORK": 8},
    group: {"LARGEST_KERNEL": 128},
    estimates: {"SERIAL_WORK": 1024, "LONGEST_FOLD": 256, "ENOUGH_ROWS": 4},
    # A block must exceed SMALLEST_TYPICAL, or a symbolic count of blocks never looks smaller.
    blocking: {"BLOCK_ELEMENTS": 64, "FEWEST_ROWS": 4, "PRODUCT_DEPTH": 4},
    strips: {"STRIP_ROWS": 8, "CACHED_BYTES": 64, "FEWEST_STRIPS": 2},
    panels: {"FACTOR_BYTES": range(1 << 9, 1 << 12), "FEWEST_ROWS": 8},
    recomputing: {"SMALLEST": 1, "SHORTEST_WAIT": 2, "MARGIN": 0},
    plan: {"TASK_WORK": 64, "TRANSPOSED_BLOCK": 64},
    tiling: {
        "RIGHT_BLOCK_BYTES": 1 << 13,
        "BLOCK_SIDE": 64,
        "BLOCK_ROWS": 64,  # A symmetric product is one block, of up to BLOCK_SIDE rows.
        "FEWEST_BATCHES": 2,
    },
    product_tasks: {
        "RIGHT_BLOCK_BYTES": 1 << 13,
        "BLOCK_ROWS": 64,
        "SERIAL_PRODUCTS": 64,
        "FEWEST_ROWS": 8,
        "FEWEST_COLUMNS": 8,
    },
    gemm: {"BLOCK_SIDE": 64},
}
CACHES_OF_DECISIONS = (blocking._cut_one, panels._turn, plan.plan_kernel)

MECHANISMS = {
    *("cells", "merged folds", "sibling outputs", "table", "strip", "blocked fold"),
    *("split depth", "product", "symmetric product", "turned product", "scatter", "scan"),
    *("ranking", "update in place", "overwritten input", "empty at run time"),
    *("factor laid out ahead", "made again"),
}


class Store(dict):
    put = dict.__setitem__


@pytest.fixture
def backend(monkeypatch):
    for module, values in THRESHOLDS.items():
        for name, value in values.items():
            monkeypatch.setattr(module, name, value)
    for cache in CACHES_OF_DECISIONS:
        cache.cache_clear()
    yield CpuBackend(Store())
    for cache in CACHES_OF_DECISIONS:
        cache.cache_clear()


def mechanisms_in(scheduled):
    found = {"overwritten input": scheduled.memory.overwritten}
    seen = set()
    for launch in scheduled.launches:
        kernel = launch.part.kernel if launch.part else launch.kernel
        folds, product = kernel.find(Fold), plan.plan_kernel(kernel, host_target()).plan.product
        is_blocked = any(
            sizes.symbols_of(k.extent) & set(kernel.loops) for f in folds for k in f.loops
        )
        rows = product and tiling.find_product(kernel, host_target()).axes[0]
        found |= {
            "cells": any(node.primitive is primitives.CONCAT for node in launch.nodes[:-1]),
            "merged folds": any(fold.combiner.parts for fold in folds),
            "sibling outputs": len(set(launch.writes)) > 1,
            "table": any(type(table) is Table for table in kernel.find(Table)),
            "strip": launch.part,
            "blocked fold": is_blocked and not product,
            "split depth": is_blocked and product,
            "product": product,
            "symmetric product": product and product.is_symmetric,
            "turned product": product and sizes.coefficient_of(kernel.stores[0].index, rows) == 1,
            "factor laid out ahead": kernel.find(Panels),
            "made again": any(
                launch.nodes is earlier.nodes
                and launch.arrays[:-1] == earlier.arrays
                and launch.kernel.stores[0].index == earlier.kernel.stores[0].index
                and not launch.kernel.find(Fold)
                and not earlier.kernel.find(Fold)
                for earlier in scheduled.launches
            ),
            "scatter": kernel.find(Scattered),
            "scan": kernel.find(Scan),
            "ranking": kernel.find(Ranking),
            "update in place": launch.base,
        }
        seen |= {name for name, evidence in found.items() if evidence}
    return seen


def check(seed, backend):
    """Compare one graph at a few sizes. Returns the mechanisms that it used."""
    case, is_fused = RandomGraph(seed), seed % 16 > 0
    runs = [case.some_sizes() for _ in range(3 if case.symbols else 1)]
    try:
        compare(backend, case.graph, runs, case.scalars, case.donated, is_fused)
    except Exception as error:
        error.add_note(f"in the graph with seed {seed}")
        raise
    panel_bytes = tiling.Tile.panel_bytes(host_target())
    seen = mechanisms_in(schedule(case.graph, case.donated, is_fused, panel_bytes))
    return seen | {"empty at run time" for values in runs if 0 in values.values()}


@pytest.mark.parametrize(
    "seeds",
    [
        range(100),
        *(pytest.param(range(k, k + 500), marks=pytest.mark.slow) for k in range(100, 2100, 500)),
    ],
    ids=str,
)
def test_random_graphs_match_the_reference(seeds, backend):
    assert {name for seed in seeds for name in check(seed, backend)} == MECHANISMS
