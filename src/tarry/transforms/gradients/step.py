"""What a rule is given, and what it gives back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from tarry.core.errors import TraceError
from tarry.core.source import Source
from tarry.frontend.record import widened
from tarry.ir.node import Node
from tarry.ir.term import Term
from tarry.transforms.gradients.cotangents import Cotangent, Total


class Step(NamedTuple):
    """One step of the function being differentiated."""

    node: Node
    """Its value. Evaluation may have made it forget the rest, so rules do not look inside it."""
    inputs: tuple[Node, ...]
    attributes: tuple[Any, ...]
    needs: Sequence[bool]
    """Whether each input has a use for a cotangent. A rule may give one that is not needed."""
    source: Source | None

    @property
    def result(self) -> Term:
        return Term(widened(self.node))

    @property
    def operands(self) -> list[Term]:
        return [Term(widened(node)) for node in self.inputs]

    def refusal(self, what: str, advice: str = "") -> TraceError:
        advice = advice or "take ty.stop_gradient of its operand, or give it a ty.custom_vjp"
        return TraceError(f"{what} has no derivative: {advice}", source=self.source or ...)


class Restated(NamedTuple):
    """Another formula for a step's value, in terms of its inputs, to differentiate in its place."""

    value: Term


Cotangents: TypeAlias = Sequence[Cotangent | None]
"""One for each of the first inputs. None, or none at all, is zero."""

Rule: TypeAlias = Callable[[Step, Total], Cotangents | Restated]
