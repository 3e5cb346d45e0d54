"""`load_checkpoint`: read a checkpoint onto whatever devices there are now."""

from __future__ import annotations

import warnings
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from tarry.core import processes, tree
from tarry.core.device import Device
from tarry.core.errors import ArgumentError, DTypeError, FileError, ShapeError
from tarry.core.mesh import Mesh, Sharding
from tarry.core.options import current
from tarry.frontend import naming, reading, record
from tarry.frontend.storage import Storage
from tarry.frontend.tensor import Tensor
from tarry.ir import build, file_form
from tarry.ir.file_form import require, typed
from tarry.transforms import archive
from tarry.transforms.archive import PathLike
from tarry.transforms.checkpoints import folder as folders
from tarry.transforms.checkpoints import pieces
from tarry.transforms.sharding.placing import from_shards


def load_checkpoint(folder: PathLike, *, like: Any = None, missing_ok: bool = False) -> Any:
    """Read what `save_checkpoint` wrote, with any mesh and any number of processes.

    `like` is the tree, or part of it, as it is now. A tensor is placed as the one under the same
    keys there is, and a process reads only what its devices hold. Others come whole, on the default
    device. With `missing_ok`, a folder where no save has finished gives None.

    >>> ty.load_checkpoint("first-run", missing_ok=True) is None
    True
    >>> ty.save_checkpoint("first-run", {"weight": ty.ones(2)})
    >>> ty.load_checkpoint("first-run", like={"weight": ty.zeros(2)})["weight"].tolist()
    [1.0, 1.0]
    """
    path = folders.located(folder)
    reading.eval(like)
    leaves, structure = tree.flatten(like)
    if isinstance(like, str) or any(isinstance(x, (Sharding, Mesh, Device)) for x in leaves):
        raise DTypeError(
            "`like` holds tensors, not places: put there one that is placed as the loaded one is "
            "to be, such as ty.shard(ty.zeros(shape), mesh, spec)"
        )
    models = {keys: x for keys, x in zip(tree.paths(structure), leaves) if isinstance(x, Tensor)}
    index = folders.read_index(path)
    if any(x.sharding is not None for x in models.values()):
        _require_one_save(path, index)
    if index is None:
        if missing_ok:
            return None
        raise FileError(f"there is no checkpoint in {path}: {folders.why_absent(path)}")
    try:
        return _Load(path, index).tree(models)
    except (FileError, OSError) as error:
        if folders.read_index(path) != index:
            raise FileError(f"{path} was saved over while it was being read: try again") from None
        if isinstance(error, OSError):
            reason = archive.reason_for(error)
            raise FileError(f"cannot read {error.filename or path}: {reason}") from None
        raise


def _require_one_save(folder: Path, index: dict[str, Any] | None) -> None:
    """Shards from different saves would make one tensor, and nothing later could tell."""
    saves = processes.exchange("ty.load_checkpoint", index and index["folder"])
    for rank, save in enumerate(saves):
        if save != saves[0]:
            raise FileError(
                f"ranks 0 and {rank} do not see the same checkpoint in {folder}: every process "
                "must name the same folder, on a file system that all hosts share"
            )


class _Load:
    def __init__(self, folder: Path, index: dict[str, Any]) -> None:
        self._folder, self._index = folder, index
        shards = folder / index["folder"]
        if fault := folders.first_fault(shards, index["files"]):
            raise FileError(f"the checkpoint in {folder} is incomplete: {fault}")
        self._reader = pieces.Reader(shards)

    def _decoding(self) -> AbstractContextManager[None]:
        return archive.decoding(self._folder / folders.INDEX)

    def tree(self, models: dict[tuple[Any, ...], Tensor]) -> Any:
        encoded: list[Any] = []
        with self._decoding():
            structure = archive.decode_structure(self._index["tree"], encoded)
            leaves = self._own(dict(zip(tree.paths(structure), encoded)))
            names = {
                keys: typed(leaf["tensor"], str)
                for keys, leaf in leaves.items()
                if type(leaf) is dict and "float" not in leaf
            }
            values = {
                k: archive.decode_scalar(leaf) for k, leaf in leaves.items() if k not in names
            }
            entries = typed(self._index["tensors"], dict)
            shapes = {
                name: archive.checked_shape(file_form.named(entries, name, "tensor")["shape"])
                for name in names.values()
            }
        for keys, model in models.items():
            self._require_fit(keys, model, shapes[names[keys]] if keys in names else None, names)
        # Two leaves that were one tensor are one again, placed as the first that `like` has.
        placed = {names[keys]: model for keys, model in reversed(models.items())}
        tensors = {
            name: self._tensor(entries[name], shape, placed.get(name))
            for name, shape in shapes.items()
        }
        values |= {keys: tensors[name] for keys, name in names.items()}
        return tree.unflatten(structure, [values[keys] for keys in leaves])

    def _own(self, leaves: dict[tuple[Any, ...], Any]) -> dict[tuple[Any, ...], Any]:
        """Where each rank saved a value of its own, choose this rank's."""
        rank, count = processes.process_rank(), processes.process_count()
        each = {
            keys: typed(leaf["each"], list)
            for keys, leaf in leaves.items()
            if type(leaf) is dict and "each" in leaf
        }
        require(all(each.values()), "no rank has a value for a leaf")
        if any(len(values) != count for values in each.values()):
            rank, saved = 0, len(next(iter(each.values())))
            warnings.warn(
                f"the {saved} processes that saved {self._folder} each had their own "
                f"{_listing(list(each))}. There are now {count}, so all get that of rank 0",
                stacklevel=4,
            )
        return leaves | {keys: values[rank] for keys, values in each.items()}

    def _require_fit(
        self, keys: tuple[Any, ...], model: Tensor, shape: Any, names: dict[tuple[Any, ...], str]
    ) -> None:
        if shape is None:
            raise ArgumentError(
                f"`like` has a tensor at {_listing([keys])}, and the checkpoint in {self._folder} "
                f"has none there. It has {_listing(list(names)) or 'no tensors'}"
            )
        if shape != model.shape:
            raise ShapeError(
                f"{_listing([keys])} has shape {shape} in {self._folder}, and {model.shape} in "
                "`like`",
                origins=record.origins(("the tensor in `like`", model)),
            )

    def _tensor(self, entry: Any, shape: tuple[int, ...], model: Tensor | None) -> Tensor:
        with self._decoding():
            dtype, stored = file_form.dtype(entry["dtype"]), file_form.dtype(entry["stored_as"])
            parts = pieces.decoded(entry["pieces"], shape)
            for piece in parts:
                file_form.named(self._index["files"], piece.file, "file")

        def read(index: pieces.Index) -> NDArray[Any]:
            sizes = tuple(part.stop - part.start for part in index)
            array = self._reader.read(parts, index, stored).array(sizes, stored)
            return array.astype(dtype.numpy, copy=False)

        if model is not None and model.sharding is not None:
            x = from_shards(shape, dtype, model.sharding, read)
        else:
            node = build.data(self._reader.read(parts, pieces.whole(shape), stored), shape, stored)
            device = current().device if model is None else model.device
            x = record.tensor_on(Storage(node, dtype, device, None), ())
        if "axis_names" in entry:
            with self._decoding():
                x._names = naming.checked(typed(entry["axis_names"], list), x)
        return x


def _listing(paths: list[tuple[Any, ...]]) -> str:
    return folders.listing([".".join(map(str, keys)) for keys in paths])
