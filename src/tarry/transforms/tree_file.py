"""`save` and `load`: trees of tensors and JSON scalars as safetensors files."""

from __future__ import annotations

from typing import Any

import numpy as np

from tarry.core.errors import DTypeError
from tarry.core.options import current
from tarry.frontend import importing, naming, reading, record
from tarry.frontend.storage import Storage
from tarry.frontend.tensor import Tensor
from tarry.ir import build, file_form
from tarry.ir.node import Node
from tarry.runtime import transfers
from tarry.transforms import archive
from tarry.transforms.archive import Array, PathLike


def _data_of(x: Tensor) -> Node:
    """The elements of `x` in row-major order, in the dtype that they are stored as."""
    node = reading.settled(x, "save a tensor").node
    return importing.from_array(x.numpy().astype(node.dtype.numpy), None) if x._view else node


def save(path: PathLike, tree: Any) -> None:
    """Write nested dicts, lists and tuples of tensors and JSON scalars as a safetensors file.

    The write is atomic. Each tensor is named by its keys, joined with dots.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     ty.save(f"{folder}/state.safetensors", {"step": 3, "weights": [ty.ones(2)]})
    ...     state = ty.load(f"{folder}/state.safetensors")
    >>> state["step"], state["weights"][0].tolist()
    (3, [1.0, 1.0])
    """
    arrays: dict[str, Array] = {}
    entries: dict[int, dict[str, Any]] = {}

    def encode(leaf: Any, keys: tuple[Any, ...]) -> Any:
        name = ".".join(map(str, keys)) or "tensor"
        if not isinstance(leaf, (Tensor, np.ndarray)):
            raise DTypeError(
                f"cannot save {name}, which is a {type(leaf).__name__}: a file holds tensors, "
                "numbers, strings, bools and None, in dicts, lists and tuples"
            )
        if id(leaf) not in entries:
            x = importing.as_tensor(leaf)
            entries[id(leaf)] = archive.put(arrays, name, _data_of(x), x.dtype)
            if x._names:
                entries[id(leaf)]["axis_names"] = list(x._names)
        return entries[id(leaf)]

    reading.eval(tree)
    archive.write(path, "tree", {"tree": archive.encode_tree(tree, encode)}, arrays)


def load(path: PathLike) -> Any:
    """Read what `save` wrote, onto the default device. Any other safetensors file gives a dict.

    The tensors are in memory, so the file can then be replaced or removed.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     ty.save(f"{folder}/x.safetensors", ty.arange(4).reshape(2, 2).T)
    ...     ty.load(f"{folder}/x.safetensors").tolist()
    [[0, 2], [1, 3]]
    """
    contents, arrays = archive.read(path, "tree")
    device = current().device
    for name, array in arrays.items():
        arrays[name] = array._replace(buffer=transfers.buffer_for(device, array.buffer))
    if contents is None:
        return {name: record.result(build.data(*arrays[name]), device) for name in sorted(arrays)}
    tensors: dict[str, Tensor] = {}

    def decode(entry: dict[str, Any]) -> Tensor:
        node, dtype = archive.get(arrays, entry)
        if entry["tensor"] not in tensors:
            x = tensors[entry["tensor"]] = record.tensor_on(Storage(node, dtype, device, None), ())
            if "axis_names" in entry:
                x._names = naming.checked(file_form.typed(entry["axis_names"], list), x)
        return tensors[entry["tensor"]]

    with archive.decoding(path):
        return archive.decode_tree(contents["tree"], decode)
