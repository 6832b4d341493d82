"""The one dense kernel: out[rows, columns] = Σ a[rows, depth] · b[depth, columns].

Each of the three may have several axes of any stride, so a convolution is a product of overlapping views. A
tile of the result is held in registers. It takes one of two forms:

    outer   vectors run along the columns; needs b's last axis to be dense
    dot     vectors run along the depth and are summed at the end; needs the last depth axis dense in both
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from fedloom.compiler.cpu.kernels import halves
from fedloom.compiler.cpu.kernels.emit import Array, Index, Kernel, Target, Value
from fedloom.compiler.cpu.kernels.summation import PRODUCT_BLOCK, Sums

# Gets the sums of one cell, a vector for each place in its window, and their index: cell, then column.
Finish = Callable[[list[Value], list[Index]], None]
Tile = list[list[Value]]  # by row, then by vector
RESIDENT_BYTES = 256 << 10  # an operand of this size stays in the second-level cache
SMALL_PANEL = 64 << 10  # bytes; all rows may then pass over it, and write whole lines of results
UNROLLED_FROM = 32  # terms; two in each turn of the loop then gain a few percent
MAX_WINDOW = 9
CACHE_LINE = 16  # values
AHEAD = 12  # rows of a large matrix by which a prefetch leads their use


@dataclass(frozen=True)
class Axes:
    """How many axes of the operands have each role, and whether the dot form is used.

    The rows are cells, each with a pooling window that is finished as a whole.
    """

    cells: int
    depth: int
    window: int = 0
    dot: bool = False
    paired: bool = False  # in the outer form, each value of the operands is a `halves.pair` of two terms


def product(k: Kernel, a: Array, b: Array, finish: Finish, axes: Axes) -> None:
    """Emit the product. `a` has the axes (cells, window, depth) and `b` has (depth, columns).

    Threads share the tiles, so if `finish` adds two to one place, call this inside a divided loop.
    """
    cells, columns = a.shape[: axes.cells], b.shape[axes.depth :]
    window = list(itertools.product(*map(range, a.shape[axes.cells : axes.cells + axes.window])))
    height, width = tile_shape(math.prod(cells), len(window), columns[-1], axes.dot, k.target)
    if (
        axes.dot
        and _bytes(b) > RESIDENT_BYTES
        and k.target.accumulators // (math.prod(cells) * len(window)) == 2
    ):
        height, width = math.prod(cells), min(2, columns[-1])  # b's first pass is its only one

    # The processor does not foresee a walk down a large matrix whose rows lie far apart.
    fetches = axes.depth == 1 and _bytes(b) > RESIDENT_BYTES and b.strides[0] > 4 * CACHE_LINE
    fetches &= b.shape[0] > 4 * AHEAD

    def row_tiles() -> Iterator[list[list[Index]]]:
        for start, count in k.divided_tiles(math.prod(cells), height):
            run = count if len(cells) == 1 else math.gcd(height, cells[-1])  # these never cross a row's end
            starts = (unravel(start + first, cells) for first in range(0, count, run))
            yield [[*index[:-1], index[-1] + step] for index in starts for step in range(run)]

    def column_tiles() -> Iterator[tuple[list[Index], int]]:
        with k.divided_loops(columns[:-1]) as index:
            for start, count in k.divided_tiles(columns[-1], width):
                yield [*index, start], count

    def tile(places: list[list[Index]], column: list[Index], count: int) -> None:
        starts = [a.at(*place) for place in places]
        rows = [
            start.at(*[0] * axes.cells, *spot).trailing(axes.depth) for start in starts for spot in window
        ]
        panel = b.at(*[0] * axes.depth, *column)
        sums = (
            _dot(k, rows, panel, count) if axes.dot else _outer(k, rows, panel, count, axes.paired, fetches)
        )
        for number, place in enumerate(places):
            own = sums[number * len(window) : (number + 1) * len(window)]
            offset = 0
            for vectors in zip(*own, strict=True):
                finish(list(vectors), [*place, *column[:-1], column[-1] + offset])
                offset += vectors[0].lanes

    down, across = -(-math.prod(cells) // height), (*columns[:-1], -(-columns[-1] // width))
    if _bytes(b) <= max(RESIDENT_BYTES, _bytes(a)) and not axes.dot:
        with k.stage(down, *across):
            for places in row_tiles():
                for column, count in column_tiles():
                    tile(places, column, count)
    elif len(columns) == 2 and not axes.dot and _bytes(b) <= columns[0] * SMALL_PANEL:  # a panel at a time
        with k.stage(*columns[:-1], down), k.divided_loops(columns[:-1]) as index:
            for places in row_tiles():
                for start, count in k.tiles(columns[-1], width):
                    tile(places, [*index, start], count)
    else:  # go through b once
        with k.stage(*across, down):
            for column, count in column_tiles():
                for places in row_tiles():
                    tile(places, column, count)


def tile_shape(cells: int, window: int, columns: int, dot: bool, target: Target) -> tuple[int, int]:
    """The cells and columns of the tile that takes the fewest cycles, ragged edges included."""
    unit = 1 if dot else target.lanes
    vectors = -(-columns // unit)

    def cycles(shape: tuple[int, int]) -> float:
        return sum(
            times * more * _tile_cycles(rows * window, wide, dot)
            for rows, times in _pieces(cells, shape[0])
            for wide, more in _pieces(vectors, shape[1])
        )

    shapes = [
        (height, wide)
        for wide in range(1, min(vectors, 6, target.lanes) + 1)
        for height in range(1, min(cells, 12) + 1)
        if height * window * wide <= target.accumulators and (height * window + 1) * wide < target.registers
    ]
    height, wide = min(shapes, key=cycles)
    return height, wide * unit


def _tile_cycles(rows: int, wide: int, dot: bool) -> float:
    """Half cycles for one term. The operand that passes through the first-level cache counts twice."""
    loads = 2 * rows + wide if dot else rows + 2 * wide
    return max(8, rows * wide + loads / 8, loads)


def _pieces(extent: int, size: int) -> list[tuple[int, int]]:
    return [(size, extent // size), (extent % size, int(extent % size > 0))]


def _outer(k: Kernel, rows: list[Array], panel: Array, columns: int, paired: bool, fetches: bool) -> Tile:
    """Emit one tile in the outer form."""
    multiply_add = halves.multiply_add if paired else k.fma
    spans = [(start, min(k.target.lanes, columns - start)) for start in range(0, columns, k.target.lanes)]
    sums = [[k.variable(0.0, lanes) for _, lanes in spans] for _ in rows]
    shape = rows[0].shape
    unrolled = 2 if shape[-1] % 2 == 0 and shape[-1] >= UNROLLED_FROM else 1
    blocked = Sums(k, list(itertools.chain(*sums)), math.prod(shape) // unrolled, PRODUCT_BLOCK // unrolled)
    terms = ([*at[:-1], at[-1] + i] for at, count in blocked.tiles(shape, unrolled) for i in range(count))
    for depth in terms:
        line = panel.at(*depth)
        vectors = [line.shifted(start * line.strides[-1]).load(lanes=lanes) for start, lanes in spans]
        if fetches:
            prefetch(line, columns)
        offset = rows[0].offset(depth)
        for row, totals in zip(rows, sums, strict=True):
            factor = k.value(row.shifted(offset).load(), lanes=spans[0][1])
            for vector, total in zip(vectors, totals, strict=True):
                total.set(multiply_add(k.resize(factor, vector.lanes), vector, total.get()))
    results = iter(blocked.results())
    return [[next(results) for _ in spans] for _ in rows]


def prefetch(row: Array, columns: int, ahead: int = AHEAD) -> None:
    """Start to fetch these columns of the row that lies so many rows `ahead`."""
    for start in range(0, columns, CACHE_LINE):
        row.shifted(ahead * row.strides[0] + start).prefetch()


def _dot(k: Kernel, rows: list[Array], panel: Array, columns: int) -> Tile:
    """Emit one tile in the dot form."""
    width, depth = k.target.lanes, rows[0].shape
    sums = [[k.variable(0.0, width) for _ in range(columns)] for _ in rows]
    lines = replace(panel, shape=depth, strides=panel.strides[: len(depth)])
    terms = math.prod(depth[:-1]) * -(-depth[-1] // width)
    blocked = Sums(k, list(itertools.chain(*sums)), terms, PRODUCT_BLOCK)
    for index, lanes in blocked.tiles(depth, width):
        line, offset = lines.at(*index), rows[0].offset(index)
        vectors = [line.shifted(j * panel.strides[-1]).load(lanes=lanes, width=width) for j in range(columns)]
        for row, totals in zip(rows, sums, strict=True):
            factor = row.shifted(offset).load(lanes=lanes, width=width)
            for vector, total in zip(vectors, totals, strict=True):
                total.set(k.fma(factor, vector, total.get()))
    folded = _fold(k, blocked.results())
    firsts = (divmod(row * columns, width) for row in range(len(rows)))
    return [
        [k.shuffle(folded[which], range(lane, lane + columns), folded[min(which + 1, len(folded) - 1)])]
        for which, lane in firsts
    ]


def _fold(k: Kernel, vectors: list[Value]) -> list[Value]:
    """The sum of each vector's lanes, packed in order into as few vectors as will hold them."""
    lanes = vectors[0].lanes
    evens, odds = range(0, 2 * lanes, 2), range(1, 2 * lanes, 2)
    for _ in range(lanes.bit_length() - 1):
        pairs = itertools.zip_longest(vectors[::2], vectors[1::2])
        vectors = [k.shuffle(a, evens, b) + k.shuffle(a, odds, b) for a, b in pairs]
    return vectors


