"""Seeded random numbers that do not depend on when, where or in what order they are computed.

A generator's state is a seed and a counter. Block `n` of its stream is Threefry-2x32 of `n`, keyed
by the seed. A draw takes the next blocks, in row-major order, when it is called. So a compiled
function draws afresh at each call, and gets what it would get uncompiled.

The functions here use one generator, which is seeded by the system until `seed` is called. Threads
that draw inside compiled functions need a `Generator` each. None of this is fit for cryptography.

>>> ty.random.seed(7)
>>> first = ty.random.uniform(size=3).tolist()
>>> ty.random.Generator(7).uniform(size=3).tolist() == first
True
"""

from __future__ import annotations

import contextvars
import math
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tarry.core import guards, sizes
from tarry.core.device import Device
from tarry.core.dtypes import FLOATS, DType, float32, float64, int32, int64, uint64
from tarry.core.errors import (
    ArgumentError,
    AttributeLookupError,
    DTypeError,
    RangeError,
    ShapeError,
    TraceError,
)
from tarry.core.options import current
from tarry.core.sizes import Shape
from tarry.core.source import here
from tarry.frontend import (
    arguments,
    broadcasting,
    creation,
    datatypes,
    importing,
    lines,
    logic,
    manipulation,
    mapping,
    record,
    reductions,
)
from tarry.frontend.arguments import DeviceLike, Operand, ShapeLike
from tarry.frontend.declaration import operation
from tarry.frontend.formulas import Term
from tarry.frontend.initial_stream import InitialStream
from tarry.frontend.scalar_functions import is_on_stand_ins
from tarry.frontend.storage import active_recording, element_of, resolve, static
from tarry.frontend.tensor import Tensor
from tarry.frontend.threefry import Words, joined, threefry, words_of
from tarry.ir import build
from tarry.ir.primitives import COS, LOG, LOG1P, MINIMUM, SHIFT_RIGHT, SQRT
from tarry.runtime.evaluate import graph_lock

__all__ = [
    "Generator",
    "categorical",
    "get_state",
    "initial",
    "integers",
    "normal",
    "permutation",
    "seed",
    "set_state",
    "uniform",
]

_PERIOD = 1 << 64
_NO_CHANCES = "cannot draw from logits that have a NaN or +inf, or that are all -inf"
_ADVICE = {
    "choice": "index with ty.random.integers or ty.random.categorical",
    "default_rng": "use ty.random.Generator(seed)",
    "multinomial": "use ty.random.categorical, which takes logits",
    "rand": "use ty.random.uniform(size=shape)",
    "randint": "use ty.random.integers",
    "randn": "use ty.random.normal(size=shape)",
    "random": "use ty.random.uniform(size=shape)",
    "shuffle": "write x[...] = ty.random.permutation(x)",
    "standard_normal": "use ty.random.normal(size=shape)",
}


def _fraction(block: Words, dtype: DType) -> Term:
    """A multiple of 2^-24 in float32, or of 2^-53 in float64, from 0 up to but not including 1."""
    if dtype is float64:
        return joined(block).apply(SHIFT_RIGHT, 11).astype(int64).astype(dtype) * 2.0**-53
    return block[1].apply(SHIFT_RIGHT, 8).astype(int32).astype(dtype) * 2.0**-24


def _positive_fraction(bits: Term, dtype: DType) -> Term:
    """Above 0 and at most 1, and finest near 0, where a logarithm makes the tail."""
    return (bits.astype(dtype) + 0.5) * 2.0**-bits.dtype.bits


def _high_product(left: Term, right: Term) -> Term:
    """The upper 64 bits of the product of two uint64."""
    (a, b), (c, d) = ([word.astype(uint64) for word in words_of(each)] for each in (left, right))
    middle = b * c + (a * c).apply(SHIFT_RIGHT, 32)
    carry = ((middle & 0xFFFFFFFF) + a * d).apply(SHIFT_RIGHT, 32)
    return b * d + middle.apply(SHIFT_RIGHT, 32) + carry


def _shape(size: ShapeLike | None, shapes: Sequence[Shape], operands: Sequence[Any]) -> Shape:
    """That of the result, given those of the distribution's parameters."""
    common = broadcasting.common_shape(shapes, "draw with parameters of", operands)
    if size is None:
        return common
    shape = arguments.shape(size)
    if broadcasting.stretching(common, shape) is None:
        raise ShapeError(
            f"parameters of shape {static(common)} do not broadcast to size {static(shape)}",
            origins=record.operand_origins(operands),
        )
    return shape


