"""`compile`, and the executables that it makes from declared arguments."""

from __future__ import annotations

import functools
import inspect
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, overload

import numpy as np

from tarry.core import tree
from tarry.core.errors import ArgumentError, DTypeError, FileError, Origin, ShapeError, TraceError
from tarry.core.mesh import mapped_mesh
from tarry.core.options import Options, current, options
from tarry.core.sizes import Symbol
from tarry.core.source import here
from tarry.frontend import arguments, importing, record, views
from tarry.frontend.arguments import DeviceLike
from tarry.frontend.storage import Storage, active_recording, resolve, settle, static
from tarry.frontend.tensor import Tensor
from tarry.ir import build
from tarry.ir.tape import is_differentiating
from tarry.ir.verify import MalformedGraphError
from tarry.runtime import log
from tarry.runtime.programs import Prepared
from tarry.transforms import changes, executable_file, stablehlo, tracing
from tarry.transforms.archive import PathLike
from tarry.transforms.compiled import Compiled, call_directly
from tarry.transforms.declared import Declaration
from tarry.transforms.reach import search
from tarry.transforms.signature import Call, containers
from tarry.transforms.snapshot import Snapshot
from tarry.transforms.trace import (
    FixedResult,
    NumberResult,
    TensorResult,
    Trace,
    check_foreign_writes,
)

Function = TypeVar("Function", bound=Callable[..., Any])


class _Text(str):
    """What stands for a result in a signature."""

    __repr__ = str.__str__


class _Source:
    """The Python function behind an executable, and the options that it was compiled under."""

    def __init__(self, function: Callable[..., Any], declaration: Declaration) -> None:
        self.function, self._declaration = function, declaration
        self._options: Options = current()._replace(eager=False)
        self._ignored: set[str] = set()
        # By process: a forked child must not wait for a thread that it does not have.
        self.locks: dict[int, threading.RLock] = {}

    def renewed(self, old: Trace) -> Trace:
        """A trace for what the function reaches now."""
        reachable = containers(self._declaration.structure)
        moved = old.moved_to(Snapshot(search(self.function, reachable, self._ignored)))
        if moved is not None and moved.snapshot.read() is not None:
            return moved
        reasons = changes.of_state((moved or old).snapshot) if log.is_enabled() else []
        return self.trace(changes.summary(reasons) or "something that it reads has changed")

    def trace(self, cause: str) -> Trace:
        log.note(f"tracing {changes.title(self.function)}: {cause}", here())
        declared, device = self._declaration, self._options.device
        examples = [
            0
            if isinstance(leaf, Symbol)
            else record.tensor_on(
                Storage(
                    build.parameter(0, static(leaf.shape), leaf.dtype), leaf.dtype, device, None
                ),
                (),
            )
            for leaf in declared.leaves
        ]
        general = [extent for leaf in declared.tensors for extent in leaf.shape]
        with options(**self._options._asdict()):
            call = Call(tree.unflatten(declared.structure, examples), {}, self._options)
            # A first trace may fill in tables, which the second then finds.
            for _ in range(2):
                trace, advanced, left_constants, _ = tracing.trace(
                    self.function, call, general, self._ignored, declared=declared.integers
                )
                if not (advanced or left_constants):
                    break
            if advanced:
                raise TraceError(
                    f"the function changes {', '.join(advanced)}, which it also reads, so no one "
                    "program serves every call: keep that state in a tensor and write it in "
                    "place, or pass it as an argument"
                )
            try:
                trace.finalise()
            except MalformedGraphError as error:
                # A graph takes its requirements on trust, so those that cannot hold show here.
                if not (required := trace.guards.conditions):
                    raise
                raise ShapeError(
                    "no sizes of the declared arguments meet all that the function needs",
                    origins=[Origin(f"the need for {k}", at) for k, at in required.items() if at],
                ) from error
        return trace


