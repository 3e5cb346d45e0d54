"""From LLVM IR to object code, and from object code to an address in this process."""

from __future__ import annotations

import ctypes
import hashlib
import itertools
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from typing import Any

import llvmlite
import llvmlite.binding as llvm
from llvmlite.binding import ffi

from tarry.backends.cpu.target import Target
from tarry.backends.protocol import CodeStore
from tarry.core.metrics import counters

LLVM_VERSION: tuple[int, ...] = llvm.llvm_version_info

# llvmlite lets one thread at a time into LLVM, though threads that share no context and no machine
# need not take turns. Going round its lock uses its internals, which were read in these releases.
CAN_COMPILE_IN_PARALLEL = llvmlite.__version__.startswith("0.50.")
# Each thread's machine takes some megabytes, and few programs have new kernels for more.
MOST_COMPILING_THREADS = 8

# The machines and the linker serve one caller at a time. The lock is held across `fork`, so that a
# child never inherits a half-finished compilation.
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )

# A linker keeps about 9 kB for each library that it has ever held, so it is replaced after this
# many. It then lives only as long as one of them does.
LIBRARIES_PER_LINKER = 64

_library_numbers = itertools.count()


@cache
def _machine(target: Target, number: int) -> Any:
    """Each thread of a compilation has one of its own."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=2, reloc="pic", codemodel="small", jit=True
    )


@lru_cache(maxsize=1)
def _linker(generation: int) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # JITLink keeps a library in one piece. The older linker maps code and constants separately,
    # and aborts when they land more than 2 GB apart.
    return llvm.create_lljit_compiler(use_jit_link=True)


@contextmanager
def _parsed(ir: str, target: Target, machine: Any) -> Iterator[Any]:
    # A context keeps every constant that it has seen, so each module gets a new one.
    with llvm.create_context() as context:
        try:
            with llvm.parse_assembly(ir, context) as module:
                module.triple = target.triple
                module.data_layout = str(machine.target_data)
                module.verify()
                yield module
        except BaseException:
            # Ctrl-C can leave the module open in a traceback. Freeing the context would free it
            # too, and then it would be freed again.
            context.detach()
            raise


def _emit_unlocked(machine: Any, module: Any) -> bytes:
    """`machine.emit_object(module)`, but leaving llvmlite's lock free while LLVM works."""
    with ffi.OutputString() as error:
        buffer = ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn(machine, module, 1, error)
        if not buffer:
            raise RuntimeError(str(error))
    try:
        start, size = ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer)
        return ctypes.string_at(start, size)
    finally:
        ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)


def object_code(ir: str, target: Target) -> bytes:
    """No optimiser runs: the IR is already vectorised, and the passes would only cost time."""
    with _lock, _parsed(ir, target, _machine(target, 0)) as module:
        return bytes(_machine(target, 0).emit_object(module))


def object_codes(irs: Sequence[str], target: Target, threads: int) -> list[bytes]:
    """The `object_code` of each, on up to `threads` threads."""
    threads = min(threads, len(irs), MOST_COMPILING_THREADS)
    if threads < 2 or not CAN_COMPILE_IN_PARALLEL:
        return [object_code(ir, target) for ir in irs]
    # Taken from the end, longest first, so that the threads finish together.
    waiting = sorted(irs, key=len)
    codes: dict[str, bytes] = {}

    def work(machine: Any) -> None:
        while True:
            try:
                ir = waiting.pop()
            except IndexError:
                return
            with _parsed(ir, target, machine) as module:
                codes[ir] = _emit_unlocked(machine, module)

    with _lock:
        own, *others = (_machine(target, number) for number in range(threads))
        try:
            with _helped(work, others):
                try:
                    work(own)
                finally:
                    waiting.clear()
        except BaseException:
            # A second Ctrl-C can leave a helper at work, and its machine must not be lent again.
            _machine.cache_clear()
            raise
    # What a helper failed at is tried again here, where its error reaches the caller.
    return [codes.get(ir) or object_code(ir, target) for ir in irs]


@contextmanager
def _helped(work: Callable[[Any], None], machines: Sequence[Any]) -> Iterator[None]:
    """Run `work` with each machine on a thread, if the system has one, and wait for them all."""

    def quietly(machine: Any) -> None:
        with suppress(Exception):
            work(machine)

    started = []
    try:
        # No thread can start while Python exits, or past the limit on a process.
        with suppress(RuntimeError):
            for machine in machines:
                helper = threading.Thread(target=quietly, args=[machine], name="tarry-compile")
                helper.start()
                started.append(helper)
        yield
    finally:
        _release_stray_holds()
        for helper in started:
            helper.join()


def _release_stray_holds() -> None:
    """llvmlite's lock is taken in Python, so Ctrl-C can leave it held and the helpers waiting."""
    with suppress(RuntimeError):  # This thread does not hold it, or no longer does.
        while True:
            ffi.lib._lock._lock.release()


def release_memory() -> None:
    """Give the system what LLVM has freed. glibc would keep it, where no tensor can use it."""
    if hasattr(ctypes.pythonapi, "malloc_trim"):
        ctypes.pythonapi.malloc_trim(ctypes.c_size_t(0))


def assembly(ir: str, target: Target) -> str:
    with _lock, _parsed(ir, target, _machine(target, 0)) as module:
        return str(_machine(target, 0).emit_assembly(module))


class Library:
    """Loaded object code, which is unloaded when this object dies."""

    def __init__(self, code: bytes, *names: str, imports: Mapping[str, int] | None = None) -> None:
        builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        for name in names:
            builder.export_symbol(name)
        for name, address in (imports or {}).items():
            builder.import_symbol(name, address)
        with _lock:
            number = next(_library_numbers)
            self._tracker = builder.link(_linker(number // LIBRARIES_PER_LINKER), f"tarry{number}")
        self.addresses: dict[str, int] = {name: self._tracker[name] for name in names}


def key_of(ir: str, target: Target) -> str:
    """It is made of everything that LLVM is given, so it cannot leave anything out."""
    return hashlib.sha256(f"{LLVM_VERSION}\n{target}\n{ir}".encode()).hexdigest()


def cached_object_code(ir: str, target: Target, store: CodeStore, *, counted: bool) -> bytes:
    """Object code from the store if it is there. `counted` says that `ir` is a kernel."""
    key = key_of(ir, target)
    code = store.get(key)
    if code is None:
        code = object_code(ir, target)
        store.put(key, code)
        counters.kernels_compiled += counted
    else:
        counters.kernels_loaded += counted
    return code
