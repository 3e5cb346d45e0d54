import ctypes
import dataclasses
import os
import subprocess
import sys
import threading
import time
import tomllib
from pathlib import Path

import pytest

import tarry as ty
from tarry.backends.cpu import fingerprint, jit
from tarry.backends.cpu.llvm import Module
from tarry.backends.cpu.loader import Loader, Unit
from tarry.backends.cpu.target import host_target
from tarry.core.dtypes import int64
from tarry.core.sizes import Symbol, Variable
from tarry.ir.literal import Literal
from tarry.runtime.disk_cache import DiskCache

CHECKOUT = Path(__file__).resolve().parents[3]

generated = []


def adder(number, target):
    generated.append(number)
    module = Module(target)
    code = module.function("add", [int64])
    code.finish(code.parameters[0] + number)
    return module


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Loads adders as a new process would, and says which were generated and how many compiled."""

    def run(*numbers, generator=b"one release"):
        monkeypatch.setattr(fingerprint, "of_generator", lambda: generator)
        generated.clear()
        before = ty.metrics()
        loader = Loader(DiskCache(tmp_path), host_target())
        libraries = loader.load(Unit(adder, number, "add") for number in numbers)
        signature = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)
        sums = [signature(library.addresses["add"])(100) for library in libraries.values()]
        assert sums == [100 + number for number in numbers]
        return generated.copy(), (ty.metrics() - before).kernels_compiled

    return run


def test_a_record_that_was_seen_before_generates_no_ir(load):
    assert load(1, 2) == ([1, 2], 2)
    assert load(2, 3, 1) == ([3], 1)


@pytest.mark.parametrize("generator", [b"another release", None])
def test_another_generator_makes_its_own_ir_and_shares_only_what_is_equal(load, generator):
    load(1)
    assert load(1, generator=generator) == ([1], 0)
    assert load(1, generator=generator) == ([] if generator else [1], 0)


def test_either_entry_may_be_missing(load, tmp_path):
    load(1)
    shortcut, code = sorted(tmp_path.glob("kernels/*/*"), key=lambda path: path.stat().st_size)
    code.unlink()
    assert load(1) == ([1], 1)
    shortcut.unlink()
    assert load(1) == ([1], 0)
    assert load(1) == ([], 0)


def test_source_is_vouched_for_only_if_it_has_not_changed_since_the_import(tmp_path):
    assert fingerprint.of_source(tmp_path, time.time() + 60) is None
    files = [tmp_path / name / "inner" / "rules.py" for name in fingerprint.GENERATING_PACKAGES]
    for path in files:
        path.parent.mkdir(parents=True)
        path.write_text("")
    found = {fingerprint.of_source(tmp_path, time.time() + 60)}
    for path in files:
        path.write_text("LANES = 8")
        os.utime(path, (0, 0))
        found.add(fingerprint.of_source(tmp_path, time.time() + 60))
    assert None not in found
    assert len(found) == len(files) + 1
    assert fingerprint.of_source(tmp_path, time.time() - 60) is None


def test_the_packages_that_are_hashed_are_all_that_a_back_end_may_import():
    settings = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())
    layers = settings["tool"]["importlinter"]["contracts"][0]["layers"]
    assert tuple(layers[layers.index("backends") :]) == fingerprint.GENERATING_PACKAGES


def test_records_that_differ_anywhere_have_different_hashes():
    n, namesake = Symbol("n"), Symbol("n")
    target = host_target()
    records = [
        *[(x,) for x in (0, 0.0, -0.0, False, None, "0", b"0", (), frozenset(), "a,b")],
        *[("a", "b"), ((1, 2), 3), (1, (2, 3)), (n, n), (n, namesake)],
        *[(x,) for x in (n, n + 1, 2 * n, n * n, n // 2, n % 2, n * namesake)],
        *[
            (x,)
            for x in (Symbol("n", 1), Symbol("n", hint=1), Variable("n", n), Variable("n", n + 1))
        ],
        *[(Literal.of(x, dtype),) for x in (0.0, -0.0) for dtype in (ty.float16, ty.bfloat16)],
        *[(target,), (dataclasses.replace(target, features=""),)],
    ]
    hashes = set(map(fingerprint.of_record, records))
    assert None not in hashes
    assert len(hashes) == len(records)
    assert fingerprint.of_record((1, [2])) is None


PROGRAMS = """
import sys, numpy as np, tarry as ty
from tarry.backends.cpu import fingerprint, loader
from tarry.core.sizes import Symbol

