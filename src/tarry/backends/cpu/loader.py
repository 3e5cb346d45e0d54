"""From records to loaded code, by the shortest way that the caches allow.

Object code is stored under a hash of its IR. Generating that IR costs a fifth as much as compiling
it, so a second entry leads to the first from a hash of the record and of the generator's source.
That hash cannot see a constant that is patched at run time: such a test needs a store of its own.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any, NamedTuple

from tarry.backends.cpu import fingerprint, jit
from tarry.backends.cpu.llvm import Module
from tarry.backends.cpu.target import Target
from tarry.backends.protocol import CodeStore
from tarry.core import options
from tarry.core.metrics import counters

# Libraries kept loaded with no program to hold them. Each takes a few pages.
LOADED_LIBRARIES = 1024
# Compiling this much leaves megabytes idle, and takes far longer than giving them back does.
TRIMMED_IR_BYTES = 1 << 17


class Unit(NamedTuple):
    """One library to be made, by a generator that reads nothing but its two arguments."""

    generate: Callable[[Any, Target], Module]
    record: Any
    symbol: str
    is_kernel: bool = True
    """Whether the metrics count it."""


class Loader:
    def __init__(self, store: CodeStore, target: Target) -> None:
        self._store, self._target = store, target
        # A unit's list is empty until it holds the library.
        self._holder: Callable[[Unit], list[jit.Library]] = lru_cache(LOADED_LIBRARIES)(
            lambda _: []
        )

    def load(self, units: Iterable[Unit]) -> dict[Unit, jit.Library]:
        """Give all of a program's units at once: those that are new are compiled side by side."""
        holders = {unit: self._holder(unit) for unit in units}
        missing = [unit for unit, holder in holders.items() if not holder]
        for unit, code in zip(missing, self._object_codes(missing)):
            holders[unit].append(jit.Library(code, unit.symbol))
        return {unit: holder[0] for unit, holder in holders.items()}

    def _object_codes(self, units: list[Unit]) -> list[bytes]:
        store, target = self._store, self._target
        keys: list[str] = []
        codes: dict[str, bytes] = {}
        uncompiled: dict[str, str] = {}
        for unit in units:
            shortcut = self._shortcut(unit)
            key = (store.get(shortcut) or b"").decode() if shortcut else ""
            if not key or (code := store.get(key)) is None:
                ir = unit.generate(unit.record, target).close()
                key = jit.key_of(ir, target)
                code = store.get(key)
                if shortcut:
                    store.put(shortcut, key.encode())
                if code is None:
                    uncompiled[key] = ir
            if code is not None:
                codes[key] = code
            keys.append(key)

        compiled = jit.object_codes(list(uncompiled.values()), target, options.current().threads)
        if sum(map(len, uncompiled.values())) > TRIMMED_IR_BYTES:
            jit.release_memory()
        for key, code in zip(uncompiled, compiled):
            store.put(key, code)
            codes[key] = code
        for unit, key in zip(units, keys):
            # Two records may give the same IR, which is compiled for the first.
            if uncompiled.pop(key, None) is None:
                counters.kernels_loaded += unit.is_kernel
            else:
                counters.kernels_compiled += unit.is_kernel
        return [codes[key] for key in keys]

    def _shortcut(self, unit: Unit) -> str | None:
        generator = fingerprint.of_generator()
        if generator is None:
            return None
        names = unit.generate.__module__, unit.generate.__qualname__
        record = fingerprint.of_record((*names, unit.record, self._target, jit.LLVM_VERSION))
        return record and hashlib.sha256(generator + record.encode()).hexdigest()
