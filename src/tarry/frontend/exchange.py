"""What happens when NumPy's functions are called on tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tarry.frontend import suggestions
from tarry.frontend.declaration import REGISTRY
from tarry.frontend.tensor import Tensor


def call_ufunc(
    ufunc: np.ufunc, method: str, inputs: Sequence[Any], keywords: dict[str, Any]
) -> Any:
    """Record a plain call of a ufunc that Tarry has. NumPy does any other on the values.

    So `array + tensor` is a tensor, and `array += tensor` writes into the array.
    """
    targets = keywords.get("out", ())
    name = ufunc.__name__
    ours = REGISTRY.get(suggestions.our_name(name)) if getattr(np, name, None) is ufunc else None
    is_plain = method == "__call__" and keywords.keys() <= {"out"}
    if ours is not None and is_plain and all(isinstance(each, Tensor) for each in targets):
        return ours.function(*inputs, out=targets[0]) if targets else ours.function(*inputs)
    # NumPy could write only to a snapshot.
    if any(isinstance(each, Tensor) for each in (inputs[:1] if method == "at" else targets)):
        return NotImplemented
    arrays = [each.numpy() if isinstance(each, Tensor) else each for each in inputs]
    keywords = {
        k: each.numpy() if isinstance(each, Tensor) else each for k, each in keywords.items()
    }
    return getattr(ufunc, method)(*arrays, **keywords)
