"""Seeded random graphs of primitives. Every value is a small integer, so results are exact."""

import random

from tarry.core import sizes
from tarry.core.dtypes import (
    bool_,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    uint8,
    uint32,
    uint64,
)
from tarry.core.sizes import Symbol
from tarry.ir import build, combiners
from tarry.ir import primitives as p
from tarry.ir.graph import Graph
from tests.support.guarded_memory import LARGEST_INPUT

EXTENTS = (1, 2, 3, 4, 5, 6, 8, 9, 12, 16, 17, 24, 33)
LARGEST_SYMBOL = 19
MOST_ELEMENTS = 40_000
# A float32 holds any integer up to this. Integers may wrap, which is exact too.
EXACT = 1 << 24


class RandomGraph:
    def __init__(self, seed):
        self.random = r = random.Random(seed)
        self.symbols = [
            Symbol(name, r.choice([0, 0, 1, 2, 5]), hint=r.choice([1, 8, 40, 5000]))
            for name in "nm"[: r.choice([0, 0, 1, 2])]
        ]
        self.extents = r.choices(EXTENTS, k=3)
        self.extents += self.symbols * 2
        self.dtype = r.choice([float32, float32, float32, float64, int8, int16, int32, int64])
        self.parameters, self.scalars, self.magnitudes = [], [], {}
        self.values = [self.parameter(self.shape())]
        moves = [*r.sample(MOVES, r.randint(3, 8)), RandomGraph.combine]
        for _ in range(r.randint(3, 12)):
            made = r.choice(moves)(self, self.pick())
            if made is not None and len(made.shape) <= 5 and self.fits(made.shape):
                self.values.append(made)
        count = min(len(self.values), r.randint(0, 3))
        self.graph = Graph.of([self.values[-1], *r.sample(self.values, count)])
        self.donated = frozenset(k for k in range(len(self.parameters)) if r.random() < 0.6)

    def some_sizes(self):
        options = [0, 1, LARGEST_SYMBOL, *self.random.sample(range(2, LARGEST_SYMBOL), 2)]
        return {each: max(each.bounds[0], self.random.choice(options)) for each in self.symbols}

    # Parts

    def largest(self, size):
        return sizes.evaluate(size, dict.fromkeys(self.symbols, LARGEST_SYMBOL))

    def fits(self, shape):
        return self.largest(sizes.product(shape)) <= MOST_ELEMENTS

    def shape(self):
        return tuple(self.random.choices(self.extents, k=self.random.choice([1, 2, 2, 2, 3])))

    def pick(self):
        return self.values[-1] if self.random.random() < 0.6 else self.random.choice(self.values)

    def note(self, node, magnitude):
        self.magnitudes[node] = magnitude
        return node

    def moved(self, node):
        """A node whose elements are those of its operands."""
        if node not in self.magnitudes:
            self.note(node, max(self.magnitudes[each] for each in node.operands))
        return node

    def parameter(self, shape, dtype=None):
        self.parameters.append(build.parameter(len(self.parameters), shape, dtype or self.dtype))
        return self.note(self.parameters[-1], LARGEST_INPUT)

    def constant(self, value, like):
        return self.note(build.constant(value, like.shape, like.dtype), abs(value))

    def convert(self, x, dtype):
        return self.moved(build.convert(x, dtype))

    def small(self, x, limit):
        """`x`, or its last three bits if it may exceed `limit`."""
        if self.magnitudes[x] <= max(limit, 7):
            return x
        whole = self.convert(x, int32)
        bits = self.note(build.elementwise(p.AND, whole, self.constant(7, whole)), 7)
        return self.convert(bits, x.dtype)

    def like(self, shape):
        """Some value of `shape`: an earlier one if it can be, a generator or a new input."""
        r = self.random
        roll = r.random()
        known = [each for each in self.values if each.shape == shape]
        if known and roll < 0.6:
            return r.choice(known)
        larger = [
            each
            for each in self.values
            if len(each.shape) == len(shape) and all(map(sizes.at_most, shape, each.shape))
        ]
        if larger and roll < 0.7:
            x = r.choice(larger)
            return self.moved(build.slice_(x, *self.region(x.shape, shape), shape))
        if 0.7 < roll < 0.8:
            return self.convert(self.generator(shape), self.dtype)
        if 0.8 < roll < 0.9:
            narrow = tuple(r.choice([1, extent]) for extent in shape)
            return self.moved(build.broadcast(self.parameter(narrow), shape))
        return self.parameter(shape)

    def generator(self, shape):
        r = self.random
        if shape and r.random() < 0.6:
            axis = r.randrange(len(shape))
            return self.note(build.iota(shape, axis), self.largest(shape[axis]))
        if r.random() < 0.5:
            extent = r.choice(self.extents)
            return self.note(build.size(extent, shape), self.largest(extent))
        self.scalars.append(r.randint(-3, 3))
        return self.note(build.scalar(len(self.scalars) - 1, shape, int64), 3)

    def region(self, whole, part):
        """The starts and steps of a slice of shape `part`."""
        starts, steps = [], []
        for extent, count in zip(whole, part):
            step = self.random.choice([1, 1, 1, 1, -1, 2, -2, 3])
            if not sizes.at_most((count - 1) * abs(step) + 1, extent):
                step = 1
            span = (count - 1) * abs(step) + 1
            if not sizes.at_most(1, count):
                step, span = 1, count
            start = self.random.choice([0, extent - span, (extent - span) // 2])
            starts.append(start if step > 0 else start + span - 1)
            steps.append(step)
        return tuple(starts), tuple(steps)

    def part_of(self, shape):
        def shorter(extent):
            options = [extent, extent, extent // 2, sizes.maximum(extent - 1, 0)]
            options.append(sizes.minimum(extent, self.random.choice([1, 2, 7])))
            chosen = self.random.choice(options)
            is_wanted = chosen != 0 or self.random.random() < 0.1
            return chosen if is_wanted and sizes.at_most(chosen, extent) else extent

        return tuple(map(shorter, shape))

    def axes(self, x):
        rank = len(x.shape)
        count = self.random.choice([1, 1, self.random.randint(1, rank)])
        return tuple(sorted(self.random.sample(range(rank), count)))

    def lookups(self, x):
        """Axes of `x`, and indices into them which are empty whenever one of those is."""
        axes = self.axes(x)
        shape = tuple(x.shape[axis] for axis in axes if not sizes.at_most(1, x.shape[axis]))
        shape = shape or self.shape()[: self.random.randint(0, 2)]
        return [self.convert(self.like(shape), int64) for _ in axes], axes

    def folding(self):
        return combiners.folding(self.random.choice([p.ADD, p.ADD, p.MAXIMUM]), self.dtype)

    def fold(self, x, axes):
        length = max(1, self.largest(sizes.product(x.shape[axis] for axis in axes)))
        x, roll = self.small(x, EXACT // length), self.random.random()
        if roll < 0.6 or not all(sizes.at_most(1, x.shape[axis]) for axis in axes):
            (total,) = build.reduce([x], axes, combiners.folding(p.ADD, x.dtype))
            return self.note(total, self.magnitudes[x] * length)
        extreme = self.random.choice([p.MAXIMUM, p.MINIMUM])
        if roll < 0.85:
            return self.moved(build.reduce([x], axes, combiners.folding(extreme, x.dtype))[0])
        places = self.note(build.iota(x.shape, axes[-1]), length)
        found = build.reduce([x, places], axes, combiners.locating(extreme, x.dtype))
        return self.binary(*(self.convert(self.moved(each), x.dtype) for each in found))

    def binary(self, x, y):
        primitive = self.random.choice([p.ADD, p.ADD, p.SUBTRACT, p.MULTIPLY, p.MAXIMUM])
        is_product = primitive is p.MULTIPLY
        x, y = (self.small(each, 1 << 12 if is_product else EXACT // 2) for each in (x, y))
        a, b = self.magnitudes[x], self.magnitudes[y]
        return self.note(build.elementwise(primitive, x, y), a * b if is_product else a + b)

    def dot(self, left, right):
        depth = max(1, self.largest(left.shape[-1]))
        limit = int((EXACT // depth) ** 0.5)
        left, right = self.small(left, limit), self.small(right, limit)
        magnitude = self.magnitudes[left] * self.magnitudes[right] * depth
        return self.note(build.dot(left, right), magnitude)

    def turned(self, x):
        rank = len(x.shape)
        return self.moved(build.transpose(x, (*range(rank - 2), rank - 1, rank - 2)))

    # Moves: each makes a value from `x`, or None if it cannot.

    def combine(self, x):
        return self.binary(x, self.like(x.shape))

    def costly(self, x):
        x = self.small(x, EXACT // 2)
        return self.moved(build.elementwise(p.REMAINDER, x, self.constant(11, x)))

    def choose(self, x):
        less = self.note(build.elementwise(p.LESS, x, self.like(x.shape)), 1)
        if self.random.random() < 0.3:
            self.values.append(self.convert(less, self.dtype))
        return self.moved(build.elementwise(p.SELECT, less, x, self.like(x.shape)))

    def recast(self, x):
        dtype = self.random.choice([int16, int32, int64, float16, float32, float64, bool_])
        return self.convert(self.convert(self.small(x, 1 << 11), dtype), self.dtype)

    def transpose(self, x):
        order = self.random.sample(range(len(x.shape)), len(x.shape))
        return self.moved(build.transpose(x, tuple(order)))

    def reshape(self, x):
        r, factors = self.random, []
        for extent in x.shape:
            divisor = r.choice([2, 3, 4, *self.symbols])
            quotient = sizes.exact_quotient(extent, divisor)
            factors += [extent] if quotient is None else [quotient, divisor]
        if r.random() < 0.4:
            r.shuffle(factors)
        shape = [1] * (r.random() < 0.1)
        for factor in factors:
            if shape and r.random() < 0.5:
                shape[-1] *= factor
            else:
                shape.append(factor)
        return self.moved(build.reshape(x, tuple(shape)))

    def broadcast(self, x):
        shape = tuple(self.random.choice(self.extents) if e == 1 else e for e in x.shape)
        return self.moved(build.broadcast(x, (self.random.choice(self.extents), *shape)))

    def repeat(self, x):
        """One line of `x` all along an axis, so that what reads it can leave that axis's loop."""
        shape = tuple(
            1 if sizes.at_most(1, e) and self.random.random() < 0.5 else e for e in x.shape
        )
        line = self.moved(build.slice_(x, *self.region(x.shape, shape), shape))
        return self.moved(build.broadcast(line, x.shape))

    def slice(self, x):
        shape = self.part_of(x.shape)
        return self.moved(build.slice_(x, *self.region(x.shape, shape), shape))

    def slide(self, x):
        axis, window = x.shape and self.axes(x)[0], self.random.randint(1, 5)
        if x.shape and sizes.at_most(window, x.shape[axis]):
            return self.moved(build.slide(x, axis, window))
        return None

    def gather(self, x):
        return self.moved(build.gather(x, *self.lookups(x))) if x.shape else None

    def scatter(self, x):
        if not x.shape:
            return None
        indices, axes = self.lookups(x)
        shape = build.gather(x, indices, axes).shape
        if not self.fits(shape):
            return None
        x, values = self.small(x, 256), self.small(self.like(shape), 256)
        combiner = self.random.choice([None, self.folding()])
        count = self.largest(sizes.product(indices[0].shape))
        return self.note(build.scatter(x, values, indices, axes, combiner), 256 * (count + 1))

    def update(self, x):
        shape = self.part_of(x.shape)
        region, value = self.region(x.shape, shape), self.like(shape)
        if self.random.random() < 0.5:
            source = self.random.choice([region, self.region(x.shape, shape)])
            value = self.binary(self.moved(build.slice_(x, *source, shape)), value)
        return self.moved(build.update_slice(x, value, *region))

    def concatenate(self, x):
        if not x.shape:
            return None
        r, axis, parts = self.random, self.axes(x)[0], [x]
        for _ in range(r.randint(1, 3)):
            extent = r.choice([1, 2, x.shape[axis], r.choice(self.extents)])
            parts.append(self.like((*x.shape[:axis], extent, *x.shape[axis + 1 :])))
        r.shuffle(parts)
        return self.moved(build.concat(parts, axis))

    def stencil(self, x):
        padded = self.concatenate(x)
        if padded is None:
            return None
        taps = [build.slice_(padded, *self.region(padded.shape, x.shape), x.shape) for _ in "ab"]
        return self.binary(*map(self.moved, taps))

    def reduce(self, x):
        return self.fold(x, self.axes(x)) if x.shape else None

    def moments(self, x):
        if not x.shape:
            return None
        axes = self.axes(x)
        self.values.append(self.fold(x, axes))
        return self.fold(self.combine(x), axes)

    def normalise(self, x, axes=None):
        if not x.shape:
            return None
        axes = axes or self.random.choice([self.axes(x), (len(x.shape) - 1,)])
        x = self.costly(x) if self.random.random() < 0.5 else x
        kept = tuple(1 if axis in axes else extent for axis, extent in enumerate(x.shape))
        total = self.moved(build.reshape(self.fold(x, axes), kept))
        return self.binary(x, self.moved(build.broadcast(total, x.shape)))

    def multiply(self, x):
        if len(x.shape) < 2:
            return None
        r, (*batch, rows, depth) = self.random, x.shape
        other, roll = r.choice([*self.extents, 20, 70]), r.random()
        if roll < 0.25:
            return self.dot(x, self.turned(x))
        if roll < 0.45:
            return self.dot(self.like((*batch, other, rows)), x)
        if roll < 0.7:
            return self.dot(x, self.turned(self.like((*batch, other, depth))))
        return self.dot(x, self.like((*batch, depth, other)))

    def gram(self, _):
        """Rows against rows, in the shapes that products have special plans for."""
        side = self.random.choice([48, 50, 61])
        if self.random.random() < 0.4:
            few = self.like((self.random.randint(5, 12), 29))
            return self.dot(few, self.turned(self.like((side, 29))))
        x = self.like((self.random.randint(2, 3), side, self.random.choice(self.extents)))
        return self.dot(x, self.turned(x))

    def attend(self, x):
        scores = self.multiply(x)
        if scores is None or not self.fits(scores.shape):
            return None
        if self.random.random() < 0.2:
            self.values.append(scores)
        return self.multiply(self.normalise(scores, (len(x.shape) - 1,)))

    def scan(self, x):
        if not x.shape:
            return None
        axis = self.axes(x)[0]
        length = max(1, self.largest(x.shape[axis]))
        x = self.small(x, EXACT // length)
        return self.note(build.scan(x, axis, self.folding()), self.magnitudes[x] * length)

    def rank(self, x):
        if not x.shape:
            return None
        keys = build.convert(build.convert(x, int64), self.random.choice([uint8, uint32, uint64]))
        return self.convert(self.note(build.argsort(keys), self.largest(x.shape[-1])), self.dtype)


MOVES = [
    getattr(RandomGraph, name)
    for name in (
        *("costly", "choose", "recast", "transpose", "transpose", "reshape", "reshape"),
        *("broadcast", "slice", "slide", "gather", "scatter", "update", "concatenate", "stencil"),
        *("reduce", "moments", "moments", "normalise", "normalise", "multiply", "gram", "attend"),
        *("repeat", "scan", "rank"),
    )
]
