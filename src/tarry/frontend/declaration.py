"""`@operation`: one declaration gives an operation's dtype check and its entry in the registry."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, TypeVar, cast

from tarry.core import dtypes
from tarry.core.dtypes import DType
from tarry.core.errors import DTypeError, KeywordError
from tarry.frontend import importing, record
from tarry.frontend.tensor import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])

BITS = (dtypes.bool_, *dtypes.INTEGERS)

_FAMILIES = {
    dtypes.FLOATS: "floats",
    dtypes.INTEGERS: "integers",
    dtypes.NUMBERS: "integers or floats",
    BITS: "bools or integers",
}
_OUR_SPELLING = {"dim": "axis", "dims": "axes", "keepdim": "keepdims", "ddof": "correction"}


class Operation(NamedTuple):
    function: Callable[..., Any]
    dtypes: Mapping[str, tuple[DType, ...]]
    """What each tensor parameter may hold."""
    promotes: bool
    """Whether those parameters also take numbers, and it is their common dtype that counts."""


REGISTRY: dict[str, Operation] = {}


def _refuse_keyword(name: str, keywords: Sequence[str], given: Mapping[str, Any]) -> NoReturn:
    unknown = next(keyword for keyword in given if keyword not in keywords)
    ours = _OUR_SPELLING.get(unknown)
    if ours in keywords:
        advice = f"write {ours}="
    else:
        advice = f"its keywords are {', '.join(keywords)}" if keywords else "it takes no keywords"
    if "correction" in keywords:
        advice += ". It divides by n; for PyTorch's n - 1, pass correction=1"
    raise KeywordError(f"{name} has no parameter {unknown}=: {advice}")


def _admit(name: str, declared: Operation, given: dict[str, Any]) -> list[Any]:
    """The tensor arguments as the operation takes them, if their dtypes are allowed."""
    if declared.promotes:
        operands = importing.as_operands(list(given.values()))
        found = [importing.promoted(operands)] * len(operands)
    else:
        device = record.device_of(list(given.values()))
        operands = [importing.as_tensor(value, device) for value in given.values()]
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
    *, promotes: bool = False, **allowed: tuple[DType, ...]
) -> Callable[[Function], Function]:
    """Declare an operation and the dtypes of its leading, tensor parameters.

    Arrays and lists that are passed for those reach the function as tensors.
    """

    def declare(function: Function) -> Function:
        code, name = function.__code__, function.__name__
        parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        keywords = parameters[code.co_posonlyargcount :]
        assert parameters[: len(allowed)] == tuple(allowed)
        known = frozenset(keywords)
        accepted = [frozenset(each) for each in allowed.values()]
        samples = {bool: dtypes.bool_, int: dtypes.int64, float: dtypes.float32}
        numbers = {kind for kind in samples if promotes and samples[kind] in accepted[-1]}

        @functools.wraps(function)
        def checked(*args: Any, **kwargs: Any) -> Any:
            if kwargs and not known.issuperset(kwargs):
                _refuse_keyword(name, keywords, kwargs)
            for value, fits in zip(args, accepted):
                kind = type(value)
                if not (value._storage.dtype in fits if kind is Tensor else kind in numbers):
                    break
            else:
                if len(args) >= len(accepted):
                    return function(*args, **kwargs)
            named = {
                each: kwargs.pop(each) for each in tuple(allowed)[len(args) :] if each in kwargs
            }
            given = dict(zip(allowed, args)) | named
            if len(given) < len(allowed):
                return function(*args, **named, **kwargs)  # Python says what is missing.
            return function(*_admit(name, declared, given), *args[len(allowed) :], **kwargs)

        declared = REGISTRY[name] = Operation(checked, allowed, promotes)
        return cast(Function, checked)

    return declare
