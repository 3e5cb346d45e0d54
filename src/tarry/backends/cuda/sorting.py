"""A stable merge sort of unsigned keys, which gives their positions.

A block sorts a tile in shared memory: several short rows, or a part of a long one. Sorted runs of
a long row are then merged in pairs, with each block finding by bisection what falls in its tile.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from tarry.backends.cuda import accesses
from tarry.backends.cuda.binding import Written, extended
from tarry.backends.cuda.contractions import points
from tarry.backends.cuda.designs import Design, written
from tarry.backends.cuda.steps import WORKSPACE, Address, Call, Plan, Step, Target
from tarry.backends.cuda.strategy import ceil_divide, ceil_power
from tarry.backends.cuda.writer import Writer
from tarry.codegen.builder import Value
from tarry.core import sizes
from tarry.core.dtypes import DType, bool_, int64, uint32
from tarry.core.sizes import Size, Symbol
from tarry.ir.literal import Literal
from tarry.schedule.kernel import Constant, Kernel, Loops, Ranking
from tarry.schedule.launch import Launch
from tarry.schedule.memory import aligned

THREADS, EACH = 256, 8
TILE = THREADS * EACH

# A row's length when padded, the length of its sorted runs, and whether a launch is the last.
PADDED, RUN, IS_LAST = (Symbol(name, hint=TILE) for name in ("padded", "run", "is_last"))

_TILES = f"""\
constexpr int THREADS = {THREADS}, EACH = {EACH}, TILE = {TILE};

// A gap after every 32 keeps the threads, whose keys start eight apart, in different banks.
static __device__ __forceinline__ int spaced(int at) {{ return at + (at >> 5); }}

__shared__ Key tile_keys[TILE + TILE / 32];
__shared__ uint16 tile_origins[TILE + TILE / 32];
struct Own {{ Key keys[EACH]; int origins[EACH]; }};
"""
_MERGE = """\
static __device__ __forceinline__ Key key_before(int at, int end) {
  return at < end ? tile_keys[spaced(at)] : 0;
}

// The keys from `skipped` on in the merge of the sorted runs `[first, middle)` and `[middle, end)`,
// and where they lie. Of equal keys the first run's come first.
static __device__ __forceinline__ void merge(
    int first, int middle, int end, int skipped, Own& own) {
  int low = skipped > end - middle ? skipped - (end - middle) : 0;
  int high = skipped < middle - first ? skipped : middle - first;
  while (low < high) {
    int half = (low + high) >> 1;
    if (tile_keys[spaced(first + half)] <= tile_keys[spaced(middle + skipped - 1 - half)])
      low = half + 1;
    else
      high = half;
  }
  int left = first + low, right = middle + skipped - low;
  Key a = key_before(left, middle), b = key_before(right, end);
  #pragma unroll
  for (int k = 0; k < EACH; ++k) {
    bool takes_left = right >= end || (left < middle && a <= b);
    int origin = takes_left ? left : right;
    own.keys[k] = takes_left ? a : b;
    own.origins[k] = origin;
    Key key = key_before(origin + 1, takes_left ? middle : end);
    left += takes_left;
    right += !takes_left;
    a = takes_left ? key : a;
    b = takes_left ? b : key;
  }
}

static __device__ __forceinline__ void publish(const Own& own) {
  __syncthreads();
  #pragma unroll
  for (int k = 0; k < EACH; ++k) {
    tile_keys[spaced(threadIdx.x * EACH + k)] = own.keys[k];
    tile_origins[spaced(threadIdx.x * EACH + k)] = own.origins[k];
  }
  __syncthreads();
}"""
_SORT_TILE = """\
// Sorts each stretch of `length` keys, a power of two.
static __device__ __forceinline__ void sort_tile(int length) {
  int start = threadIdx.x * EACH;
  Own own;
  __syncthreads();
  #pragma unroll
  for (int k = 0; k < EACH; ++k) {
    own.keys[k] = tile_keys[spaced(start + k)];
    own.origins[k] = start + k;
  }
  // Only neighbours are ever swapped, which keeps equal keys in order.
  #pragma unroll
  for (int pass = 0; pass < EACH; ++pass) {
    #pragma unroll
    for (int k = pass & 1; k + 1 < EACH; k += 2) {
      Key a = own.keys[k], b = own.keys[k + 1];
      int from_a = own.origins[k], from_b = own.origins[k + 1];
      own.keys[k] = b < a ? b : a;
      own.keys[k + 1] = b < a ? a : b;
      own.origins[k] = b < a ? from_b : from_a;
      own.origins[k + 1] = b < a ? from_a : from_b;
    }
  }
  publish(own);
  for (int run = EACH; run < length; run *= 2) {
    int first = start & -(2 * run);
    merge(first, first + run, first + 2 * run, start - first, own);
    #pragma unroll
    for (int k = 0; k < EACH; ++k) own.origins[k] = tile_origins[spaced(own.origins[k])];
    publish(own);
  }
}"""
_MERGE_RUNS = """\
// How many of the first `count` keys of a merge come from `a`. A warp tries 32 places at a time.
static __device__ __forceinline__ int64 taken_from(
    const Key* a, int64 a_length, int64 b_length, int64 count) {
  int64 low = count > b_length ? count - b_length : 0, high = count < a_length ? count : a_length;
  while (low < high) {
    int64 step = (high - low + 31) >> 5, at = low + step * (threadIdx.x & 31);
    bool is_taken = at < high && a[at] <= a[a_length + count - 1 - at];
    int taken = __popc(__ballot_sync(0xffffffffu, is_taken));
    high = low + step * taken < high ? low + step * taken : high;
    low = taken ? low + step * (taken - 1) + 1 : low;
  }
  return low;
}