def _parameters(
    given: Sequence[Any], size: ShapeLike | None, dtype: DType | None, device: DeviceLike
) -> tuple[list[Term], DType, Device]:
    """A distribution's parameters in the shape of the result, and the result's dtype and device."""
    if any(isinstance(each, tuple) for each in given):
        raise ArgumentError("the distribution's parameters come first: give a shape as size=")
    operands = importing.as_operands(given)
    tensors = [each for each in operands if isinstance(each, Tensor)]
    place = record.device_of(tensors) if device is None else arguments.device(device)
    operands = [x.to_device(place) if isinstance(x, Tensor) else x for x in operands]
    common = mapping.common_dtype(operands, floating=True)
    dtype = common if dtype is None else arguments.dtype(dtype)
    if not dtype.is_float or common.is_complex:
        raise DTypeError(
            f"this distribution is of real floats, not {common if dtype.is_float else dtype}"
        )
    shape = _shape(size, [x._shape for x in tensors], operands)
    wide = float64 if dtype is float64 else float32
    nodes = [
        broadcasting.stretched(record.read(x, wide), shape)
        if isinstance(x, Tensor)
        else record.number(x, shape, wide)
        for x in operands
    ]
    return list(map(Term, nodes)), dtype, place


def _first_state(seed: int | None) -> Tensor:
    if seed is None and active_recording() is not None:
        raise TraceError(
            "a compiled function would take a seed from the system once, and draw the same at "
            "every call: make or seed the generator outside it, or pass the seed as an argument"
        )
    seed = int.from_bytes(os.urandom(8)) if seed is None else importing.weak(seed)
    if not isinstance(seed, int):
        raise DTypeError(f"a seed is an integer, not {type(seed).__name__}")
    if not 0 <= seed < _PERIOD:
        raise RangeError(f"a seed is from 0 to 2**64 - 1, not {seed}")
    return creation.asarray([seed, 0], uint64)


