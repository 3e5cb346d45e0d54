"""Taking the sizes out of a kernel, so that one piece of code serves them all."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping
from functools import cache

from tarry.backends.cpu.vectorise import LONGEST_SHUFFLED_STRIDE, Layout, counts_blocks, is_multiple
from tarry.core import sizes
from tarry.core.sizes import Operation, Size, Symbol, Variable
from tarry.schedule.indexing import symbols_that_vary, typical, variable
from tarry.schedule.kernel import Fold, Kernel, Load, Loops

# A fold over codes keeps the length of blocks that this divides: a vector may have just one scale.
SHORTEST_BLOCK = 8


@cache
def _parameter(number: int) -> Symbol:
    return Symbol(f"p{number}", -math.inf, math.inf)


class Abstraction:
    """Replaces the numbers in a kernel by parameters, except where code gains from knowing them."""

    def __init__(self, layouts: dict[Variable, Layout], kernel: Kernel | None = None) -> None:
        self.arguments: list[Size] = []
        loads, folds = (kernel.find(Load), kernel.find(Fold)) if kernel else ([], [])
        self._packed = {load.index for load in loads if load.dtype.is_packed}
        has_codes = any(load.dtype.bits <= 8 for load in loads)
        self._over_codes = {loop for fold in folds for loop in fold.loops if has_codes}
        self._taps = {loop for fold in folds for loop in fold.loops if layouts[loop].is_unrolled}
        self._layouts = layouts
        self._operations: dict[Operation, Size] = {}
        self._loops: dict[Variable, Variable] = {}

    def new(self, value: Size) -> Symbol:
        self.arguments.append(value)
        return _parameter(len(self.arguments) - 1)

    @property
    def parameters(self) -> tuple[Symbol, ...]:
        return tuple(map(_parameter, range(len(self.arguments))))

    def loop(self, loop: Variable) -> Variable:
        """The loop under a name that depends only on when it was first met."""
        if loop not in self._layouts:
            return loop
        if loop not in self._loops:
            is_unrolled = self._layouts[loop].is_unrolled
            extent = typical(loop.extent) if is_unrolled else self.size(loop.extent)
            self._loops[loop] = variable(f"v{len(self._loops)}", extent)
        return self._loops[loop]

    def loops(self, loops: Loops) -> Loops:
        return tuple(map(self.loop, loops))

    def size(self, size: Size) -> Size:
        """`size`, with a parameter for its offset and for each of its longer strides.

        The offset has one even when it is zero, so that `x` and `x[1:]` get the same code.
        """
        # Group the terms by their varying part: what multiplies that part is its stride.
        strides: defaultdict[sizes.Monomial, Size] = defaultdict(int)
        for atoms, coefficient in sizes.terms_of(size):
            fixed = [atom for atom in atoms if not symbols_that_vary(atom)]
            strides[tuple(filter(symbols_that_vary, atoms))] += sizes.product([coefficient, *fixed])

        def parameter(value: Size) -> Size:
            # Code that knows a position to be even can read whole bytes of a packed array.
            is_even = size in self._packed and is_multiple(value, 2)
            return 2 * self.new(value // 2) if is_even else self.new(value)

        addends: list[Size] = [parameter(strides.pop((), 0))]
        tied = self._tied(strides)
        factors: dict[sizes.Monomial, Size] = {}
        for atoms in sorted(strides, key=lambda atoms: (atoms in tied, repr(atoms))):
            stride = strides[atoms]
            if isinstance(stride, int) and abs(stride) <= LONGEST_SHUFFLED_STRIDE:
                factors[atoms] = stride
            elif atoms in tied:
                tap, multiple = tied[atoms]
                factors[atoms] = multiple * factors[tap]
            else:
                factors[atoms] = parameter(stride)
            addends.append(sizes.product([factors[atoms], *map(self._atom, atoms)]))
        return sizes.total(addends)

    def _tied(
        self, strides: Mapping[sizes.Monomial, Size]
    ) -> dict[sizes.Monomial, tuple[sizes.Monomial, int]]:
        """The loops whose copies are a tap or two of a window apart, and so share its elements."""
        loops = {loop: strides[loop,] for loop in self._layouts if (loop,) in strides}
        return {
            (loop,): ((tap,), multiple)
            for loop, tap in itertools.product(loops, sorted(self._taps & loops.keys(), key=repr))
            if self._layouts[loop].copies > 1 and not self._layouts[loop].is_unrolled
            for multiple in (1, 2)
            if loops[loop] == multiple * loops[tap]
        }

    def _atom(self, atom: sizes.Atom) -> Size:
        if not isinstance(atom, Operation):
            return self.loop(atom) if isinstance(atom, Variable) else atom
        if atom.left in self._over_codes and counts_blocks(atom, SHORTEST_BLOCK):
            return self._atom(atom.left) // atom.right
        if atom not in self._operations:
            operands = self.size(atom.left), self.size(atom.right)
            self._operations[atom] = sizes.OPERATIONS[atom.name](*operands)
        return self._operations[atom]