// Makes the tile from `start` of a row, whose runs become twice as long.
static __device__ __forceinline__ void merge_runs(
    const Key* keys, const Position* positions, Key* new_keys, Position* new_positions,
    uint64* result, int64 row, int64 start, int64 length, int64 run, bool is_last) {
  __shared__ int64 ends[2];
  int64 first = start & -(2 * run), skipped = start - first, base = row * length + first;
  int64 a_length = length - first < run ? length - first : run;
  int64 b_length = length - first - a_length < run ? length - first - a_length : run;
  int count = length - start < TILE ? length - start : TILE, warp = threadIdx.x >> 5;
  if (warp < 2) {
    int64 taken = taken_from(keys + base, a_length, b_length, skipped + warp * count);
    if ((threadIdx.x & 31) == 0) ends[warp] = taken;
  }
  __syncthreads();
  int middle = ends[1] - ends[0], own_start = threadIdx.x * EACH;
  int64 from_a = base + ends[0], from_b = base + a_length + skipped - ends[0] - middle;
  #pragma unroll
  for (int k = 0; k < EACH; ++k) {
    int at = k * THREADS + threadIdx.x;
    if (at < count) tile_keys[spaced(at)] = keys[(at < middle ? from_a : from_b) + at];
  }
  __syncthreads();
  Own own;
  merge(0, middle, count, own_start < count ? own_start : count, own);
  publish(own);
  #pragma unroll
  for (int k = 0; k < EACH; ++k) {
    int at = k * THREADS + threadIdx.x, origin = tile_origins[spaced(at)];
    if (at >= count) break;
    Position position = positions[(origin < middle ? from_a : from_b) + origin];
    if (is_last) {
      result[base + skipped + at] = position;
    } else {
      new_keys[base + skipped + at] = tile_keys[spaced(at)];
      new_positions[base + skipped + at] = position;
    }
  }
}"""


def claim(launch: Launch, target: Target) -> list[Launch | Step] | None:
    kernel = launch.kernel
    if not (rankings := kernel.find(Ranking)):
        return None
    if not rankings[0].loops:
        zero = replace(kernel.stores[0], value=Constant(int64, (), Literal.of(0, int64)))
        return [launch._replace(kernel=Kernel(kernel.loops, (zero,)))]
    return [SortStep(launch, *_designs(kernel), target)]


@lru_cache(maxsize=256)
def _designs(kernel: Kernel) -> tuple[SortTiles, MergeRuns]:
    (ranking,) = kernel.find(Ranking)
    return SortTiles(kernel, ranking), MergeRuns(kernel, ranking)


@dataclass(frozen=True, eq=False)
class _Sorting(Design):
    """The kernel's last loop runs along a row of its one result, which is dense."""

    ranking: Ranking
    threads = THREADS

    @property
    def rows(self) -> Loops:
        return self.kernel.loops[:-1]

    @property
    def length(self) -> Size:
        return points(self.ranking.loops)

    @property
    def key_dtype(self) -> DType:
        return self.ranking.operands[0].dtype

    @cached_property
    def blocks(self) -> Size:
        return sizes.ceil_divide(points(self.rows) * PADDED, TILE)

    def _start(self, writer: Writer, routine: str, buffers: int) -> list[str]:
        """Returns pointers to the keys and positions of each buffer, and then to the result."""
        dtypes = self.key_dtype, writer.indices.unsigned
        types = f"typedef {dtypes[0]} Key;\ntypedef {dtypes[1]} Position;"
        writer.code.define(types, _TILES, _MERGE, routine)
        slots = [
            *((~k, d) for k, d in enumerate(dtypes * buffers)),
            (self.kernel.stores[0].slot, int64),
        ]
        return [writer.indices.pointer(slot, 0, dtype) for slot, dtype in slots]


