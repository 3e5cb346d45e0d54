"""The container of Tarry's files: safetensors, with a kind, a version, JSON and a checksum."""

from __future__ import annotations

import math
import os
import stat
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tarry.core import dtypes, tree
from tarry.core.buffer import Buffer
from tarry.core.dtypes import DType, bool_, complex128, float64, uint8
from tarry.core.errors import DTypeError, FileError, TarryError
from tarry.ir import build, file_form
from tarry.ir.file_form import require, typed
from tarry.ir.node import Node
from tarry.ir.verify import MalformedGraphError

PathLike: TypeAlias = "str | os.PathLike[str]"

VERSIONS = {"tree": 1, "executable": 1, "checkpoint": 1}
_READERS = {
    "tree": "ty.load",
    "executable": "ty.Executable.load",
    "checkpoint": "ty.load_checkpoint",
}

_CODES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "C64": "complex64",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


class Array(NamedTuple):
    """One of a file's tensors, in a dtype that safetensors has."""

    buffer: Buffer
    shape: tuple[int, ...]
    dtype: DType


def as_stored(shape: tuple[int, ...], dtype: DType) -> tuple[tuple[int, ...], DType]:
    if dtype.is_packed:
        return (dtype.nbytes(math.prod(shape)),), uint8
    return ((*shape, 2), float64) if dtype is complex128 else (shape, dtype)


def put(arrays: dict[str, Array], name: str, data: Node, dtype: DType) -> dict[str, Any]:
    """Add a `data` node, seen as `dtype`, under a free name. Returns the JSON that refers to it."""
    if data.payload.error is not None:
        raise data.payload.error.with_traceback(None)
    name = name.encode(errors="backslashreplace").decode()
    while name in arrays or name in ("", "__metadata__"):
        name += "_"
    shape: Any = data.shape
    arrays[name] = Array(data.payload, *as_stored(shape, data.dtype))
    return {"tensor": name, "shape": [*shape], "dtype": dtype.name, "stored_as": data.dtype.name}


def get(arrays: dict[str, Array], entry: Any) -> tuple[Node, DType]:
    """The `data` node and the dtype that `put` was given."""
    array = file_form.named(arrays, typed(entry, dict)["tensor"], "tensor")
    shape = checked_shape(entry["shape"])
    stored, dtype = file_form.dtype(entry["stored_as"]), file_form.dtype(entry["dtype"])
    require(array[1:] == as_stored(shape, stored), "a tensor has another shape or dtype")
    return build.data(array.buffer, shape, stored), dtype


def checked_shape(value: Any) -> tuple[int, ...]:
    shape = tuple(map(file_form.integer, file_form.limited(value, file_form.MAX_RANK, "axes")))
    is_valid = min(shape, default=0) >= 0 and math.prod(filter(None, shape)) <= 1 << 58
    require(is_valid, f"no tensor has the shape {shape}")
    return shape


def encode_tree(value: Any, other: Callable[[Any, tuple[Any, ...]], Any]) -> Any:
    """Containers and JSON scalars as JSON. `other` encodes any other leaf, given its path."""
    leaves, structure = tree.flatten(value)
    supply = map(_encode_leaf, leaves, tree.paths(structure), [other] * len(leaves))
    return encode_structure(structure, supply)


def _encode_leaf(leaf: Any, path: tuple[Any, ...], other: Callable[..., Any]) -> Any:
    leaf = leaf.item() if isinstance(leaf, np.generic) else leaf
    return encode_scalar(leaf) if is_scalar(leaf) else other(leaf, path)


def is_scalar(value: Any) -> bool:
    return type(value) in (type(None), bool, int, float, str)


def encode_scalar(value: Any) -> Any:
    return {"float": repr(value)} if type(value) is float and not math.isfinite(value) else value


def decode_scalar(value: Any) -> Any:
    if type(value) is dict:
        return float(typed(value["float"], str))
    require(is_scalar(value), "a list is where a scalar belongs")
    return value


