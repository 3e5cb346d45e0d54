"""The array API standard's discrete Fourier transforms, as lazy calls to NumPy's pocketfft.

`n` or `s` cuts the input, or pads it with zeros, to that length first. `norm` says which direction
is divided by the length: "backward", "forward", or with "ortho" both by its square root. Results
are in single precision unless the input, or for integers the default float, is in double.

>>> ty.fft.irfft(ty.fft.rfft(ty.asarray([1.0, 2.0, 3.0, 4.0]))).tolist()
[1.0, 2.0, 3.0, 4.0]
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

from tarry.core import guards, sizes
from tarry.core.dtypes import ALL, ORDERED, DType, float64
from tarry.core.errors import ArgumentError, AttributeLookupError, DTypeError, ShapeError
from tarry.core.options import current
from tarry.core.sizes import Size
from tarry.frontend import (
    arguments,
    arithmetic,
    creation,
    lines,
    logic,
    manipulation,
    naming,
    record,
)
from tarry.frontend.arguments import Axes, DeviceLike
from tarry.frontend.declaration import operation
from tarry.frontend.storage import static
from tarry.frontend.symbolic import exposed
from tarry.frontend.tensor import Tensor
from tarry.ir import build
from tarry.ir.node import Node

__all__ = [
    "fft",
    "fftfreq",
    "fftn",
    "fftshift",
    "hfft",
    "ifft",
    "ifftn",
    "ifftshift",
    "ihfft",
    "irfft",
    "irfftn",
    "rfft",
    "rfftfreq",
    "rfftn",
]

Norm = Literal["backward", "ortho", "forward"]
Lengths = Sequence[int] | None

_OPPOSITE = {"backward": "forward", "ortho": "ortho", "forward": "backward"}


def _resized(node: Node, axis: int, length: Size) -> Node:
    kept = guards.minimum(length, node.shape[axis])
    zeros = build.constant(0, lines.resized(node.shape, axis, length - kept), node.dtype)
    return lines.joined([lines.part(node, axis, 0, kept), zeros], axis)


def _lengths(name: str, x: Tensor, given: Any, axes: tuple[int, ...]) -> list[Size]:
    """The length of the signal along each axis."""
    lengths = [x._shape[axis] for axis in axes]
    if given is None and name == "irfftn":
        lengths[-1] = 2 * (lengths[-1] - 1)
    elif given is not None:
        wanted = arguments.extents(given)
        if len(wanted) != len(axes):
            raise ArgumentError(f"s has {len(wanted)} lengths, and there are {len(axes)} axes")
        lengths = [own if guards.equal(each, -1) else each for own, each in zip(lengths, wanted)]
    for axis, length in zip(axes, lengths):
        if not guards.at_most(1, length):
            raise ShapeError(
                f"a transform needs a point or more, and would have {sizes.hint(length)} along "
                f"axis {axis} of shape {static(x._shape)}",
                origins=record.origins(("the tensor", x)),
            )
    return lengths


def _transform(name: str, x: Tensor, given: Any, axes: Any, norm: str) -> Tensor:
    if norm not in tuple(_OPPOSITE):
        raise ArgumentError(f"norm is 'backward', 'ortho' or 'forward', not {norm!r}")
    if axes is None and given is not None:
        axes = range(-len(arguments.extents(given)), 0)
    along = arguments.axes(axes, x)
    dtype = (x.dtype if x.dtype.is_inexact else current().default_float).complex
    if not along:
        if name in ("rfftn", "irfftn"):
            raise ArgumentError(f"{name} needs at least one axis")
        return x.astype(dtype)
    lengths, last = _lengths(name, x, given, along), along[-1]
    node = record.read(x, dtype.real if name == "rfftn" else dtype)
    # The input is brought to size here, so that the call need not name sizes, which may vary.
    for axis, length in zip(along, lengths):
        node = _resized(node, axis, length // 2 + 1 if (name, axis) == ("irfftn", last) else length)
    shape = node.shape
    settings: dict[str, Any] = {"axes": along, "norm": norm}
    if name == "rfftn":
        shape = lines.resized(shape, last, lengths[-1] // 2 + 1)
    elif name == "irfftn":
        shape, dtype = lines.resized(shape, last, lengths[-1]), dtype.real
        if not guards.equal(lengths[-1] % 2, 0):
            settings["s"] = (*[-1] * (len(along) - 1), guards.pin(lengths[-1]))
    arguments.shape(tuple(map(exposed, shape)))
    (made,) = build.host_call(name, [node], tuple(settings.items()), [(shape, dtype)])
    return record.result(made, x.device)


def _along_one(name: str, x: Tensor, n: int | None, axis: int, norm: str) -> Tensor:
    if n is not None and not guards.at_most(1, arguments.size(n, "n")):
        raise ArgumentError(f"a transform needs a point or more, and n is {n}")
    return _transform(name, x, None if n is None else [n], [axis], norm)


@operation(x=ALL, names=naming.kept)
def fft(x: Tensor, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """The transform along one axis.

    >>> ty.fft.fft(ty.asarray([1.0, 2.0])).tolist()
    [(3+0j), (-1+0j)]
    """
    return _along_one("fftn", x, n, axis, norm)


@operation(x=ALL, names=naming.kept)
def ifft(x: Tensor, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """The inverse of `fft`.

    >>> ty.fft.ifft(ty.asarray([3.0, -1.0])).tolist()
    [(1+0j), (2+0j)]
    """
    return _along_one("ifftn", x, n, axis, norm)


@operation(x=ORDERED, names=naming.kept)
def rfft(x: Tensor, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """The first `n // 2 + 1` terms of the transform of a real signal, which settle the rest.

    >>> ty.fft.rfft(ty.ones(4)).tolist()
    [(4+0j), 0j, 0j]
    """
    return _along_one("rfftn", x, n, axis, norm)


@operation(x=ALL, names=naming.kept)
def irfft(x: Tensor, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """The inverse of `rfft`. A signal of odd length needs its `n`.

    >>> ty.fft.irfft(ty.asarray([3.0, 0.0]), n=3).tolist()
    [1.0, 1.0, 1.0]
    """
    return _along_one("irfftn", x, n, axis, norm)


@operation(x=ALL, names=naming.kept)
def hfft(x: Tensor, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """The real transform of a signal with Hermitian symmetry, given its first half.

    >>> ty.fft.hfft(ty.asarray([1.0, 2.0])).tolist()
    [3.0, -1.0]
    """
    mirrored = arithmetic.conj(x) if x.dtype.is_complex else x
    return _along_one("irfftn", mirrored, n, axis, _OPPOSITE.get(norm, norm))


@operation(x=ORDERED, names=naming.kept)
def ihfft(x: Tensor, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """The inverse of `hfft`.

    >>> ty.real(ty.fft.ihfft(ty.asarray([3.0, -1.0]))).tolist()
    [1.0, 2.0]
    """
    return arithmetic.conj(_along_one("rfftn", x, n, axis, _OPPOSITE.get(norm, norm)))


@operation(x=ALL, names=naming.kept)
def fftn(x: Tensor, /, s: Lengths = None, axes: Axes = None, norm: Norm = "backward") -> Tensor:
    """The transform along several axes, or all. In `s`, -1 keeps an axis as it is.

    >>> ty.fft.fftn(ty.ones((2, 2))).tolist()
    [[(4+0j), 0j], [0j, 0j]]
    """
    return _transform("fftn", x, s, axes, norm)


@operation(x=ALL, names=naming.kept)
def ifftn(x: Tensor, /, s: Lengths = None, axes: Axes = None, norm: Norm = "backward") -> Tensor:
    """The inverse of `fftn`.

    >>> ty.fft.ifftn(ty.ones((2, 2))).tolist()
    [[(1+0j), 0j], [0j, 0j]]
    """
    return _transform("ifftn", x, s, axes, norm)


@operation(x=ORDERED, names=naming.kept)
def rfftn(x: Tensor, /, s: Lengths = None, axes: Axes = None, norm: Norm = "backward") -> Tensor:
    """`fftn` of a real signal, with the last of the axes cut short as in `rfft`.

    >>> ty.fft.rfftn(ty.ones((4, 4))).shape
    (4, 3)
    """
    return _transform("rfftn", x, s, axes, norm)


@operation(x=ALL, names=naming.kept)
def irfftn(x: Tensor, /, s: Lengths = None, axes: Axes = None, norm: Norm = "backward") -> Tensor:
    """The inverse of `rfftn`. `s` is the shape of the result along the axes.

    >>> ty.fft.irfftn(ty.ones((4, 3))).shape
    (4, 4)
    """
    return _transform("irfftn", x, s, axes, norm)


def _frequencies(n: int, d: float, dtype: DType | None, device: DeviceLike, half: bool) -> Tensor:
    n = exposed(arguments.size(n, "n"))
    dtype = current().default_float if dtype is None else arguments.dtype(dtype)
    if n < 1:
        raise ArgumentError(f"a transform needs a point or more, and n is {n}")
    if not dtype.is_float:
        raise DTypeError(f"frequencies are real floats, so their dtype cannot be {dtype}")
    cycles = creation.arange(n // 2 + 1 if half else n, device=device)
    if not half:
        cycles = logic.where(cycles < (n + 1) // 2, cycles, cycles - n)
    return (cycles.astype(float64) / (n * d)).astype(dtype)


@operation()
def fftfreq(
    n: int, /, d: float = 1.0, *, dtype: DType | None = None, device: DeviceLike = None
) -> Tensor:
    """The frequency of each term of `fft`, for `n` samples that are `d` apart.

    >>> ty.fft.fftfreq(4).tolist()
    [0.0, 0.25, -0.5, -0.25]
    """
    return _frequencies(n, d, dtype, device, half=False)


@operation()
def rfftfreq(
    n: int, /, d: float = 1.0, *, dtype: DType | None = None, device: DeviceLike = None
) -> Tensor:
    """The frequency of each term of `rfft`, for `n` samples that are `d` apart.

    >>> ty.fft.rfftfreq(4, d=0.5).tolist()
    [0.0, 0.5, 1.0]
    """
    return _frequencies(n, d, dtype, device, half=True)


def _shifted(x: Tensor, axes: Axes, sign: int) -> Tensor:
    along = arguments.axes(axes, x)
    return manipulation.roll(x, [sign * (x.shape[axis] // 2) for axis in along], along)


@operation(x=ALL)
def fftshift(x: Tensor, /, axes: Axes = None) -> Tensor:
    """A spectrum with its zero frequency moved to the middle.

    >>> ty.fft.fftshift(ty.asarray([0, 1, 2, -2, -1])).tolist()
    [-2, -1, 0, 1, 2]
    """
    return _shifted(x, axes, 1)


@operation(x=ALL)
def ifftshift(x: Tensor, /, axes: Axes = None) -> Tensor:
    """The inverse of `fftshift`.

    >>> ty.fft.ifftshift(ty.asarray([-2, -1, 0, 1, 2])).tolist()
    [0, 1, 2, -2, -1]
    """
    return _shifted(x, axes, -1)


if not TYPE_CHECKING:

    def __getattr__(name):
        general = name.removesuffix("2") + "n"
        is_planar = name.endswith("2") and general in __all__
        advice = f": use ty.fft.{general}(x, axes=(-2, -1))" if is_planar else ""
        raise AttributeLookupError(f"module 'tarry.fft' has no attribute {name!r}{advice}")
