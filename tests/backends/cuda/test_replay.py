"""CUDA graphs must give what plain launches would, whatever changes between calls."""

import gc
import itertools
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import tarry as ty
from tarry import models
from tarry.backends.cuda import devices, driver, replay
from tests.models import tiny
from tests.support.gpu.machine import IS_REAL, needs_emulator


@pytest.fixture(autouse=True)
def _one_kernel_for_each_operation(gpu):
    with ty.options(device="cuda", fuse=False):
        yield


def chain(x, y, scale):
    return (x * y * scale * y) * (x * x), x * scale


def whole_numbers(rng, *shape):
    return rng.integers(-3, 4, shape).astype(np.float32)


def assert_right(function, compiled, *arguments):
    tensors = [ty.asarray(each) if isinstance(each, np.ndarray) else each for each in arguments]
    results = compiled(*tensors)
    for result, expected in zip(results, function(*arguments), strict=True):
        np.testing.assert_array_equal(result.numpy(), expected)
    return tensors, results


def test_a_steady_call_is_one_launch(gpu):
    fast, x = ty.compile(chain), ty.asarray(np.full(40, 2, np.float32))
    for _ in range(4):
        fast(x, x.copy(), 3.0)
    gpu.calls.clear()
    before = ty.metrics()
    fast(x, x.copy(), 3.0)
    assert gpu.calls["cuGraphLaunch"] == 1 and (ty.metrics() - before).kernels_run == 6
    assert not gpu.calls["cuLaunchKernel"] + gpu.calls["cuMemAlloc"] + gpu.calls["cuGraphCreate"]


def test_addresses_scalars_and_sizes_may_change_at_every_call(gpu):
    fast, rng, kept = ty.compile(chain), np.random.default_rng(0), []
    for _ in range(40):
        length = int(rng.choice([40, 40, 44, 400, 2000, 0]))
        scale = float(rng.choice([0.0, -0.0, 2.0, 3.0]))
        x, y = whole_numbers(rng, 2, length)
        # Nothing waits between the calls, and each keeps its memory from the next.
        kept.append((fast(ty.asarray(x), ty.asarray(y), scale), chain(x, y, scale)))
    assert gpu.calls["cuGraphLaunch"] > 15 > gpu.calls["cuGraphCreate"]
    for results, expected in kept:
        assert [x.numpy().tobytes() for x in results] == [x.tobytes() for x in expected]


def test_only_the_kernels_that_see_a_change_are_told(gpu):
    def step(state, scale):
        state *= (state * state * state * state * state) * scale

    fast, state = ty.compile(step), ty.asarray(np.ones(40, np.float32))
    for _ in range(4):
        fast(state, 1.0)
    gpu.calls.clear()
    fast(state, 1.0)
    assert not gpu.calls["cuGraphExecKernelNodeSetParams"]
    fast(state, 2.0)
    assert gpu.calls["cuGraphExecKernelNodeSetParams"] == 1 and state.tolist() == [2] * 40