fingerprint.of_generator = lambda: b"one release"
earlier = [Symbol("p0") for _ in range(int(sys.argv[1]))]
# The driver is found by its IR, so it is loaded before IR is forbidden.
(ty.ones(3) + 1).eval()
if earlier:
    loader.Module.__str__ = None
x = ty.asarray(np.arange(4096, dtype=np.float32).reshape(64, 64) % 5, device="cpu")
rows = ty.argmax(x, axis=0)
print(ty.sum(ty.softmax(x @ x.T)[rows] @ ty.cumulative_sum(ty.sort(x), axis=0)).item())
"""


def test_a_second_process_finds_every_kind_of_kernel_by_its_record(tmp_path):
    environment = os.environ | {"TARRY_CACHE_DIR": str(tmp_path), "TARRY_DEVICE": "cpu"}
    first, second = (
        subprocess.check_output([sys.executable, "-c", PROGRAMS, count], env=environment)
        for count in ("0", "1000")
    )
    assert first == second


def test_code_is_the_same_on_any_number_of_threads():
    irs = [str(adder(number, host_target())) for number in range(12)]
    expected = [jit.object_code(ir, host_target()) for ir in irs]
    assert jit.object_codes(irs, host_target(), threads=4) == expected


def test_an_error_on_any_thread_reaches_the_caller_and_leaves_none_running():
    irs = [str(adder(number, host_target())) for number in range(4)]
    for wrong in ("x", "x" * 10_000):
        with pytest.raises(RuntimeError, match="parsing error"):
            jit.object_codes([*irs, wrong], host_target(), threads=3)
    assert "tarry-compile" not in [thread.name for thread in threading.enumerate()]


def test_the_caller_compiles_alone_if_no_thread_can_start(monkeypatch):
    def refuse(self):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    irs = [str(adder(number, host_target())) for number in range(2)]
    assert len(set(jit.object_codes(irs, host_target(), threads=2))) == 2


@pytest.mark.skipif(not jit.CAN_COMPILE_IN_PARALLEL, reason="uses llvmlite's internals")
def test_helpers_are_not_stopped_by_a_lock_that_an_interruption_left_held():
    irs, codes = [str(adder(number, host_target())) for number in range(4)], []

    def interrupted_earlier():
        jit.ffi.lib._lock.__enter__()
        codes.extend(jit.object_codes(irs, host_target(), threads=3))

    caller = threading.Thread(target=interrupted_earlier, daemon=True)
    caller.start()
    caller.join(60)
    assert len(set(codes)) == 4


def test_a_module_that_an_interruption_left_open_keeps_its_context(monkeypatch):
    parse, left_open = jit.llvm.parse_assembly, []

    def interrupted(ir, context):
        left_open.append(parse(ir, context))
        raise KeyboardInterrupt

    monkeypatch.setattr(jit.llvm, "parse_assembly", interrupted)
    with pytest.raises(KeyboardInterrupt):
        jit.object_code("define void @kept() {\n  ret void\n}", host_target())
    assert "@kept" in str(left_open.pop())


def test_memory_is_given_back_after_a_large_compile_alone(load, monkeypatch):
    releases = []
    monkeypatch.setattr(jit, "release_memory", lambda: releases.append(True))
    load(1)
    assert not releases
    monkeypatch.setattr("tarry.backends.cpu.loader.TRIMMED_IR_BYTES", 0)
    load(1)
    assert not releases
    load(2, 3)
    assert len(releases) == 1
