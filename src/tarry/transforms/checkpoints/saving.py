"""`save_checkpoint`: agree on who writes what, write, and commit."""

from __future__ import annotations

import math
import warnings
import zlib
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tarry.core import processes
from tarry.core import tree as trees
from tarry.core.dtypes import DType
from tarry.core.errors import ArgumentError, DTypeError, FileError, TarryError, TraceError
from tarry.core.mesh import Sharding, count_along, unused_axes
from tarry.frontend import importing, reading, storage
from tarry.frontend.tensor import Tensor
from tarry.transforms import archive
from tarry.transforms.archive import PathLike
from tarry.transforms.checkpoints import folder as folders
from tarry.transforms.checkpoints import pieces


def save_checkpoint(folder: PathLike, tree: Any) -> None:
    """Write what `ty.save` takes into a folder, each process writing only its own shards.

    Every process calls it, with a folder that they share. It replaces the checkpoint that is there
    in one atomic step, and leaves other files alone.

    >>> ty.save_checkpoint("run", {"step": 3, "weights": [ty.ones(2)]})
    >>> ty.load_checkpoint("run")["step"]
    3
    """
    path = folders.located(folder)
    if storage.active_recording() is not None:
        raise TraceError(
            "cannot save a checkpoint inside a compiled function, where it would happen only while "
            "tracing: save after the call"
        )
    reading.eval(tree)
    save = _Save(path, tree)
    with save.cleanup:
        offers = _together(path, save.prepare)
        parts = _together(path, lambda: save.write(offers))
        _together(path, lambda: save.commit(offers[0]["folder"], parts))
    # No error: a GPU's sums need not repeat to the bit, and the run would lose its checkpoint.
    if processes.process_rank() == 0 and (names := _diverged(parts)):
        warnings.warn(
            f"the replicas of {folders.listing(names)} differ between processes, and {path} has "
            "just one of each. Shard every batch, with minibatch=True for a process's own rows, "
            "and call ty.random.seed with one seed in all",
            stacklevel=2,
        )


def _diverged(parts: list[dict[str, Any]]) -> list[str]:
    """The tensors of which two devices that should hold the same part do not."""
    first: dict[tuple[Any, ...], int] = {}
    names = [
        name
        for part in parts
        for name, starts, checksum in part["replicas"]
        if first.setdefault((name, *starts), checksum) != checksum
    ]
    return list(dict.fromkeys(names))


def _together(folder: Path, step: Callable[[], Any]) -> list[Any]:
    """What a step gave on each rank. A failure on one raises on all, so none is left waiting."""
    result, failure = None, None
    try:
        result = step()
    except TarryError as error:
        failure = error
    except OSError as error:
        failure = FileError(f"cannot save a checkpoint in {folder}: {archive.reason_for(error)}")
    outcomes = processes.exchange("ty.save_checkpoint", [result, failure and failure.message])
    if failure:
        raise failure
    for rank, (_, message) in enumerate(outcomes):
        if message:
            raise FileError(f"rank {rank} could not save the checkpoint: {message}")
    return [result for result, _ in outcomes]


