"""`shard_map`, and what its function may call: code for one shard, with explicit collectives."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tarry.core import guards, tree
from tarry.core.device_buffer import DeviceBuffer
from tarry.core.dtypes import bool_
from tarry.core.errors import ArgumentError, DTypeError, Origin, ShapeError, TraceError
from tarry.core.mesh import (
    Entry,
    Mesh,
    Names,
    Sharding,
    axis_names,
    count_along,
    mapped_mesh,
    splits_of,
    tile_counts,
    unused_axes,
)
from tarry.core.options import options
from tarry.frontend import arguments, importing, record, storage
from tarry.frontend.storage import Storage
from tarry.frontend.tensor import Tensor
from tarry.ir import build, placement, primitives
from tarry.ir.node import Node
from tarry.ir.primitives import Family
from tarry.ir.tape import definition_of, is_differentiated, tapes
from tarry.runtime.backends import xla_backend
from tarry.runtime.evaluate import graph_lock
from tarry.transforms.reach import Reach
from tarry.transforms.sharding.placing import (
    like,
    refuse_in_shard_map,
    sharding_for,
)

Spec = Sequence[Entry] | None

_AGREEING = (primitives.ALL_REDUCE, primitives.ALL_GATHER)
_DIFFERING = (primitives.SHARD_INDEX, primitives.REDUCE_SCATTER)


def shard_map(
    fn: Callable[..., Any], mesh: Mesh, in_specs: Sequence[Spec], out_specs: Any
) -> Callable[..., Any]:
    """A function that runs `fn` on each device of a mesh, on that device's part of its arguments.

    `in_specs` has a spec for each argument, as `ty.shard` takes it, or None for one that every
    device gets whole. A spec applies to each tensor in a container or a module. `out_specs` says in
    the same way how to put the parts of the result together, or those of each in a tuple, list or
    dict. Inside, devices communicate only through `ty.all_reduce` and `ty.all_gather`.

    >>> mesh = ty.Mesh({"data": 4})
    >>> total = ty.shard_map(lambda x: ty.all_reduce(x.sum(), "data"), mesh, [("data",)], ())
    >>> total(ty.arange(8)).item()  # doctest: +SKIP
    28
    """
    if not callable(fn):
        raise DTypeError(f"shard_map takes a function, not a {type(fn).__name__}")
    if not isinstance(in_specs, (tuple, list)) or any(isinstance(each, str) for each in in_specs):
        raise DTypeError(
            f"in_specs has one spec for each argument, as in [('data', None)], not {in_specs!r}"
        )
    for spec in [None, *in_specs]:  # A mistake in the mesh or a spec belongs to this line.
        Sharding(mesh, () if spec is None else spec)

    @functools.wraps(fn, updated=())
    def mapped(*args: Any, **keywords: Any) -> Any:
        refuse_in_shard_map("shard_map")
        if keywords:
            raise ArgumentError(
                f"in_specs go by position, so pass {next(iter(keywords))!r} by position too, or "
                "bind it with functools.partial before ty.shard_map"
            )
        if len(args) != len(in_specs):
            raise ArgumentError(
                f"in_specs has {len(in_specs)} specs, and the call has {len(args)} arguments"
            )
        xla_backend(mesh.device).local_devices(mesh)
        # One shard's values are computed only as part of a whole.
        with storage.paused():
            results, structure = _Call(fn, mesh).results(args, in_specs, out_specs)
        leaves = [like(x.tile, x.value, mesh) if isinstance(x, _Result) else x for x in results]
        return tree.unflatten(structure, leaves)

    return mapped


class _Result(NamedTuple):
    tile: Tensor
    value: Node


class _Call:
    """One call of a function on shards."""

    def __init__(self, function: Callable[..., Any], mesh: Mesh) -> None:
        self._function, self._mesh = function, mesh
        self._first = build.constant(0, (), bool_).serial
        """Older nodes are from outside."""
        self._varying: dict[Node, frozenset[str] | None] = {}
        """For each value of a shard, the axes of the mesh along which it may differ."""

    def results(
        self, args: Sequence[Any], in_specs: Sequence[Spec], out_specs: Any
    ) -> tuple[list[Any], tree.Structure]:
        outside = {x._storage: _present(x._storage) for x in Reach(self._function, []).tensors}
        given = [self._parts(argument, spec) for argument, spec in zip(args, in_specs)]
        tiles = {x._storage: x._storage.node for x in tree.leaves(given) if isinstance(x, Tensor)}
        token = mapped_mesh.set(self._mesh)
        try:
            with options(device=self._mesh.device):
                returned = self._function(*given)
        finally:
            mapped_mesh.reset(token)
            escaped = self._undo_escapes(outside)
        if escaped or any(cell.node is not node for cell, node in tiles.items()):
            what = "one shard's value into a tensor from outside" if escaped else "to an argument"
            raise TraceError(
                f"a function for ty.shard_map cannot write {what}: return the new value, and "
                "write that"
            )
        specs = _for_each_leaf(returned, out_specs)
        leaves, structure = tree.flatten(returned)
        device = self._mesh.device
        leaves = [importing.as_tensor(x, device) if type(x) is np.ndarray else x for x in leaves]
        results = [
            _Result(x, self._whole(x, spec)) if isinstance(x, Tensor) else x
            for x, spec in zip(leaves, specs)
        ]
        with graph_lock():
            wholes = [each.value for each in results if isinstance(each, _Result)]
            own = self._made_here(wholes, lambda node: node.operands)
            taken = [x for node in own for x in node.operands if x.serial < self._first]
        _refuse_leaked(taken)
        if tapes:
            self._refuse_unseen_gradients(wholes)
        return results, structure

    def _sharding(self, x: Tensor, spec: Spec) -> Sharding:
        return sharding_for(x, self._mesh, [None] * x.ndim if spec is None else spec)

    def _parts(self, argument: Any, spec: Spec) -> Any:
        leaves, structure = tree.flatten(argument)
        # Tied weights stay one tensor.
        arrays = {id(x): x for x in leaves if isinstance(x, (Tensor, np.ndarray))}
        parts = {key: self._part(importing.as_tensor(x), spec) for key, x in arrays.items()}
        if spec and not parts:
            raise DTypeError(
                f"the spec {tuple(spec)} is for a tensor, not a {type(argument).__name__}: give "
                "None for an argument that is not split"
            )
        return tree.unflatten(structure, [parts.get(id(leaf), leaf) for leaf in leaves])

    def _part(self, x: Tensor, spec: Spec) -> Tensor:
        sharding = self._sharding(x, spec)
        _refuse_leaked([x._storage.node])
        for axis, (extent, count) in enumerate(zip(x._shape, tile_counts(sharding))):
            if not guards.equal(extent % count, 0):
                raise ShapeError(
                    f"ty.shard_map needs shards of one shape, and axis {axis} of "
                    f"{record.describe(x)} does not divide by {count}: pad it, or use ty.shard",
                    origins=record.origins(("the tensor", x)),
                )
        part = like(x, placement.to_local(record.stored(x), sharding), self._mesh)
        self._varying[part._storage.node] = frozenset(sum(splits_of(sharding), ()))
        return part

    def _whole(self, x: Tensor, spec: Spec) -> Node:
        sharding, tile = self._sharding(x, spec), record.stored(x)
        varying = self._axes_of(tile) or ()
        for name in unused_axes(sharding):
            if name in varying and self._mesh.axes[name] > 1:
                raise ShapeError(
                    f"this result may differ along the mesh's axis {name!r}, and its spec "
                    f"{sharding.spec} would take one shard's for all: name that axis in out_specs, "
                    "or use ty.all_reduce or ty.all_gather",
                    origins=record.origins(("the result", x)),
                )
        return placement.to_global(tile, sharding)

    def _made_here(self, roots: Sequence[Node], operands: Callable[[Node], Any]) -> list[Node]:
        """The function's own nodes behind `roots`, oldest first."""
        found, waiting = set(), list(roots)
        while waiting:
            node = waiting.pop()
            if node.serial > self._first and node not in found:
                found.add(node)
                waiting += () if node.primitive is primitives.TO_LOCAL else operands(node)
        return sorted(found, key=lambda node: node.serial)

    def _axes_of(self, root: Node) -> frozenset[str] | None:
        """None for a value that owes nothing to any shard."""
        known = self._varying
        with graph_lock():
            nodes = self._made_here([root], lambda node: () if node in known else node.operands)
        for node in nodes:
            if node in known:
                continue
            before = [axes for each in node.operands if (axes := known.get(each)) is not None]
            axes = frozenset[str]().union(*before) if before else None
            if node.primitive in _AGREEING:
                axes = (axes or frozenset()) - set(node.attributes[1])
            elif node.primitive in _DIFFERING:
                axes = (axes or frozenset()) | set(node.attributes[1])
            elif node.primitive is primitives.DATA:
                axes = frozenset(self._mesh.axes) if _is_per_shard(node) else None
            elif node.primitive.family is Family.HOST and axes is not None:
                raise TraceError(
                    "a function for ty.shard_map cannot hand one shard's values to the host, as "
                    "ty.linalg, ty.fft and sizes that depend on values do: do that outside",
                    origins=[Origin("that value", node.source)] if node.source else [],
                )
            known[node] = axes
        return known.get(root)

    def _undo_escapes(self, outside: dict[Storage, Node | None]) -> bool:
        escaped = False
        for cell, before in outside.items():
            now = _present(cell)
            if now is not None and now is not before and self._axes_of(now) is not None:
                escaped = True
                if before is not None:
                    storage.resolve(cell).node = before
        return escaped

    def _refuse_unseen_gradients(self, results: Sequence[Node]) -> None:
        """Only through an argument do the shards' shares of a gradient get added up."""
        with graph_lock():
            for node in self._made_here(results, lambda node: definition_of(node).operands):
                taken = definition_of(node).operands
                captured = [each for each in taken if each.serial < self._first]
                if node.primitive is not primitives.TO_LOCAL and is_differentiated(*captured):
                    raise TraceError(
                        "a function for ty.shard_map uses a tensor that is being differentiated "
                        "and is not an argument: pass it, or its module, with the spec None",
                        origins=[Origin("that use", node.source)] if node.source else [],
                    )