class Executable:
    """A function compiled for declared arguments: see `ty.compile` and `Executable.load`.

    >>> double = ty.compile(lambda x: x * 2, args=[ty.InputInfo((ty.Dim("n"),), ty.float32)])
    >>> isinstance(double, ty.Executable), double(ty.ones(3)).tolist()
    (True, [2.0, 2.0, 2.0])
    """

    _declaration: Declaration
    _trace: Trace
    _source: _Source | None
    _metadata: dict[str, Any]

    def __init__(self) -> None:
        raise DTypeError("make an Executable with ty.compile(fn, args=[...]) or Executable.load")

    @staticmethod
    def _of(
        declaration: Declaration, trace: Trace, source: _Source | None, metadata: dict[str, Any]
    ) -> Executable:
        made = object.__new__(Executable)
        made._declaration, made._trace = declaration, trace
        made._source, made._metadata = source, metadata
        # A function that calls this one rechecks what lies behind these.
        vars(made)["__wrapped__"] = source.function if source else None
        return made

    @property
    def signature(self) -> inspect.Signature:
        """The arguments, annotated as they were declared, and a description of the results.

        >>> info = ty.InputInfo((ty.Dim("n"), 3), ty.float32)
        >>> print(ty.compile(lambda x: ty.concat([x, x]), args=[info]).signature)
        (x: float32[n, 3]) -> float32[2*n, 3]
        """
        trace = self._trace
        storages = [
            *((each.shape, each.dtype) for each in self._declaration.tensors),
            *((each.node.shape, each.dtype) for each in trace.captured),
            *((each.shape, each.dtype) for each in trace.fresh),
        ]
        shown: list[Any] = []
        for result in trace.results:
            if type(result) is TensorResult:
                shape, dtype = storages[result.storage]
                shape = result.view[-1].shape if result.view else shape
                shown.append(_Text(f"{dtype}[{', '.join(map(str, shape))}]"))
            elif type(result) is NumberResult:
                shown.append(_Text(trace.guards.steps[result.place].kind.__name__))
            elif type(result) is FixedResult:
                shown.append(result.value)
        returned = tree.unflatten(trace.structure, shown)
        return self._declaration.signature.replace(return_annotation=returned)

    @property
    def metadata(self) -> dict[str, Any]:
        """What was given to `save`, in an executable that was loaded. Otherwise it starts empty.

        >>> ty.compile(lambda: ty.ones(1), args=[]).metadata
        {}
        """
        return self._metadata

    def save(self, path: PathLike, metadata: dict[str, Any] | None = None) -> None:
        """Write the graph and the present weights as one safetensors file, atomically.

        `metadata` is a dict of JSON values. The default is this executable's own.

        >>> import tempfile
        >>> double = ty.compile(lambda x: x * 2, args=[ty.InputInfo((2,), ty.int64)])
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     double.save(f"{folder}/double.safetensors", {"author": "Ada"})
        ...     loaded = ty.Executable.load(f"{folder}/double.safetensors")
        >>> loaded(x=ty.arange(2)).tolist(), loaded.metadata
        ([0, 2], {'author': 'Ada'})
        """
        metadata = self._metadata if metadata is None else metadata
        executable_file.write(path, self._declaration, self._current(), metadata)

    def stablehlo(self) -> str:
        """The function and its present weights as the text of a StableHLO module. It needs jax.

        Each `Dim` in a shape is a dynamic size. `main` takes the arguments in order, and returns
        the tensors among the results, and then the new value of each argument that is written.

        >>> double = ty.compile(lambda x: x * 2, args=[ty.InputInfo((ty.Dim("n"),), ty.float32)])
        >>> "tensor<?xf32>" in double.stablehlo()  # doctest: +SKIP
        True
        """
        text: str = stablehlo.exported(self._declaration, self._current()).mlir_module()
        return text

    @staticmethod
    def load(path: PathLike, device: DeviceLike = None) -> Executable:
        """Read what `save` wrote, verify it and compile it for `device`.

        >>> ty.Executable.load("nowhere.safetensors")  # doctest: +IGNORE_EXCEPTION_DETAIL
        Traceback (most recent call last):
        FileError: cannot read nowhere.safetensors: no such file or directory
        """
        declaration, trace, metadata = executable_file.read(path, arguments.device(device))
        trace.finalise()
        return Executable._of(declaration, trace, None, metadata)

    def __repr__(self) -> str:
        return f"<Executable {self.signature}>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        settings, declaration = current(), self._declaration
        is_inlined = settings.eager or active_recording() is not None or is_differentiating()
        if self._source and (is_inlined or mapped_mesh.get()):
            return call_directly(self._source.function, args, kwargs, None)
        if active_recording() is not None:
            raise TraceError("a loaded executable cannot be called inside a compiled function")
        trace = self._current()
        leaves, symbols = declaration.match(args, kwargs, trace.array_device)
        given = [leaf for leaf in leaves if isinstance(leaf, (Tensor, np.ndarray))]
        if trace.written:
            self._refuse_aliasing(given, trace)
        taken = set(trace.captured) if trace.written else set()
        inputs = [_as_input(leaf, taken, trace) for leaf in given]
        try:
            trace.require(symbols)
            call = Call(tuple(inputs), {}, settings)
            returned = trace.run(call, symbols, trace.guards.numbers(symbols, ()))
        except MalformedGraphError as error:
            raise FileError(f"the loaded graph is not valid at these sizes: {error}") from None
        for position in trace.written:
            if position < len(given) and inputs[position] is not given[position]:
                original, value = given[position], inputs[position]
                original[...] = value if isinstance(original, Tensor) else np.asarray(value)
        return returned

    def _current(self) -> Trace:
        if self._source and self._trace.snapshot.read() is None:
            with self._source.locks.setdefault(os.getpid(), threading.RLock()):
                if self._trace.snapshot.read() is None:
                    self._trace = self._source.renewed(self._trace)
        return self._trace

    def _last_program(self) -> Prepared | None:
        return next(iter(self._trace.programs.values()), None)

    def _written_labels(self) -> list[str]:
        labels = self._tensor_labels()
        return [labels[position] for position in self._trace.written if position < len(labels)]

    def _tensor_labels(self) -> list[str]:
        pairs = zip(self._declaration.labels, self._declaration.leaves)
        return [label for label, leaf in pairs if not isinstance(leaf, Symbol)]

    def _refuse_aliasing(self, given: Sequence[Any], trace: Trace) -> None:
        """The program was made for separate inputs, and would miss a write seen through another."""
        arrays = {k: x for k, x in enumerate(given) if isinstance(x, np.ndarray)}
        if arrays:
            check_foreign_writes(arrays, trace.written)
        storages = [x._storage if isinstance(x, Tensor) else k for k, x in enumerate(given)]
        storages += trace.captured
        if len(set(storages)) == len(storages):
            return
        for position in trace.written:
            for other, storage in enumerate(storages):
                if other == position or storage is not storages[position]:
                    continue
                first, second = sorted((position, other))
                if second >= len(given) or _may_overlap(given[first], given[second]):
                    labels = self._tensor_labels()
                    partner = labels[second] if second < len(given) else "a tensor that it captures"
                    raise ArgumentError(
                        f"{labels[first]} shares memory with {partner}, and the function writes "
                        "to one of them: pass a copy, or use ty.compile without args="
                    )


