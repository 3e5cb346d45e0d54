"""Seeded random array programs, as Python source.

Each line is proposed at random and tried on NumPy at every size that the program will meet. It
stays only if it is valid, and its result is exact, at all of them.
"""

import contextlib
import functools
import math
import random
from dataclasses import dataclass, replace

import numpy as np

from tarry.runtime import evaluate
from tarry.runtime.program_cache import CACHE_NODES, ProgramCache
from tests.support import differential
from tests.support.differential import MAX_ELEMENTS, ExactNumPy, Input, Log, UnsuitableError

SMALL = [0, 1, 1, 2, 2, 3, 3, 4, 5]
MEDIUM = [1, 2, 3, 7, 8, 9, 15, 16, 17, 31, 33, 40, 67]
LARGE = [
    (257, 515, 3),
    (3, 70001, 2),
    (100003, 3, 1),
    (129, 130, 131),
    (64, 64, 64),
    (512, 384, 96),
    (1, 1030, 517),
    (37, 4099, 19),
]
SHAPES = ["nm", "nm", "mk", "mk", "m", "n1", "mm", "km", "knm", "nmk", "n1m", "2knm", ""]
DTYPES = ["float32"] * 7 + ["float64", "float64", "float16", "int64", "int32", "int32"]
DTYPES += ["int16", "int8", "uint8", "uint32", "bool"]
SLICES = [":", ":", ":", "1:", ":-1", "1:-1", "::2", "1::2", "::-1", "::3", "-2::-2", ":3", "-5:"]
REJECTIONS = (UnsuitableError, ValueError, IndexError, TypeError, OverflowError)


@dataclass(frozen=True)
class Program:
    lines: tuple
    calls: tuple
    """The inputs of each call."""

    def source(self):
        arguments = [f"x{position}" for position in range(len(self.calls[0]))]
        made = [line.split()[0] for line in self.lines if line.split()[1:2] == ["="]]
        alive = [name for name in made if name.isidentifier() and f"del {name}" not in self.lines]
        body = [*self.lines, f"return [{', '.join(alive)}]"]
        return "\n    ".join([f"def program(xp, log, {', '.join(arguments)}):", *body])

    def function(self):
        names = {}
        exec(self.source(), names)
        return names["program"]

    def smaller(self):
        """Every program that is one step simpler."""
        for position in reversed(range(len(self.lines))):
            yield replace(self, lines=self.lines[:position] + self.lines[position + 1 :])
        for position in range(len(self.calls) if len(self.calls) > 1 else 0):
            yield replace(self, calls=self.calls[:position] + self.calls[position + 1 :])


def check(program, compare=differential.compare, mode=differential.lazily, **options):
    """Run `compare`. On failure, raise with the smallest failing program, ready to run."""

    def failure(candidate):
        # The failure must not depend on the sizes that other candidates have run at.
        evaluate.cache = ProgramCache(CACHE_NODES)
        try:
            compare(candidate.function(), candidate.calls, mode, **options)
        except (NameError, UnsuitableError):
            if candidate is program:
                raise
        except Exception as error:
            return error
        return None

    if (error := failure(program)) is None:
        return
    smallest, has_shrunk = program, True
    while has_shrunk:
        has_shrunk = False
        for candidate in smallest.smaller():
            if type(found := failure(candidate)) is type(error):
                smallest, error, has_shrunk = candidate, found, True
                break
    settings = "".join(f", {name}={value!r}" for name, value in options.items())
    raise AssertionError(
        f"this program fails:\n\nfrom tests.support.differential import *\n\n{smallest.source()}"
        f"\n\n{compare.__name__}(program, {list(smallest.calls)}, {mode.__name__}{settings})\n"
    ) from error