class _Save:
    def __init__(self, folder: Path, tree: Any) -> None:
        self._folder = folder
        self._rank, self._count = processes.process_rank(), processes.process_count()
        self._values, self._structure = trees.flatten(tree)
        self._leaves: list[Any] = []
        """As JSON."""
        self._tensors: dict[str, Tensor] = {}
        self._shardings: dict[str, Sharding] = {}
        self._replicas: list[tuple[str, list[int], int]] = []
        """Of each part here that is repeated: its tensor, where it starts, and its checksum."""
        self.cleanup = ExitStack()

    def prepare(self) -> dict[str, Any]:
        """Describe this rank's tree, briefly, for the others to compare. Rank 0 makes room."""
        self._name_leaves()
        # Asking how a view is sharded computes it, so each is asked once.
        self._shardings = {name: how for name, x in self._tensors.items() if (how := x.sharding)}
        offer: dict[str, Any] = {}
        if self._count > 1:
            sharded = [
                (name, _description(self._tensors[name]), sharding.mesh.axes, sharding.spec)
                for name, sharding in self._shardings.items()
            ]
            offer["layout"] = _digest([self._encoded(self._leaves, _is_tensor), sharded])
            offer["leaves"] = [self._fingerprint(leaf) for leaf in self._leaves]
        if self._rank == 0:
            self.cleanup.enter_context(folders.locked(self._folder))
            offer["folder"] = folders.begin(self._folder)
            self.cleanup.callback(self._sweep)
        return offer

    def _sweep(self) -> None:
        with suppress(OSError, FileError):
            folders.sweep(self._folder)

    def _name_leaves(self) -> None:
        names: dict[int, str] = {}
        for value, keys in zip(self._values, trees.paths(self._structure)):
            name = ".".join(map(str, keys)) or "tensor"
            value = importing.weak(value)
            if archive.is_scalar(value):
                self._leaves.append(archive.encode_scalar(value))
                continue
            if not isinstance(value, (Tensor, np.ndarray)):
                raise DTypeError(
                    f"cannot save {name}, which is a {type(value).__name__}: a checkpoint holds "
                    "tensors, numbers, strings, bools and None, in dicts, lists and tuples"
                )
            if id(value) not in names:
                name = name.replace("@", "_")  # That marks a rank's own.
                while name in self._tensors:
                    name += "_"
                names[id(value)], self._tensors[name] = name, importing.as_tensor(value)
            self._leaves.append({"tensor": names[id(value)]})

    def _encoded(self, leaves: Sequence[Any], shown: Callable[[Any], Any] = lambda x: x) -> Any:
        return archive.encode_structure(self._structure, map(shown, leaves))

    def _fingerprint(self, leaf: Any) -> int:
        """What shows whether a value that is not sharded is the same on every rank."""
        if not _is_tensor(leaf):
            return _digest(leaf)
        x = self._tensors[leaf["tensor"]]
        total = _digest([leaf, _description(x)])
        is_sharded = leaf["tensor"] in self._shardings
        return total if is_sharded else _checksum(x.numpy(), x.storage_dtype, total)

    def write(self, offers: list[dict[str, Any]]) -> dict[str, Any]:
        for rank, offer in enumerate(offers):
            if offer.get("layout") != offers[0].get("layout"):
                raise ArgumentError(
                    f"ranks 0 and {rank} are saving different trees: all need the same keys in the "
                    "same order, and the same sharded tensors"
                )
        shards = self._folder / offers[0]["folder"]
        if not shards.is_dir():
            raise FileError(
                f"{self._folder} is not the folder that rank 0 is saving in: every process must "
                "name the same one, on a file system that all hosts share"
            )
        columns = zip(*(offer.get("leaves", ()) for offer in offers))
        own = {k: self._leaves[k] for k, column in enumerate(columns) if len(set(column)) > 1}
        private = {leaf["tensor"] for leaf in own.values() if _is_tensor(leaf)}
        writer, tensors = pieces.Writer(shards, self._rank), {}
        for turn, (name, x) in enumerate(self._tensors.items()):
            is_private = name in private
            parts = self._share(name, self._rank if is_private else turn)
            name = f"{name}@{self._rank}" if is_private else name
            written = [
                piece for part in parts for piece in writer.add(name, *part, x.storage_dtype)
            ]
            if written or is_private or self._rank == 0:
                tensors[name] = {**_description(x), "pieces": written}
        writer.flush()
        leaves = [
            (k, {"tensor": f"{leaf['tensor']}@{self._rank}"} if _is_tensor(leaf) else leaf)
            for k, leaf in own.items()
        ]
        return {
            "files": writer.files,
            "tensors": tensors,
            "leaves": leaves,
            "replicas": self._replicas,
        }

    def _share(self, name: str, turn: int) -> list[tuple[pieces.Index, Any]]:
        """What this rank writes of a tensor. Replicas take turns, which spreads the work."""
        x = self._tensors[name]
        if (sharding := self._shardings.get(name)) is None:
            is_ours = turn % self._count == self._rank
            return [(pieces.whole(x.shape), x.numpy())] if is_ours else []
        shards, copies = x.local_shards, count_along(sharding.mesh, unused_axes(sharding))
        if copies > 1 and self._count > 1:
            held = {tuple(part.start for part in each.index): each.data for each in shards}
            self._replicas += [
                (name, list(starts), _checksum(data, x.storage_dtype))
                for starts, data in held.items()
            ]
        return [(shard.index, shard.data) for shard in shards if shard.replica == turn % copies]

    def commit(self, subfolder: str, parts: list[dict[str, Any]]) -> None:
        if self._rank != 0:
            return
        tensors: dict[str, Any] = {}
        each: dict[int, list[Any]] = {}
        for part in parts:
            for name, entry in part["tensors"].items():
                tensors.setdefault(name, {**entry, "pieces": []})["pieces"] += entry["pieces"]
            for k, leaf in part["leaves"]:
                each.setdefault(k, []).append(leaf)
        for name, entry in tensors.items():
            total = sum(math.prod(pieces.Piece(*piece).shape) for piece in entry["pieces"])
            if total != math.prod(entry["shape"]):
                raise FileError(f"the shards that were written of {name} do not add up to it")
        leaves = [{"each": each[k]} if k in each else leaf for k, leaf in enumerate(self._leaves)]
        index = {
            "folder": subfolder,
            "files": {name: size for part in parts for name, size in part["files"].items()},
            "tensors": tensors,
            "tree": self._encoded(leaves),
        }
        folders.commit(self._folder, index)


def _is_tensor(leaf: Any) -> bool:
    return type(leaf) is dict and "tensor" in leaf


def _description(x: Tensor) -> dict[str, Any]:
    entry = {"shape": list(x.shape), "dtype": x.dtype.name, "stored_as": x.storage_dtype.name}
    return {**entry, "axis_names": list(x._names)} if x._names else entry


def _checksum(array: NDArray[Any], dtype: DType, total: int = 0) -> int:
    for _, block in pieces.cut(array, dtype):
        total = pieces.checksum(pieces.packed(block, dtype), total)
    return total


def _digest(value: Any) -> int:
    return zlib.crc32(ascii(value).encode())
