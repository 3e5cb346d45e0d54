"""A native test that some dicts and attributes still hold the very same objects.

Python would touch each of those objects, and after a model's step none of them is in the cache.
This compares their addresses alone, through CPython's stable ABI, with the GIL held.
"""

from __future__ import annotations

from array import array
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

from tarry.backends.cpu import entry, jit
from tarry.backends.cpu.llvm import Module
from tarry.backends.cpu.target import host_target
from tarry.core.dtypes import int64

_COMPARE = "compare"
_IMPORTED = ("PyBytes_AsString", "PyDict_Next", "PyObject_GetAttr", "Py_DecRef", "PyBool_FromLong")
_HEADER = 3


def checker(
    dicts: Sequence[tuple[dict[Any, Any], Sequence[Any]]],
    name: str,
    holders: Sequence[tuple[Any, Any]],
) -> Callable[[], bool]:
    """A test that each dict has the values beside it, in order, and each holder that as `name`."""
    table = array("q", [len(dicts), len(holders), id(name)])
    table.extend(id(each) for each, _ in (*dicts, *holders))
    table.extend(id(value) for _, value in holders)
    for _, values in dicts:
        table.extend([*map(id, values), 0])
    # The second argument is never read. It keeps the addresses from being reused.
    return partial(_builtin(), table.tobytes(), (dicts, name, holders))


@cache
def _builtin() -> Callable[..., bool]:
    code = jit.object_code(str(_generate()), host_target())
    imports = {name: entry.address_of(name) for name in _IMPORTED}
    library = jit.Library(code, _COMPARE, imports=imports)
    entry.keep_for_ever(library)
    return entry.as_builtin(library.addresses[_COMPARE])


def _generate() -> Module:
    module = Module(host_target())
    code = module.function(_COMPARE, [int64] * 3)
    call = partial(entry.call_python, code)
    argument = code.pointer(code.parameters[1], int64).load()
    table = code.pointer(call("PyBytes_AsString", argument), int64)
    dict_count, holder_count, name = ((table + k).load() for k in range(_HEADER))
    dicts = table + _HEADER
    holders = dicts + dict_count
    attributes = holders + holder_count
    values = attributes + holder_count
    with code.loop(0, dict_count + holder_count) as k:
        code.pointer((dicts + k).load(), int64).prefetch()

    zero = code.constant(0, int64)
    position, value = code.local_array(1, int64), code.local_array(1, int64)
    # The bits in which any address has differed, and the place among the expected values.
    state = [zero, zero]
    with code.loop(0, dict_count, carry=state) as k:
        position.store(0)
        with code.repeat(state) as again:
            value.store(0)  # It stays so past the last value, as the table has it.
            call("PyDict_Next", (dicts + k).load(), position.address, zero, value.address)
            expected = (values + state[1]).load()
            state[:] = state[0] | (value.load() ^ expected), state[1] + 1
            again.append(expected.differs(0))
    with code.loop(0, holder_count, carry=state) as k:
        found = call("PyObject_GetAttr", (holders + k).load(), name)
        call("Py_DecRef", found)
        state[0] |= found ^ (attributes + k).load()
    code.finish(call("PyBool_FromLong", state[0].equals(0).choose(zero + 1, zero)))
    return module
