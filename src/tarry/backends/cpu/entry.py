"""The driver as a built-in function of Python's, which costs a fraction of a call through ctypes.

It uses nothing but CPython's stable ABI.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import partial
from typing import Any

from tarry.backends.cpu import driver
from tarry.backends.cpu.llvm import Function, Module
from tarry.codegen.builder import Value
from tarry.core.dtypes import int64

ENTER = "enter"

_METH_FASTCALL = 0x80
_NUMBER, _BYTES = "PyLong_AsLongLong", "PyBytes_AsString"
_RELEASE, _REGAIN, _RESULT = "PyEval_SaveThread", "PyEval_RestoreThread", "PyLong_FromLongLong"
_IMPORTED = (_NUMBER, _BYTES, _RELEASE, _REGAIN, _RESULT)


class _MethodDefinition(ctypes.Structure):
    """`PyMethodDef`."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("address", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("documentation", ctypes.c_char_p),
    )


def python_function(name: str, *parameters: Any, result: Any = ctypes.c_size_t) -> Any:
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


def address_of(name: str) -> int:
    address = ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value
    assert address is not None
    return address


def keep_for_ever(value: object) -> None:
    python_function("Py_IncRef", ctypes.py_object)(value)


def imports() -> dict[str, int]:
    """What a module with the entry must be linked against."""
    return {name: address_of(name) for name in _IMPORTED}


def call_python(code: Function, name: str, *arguments: Value) -> Value:
    """Generate a call to one of CPython's functions, whose address the linker must be given."""
    code.module.declare(f"void @{name}()")
    return code.call(code.value(f"ptrtoint ptr @{name} to i64", int64), *arguments)


def add_to(module: Module) -> Module:
    """Add `enter(self, arguments, count)` to the driver. It calls `run` without the GIL."""
    code = module.function(ENTER, [int64] * 3)
    call = partial(call_python, code)
    objects = code.pointer(code.parameters[1], int64)
    readers = (_NUMBER, _BYTES, _BYTES, _NUMBER, _NUMBER)
    arguments = [call(reader, (objects + place).load()) for place, reader in enumerate(readers)]
    thread = call(_RELEASE)
    position = code.call(module.functions[driver.RUN], *arguments)
    call(_REGAIN, thread)
    code.finish(call(_RESULT, position))
    return module


def as_builtin(address: int) -> Callable[..., Any]:
    """The `METH_FASTCALL` code at `address`, which trusts its caller for its arguments."""
    definition = _MethodDefinition(b"run", address, _METH_FASTCALL, None)
    keep_for_ever(definition)
    create = python_function("PyCFunction_NewEx", *[ctypes.c_void_p] * 3, result=ctypes.py_object)
    builtin: Callable[..., Any] = create(ctypes.addressof(definition), None, None)
    return builtin