def encode_structure(structure: tree.Structure, leaves: Iterator[Any]) -> Any:
    """Named tuples become tuples, and objects dicts: a file names no class."""
    if structure is None:
        return next(leaves)
    kind, keys, children = structure
    parts = [encode_structure(child, leaves) for child in children]
    if issubclass(kind, (list, tuple)):
        return {"list" if kind is list else "tuple": parts}
    for key in keys:
        if type(key) not in (str, int):
            raise DTypeError(f"a saved dict's keys must be strings or ints, not {key!r}")
    return {"dict": [[key, part] for key, part in zip(keys, parts)]}


def decode_structure(value: Any, leaves: list[Any], depth: int = 0) -> tree.Structure:
    """The structure. The JSON of each leaf is added to `leaves`."""
    kinds = {"list": list, "tuple": tuple, "dict": dict}
    name = next((name for name in kinds if type(value) is dict and name in value), None)
    if name is None:
        leaves.append(value)
        return None
    require(depth < tree.MAX_DEPTH, f"it is nested beyond the limit of {tree.MAX_DEPTH} levels")
    keys, parts = [], typed(value[name], list)
    if name == "dict":
        keys, parts = [key for key, _ in parts], [part for _, part in parts]
        is_valid = all(type(key) in (str, int) for key in keys) and len(set(keys)) == len(keys)
        require(is_valid, "a dict's keys are not distinct strings and ints")
    children = tuple([decode_structure(part, leaves, depth + 1) for part in parts])
    return kinds[name], tuple(keys), children


def decode_tree(value: Any, other: Callable[[Any], Any]) -> Any:
    leaves: list[Any] = []
    structure = decode_structure(value, leaves)
    return tree.unflatten(
        structure,
        [other(x) if type(x) is dict and "float" not in x else decode_scalar(x) for x in leaves],
    )


def _checksum(text: str, arrays: Mapping[str, Array]) -> str:
    total = zlib.crc32(text.encode())
    for name in sorted(arrays):
        total = zlib.crc32(np.asarray(arrays[name].buffer).data, total)
    return f"{total:08x}"


def reason_for(error: OSError) -> str:
    return (error.strerror or str(error)).lower()


def as_path(path: Any) -> str:
    if not isinstance(path, (str, os.PathLike)):
        raise DTypeError(f"the path comes first, as a str or a Path, not a {type(path).__name__}")
    return os.fsdecode(path)


def write(path: PathLike, kind: str, contents: Any, arrays: Mapping[str, Array]) -> None:
    """The file appears whole or not at all, and until then any old one is left as it is."""
    import json
    from pathlib import Path

    from safetensors import SafetensorError, TensorSpec, serialize_file

    text = json.dumps(contents, separators=(",", ":"), allow_nan=False)
    header = {
        "tarry.kind": kind,
        "tarry.version": str(VERSIONS[kind]),
        "tarry.contents": text,
        "tarry.crc32": _checksum(text, arrays),
    }
    specifications = {
        name: TensorSpec(
            dtype=dtype.name, shape=list(shape), data_ptr=buffer.address, data_len=buffer.nbytes
        )
        for name, (buffer, shape, dtype) in arrays.items()
    }
    target = Path(os.path.realpath(as_path(path)))
    if target.exists() and not target.is_file():
        raise FileError(f"cannot write {path}: it is a folder or a device, not a file")
    partial = target.with_name(f".tarry-{os.urandom(8).hex()}.partial")
    try:
        partial.touch(exist_ok=False)
        try:
            mode = stat.S_IMODE((target if target.exists() else partial).stat().st_mode)
            serialize_file(specifications, partial, header)
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            partial.chmod(mode)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise FileError(f"cannot write {path}: {reason_for(error)}") from None
    except SafetensorError as error:
        raise FileError(f"cannot write {path}: {error}") from None


