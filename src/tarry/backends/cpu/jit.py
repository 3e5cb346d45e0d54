"""From LLVM IR to object code, and from object code to an address in this process."""

from __future__ import annotations

import hashlib
import itertools
import os
import threading
from collections.abc import Mapping
from functools import cache, lru_cache
from typing import Any

import llvmlite.binding as llvm

from tarry.backends.cpu.target import Target
from tarry.backends.protocol import CodeStore
from tarry.core.metrics import counters

# LLVM's global context serves one thread at a time. It is held across `fork`, so that a child
# never inherits a half-finished compilation.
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
def _machine(target: Target) -> Any:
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


def _parse(ir: str, target: Target) -> Any:
    module = llvm.parse_assembly(ir)
    module.triple = target.triple
    module.data_layout = str(_machine(target).target_data)
    module.verify()
    return module


def object_code(ir: str, target: Target) -> bytes:
    """No optimiser runs: the IR is already vectorised, and the passes would only cost time."""
    with _lock, _parse(ir, target) as module:
        return bytes(_machine(target).emit_object(module))


def assembly(ir: str, target: Target) -> str:
    with _lock, _parse(ir, target) as module:
        return str(_machine(target).emit_assembly(module))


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


def cached_object_code(ir: str, target: Target, store: CodeStore, *, counted: bool) -> bytes:
    """Object code from the store if it is there. `counted` says that `ir` is a kernel.

    The key is made of everything that LLVM is given, so it cannot leave anything out.
    """
    key = hashlib.sha256(f"{llvm.llvm_version_info}\n{target}\n{ir}".encode()).hexdigest()
    code = store.get(key)
    if code is None:
        code = object_code(ir, target)
        store.put(key, code)
        counters.kernels_compiled += counted
    else:
        counters.kernels_loaded += counted
    return code
