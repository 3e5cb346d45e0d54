"""Cutting, joining and looking up along one axis of a node, with no guard on its size."""

from __future__ import annotations

from tarry.core.sizes import Shape, Size
from tarry.ir import build
from tarry.ir.node import Node


def resized(shape: Shape, axis: int, extent: Size) -> Shape:
    return (*shape[:axis], extent, *shape[axis + 1 :])


def part(node: Node, axis: int, start: Size, length: Size, step: int = 1) -> Node:
    rank = len(node.shape)
    steps = tuple(step if each == axis else 1 for each in range(rank))
    starts = resized((0,) * rank, axis, start)
    return build.slice_(node, starts, steps, resized(node.shape, axis, length))


def joined(parts: list[Node], axis: int) -> Node:
    return build.concat([each for each in parts if each.shape[axis] != 0] or parts[:1], axis)


def looked_up(node: Node, positions: Node, axis: int) -> Node:
    """From each line along `axis`, the entries that the matching line of `positions` names."""
    axes = tuple(range(len(node.shape)))
    indices = [positions if each == axis else build.iota(positions.shape, each) for each in axes]
    return build.gather(node, indices, axes)


def moved(node: Node, source: int, destination: int) -> Node:
    order = [axis for axis in range(len(node.shape)) if axis != source]
    order.insert(destination, source)
    return build.transpose(node, tuple(order))