@contextmanager
def decoding(path: PathLike) -> Iterator[None]:
    """Report whatever is wrong with a file's contents as an error about the file."""
    try:
        yield
    except FileError:
        raise
    except (MalformedGraphError, TarryError) as error:
        reason = getattr(error, "message", str(error))
        raise FileError(f"{path} is not valid: {reason}") from None
    except KeyError as error:
        raise FileError(f"{path} is not valid: the field {error} is missing") from None
    except (ArithmeticError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise FileError(f"{path} is not valid: {error}") from None


def read(path: PathLike, kind: str) -> tuple[Any, dict[str, Array]]:
    """The contents and the tensors. A tree may be a plain safetensors file, with None for those."""
    import json

    from safetensors import SafetensorError, safe_open

    try:
        if not stat.S_ISREG(os.stat(as_path(path)).st_mode):
            raise FileError(f"cannot read {path}: it is a folder or a device, not a file")
        with open(path, "rb") as file, safe_open(path, "numpy", backend="pread") as opened:
            status = os.fstat(file.fileno())
            if not os.path.samestat(status, os.stat(path)):
                raise FileError(f"{path} was replaced while it was being opened: try again")
            header = opened.metadata() or {}
            _require_kind(path, header, kind)
            # safetensors has checked that the tensors fill the end of the file with no gaps. It
            # cannot give NumPy every dtype, so the bytes are read straight into place.
            with decoding(path):
                layouts = {name: layout(opened.get_slice(name)) for name in opened.offset_keys()}
            sizes = [dtype.nbytes(math.prod(shape)) for shape, dtype in layouts.values()]
            file.seek(status.st_size - sum(sizes))
            arrays = {}
            for (name, (shape, dtype)), size in zip(layouts.items(), sizes):
                arrays[name] = Array(Buffer.allocate(size), shape, dtype)
                if file.readinto(np.asarray(arrays[name].buffer).data) != size:
                    raise FileError(f"{path} was cut off while it was being read")
    except SafetensorError as error:
        raise FileError(f"{path} is cut off, damaged or not safetensors ({error})") from None
    except OSError as error:
        raise FileError(f"cannot read {path}: {reason_for(error)}") from None
    is_ours = "tarry.kind" in header
    text = header.get("tarry.contents", "")
    if is_ours and _checksum(text, arrays) != header.get("tarry.crc32"):
        raise FileError(f"{path} is damaged: its checksum does not match its contents")
    for array in arrays.values():
        if array.dtype is bool_:  # Kernels take a bool to be 0 or 1.
            np.minimum(np.asarray(array.buffer), 1, out=np.asarray(array.buffer))
    with decoding(path):
        return typed(json.loads(text), dict) if is_ours else None, arrays


def layout(entry: Any) -> tuple[tuple[int, ...], DType]:
    name = file_form.named(_CODES, entry.get_dtype(), "dtype in Tarry for")
    return checked_shape(entry.get_shape()), dtypes.named(name)


def _require_kind(path: PathLike, header: Mapping[str, str], kind: str) -> None:
    if not any(key.startswith("tarry.") for key in header):
        if kind != "tree":
            raise FileError(f"{path} holds only tensors, not a saved {kind}: read it with ty.load")
        return
    found, version = header.get("tarry.kind"), header.get("tarry.version", "")
    if found is None or not (version.isdecimal() and len(version) < 10 and int(version)):
        raise FileError(f"{path} is damaged: it has no kind or no version")
    if found not in VERSIONS:
        raise FileError(f"{path} is damaged, or is from a newer Tarry: its kind is {found[:80]!r}")
    if found != kind:
        raise FileError(f"{path} holds a saved {found}: read it with {_READERS[found]}")
    if int(version) > VERSIONS[kind]:
        raise FileError(
            f"{path} is in version {version} of the format, which is newer than the "
            f"{VERSIONS[kind]} that this Tarry reads: upgrade Tarry"
        )
