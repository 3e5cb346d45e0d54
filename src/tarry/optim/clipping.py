"""Gradient clipping."""

from __future__ import annotations

from typing import Any

import tarry as ty
from tarry.nn import Module
from tarry.optim.names import named_tensors, working_dtype

# Keeps the scale finite for a gradient of zero. PyTorch adds the same.
_EPSILON = 1e-6


def clip_grad_norm(grads: Any, max_norm: float) -> ty.Tensor:
    """Scale gradients in place, so that their joint 2-norm is at most `max_norm`.

    It returns the norm that they had.

    >>> from tarry import optim
    >>> grads = {"a": ty.asarray([3.0]), "b": ty.asarray([4.0])}
    >>> optim.clip_grad_norm(grads, 1.0).item(), round(grads["b"].item(), 3)
    (5.0, 0.8)
    """
    if not max_norm >= 0:
        raise ty.ArgumentError(f"max_norm must be 0 or more, not {max_norm}")
    if isinstance(grads, Module):
        raise ty.DTypeError("clip_grad_norm takes the gradients that ty.grad gives, not the module")
    tensors = list({id(x): x for x in named_tensors(grads).values()}.values())
    if not tensors:
        raise ty.DTypeError(f"there is no gradient to clip in this {type(grads).__name__}")
    wide = [x.astype(working_dtype(x), copy=False) for x in tensors]
    squares = [ty.sum(ty.real(x * ty.conj(x))) for x in wide]
    widest = max((each.dtype for each in squares), key=lambda dtype: ty.finfo(dtype).bits)
    norm = ty.sqrt(ty.sum(ty.stack([each.astype(widest, copy=False) for each in squares])))
    scale = ty.minimum(max_norm / (norm + _EPSILON), 1.0)
    for x, values in zip(tensors, wide):
        x[...] = values * scale.astype(values.dtype, copy=False)
    return norm
