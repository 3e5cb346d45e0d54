"""A graph as a StableHLO module of its own, in which symbolic sizes stay symbolic."""

from __future__ import annotations

import keyword
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tarry.backends.xla.devices import ArrayType, Platform, own_settings
from tarry.backends.xla.elements import Array, held_as
from tarry.backends.xla.numbers import passed_as
from tarry.backends.xla.operations import Operations
from tarry.core import sizes
from tarry.core.buffer import Buffer
from tarry.core.dtypes import DType
from tarry.core.errors import TraceError
from tarry.core.sizes import Operation, Shape, Size, Symbol
from tarry.ir.graph import Graph
from tarry.ir.node import Node
from tarry.ir.primitives import PARAMETER, SCALAR

_ON_SIZES: dict[str, Callable[[Any, Any], Any]] = {
    "div": lambda a, b: a // b,
    "mod": lambda a, b: a % b,
    "min": jax.core.min_dim,
    "max": jax.core.max_dim,
}
_ON_ARRAYS = _ON_SIZES | {"min": jnp.minimum, "max": jnp.maximum}


class Module(NamedTuple):
    graph: Graph
    arguments: Sequence[Symbol | tuple[Shape, DType]]
    """Integers, and the tensors that are the graph's first inputs."""
    constants: Sequence[Buffer]
    """Its other inputs."""
    scalars: Callable[[Callable[[Size], Array]], Sequence[Any]]
    """The graph's scalars, given how to have a size as a float64."""


def exported(module: Module, platform: Platform) -> jax.export.Exported:
    tensors = [each for each in module.arguments if not isinstance(each, Symbol)]
    with own_settings():
        known = _dimensions([extent for shape, _ in tensors for extent in shape])
        types = [
            ArrayType((), np.int64)
            if isinstance(each, Symbol)
            else ArrayType([_value(n, known) for n in each[0]], held_as(each[1]))
            for each in module.arguments
        ]

        def main(*arguments: Array) -> list[Array]:
            pairs = list(zip(module.arguments, arguments))
            integers = {each: value for each, value in pairs if isinstance(each, Symbol)}
            inputs = [value for each, value in pairs if not isinstance(each, Symbol)]
            return _traced(module, inputs, integers | known, platform)

        target = jax.export.default_export_platform() if platform.name == "gpu" else platform.name
        try:
            return jax.export.export(jax.jit(main, keep_unused=True), platforms=[target])(*types)
        except jax.errors.InconclusiveDimensionOperation as error:
            reason = str(error).splitlines()[0]
            raise TraceError(
                f"cannot export this function for every size, since jax cannot tell that its "
                f"shapes fit: give its ty.Dim a min and a max, or a fixed size. {reason}"
            ) from None


def _dimensions(extents: Sequence[Size]) -> dict[Symbol, Any]:
    symbols = list(dict.fromkeys(each for extent in extents for each in sizes.symbols_of(extent)))
    names = [each.name for each in symbols]
    is_plain = all(n.isascii() and n.isalnum() and n.isidentifier() for n in names)
    is_reserved = any(n in ("min", "max", "mod", "floordiv") or keyword.iskeyword(n) for n in names)
    if not is_plain or is_reserved or len(set(names)) < len(names):
        names = [f"size{place}" for place in range(len(symbols))]
    constraints = []
    for name, symbol in zip(names, symbols):
        low, high = symbol.bounds
        constraints += [f"{name} >= {low}"] * (low > 1) + [f"{name} <= {high}"] * (high < math.inf)
    return dict(zip(symbols, jax.export.symbolic_shape(", ".join(names), constraints=constraints)))


def _value(size: Size, known: Mapping[Symbol, Any]) -> Any:
    """An int, one of jax's symbolic sizes, or an array if it involves an integer argument."""
    if isinstance(size, int):
        return size
    if isinstance(size, Symbol):
        return known[size]
    if isinstance(size, Operation):
        operands = _value(size.left, known), _value(size.right, known)
        is_array = any(isinstance(each, jax.Array) for each in operands)
        return (_ON_ARRAYS if is_array else _ON_SIZES)[size.name](*operands)
    return sum(
        math.prod([_value(atom, known) for atom in atoms], start=scale)
        for atoms, scale in size.terms
    )


def _traced(
    module: Module, inputs: Sequence[Array], known: Mapping[Symbol, Any], platform: Platform
) -> list[Array]:
    numbers = module.scalars(lambda size: jnp.asarray(_value(size, known), np.float64))
    with np.errstate(over="ignore"):
        scalars = {
            node.payload: jnp.asarray(numbers[node.payload], passed_as(node))
            for node in module.graph.nodes
            if node.primitive is SCALAR
        }
    operations = Operations(platform.name, lambda size: _value(size, known), scalars)
    values: dict[Node, Array] = {}
    for node in module.graph.nodes:
        shape = operations.shape(node.shape)
        if any(isinstance(extent, jax.Array) for extent in shape):
            raise TraceError(
                f"cannot export a shape that depends on an int argument, as {node.shape} does: "
                "StableHLO takes symbolic sizes only from the shapes of tensors",
                source=node.source or ...,
            )
        if node.primitive is not PARAMETER:
            values[node] = operations.compute(node, [values[each] for each in node.operands])
        elif node.payload < len(inputs):
            values[node] = inputs[node.payload].reshape(shape)
        else:
            held = module.constants[node.payload - len(inputs)].array(shape, node.dtype)
            values[node] = jnp.asarray(held.astype(held_as(node.dtype)))
    return [values[output] for output in module.graph.outputs]
