"""Layers whose weights are held in 8 or 4 bits, and the rounding that gets them there."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import tarry as ty
from tarry.nn import checks
from tarry.nn.layers import Embedding, Linear
from tarry.nn.module import Module

FORMATS = {"int8": ty.int8, "int4": ty.int4, "float8": ty.float8}

# Sixteen levels cannot span a whole row, so int4 has a scale for this many neighbours: half a bit
# more for each weight. A row that no block of at least `SMALLEST_BLOCK` divides is one block.
BLOCK = 32
SMALLEST_BLOCK = 8
# The levels at which a block's peak is tried: this many, from the first on, a step apart.
TRIALS, FIRST_LEVEL, LEVEL_STEP = 8, -7.1, -0.25
# An error in a large weight harms a model more. It counts by the weight's square, as a share of the
# peak's, plus this.
IMPORTANCE_OF_ZERO = 0.15

Pair = tuple[ty.Tensor, ty.Tensor]
AnyModule = TypeVar("AnyModule", bound=Module)


def quantize(module: AnyModule, format: str, *, activations: bool = False) -> AnyModule:
    """Round the weight of each `Linear` and `Embedding` to "int8", "int4" or "float8", in place.

    Such a layer then has the frozen parameters `codes` and `scales`. Its `weight` can still be
    read, and a product with it runs on the codes. Embeddings, and layers tied to them, are int8 in
    every format. Subclasses of the two layers are left as they are. Returns `module`.

    With `activations`, each `Linear` also rounds its input to int8, so that a product with few rows
    runs on integers. That is faster, and a little less exact. Gradients ignore that rounding.

    >>> from tarry import nn
    >>> layer = nn.quantize(nn.Linear(64, 8, bias=False), "int4")
    >>> [(name, x.dtype, x.shape) for name, x in layer.named_parameters()]
    [('codes', int4, (8, 64)), ('scales', float32, (8, 2))]
    >>> layer(ty.ones((3, 64))).shape
    (3, 8)
    """
    if not isinstance(module, Module):
        raise ty.DTypeError(
            f"nn.quantize takes a Module, not {type(module).__name__}: "
            "for a tensor, see ty.quantize"
        )
    found = matrices(module, format_dtype(format, activations))
    if not found:
        raise ty.ArgumentError(
            f"this {type(module).__name__} has no Linear or Embedding that is not yet quantised"
        )
    for matrix in found:
        matrix.install(*matrix.encode(matrix.layers[0].weight), activations)
    return module


class QuantizedLayer(Module):
    """What a layer becomes. A subclass lists this first, and then the class that it stands for."""

    counterparts: ClassVar[dict[type, type[QuantizedLayer]]] = {}
    is_transposed: ClassVar[bool] = False
    """Whether `weight` has its inputs first. `codes` always has a row for each output."""

    codes: ty.Tensor
    scales: ty.Tensor
    _dtype: ty.DType
    _highest_input: ty.Tensor | None
    """The highest code of a quantised input, or None if inputs stay as they are."""

    def __init_subclass__(cls) -> None:
        QuantizedLayer.counterparts[cls.__bases__[-1]] = cls

    @property
    def weight(self) -> ty.Tensor:
        """What the codes stand for, as a new lazy tensor."""
        rows = decode(self.codes, self.scales, self._dtype)
        return rows.T if self.is_transposed else rows

    @weight.setter
    def weight(self, value: ty.Tensor) -> None:
        raise ty.ArgumentError("a quantised layer's weight cannot be set: set it before quantising")

    def product(self, x: ty.Tensor) -> ty.Tensor:
        """Each output's weighted sum of `x`."""
        x = ty.asarray(x)
        checks.trailing_shape(self, x, self.codes.shape[1:])
        if self._highest_input is not None and self.codes.shape[1] % BLOCK == 0:
            x = _through_int8(x, self._highest_input)
        return x @ decode(self.codes, self.scales, self._dtype).T


class QuantizedLinear(QuantizedLayer, Linear):
    def forward(self, x: ty.Tensor) -> ty.Tensor:
        product = self.product(x)
        return product if self.bias is None else product + self.bias


class QuantizedEmbedding(QuantizedLayer, Embedding):
    """A lookup fuses with the decoding, so only the rows that it takes are decoded."""