def moved(finish: Finish, rows: Index, columns: Index) -> Finish:
    """`finish` for a block of a matrix that starts at this row and column."""
    return lambda sums, index: finish(sums, [index[0] + rows, index[1] + columns])


def adding_to(totals: Array) -> Finish:
    """A `Finish` that adds a product to `totals`."""
    return lambda sums, index: totals.store(totals.load(*index, lanes=sums[0].lanes) + sums[0], *index)


def cleared(k: Kernel, matrix: Array) -> Array:
    """`matrix`, filled with zeros."""
    with k.loop(matrix.shape[0]) as row:
        for start, lanes in k.tiles(matrix.shape[1], k.target.lanes):
            matrix.store(k.value(0.0, lanes=lanes), row, start)
    return matrix


def part(matrix: Array, top: Index, left: Index, rows: int, columns: int) -> Array:
    """The block of a matrix with this corner and size."""
    return replace(matrix.at(top, left), shape=(rows, columns))


def swapped(matrix: Array) -> Array:
    """The transposed view of a matrix."""
    return replace(matrix, shape=matrix.shape[::-1], strides=matrix.strides[::-1])


def unravel(flat: Index, shape: Sequence[int]) -> list[Index]:
    """Convert a flat index to one for each axis of `shape`."""
    index = []
    for extent in reversed(shape[1:]):
        index.append(flat % extent)
        flat = flat // extent
    return [flat, *reversed(index)]


def _bytes(array: Array) -> int:
    return 4 * (
        1 + sum((extent - 1) * stride for extent, stride in zip(array.shape, array.strides, strict=True))
    )