def _may_overlap(first: Tensor, second: Tensor) -> bool:
    """For two tensors on one storage. NumPy can tell, unless what it is given are copies."""
    storage = first._storage
    is_copied = storage.memory is not None or storage.node.dtype is not storage.dtype
    return is_copied or storage.dtype.is_packed or np.shares_memory(first.numpy(), second.numpy())


def _as_input(leaf: Any, taken: set[Any], trace: Trace) -> Any:
    """An argument as the whole of a row-major storage of its own. Copying it takes no kernel."""
    if isinstance(leaf, np.ndarray):
        if id(leaf) in taken or not leaf.flags.c_contiguous:
            return np.array(leaf, order="C")
        taken.add(id(leaf))
        return leaf
    storage, view = resolve(leaf._storage), leaf._view
    node = storage.node
    is_whole = not view or views.is_reshape(node.shape, view)
    if is_whole and node.dtype is storage.dtype and storage not in taken:
        taken.add(storage)
        return leaf
    settle([storage])
    copy = importing.from_array(leaf.numpy(), None)
    return record.tensor_on(Storage(copy, leaf.dtype, trace.array_device, None), ())


@overload
def compile(fn: Function, args: None = None) -> Function: ...
@overload
def compile(fn: Callable[..., Any], args: Sequence[Any]) -> Executable: ...
@overload
def compile(*, args: Sequence[Any]) -> Callable[[Callable[..., Any]], Executable]: ...


def compile(fn: Any = ..., args: Sequence[Any] | None = None) -> Any:
    """`fn` as one program: its Python code runs once, as it is traced, and is skipped after that.

    It takes tensors and NumPy arrays, also in tuples, lists, dicts and dataclasses. Floats and ints
    may change from call to call, and so may sizes once they have been seen to. If `fn` branches on
    one of them, or a variable, global or attribute that it reads has changed, it is traced again.
    Tensors that it reaches are read, and written back, at every call. Its other side effects happen
    only while it is traced. Under `eager=True` it is simply called.

    >>> @ty.compile
    ... def scaled_sum(x, scale):
    ...     return ty.sum(x) * scale
    >>> scaled_sum(ty.ones(4), 0.5).item(), scaled_sum(np.arange(4.0), 2.0).item()
    (2.0, 12.0)

    With `args`, an `InputInfo` or a `Dim` for each argument, it is compiled at once for every size
    in bounds, and the result is an `Executable`.

    >>> total = ty.compile(ty.sum, args=[ty.InputInfo((ty.Dim("n"),), ty.float32)])
    >>> total(ty.ones(5)).item(), total(ty.ones(0)).item()
    (5.0, 0.0)
    """
    if fn is ...:
        return functools.partial(compile, args=args)
    if not callable(fn):
        raise DTypeError(f"compile takes a function or a callable object, not {type(fn).__name__}")
    if args is None:
        return fn if isinstance(fn, (Compiled, Executable)) else Compiled(fn)
    if active_recording() is not None:
        raise TraceError("cannot compile for declared arguments inside a compiled function")
    function = fn.__wrapped__ if isinstance(fn, Compiled) else fn
    declaration = Declaration.of(args, [each.name for each in changes.parameters(function)])
    source = _Source(function, declaration)
    return Executable._of(declaration, source.trace("its arguments are declared"), source, {})
