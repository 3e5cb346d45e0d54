import dataclasses
from collections import namedtuple

import pytest

import tarry as ty
from tarry.core import tree

Pair = namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    value: object


class Opted:
    __tarry_tree__ = True

    def __init__(self, *parts):
        self.parts = list(parts)


def test_leaves_go_back_where_they_came_from():
    leaves, structure = tree.flatten({"a": [1, Pair(2, None)], "b": Record(Opted(3))})
    assert leaves == [1, 2, None, 3]
    assert hash(structure) == hash(tree.flatten(tree.unflatten(structure, "wxyz"))[1])
    rebuilt = tree.unflatten(structure, "wxyz")
    assert rebuilt["a"][1].second == "y"
    assert rebuilt["b"].value.parts == ["z"]


def test_a_cycle_is_refused_by_flatten_and_walked_once_by_leaves():
    loop = [1]
    loop.append(loop)
    assert tree.leaves(loop) == [1]
    with pytest.raises(ty.ArgumentError, match="holds itself"):
        tree.flatten(loop)