@dataclass(frozen=True, eq=False)
class SortTiles(_Sorting):
    def write(self, writer: Writer, in_vectors: bool) -> None:
        code, indices, line = writer.code, writer.indices, self.ranking.loops
        keys, positions, result = self._start(writer, _SORT_TILE, 1)
        (block,) = writer.block_digits(self.blocks)
        rows, length = writer.count(self.rows), writer.count(line)

        def locate(turn: Value) -> tuple[Value, Value, Value]:
            at = turn * THREADS + writer.thread
            flat = (block * TILE + writer.wide(at)).to(indices.dtype)
            row, place = map(writer.wide, indices.unflatten("padded", flat, [0, PADDED]))
            return at, row, place

        with writer.unrolled(EACH) as turn:
            at, row, place = locate(turn)
            writer.place_within(self.rows, row)
            writer.place_within(line, place)
            # Padding has the greatest key and comes last, so that a stable sort leaves it there.
            key = (place < length).choose(writer.value(self.ranking.operands[0]), -1)
            code.line(f"tile_keys[spaced({at.name})] = {key.name};")
        code.line(f"sort_tile({writer.number('padded', PADDED).min(TILE).name});")
        with writer.unrolled(EACH) as turn:
            at, row, place = locate(turn)
            with writer.when((row < rows) & (place < length)):
                origin = code.effect(f"tile_origins[spaced({at.name})]", uint32)
                position, index = (
                    place - writer.wide(at) + writer.wide(origin),
                    row * length + place,
                )
                with writer.when(indices.number("last", IS_LAST, bool_)):
                    code.line(accesses.store(code, result, index, position.to(int64)))
                with writer.block("else"):
                    code.line(f"{keys}[{index.name}] = tile_keys[spaced({at.name})];")
                    code.line(accesses.store(code, positions, index, position))


@dataclass(frozen=True, eq=False)
class MergeRuns(_Sorting):
    def write(self, writer: Writer, in_vectors: bool) -> None:
        pointers = self._start(writer, _MERGE_RUNS, 2)
        row, tile = writer.block_digits(points(self.rows), PADDED // TILE)
        numbers = (
            writer.indices.number(role, size, int64)
            for role, size in enumerate((self.length, RUN, IS_LAST))
        )
        arguments = [*pointers, *(each.name for each in (row, tile * TILE, *numbers))]
        writer.code.line(f"merge_runs({', '.join(arguments)});")


@dataclass(frozen=True, eq=False)
class SortStep:
    launch: Launch
    tiles: SortTiles
    runs: MergeRuns
    target: Target

    @cached_property
    def _buffer(self) -> tuple[Size, Size]:
        """The bytes of all the keys and of all the positions. A short row needs neither."""
        tiles = self.tiles
        is_long = sizes.minimum(sizes.maximum(tiles.length - TILE, 0), 1)
        count = points(tiles.kernel.loops) * is_long
        is_known = not any(map(sizes.symbols_of, tiles.reaches))
        index_dtype = self._index_dtype({}) if is_known else int64
        return aligned(count * tiles.key_dtype.itemsize), aligned(count * index_dtype.itemsize)

    @property
    def workspace(self) -> Size:
        return 2 * sizes.total(self._buffer)

    @property
    def plans(self) -> Sequence[Plan]:
        designs = [self.tiles, self.runs][: 1 + (sizes.hint(self.tiles.length) > TILE)]
        return [self._code(design, self.tiles.hints).plan for design in designs]

    def calls(self, values: Mapping[Symbol, int]) -> Sequence[Call]:
        if sizes.evaluate(points(self.tiles.kernel.loops), values) == 0:
            return []
        length = sizes.evaluate(self.tiles.length, values)
        keys, positions = (sizes.evaluate(nbytes, values) for nbytes in self._buffer)
        sources, targets = (
            [Address(WORKSPACE, start), Address(WORKSPACE, start + keys)]
            for start in (0, keys + positions)
        )

        def call(design: Design, run: int, buffers: list[Address]) -> Call:
            own = {PADDED: _padded(length), RUN: run, IS_LAST: int(2 * run >= length)}
            given = extended(values, own)
            code = self._code(design, values)
            return code.call(self.launch, given, design.grid_at(given), buffers)

        calls, run = [call(self.tiles, TILE // 2, sources)], TILE
        while run < length:
            calls.append(call(self.runs, run, sources + targets))
            sources, targets, run = targets, sources, 2 * run
        return calls

    def _index_dtype(self, values: Mapping[Symbol, int]) -> DType:
        rows, length = (
            sizes.evaluate(x, values) for x in (points(self.tiles.rows), self.tiles.length)
        )
        if rows * _padded(length) + TILE > self.target.index_limit:
            return int64
        return self.tiles.index_dtype(values, self.target)

    def _code(self, design: Design, values: Mapping[Symbol, int]) -> Written:
        return written(design, self._index_dtype(values), False)


def _padded(length: int) -> int:
    """Rows are padded so that none straddles a tile's edge, or the keys of one thread."""
    return max(EACH, ceil_power(length)) if length <= TILE else ceil_divide(length, TILE) * TILE
