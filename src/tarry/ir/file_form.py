"""Graphs as JSON values, in the form that docs/formats.md defines.

Reading checks every type and limit, and then verifies the graph. What depends on the values of
symbols is left for `ir.audit`. A reader raises `MalformedGraphError`.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, TypeVar

from tarry.core import dtypes, sizes
from tarry.core.dtypes import DType
from tarry.core.errors import TraceError
from tarry.core.sizes import Atom, Expression, Operation, Shape, Size, Symbol
from tarry.ir import primitives
from tarry.ir.attributes import symbols_in
from tarry.ir.combiners import Combiner
from tarry.ir.graph import Graph
from tarry.ir.literal import Literal
from tarry.ir.node import Node
from tarry.ir.primitives import CONSTANT, MEASURE, PARAMETER, SCALAR, Family
from tarry.ir.verify import MalformedGraphError, verify

MAX_RANK = 64
MAX_NODES = 1_000_000
MAX_COMBINER_NODES = 1000
INTEGER_BITS = 62
MAX_SIZES = 100_000
# Limits on one size, whose parts may be shared: its depth, its length when written out, and its
# distinct minima and maxima, each of which can double the work of a proof.
MAX_SIZE_DEPTH = 32
MAX_SIZE_LENGTH = 10_000
MAX_SIZE_CHOICES = 16
# The terms in the product of a shape.
MAX_TERMS = 4096

T = TypeVar("T")


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise MalformedGraphError(complaint)


def typed(value: Any, kind: type[T]) -> T:
    require(type(value) is kind, f"a {type(value).__name__} is where a {kind.__name__} belongs")
    return value  # type: ignore[no-any-return]


def integer(value: Any, bits: int = INTEGER_BITS) -> int:
    require(abs(typed(value, int)) <= 1 << bits, f"an integer is beyond the limit of 2^{bits}")
    return int(value)


def position(value: Any, count: int) -> int:
    require(0 <= typed(value, int) < count, "it refers to something that is not there")
    return int(value)


def limited(values: Any, limit: int, what: str) -> list[Any]:
    count = len(typed(values, list))
    require(count <= limit, f"it has {count:,} {what}, and the limit is {limit:,}")
    return list(values)


def named(table: dict[str, T], name: Any, what: str) -> T:
    require(typed(name, str) in table, f"there is no {what} {name[:80]!r}")
    return table[name]


def dtype(name: Any) -> DType:
    return named(dtypes.BY_NAME, name, "dtype")


class Writer:
    """Writes sizes into one table, each after its parts, and graphs that refer to it."""

    def __init__(self) -> None:
        self.sizes: list[Any] = []
        self._places: dict[Expression, int] = {}

    def size(self, size: Size) -> Any:
        if isinstance(size, int):
            return size
        if size not in self._places:
            entry: dict[str, Any]
            if isinstance(size, Symbol):
                low, high = (None if math.isinf(end) else end for end in size.bounds)
                entry = {"symbol": size.name, "min": low, "max": high, "typical": size.hint}
            elif isinstance(size, Operation):
                entry = {"op": size.name, "of": [self.size(size.left), self.size(size.right)]}
            else:
                entry = {"sum": [[scale, *map(self.size, atoms)] for atoms, scale in size.terms]}
            self._places[size] = len(self.sizes)
            self.sizes.append(entry)
        return {"size": self._places[size]}

    def shape(self, shape: Shape) -> list[Any]:
        return list(map(self.size, shape))

    def graph(self, graph: Graph) -> dict[str, Any]:
        places = {node: place for place, node in enumerate(graph.nodes)}
        nodes = []
        for node in graph.nodes:
            if node.primitive.family is Family.PLACEMENT:
                raise TraceError(
                    "cannot save a function that shards tensors, since a file names no devices: "
                    "save it without ty.shard and ty.shard_map, and shard what you pass to it",
                    source=node.source or ...,
                )
            entry = {
                "op": node.primitive.name,
                "of": [places[operand] for operand in node.operands],
                "shape": self.shape(node.shape),
                "dtype": node.dtype.name,
            }
            fields = ATTRIBUTES[node.primitive.name].items()
            for (name, field), value in zip(fields, node.attributes, strict=True):
                entry[name] = field.write(self, value)
            if node.primitive in (PARAMETER, SCALAR):
                entry["position"] = node.payload
            nodes.append(entry)
        return {"nodes": nodes, "outputs": [places[output] for output in graph.outputs]}


class _Bulk(NamedTuple):
    depth: int = 0
    length: int = 1
    choices: frozenset[int] = frozenset()


class Reader:
    def __init__(self, table: Any) -> None:
        self._sizes: list[Size] = []
        self._bulks: list[_Bulk] = []
        for entry in limited(table, MAX_SIZES, "sizes"):
            self._sizes.append(self._define(typed(entry, dict)))

    def _define(self, entry: dict[str, Any]) -> Size:
        if "symbol" in entry:
            self._weigh([], is_choice=False)
            low = -math.inf if entry["min"] is None else integer(entry["min"])
            high = math.inf if entry["max"] is None else integer(entry["max"])
            name, typical = typed(entry["symbol"], str), integer(entry["typical"])
            require(low <= typical <= high, "a symbol's bounds do not hold its typical value")
            require(len(name) <= 1000, "a symbol's name is beyond the limit of 1,000 characters")
            return Symbol(name, low, high, typical)
        if "op" in entry:
            operation = named(sizes.OPERATIONS, entry["op"], "operation on sizes")
            left, right = typed(entry["of"], list)
            self._weigh([left, right], is_choice=entry["op"] in ("min", "max"))
            return operation(self.size(left), self.size(right))
        terms = [limited(term, MAX_RANK, "factors") for term in typed(entry["sum"], list)]
        self._weigh([factor for term in terms for factor in term], is_choice=False)
        # A condition may compare a size with the ends of int64 or uint64.
        factors = [[integer(scale, 128), *map(self.size, atoms)] for scale, *atoms in terms]
        for each in factors:
            require(all(isinstance(factor, (int, Atom)) for factor in each), "a factor is a sum")
        return sizes.total(map(sizes.product, factors))

    def _weigh(self, parts: list[Any], is_choice: bool) -> None:
        bulks = [
            self._bulks[position(part["size"], len(self._sizes))] if type(part) is dict else _Bulk()
            for part in parts
        ]
        own = frozenset([len(self._sizes)] * is_choice)
        bulk = _Bulk(
            1 + max((each.depth for each in bulks), default=0),
            1 + sum(each.length for each in bulks),
            own.union(*(each.choices for each in bulks)),
        )
        for found, limit, what in (
            (bulk.depth, MAX_SIZE_DEPTH, "levels"),
            (bulk.length, MAX_SIZE_LENGTH, "parts"),
            (len(bulk.choices), MAX_SIZE_CHOICES, "minima and maxima"),
        ):
            require(found <= limit, f"a size is beyond the limit of {limit:,} {what}")
        self._bulks.append(bulk)

    def size(self, value: Any) -> Size:
        if type(value) is not dict:
            return integer(value)
        return self._sizes[position(value["size"], len(self._sizes))]

    def symbol(self, value: Any) -> Symbol:
        return typed(self.size(value), Symbol)

    def shape(self, value: Any) -> Shape:
        shape = tuple(map(self.size, limited(value, MAX_RANK, "axes")))
        terms = math.prod(len(sizes.terms_of(extent)) for extent in shape)
        require(terms <= MAX_TERMS, f"a shape is beyond the limit of {MAX_TERMS:,} terms")
        return shape

    def graph(self, value: Any, given: Collection[Symbol]) -> Graph:
        """A graph that uses only the `given` symbols, and those that it has measured."""
        graph = self._graph(value, MAX_NODES, ATTRIBUTES)
        known = set(given)
        positions = set()
        for node in graph.nodes:
            if node.primitive is MEASURE:
                require(node.attributes[0] not in known, "a symbol is given a value twice")
                known.add(node.attributes[0])
            require(symbols_in(node) <= known, "a symbol is used that has no value")
            if node.payload is not None:
                require((node.primitive, node.payload) not in positions, "an input comes twice")
                positions.add((node.primitive, node.payload))
        require(len(Graph.of(graph.outputs).nodes) == len(graph.nodes), "a node is not used")
        return graph

    def _graph(self, value: Any, limit: int, allowed: dict[str, dict[str, Field]]) -> Graph:
        nodes: list[Node] = []
        for entry in limited(typed(value, dict)["nodes"], limit, "nodes"):
            fields = named(allowed, typed(entry, dict)["op"], "primitive")
            primitive = primitives.BY_NAME[entry["op"]]
            keys = {"op", "of", "shape", "dtype", *fields}
            payload = None
            if primitive in (PARAMETER, SCALAR):
                payload = position(entry["position"], MAX_NODES)
                keys.add("position")
            require(entry.keys() == keys, f"a {primitive} node does not have the right fields")
            operands = tuple([nodes[position(k, len(nodes))] for k in typed(entry["of"], list)])
            attributes = tuple([field.read(self, entry[name]) for name, field in fields.items()])
            shape, element = self.shape(entry["shape"]), dtype(entry["dtype"])
            nodes.append(Node(primitive, operands, attributes, shape, element, payload))
        outputs = [nodes[position(k, len(nodes))] for k in typed(value["outputs"], list)]
        graph = Graph(tuple(nodes), tuple(outputs))
        verify(graph)
        return graph

    def combiner(self, value: Any) -> Combiner:
        name = typed(typed(value, dict)["name"], str)
        require(re.fullmatch(r"[\w, ]{1,200}", name, re.ASCII), "a combiner's name is not a word")
        identities = list(map(_read_literal, limited(value["identities"], 64, "accumulators")))
        graph = self._graph(value["graph"], MAX_COMBINER_NODES, _IN_COMBINERS)
        expected = [identity.dtype for identity in identities] * 2
        for node in graph.nodes:
            require(node.shape == (), "a combiner's values have axes")
            if node.primitive is PARAMETER:
                wanted = expected[position(node.payload, len(expected))]
                require(node.dtype is wanted, "a combiner's parameter has another dtype")

        def combine(*parameters: Node) -> list[Node]:
            count = len(identities)
            return Combiner(name, tuple(identities), graph, None).apply(
                parameters[:count], parameters[count:], lambda node, of: node.with_operands((*of,))
            )

        return Combiner.of(name, identities, combine)


class Field(NamedTuple):
    """How one kind of attribute is written and read."""

    write: Callable[[Writer, Any], Any]
    read: Callable[[Reader, Any], Any]


def _write_literal(literal: Literal) -> dict[str, str]:
    return {"dtype": literal.dtype.name, "bytes": literal.encoded.hex()}


def _read_literal(value: Any) -> Literal:
    element, encoded = dtype(typed(value, dict)["dtype"]), bytes.fromhex(value["bytes"])
    require(len(encoded) == element.itemsize, "a literal has the wrong length")
    return Literal(encoded, element)


def _write_combiner(writer: Writer, combiner: Combiner) -> dict[str, Any]:
    return {
        "name": re.sub(r"[^\w, ]", "_", combiner.name, flags=re.ASCII)[:200] or "combine",
        "identities": list(map(_write_literal, combiner.identities)),
        "graph": writer.graph(combiner.graph),
    }


def _sequence(field: Field) -> Field:
    return Field(
        lambda writer, values: [field.write(writer, each) for each in values],
        lambda reader, values: tuple(
            [field.read(reader, each) for each in limited(values, MAX_RANK, "entries in a list")]
        ),
    )


def _pair(first: Field, second: Field) -> Field:
    def read(reader: Reader, value: Any) -> tuple[Any, Any]:
        left, right = typed(value, list)
        return first.read(reader, left), second.read(reader, right)

    return Field(lambda w, pair: [first.write(w, pair[0]), second.write(w, pair[1])], read)


def _or_plain(field: Field, *kinds: type) -> Field:
    """`field`, or a value of a type that JSON has as it is."""
    return Field(
        lambda writer, value: value if type(value) in kinds else field.write(writer, value),
        lambda reader, value: value if type(value) in kinds else field.read(reader, value),
    )


_INTEGER = Field(lambda _, value: value, lambda _, value: integer(value))
_TEXT = Field(lambda _, value: value, lambda _, value: typed(value, str))
_DTYPE = Field(lambda _, value: value.name, lambda _, value: dtype(value))
_LITERAL = Field(lambda _, value: _write_literal(value), lambda _, value: _read_literal(value))
_SIZE = Field(Writer.size, Reader.size)
_SHAPE = Field(Writer.shape, Reader.shape)
_COMBINER = Field(_write_combiner, Reader.combiner)
_INTEGERS = _sequence(_INTEGER)
_ONE_SETTING = _or_plain(_SIZE, type(None), bool, str)
_SETTING = Field(
    lambda w, value: (_SHAPE if type(value) is tuple else _ONE_SETTING).write(w, value),
    lambda r, value: (_SHAPE if type(value) is list else _ONE_SETTING).read(r, value),
)

_ELEMENTWISE: dict[str, dict[str, Field]] = {
    name: {} for name, each in primitives.BY_NAME.items() if each.family is Family.ELEMENTWISE
}
_IN_COMBINERS = {**_ELEMENTWISE, PARAMETER.name: {}, CONSTANT.name: {"value": _LITERAL}}

# For each primitive that a file may hold, its attributes in order. Names here are kept for good.
ATTRIBUTES: dict[str, dict[str, Field]] = {
    **_IN_COMBINERS,
    "scalar": {},
    "size": {"value": _SIZE},
    "iota": {"axis": _INTEGER},
    "reshape": {},
    "transpose": {"order": _INTEGERS},
    "broadcast": {},
    "slice": {"starts": _SHAPE, "steps": _INTEGERS},
    "slide": {"axis": _INTEGER},
    "gather": {"axes": _INTEGERS},
    "concat": {"axis": _INTEGER},
    "update_slice": {"starts": _SHAPE, "steps": _INTEGERS},
    "scatter": {"axes": _INTEGERS, "combiner": _or_plain(_COMBINER, type(None))},
    "reduce": {"axes": _INTEGERS, "combiner": _COMBINER, "result": _INTEGER},
    "dot": {},
    "conv": {"strides": _INTEGERS, "dilations": _INTEGERS},
    "scan": {"axis": _INTEGER, "combiner": _COMBINER},
    "argsort": {},
    "check_index": {"extent": _SIZE, "axis": _or_plain(_INTEGER, str)},
    "host_call": {
        "function": _TEXT,
        "settings": _sequence(_pair(_TEXT, _SETTING)),
        "results": _sequence(_pair(_SHAPE, _DTYPE)),
    },
    "host_result": {"start": _SIZE},
    "measure": {"symbol": Field(Writer.size, Reader.symbol)},
}