class Generator:
    """A stream of its own, with the functions of `tarry.random` as methods.

    >>> generator = ty.random.Generator(1)
    >>> generator.integers(10, size=5).shape
    (5,)
    """

    def __init__(self, seed: int | None = None) -> None:
        # A tensor, so that a compiled function reads it and writes it back at each call.
        self._state = _first_state(seed)

    def _join(self, device: Device | None = None) -> None:
        """Inside a trace, let the state be on the device that the function runs on."""
        recording, storage = active_recording(), self._state._storage
        if recording is not None and (device or storage not in recording.shadows):
            resolve(storage).device = device or current().device

    def _blocks(self, shape: Shape, each: int, device: Device) -> list[Words]:
        """The next blocks of the stream, `each` for every element."""
        if is_on_stand_ins.get():
            raise TraceError(
                "a function for ty.elementwise or ty.reduce runs once, so every element would get "
                "the same draw: draw outside it, and pass the numbers as an operand"
            )
        count = sizes.product(shape) * each
        if active_recording() is None:
            # Moved on here and now. A pending sum would grow with every draw, and change its graph.
            with graph_lock():
                seed, start = self._state.tolist()
                after = np.array([seed, (start + sizes.hint(count)) % _PERIOD], np.uint64)
                record.write(self._state, lambda: importing.from_array(after, uint64))
            key, first = (Term(build.scalar(value, shape, uint64)) for value in (seed, start))
        else:
            self._join(device)
            state = record.read(self._state)
            key, first = (Term(build.broadcast(element_of(state, (k,)), shape)) for k in (0, 1))
            advance = Term(build.iota((2,), 0)) * Term(build.size(count, (2,)))
            record.write(self._state, lambda: (Term(state) + advance.astype(uint64)).node)
        places = Term(build.reshape(build.iota((sizes.product(shape),), 0), shape)).astype(uint64)
        counters = first + (places if each == 1 else places * each)
        return [threefry(words_of(key), words_of(counters + k)) for k in range(each)]

    def seed(self, seed: int | None = None) -> None:
        """Start the stream of a seed from 0 to 2**64 - 1, or with None of one from the system.

        >>> ty.random.seed(42)
        >>> ty.random.get_state().tolist()
        [42, 0]
        """
        self.set_state(_first_state(seed))

    def get_state(self) -> Tensor:
        """A copy of the state: the seed, and how many blocks have been drawn, as two uint64.

        >>> ty.random.seed(42)
        >>> _ = ty.random.uniform(size=(2, 3))
        >>> ty.random.get_state().tolist()
        [42, 6]
        """
        self._join()
        return record.result(record.read(self._state), resolve(self._state._storage).device)

    def set_state(self, state: Tensor) -> None:
        """Go on from a state that `get_state` gave.

        >>> state = ty.random.get_state()
        >>> first = ty.random.normal().item()
        >>> ty.random.set_state(state)
        >>> ty.random.normal().item() == first
        True
        """
        if isinstance(state, (list, tuple)) and all(isinstance(each, int) for each in state):
            state = creation.asarray(state, uint64)
        state = importing.as_tensor(state)
        if state.dtype is not uint64 or state.ndim != 1 or not guards.equal(state._shape[0], 2):
            raise ArgumentError(
                f"a state is uint64[2], as get_state gives it, not {record.describe(state)}"
            )
        self._join()
        with graph_lock():
            record.write(self._state, lambda: broadcasting.stretched(record.read(state), (2,)))

    @operation()
    def uniform(
        self,
        /,
        low: Operand = 0.0,
        high: Operand = 1.0,
        size: ShapeLike | None = None,
        *,
        dtype: DType | None = None,
        device: DeviceLike = None,
    ) -> Tensor:
        """Floats spread evenly from `low` up to but not including `high`. One block each.

        >>> x = ty.random.uniform(-1, 1, size=(2, 3))
        >>> x.shape, bool(ty.all((-1 <= x) & (x < 1)))
        ((2, 3), True)
        """
        (start, end), dtype, place = _parameters([low, high], size, dtype, device)
        (block,) = self._blocks(start.node.shape, 1, place)
        share, span = _fraction(block, start.dtype), end - start
        blended = start - start * share + end * share
        values = abs(span).equals(math.inf).choose(blended, start + span * share).astype(dtype)
        # Rounding can reach the open end, which wraps round to the closed one.
        values = values.equals(end.astype(dtype)).choose(start.astype(dtype), values)
        return record.result(values.node, place)

    @operation()
    def normal(
        self,
        /,
        loc: Operand = 0.0,
        scale: Operand = 1.0,
        size: ShapeLike | None = None,
        *,
        dtype: DType | None = None,
        device: DeviceLike = None,
    ) -> Tensor:
        """Normal floats with mean `loc` and standard deviation `scale`, by Box and Muller's method.

        Each takes one block, or two in float64.

        >>> round(ty.random.normal(5, 0.1, size=1000).mean().item())
        5
        """
        if isinstance(scale := importing.weak(scale), (int, float)) and scale < 0:
            raise ArgumentError(f"a standard deviation cannot be negative, and scale is {scale}")
        (mean, deviation), dtype, place = _parameters([loc, scale], size, dtype, device)
        blocks = self._blocks(mean.node.shape, 1 + (dtype is float64), place)
        bits = joined(blocks[0]) if dtype is float64 else blocks[0][0]
        radius = abs(_positive_fraction(bits, mean.dtype).apply(LOG) * 2).apply(SQRT)
        angle = _fraction(blocks[-1], mean.dtype) * (2 * math.pi)
        values = mean + deviation * (radius * angle.apply(COS))
        return record.result(values.astype(dtype).node, place)

    @operation()
    def integers(
        self,
        /,
        low: int,
        high: int | None = None,
        size: ShapeLike | None = None,
        dtype: DType = int64,
        *,
        device: DeviceLike = None,
    ) -> Tensor:
        """Integers from `low` up to but not including `high`, or from 0 up to `low` alone.

        Each scales two blocks to the range, so the chances of any two differ by at most 2^-128.

        >>> set(ty.random.integers(1, 4, size=200).tolist())
        {1, 2, 3}
        """
        dtype, place = arguments.dtype(dtype), arguments.device(device)
        if not dtype.is_integer:
            raise DTypeError(f"integers takes an integer dtype, not {dtype}")
        first, end = map(importing.weak, (0, low) if high is None else (low, high))
        if not (isinstance(first, int) and isinstance(end, int)):
            raise DTypeError("low and high must be Python integers: give a shape as size=")
        if first >= end:
            raise ArgumentError(f"there is no integer from {first} up to but not including {end}")
        shape = _shape(size, [], [])
        least, most = (Term(record.number(each, shape, dtype)) for each in (first, end - 1))
        # All of this wraps, so a span of 0 stands for all 2^64 values.
        span = most.astype(uint64) - least.astype(uint64) + 1
        upper, lower = map(joined, self._blocks(shape, 2, place))
        fraction = upper * span
        carry = (fraction + _high_product(lower, span) < fraction).astype(uint64)
        offsets = span.equals(0).choose(upper, _high_product(upper, span) + carry)
        return record.result((least.astype(uint64) + offsets).astype(dtype).node, place)

    @operation()
    def permutation(
        self, x: int | Tensor, /, axis: int = 0, *, device: DeviceLike = None
    ) -> Tensor:
        """The integers below `x` in a random order, or a tensor's entries along `axis`.

        It is the order of one block for each.

        >>> sorted(ty.random.permutation(4).tolist())
        [0, 1, 2, 3]
        """
        if arguments.is_sequence(x):
            items = creation.asarray(x, device=device)
            along = arguments.axis(axis, items)
            order = self.permutation(items.shape[along], device=items.device)
            rows = build.gather(record.read(items), [record.read(order)], (along,))
            return record.result(lines.moved(rows, 0, along), items.device)
        place = arguments.device(device)
        (block,) = self._blocks(arguments.shape([x]), 1, place)
        return record.result(build.argsort(joined(block).node), place)

    @operation()
    def categorical(
        self, logits: Tensor, /, axis: int = -1, size: ShapeLike | None = None
    ) -> Tensor:
        """Positions along `axis`, each with the chance that `softmax` gives it.

        `size` is the shape of the result, to which the other axes broadcast. A draw takes one
        block for each logit, and is the `argmax` of the logits plus Gumbel noise. Logits with no
        finite maximum raise when the draw is read.

        >>> ty.random.categorical(ty.asarray([-ty.inf, 0.0, -ty.inf]), size=3).tolist()
        [1, 1, 1]
        """
        logits = importing.as_tensor(logits)
        if logits.dtype not in FLOATS:
            raise DTypeError(
                f"logits are floats, not {logits.dtype}: convert with astype",
                origins=record.origins(("the tensor", logits)),
            )
        wide = float64 if logits.dtype is float64 else float32
        rows = manipulation.moveaxis(logits.astype(wide, copy=False), axis, -1)
        if guards.equal(rows._shape[-1], 0):
            raise ShapeError(f"there is nothing to choose along axis {axis}, which is empty")
        shape = (*_shape(size, [rows._shape[:-1]], [logits]), rows._shape[-1])
        # Beside large logits, the noise would be rounded away.
        greatest = reductions.max(rows, axis=-1, keepdims=True)
        faults = build.check_index(record.read(~logic.isfinite(greatest), int64), 1, _NO_CHANCES)
        faults.source = here()
        centred = record.read(rows - greatest - record.result(faults, rows.device).astype(wide))
        (block,) = self._blocks(shape, 1, logits.device)
        # The shortest wait wins, so that is the end of the distribution to be precise at.
        chance = _positive_fraction(joined(block), wide).apply(
            MINIMUM, 1 - datatypes.finfo(wide).eps / 2
        )
        waits = -(-chance).apply(LOG1P)
        scores = (Term(broadcasting.stretched(centred, shape)) - waits.apply(LOG)).node
        return reductions.argmax(record.result(scores, logits.device), axis=-1)


