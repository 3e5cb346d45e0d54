"""Programs that several processes run together, of which the launcher has to hear."""

from __future__ import annotations

import functools
from typing import Any

import jax

from tarry.backends.xla import joining
from tarry.backends.xla.devices import ArrayType, own_settings
from tarry.core import processes


def label_of(compiled: jax.stages.Compiled) -> str:
    """What to tell the launcher before each run. It is empty if no other process takes part."""
    if processes.process_count() == 1:
        return ""
    return joining.collectives_in(compiled.as_text() or "")


@functools.lru_cache(256)
def _mover(source: jax.ShapeDtypeStruct, target: jax.sharding.Sharding) -> tuple[Any, str]:
    compiled = jax.jit(lambda x: x, out_shardings=target).lower(source).compile()
    return compiled, label_of(compiled)


def moved(array: Any, target: jax.sharding.Sharding) -> Any:
    """An array in another sharding over the same devices."""
    with own_settings():
        source = ArrayType(array.shape, array.dtype, sharding=array.sharding)
        move, label = _mover(source, target)
        if label:
            processes.arrive(label)
        return move(array).block_until_ready()
