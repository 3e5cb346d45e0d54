"""An executable's trace as a file, in the form that docs/formats.md defines."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

from tarry.core import sizes
from tarry.core.device import Device
from tarry.core.dtypes import DType, bool_
from tarry.core.errors import DTypeError, FileError
from tarry.core.guards import RELATIONS, Condition, Guards, Place, Step
from tarry.core.sizes import Expression, Shape, Size, Symbol
from tarry.frontend import record, views
from tarry.frontend.storage import HostNumber, Storage, settle
from tarry.ir import build, file_form
from tarry.ir.audit import Audit
from tarry.ir.file_form import Reader, Writer, position, require, typed
from tarry.ir.graph import Graph
from tarry.ir.node import Node
from tarry.ir.primitives import MEASURE, PARAMETER, RESHAPE, SCALAR
from tarry.runtime import transfers
from tarry.transforms import archive
from tarry.transforms.archive import Array, PathLike
from tarry.transforms.declared import Argument, Declaration, TensorArgument
from tarry.transforms.reach import Reach
from tarry.transforms.snapshot import Snapshot
from tarry.transforms.trace import (
    FixedResult,
    Fresh,
    NumberResult,
    SizePattern,
    TensorResult,
    Trace,
    early_checks,
)


def _power(base: float, exponent: float) -> Any:
    return float(base) ** exponent  # In ints, a file could ask for one that fills the memory.


# What the host can do with numbers, and how many each takes. All but the first give floats.
_STEPS: dict[str, tuple[Callable[..., Any], int]] = {
    "size": (int, 1),
    "add": (operator.add, 2),
    "subtract": (operator.sub, 2),
    "multiply": (operator.mul, 2),
    "divide": (operator.truediv, 2),
    "floor_divide": (operator.floordiv, 2),
    "remainder": (operator.mod, 2),
    "power": (_power, 2),
    "negate": (operator.neg, 1),
    "abs": (abs, 1),
}
_STEP_NAMES = {function: name for name, (function, _) in _STEPS.items()} | {operator.pow: "power"}


def _refuse_in_metadata(leaf: Any, _: object = None) -> None:
    raise DTypeError(f"metadata holds only JSON values, not a {type(leaf).__name__}")


def write(path: PathLike, declared: Declaration, trace: Trace, metadata: Any) -> None:
    if not isinstance(metadata, dict):
        raise DTypeError(f"metadata must be a dict, not {type(metadata).__name__}")
    writer = Writer()
    arrays: dict[str, Array] = {}
    settle(trace.captured)
    parameters = {node.payload: node for node in trace.graph.nodes if node.primitive is PARAMETER}
    held = [(each.node, each.dtype) for each in trace.captured]
    for place, buffer in enumerate(trace.constants, len(declared.tensors) + len(held)):
        node = parameters.get(place) or build.parameter(place, (buffer.nbytes,), bool_)
        held.append((build.data(buffer, node.shape, node.dtype), node.dtype))
    weights = [archive.put(arrays, f"weight{k}", *each) for k, each in enumerate(held)]
    graph, results = _with_results(declared, trace, parameters)
    computed = dict(trace.computed_scalars)
    contents = {
        "names": declared.names,
        "arguments": archive.encode_structure(
            declared.structure,
            (
                {"int": writer.size(leaf)}
                if isinstance(leaf, Symbol)
                else {"shape": writer.shape(leaf.shape), "dtype": leaf.dtype.name}
                for leaf in declared.leaves
            ),
        ),
        "weights": weights,
        "conditions": [[writer.size(size), relation] for size, relation in trace.guards.conditions],
        "numbers": [_write_step(step, writer) for step in trace.guards.steps],
        "scalars": [
            {"number": computed[k]} if k in computed else archive.encode_scalar(value)
            for k, value in enumerate(trace.scalars)
        ],
        "graph": writer.graph(graph),
        "writes": trace.written,
        "results": archive.encode_structure(trace.structure, iter(results)),
        "sizes": writer.sizes,
        "metadata": archive.encode_tree(metadata, _refuse_in_metadata),
    }
    try:
        with archive.decoding("it"):
            _decode(contents, arrays, trace.device)
    except FileError as error:
        raise FileError(f"cannot save {path}, as it would not load: {error.message}") from None
    archive.write(path, "executable", contents, arrays)


def _with_results(
    declared: Declaration, trace: Trace, parameters: dict[int, Node]
) -> tuple[Graph, list[Any]]:
    """A graph whose outputs are the writes, the results and the measures; and each result's JSON.

    A result that is a view becomes an output of its own.
    """
    inputs = [*declared.tensors, *((x.node.shape, x.node.dtype) for x in trace.captured)]
    outputs, count = list(trace.graph.outputs), len(trace.fresh)
    fresh, writes = outputs[:count], outputs[count : count + len(trace.written)]
    values = [parameters.get(k) or build.parameter(k, *each) for k, each in enumerate(inputs)]
    for place, node in zip(trace.written, writes):
        values[place] = node
    values += fresh
    holders: list[Any] = [*declared.tensors, *trace.captured, *trace.fresh]
    made: dict[tuple[int, views.View], tuple[int, Node]] = {}
    results: list[Any] = []
    for result in trace.results:
        entry: dict[str, Any]
        if type(result) is TensorResult:
            key = (result.storage, result.view)
            if result.storage < len(inputs) and not result.view:
                entry = {"input": result.storage}
            else:
                if key not in made:
                    made[key] = len(writes) + len(made), views.read(values[key[0]], key[1])
                entry = {"output": made[key][0], "dtype": holders[result.storage].dtype.name}
            results.append(entry | ({"axis_names": list(result.names)} if result.names else {}))
        elif type(result) is NumberResult:
            results.append({"number": result.place})
        elif type(result) is FixedResult and archive.is_scalar(result.value):
            results.append(archive.encode_scalar(result.value))
        elif type(result) is FixedResult:
            raise DTypeError(
                f"cannot save a function that returns a {type(result.value).__name__}: results "
                "can be tensors, numbers, strings, bools and None"
            )
    measures = [node for node in trace.graph.nodes if node.primitive is MEASURE]
    return Graph.of([*writes, *(node for _, node in made.values()), *measures]), results


def _write_step(step: Step, writer: Writer) -> dict[str, Any]:
    function = step.function
    operands = [
        {"number": each.number}
        if type(each) is Place
        else (writer.size(each) if isinstance(each, Expression) else archive.encode_scalar(each))
        for each in step.operands
    ]
    if isinstance(function, functools.partial) and isinstance(function.args[0], DType):
        return {"op": "fit", "of": operands, "dtype": function.args[0].name}
    if function not in _STEP_NAMES or step.kind not in (int, float):
        raise DTypeError(
            f"cannot save a function that applies NumPy or {function.__name__} to a size: use "
            "Python's operators on Python's numbers, or make it a tensor with ty.asarray"
        )
    return {"op": _STEP_NAMES[function], "of": operands}


def read(path: PathLike, device: Device) -> tuple[Declaration, Trace, dict[str, Any]]:
    contents, arrays = archive.read(path, "executable")
    with archive.decoding(path):
        return _decode(contents, arrays, device)


def _decode(
    contents: dict[str, Any], arrays: dict[str, Array], device: Device
) -> tuple[Declaration, Trace, dict[str, Any]]:
    reader = Reader(contents["sizes"])
    declared = _read_declaration(contents, reader)
    graph = reader.graph(contents["graph"], declared.symbols)
    weights = [
        Storage(transfers.node_for(device, node), dtype, device, None)
        for node, dtype in (archive.get(arrays, each) for each in typed(contents["weights"], list))
    ]
    inputs = [*declared.tensors, *((each.node.shape, each.node.dtype) for each in weights)]
    written = [position(each, len(inputs)) for each in typed(contents["writes"], list)]
    require(len(set(written)) == len(written) <= len(graph.outputs), "the writes do not match")
    guards = _read_guards(contents, reader, graph, declared)
    scalars, computed = _read_scalars(contents["scalars"], graph, guards)

    entries: list[Any] = []
    structure = archive.decode_structure(contents["results"], entries)
    fresh: dict[int, Fresh] = {}
    results: list[TensorResult | NumberResult | FixedResult] = []
    for entry in entries:
        if type(entry) is not dict or "float" in entry:
            results.append(FixedResult(archive.decode_scalar(entry)))
            continue
        if "number" in entry:
            results.append(NumberResult(position(entry["number"], len(guards.steps))))
            continue
        if "input" in entry:
            place = position(entry["input"], len(inputs))
            shape = inputs[place][0]
        else:
            node = graph.outputs[position(entry["output"], len(graph.outputs))]
            shape = node.shape
            fresh.setdefault(
                entry["output"], Fresh(shape, node.dtype, file_form.dtype(entry["dtype"]))
            )
            place = len(inputs) + list(fresh).index(entry["output"])
        names = _read_names(entry.get("axis_names"), shape)
        results.append(TensorResult(place, (), place < len(declared.tensors), names))

    # A buffer is as safe to take in another shape as a reshape of it is.
    pairs = [(node, node.payload) for node in graph.nodes if node.primitive is PARAMETER]
    boundary = [
        Node(RESHAPE, (node,), (), *inputs[position(place, len(inputs))])
        for node, place in [*pairs, *zip(graph.outputs, written)]
    ]
    measures = [node for node in graph.nodes if node.primitive is MEASURE]
    graph = Graph.of(
        [*(graph.outputs[k] for k in fresh), *graph.outputs[: len(written)], *measures]
    )
    trace = Trace(
        pattern=SizePattern(()),
        integers=[],
        guards=guards,
        snapshot=Snapshot(Reach(None, ())),
        captured=weights,
        also_captured=[],
        constants=[],
        scalars=scalars,
        computed_scalars=computed,
        graph=graph,
        device=device,
        array_device=device,
        fresh=list(fresh.values()),
        written=written,
        early_checks=early_checks(graph, len(inputs), guards.measured),
        structure=structure,
        results=results,
        audit=Audit([*graph.nodes, *boundary]),
    )
    metadata = typed(archive.decode_tree(contents["metadata"], _refuse_in_metadata), dict)
    return declared, trace, metadata


def _read_names(names: Any, shape: Shape) -> tuple[str | None, ...] | None:
    if names is None:
        return None
    is_text = all(name is None or type(name) is str for name in typed(names, list))
    require(is_text and len(names) == len(shape), "a result's axis names do not fit it")
    return tuple(names)


def _read_declaration(contents: dict[str, Any], reader: Reader) -> Declaration:
    names = [typed(name, str) for name in typed(contents["names"], list)]
    entries: list[Any] = []
    structure = archive.decode_structure(contents["arguments"], entries)
    is_valid = structure is not None and structure[0] is tuple and len(structure[2]) == len(names)
    require(is_valid, "the arguments do not match their names")
    leaves: list[Argument] = []
    for entry in entries:
        if "int" in typed(entry, dict):
            leaves.append(reader.symbol(entry["int"]))
        else:
            shape = reader.shape(entry["shape"])
            require(all(type(each) in (int, Symbol) for each in shape), "an axis is a formula")
            leaves.append(TensorArgument(shape, file_form.dtype(entry["dtype"])))
    return Declaration(names, structure, leaves)


def _read_guards(
    contents: dict[str, Any], reader: Reader, graph: Graph, declared: Declaration
) -> Guards:
    guards = Guards()
    guards.measured = {node.attributes[0] for node in graph.nodes if node.primitive is MEASURE}
    known = guards.measured.union(declared.symbols)

    def size_of(value: Any) -> Size:
        size = reader.size(value)
        require(sizes.symbols_of(size) <= known, "a symbol is used that has no value")
        return size

    def operand_of(value: Any) -> Any:
        if type(value) is dict and "number" in value:
            return Place(position(value["number"], len(guards.steps)))
        if type(value) is int or (type(value) is dict and "size" in value):
            return size_of(value)
        number = archive.decode_scalar(value)
        require(type(number) in (float, bool), "an operand is not a number")
        return number

    for value, relation in typed(contents["conditions"], list):
        holds, size = file_form.named(RELATIONS, relation, "relation"), size_of(value)
        if isinstance(size, int):
            require(holds(size, 0), "a condition can never hold")
        else:
            guards.conditions[Condition(size, relation)] = None
    for entry in file_form.limited(contents["numbers"], file_form.MAX_NODES, "numbers"):
        function: Callable[..., Any]
        if typed(entry, dict)["op"] == "fit":
            dtype = file_form.dtype(entry["dtype"])
            function, arity = functools.partial(record.fitted, dtype), 1
            kind = type(function(0))
        else:
            function, arity = file_form.named(_STEPS, entry["op"], "operation on numbers")
            kind = int if function is int else float
        operands = tuple(map(operand_of, typed(entry["of"], list)))
        require(len(operands) == arity, "a number has the wrong count of operands")
        guards.compute(Step(function, operands, kind))
    return guards


def _read_scalars(
    entries: Any, graph: Graph, guards: Guards
) -> tuple[list[Any], list[tuple[int, int]]]:
    """The scalars, and the places of the host's numbers that go among them."""
    scalars: list[Any] = [0] * len(typed(entries, list))
    computed = []
    for node in graph.nodes:
        if node.primitive is not SCALAR:
            continue
        entry = entries[position(node.payload, len(entries))]
        require(not node.dtype.is_complex, "a scalar is complex")
        if type(entry) is dict and "number" in entry:
            place = position(entry["number"], len(guards.steps))
            step = guards.steps[place]
            fits = getattr(step.function, "args", None) == (node.dtype,)
            require(fits or node.dtype.is_float, "a scalar's number is not fitted to its dtype")
            require(place not in guards.late, "a scalar rests on a measured size")
            scalars[node.payload] = HostNumber(place)
            computed.append((node.payload, place))
        else:
            value = archive.decode_scalar(entry)
            require(type(value) in (bool, int, float), "a scalar is not a number")
            scalars[node.payload] = record.fitted(node.dtype, value)
    return scalars, computed
