"""Everything outside a function that its Python code could have looked at.

The search follows closures, the globals that the user's code names, containers, and the attributes
that any of the code found so far names. Of a module it takes every attribute.
"""

from __future__ import annotations

import array
import collections
import contextlib
import enum
import functools
import importlib.util
import sys
import weakref
from collections.abc import Callable, Container, Iterable, Mapping
from contextvars import ContextVar
from types import (
    BuiltinMethodType,
    CellType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tarry.core import tree
from tarry.core.device import Device
from tarry.core.dtypes import DType
from tarry.frontend.symbolic import Symbolic
from tarry.frontend.tensor import Tensor
from tarry.transforms.bytecode import mentions

MISSING: Any = type("Missing", (), {})()

ATOMS = (type(None), bool, int, float, complex, str, bytes, np.generic, DType, Device, enum.Enum)

_COLLECTIONS = (list, set, collections.deque, bytearray, array.array)
# Code that names one of these may read any attribute.
_REFLECTION = frozenset({"getattr", "vars", "__dict__", "attrgetter", "asdict", "astuple"})
# Code that names one of these may ask for an attribute that is not there yet.
_PROBING = _REFLECTION | {"hasattr", "AttributeError"}
# Using an instance runs none of these.
_CONSTRUCTION = frozenset({"__init__", "__new__", "__post_init__", "__init_subclass__", "__del__"})

_GRADIENTS = frozenset({"grad", "value_and_grad", "vjp"})
_GRADIENTS_MODULE = "tarry.transforms.gradients.api"


class Slot(NamedTuple):
    """One place that holds one value: `read(holder, key, MISSING)`."""

    read: Callable[[Any, Any, Any], Any]
    holder: Any
    key: Any
    name: Any
    """What the code calls it."""
    value: Any

    @property
    def identity(self) -> tuple[int, Any]:
        return id(self.holder), self.key

    @property
    def is_writable(self) -> bool:
        return self.read in (read_cell, getattr) or isinstance(self.holder, (dict, list))

    def put(self, value: Any) -> None:
        if value is MISSING:
            if isinstance(self.holder, dict):
                self.holder.pop(self.key, None)
            elif self.read in (read_cell, getattr):
                object.__delattr__(self.holder, self.key or "cell_contents")
        elif self.read in (read_cell, getattr):
            object.__setattr__(self.holder, self.key or "cell_contents", value)
        elif self.is_writable:
            self.holder[self.key] = value


def _package(module_name: object) -> str:
    return module_name.partition(".")[0] if isinstance(module_name, str) else ""


class Reach:
    """The result of one search. It passes over variables and attributes with `ignored` names."""

    def __init__(
        self,
        function: Any,
        objects: Iterable[Any],
        ignored: Container[str] = (),
        takes_all: bool = False,
    ) -> None:
        self.slots: list[Slot] = []
        self.mappings: list[Mapping[Any, Any]] = []
        """Dicts of which every key and value counts."""
        self.attributes: list[dict[str, Any]] = []
        """The attributes of modules, all of which count."""
        self.classes: set[type] = set()
        self.collections: list[Any] = []
        self.counted: list[Mapping[str, Any]] = []
        """Namespaces in which a new name could hide or supply one that the code reads."""
        self.arrays: list[NDArray[Any]] = []
        self.tensors: list[Tensor] = []
        self.numbers: list[Symbolic] = []
        self.consulted: set[str] = set()
        """The names that the user's code reads, other than to update them."""
        self.skipped: set[tuple[int, Any]] = set()
        """The places among `attributes` that were passed over."""
        self.has_hidden_state = False
        """Whether a function may remember a tensor where the search cannot see it."""
        self._has_gradient = False
        self._ignored = ignored
        self._consulted_by_us: set[str] = set()
        self._names = {"__wrapped__"}
        self._texts: set[str] = set()
        self._is_reflective = takes_all
        self._open_ended: list[Mapping[str, Any]] = []
        self._home = _package(getattr(function, "__module__", None))
        self._seen: dict[int, Any] = {}
        self._namespaces: list[tuple[Mapping[str, Any], bool, set[str]]] = []
        self._pending = [function, *objects]
        while self._pending:
            while self._pending:
                self._visit(self._pending.pop())
            # New code may name attributes of objects that were met earlier.
            for namespace in self._namespaces:
                self._take_named(*namespace)
        if self.consulted & _PROBING:
            self.counted += self._open_ended

    def has_seen(self, value: Any) -> bool:
        return id(value) in self._seen

    def may_differentiate(self) -> bool:
        """Whether the code names a way to take a gradient, or reaches what one has given."""
        return self._has_gradient or not _GRADIENTS.isdisjoint(self.consulted)

    def may_read(self, name: Any) -> bool:
        """Whether the value under a name could affect what the function computes."""
        return self._is_reflective or name in self.consulted or name in self._consulted_by_us

    def _is_users(self, module_name: object) -> bool:
        package = _package(module_name)
        if package == "tarry" or package == self._home:
            return package != "tarry"
        file = getattr(sys.modules.get(package), "__file__", None) or ""
        is_installed = "site-packages" in file or "dist-packages" in file
        return not is_installed and package not in sys.stdlib_module_names

    def _watch(self, read: Callable[..., Any], holder: Any, key: Any, name: Any) -> None:
        if name in self._ignored:
            return
        value = read(holder, key, MISSING)
        self.slots.append(Slot(read, holder, key, name, value))
        self._pending.append(value)

    def _take_named(self, namespace: Mapping[str, Any], is_users: bool, taken: set[str]) -> None:
        read = MappingProxyType.get if isinstance(namespace, MappingProxyType) else dict.get
        takes_all = is_users and self._is_reflective
        # A Python module holds too much to take whole, but any string could name a part of it.
        texts = self._texts if self._is_reflective else ()
        for name in namespace.keys() - taken:
            if name in self._names or (
                (takes_all or name in texts) and not str(name).startswith("__")
            ):
                taken.add(name)
                self._watch(read, namespace, name, name)

    def _visit(self, value: Any) -> None:
        if type(value) in (float, int):  # There may be millions.
            return
        if isinstance(value, Symbolic):
            self.numbers.append(value)
        if type(value) is str:
            self._texts.add(value)
        if value is MISSING or id(value) in self._seen:
            return
        # The user's own kind of enum, string or number may have methods and attributes.
        if isinstance(value, ATOMS) and not self._is_users(type(value).__module__):
            return
        self._seen[id(value)] = value
        if isinstance(value, Tensor):
            self.tensors.append(value)
        elif isinstance(value, np.ndarray):
            self.arrays.append(value)
            if value.dtype == object:
                self._pending += value.flat
        elif isinstance(value, FunctionType):
            self._visit_function(value)
        elif isinstance(value, ModuleType):
            if self._is_users(value.__name__):
                self._namespaces.append((vars(value), False, set()))
                self._open_ended.append(vars(value))
        elif isinstance(value, type):
            self._visit_class(value)
            self._visit_class(type(value))
            if self._is_users(value.__module__):
                self._pending += [getattr(value, name, None) for name in _CONSTRUCTION]
        elif isinstance(value, (MethodType, BuiltinMethodType)):
            self._pending += [value.__self__, getattr(value, "__func__", None)]
        elif isinstance(value, (staticmethod, classmethod)):
            self._pending.append(value.__func__)
        elif isinstance(value, property):
            self._pending += [value.fget, value.fset, value.fdel]
        elif isinstance(value, functools.cached_property):
            self._pending.append(value.func)
        elif isinstance(value, (functools.partial, functools.partialmethod)):
            self._pending += [value.func, value.args, value.keywords]
        elif isinstance(value, ContextVar):
            self._watch(_read_context, value, None, value.name)
        elif isinstance(value, weakref.ref):
            self._pending.append(value())
        else:
            self._visit_object(value)

    def _visit_function(self, function: FunctionType) -> None:
        module = function.__globals__.get("__name__")
        is_users, is_ours = self._is_users(module), _package(module) == "tarry"
        self._namespaces.append((vars(function), False, set()))
        if is_users or is_ours:
            mentioned = mentions(function.__code__)
            self._names |= mentioned.names
        if is_ours:
            self._has_gradient |= module == _GRADIENTS_MODULE
            self._consulted_by_us |= mentioned.consulted
            return
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            self._watch(read_cell, cell, None, name)
        if is_users:
            self.consulted |= mentioned.consulted
            self._is_reflective |= not _REFLECTION.isdisjoint(mentioned.names)
            self._pending += [function.__defaults__, function.__kwdefaults__]
            for name in mentioned.globals:
                self._watch(dict.get, function.__globals__, name, name)
            self._open_ended.append(vars(function))
            if "globals" in mentioned.globals:
                self._is_reflective = True
                self._namespaces.append((function.__globals__, False, set()))
            for name in mentioned.imports:
                with contextlib.suppress(ImportError):  # The statement itself will raise it.
                    name = importlib.util.resolve_name(
                        name, function.__globals__.get("__package__")
                    )
                    self._pending += map(sys.modules.get, (name, _package(name)))

    def _visit_class(self, kind: type) -> None:
        for base in kind.__mro__:
            is_users = self._is_users(base.__module__)
            if base in self.classes or not (is_users or getattr(base, "__tarry_tree__", False)):
                continue
            self.classes.add(base)
            namespace = vars(base)
            self._namespaces.append((namespace, is_users, set(_CONSTRUCTION)))
            self.counted.append(namespace)
            # Syntax calls these without naming them.
            self._names |= {
                name
                for name, member in namespace.items()
                if name.startswith("__") and callable(member) and name not in _CONSTRUCTION
            }

    def _visit_object(self, value: Any) -> None:
        kind = type(value)
        self.has_hidden_state |= hasattr(kind, "cache_info")
        if isinstance(value, (dict, MappingProxyType)):
            self.mappings.append(value)
            self._pending += [*value, *value.values()]
        elif isinstance(value, _COLLECTIONS):
            self.collections.append(value)
            self._pending += value
        elif isinstance(value, (tuple, frozenset)):
            self._pending += value
        elif isinstance(value, enum.Enum):
            self._pending.append(value.value)
        self._visit_class(kind)
        is_users = self._is_users(kind.__module__)
        namespace = getattr(value, "__dict__", None)
        if tree.opts_in(value):
            self.attributes.append(vars(value))
            for name, attribute in vars(value).items():
                if name in self._ignored:
                    self.skipped.add((id(vars(value)), name))
                else:
                    self._pending.append(attribute)
        elif isinstance(namespace, dict):
            is_record = kind.__name__.endswith("Namespace")
            self._namespaces.append((namespace, is_users or is_record, set()))
            if is_users or is_record:
                self.counted.append(namespace)
            elif isinstance(value, (Mapping, collections.UserList)) or hasattr(kind, "keys"):
                # A library's container keeps its entries under names that the user never writes.
                for name in list(namespace):
                    self._watch(dict.get, namespace, name, name)
        if is_users:
            for base in kind.__mro__[:-1]:
                for name, member in vars(base).items():
                    if isinstance(member, MemberDescriptorType):
                        self._watch(getattr, value, name, name)


def search(function: Any, objects: Iterable[Any], ignored: set[str]) -> Reach:
    """All that `function` can reach. Names that its code turns out to read leave `ignored`."""
    reach = Reach(function, objects, ignored)
    while read := set(filter(reach.may_read, ignored)):
        ignored -= read
        reach = Reach(function, objects, ignored)
    return reach


def read_item(items: Any, position: int, default: Any) -> Any:
    return items[position] if isinstance(items, list) and position < len(items) else default


def _read_context(variable: ContextVar[Any], _: None, default: Any) -> Any:
    return variable.get(default)


def read_cell(cell: CellType, _: None, default: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return default
