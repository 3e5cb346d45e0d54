"""Evaluation at the level of nodes. The reference back end takes every buffer that is donated."""

import gc
import os
import sys
import threading
import weakref

import numpy as np
import pytest

from tarry.backends.reference.backend import ReferenceProgram
from tarry.core import options
from tarry.core.buffer import Buffer
from tarry.core.device import REFERENCE
from tarry.core.dtypes import float64
from tarry.core.errors import TraceError
from tarry.core.metrics import metrics
from tarry.core.sizes import Symbol
from tarry.ir import build
from tarry.runtime import evaluate as evaluation
from tarry.runtime.evaluate import evaluate
from tarry.runtime.holders import is_sole_holder
from tarry.runtime.program_cache import PROGRAM_NODES, ProgramCache
from tests.support.nodes import apply, data, is_settled, read, total


@pytest.fixture
def runs(monkeypatch):
    """The donated inputs and a weak reference to the program, for each run."""
    seen, run = [], ReferenceProgram.run

    def spy(self, *arguments):
        seen.append((set(self._donated), weakref.ref(self)))
        return run(self, *arguments)

    monkeypatch.setattr(ReferenceProgram, "run", spy)
    return seen


def test_new_data_and_scalars_reuse_the_program(runs):
    before = metrics()
    for step in range(4):
        result = read(apply("multiply", data([step, 1.0]), step + 0.5))
        assert result.tolist() == [step * (step + 0.5), step + 0.5]
    work = metrics() - before
    assert (work.programs_built, work.programs_run) == (1, 4)


def test_the_order_in_which_inputs_were_made_does_not_matter(runs):
    a, b = data([5.0]), data([3.0])
    before = metrics()
    assert [read(apply("subtract", *pair)).item() for pair in ((a, b), (b, a))] == [2.0, -2.0]
    assert (metrics() - before).programs_built == 1


def test_fusion_is_part_of_the_key(runs):
    for fuse in (True, False, True):
        with options.options(fuse=fuse):
            read(apply("exp", data([0.0])))
    assert runs[0][1]() is runs[2][1]() is not runs[1][1]()


def test_data_and_repeated_roots(runs):
    x = data([1.0])
    evaluate([x], REFERENCE)
    assert not runs
    y = apply("negate", x)
    evaluate([y, x, y], REFERENCE)
    assert (read(x).item(), read(y).item(), len(runs)) == (1.0, -1.0, 1)


def test_the_least_recently_used_program_is_dropped_at_once(runs, monkeypatch):
    monkeypatch.setattr(evaluation, "cache", ProgramCache(2 * PROGRAM_NODES + 10))
    gc.disable()
    try:
        for name in ("exp", "sin", "exp", "cos"):
            read(apply(name, data([0.0])))
        assert [program() is not None for _, program in runs] == [True, False, True, True]
    finally:
        gc.enable()


def test_an_input_that_nobody_holds_is_donated(runs):
    x = apply("add", data([1.0]), 1.0)
    assert (read(x).item(), runs[0][0]) == (2.0, {0})


HOLDERS = {
    "the node": lambda x: x,
    "its buffer": lambda x: x.payload,
    "a snapshot": lambda x: x.payload.array((1,), float64),
    "a pending reader": lambda x: apply("negate", x),
    "another node of the same buffer": lambda x: build.data(x.payload, (), float64),
}


@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
def test_an_input_that_is_held_is_not_donated_even_by_a_cached_plan(runs, hold):
    for is_held in (False, True, False, True):
        x = data([1.0])
        holder = hold(x) if is_held else None
        x = apply("add", x, 1.0)
        assert read(x).item() == 2.0
        assert runs[-1][0] == (set() if is_held else {0})
        del holder


def test_borrowed_memory_is_not_donated(runs):
    read(apply("add", build.data(Buffer.borrow(np.ones(1)), (1,), float64), 1.0))
    assert runs[0][0] == set()


def test_an_input_behind_a_node_that_stays_pending_is_not_donated(runs):
    view = build.transpose(data([[1.0, 2.0]]), (1, 0))
    assert read(total(view)).item() == 3.0
    assert not is_settled(view)
    assert runs[0][0] == set()
    assert read(view).tolist() == [[1.0], [2.0]]


def test_a_tracer_only_makes_donation_rarer():
    x = data([1.0])

    def tracer(frame, event, argument):
        len(frame.f_locals)  # This makes a copy of them, as a debugger would.
        return tracer

    previous = sys.gettrace()
    sys.settrace(tracer)
    try:
        read(apply("add", x, 1.0))
    finally:
        sys.settrace(previous)
    assert read(x).item() == 1.0


