"""The user's say in a derivative: none at all, or a rule of their own."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, cast

from tarry.core import tree
from tarry.core.device import Device
from tarry.core.errors import ArgumentError, DTypeError, TraceError
from tarry.frontend import broadcasting, record
from tarry.frontend.scalar_functions import is_on_stand_ins
from tarry.frontend.tensor import Tensor
from tarry.ir.node import Node
from tarry.ir.tape import Definition, Marked, is_differentiated, tapes
from tarry.ir.term import Term
from tarry.runtime.evaluate import graph_lock
from tarry.transforms.gradients.api import cotangent_for
from tarry.transforms.gradients.cotangents import Total
from tarry.transforms.gradients.rules import ONE_RESULT
from tarry.transforms.gradients.step import Cotangents, Step
from tarry.transforms.gradients.variables import is_module, varies

Tree = TypeVar("Tree")
Function = TypeVar("Function", bound=Callable[..., Any])

_CONSTANT = Definition("constant", ())


def _stopped(x: Tensor) -> Tensor:
    order = broadcasting.order_of([x], x.ndim)
    node = broadcasting.stored_in(x, x._shape, order)
    node = Marked(node, _CONSTANT) if tapes and varies(x) else node
    made = broadcasting.restored(record.result(node, x.device, x.dtype), order)
    made._names = x._names
    return made


def stop_gradient(x: Tree, /) -> Tree:
    """A copy of a tensor, or of a nested container of them, through which no gradient flows.

    It costs nothing until one of the two is written to.

    >>> ty.grad(lambda x: x * ty.stop_gradient(x))(3.0).item()
    3.0
    """
    leaves, structure = tree.flatten(x)
    copies = {id(leaf): _stopped(leaf) for leaf in leaves if isinstance(leaf, Tensor)}
    return cast(Tree, tree.unflatten(structure, [copies.get(id(leaf), leaf) for leaf in leaves]))


class _Form:
    """Nested containers, with a gap for each tensor."""

    def __init__(self, value: Any) -> None:
        leaves, self.structure = tree.flatten(value)
        self.places = [k for k, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
        self._names = [leaves[k]._names for k in self.places]
        self._others = [None if isinstance(leaf, Tensor) else leaf for leaf in leaves]

    def filled(self, nodes: Sequence[Node], device: Device) -> Any:
        leaves = self._others.copy()
        for place, node, names in zip(self.places, nodes, self._names):
            leaves[place] = made = record.result(node, device)
            made._names = names
        return tree.unflatten(self.structure, leaves)


def _tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree.flatten(value)[0] if isinstance(leaf, Tensor)]


class _Call:
    """One call of a function that has a rule. To the backward pass, it is that rule."""

    def __init__(
        self, rule: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], returned: Any
    ) -> None:
        self._rule, self._kwargs = rule, kwargs
        self._arguments, self._result = _Form(tuple(args)), _Form(returned)
        self._values = [record.read(x) for x in _tensors_in(returned)]
        self._device = record.device_of(_tensors_in(returned))

    def results(self, inputs: tuple[Node, ...]) -> Any:
        """What the function returned, tied to its inputs by this rule."""
        if len(self._values) > 1 and is_on_stand_ins.get():
            raise TraceError("inside ty.elementwise or ty.reduce, a custom_vjp can have one result")
        whole = Marked(next(filter(_is_inexact, self._values)), Definition(self, inputs))
        return self._result.filled(self._parts_of(whole), self._device)

    def _parts_of(self, whole: Node) -> list[Node]:
        if len(self._values) == 1:
            return [whole]
        return [
            Marked(value, Definition(ONE_RESULT, (whole,), (k,))) if _is_inexact(value) else value
            for k, value in enumerate(self._values)
        ]

    def __call__(self, step: Step, total: Total) -> Cotangents:
        results, device = self._parts_of(step.node), self._device
        parts = total.parts if len(results) > 1 else {0: total.dense()}
        cotangents = [
            parts.get(k, Term(value).like(0)).astype(value.dtype).node
            for k, value in enumerate(results)
        ]
        args = self._arguments.filled(step.inputs, device)
        returned = self._rule(
            self._result.filled(cotangents, device),
            self._result.filled(results, device),
            *args,
            **self._kwargs,
        )
        given = _one_for_each(args, returned, step)
        return [
            None
            if each is None or not node.dtype.is_inexact
            else Term(record.widened(cotangent_for(node, each, "the cotangent that a rule gives")))
            for node, each in zip(step.inputs, given)
        ]


def _is_inexact(node: Node) -> bool:
    return node.dtype.is_inexact


def _one_for_each(args: Sequence[Any], returned: Any, step: Step) -> list[Any]:
    """From what a rule returned, the cotangent of each tensor among the arguments."""
    if len(args) == 1 and not (isinstance(returned, tuple) and not isinstance(args[0], tuple)):
        returned = (returned,)
    if not isinstance(returned, tuple) or len(returned) != len(args):
        raise ArgumentError(
            f"the rule must return a tuple of {len(args)}, with a cotangent or None for each "
            "argument that is passed by position",
            source=step.source or ...,
        )
    found: list[Any] = []
    for argument, cotangent in zip(args, returned):
        leaves, structure = tree.flatten(argument)
        given, its_structure = tree.flatten(cotangent)
        if cotangent is None:
            given = [None] * len(leaves)
        elif is_module(argument) and isinstance(cotangent, Mapping):
            given = _by_parameter(argument, cotangent, step)
        elif its_structure != structure:
            raise ArgumentError(
                "each cotangent that the rule gives must be nested as its argument is",
                source=step.source or ...,
            )
        found += [each for leaf, each in zip(leaves, given) if isinstance(leaf, Tensor)]
    return found


def _by_parameter(module: Any, cotangents: Mapping[str, Any], step: Step) -> list[Any]:
    """The cotangent of each leaf of a module, from the form that its gradient has."""
    parameters = dict(module.named_parameters())
    if unknown := [name for name in cotangents if name not in parameters]:
        raise ArgumentError(
            f"the rule gives a cotangent for {unknown[0]!r}, and the module has no such parameter",
            source=step.source or ...,
        )
    unclaimed = {id(parameters[name]): each for name, each in cotangents.items()}
    return [unclaimed.pop(id(leaf), None) for leaf in tree.leaves(module)]


def custom_vjp(fn: Function, rule: Callable[..., Any]) -> Function:
    """`fn`, differentiated by `rule(cotangent, result, *args, **kwargs)` and not by its own steps.

    The rule returns the cotangent of the one positional argument, or a tuple with one for each.
    None is zero, and a module's is a dict by parameter name. Whatever is being differentiated must
    reach `fn` by position, and it must not write to its arguments. Second derivatives are those of
    the rule.

    >>> straight_through = ty.custom_vjp(ty.round, lambda cotangent, result, x: cotangent)
    >>> ty.grad(lambda x: 3 * straight_through(x))(1.2).item()
    3.0
    """
    if not (callable(fn) and callable(rule)):
        raise DTypeError("custom_vjp takes two functions: the one to call, and its rule")

    @functools.wraps(fn, updated=())
    def with_rule(*args: Any, **kwargs: Any) -> Any:
        if not tapes:
            return fn(*args, **kwargs)
        inputs = tuple([record.read(x) for x in _tensors_in(args)])
        constants = stop_gradient(args)
        unwritten = [x._storage.node for x in _tensors_in(constants)]
        returned = fn(*constants, **kwargs)
        if any(x._storage.node is not y for x, y in zip(_tensors_in(constants), unwritten)):
            raise TraceError("a function with a custom_vjp must not write to its arguments")
        results = [record.read(x) for x in _tensors_in(returned) if varies(x)]
        with graph_lock():
            if is_differentiated(*results):
                raise TraceError(
                    "this function has a custom_vjp, and uses a differentiated tensor that its "
                    "rule knows nothing of: pass that tensor as a positional argument"
                )
        if not results:
            return returned
        return _Call(vars(with_rule)["rule"], args, kwargs, returned).results(inputs)

    # Where `compile` finds it, so as to recheck whatever it reads.
    vars(with_rule)["rule"] = rule
    return cast(Function, with_rule)
