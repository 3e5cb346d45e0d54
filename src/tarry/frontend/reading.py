"""Getting values out: evaluation on demand, NumPy views of the results, and explanations."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tarry.core import sizes, tree
from tarry.core.errors import ArgumentError, ShapeError, TraceError
from tarry.core.source import PACKAGE_FOLDER, here
from tarry.frontend import record, storage, views
from tarry.frontend.storage import Storage, resolve, static
from tarry.frontend.tensor import Tensor
from tarry.runtime import explain as explanations


def has_no_value(x: Tensor) -> bool:
    """Whether `x` stands for something that differs from one compiled call to the next."""
    cell = resolve(x._storage)
    return cell.recording is not None and (
        storage.depends_on_call(cell.node) or not views.is_static(x._view)
    )


def settled(x: Tensor, action: str) -> Storage:
    """The storage of `x`, evaluated."""
    if has_no_value(x):
        raise TraceError(
            f"cannot {action} inside a compiled function: its value depends on the inputs, and is "
            "not known while tracing. Choose between values with ty.where, pass the number as an "
            "argument, or return the tensor and read it outside",
            origins=record.origins(("the tensor", x)),
        )
    cell = x._storage
    if storage.is_pending(cell):
        storage.settle([cell])
    return cell


def to_numpy(x: Tensor, action: str = "read a tensor") -> NDArray[Any]:
    """A read-only array. It holds the buffer, so later writes to `x` go elsewhere."""
    cell = settled(x, action)
    storage.raise_error_of(cell)
    node = cell.node
    memory = np.asarray(node.payload)
    memory.flags.writeable = False
    shape, dtype = static(x._shape), node.dtype.numpy
    array: NDArray[Any]
    if x._view and 0 not in shape:
        layout = record.layout_of(x)
        strides = [stride * dtype.itemsize for stride in static(layout.strides)]
        array = np.ndarray(
            shape, dtype, memory, sizes.hint(layout.offset) * dtype.itemsize, strides
        )
    else:
        array = np.ndarray(shape, dtype, memory)
    if node.dtype is not cell.dtype:
        array = array.astype(cell.dtype.numpy)
        array.flags.writeable = False
    return array


def known_values(x: Tensor) -> NDArray[Any] | None:
    """The elements of `x`, if they can be had without computing anything."""
    cell = resolve(x._storage)
    if storage.is_pending(cell) or cell.node.payload.error is not None or has_no_value(x):
        return None
    return to_numpy(x)


def to_number(x: Tensor, conversion: str) -> Any:
    if sizes.product(static(x._shape)) != 1:
        advice = "use ty.any or ty.all" if conversion == "bool()" else "index or reduce it first"
        raise ShapeError(
            f"{conversion} needs just one element, and the shape is {static(x._shape)}: {advice}",
            origins=record.origins(("the tensor", x)),
        )
    return to_numpy(x, f"take {conversion} of a tensor").item()


def to_text(x: Tensor) -> str:
    details = f"dtype={x.dtype}, device={x.device}, shape={static(x._shape)}"
    if x.storage_dtype is not x.dtype:
        details += f", storage_dtype={x.storage_dtype}"
    if x.name is not None:
        details += f", name={x.name!r}"
    try:
        is_traced = has_no_value(x)
    except TraceError:
        return f"Tensor(<traced>, {details})"
    if is_traced:
        message = "a tensor has no values while it is traced, and is printed only during the trace"
        source = here()
        file, line = (source.file, source.line) if source else (PACKAGE_FOLDER, 0)
        warnings.warn_explicit(message, UserWarning, file, line)
        return f"Tensor(<traced>, {details})"
    array = to_numpy(x)
    if x.dtype.is_narrow_float:
        array = array.astype(np.float32)
    return f"Tensor({np.array2string(array, separator=', ', prefix='Tensor(')}, {details})"


def tensors_in(trees: Sequence[Any]) -> list[Tensor]:
    return [leaf for leaf in tree.leaves(trees) if isinstance(leaf, Tensor)]


def eval(*trees: Any) -> None:
    """Compute every tensor in some tensors or containers of them, together.

    It is never needed for a right answer. Inside a compiled function it does nothing.

    >>> x = ty.arange(3)
    >>> ty.eval({"double": x * 2}, [x + 1])
    """
    if storage.active_recording() is None:
        storage.settle([resolve(x._storage) for x in tensors_in(trees)])


def sync() -> None:
    """Compute all that this thread has pending, and raise any index error that turns up.

    >>> x = ty.arange(3) * 2
    >>> ty.sync()
    """
    if storage.active_recording() is None:
        storage.settle_pending()


class Explanation(str):
    """Text that shows as itself at a prompt, too."""

    __repr__ = str.__str__


def explain(x: Any, stage: str = "kernels") -> str:
    """How a pending tensor, or a container of them, would be computed. Nothing is run.

    The stages are "trace" (as recorded), "ir" (simplified), "kernels", "llvm" and "asm".

    >>> "exp" in ty.explain(ty.exp(ty.asarray([1.0, 2.0])), "trace")
    True
    """
    tensors = tensors_in([x])
    if not tensors:
        raise ArgumentError(f"explain takes tensors, and found none in this {type(x).__name__}")
    if any(map(has_no_value, tensors)):
        raise TraceError("cannot explain a tensor inside a compiled function: call it uncompiled")
    nodes = list(dict.fromkeys(each._storage.node for each in tensors))
    return Explanation(explanations.explain(nodes, record.device_of(tensors), stage))
