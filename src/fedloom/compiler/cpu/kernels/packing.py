"""Products of large matrices, in blocks that are first copied into dense scratch memory.

A tile then reads the right factor in order from the second-level cache, and its own rows from the first.
Where they lie, rows that are a multiple of 1 KB apart share a few sets of the cache and push each other out.
"""

import math
from collections.abc import Callable
from dataclasses import replace

from fedloom.compiler.cpu.kernels import transpose
from fedloom.compiler.cpu.kernels.emit import Array, Kernel
from fedloom.compiler.cpu.kernels.product import (
    CACHE_LINE,
    Axes,
    Finish,
    adding_to,
    cleared,
    moved,
    part,
    prefetch,
    product,
    swapped,
)
from fedloom.compiler.cpu.kernels.summation import PRODUCT_BLOCK

Multiply = Callable[[Kernel, Array, Array, Finish], None]
COLLIDING = 256  # a stride, in values
FEWEST = 96  # rows, columns and terms of a product that repay the copies
FEWEST_IF_COLLIDING = 12
MAX_DEPTH = 1 << 13  # up to here, no chain of additions is longer than in `Sums`
FEWEST_ROWS, MOST_ROWS, COLUMNS = 128, 320, 128  # of a block
BLOCKS = 4  # at least, for threads to share, unless they would have too few rows
AHEAD = 8  # rows by which a prefetch leads their copy


def matrix_product(k: Kernel, a: Array, b: Array, finish: Finish) -> None:
    """Emit a[row, depth] · b[depth, column], whose columns are dense. It is packed if that pays."""
    (rows, depth), columns = a.shape, b.shape[1]
    pays = min(rows, depth) >= _fewest(b.strides[0]) and columns >= _fewest(a.strides[1])
    if pays and depth <= MAX_DEPTH:
        height = min(MOST_ROWS, max(FEWEST_ROWS, rows * math.ceil(columns / COLUMNS) // BLOCKS))
        in_blocks(k, a, b, finish, _multiply, (height, PRODUCT_BLOCK, COLUMNS))
    else:
        product(k, a, b, finish, Axes(1, 1))


def _fewest(stride: int) -> int:
    """How many uses repay the copy of a factor whose terms lie so far apart."""
    return FEWEST_IF_COLLIDING if stride and not stride % COLLIDING else FEWEST


def in_blocks(
    k: Kernel,
    a: Array,
    b: Array,
    finish: Finish,
    multiply: Multiply,
    block: tuple[int, int, int],
    transposed: bool = False,
) -> None:
    """Emit a product by `multiply`, which gets blocks of about so many rows, terms and columns.

    With `transposed`, `finish` gets [column, row].
    """
    (rows, depth), columns = a.shape, b.shape[1]
    height, width = even(rows, block[0], CACHE_LINE), even(columns, block[2], CACHE_LINE)
    with k.stage(-(-rows // height), -(-columns // width)):
        for top, down in k.divided_tiles(rows, height):
            for left, across in k.divided_tiles(columns, width):
                factors = part(a, top, 0, down, depth), part(b, 0, left, depth, across)
                if depth <= block[1] and not transposed:
                    multiply(k, *factors, moved(finish, top, left))
                    continue
                sums = cleared(k, k.scratch(down, across))
                add_up(k, *factors, sums, multiply, block[1])
                if transposed:
                    turned = k.scratch(across, down)
                    transpose.copy(k, swapped(sums), turned)
                    _finish_all(k, turned, moved(finish, left, top))
                else:
                    _finish_all(k, sums, moved(finish, top, left))


def add_up(k: Kernel, a: Array, b: Array, sums: Array, multiply: Multiply, terms: int) -> None:
    """Add the product of `a` and `b` to `sums`, so many `terms` at a time."""
    (rows, depth), columns = a.shape, b.shape[1]
    for start, count in k.tiles(depth, terms):
        factors = part(a, 0, start, rows, count), part(b, start, 0, count, columns)
        multiply(k, *factors, adding_to(sums))


def even(extent: int, most: int, unit: int) -> int:
    """The size, in whole `unit`s, of the fewest tiles of about `most` that cover `extent`."""
    return unit * math.ceil(extent / math.ceil(extent / most) / unit)


def dense_copy(k: Kernel, matrix: Array) -> Array:
    """A copy of a matrix whose rows are dense. They lie an odd number of cache lines apart."""
    (rows, columns), lanes = matrix.shape, k.target.lanes
    copy = k.scratch(rows, (-(-columns // CACHE_LINE) | 1) * CACHE_LINE)
    with k.loop(rows) as row:
        for first, size in k.tiles(columns, CACHE_LINE):
            prefetch(matrix.at(row, first), size, AHEAD)
            for start in range(0, size, lanes):
                values = matrix.load(row, first + start, lanes=min(lanes, size - start))
                copy.store(values, row, first + start)
    return replace(copy, shape=matrix.shape)


def _finish_all(k: Kernel, sums: Array, finish: Finish) -> None:
    with k.loop(sums.shape[0]) as row:
        for start, lanes in k.tiles(sums.shape[1], k.target.lanes):
            finish([sums.load(row, start, lanes=lanes)], [row, start])


def _multiply(k: Kernel, a: Array, b: Array, finish: Finish) -> None:
    if a.strides[0] == 1:
        a = swapped(dense_copy(k, swapped(a)))
    product(k, a, dense_copy(k, b), finish, Axes(1, 1))