@dataclass
class Matrix:
    """One weight that is to be quantised, with all the layers that share it."""

    names: list[str]
    layers: list[Any]
    format: ty.DType

    @property
    def is_transposed(self) -> bool:
        return QuantizedLayer.counterparts[type(self.layers[0])].is_transposed

    def encode(self, weight: Any) -> Pair:
        """The codes and scales of a tensor, or of a NumPy array, which is read where it lies."""
        rows = weight.T if self.is_transposed else weight
        if self.format != ty.int4:
            return _encode_rows(rows, self.format)
        count, width = rows.shape
        block = _block(width)
        return _encode_blocks(rows.reshape((count, width // block, block)))

    def blank(self) -> Pair:
        """Codes and scales of the right shapes, for saved ones to replace."""
        shape = self.layers[0].weight.shape
        count, width = shape[::-1] if self.is_transposed else shape
        scales = (count, width // _block(width)) if self.format == ty.int4 else (count,)
        return ty.zeros((count, width), dtype=self.format), ty.zeros(scales)

    def install(self, codes: ty.Tensor, scales: ty.Tensor, activations: bool) -> None:
        # The layers keep their identity, so every reference to one sees the change.
        for layer in self.layers:
            dtype = vars(layer).pop("weight").dtype
            layer.__class__ = QuantizedLayer.counterparts[type(layer)]
            layer.codes, layer.scales, layer._dtype = codes, scales, dtype
            layer._highest_input = _highest_int8(codes.device) if activations else None
            layer.freeze()


def matrices(module: Module, dtype: ty.DType) -> list[Matrix]:
    """The weights below `module` that can be quantised, each with the dtype of its codes."""
    found = []
    for slots in module._slots_by_tensor():
        uses = [
            slot
            for slot in slots
            if slot.key == "weight" and type(slot.owner) in QuantizedLayer.counterparts
        ]
        if uses and slots[0].value.size:
            layers = list({id(slot.owner): slot.owner for slot in uses}.values())
            # A table is each token's only source, and often the output layer too: errors in it
            # cost far more than errors elsewhere.
            is_table = any(isinstance(layer, Embedding) for layer in layers)
            names = [slot.name for slot in uses]
            found.append(Matrix(names, layers, ty.int8 if is_table else dtype))
    return found


def format_dtype(format: object, activations: bool = False) -> ty.DType:
    if not isinstance(format, str) or format not in FORMATS:
        raise ty.ArgumentError(
            f'weights can be quantised to "int8", "int4" or "float8", not to {format!r}'
        )
    if activations and format == "float8":
        raise ty.ArgumentError("quantised activations need int8 or int4 weights, not float8")
    return FORMATS[format]


def decode(codes: ty.Tensor, scales: ty.Tensor, dtype: ty.DType) -> ty.Tensor:
    return ty.dequantize(codes, scales, dtype, axis=scales.ndim - 1)


@functools.cache
def _highest_int8(device: ty.Device) -> ty.Tensor:
    """One tensor for all layers, so that those with the same input share its rounding.

    A Python number would be a separate run-time value in each of them.
    """
    return ty.asarray(127, dtype=ty.float32, device=device).eval()


def _rounded_to_int8(x: ty.Tensor, highest: ty.Tensor) -> ty.Tensor:
    """`x` as int8 codes with a scale for each block, which the compiler sees through."""
    wide = checks.widened("a layer with quantised activations", x)
    blocks = ty.reshape(wide, (*x.shape[:-1], x.shape[-1] // BLOCK, BLOCK))
    # A block of zeros has the scale zero and the codes zero.
    scales = ty.max(ty.abs(blocks), axis=-1) / highest
    return ty.dequantize(ty.quantize(wide, scales, ty.int8, axis=-1), scales, x.dtype, axis=-1)


# The true derivative of rounding is zero, which would stop all training below such a layer.
_through_int8 = ty.custom_vjp(_rounded_to_int8, lambda cotangent, *_: (cotangent, None))


def _block(width: int) -> int:
    block = math.gcd(width, BLOCK)
    return block if block >= SMALLEST_BLOCK else width


def _usable(scales: ty.Tensor) -> ty.Tensor:
    """Any scale serves weights that are all zero, except zero."""
    return ty.where(scales == 0, 1.0, scales)


def _nearest(x: ty.Tensor) -> ty.Tensor:
    return ty.clip(ty.round(x), -8, 7)


@ty.compile
def _encode_rows(rows: ty.Tensor, format: ty.DType) -> Pair:
    """One scale for each row, which puts its peak on the highest level."""
    rows = rows.astype(ty.float32, copy=False)
    highest = ty.iinfo(format).max if format == ty.int8 else ty.finfo(format).max
    scales = _usable(ty.max(ty.abs(rows), axis=1) / highest)
    return ty.quantize(rows, scales, format, axis=0), scales


@ty.compile
def _encode_blocks(blocks: ty.Tensor) -> Pair:
    """int4, with the scale of each block chosen from several by its weighted squared error.

    A scale takes the sign that sends the block's peak to the negative side, which has one level
    more. The best trial's scale is then fitted to its codes by least squares.
    """
    blocks = blocks.astype(ty.float32, copy=False)
    least, greatest = ty.min(blocks, axis=-1), ty.max(blocks, axis=-1)
    peaks = _usable(ty.where(-least > greatest, least, greatest))
    units = blocks / peaks[..., None]
    importance = units * units + IMPORTANCE_OF_ZERO
    levels = FIRST_LEVEL + LEVEL_STEP * ty.iota((TRIALS,), device=blocks.device)
    exact = units[..., None, :] * levels[:, None]
    errors = ty.sum(importance[..., None, :] * ty.square(exact - _nearest(exact)), axis=-1)
    best = ty.argmin(errors / (levels * levels), axis=-1).astype(ty.float32)
    codes = _nearest(units * (FIRST_LEVEL + LEVEL_STEP * best)[..., None])
    weighted = importance * codes
    fitted = ty.sum(weighted * units, axis=-1) / _usable(ty.sum(weighted * codes, axis=-1))
    scales = _usable(fitted * peaks).stored_as(ty.bfloat16)
    count, parts, block = blocks.shape
    rows = ty.reshape(blocks, (count, parts * block))
    return ty.quantize(rows, scales, ty.int4, axis=1), scales
