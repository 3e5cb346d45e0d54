"""The tensor's operators, each of which hands over to an operation."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

import numpy as np

# The operations build tensors, so they are imported after this module, and found when called.
from tarry import frontend
from tarry.core.errors import DTypeError
from tarry.frontend.replay import replayed, replayed_operator
from tarry.ir import primitives

if TYPE_CHECKING:
    from tarry.frontend.arguments import Operand
    from tarry.frontend.tensor import Tensor


class Operators:
    """The base of `Tensor`, and of nothing else."""

    __slots__ = ()

    @replayed_operator
    def __add__(self, other: Operand) -> Tensor:
        return _quickly(primitives.ADD, frontend.arithmetic.add, self, other)

    @replayed_operator
    def __radd__(self, other: Operand) -> Tensor:
        return _quickly(primitives.ADD, frontend.arithmetic.add, other, self)

    @replayed
    def __iadd__(self, other: Operand) -> Tensor:
        return _in_place(frontend.arithmetic.add, self, other)

    @replayed_operator
    def __sub__(self, other: Operand) -> Tensor:
        return _quickly(primitives.SUBTRACT, frontend.arithmetic.subtract, self, other)

    @replayed_operator
    def __rsub__(self, other: Operand) -> Tensor:
        return _quickly(primitives.SUBTRACT, frontend.arithmetic.subtract, other, self)

    @replayed
    def __isub__(self, other: Operand) -> Tensor:
        return _in_place(frontend.arithmetic.subtract, self, other)

    @replayed_operator
    def __mul__(self, other: Operand) -> Tensor:
        return _quickly(primitives.MULTIPLY, frontend.arithmetic.multiply, self, other)

    @replayed_operator
    def __rmul__(self, other: Operand) -> Tensor:
        return _quickly(primitives.MULTIPLY, frontend.arithmetic.multiply, other, self)

    @replayed
    def __imul__(self, other: Operand) -> Tensor:
        return _in_place(frontend.arithmetic.multiply, self, other)

    @replayed_operator
    def __truediv__(self, other: Operand) -> Tensor:
        return _quickly(primitives.DIVIDE, frontend.arithmetic.divide, self, other)

    @replayed_operator
    def __rtruediv__(self, other: Operand) -> Tensor:
        return _quickly(primitives.DIVIDE, frontend.arithmetic.divide, other, self)

    @replayed
    def __itruediv__(self, other: Operand) -> Tensor:
        return _in_place(frontend.arithmetic.divide, self, other)

    @replayed_operator
    def __floordiv__(self, other: Operand) -> Tensor:
        return _operator(frontend.arithmetic.floor_divide, self, other)

    @replayed_operator
    def __rfloordiv__(self, other: Operand) -> Tensor:
        return _operator(frontend.arithmetic.floor_divide, other, self)

    @replayed
    def __ifloordiv__(self, other: Operand) -> Tensor:
        return _in_place(frontend.arithmetic.floor_divide, self, other)

    @replayed_operator
    def __mod__(self, other: Operand) -> Tensor:
        return _operator(frontend.arithmetic.remainder, self, other)

    @replayed_operator
    def __rmod__(self, other: Operand) -> Tensor:
        return _operator(frontend.arithmetic.remainder, other, self)

    @replayed
    def __imod__(self, other: Operand) -> Tensor:
        return _in_place(frontend.arithmetic.remainder, self, other)

    def __divmod__(self, other: Operand) -> tuple[Tensor, Tensor]:
        return self // other, self % other

    def __rdivmod__(self, other: Operand) -> tuple[Tensor, Tensor]:
        return self.__rfloordiv__(other), self.__rmod__(other)

    @replayed_operator
    def __pow__(self, other: Operand) -> Tensor:
        return _operator(frontend.arithmetic.pow, self, other)

    @replayed_operator
    def __rpow__(self, other: Operand) -> Tensor:
        return _operator(frontend.arithmetic.pow, other, self)

    @replayed
    def __ipow__(self, other: Operand) -> Tensor:
        return _in_place(frontend.arithmetic.pow, self, other)

    @replayed_operator
    def __matmul__(self, other: Operand) -> Tensor:
        return _operator(frontend.linear_algebra.matmul, self, other)

    @replayed_operator
    def __rmatmul__(self, other: Operand) -> Tensor:
        return _operator(frontend.linear_algebra.matmul, other, self)

    @replayed
    def __imatmul__(self, other: Operand) -> Tensor:
        return _in_place(frontend.linear_algebra.matmul, self, other)

    @replayed_operator
    def __and__(self, other: Operand) -> Tensor:
        return _operator(frontend.logic.bitwise_and, self, other)

    @replayed_operator
    def __rand__(self, other: Operand) -> Tensor:
        return _operator(frontend.logic.bitwise_and, other, self)

    @replayed
    def __iand__(self, other: Operand) -> Tensor:
        return _in_place(frontend.logic.bitwise_and, self, other)

    @replayed_operator
    def __or__(self, other: Operand) -> Tensor:
        return _operator(frontend.logic.bitwise_or, self, other)

    @replayed_operator
    def __ror__(self, other: Operand) -> Tensor:
        return _operator(frontend.logic.bitwise_or, other, self)

    @replayed
    def __ior__(self, other: Operand) -> Tensor:
        return _in_place(frontend.logic.bitwise_or, self, other)

    @replayed_operator
    def __xor__(self, other: Operand) -> Tensor:
        return _operator(frontend.logic.bitwise_xor, self, other)

    @replayed_operator
    def __rxor__(self, other: Operand) -> Tensor:
        return _operator(frontend.logic.bitwise_xor, other, self)

    @replayed
    def __ixor__(self, other: Operand) -> Tensor:
        return _in_place(frontend.logic.bitwise_xor, self, other)

    @replayed_operator
    def __lshift__(self, other: Operand) -> Tensor:
        return _operator(frontend.logic.bitwise_left_shift, self, other)

    @replayed_operator
    def __rlshift__(self, other: Operand) -> Tensor:
        return _operator(frontend.logic.bitwise_left_shift, other, self)

    @replayed
    def __ilshift__(self, other: Operand) -> Tensor:
        return _in_place(frontend.logic.bitwise_left_shift, self, other)

    @replayed_operator
    def __rshift__(self, other: Operand) -> Tensor:
        return _operator(frontend.logic.bitwise_right_shift, self, other)

    @replayed_operator
    def __rrshift__(self, other: Operand) -> Tensor:
        return _operator(frontend.logic.bitwise_right_shift, other, self)

    @replayed
    def __irshift__(self, other: Operand) -> Tensor:
        return _in_place(frontend.logic.bitwise_right_shift, self, other)

    @replayed_operator
    def __lt__(self, other: Operand) -> Tensor:
        return _operator(frontend.logic.less, self, other)

    @replayed_operator
    def __le__(self, other: Operand) -> Tensor:
        return _operator(frontend.logic.less_equal, self, other)

    @replayed_operator
    def __gt__(self, other: Operand) -> Tensor:
        return _operator(frontend.logic.greater, self, other)

    @replayed_operator
    def __ge__(self, other: Operand) -> Tensor:
        return _operator(frontend.logic.greater_equal, self, other)

    @replayed_operator
    def __eq__(self, other: Operand) -> Tensor:  # type: ignore[override]
        return _operator(frontend.logic.equal, self, other)

    @replayed_operator
    def __ne__(self, other: Operand) -> Tensor:  # type: ignore[override]
        return _operator(frontend.logic.not_equal, self, other)

    @replayed
    def __neg__(self) -> Tensor:
        return frontend.arithmetic.negative(cast("Tensor", self))

    def __pos__(self) -> Tensor:
        return frontend.arithmetic.positive(cast("Tensor", self))

    def __abs__(self) -> Tensor:
        return frontend.arithmetic.abs(cast("Tensor", self))

    def __invert__(self) -> Tensor:
        return frontend.logic.bitwise_invert(cast("Tensor", self))


_OPERANDS = (Operators, int, float, complex, np.ndarray, np.generic, list, tuple, range)


def _operator(operation: Callable[..., Tensor], left: Any, right: Any) -> Tensor:
    if isinstance(left, _OPERANDS) and isinstance(right, _OPERANDS):
        return operation(left, right)
    foreign = right if isinstance(left, Operators) else left
    if hasattr(foreign, "__dlpack__"):
        # Left to Python, `==` would be False, and `+` would fail for "Tensor and Tensor".
        raise DTypeError(
            f"cannot combine a tensor with a {frontend.importing.full_name(foreign)}: "
            "convert that with ty.asarray or ty.from_dlpack"
        )
    return cast("Tensor", NotImplemented)


def _in_place(operation: Callable[..., Tensor], x: Any, other: Any) -> Tensor:
    if 0 in x._shape:  # As `out=`, it would be resized.
        return frontend.mapping.deliver(operation(x, other), x, resizes=False)
    return operation(x, other, out=x)


def _quickly(
    primitive: primitives.Primitive, operation: Callable[..., Tensor], left: Any, right: Any
) -> Tensor:
    made = frontend.mapping.quick(primitive, left, right)
    return _operator(operation, left, right) if made is None else made
