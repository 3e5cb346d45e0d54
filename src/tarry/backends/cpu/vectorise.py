"""Choosing which loops of a kernel run in vector lanes, and which are unrolled."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from tarry.backends.cpu.code_products import RUN, SUMS, code_product
from tarry.backends.cpu.parts import parts_of
from tarry.backends.cpu.target import Target
from tarry.core import sizes
from tarry.core.dtypes import bool_, int32
from tarry.core.sizes import Operation, Size, Variable
from tarry.schedule.blocking import STREAMS
from tarry.schedule.estimates import SHORT_AXIS
from tarry.schedule.indexing import longest, trips, typical, variables_of
from tarry.schedule.kernel import (
    Apply,
    Fold,
    Indexed,
    Kernel,
    Load,
    Position,
    Ranking,
    Read,
    Scan,
    Scattered,
    Stage,
    Store,
    Table,
    Term,
    in_order,
)
from tarry.schedule.products import small_group

# Instructions in an unrolled loop body. Beyond it, unrolling only costs compile time.
LARGEST_BODY = 256
# Independent sums that keep two four-cycle adders busy.
CHAINS = 8
# Places of a convolution that take each weight, and each element under them, from one load.
NEIGHBOURS = CHAINS
# A fold this short may be unrolled whole, so that an outer loop can take the lanes.
SHORT_FOLD = 16
# Times that a fold's lanes are shuffled and combined to leave one.
HALVINGS = 4
# What a masked tail costs, in whole trips. Its accesses are slower, and little overlaps with it.
MASKED_TRIPS = 2
# Elements that are likely to come from memory rather than from a cache.
UNCACHED_ELEMENTS = 1 << 20
# Vectors in a block of a fold that is unrolled whole.
MOST_BLOCK_VECTORS = 8
# Instructions in a loop body beyond which the processor overlaps too few trips by itself.
LONG_CHAIN = 24
# Instructions for each vector of a square that is loaded and turned.
SQUARE_COST = 4
# Instructions to sort one element.
SORTING_COST = 64
# The least and the most that a prefetch runs ahead of its stream.
PREFETCH_BYTES = (1024, 16384)
# The longest stride that is read as whole vectors and shuffled.
LONGEST_SHUFFLED_STRIDE = 4


class Layout(NamedTuple):
    """Each trip of a loop covers `copies` runs of `lanes` neighbouring points."""

    lanes: int = 1
    copies: int = 1
    is_exact: bool = True
    """Whether the extent is a multiple of the step, so that no code is needed for a tail."""
    is_unrolled: bool = False
    """Whether the copies cover the extent, so that there is no loop at all."""
    is_spread: bool = False
    """Whether the copies lie as far apart as the extent allows, so that each is its own stream."""
    is_block: bool = False
    """Whether it is a block of codes that are multiplied as integers, two blocks to a trip."""

    @property
    def step(self) -> int:
        return self.lanes * self.copies


def layout_of(loop: Variable, lanes: int = 1, copies: int = 1) -> Layout:
    return Layout(lanes, copies, is_multiple(loop.extent, lanes * copies))


def is_multiple(size: Size, step: int) -> bool:
    if isinstance(size, Operation) and size.name in ("min", "max"):
        return is_multiple(size.left, step) and is_multiple(size.right, step)
    return all(coefficient % step == 0 for _, coefficient in sizes.terms_of(size))


def counts_blocks(atom: sizes.Atom, lanes: int) -> bool:
    """Whether `atom` numbers the blocks of a loop, and each block holds whole vectors."""
    return (
        isinstance(atom, Operation)
        and atom.name == "div"
        and isinstance(atom.left, Variable)
        and isinstance(atom.right, int)
        and atom.right % lanes == 0
    )


def lane_stride(term: Indexed, loop: Variable, lanes: int) -> Size | None:
    """How far the index moves from one lane of `loop` to the next, if that is always the same."""
    stride = term.stride(loop)
    if stride is not None or any(loop in index.variables for _, index in term.looked_up):
        return stride
    atoms = (atom for atoms, _ in sizes.terms_of(term.index) for atom in atoms)
    return 0 if all(counts_blocks(atom, lanes) for atom in atoms if loop in atom.symbols) else None


def can_mask(
    loop: Variable, terms: Iterable[Term], stores: Iterable[Store], target: Target
) -> bool:
    """Whether the tail of `loop` can be a vector with some lanes off, rather than scalar trips."""
    accesses = [
        (term.dtype, term.stride(loop))
        for term in terms
        if isinstance(term, (Load, Read, Scattered)) and loop in term.variables
    ]
    accesses += [
        (store.value.dtype, sizes.coefficient_of(store.index, loop))
        for store in stores
        if loop in variables_of(store.index)
    ]
    has_masks = target.masks(int32)
    return has_masks and all(stride == 1 and target.masks(dtype) for dtype, stride in accesses)


def lanes_for(kernel: Kernel, target: Target) -> int:
    """Enough lanes to fill a register with the elements that most of the work is on."""
    widths = {
        32 if isinstance(term, Apply) and term.dtype.is_narrow_float else term.dtype.bits
        for term in kernel.terms
        if term.variables and not (isinstance(term, Apply) and term.dtype is bool_)
    } or {32}
    # Indices beside narrower data take two registers rather than halve the rest of the kernel.
    bits = 32 if min(widths) <= 32 < max(widths) else max(widths)
    # The maths routines are long chains in 64 bits. Two registers side by side hide their latency.
    is_chain = (
        bits == 64
        and not kernel.find(Stage)
        and sum(map(_instructions, kernel.terms)) >= LONG_CHAIN
    )
    lanes = target.vector_bits // bits * (2 if is_chain else 1)
    features = small_group(kernel)
    return lanes if features is None else min(lanes, typical(features.extent))


def vectorise(kernel: Kernel, target: Target) -> Nest:
    """The cheapest of a few ways to unroll `kernel`, each with its best choice of lanes."""
    choices = {frozenset(_unrollable(kernel, limit)): None for limit in (SHORT_AXIS, SHORT_FOLD)}
    return min((Nest(kernel, each, target) for each in choices), key=lambda nest: nest.cost)


def _instructions(term: Term) -> int:
    if isinstance(term, Apply):
        return max(term.primitive.cost, 1)
    return 1 if isinstance(term, Indexed) else 0


def _combining(fold: Fold) -> int:
    return max(1, sum(node.primitive.cost for node in fold.combiner.graph.nodes))


def _fixed(kernel: Kernel) -> set[Variable]:
    """Loops that take one point at a time: ordered, or what a table or an extent depends on."""
    fixed = {loop for table in kernel.find(Table) for loop in table.variables}
    extents = (loop.extent for stage in kernel.find(Stage) for loop in stage.loops)
    return fixed | variables_of(*extents) | kernel.ordered


def _unrollable(kernel: Kernel, fold_limit: int) -> list[Variable]:
    def is_short(loop: Variable, limit: int) -> bool:
        return isinstance(loop.extent, int) and loop.extent <= limit

    folds = kernel.find(Fold)
    candidates = [
        loop
        for fold in folds
        # A window unrolled whole would leave no registers for the places that share its weights.
        for loop in (fold.loops[-1:] if _has_blocks(fold) or fold.is_convolution else fold.loops)
        if is_short(loop, fold_limit)
    ]
    candidates += [
        loop
        for loop in kernel.loops
        if is_short(loop, SHORT_AXIS)
        and loop is not small_group(kernel)
        # It is in the way of a longer loop, or its copies can share work inside a fold.
        and (loop is kernel.loops[-1] or any(_shares_much(fold, loop) for fold in folds))
    ]
    fixed, chosen = _fixed(kernel), list[Variable]()
    for loop in candidates:
        trial = {*chosen, loop}
        size = sum(_instructions(term) * trips(trial & term.variables) for term in kernel.terms)
        if loop not in fixed and size <= 2 * LARGEST_BODY:
            chosen.append(loop)
    return chosen


def _has_blocks(fold: Fold) -> bool:
    """Whether the fold reads something, such as a scale, once for each run of its last loop."""
    if len(fold.loops) < 2:
        return False
    *outer, last = fold.loops
    return typical(last.extent) > SHORT_AXIS and any(
        isinstance(term, Load) and last not in term.variables and term.variables & set(outer)
        for term in in_order(fold.operands)
    )


def _is_one_stream(fold: Fold) -> bool:
    """Whether the fold reads just one array from memory."""
    loads = (term for term in in_order(fold.operands) if isinstance(term, Load))
    return sum(trips(load.variables) >= UNCACHED_ELEMENTS for load in loads) == 1


def _shares(fold: Fold, loop: Variable) -> bool:
    """Whether the fold does something at each of its points that is the same all along `loop`."""
    return loop in fold.variables and any(
        loop not in term.variables and not term.variables.isdisjoint(fold.loops)
        for term in in_order(fold.operands)
    )


def _shares_much(fold: Fold, loop: Variable) -> bool:
    """Whether what is the same all along `loop` is some arithmetic, or the largest operand."""
    body = [term for term in in_order(fold.operands) if not term.variables.isdisjoint(fold.loops)]
    largest = max((trips(term.variables) for term in body if isinstance(term, Load)), default=0)
    return loop in fold.variables and any(
        loop not in term.variables
        and (not isinstance(term, Load) or trips(term.variables) == largest)
        for term in body
    )


class Nest:
    """A kernel's tree of loops, with a layout for each. `None` stands for its root."""

    def __init__(self, kernel: Kernel, unrolled: frozenset[Variable], target: Target) -> None:
        self.kernel, self._unrolled, self._target = kernel, unrolled, target
        self._lanes = lanes_for(kernel, target)
        self._fixed = _fixed(kernel)
        self._depths: dict[Variable, int] = {}
        self._children: defaultdict[Variable | None, list[Variable]] = defaultdict(list)
        self._parents: dict[Variable, Variable | None] = {}
        self._folds: dict[Variable, Fold] = {}
        self._terms: defaultdict[Variable | None, list[Term]] = defaultdict(list)
        self.outer = [loop for loop in kernel.loops if loop not in unrolled]
        self._innermost = self._hang(None, self.outer)
        for term in reversed(kernel.terms):
            home = self._home(term.variables)
            self._terms[home].append(term)
            if isinstance(term, Stage):
                self._hang(home, [loop for loop in term.loops if loop not in unrolled])
            if isinstance(term, Fold):
                self._folds.update(dict.fromkeys(term.loops, term))

        self.layouts = {loop: Layout(1, typical(loop.extent), True, True) for loop in unrolled}
        self.layouts |= dict.fromkeys(self._depths, Layout())
        self.squares: tuple[Variable, ...] = ()
        """The two loops, if any, along which squares are loaded and transposed."""
        self.cost, vectors = self._best_below(None)
        for loop in vectors:
            self._lay_out(loop)
        if not vectors and kernel.find(Scan) and self._innermost is not None:
            # Each step of a scan waits for the last, so several rows go side by side.
            rows = self._copies(self._innermost, CHAINS // 2)
            self.layouts[self._innermost] = layout_of(self._innermost, 1, rows)

    def _hang(self, parent: Variable | None, loops: list[Variable]) -> Variable | None:
        for loop in loops:
            self._children[parent].append(loop)
            self._parents[loop] = parent
            self._depths[loop] = 0 if parent is None else self._depths[parent] + 1
            parent = loop
        return parent

    def _home(self, variables: frozenset[Variable]) -> Variable | None:
        return max(variables - self._unrolled, key=self._depths.__getitem__, default=None)

    @property
    def shared(self) -> list[Variable]:
        """The outer loops that lie outside every stage. Threads divide any that is not ordered."""
        for count, parent in enumerate([None, *self.outer[:-1]]):
            if len(self._children[parent]) > 1:
                return self.outer[:count]
        return self.outer

    # The cost model counts instructions.

    def _access_cost(self, stride: Size | None, is_store: bool = False) -> int:
        if stride in (0, 1, -1):
            return 1
        if not is_store and isinstance(stride, int) and 0 < stride <= LONGEST_SHUFFLED_STRIDE:
            return 2 * stride
        return self._lanes * (4 if stride is None else 2)

    def _own_cost(self, loop: Variable | None, vector: Variable | None) -> int:
        """One trip of `loop` without its inner loops, when `vector` has the lanes."""
        cost = 1
        for term in self._terms[loop]:
            each = _instructions(term)
            if isinstance(term, Indexed) and vector in term.variables:
                assert vector is not None
                stride = lane_stride(term, vector, self._lanes)
                is_ramp = isinstance(term, Position) and stride is not None
                each = 2 if is_ramp else self._access_cost(stride)
                if isinstance(term, Load) and self._across(term, vector) is not None:
                    each = SQUARE_COST
            cost += each * trips(term.variables & self._unrolled)
        if loop in self._folds:
            fold = self._folds[loop]
            copies = trips((fold.variables | set(fold.loops)) & self._unrolled)
            cost += copies * _combining(fold)
        for store in self.kernel.stores:
            if loop is self._home(variables_of(store.index)):
                stride = 0 if vector is None else sizes.coefficient_of(store.index, vector)
                copies = trips(self._unrolled.intersection(self.kernel.loops))
                cost += copies * self._access_cost(stride, is_store=True)
        return cost

    def _trip_cost(self, loop: Variable, vector: Variable | None) -> int:
        inner = (typical(c.extent) * self._trip_cost(c, vector) for c in self._children[loop])
        return self._own_cost(loop, vector) + sum(inner)

    def _best_below(self, parent: Variable | None) -> tuple[int, list[Variable]]:
        """The least cost of a trip of a scalar loop, and the loops inside it that take lanes."""
        cost, vectors = self._own_cost(parent, None), list[Variable]()
        for loop in self._children[parent]:
            extent = typical(loop.extent)
            each, inner = self._best_below(loop)
            options = [(extent * each, inner)]
            if loop not in self._fixed:
                whole, tail = divmod(extent, self._lanes)
                if tail and can_mask(loop, self.kernel.terms, self.kernel.stores, self._target):
                    whole, tail = whole + MASKED_TRIPS, 0
                elif not isinstance(loop.extent, int):
                    tail = min(tail, 1)
                total = whole * self._trip_cost(loop, loop) + tail * self._trip_cost(loop, None)
                if (fold := self._folds.get(loop)) is not None:
                    total += HALVINGS * (len(fold.operands) + _combining(fold))
                # A short loop with nothing inside costs little either way, and one kernel that
                # serves every length is worth more.
                is_leaf = not self._children[loop] and parent is None
                options = [(total, [loop])] if is_leaf else [*options, (total, [loop])]
            best, chosen = min(options, key=lambda option: option[0])
            cost, vectors = cost + best, vectors + chosen
        return cost, vectors

    def _body_size(self, loop: Variable) -> int:
        return self._own_cost(loop, None) + sum(map(self._body_size, self._children[loop]))

    def _copies(self, loop: Variable, wanted: int, step: int = 1) -> int:
        """As many copies as are wanted, if the loop is long enough and its body small enough."""
        fitting = min(wanted, LARGEST_BODY // self._body_size(loop), typical(loop.extent) // step)
        return 1 << max(fitting, 1).bit_length() >> 1

    def _lay_out(self, loop: Variable) -> None:
        """Give `loop` the lanes, and unroll around it to keep the arithmetic units fed."""
        lanes, copies = self._lanes, 1
        if loop in self._folds:
            self._lay_out_fold(loop)
            return
        if loop is self._innermost and (places := self._places()) is not None:
            self.layouts[places] = layout_of(places, 1, self._neighbours(places))
        elif inner := [child for child in self._children[loop] if child in self._folds]:
            fold = self._folds[inner[0]]
            chains = trips(fold.variables & self._unrolled) * len(fold.operands)
            if self._body_size(inner[0]) < 24:
                copies = self._copies(loop, CHAINS // chains, lanes)
        elif (across := self._transposed(loop)) is not None:
            self.layouts[across] = layout_of(across, 1, lanes)
            self.squares = (across, loop)
        self.layouts[loop] = layout_of(loop, lanes, copies)

    def _neighbours(self, loop: Variable) -> int:
        """A tail takes its places one by one, so a count that divides a short row is best.

        With no tail to compile, the body may be twice as large.
        """
        most = min(NEIGHBOURS, 2 * LARGEST_BODY // self._body_size(loop))
        even = (count for count in range(most, most // 2, -1) if is_multiple(loop.extent, count))
        return next(even, self._copies(loop, NEIGHBOURS))

    def _places(self) -> Variable | None:
        """The nearest loop around the innermost along which a convolution has the same weights."""
        for fold in self.kernel.find(Fold):
            if fold.is_convolution:
                along = fold.variables - fold.operands[0].operands[1].variables - self._fixed
                return next((loop for loop in reversed(self.outer[:-1]) if loop in along), None)
        return None

    def _lay_out_fold(self, loop: Variable) -> None:
        fold, lanes = self._folds[loop], self._lanes
        chains = trips(fold.variables & self._unrolled) * len(fold.operands)
        parent = self._home(fold.variables)
        is_free = parent is self._innermost and parent not in self._fixed
        if parent is not None and is_free and (_shares(fold, parent) or _is_one_stream(fold)):
            # Rows taken together share loads, and if they lie far apart each is a stream.
            rows = self._copies(parent, max(2, STREAMS // chains))
            self.layouts[parent] = layout_of(parent, 1, rows)._replace(is_spread=rows > 1)
            chains *= rows
        if _has_blocks(fold) and loop is fold.loops[-1] and isinstance(loop.extent, int):
            if self._pairs_blocks(fold):
                self.layouts[fold.loops[-2]] = layout_of(fold.loops[-2], 2)
                self.layouts[loop] = Layout(RUN, is_unrolled=True, is_block=True)
                return
            copies, rest = divmod(loop.extent, lanes)
            if not rest and 0 < copies <= MOST_BLOCK_VECTORS:
                self.layouts[loop] = Layout(lanes, copies, True, True)
                return
        copies = 1
        if any(p.trip_scales or code_product(p, loop, self._target) for p in parts_of(fold, loop)):
            # These copies share one accumulator, and the work of scaling their sum.
            copies = self._copies(loop, 4, lanes)
        elif self._body_size(loop) < 24:
            copies = self._copies(loop, min(4, CHAINS // chains), lanes)
        self.layouts[loop] = layout_of(loop, lanes, copies)

    def _pairs_blocks(self, fold: Fold) -> bool:
        *_, blocks, within = fold.loops
        products = (code_product(part, within, self._target) for part in parts_of(fold, within))
        return (
            within.extent == RUN
            and self._lanes >= SUMS
            and blocks not in self._fixed
            and not self._unrolled.intersection(fold.loops)
            and self._children[blocks] == [within]
            and all(each is not None and each.pairs_along(blocks) for each in products)
        )

    def _transposed(self, loop: Variable) -> Variable | None:
        """An outer loop along which something that `loop` strides over is contiguous."""
        if loop is not self._innermost or self._body_size(loop) * self._lanes > LARGEST_BODY:
            return None
        found = (self._across(load, loop) for load in self.kernel.find(Load))
        return next((across for across in found if across is not None), None)

    def _across(self, load: Load, loop: Variable) -> Variable | None:
        stride = load.stride(loop) if loop is self._innermost else None
        if stride is not None and self._access_cost(stride) > self._lanes:
            for across in self.shared:
                is_long = typical(across.extent) >= self._lanes
                if load.stride(across) == 1 and is_long and across not in self._fixed:
                    return across
        return None

    def lookahead(self, load: Load) -> Size | None:
        """How many elements ahead of `load` to prefetch, where the hardware needs the help.

        It follows a few steady streams best unaided. But memory idles while a row kernel goes over
        a row again, and widening halves fills the processor's window with few bytes in flight.
        """
        home = self._home(load.variables)
        vector = self._vector_around(home)
        if home in self._folds and vector is not None and vector is not home:
            # Down a band of columns, fetch the next band: it lies in the same rows.
            step = self.layouts[vector].step
            is_banded = load.stride(vector) == 1 and typical(vector.extent) > step
            # The next place's window has been read already, but for its edge.
            is_new = not self._folds[home].is_convolution
            return step if is_banded and is_new and not load.dtype.is_packed else None
        if home is None or self.layouts[home].lanes == 1 or load.stride(home) != 1:
            return None
        parent = self._parents[home]
        stride = None if parent is None else load.stride(parent)
        if parent is None or stride is None or stride == 0 or variables_of(stride):
            return None
        if self.layouts[parent].is_spread:
            return None
        near, far = (distance // load.dtype.itemsize for distance in PREFETCH_BYTES)
        if len(self._children[parent]) > 1 or self.layouts[parent].copies > 1:
            return sizes.minimum(sizes.maximum(stride * self.layouts[parent].step, near), far)
        return near if home in self._folds and load.dtype.is_narrow_float else None

    def work(self, loop: Variable | None) -> Size:
        """Instructions in one trip of `loop`, at the sizes of the run."""
        vector = self._vector_around(loop)
        work: Size = self._own_cost(loop, vector)
        for child in self._children[loop]:
            work += sizes.ceil_divide(longest(child), self.layouts[child].lanes) * self.work(child)
        for term in self._terms[loop]:
            if isinstance(term, Ranking):
                work += SORTING_COST * sizes.product(each.extent for each in term.loops)
        return work

    def _vector_around(self, loop: Variable | None) -> Variable | None:
        while loop is not None and self.layouts[loop].lanes == 1:
            loop = self._parents[loop]
        return loop
