"""`@operation`: one declaration gives an operation's dtype check and its entry in the registry."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar, cast

from tarry.core import dtypes
from tarry.core.dtypes import DType
from tarry.core.errors import DTypeError
from tarry.frontend import importing, naming, record, suggestions
from tarry.frontend.replay import replayed
from tarry.frontend.tensor import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])

BITS = (dtypes.bool_, *dtypes.INTEGERS)

_FAMILIES = {
    dtypes.FLOATS: "floats",
    dtypes.COMPLEX: "complex numbers",
    dtypes.INEXACT: "floats or complex numbers",
    dtypes.INTEGERS: "integers",
    dtypes.REALS: "integers or floats",
    dtypes.ORDERED: "bools, integers or floats",
    dtypes.NUMBERS: "integers, floats or complex numbers",
    BITS: "bools or integers",
}
_NUMBERS = {bool: dtypes.bool_, int: dtypes.int64, float: dtypes.float32, complex: dtypes.complex64}


class Operation(NamedTuple):
    function: Callable[..., Any]
    dtypes: Mapping[str, tuple[DType, ...]]
    """What each tensor parameter may hold."""
    promotes: bool
    """Whether those parameters also take numbers, and it is their common dtype that counts."""


REGISTRY: dict[str, Operation] = {}
"""By public name, such as "add" and "linalg.solve"."""


def _admit(
    name: str, declared: Operation, given: dict[str, Any], others: Sequence[Any]
) -> list[Any]:
    """The tensor arguments as the operation takes them, if their dtypes are allowed."""
    if declared.promotes:
        operands = importing.as_operands(list(given.values()))
        found = [importing.promoted(operands)] * len(operands)
    else:
        # Host data joins the tensors, among the later arguments if there is none among these.
        values = list(given.values())
        device = record.device_of(values if any(isinstance(x, Tensor) for x in values) else others)
        operands = [importing.as_tensor_among(x, [*values, *others], device) for x in values]
        found = [x.dtype for x in operands]
    for parameter, dtype in zip(given, found):
        allowed = declared.dtypes[parameter]
        if dtype not in allowed:
            wanted = _FAMILIES.get(allowed) or " or ".join(map(str, allowed))
            where = f" for {parameter}" if len(given) > 1 and not declared.promotes else ""
            raise DTypeError(
                f"{name} takes {wanted}{where}, not {dtype}: convert with astype",
                origins=record.operand_origins(operands),
            )
    return operands


def operation(
    *, promotes: bool = False, names: naming.Rule | None = None, **allowed: tuple[DType, ...]
) -> Callable[[Function], Function]:
    """Declare an operation and the dtypes of its leading, tensor parameters.

    Arrays and lists that are passed for those reach the function as tensors. `names` is one
    of the rules in `naming`, for an operation that does not pass axis names on by itself.
    """

    def declare(function: Function) -> Function:
        code, name = function.__code__, function.__name__
        parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        keywords = parameters[code.co_posonlyargcount :]
        assert parameters[: len(allowed)] == tuple(allowed)
        required = parameters[: code.co_argcount - len(function.__defaults__ or ())]
        known = frozenset(keywords)
        most = sys.maxsize if code.co_flags & inspect.CO_VARARGS else code.co_argcount
        accepted = [frozenset(each) for each in allowed.values()]
        numbers = {kind for kind in _NUMBERS if promotes and _NUMBERS[kind] in accepted[-1]}
        run = function if names is None else names(function)

        @functools.wraps(function)
        def checked(*args: Any, **kwargs: Any) -> Any:
            if kwargs and not known.issuperset(kwargs):
                raise suggestions.wrong_keyword(name, keywords, kwargs)
            if len(args) > most:
                raise suggestions.too_many_arguments(name, parameters[:most], parameters[most:])
            if len(args) < len(required) and not kwargs.keys() >= set(required[len(args) :]):
                missing = [each for each in required[len(args) :] if each not in kwargs]
                raise suggestions.missing_arguments(name, missing)
            for value, fits in zip(args, accepted):
                kind = type(value)
                if not (value._storage.dtype in fits if kind is Tensor else kind in numbers):
                    break
            else:
                if len(args) >= len(accepted):
                    return run(*args, **kwargs)
            named = {
                each: kwargs.pop(each) for each in tuple(allowed)[len(args) :] if each in kwargs
            }
            given = dict(zip(allowed, args)) | named
            if len(given) < len(allowed):
                return function(*args, **named, **kwargs)  # Python says what is missing.
            others = args[len(allowed) :]
            return run(*_admit(name, declared, given, others), *others, **kwargs)

        package = function.__module__.split(".")[1]
        key = name if package == "frontend" else f"{package}.{name}"
        # A random operation, for one, depends on more than its arguments.
        public = replayed(checked) if package == "frontend" else checked
        declared = REGISTRY[key] = Operation(public, allowed, promotes)
        return cast(Function, public)

    return declare
