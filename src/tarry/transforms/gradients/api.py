"""`grad`, `value_and_grad` and `vjp`."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from tarry.core import guards, tree
from tarry.core.errors import ArgumentError, DTypeError, ShapeError
from tarry.core.source import PACKAGE_FOLDER, here
from tarry.frontend import arguments, importing, record, storage
from tarry.frontend.tensor import Tensor
from tarry.frontend.views import fit
from tarry.ir import build
from tarry.ir.graph import in_order
from tarry.ir.node import Node
from tarry.ir.tape import Marked, Tape, remember, tapes
from tarry.runtime.evaluate import graph_lock
from tarry.transforms.gradients.backward import pull_back
from tarry.transforms.gradients.variables import Variables, varies


class _Forward:
    """One call of a function, with a tape open on some of its arguments."""

    def __init__(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        positions: Sequence[int],
        has_aux: bool,
    ) -> None:
        self.variables = variables = Variables([args[k] for k in positions])
        passed = list(args)
        for position, argument in zip(positions, variables.arguments):
            passed[position] = argument
        with graph_lock():
            variables.sow()
            self.tape = Tape(variables.seeds, variables.is_shared)
            tapes.append(self.tape)
        try:
            self.returned = returned = function(*passed, **kwargs)
            if has_aux and not (isinstance(returned, (tuple, list)) and len(returned) == 2):
                raise DTypeError(
                    "with has_aux=True the function must return a pair, of its result and anything "
                    f"else, not {_describe(returned)}"
                )
            self.leaves, self.structure = tree.flatten(returned[0] if has_aux else returned)
            self.outputs = [record.read(x) if varies(x) else None for x in self.leaves]
            with graph_lock():
                remember(list(filter(None, self.outputs)))
        finally:
            _close(self.tape)
        variables.write_back(function, [*passed, kwargs])

    def ignores_arguments(self) -> bool:
        """Whether nothing on the way to the results was made from a variable, in any manner."""
        seeds = set(self.variables.seeds)
        if len(self.tape.definitions) > len(seeds):
            return False
        with graph_lock():
            return seeds.isdisjoint(in_order(filter(None, self.outputs)))

    def backward(self, cotangents: Sequence[Node | None]) -> list[Node]:
        given = [(value, each) for value, each in zip(self.outputs, cotangents) if value and each]
        return pull_back(self.tape, given, self.variables.seeds, self.variables.device)


def _close(tape: Tape) -> None:
    with graph_lock():
        tapes.remove(tape)
        if not tapes:
            # A mark would go on holding its operands, and evaluation stores what is held.
            for node in tape.definitions:
                if type(node) is Marked:
                    node.definition = None


def _describe(value: Any) -> str:
    return record.describe(value) if isinstance(value, Tensor) else f"a {type(value).__name__}"


def _require_function(name: str, fn: Any) -> None:
    if not callable(fn):
        raise DTypeError(f"{name} takes a function, not {_describe(fn)}")


def _positions(numbers: Sequence[int], count: int) -> list[int]:
    for number in numbers:
        if not -count <= number < count:
            raise ArgumentError(
                f"argnums names argument {number}, and the call has {count} by position"
            )
    positions = [number % count for number in numbers]
    if len(set(positions)) < len(positions):
        raise ArgumentError(f"argnums names an argument twice: {tuple(numbers)}")
    return positions


def _require_loss(value: Any) -> None:
    if not (isinstance(value, Tensor) and value.dtype.is_float):
        advice = ": keep it a tensor, since a Python or NumPy number has no history"
        if isinstance(value, (tuple, list, dict)):
            advice = ": to return more, return a pair and pass has_aux=True"
        elif isinstance(value, Tensor):
            advice = ": take ty.real or ty.abs of it" if value.dtype.is_complex else ""
        raise DTypeError(
            f"a gradient is of a real float, and the function returns {_describe(value)}{advice}",
            origins=record.origins(("the result", value)),
        )
    if value.ndim:
        raise ShapeError(
            f"a gradient is of one number, and the function returns {_describe(value)}: "
            "take its sum or mean, or use ty.vjp",
            origins=record.origins(("the result", value)),
        )


def _warn_of_zero() -> None:
    source = here()
    warnings.warn_explicit(
        "this gradient is zero, since the function's result is not computed from the tensors that "
        "it is given. A closure's tensors, and numbers read from a tensor, are constants",
        UserWarning,
        *((source.file, source.line) if source else (PACKAGE_FOLDER, 0)),
    )


def value_and_grad(
    fn: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """A function that gives what `fn` returns, and its gradient: see `grad`.

    With `has_aux` that is `(value, aux), gradient`.

    >>> value, gradient = ty.value_and_grad(lambda x: ty.sum(x * x))(ty.asarray([1.0, 2.0]))
    >>> value.item(), gradient.tolist()
    (5.0, [2.0, 4.0])
    """
    _require_function("grad", fn)
    is_single = not isinstance(argnums, Sequence)
    given = argnums if isinstance(argnums, Sequence) else [argnums]
    numbers = [arguments.integer(each, "argnums") for each in given]

    @functools.wraps(fn, updated=())
    def with_gradient(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        forward = _Forward(fn, args, kwargs, _positions(numbers, len(args)), has_aux)
        returned, variables = forward.returned, forward.variables
        value = returned[0] if has_aux else returned
        _require_loss(value)
        if forward.ignores_arguments():
            _warn_of_zero()
        cotangents = forward.backward([build.constant(1, (), value.dtype)])
        del forward  # The tape holds every intermediate, and would have them all stored.
        # Computed apart, the value would leave the gradient to repeat its work or to store it.
        with storage.together():
            value, gradients = value.copy(), variables.gradients(cotangents)
        return (value, returned[1]) if has_aux else value, gradients[0] if is_single else gradients

    return with_gradient


def grad(
    fn: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """A function that gives the gradient of `fn`, which returns a 0-d float tensor.

    `argnums` says by which argument, or in a tuple by which several. Each is a tensor, a module,
    or a nested container of them, and its gradient has the same form. That of a module is a dict
    by parameter name, without frozen parameters, and with tied weights once.

    With `has_aux`, `fn` returns `value, aux`, and the new function returns `gradient, aux`.

    >>> cube = lambda x: x**3
    >>> ty.grad(cube)(2.0).item(), ty.grad(ty.grad(cube))(2.0).item()
    (12.0, 12.0)
    """
    with_gradient = value_and_grad(fn, argnums, has_aux)

    @functools.wraps(fn, updated=())
    def gradient_of(*args: Any, **kwargs: Any) -> Any:
        returned, gradient = with_gradient(*args, **kwargs)
        return (gradient, returned[1]) if has_aux else gradient

    return gradient_of


def cotangent_for(value: Node, given: Any, role: str) -> Node:
    """What the user gave as the cotangent of `value`, once it is known to suit."""
    if importing.is_number(importing.weak(given)) and not value.shape:
        return record.number(importing.weak(given), (), value.dtype)
    x = importing.as_tensor(given)
    if x.ndim != len(value.shape) or not all(map(guards.equal, x._shape, value.shape)):
        raise ShapeError(
            f"{role} must have the shape {storage.static(value.shape)}, and is {_describe(x)}",
            origins=record.origins(("it", x)),
        )
    return fit(record.read(x, value.dtype), value.shape)


def vjp(fn: Callable[..., Any], *xs: Any) -> tuple[Any, Callable[[Any], tuple[Any, ...]]]:
    """`fn(*xs)`, and a function from a cotangent of that to a tuple with one for each of `xs`.

    The result may be a nested container. Its cotangent has the same form, with None for zero.
    The function can be called many times, and holds the intermediates for as long as it is held.

    >>> y, pull_back = ty.vjp(lambda x: x * x, ty.asarray([1.0, 2.0]))
    >>> (gradient,) = pull_back(ty.asarray([1.0, 10.0]))
    >>> y.tolist(), gradient.tolist()
    ([1.0, 4.0], [2.0, 40.0])
    """
    _require_function("vjp", fn)
    forward = _Forward(fn, xs, {}, range(len(xs)), has_aux=False)
    if not any(forward.outputs):
        raise DTypeError(
            "vjp needs a tensor of floats among the function's results, and it returns "
            + _describe(forward.returned)
        )
    recording = storage.active_recording()

    def pull(cotangent: Any) -> tuple[Any, ...]:
        if storage.active_recording() is not recording:
            raise ArgumentError(
                "the function that vjp gives cannot cross into or out of a compiled function: "
                "call both on the same side"
            )
        leaves, structure = tree.flatten(cotangent)
        if structure != forward.structure:
            raise ArgumentError(
                "the cotangent must be nested as the function's result is, with the same "
                "containers and the same keys in the same order"
            )
        nodes = [
            None if value is None or leaf is None else cotangent_for(value, leaf, "a cotangent")
            for value, leaf in zip(forward.outputs, leaves)
        ]
        cotangents = forward.backward(nodes)
        with storage.together():
            return forward.variables.gradients(cotangents)

    return forward.returned, pull