def test_sole_holder():
    cell = [data([1.0])]
    answers = [is_sole_holder(cell[0])]
    for hold in HOLDERS.values():
        holder = hold(cell[0])
        answers.append(is_sole_holder(cell[0]))
        del holder
    cell[0] = apply("exp", cell[0])
    answers.append(is_sole_holder(cell[0]))
    assert answers == [True] + [False] * (len(HOLDERS) + 1)


def test_costly_intermediates_are_kept_and_cheap_ones_are_not():
    x = data(np.ones((2, 2)))
    cheap, fill = apply("add", x, 1.0), build.scalar(1.0, (2, 2), float64)
    costly, product = apply("exp", cheap), build.dot(x, fill)
    after_kept = apply("add", costly, product)
    read(total(after_kept))
    settled = [is_settled(each) for each in (cheap, fill, costly, product, after_kept)]
    assert settled == [False, False, True, True, False]
    assert read(after_kept) == pytest.approx(np.full((2, 2), np.exp(2) + 2))


def test_holding_a_view_keeps_what_it_views():
    x = data(np.ones((2, 2)))
    view = build.reshape(build.dot(x, x), (4,))
    read(total(view))
    assert not is_settled(view)
    assert is_settled(view.operands[0])


def test_a_broadcast_product_is_not_kept_but_what_feeds_it_is():
    x = data(np.ones((600, 1)))
    column = build.broadcast(apply("exp", x), (600, 600))
    product = apply("exp", apply("subtract", column, build.transpose(column, (1, 0))))
    assert read(total(product)).item() == 360000.0
    assert not is_settled(product)
    assert is_settled(column.operands[0])


def test_an_update_loop_is_steady_from_its_first_step(runs):
    x, before = data(np.zeros(8)), metrics()
    for step in range(1, 6):
        x = apply("add", apply("multiply", x, 1.0), 2.0)
        assert read(total(x)).item() == 16.0 * step
    assert (metrics() - before).programs_built == 1
    assert [donated for donated, _ in runs] == [{0}] * 5


def test_an_accumulator_of_broadcasts_does_not_grow_for_ever():
    row, x = data(np.ones(512)), build.scalar(0.0, (512, 512), float64)
    for _ in range(20):
        x = apply("add", x, build.broadcast(row, x.shape))
        read(total(x))
    assert is_settled(x)


def test_a_chain_of_movement_does_not_grow_for_ever():
    x, depths = data(np.ones((2, 3))), []
    for _ in range(60):
        x = build.transpose(x, (1, 0))
        read(total(x))
        depths.append(x.depth)
    assert max(depths) < 20


@pytest.mark.parametrize("failure", [MemoryError, KeyboardInterrupt])
def test_a_failure_before_the_run_leaves_everything_as_it_was(monkeypatch, failure):
    def fail(*arguments):
        raise failure

    x = apply("add", data([1.0]), 1.0)
    with monkeypatch.context() as patch, pytest.raises(failure):
        patch.setattr(ReferenceProgram, "run", fail)
        read(x)
    assert read(x).item() == 2.0


def test_an_interrupted_update_is_never_applied_twice(monkeypatch):
    run = ReferenceProgram.run

    def interrupt(*arguments):
        run(*arguments)
        raise KeyboardInterrupt

    x, other = apply("add", data([1.0]), 1.0), data([5.0])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ReferenceProgram, "run", interrupt)
        read(x)
    y = apply("add", other, 1.0)
    evaluate([x, y], REFERENCE)
    assert read(y).item() == 6.0
    with pytest.raises(RuntimeError, match="did not finish"):
        read(x)


def test_traced_values_cannot_be_evaluated():
    read(apply("exp", data([1.0])))
    for node in (apply("exp", build.parameter(0, (1,), float64)), build.size(Symbol("n"), ())):
        with pytest.raises(TraceError, match="has no value"):
            read(node)


def test_threads_run_a_shared_graph_once():
    x, before, results = apply("add", data(np.ones(10000)), 1.0), metrics(), []
    threads = [threading.Thread(target=lambda: results.append(read(x).sum())) for _ in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [20000.0] * 8
    assert (metrics() - before).programs_run == 1


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning", "ignore:.*fork:RuntimeWarning")
def test_a_child_forked_during_an_evaluation_can_evaluate():
    entered, finish = threading.Event(), threading.Event()

    def evaluating():
        with evaluation.graph_lock():
            entered.set()
            finish.wait()

    thread = threading.Thread(target=evaluating)
    thread.start()
    entered.wait()
    if (child := os.fork()) == 0:
        os._exit(0 if evaluation.graph_lock().acquire(blocking=False) else 1)
    finish.set()
    thread.join()
    assert os.waitpid(child, 0)[1] == 0
