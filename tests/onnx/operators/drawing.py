"""Seeded random nodes.

A family is a function of a `Draw`. Its choices come from one stream and its data from another, so
one seed gives the same node for any batch size `n` and length `m`.
"""

import random

import numpy as np

from tests.onnx.operators.nodes import Node

FAMILIES = {}
ORACLES = ("reference", "onnxruntime")


def family(only=None, is_general=True):
    """`only` names the one oracle to trust. A general family needs one trace for all sizes."""

    def enter(function):
        function.oracles, function.is_general = (only,) if only else ORACLES, is_general
        FAMILIES[function.__name__] = function
        return function

    return enter


class Draw:
    def __init__(self, seed, n, m, oracle):
        self.n, self.m, self.is_for_reference = n, m, oracle == "reference"
        self._choices, self._data = random.Random(seed), np.random.default_rng([seed, n, m])

    def pick(self, *options):
        return self._choices.choice(options)

    def maybe(self, value):
        return self.pick(value, None)

    def number(self, least, most):
        return self._choices.randint(least, most)

    def numbers(self, count, least, most):
        return [self.number(least, most) for _ in range(count)]

    def axis(self, rank):
        return self.number(-rank, rank - 1)

    def axes(self, rank, least=1):
        chosen = self._choices.sample(range(rank), self.number(least, rank))
        return [axis - self.pick(0, rank) for axis in chosen]

    def shape(self, least=1, most=4):
        shape = [self.n, self.m, *self.numbers(2, 1, 4)][: self.number(least, most)]
        self._choices.shuffle(shape)
        return shape

    def floats(self, *shape, low=-3.0, high=3.0):
        return self._data.uniform(low, high, shape).astype(np.float32)

    def integers(self, *shape, low=-9, high=9, dtype=np.int64):
        return np.asarray(self._data.integers(low, high + 1, shape)).astype(dtype)

    def ties(self, *shape):
        return self.integers(*shape, low=-2, high=2, dtype=np.float32)

    def flags(self, *shape):
        return self.integers(*shape, low=0, high=1, dtype=bool)

    def codes(self, dtype, *shape):
        return self.integers(*shape, low=np.iinfo(dtype).min, high=np.iinfo(dtype).max, dtype=dtype)

    def order(self, *shape, axis):
        """Each row along `axis` is a permutation."""
        return np.argsort(self._data.random(shape), axis=axis)

    def opset(self, first=11, last=24):
        return self.pick(first, self.number(first, last), last)


def node(operator, opset, *inputs, outputs=1, **attributes):
    inputs = list(inputs)
    while inputs and inputs[-1] is None:
        inputs.pop()
    return Node(operator, opset, inputs, attributes, outputs)