def generate(seed, scale, *, calls=1, length=12, rough=False):
    """A program for `calls` different sizes, each "small", "medium" or "large".

    Sizes that are "growing" move in step, which invites guesses, until the last call breaks them.
    """
    rng = random.Random(f"{scale} {seed}")
    if scale == "large":
        first = rng.choice(LARGE)
        extents = [[each + rng.randint(0, 3) * call for each in first] for call in range(calls)]
    elif scale == "growing":
        first, steps = rng.choices(MEDIUM, k=3), rng.choices([0, 1, 1, 2, 8], k=3)
        order = [0, 1, 2, *rng.sample(range(3, 9), 6)][:calls]
        extents = [[each + step * call for each, step in zip(first, steps)] for call in order]
        if calls > 3:
            extents[-1] = rng.choices(MEDIUM, k=3)
    else:
        extents = [rng.choices(SMALL if scale == "small" else MEDIUM, k=3) for _ in range(calls)]
    sizes = [{**dict(zip("nmk", each)), "1": 1, "2": 2} for each in extents]
    fitting = [
        shape
        for shape in SHAPES
        if all(math.prod(size[axis] for axis in shape) <= MAX_ELEMENTS for size in sizes)
    ]
    style = "rough" if rough else rng.choice(["whole"] * 5 + ["special"])
    kinds = [(rng.choice(fitting), rng.choice(DTYPES), rng.randrange(1000)) for _ in range(3)]
    inputs = tuple(
        [Input(tuple(size[axis] for axis in shape), *rest, style) for shape, *rest in kinds]
        for size in sizes
    )
    writer = _Writer(rng, inputs, differential.RoundingNumPy() if rough else ExactNumPy())
    with differential.quietly():
        while len(writer.lines) < length:
            writer.try_line()
    return Program(tuple(writer.lines), inputs)