def _refuse_leaked(values: Sequence[Node]) -> None:
    """Raise if any is a value of one shard, which an earlier function let out in a list, say."""
    found, waiting = set(values), list(values)
    with graph_lock():
        while waiting:
            node = waiting.pop()
            if node.primitive in (primitives.TO_LOCAL, *_AGREEING, *_DIFFERING) or _is_per_shard(
                node
            ):
                raise TraceError(
                    "this uses a value of one shard from an earlier call of ty.shard_map: return "
                    "it from that function, and pass the result",
                    origins=[Origin("that value", node.source)] if node.source else [],
                )
            if node.primitive is not primitives.TO_GLOBAL:
                waiting += set(node.operands) - found
                found.update(node.operands)


def _is_per_shard(node: Node) -> bool:
    return isinstance(node.payload, DeviceBuffer) and node.payload.is_per_shard


def _present(cell: Storage) -> Node | None:
    """A storage's value as this thread sees it, without making a trace capture it."""
    recording = storage.active_recording()
    if cell.memory is not None:
        return None
    if recording is None or cell.recording is recording:
        return cell.node
    return recording.shadows[cell].node if cell in recording.shadows else None


def _for_each_leaf(returned: Any, specs: Any) -> list[Spec]:
    if type(returned) not in (tuple, list) or specs is None:
        return _for_one_result(returned, specs)
    if not isinstance(specs, (tuple, list)) or len(specs) != len(returned):
        raise ArgumentError(
            f"the function returns {len(returned)} results, so out_specs needs a spec for each, "
            f"not {specs!r}"
        )
    return [each for part, spec in zip(returned, specs) for each in _for_one_result(part, spec)]


