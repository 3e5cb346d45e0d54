"""Checks of token ids and masks, made on the host so that an error can name the bad value."""

from __future__ import annotations

from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

import tarry as ty
from tarry.models.parts import Pretrained

# An input's values, or a tensor inside the caller's own compiled function, where it has none yet
# and a lookup checks its own range.
Input: TypeAlias = "NDArray[Any] | ty.Tensor"


class Tokens(NamedTuple):
    """A model's checked input."""

    ids: ty.Tensor
    """int64, of shape `(batch, length)`, on the model's device."""
    given_shape: tuple[int, ...]

    @staticmethod
    def of(given: Any, model: Pretrained) -> Tokens:
        ids = _read("input_ids", given)
        if ids.ndim not in (1, 2):
            raise ty.ShapeError(
                f"input_ids must have shape (batch, length) or (length,), not {ids.shape}"
            )
        length = ids.shape[-1]
        if length == 0:
            raise ty.ArgumentError("input_ids is empty: the model needs at least one token")
        if length > model.context_length:
            raise ty.ArgumentError(
                f"the input has {length} tokens, but the model's context holds "
                f"{model.context_length}"
            )
        _check_range("input_ids", ids, model.vocab_size)
        return Tokens(_as_batch(ids, ty.int64, model.token_table.device), ids.shape)

    def types(self, given: Any, count: int) -> ty.Tensor | None:
        if given is None:
            return None
        types = self._companion("token_type_ids", given)
        _check_range("token_type_ids", types, count)
        return _as_batch(types, ty.int64, self.ids.device)

    def mask(self, given: Any) -> ty.Tensor | None:
        """True at tokens and False at padding."""
        if given is None:
            return None
        mask = self._companion("attention_mask", given)
        if isinstance(mask, np.ndarray) and not (mask == 1).all():
            if found := _first("attention_mask", mask, (mask != 0) & (mask != 1)):
                raise ty.ArgumentError(f"{found}, but it must be 1 at tokens and 0 at padding")
            if len(empty := np.flatnonzero(~mask.any(axis=-1))):
                raise ty.ArgumentError(f"row {empty[0]} of attention_mask is all padding")
        return _as_batch(mask, ty.bool, self.ids.device)

    def as_given(self, result: ty.Tensor) -> ty.Tensor:
        """`result` without its batch axis, if the ids came without one."""
        return result if len(self.given_shape) == 2 else result[0]

    def _companion(self, name: str, given: Any) -> Input:
        values = _read(name, given)
        if values.shape != self.given_shape:
            raise ty.ShapeError(
                f"{name} has shape {values.shape}, but input_ids has shape {self.given_shape}"
            )
        return values


def _read(name: str, given: Any) -> Input:
    if type(given) is np.ndarray and given.dtype.kind in "biu":
        return given
    if isinstance(given, str):
        raise ty.DTypeError(f"{name} takes numbers, not text: pass the text through a tokenizer")
    tensor = ty.asarray(given)
    try:
        return tensor.numpy()
    except ty.TraceError:
        return tensor


def _as_batch(x: Input, dtype: ty.DType, device: ty.Device) -> ty.Tensor:
    """One form for whatever was given, so that one trace serves it all."""
    return ty.asarray(x if x.ndim == 2 else x[None], dtype=dtype, device=device)


def _check_range(name: str, ids: Input, count: int) -> None:
    if np.dtype(ids.dtype).kind not in "iu":
        raise ty.DTypeError(f"{name} must be integers, not {ids.dtype}")
    if isinstance(ids, np.ndarray) and ids.size and not 0 <= ids.min() <= ids.max() < count:
        found = _first(name, ids, (ids < 0) | (ids >= count))
        raise ty.IndexingError(f"{found}, but the model's ids run from 0 to {count - 1}")


def _first(name: str, values: NDArray[Any], wrong: NDArray[np.bool_]) -> str | None:
    """The first wrong element, in words."""
    if not wrong.any():
        return None
    place = np.argwhere(wrong)[0].tolist()
    return f"{name}{place} is {values[tuple(place)]}"