class _Writer:
    """Proposes expressions as text. It holds one NumPy scope for each call."""

    def __init__(self, rng, calls, namespace):
        self.rng, self.calls, self.namespace = rng, calls, namespace
        self.lines = []
        self.names = [f"x{position}" for position in range(len(calls[0]))]
        # The variables whose strides do not depend on how a library lays out its results.
        self.laid_out = set(self.names)
        self.replay()

    def replay(self):
        self.scopes = [
            {"xp": self.namespace, "log": Log()}
            | {f"x{position}": each.array() for position, each in enumerate(inputs)}
            for inputs in self.calls
        ]
        for line in self.lines:
            self.execute(line)

    def execute(self, line):
        for scope in self.scopes:
            exec(line, scope)

    def values(self, text):
        return [eval(text, scope) for scope in self.scopes]

    def value(self, text):
        return eval(text, self.scopes[0])

    def pick(self, *choices):
        return self.rng.choice(choices)

    def variable(self):
        names = [self.names[-1], self.pick(*self.names[-3:]), *self.rng.choices(self.names, k=2)]
        # Slices and reductions shrink things, so lean the other way.
        return max(self.rng.sample(names, 2), key=lambda name: self.value(name).size)

    def axis(self, x):
        return self.rng.randrange(self.value(x).ndim)

    def insist(self, make):
        """Try again and again, or else the kinds that are easiest to get right would prevail."""
        for _ in range(6):
            with contextlib.suppress(*REJECTIONS):
                return make()
        raise UnsuitableError

    def extended(self, maker, x):
        text = maker(x or self.operand())
        if len(text) > 400 or any(each.size > MAX_ELEMENTS for each in self.values(text)):
            raise UnsuitableError
        return text

    def try_line(self):
        makers = [self.assignment, self.alias, self.write, self.observation, self.deletion]
        makers.append(self.indexed_write)
        (maker,) = self.rng.choices(makers, [12, 2, 6, 2, 2, 2])
        try:
            line = self.insist(maker)
        except REJECTIONS:
            return
        try:
            self.execute(line)
        except REJECTIONS:
            self.replay()  # It may have been applied at some sizes and not at others.
            return
        self.lines.append(line)
        self.names = [name for name in self.scopes[0] if name[1:].isdigit()]

    # Statements

    def define(self, text, is_laid_out):
        values, name = self.values(text), f"v{len(self.lines)}"
        if any(each.size > MAX_ELEMENTS or each.ndim > 5 for each in values):
            raise UnsuitableError
        # One empty array would soon make all the others empty.
        if not any(each.size for each in values) and self.rng.random() < 0.8:
            raise UnsuitableError
        if is_laid_out:
            self.laid_out.add(name)
        # NumPy's scalars, unlike 0-d arrays, cannot be viewed or written.
        is_scalar = isinstance(values[0], np.generic)
        return f"{name} = xp.asarray({text})" if is_scalar else f"{name} = {text}"

    def assignment(self):
        makers = [self.binary, self.unary, self.selection, self.cast, self.reduction, self.centred]
        makers += [self.product, self.joined, self.gathered, self.copied, self.created]
        makers += [self.swept, self.padded, self.windowed, self.repeated]
        text = None
        for _ in range(self.pick(1, 1, 2, 3)):
            (maker,) = self.rng.choices(makers, [8, 2, 2, 2, 5, 3, 5, 2, 2, 2, 1, 2, 1, 1, 1])
            text = self.insist(functools.partial(self.extended, maker, text))
        return self.define(text, self.value(text).ndim <= 1 or maker == self.created)

    def alias(self):
        x = self.variable()
        text = self.view(x, x in self.laid_out)
        if self.rng.random() < 0.15:
            text = f"xp.broadcast_to({text}, ({self.pick(1, 2, 3)}, *{text}.shape))"
        return self.define(text, x in self.laid_out)

    def write(self):
        x = self.variable()
        if self.rng.random() < 0.25:
            x = self.view(x, x in self.laid_out)
        if self.value(x).ndim and self.rng.random() < 0.25:
            lead = ":, " * self.axis(x)
            one, other = self.rng.sample(self.pick(["1:", ":-1"], ["::2", "1::2"], ["0", "-1"]), 2)
            target, source = f"{x}[{lead}{one}]", f"{x}[{lead}{other}]"
        else:
            target = self.pick(self.indexed(x), self.indexed(x), f"{x}[...]")
            source = self.fitting(target, may_grow=False)
        dtype = self.value(target).dtype
        if dtype.kind == "b":
            return f"{target} {self.pick('=', '^=', '|=')} {self.typed(source, dtype)}"
        if self.rng.random() < 0.25:
            source = self.unary(source)
        if self.value(source).dtype.kind != dtype.kind or self.rng.random() < 0.5:
            source = self.typed(source, dtype)
        operator = self.pick("=", "=", "+=", "-=", "*=")
        if operator != "=" and target == f"{x}[...]" and x.isidentifier():
            target = x
        if operator == "=" and not np.can_cast(self.value(source).dtype, dtype):
            source = self.typed(source, dtype)
        return f"{target} {operator} {self.pick(source, source, source, self.number(dtype))}"

    def indexed_write(self):
        """A write through a mask, or through indices, of which the last wins where they repeat."""
        x = self.variable()
        dtype, axis = self.value(x).dtype, self.axis(x)
        if self.rng.random() < 0.3:
            mask = (
                f"xp.broadcast_to({self.numeric(self.fitting(x, may_grow=False))} > 0, {x}.shape)"
            )
            return f"{x}[{mask}] = {self.pick('0', '1')}"
        extent = f"{x}.shape[{axis}]"
        count = self.pick("3", extent, f"{extent} // 2")
        indices = f"(xp.arange({count}) * {self.pick(1, 3, 7)} + 1) % {extent}"
        if not all(self.values(extent)):
            raise UnsuitableError
        target = f"{x}[{':, ' * axis}{indices}{self.pick('', f' - {extent}')}]"
        source = self.typed(self.fitting(target, may_grow=False), dtype)
        operator = "=" if dtype.kind == "b" else self.pick("=", "=", "+=")
        # NumPy does not always notice that the source overlaps the target.
        return f"{target} {operator} xp.asarray({source}, copy=True)"

    def observation(self):
        x = self.pick(self.variable(), self.operand())
        if self.rng.random() < 0.75:
            return f"log.{self.pick('see', 'see', 'hold')}({x})"
        x = self.typed(x, np.dtype(self.pick("float32", "float64")))
        if self.rng.random() < 0.3:
            return f"log.near(xp.{self.pick('exp', 'tanh')}({x}))"
        # A softmax. NumPy adds along a strided axis in sequence, which float32 could not bear.
        axis = f"axis={self.axis(x)}, keepdims=True"
        weights = f"xp.exp({x} - xp.max({x}, {axis}))"
        return f"log.near({weights} / xp.astype({weights}, xp.float64).sum({axis}))"

    def deletion(self):
        return f"del {self.pick(*[name for name in self.names[:-1] if name[0] == 'v'])}"

    # Views

    def indexed(self, x):
        parts = [
            self.pick("0", "-1", "1") if self.rng.random() < 0.2 else self.pick(*SLICES)
            for _ in range(self.rng.randint(0, self.value(x).ndim))
        ]
        if parts and x.isidentifier() and self.rng.random() < 0.2:
            # An offset that changes with the sizes.
            offset = f"{x}.shape[{self.axis(x)}] {self.pick('// 2', '// 3', '% 5', '- 2')}"
            parts[-1] = self.pick(f"{offset}:", f":{offset}", f"{offset}:{offset} + 3", offset)
        if self.rng.random() < 0.1:
            parts.insert(self.rng.randint(0, len(parts)), "None")
        if not parts or self.rng.random() < 0.2:
            parts.insert(0, "...")
        return f"{x}[{', '.join(parts)}]"

    def reshaped(self, x, suffix=""):
        extents = [f"{x}.shape[{axis}]" for axis in range(self.value(x).ndim)]
        axis = self.axis(x)
        before, after = extents[:axis], extents[axis + 1 :]
        factor = self.pick("2", "3", "4")
        shape = self.pick(
            ["-1"],
            extents[::-1],
            [*before, " * ".join(extents[axis : axis + 2]), *after[1:]],
            [*before, f"{extents[axis]} // {factor}", factor, *after],
        )
        return f"xp.reshape({x}, ({', '.join(shape)},){suffix})"

    def view(self, x, may_reshape):
        """Whether a reshape copies depends on strides, and a later write would show it."""
        rank = self.value(x).ndim
        match self.rng.randrange(6):
            case 0 | 1 if rank > 1:
                return f"xp.permute_dims({x}, {tuple(self.rng.sample(range(rank), rank))})"
            case 2 if rank:
                return f"xp.flip({x}, axis={self.axis(x)})"
            case 3 if rank and may_reshape:
                return self.reshaped(x)
        text = self.indexed(x)
        return text if isinstance(self.value(text), np.ndarray) else f"xp.asarray({text})"

    def operand(self):
        x = self.variable()
        return self.pick(x, self.view(x, True))

    def fitting(self, x, may_grow=True):
        """An expression that broadcasts against `x`."""
        shapes = [each.shape for each in self.values(x)]
        for _ in range(12):
            try:
                y = self.pick(self.operand(), self.pick(*self.names))
                joint = [np.broadcast_shapes(a, b.shape) for a, b in zip(shapes, self.values(y))]
            except REJECTIONS:
                continue
            if joint == shapes or (may_grow and max(map(math.prod, joint)) <= MAX_ELEMENTS):
                return y
        return self.pick(f"xp.flip({x})", f"xp.max({x}, axis={self.axis(x)}, keepdims=True)")

    # Dtypes

    def typed(self, x, dtype):
        return x if self.value(x).dtype == dtype else f"xp.astype({x}, xp.{dtype})"

    def numeric(self, x):
        return self.typed(x, np.dtype("int8")) if self.value(x).dtype == bool else x

    def floating(self, x):
        return x if self.value(x).dtype.kind == "f" else self.typed(x, np.dtype("float32"))

    def promotable(self, y, x):
        """`y`, cast if NumPy would promote it with `x` to a wider float than Tarry does."""
        a, b = self.value(x).dtype, self.value(y).dtype
        joint = np.result_type(a, b)
        return y if joint.kind != "f" or joint in (a, b) else self.typed(y, a)

    def number(self, dtype):
        return self.pick("1", "2", "3", *(["0.5", "-1.0", "0.0"] if dtype.kind == "f" else []))

    # Expressions that compute

    def cast(self, x):
        return f"xp.astype({x}, xp.{self.pick(*DTYPES)})"

    def unary(self, x):
        x = self.numeric(x)
        choices = [f"(-{x})", f"xp.abs({x})", f"({x} * 2 + 1)", f"xp.maximum({x}, 0)"]
        if self.value(x).dtype.kind == "f":
            return self.pick(*choices, f"xp.floor({x})", f"xp.sqrt(xp.abs({x}))", f"({x} / 2)")
        return self.pick(*choices, f"(~{x})", f"({x} % 5)", f"({x} // 3)", f"({x} >> 1)")

    def binary(self, x):
        x = self.numeric(x)
        y = self.promotable(self.fitting(x), x)
        dtype = np.result_type(self.value(x), self.value(y))
        if self.rng.random() < 0.2:
            return f"({x} {self.pick('+', '-', '*', '>')} {self.number(self.value(x).dtype)})"
        x, y = self.rng.sample([x, y], 2)
        if self.rng.random() < 0.15:
            return f"xp.{self.pick('maximum', 'minimum')}({x}, {y})"
        # The sign of a zero that a sum or a maximum gives is not fixed, so none is divided by.
        if dtype.kind == "f" and self.rng.random() < 0.1:
            return f"({self.typed(x, dtype)} / (xp.abs({self.numeric(y)}) + 1))"
        on_integers = ["&", "^", "//", "%"] if dtype.kind != "f" else []
        return f"({x} {self.pick(*'++--**', '<', '==', '>=', *on_integers)} {y})"

    def selection(self, x):
        condition = f"{self.numeric(self.fitting(x, may_grow=False))} > 0"
        return f"xp.where({condition}, {x}, {self.promotable(self.fitting(x), x)})"

    def reduction(self, x):
        x, rank = self.numeric(x), self.value(x).ndim
        name = self.pick("sum", "sum", "sum", "max", "min", "mean", "argmax", "argmin", "any")
        axes = tuple(self.rng.sample(range(rank), self.rng.randint(1, rank)))
        axis = self.pick(None, -1, axes[0], axes[0] if name.startswith("arg") else axes)
        if name == "mean":
            x = self.typed(x, np.dtype("float32"))
        return f"xp.{name}({x}, axis={axis}, keepdims={self.pick(False, False, True)})"

    def centred(self, x):
        """A reduction that is broadcast back over its operand, as in softmax and the norms."""
        x = self.numeric(x)
        axis = self.pick(-1, -1, self.axis(x), None)
        folded = f"xp.{self.pick('sum', 'max', 'min')}({x}, axis={axis}, keepdims=True)"
        return f"({x} {self.pick('-', '-', '+', '==')} {folded})"

    def product(self, x):
        x = self.pick(self.floating(x), self.floating(x), self.numeric(x))
        inner = [each.shape[-1] for each in self.values(x)]
        for _ in range(12):
            y = self.operand()
            if inner == [each.shape[-2:][0] if each.ndim else None for each in self.values(y)]:
                break
        else:
            y = f"xp.matrix_transpose({x})" if self.value(x).ndim > 1 else x
        text = f"xp.matmul({x}, {self.typed(y, self.value(x).dtype)})"
        return self.pick(self.binary, self.unary, str)(text)

    def joined(self, x):
        axis = self.axis(x)
        part = f"{x}[{':, ' * axis}{self.pick(*SLICES, ':0')}]"
        parts = [x, *self.rng.choices([part, self.fitting(x)], k=self.pick(1, 1, 2))]
        parts = [self.typed(each, self.value(x).dtype) for each in parts]
        self.rng.shuffle(parts)
        return self.pick(
            f"xp.concat([{', '.join(parts)}], axis={axis})",
            f"xp.concat([{', '.join(parts)}], axis={axis})",
            f"xp.stack([{', '.join(parts)}], axis={self.pick(axis, -1)})",
            f"xp.roll({x}, {self.pick(1, -2, 5, f'{x}.shape[0] // 3')}, axis={axis})",
        )

    def swept(self, x):
        x, axis = self.numeric(x), self.axis(x)
        return self.pick(
            f"xp.cumulative_sum({x}, axis={axis}, include_initial={self.pick(False, True)})",
            f"xp.sort({x}, axis={axis})",
            f"xp.argsort({x}, axis={axis}, stable=True)",
            f"xp.diff({x}, axis={axis})",
        )

    def padded(self, x):
        widths = tuple((self.pick(0, 1, 2), self.pick(0, 0, 3)) for _ in self.value(x).shape)
        if not widths:
            raise UnsuitableError
        return f"xp.pad({x}, {widths}{self.pick('', '', ', constant_values=1')})"

    def windowed(self, x):
        windows = f"xp.sliding_window_view({x}, {self.pick(1, 2, 3, 5)}, axis={self.axis(x)})"
        return f"xp.{self.pick('sum', 'max')}({self.numeric(windows)}, axis=-1)"

    def repeated(self, x):
        return self.pick(
            f"xp.repeat({x}, {self.pick(2, 3)}, axis={self.axis(x)})",
            f"xp.tile({x}, {self.pick((2,), (2, 1))})",
            f"xp.{self.pick('tril', 'triu')}({x if self.value(x).ndim > 1 else f'{x}[None]'})",
        )

    def gathered(self, x):
        axis, seeds = self.axis(x), self.typed(self.operand(), np.dtype("int64"))
        for table, indices in zip(self.values(x), self.values(seeds)):
            if indices.size * table.size > MAX_ELEMENTS * table.shape[axis] or not table.size:
                raise UnsuitableError

        def within(axis):
            return f"{seeds} * 7 % {x}.shape[{axis}]{self.pick('', f' - {x}.shape[{axis}]')}"

        if self.value(seeds).ndim == 0:
            raise UnsuitableError
        if self.value(seeds).ndim == 1 and self.rng.random() < 0.5:
            return f"xp.take({x}, {within(axis)}, axis={axis})"
        if axis == 0 and self.value(x).ndim > 1 and self.rng.random() < 0.4:
            return f"{x}[{within(0)}, {within(1)}]"
        return f"{x}[{':, ' * axis}{within(axis)}]"

    def copied(self, x):
        return self.pick(f"xp.asarray({x}, copy=True)", self.reshaped(x, ", copy=True"))

    def created(self, x):
        dtype = f"dtype=xp.{self.pick(*DTYPES[:-1])}"
        return self.pick(
            f"xp.zeros({x}.shape, {dtype})",
            f"xp.full({x}.shape, 3, {dtype})",
            f"(xp.arange({x}.shape[{self.axis(x)}]) % 7)",
        )
