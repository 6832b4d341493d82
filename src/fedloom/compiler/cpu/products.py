"""Lowering rules for matrix products, and the choice of kernel and layout for any product.

The axes of a product are *cells* (the result's rows), *depth* (those that are summed over) and *columns*.
"""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from fedloom.compiler.cpu import bfloat16
from fedloom.compiler.cpu.builder import Builder, rule
from fedloom.compiler.cpu.kernels import deep, packing, sparse, streaming
from fedloom.compiler.cpu.kernels.bits import WORD
from fedloom.compiler.cpu.kernels.emit import Array, Kernel
from fedloom.compiler.cpu.kernels.product import RESIDENT_BYTES, Axes, Finish, product
from fedloom.compiler.cpu.operations import Product
from fedloom.compiler.cpu.pointwise import formula
from fedloom.compiler.cpu.values import Expression, Unsupported, View, fresh, merged, regroup
from fedloom.compiler.cpu.zeros import half_zeros

aten = torch.ops.aten
PANEL = 64  # columns of a large matrix that are stored together when it is repacked
LARGEST_CACHED = 8 << 20  # bytes of a matrix that may stay in the last-level cache
FEWEST_TO_SKIP = 8  # rows and terms of a product that repay the search for its zeros


def arrange(
    b: Builder, left: View, right: View, depth: int, window: int = 0
) -> tuple[View, View, Axes, float]:
    """Merge the operands' axes for the kernel, and repack `right` if that pays.

    Also returns the estimated cycles.
    """
    left, right, axes, cycles, repack = _plan(b, left, right, depth, window)
    if repack:
        return arrange(b, left, _repacked(b, right, axes), axes.depth, window)
    return left, right, axes, cycles


def _repacked(b: Builder, right: View, axes: Axes) -> View:
    """A copy with dense columns. A large one is cut into panels, so that a tile reads memory in order."""
    last = len(right.shape) - 1
    if axes.window or right.shape[-1] % PANEL or not _is_large(right):
        return b.stored(right, range(last + 1))
    panels = right.apply(lambda tensor: tensor.unflatten(-1, (-1, PANEL)))
    return b.stored(panels, (last, *range(last), last + 1))


def _paired_columns(b: Builder, right: View, axes: Axes) -> View:
    """A copy whose rows are paired, in panels if it can be cut so."""
    if not axes.window and right.shape[-1] > PANEL and not right.shape[-1] % PANEL:
        right = right.apply(lambda tensor: tensor.unflatten(-1, (-1, PANEL)))
    depth, last = axes.depth, len(right.shape) - 1
    return bfloat16.paired(b, right, depth - 1, (*range(depth, last), *range(depth), last))


def _is_large(matrix: View) -> bool:
    return 4 * matrix.footprint > 2 * RESIDENT_BYTES


def _plan(
    b: Builder, left: View, right: View, depth: int, window: int
) -> tuple[View, View, Axes, float, bool]:
    """Choose the kernel's form.

    Returns the merged operands, their axes, the cycles, and whether to repack `right`.
    """
    first = len(left.shape) - depth
    cells = merged(left.shape, [left.strides], range(first - window))
    depths = merged(right.shape, [left.strides[first:], right.strides], range(depth))
    columns = merged(right.shape, [right.strides], range(depth, len(right.shape)))
    spots = [[axis] for axis in range(first - window, first)]
    left = regroup(left, [*cells, *spots, *([first + axis for axis in run] for run in depths)])
    right = regroup(right, [*depths, *columns])
    axes = Axes(len(cells), len(depths), window)
    lanes = b.target.lanes
    rows = math.prod(left.shape[: -axes.depth])
    size = math.prod(right.shape)

    def cycles(run: int) -> float:
        return rows * size / run * math.ceil(run / lanes) / 2

    repack = right.strides[-1] != 1 and right.shape[-1] > 1
    in_blocks = right.strides[axes.depth - 1] == 1 and not any(side % lanes for side in right.shape[-2:])
    per_value = 0.05 if right.storage.steady else 0.5 if in_blocks else 1.5  # see `transpose`
    outer = cycles(right.shape[-1]) + repack * size * per_value
    if left.strides[-1] == right.strides[axes.depth - 1] == 1:
        dot = cycles(left.shape[-1]) + 2 * rows * math.prod(right.shape[axes.depth :])
        if 4 * left.footprint > RESIDENT_BYTES // 2 and not rows % lanes:
            dot *= 1.4  # each tile reads `left` from afar; the outer form would have no ragged edge
        if dot < outer:
            return left, right, replace(axes, dot=True), dot, False
    return left, right, axes, outer, repack


