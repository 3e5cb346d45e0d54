"""The table of operators: which function converts each version of each one.

A converter is a plain function, and its signature is its declaration.

    @operator("Softmax", 13, 13)
    def softmax(x: Tensor, /, *, axis: int = -1) -> Tensor: ...

Positional parameters are the node's inputs. One that is optional is `X | None = None`.

    Tensor                    a tensor
    Operand                   a tensor, or a `Known` if its value is known on import
    Known                     a value that has to be known on import
    int, float                the same, as its one number, which may be symbolic
    list[int], list[float]    the same, as its numbers in row-major order
    Value                     anything, sequences included

Keyword parameters are its attributes, so any other attribute is refused, and so is a value that a
`Literal` does not list. Text arrives as `str`, lists as lists and tensors as `Known`. Three names
are not attributes: `opset` is the version of the operator, `outputs` is the number of the node's
outputs, and `scope` is the `Scope` that the node is in. A subgraph arrives as a `Subgraph`.

It returns a value, or a tuple of them. It refuses what it cannot do by raising `Unsupported`.
"""

from __future__ import annotations

import functools
import inspect
import types
import typing
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeVar

from onnx import defs

from tarry.onnx.values import Unsupported

Function = TypeVar("Function", bound=Callable[..., Any])

CONTEXT = ("opset", "outputs", "scope")


class Declaration(NamedTuple):
    """What a converter's signature says."""

    inputs: list[Any]
    """The annotation of each, without its `| None`."""
    required: list[bool]
    rest: Any
    """The annotation of any further inputs, or None."""
    attributes: dict[str, tuple[Any, ...] | None]
    """With the values that each may have, where they are listed."""
    required_attributes: frozenset[str]
    context: frozenset[str]


class Converter(NamedTuple):
    function: Callable[..., Any]
    first: int
    last: int


TABLE: dict[tuple[str, str], list[Converter]] = {}


def operator(name: str, first: int, last: int, domain: str = "") -> Callable[[Function], Function]:
    """Enter a converter for the versions of an operator that opsets `first` to `last` brought."""

    def enter(function: Function) -> Function:
        converters = TABLE.setdefault((domain, name), [])
        assert all(last < each.first or each.last < first for each in converters), name
        converters.append(Converter(function, first, last))
        return function

    return enter


@functools.lru_cache(maxsize=4096)
def schema_of(domain: str, name: str, opset: int) -> defs.OpSchema | None:
    return defs.get_schema(name, opset, domain) if defs.has(name, opset, domain) else None


def find(domain: str, name: str, opset: int) -> tuple[Callable[..., Any], int] | None:
    """The converter for an operator as an opset defines it, and the version that is in force."""
    schema = schema_of(domain, name, opset)
    if schema is None and defs.has(name, domain):
        raise Unsupported(f"opset {opset}, which does not have it")
    version = opset if schema is None else schema.since_version
    for function, first, last in TABLE.get((domain, name), ()):
        if first <= version <= last:
            return function, version
    return None


def _without_none(annotation: Any) -> Any:
    if typing.get_origin(annotation) not in (typing.Union, types.UnionType):
        return annotation
    members = [each for each in typing.get_args(annotation) if each is not type(None)]
    return functools.reduce(lambda left, right: left | right, members)


@functools.cache
def declaration_of(function: Callable[..., Any]) -> Declaration:
    inputs, required, rest = [], [], None
    attributes: dict[str, tuple[Any, ...] | None] = {}
    required_attributes, context = set(), set()
    for name, parameter in inspect.signature(function, eval_str=True).parameters.items():
        kind = _without_none(parameter.annotation)
        is_required = parameter.default is parameter.empty
        if parameter.kind is parameter.VAR_POSITIONAL:
            rest = kind
        elif parameter.kind is not parameter.KEYWORD_ONLY:
            inputs.append(kind)
            required.append(is_required and kind == parameter.annotation)
        elif name in CONTEXT:
            context.add(name)
        else:
            attributes[name] = typing.get_args(kind) if typing.get_origin(kind) is Literal else None
            if is_required:
                required_attributes.add(name)
    return Declaration(
        inputs, required, rest, attributes, frozenset(required_attributes), frozenset(context)
    )
