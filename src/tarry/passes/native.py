"""Removes the dtypes that kernels do not handle."""

from __future__ import annotations

from tarry.core.dtypes import COMPLEX, DType, int4
from tarry.ir.combiners import Combiner
from tarry.ir.graph import Graph
from tarry.passes.simplify import simplify
from tarry.passes.split_complex import split_complex
from tarry.passes.unpack_int4 import unpack_int4


def to_native(graph: Graph) -> Graph:
    """A simplified graph that computes in `dtypes.NATIVE` alone, though an input may be int4.

    Its inputs and outputs hold the same bytes.
    """
    found = _dtypes_in(graph)
    native = graph
    if not found.isdisjoint(COMPLEX):
        native = split_complex(native)
    if int4 in found:
        native = unpack_int4(native)
    return graph if native is graph else simplify(native)


def _dtypes_in(graph: Graph) -> set[DType]:
    combiners = {each for n in graph.nodes for each in n.attributes if isinstance(each, Combiner)}
    graphs = [graph, *(combiner.graph for combiner in combiners)]
    return {node.dtype for each in graphs for node in each.nodes}