def multiply(
    b: Builder, left: View, right: View, depth: int, window: int = 0, bias: View | None = None
) -> tuple[View, View]:
    """Add the product Σ left[cells, window, depth] · right[depth, columns], as [cells, columns].

    `depth` and `window` count axes. With a window, it adds `bias` and returns each window's maximum and that
    maximum's index. Without one, the transposed product is computed if it is cheaper.
    """
    if left.dtype != torch.float32:
        raise Unsupported
    cells, columns = left.shape[: len(left.shape) - depth - window], right.shape[depth:]
    if not window:
        transposed = _rotate(right, depth), _rotate(left, len(cells))
        if (
            _plan(b, *transposed, depth, 0)[3] + math.prod((*cells, *columns))
            < _plan(b, left, right, depth, 0)[3]
        ):
            out, place = _multiply(b, *transposed, depth, 0, (*columns, *cells))
            return _rotate(out, len(columns)), place
    return _multiply(b, left, right, depth, window, (*cells, *columns), bias)


def _multiply(
    b: Builder,
    left: View,
    right: View,
    depth: int,
    window: int,
    shape: Sequence[int],
    bias: View | None = None,
) -> tuple[View, View]:
    left, right, axes, _ = arrange(b, left, right, depth, window)
    if not axes.dot and bfloat16.pairs_pay(b, left, math.prod(left.shape[: -axes.depth]), right.shape[-1]):
        left, right = bfloat16.paired_rows(b, left), _paired_columns(b, right, axes)
        axes = replace(axes, paired=True)
    space = (*left.shape[: axes.cells], *right.shape[axes.depth :])
    few_rows = left.shape[0] <= streaming.MAX_ROWS and left.shape[-1] <= packing.MAX_DEPTH
    streams = axes == Axes(1, 1) and len(space) == 2 and space[1] > PANEL and few_rows and _is_large(right)
    kernel = streaming.streamed if streams else _tiled(left, right, axes)
    return add_product(b, left, right, kernel, space, shape, bias)


def _tiled(left: View, right: View, axes: Axes) -> Any:
    """The kernel for a product in tiles."""
    if axes == Axes(1, 1) and len(right.shape) == 2:
        return packing.matrix_product
    results = math.prod((*left.shape[: axes.cells], *right.shape[axes.depth :]))
    plain = axes == Axes(axes.cells, axes.depth)
    if plain and left.strides[axes.cells - 1] == 1 and deep.pays(right.shape[: axes.depth], results):
        return functools.partial(deep.deep, axes=axes)
    return functools.partial(product, axes=axes)


def add_product(
    b: Builder,
    left: View,
    right: View,
    kernel: Any,
    space: Sequence[int],
    shape: Sequence[int],
    bias: View | None = None,
) -> tuple[View, View]:
    """Add a `Product` whose kernel indexes its results by `space`.

    Returns them and their indices in `shape`.
    """
    out, result, places, place = (fresh(space, dtype) for dtype in (torch.float32,) * 2 + (torch.uint8,) * 2)
    b.add(Product([(out, result), (places, place)], left, right, kernel, result.storage, place.storage, bias))
    return out.apply(lambda tensor: tensor.view(shape)), places.apply(lambda tensor: tensor.view(shape))


