"""Checks of token ids and masks, made on the host so that an error can name the bad value."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import tarry as ty
from tarry.models.parts import Pretrained


class Tokens(NamedTuple):
    """A model's checked input."""

    ids: ty.Tensor
    """int64, of shape `(batch, length)`, on the model's device."""
    given_shape: tuple[int, ...]

    @staticmethod
    def of(given: Any, model: Pretrained) -> Tokens:
        ids = _tensor("input_ids", given)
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
        if (values := _values(mask)) is not None:
            if found := _first("attention_mask", values, (values != 0) & (values != 1)):
                raise ty.ArgumentError(f"{found}, but it must be 1 at tokens and 0 at padding")
            if len(empty := np.flatnonzero(~values.any(axis=-1))):
                raise ty.ArgumentError(f"row {empty[0]} of attention_mask is all padding")
        return _as_batch(mask, ty.bool, self.ids.device)

    def as_given(self, result: ty.Tensor) -> ty.Tensor:
        """`result` without its batch axis, if the ids came without one."""
        return result if len(self.given_shape) == 2 else result[0]

    def _companion(self, name: str, given: Any) -> ty.Tensor:
        tensor = _tensor(name, given)
        if tensor.shape != self.given_shape:
            raise ty.ShapeError(
                f"{name} has shape {tensor.shape}, but input_ids has shape {self.given_shape}"
            )
        return tensor


def _tensor(name: str, given: Any) -> ty.Tensor:
    if isinstance(given, str):
        raise ty.DTypeError(f"{name} takes numbers, not text: pass the text through a tokenizer")
    return ty.asarray(given)


def _values(x: ty.Tensor) -> NDArray[Any] | None:
    """None inside the caller's own compiled function, where a lookup checks its own range."""
    try:
        return x.numpy()
    except ty.TraceError:
        return None


def _as_batch(x: ty.Tensor, dtype: ty.DType, device: ty.Device) -> ty.Tensor:
    """One form for whatever was given, so that one trace serves it all."""
    values = _values(x)
    source = x if values is None else values
    return ty.asarray(source if x.ndim == 2 else source[None], dtype=dtype, device=device)


def _check_range(name: str, ids: ty.Tensor, count: int) -> None:
    if not ty.isdtype(ids.dtype, "integral"):
        raise ty.DTypeError(f"{name} must be integers, not {ids.dtype}")
    values = _values(ids)
    if values is not None and (found := _first(name, values, (values < 0) | (values >= count))):
        raise ty.IndexingError(f"{found}, but the model's ids run from 0 to {count - 1}")


def _first(name: str, values: NDArray[Any], wrong: NDArray[np.bool_]) -> str | None:
    """The first wrong element, in words."""
    if not wrong.any():
        return None
    place = np.argwhere(wrong)[0].tolist()
    return f"{name}{place} is {values[tuple(place)]}"