def _for_one_result(result: Any, spec: Any) -> list[Spec]:
    if not isinstance(spec, dict):
        return [spec] * len(tree.flatten(result)[0])
    if not isinstance(result, dict) or result.keys() != spec.keys():
        found = f"has {list(result)}" if isinstance(result, dict) else "is no dict"
        raise ArgumentError(f"out_specs has the keys {list(spec)}, and the result {found}")
    return [each for key, part in result.items() for each in _for_one_result(part, spec[key])]


def _along(name: str, axes: Entry) -> tuple[Mesh, Names]:
    mesh = mapped_mesh.get()
    if mesh is None:
        raise TraceError(
            f"ty.{name} works only inside a function for ty.shard_map. Elsewhere a tensor stands "
            "for all its shards, and the partitioner adds the communication"
        )
    return mesh, tuple(mesh.axes) if axes is None else axis_names(mesh, axes)


def all_reduce(x: Any, mesh_axes: Entry = None, op: str = "sum") -> Tensor:
    """In `ty.shard_map`: the "sum", "mean", "max" or "min" of `x` along some axes of the mesh.

    Each device gets the result. `mesh_axes` is a name or a tuple of them, and by default all.

    >>> mesh = ty.Mesh({"data": 4})
    >>> top = ty.shard_map(lambda x: ty.all_reduce(x, "data", "max"), mesh, [("data",)], None)
    >>> top(ty.arange(8)).tolist()  # doctest: +SKIP
    [6, 7]
    """
    mesh, names = _along("all_reduce", mesh_axes)
    x = importing.as_tensor(x)
    if op not in (*placement.REDUCTIONS, "mean"):
        raise ArgumentError(f"op must be 'sum', 'mean', 'max' or 'min', not {op!r}")
    if (x.dtype.is_complex and op in ("max", "min")) or (
        x.dtype is bool_ and op in ("sum", "mean")
    ):
        raise DTypeError(
            f"all_reduce has no {op} of {x.dtype}: convert it first",
            origins=record.origins(("the tensor", x)),
        )
    value = record.widened(record.read(x))
    if names:
        value = placement.all_reduce(value, mesh, names, "sum" if op == "mean" else op)
    made = record.result(value, mesh.device)
    made._names = x._names
    if op == "mean":
        made = made / count_along(mesh, names)
    return made.astype(x.dtype) if x.dtype.is_narrow_float else made