def _rotate(view: View, count: int) -> View:
    """Move the first `count` axes to the end."""
    return replace(
        view,
        shape=view.shape[count:] + view.shape[:count],
        strides=view.strides[count:] + view.strides[:count],
    )


@rule(aten.mm.default, aten.mv.default, aten.dot.default)
def _mm(b: Builder, node: Node, left: Expression, right: Expression) -> View:
    first, second = b.stored(left), b.stored(right)
    sparse_first, sparse_second = map(half_zeros, node.args[-2:])
    if sparse_first and _skipping_pays(b, first, second):
        return _skipping_zeros(b, first, second)
    turned = _rotate(second, 1), _rotate(first, 1)
    if sparse_second and _skipping_pays(b, *turned, transposed=True):
        return _skipping_zeros(b, *turned, transposed=True)
    return multiply(b, first, second, 1)[0]


def _skipping_pays(b: Builder, left: View, right: View, transposed: bool = False) -> bool:
    """Whether a product is large enough to gain by passing over the zeros of `left`."""
    if len(left.shape) != 2 or len(right.shape) != 2 or left.dtype != torch.float32 or 1 not in left.strides:
        return False
    (rows, depth), columns, lanes = left.shape, right.shape[1], b.target.lanes
    if bfloat16.pairs_pay(b, left, rows, columns):
        return False
    if transposed and depth <= WORD:
        return False
    transposes_each_step = right.strides[1] != 1 and not right.storage.steady
    if transposes_each_step and rows < sparse.ROWS:
        return False
    if rows <= streaming.MAX_ROWS and 4 * right.footprint > LARGEST_CACHED:  # reading it takes all the time
        return False
    wide = columns >= sparse.FEWEST_VECTORS * lanes
    return wide and min(rows, depth) >= FEWEST_TO_SKIP and depth <= packing.MAX_DEPTH


def _skipping_zeros(b: Builder, left: View, right: View, transposed: bool = False) -> View:
    """Add the product of a `left` that is half zeros with `right`, or its transpose."""
    right = right if right.strides[1] == 1 else b.stored(right, (0, 1))
    shape = (right.shape[1], left.shape[0]) if transposed else (left.shape[0], right.shape[1])
    kernel = functools.partial(sparse.product, transposed=transposed)
    if left.shape[0] <= streaming.MAX_ROWS and _is_large(right) and not transposed:
        kernel = functools.partial(streaming.streamed, skips_zeros=True)
    return add_product(b, left, right, kernel, shape, shape)[0]


@rule(aten.addmm.default)
def _addmm(
    b: Builder, node: Node, bias: Expression, left: Expression, right: Expression, **scales: float
) -> Expression:
    if any(scale != 1 for scale in scales.values()):
        raise Unsupported
    return formula(b, node, operator.add, _mm(b, node, left, right), bias)


@rule(aten.bmm.default)
def _bmm(b: Builder, node: Node, first: Expression, second: Expression) -> View:
    left, right = b.stored(first), b.stored(second)
    if not right.strides[0]:  # one matrix for all
        return multiply(b, left, right.apply(lambda tensor: tensor[0]), 1)[0]
    if left.dtype != torch.float32:
        raise Unsupported
    dot = left.strides[2] == right.strides[1] == 1 != right.strides[2] and left.shape[2] > 2 * b.target.lanes
    right = right if dot or right.strides[2] == 1 else b.stored(right, range(3))
    shape = (*left.shape[:2], right.shape[2])
    return add_product(b, left, right, functools.partial(_each, Axes(1, 1, dot=dot)), shape, shape)[0]


def _each(axes: Axes, k: Kernel, left: Array, right: Array, finish: Finish) -> None:
    with k.divided(left.shape[0]) as i:
        pair = (each.at(i).trailing(2) for each in (left, right))
        product(k, next(pair), next(pair), lambda sums, index: finish(sums, [i, *index]), axes)