# In a context of its own, since this module may first be wanted while a function is traced.
_shared = contextvars.Context().run(Generator)
_initial = InitialStream()

get_state = _shared.get_state
set_state = _shared.set_state
uniform = _shared.uniform
normal = _shared.normal
integers = _shared.integers
permutation = _shared.permutation
categorical = _shared.categorical


def seed(seed: int | None = None) -> None:
    """Start the stream of a seed from 0 to 2**64 - 1, or with None of one from the system.

    Outside a compiled function it also starts again, and decides, the stream of `initial`.

    >>> ty.random.seed(42)
    >>> ty.random.get_state().tolist()
    [42, 0]
    """
    _shared.seed(seed)
    if active_recording() is None:
        _initial.restart(int.from_bytes(os.urandom(8)) if seed is None else int(seed))


def initial(size: ShapeLike) -> Tensor:
    """float32 strictly between 0 and 1, from the stream that layers take their first weights from.

    Drawing from it changes no other draw. Every process starts it as `seed(0)` does. A compiled
    function draws from it only while it is traced.

    >>> ty.random.seed(7)
    >>> ty.random.initial((2, 3)).shape, ty.random.get_state().tolist()
    ((2, 3), [7, 0])
    """
    return _initial.take(static(arguments.shape(size)))


if not TYPE_CHECKING:

    def __getattr__(name):
        advice = f": {_ADVICE[name]}" if name in _ADVICE else ""
        raise AttributeLookupError(f"module 'tarry.random' has no attribute {name!r}{advice}")