def all_gather(x: Any, mesh_axes: Entry = None, axis: int = 0) -> Tensor:
    """In `ty.shard_map`: the `x` of each device along some axes of the mesh, joined along `axis`.

    >>> mesh = ty.Mesh({"data": 4})
    >>> firsts = ty.shard_map(lambda x: ty.all_gather(x[:1], "data"), mesh, [("data",)], None)
    >>> firsts(ty.arange(8)).tolist()  # doctest: +SKIP
    [0, 2, 4, 6]
    """
    mesh, names = _along("all_gather", mesh_axes)
    x = importing.as_tensor(x)
    place, value = arguments.axis(axis, x), record.stored(x)
    return like(x, placement.all_gather(value, mesh, names, place) if names else value, mesh)


def shard_index(mesh_axes: Entry = None) -> Tensor:
    """In `ty.shard_map`: each device's position along some axes of the mesh, as a 0-d int64.

    >>> mesh = ty.Mesh({"data": 4})
    >>> numbers = ty.shard_map(lambda: ty.shard_index("data")[None], mesh, [], ("data",))
    >>> numbers().tolist()  # doctest: +SKIP
    [0, 1, 2, 3]
    """
    mesh, names = _along("shard_index", mesh_axes)
    value = placement.shard_index(mesh, names) if names else build.size(0, ())
    return record.result(value, mesh.device)
