"""A product with a small result and a long sum over several axes, such as a strided convolution's gradient.

`product` would read both factors from afar for each tile. Here all tiles use a block of terms while it is in
the first-level cache. The blocks are dealt into runs, which are summed apart, and which threads share.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from fedloom.compiler.cpu.kernels.emit import Array, Index, Kernel
from fedloom.compiler.cpu.kernels.product import Axes, Finish, adding_to, cleared, product, unravel
from fedloom.compiler.cpu.kernels.summation import PRODUCT_BLOCK, REDUCTION_BLOCK, Sums

TERMS = 32  # in a block, at least
RUNS = 8  # unless that makes one longer than a `PRODUCT_BLOCK` of blocks
MOST_SUMS = 1 << 21  # of all runs


def pays(depth: Sequence[int], results: int) -> bool:
    """Whether a product over these axes gains by `deep`."""
    terms = math.prod(depth)
    return len(depth) > 1 and terms >= 2 * RUNS * TERMS and _runs(terms // TERMS) * results <= MOST_SUMS


def _runs(blocks: int) -> int:
    return max(min(RUNS, blocks), -(-blocks // PRODUCT_BLOCK))


def deep(k: Kernel, a: Array, b: Array, finish: Finish, axes: Axes) -> None:
    """Emit the product of a[cells, depth] and b[depth, columns], in the outer form."""
    cells, depth, columns = a.shape[: axes.cells], b.shape[: axes.depth], b.shape[axes.depth :]
    # A block has `size` places of the axis `cut`, and the whole of all later axes.
    cut = max(axis for axis in range(len(depth)) if math.prod(depth[axis:]) >= TERMS)
    inner = depth[cut + 1 :]
    size = next(n for n in range(-(-TERMS // math.prod(inner)), depth[cut] + 1) if depth[cut] % n == 0)
    grid = (*depth[:cut], depth[cut] // size)
    blocks = math.prod(grid)
    length = -(-blocks // _runs(blocks))
    sums = k.scratch(-(-blocks // length), *cells, *columns)
    left_strides = a.strides[: axes.cells] + a.strides[axes.cells + cut :]
    with k.divided(sums.shape[0]) as run:
        cleared(k, replace(sums.at(run), shape=(1, sums.strides[0]), strides=(0, 1)))
        add = adding_to(sums.at(run).trailing(len(sums.shape) - 1))
        with k.loop(k.intrinsic("smin", k.value(run + 1) * length, blocks), run * length) as block:
            *before, number = unravel(block, grid)
            corner: list[Index] = [*before, number * size]
            left = replace(
                a.at(*[0] * axes.cells, *corner), shape=(*cells, size, *inner), strides=left_strides
            )
            right = replace(b.at(*corner), shape=(size, *inner, *columns), strides=b.strides[cut:])
            product(k, left, right, add, replace(axes, depth=axes.depth - cut))
    _join_runs(k, sums, finish)


def _join_runs(k: Kernel, sums: Array, finish: Finish) -> None:
    runs, *outer, last = sums.shape
    with k.stage(*outer, -(-last // k.target.lanes)), k.divided_loops(outer) as index:
        for start, lanes in k.divided_tiles(last, k.target.lanes):
            total = k.variable(0.0, lanes)
            blocked = Sums(k, [total], runs, REDUCTION_BLOCK)
            for (run,), _ in blocked.tiles((runs,)):
                total.set(total.get() + sums.load(run, *index, start, lanes=lanes))
            finish(blocked.results(), [*index, start])
