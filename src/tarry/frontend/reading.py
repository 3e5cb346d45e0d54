"""Getting values out: evaluation on demand, and NumPy views of the results."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tarry.core import sizes, tree
from tarry.core.errors import ShapeError, TraceError
from tarry.core.source import PACKAGE_FOLDER, here
from tarry.frontend import record, storage, views
from tarry.frontend.storage import Storage, resolve, static
from tarry.frontend.tensor import Tensor
from tarry.ir.primitives import DATA
from tarry.runtime.backends import wait_for_gpus

_are_tensors = frozenset({Tensor}).issuperset


def has_no_value(x: Tensor) -> bool:
    """Whether `x` stands for something that differs from one compiled call to the next."""
    cell = resolve(x._storage)
    return cell.recording is not None and (
        storage.depends_on_call(cell.node) or not views.is_static(x._view)
    )


def _is_stand_in(x: Tensor) -> bool:
    return storage.is_paused() and storage.depends_on_call(x._storage.node)


def settled(x: Tensor, action: str) -> Storage:
    """The storage of `x`, evaluated."""
    if _is_stand_in(x):
        raise TraceError(
            f"cannot {action} inside a function for ty.elementwise, ty.reduce or ty.shard_map: it "
            "runs once, for all the elements. Choose between values with ty.where"
        )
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
    if node.dtype.is_packed:
        memory = node.payload.array(static(node.shape), node.dtype)
    else:
        # Frozen at the root, so that no view of it can be made writeable again.
        memory = np.asarray(node.payload)
        memory.flags.writeable = False
        memory = memory.view(node.dtype.numpy)
    array = record.array_on(memory, x)
    if node.dtype is not cell.dtype or type(node.payload) is storage.Loan:
        array = array.astype(cell.dtype.numpy)
        array.flags.writeable = False
    return array


def known_values(x: Tensor) -> NDArray[Any] | None:
    """The elements of `x`, if they can be had without computing anything."""
    storage.improvise()
    cell = resolve(x._storage)
    if storage.is_pending(cell) or cell.node.payload.error is not None or has_no_value(x):
        return None
    return to_numpy(x)


def to_number(x: Tensor, conversion: str) -> Any:
    # The usual case comes first: while a step's loss is read, the devices wait for the next step.
    cell = x._storage
    is_plain = type(cell) is Storage and cell.recording is storage.active_recording() is None
    if is_plain and not (x._view or x._shape):
        node = cell.node
        if node.primitive is DATA and node.payload.error is None and node.dtype is cell.dtype:
            return node.payload.number(cell.dtype)
        del node  # An evaluation would count it as a holder.
    return _to_number(x, conversion)


def _to_number(x: Tensor, conversion: str) -> Any:
    if sizes.product(static(x._shape)) != 1:
        advice = "index or reduce it first"
        if conversion == "bool()":
            advice = (
                "it could mean that any is true or that all are. Use ty.any or ty.all, and "
                "&, | and ~ in place of and, or and not"
            )
        raise ShapeError(
            f"{conversion} needs just one element, and the shape is {static(x._shape)}: {advice}",
            origins=record.origins(("the tensor", x)),
        )
    action = f"take {conversion} of a tensor"
    if x._view or x.storage_dtype is not x.dtype:
        return to_numpy(x, action).item()
    cell = settled(x, action)
    storage.raise_error_of(cell)
    return cell.node.payload.number(cell.dtype)


def to_text(x: Tensor) -> str:
    details = f"dtype={x.dtype}, device={x.device}, shape={static(x._shape)}"
    if x.storage_dtype is not x.dtype:
        details += f", storage_dtype={x.storage_dtype}"
    if x._names:
        details += f", axis_names={x._names}"
    if x.name is not None:
        details += f", name={x.name!r}"
    try:
        is_traced = has_no_value(x) or _is_stand_in(x)
    except TraceError:
        return f"Tensor(<traced>, {details})"
    if is_traced:
        message = "a tensor has no values while it is traced, and is printed only during the trace"
        source = here()
        file, line = (source.file, source.line) if source else (PACKAGE_FOLDER, 0)
        warnings.warn_explicit(message, UserWarning, file, line)
        return f"Tensor(<traced>, {details})"
    array = to_numpy(x)
    if x.dtype.is_narrow_float or x.dtype.is_packed:
        array = _abridged(array).astype(np.int8 if x.dtype.is_packed else np.float32)
    threshold = 0 if array.shape != static(x._shape) else None
    text = np.array2string(array, separator=", ", prefix="Tensor(", threshold=threshold)
    return f"Tensor({text}, {details})"


def _abridged(array: NDArray[Any]) -> NDArray[Any]:
    """Just what NumPy would show, with one element on each long axis for the dots to replace."""
    settings = np.get_printoptions()
    edge = settings["edgeitems"]
    if array.size <= settings["threshold"]:
        return array
    shown = [np.r_[: edge + 1, -edge:0] if n > 2 * edge else np.arange(n) for n in array.shape]
    return array[np.ix_(*shown)]


def tensors_in(trees: Sequence[Any]) -> list[Tensor]:
    if len(trees) == 1 and type(trees[0]) is tuple and _are_tensors(map(type, trees[0])):
        return list(trees[0])
    return [leaf for leaf in tree.leaves(trees) if isinstance(leaf, Tensor)]


def eval(*trees: Any) -> None:
    """Compute every tensor in some tensors or containers of them, together.

    It is never needed for a right answer. Inside a compiled function it does nothing.

    >>> x = ty.arange(3)
    >>> ty.eval({"double": x * 2}, [x + 1])
    """
    if len(trees) == 1 and type(trees[0]) is Tensor:
        eval_one(trees[0])
    elif storage.active_recording() is None and not storage.is_paused():
        pending = []
        for x in tensors_in(trees):
            cell = x._storage
            if cell.recording is not None or cell.node.primitive is not DATA:
                pending.append(resolve(cell))
        if pending:
            storage.settle(pending)


def eval_one(x: Tensor) -> None:
    cell = x._storage
    if storage.active_recording() is None:
        if cell.recording is not None and not storage.is_paused():
            resolve(cell)
        if cell.node.primitive is not DATA:
            storage.settle_one(cell)


def sync() -> None:
    """Compute all that this thread has pending, and raise any index error that turns up.

    It also waits for each GPU to finish.

    >>> x = ty.arange(3) * 2
    >>> ty.sync()
    """
    if storage.active_recording() is None:
        storage.settle_pending()
        wait_for_gpus()