def test_an_interrupted_change_leaves_no_stale_graph(monkeypatch):
    fast, (x, y) = ty.compile(chain), whole_numbers(np.random.default_rng(0), 2, 40)
    tensors = ty.asarray(x), ty.asarray(y)
    for _ in range(4):
        fast(*tensors, 2.0)
    change = driver.change_kernel

    def interrupted(*arguments):
        change(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(driver, "change_kernel", interrupted)
        fast(ty.asarray(y), ty.asarray(x), 3.0)
    assert [each.tolist() for each in fast(*tensors, 2.0)] == [e.tolist() for e in chain(x, y, 2)]


def layers(x, weight):
    hidden = (x @ weight) * 2 * 3
    hidden = (hidden @ weight) * 2 * 2
    return ((hidden @ weight) * 2 * 3,)


def test_a_library_call_whose_addresses_keep_moving_leaves_the_graph(gpu):
    fast, rng, kept = ty.compile(layers), np.random.default_rng(0), []
    weight = whole_numbers(rng, 32, 32)
    on_gpu = ty.asarray(weight)
    for _ in range(12):
        x = whole_numbers(rng, 32, 32)
        kept.append(tensor := ty.asarray(x))
        gpu.calls.clear()
        (result,) = fast(tensor, on_gpu)
        np.testing.assert_array_equal(result.numpy(), layers(x, weight)[0])
    # The first product reads the argument, and the last writes the result.
    assert gpu.calls["cuGraphLaunch"] == 2 and not gpu.calls["cuGraphCreate"]
    assert not gpu.calls["cuLaunchKernel"]


def interrupting(function, line_number, handler):
    """Call `function`, and `handler` before that line of the back end's, as a signal would.

    It gives the function's result, and how many such lines there were.
    """
    folder, lines = str(Path(driver.__file__).parent), itertools.count()

    def trace(frame, event, _):
        if event == "line" and next(lines) == line_number:
            handler()
        return trace if frame.f_code.co_filename.startswith(folder) else None

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        return function(), next(lines)
    finally:
        sys.settrace(previous)


def test_a_signal_handler_may_call_the_function_that_it_interrupts():
    fast = ty.compile(lambda x: x * x * x * x * x, args=[ty.InputInfo((ty.Dim("n"),), ty.float32)])
    lengths, handled = itertools.count(100, 4), []

    def handler():
        handled.append(fast(ty.asarray(np.full(40, 3, np.float32))))

    for line in itertools.count(0, 5):
        # A new length each time, so that its commands are written during the call.
        x = ty.asarray(np.full(length := next(lengths), 2, np.float32))
        result, lines = interrupting(partial(fast, x), line, handler)
        assert result.tolist() == [32] * length
        if line >= lines:
            break
    assert len(handled) > 30 and all(each.tolist() == [243] * 40 for each in handled)


def test_tf32_is_chosen_at_each_call():
    x = ty.asarray(np.full((32, 32), 1 + 2**-13, np.float32))
    ones, spec = ty.asarray(np.eye(32, dtype=np.float32)), ty.InputInfo((32, 32), ty.float32)
    for multiply in (ty.matmul, ty.compile(ty.matmul), ty.compile(ty.matmul, args=[spec, spec])):
        for tf32 in (False, True, False):
            with ty.options(tf32=tf32):
                found = multiply(x, ones)[0, 0].item()
            # The real library is free to keep full precision for so small a product.
            assert found == (1 if tf32 else 1 + 2**-13) or (IS_REAL and found == 1 + 2**-13)


@needs_emulator
def test_graphs_are_limited_and_die_with_their_program(gpu, monkeypatch):
    def alive():
        gc.collect()
        with (first := devices.gpu_of(ty.Device("cuda"))):
            first.destroy_retired()
        return gpu.live("executable")

    monkeypatch.setattr(replay, "MOST_FORMS", 2)
    before, rng = alive(), np.random.default_rng(0)
    spec = ty.InputInfo((ty.Dim("rows"), 32), ty.float32)
    fast = ty.compile(layers, args=[spec, ty.InputInfo((32, 32), ty.float32)])
    for rows in (32, 48, 64, 80):  # Each has products of its own.
        for _ in range(3):
            assert_right(layers, fast, whole_numbers(rng, rows, 32), whole_numbers(rng, 32, 32))
    assert alive() == before + 2
    del fast
    assert alive() == before


@pytest.mark.slow
def test_a_decoder_launches_one_graph_for_each_token(gpu, tmp_path):
    weights = tiny.write_model(tmp_path, "llama")
    with ty.options(fuse=True):
        tokens = models.load(tmp_path).generate([1, 2, 3], max_tokens=24)
        found = list(itertools.islice(tokens, 12))
        gpu.calls.clear()
        found += tokens
    assert found == tiny.greedy("llama", weights, [1, 2, 3], 24)
    assert gpu.calls["cuGraphLaunch"] == 12 and not gpu.calls["cuGraphCreate"]
    assert not gpu.calls["cuLaunchKernel"] + gpu.calls["cuModuleLoadData"], gpu.calls
