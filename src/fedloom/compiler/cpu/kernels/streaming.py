"""The product of a few rows with a large matrix, such as a linear layer's backward pass on a small batch.

`product` would walk down the matrix in narrow columns, which no prefetcher follows. Where the matrix's width
is a power of two, a column also falls into one set of each cache. Here the matrix is read along its rows, a
few at a time, and the sums wait in the first-level cache.
"""

import functools
from dataclasses import replace

from fedloom.compiler.cpu.kernels import packing, sparse
from fedloom.compiler.cpu.kernels.bits import WORD
from fedloom.compiler.cpu.kernels.emit import Array, Kernel
from fedloom.compiler.cpu.kernels.product import Axes, Finish, cleared, part, product

MAX_ROWS = 24  # their sums take half of a first-level cache
LINES = 8  # of the matrix at a time, which is as many as one set of any first-level cache holds
SLAB = 256  # columns at a time
RUNS, SHORTEST_RUN = 8, 128  # the depth is cut into runs, which are summed apart


def streamed(k: Kernel, a: Array, b: Array, finish: Finish, skips_zeros: bool = False) -> None:
    """Emit the product of a[row, depth] and b[depth, column], whose columns are dense.

    Threads share the matrix by its rows, as they do when they update it.
    """
    (rows, depth), columns = a.shape, b.shape[1]
    length = max(SHORTEST_RUN, -(-depth // (RUNS * LINES)) * LINES)
    runs, slabs = -(-depth // length), -(-columns // SLAB)
    multiply = sparse.multiply if skips_zeros else functools.partial(product, axes=Axes(1, 1))
    sums = k.scratch(runs, slabs, rows, SLAB)
    with k.stage(runs, slabs):
        for top, terms in k.divided_tiles(depth, length):
            for left, width in k.divided_tiles(columns, SLAB):
                own = replace(sums.at(top // length, left // SLAB).trailing(2), shape=(rows, width))
                factors = part(a, 0, top, rows, terms), part(b, top, left, terms, width)
                packing.add_up(k, *factors, cleared(k, own), multiply, WORD if skips_zeros else LINES)
    with k.divided(rows) as row:
        for start, lanes in k.tiles(columns, k.target.lanes):
            first, *rest = (
                sums.load(run, start // SLAB, row, start % SLAB, lanes=lanes) for run in range(runs)
            )
            finish([sum(rest, first)], [row, start])
