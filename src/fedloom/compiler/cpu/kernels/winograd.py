"""A 2×2 block of a convolution's output in half the multiplications, by Winograd's minimal filtering.

A filter is cut into pieces of three taps, F(2,3), and two, F(2,2). Their transforms only add, subtract and
halve, so the result is as accurate as the direct sum, and equal inputs still tie exactly. Larger transforms
would be faster, but round several times worse.

With a `step`, a pixel is a *line* of a volume, (column, channel), and `step` is its channels. The filter's
channels are then (tap, channel), and slide along the line.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

from fedloom.compiler.cpu.kernels import packing
from fedloom.compiler.cpu.kernels.emit import Array, Index, Kernel, Value, dense
from fedloom.compiler.cpu.kernels.product import (
    RESIDENT_BYTES,
    Axes,
    Finish,
    adding_to,
    product,
    swapped,
    unravel,
)

Row = dict[int, float]  # position -> coefficient
# One multiplication: what it takes from the input, what from the filter, and what it gives to the outputs.
Term = tuple[Row, Row, Row]
PIECES: dict[int, list[Term]] = {
    1: [({0: 1}, {0: 1}, {0: 1}), ({1: 1}, {0: 1}, {1: 1})],
    2: [
        ({0: 1, 1: -1}, {0: 1}, {0: 1}),
        ({1: 1}, {0: 1, 1: 1}, {0: 1, 1: 1}),
        ({2: 1, 1: -1}, {1: 1}, {1: 1}),
    ],
    3: [
        ({0: 1, 2: -1}, {0: 1}, {0: 1}),
        ({1: 1, 2: 1}, {0: 0.5, 2: 0.5, 1: 0.5}, {0: 1, 1: 1}),
        ({2: 1, 1: -1}, {0: 0.5, 2: 0.5, 1: -0.5}, {0: 1, 1: -1}),
        ({3: 1, 1: -1}, {2: 1}, {1: 1}),
    ],
}
BLOCK = 12  # cells transformed at once, or a multiple
BLOCK_BYTES = 32 << 10  # a narrow layer's block stays in the first-level cache
WIDE_BLOCK = 24, 96  # the fewest and most cells in a block of a wide layer
GRADIENT_BLOCK = 64  # cells whose share of a filter's gradient is summed in registers
RUN = 32  # such blocks that are added up apart, so that a long sum stays accurate


def terms(taps: int) -> list[Term]:
    """The multiplications along one axis of a filter with this many taps."""
    found: list[Term] = []
    for first in range(0, taps, 3):
        for inputs, weights, outputs in PIECES[min(3, taps - first)]:
            moved = [{first + place: factor for place, factor in row.items()} for row in (inputs, weights)]
            found.append((moved[0], moved[1], outputs))
    return found


def count(taps: Sequence[int]) -> int:
    """Multiplications per block and pair of channels. The direct sum takes 4 × the taps."""
    return math.prod(len(terms(side)) for side in taps)


def mix(row: Row, values: Sequence[Value] | dict[int, Value]) -> Value:
    """The sum of the `values`, each times its coefficient in `row`."""
    (first, scale), *rest = row.items()
    total = values[first]
    for place, factor in rest:
        value = values[place] if abs(factor) == abs(scale) else values[place] * abs(factor / scale)
        total = total + value if factor * scale > 0 else total - value
    return total if scale == 1 else total * scale


def _spread(source: Array, taps: Sequence[int], side: int, out: Array, lanes: int) -> None:
    """Transform source[row, column, lanes] along both axes, into out[term, lanes]."""
    for i, term in enumerate(terms(taps[0])):
        _spread_row(source, term[side], taps[1], side, out.at(i * len(terms(taps[1]))), lanes)


def _spread_row(source: Array, row: Row, taps: int, side: int, out: Array, lanes: int) -> None:
    """One row of the terms of `_spread`."""
    line = [mix(row, {r: source.load(r, c, lanes=lanes) for r in row}) for c in range(source.shape[1])]
    for j, term in enumerate(terms(taps)):
        out.store(mix(term[side], line), j)


def prepare(k: Kernel, weight: Array, out: Array) -> None:
    """Transform the filters: weight[tap row, tap column, in, out] -> out[term, in, out]."""
    with k.divided(weight.shape[2]) as channel:
        for start, lanes in k.tiles(weight.shape[3], k.target.lanes):
            _spread(weight.at(0, 0, channel, start), weight.shape[:2], 1, out.at(0, channel, start), lanes)


def slides(line: int, inputs: int, step: int) -> int:
    """The positions of a filter with so many `inputs` on a line of this length. Without a `step`, one."""
    return (line - inputs) // (step or 1) + 1


def blocks(k: Kernel, tiles: Array, prepared: Array, finish: Finish, step: int = 0) -> None:
    """Emit the convolution, block by block. tiles[image, row, column, taps + 1, taps + 1, in] are its inputs.

    `finish` gets a block's four outputs, row by row, and the index (image, row, column, out).
    """
    cells, taps = tiles.shape[:3], [side - 1 for side in tiles.shape[3:5]]
    many, inputs, outputs = prepared.shape
    line = tiles.shape[5]
    places = slides(line, inputs, step)
    fewest = math.ceil(BLOCK / places)
    block = fewest * max(1, BLOCK_BYTES // (4 * many * (line + places * outputs) * fewest))
    wide = 4 * many * inputs * outputs > 2 * RESIDENT_BYTES  # each block then reads the filters from afar
    if wide and not step:
        fewest, most = WIDE_BLOCK
        block = packing.even(math.prod(cells), max(fewest, min(most, math.prod(cells) // 4)), 2)
    for first, size in k.divided_tiles(math.prod(cells), block):
        spread, sums = by_term(k, many, size, line), by_term(k, many, size, places, outputs)
        with k.loop(size) as cell:
            _spread_tile(tiles.at(*unravel(cell + first, cells)), taps, 0, spread.at(0, cell))
        with k.loop(many) as term:
            filters = prepared.at(term).trailing(2)
            if step:
                left = replace(spread.at(term), shape=(size, places, inputs), strides=(line, step, 1))
                product(k, left, filters, functools.partial(keep, sums.at(term)), Axes(cells=2, depth=1))
            else:
                flat = replace(sums.at(term), strides=(0, outputs, 1))
                packing.matrix_product(k, spread.at(term).trailing(2), filters, functools.partial(keep, flat))
        with k.loop(size) as cell:
            index = unravel(cell + first, cells)
            for start, lanes in k.tiles(places * outputs, k.target.lanes):
                finish(_collect(sums.at(0, cell, 0, start), taps, lanes), [*index, start])


def _spread_tile(tiles: Array, taps: Sequence[int], side: int, out: Array) -> None:
    """Transform all channels of the first of `tiles`, into out[term, cell, channel]."""
    for start, lanes in tiles.k.tiles(tiles.shape[5], tiles.k.target.lanes):
        _spread(tiles.trailing(3).at(0, 0, start), taps, side, out.at(0, 0, start), lanes)


def filter_gradient(k: Kernel, tiles: Array, grads: Array, out: Array, step: int = 0) -> None:
    """The gradient of the filters, out[tap row, tap column, in, out], by the transposed transforms.

    `tiles` are as for `blocks`, and grads[image, row, column, 2, 2, out] are the gradients of their outputs.
    """
    cells, (*taps, inputs, outputs) = tiles.shape[:3], out.shape
    down, width, lanes_at_once = terms(taps[0]), len(terms(taps[1])), k.target.lanes
    line = tiles.shape[5]
    places = slides(line, inputs, step)
    at_once = math.ceil(GRADIENT_BLOCK / places)
    many, runs = count(taps), -(-math.prod(cells) // (RUN * at_once))
    whole, rest = divmod(math.prod(cells), at_once)
    sums = by_term(k, runs * many, inputs, outputs)

    def add_block(run: Index, first: Index, size: int) -> None:
        with k.divided(len(down)) as row:
            spread, spread_grads = (by_term(k, width, size, each.shape[5]) for each in (tiles, grads))
            for number, term in enumerate(down):
                with k.builder.if_then(k.value(row).eq(number).ir), k.loop(size) as cell:
                    index = unravel(cell + first, cells)
                    for source, side, into in ((tiles, 0, spread), (grads, 2, spread_grads)):
                        tile = source.at(*index).trailing(3)
                        for start, lanes in k.tiles(tile.shape[2], lanes_at_once):
                            ends = tile.at(0, 0, start), into.at(0, cell, start)
                            _spread_row(ends[0], term[side], taps[1], side, ends[1], lanes)
            with k.loop(width) as column:
                own = adding_to(sums.at(run * many + row * width + column).trailing(2))
                left, right = (each.at(column).trailing(2) for each in (spread, spread_grads))
                if step:
                    left = replace(left, shape=(inputs, size, places), strides=(1, line, step))
                    right = replace(
                        right, shape=(size, places, outputs), strides=(places * outputs, outputs, 1)
                    )
                    product(k, left, right, own, Axes(cells=1, depth=2))
                else:
                    packing.matrix_product(k, swapped(left), right, own)

    with k.stage(runs, len(down)), k.divided(runs) as run:
        with k.divided(len(down)) as row, k.loops((width, inputs)) as (column, channel):
            for start, lanes in k.tiles(outputs, lanes_at_once):
                sums.store(k.value(0.0, lanes=lanes), run * many + row * width + column, channel, start)
        with k.loop(k.intrinsic("smin", k.value(run + 1) * RUN, whole), run * RUN) as block:
            add_block(run, block * at_once, at_once)
        if rest:
            with k.builder.if_then(k.value(run).eq(runs - 1).ir):
                add_block(run, whole * at_once, rest)
    with k.divided(inputs) as channel:
        for start, lanes in k.tiles(outputs, lanes_at_once):
            total = sums.at(0, channel, start)
            with k.loop(runs, 1) as later, k.loop(many) as each:
                total.store(
                    total.load(each, lanes=lanes) + total.load(later * many + each, lanes=lanes), each
                )
            for place, value in enumerate(_collect(total, taps, lanes, side=1)):
                out.store(value, *divmod(place, taps[1]), channel, start)


def short_filter_gradient(k: Kernel, tiles: Array, grads: Array, finish: Finish) -> None:
    """Like `filter_gradient`, for so few blocks that all are transformed first.

    A few filters at a time are then summed and finished, with the index (out, tap row, tap column, in).
    """
    cells, taps = tiles.shape[:3], [side - 1 for side in tiles.shape[3:5]]
    many, size, inputs, outputs = count(taps), math.prod(cells), tiles.shape[5], grads.shape[5]
    # A gap after each block keeps them out of one set of the cache.
    spread, spread_grads = (by_term(k, many, size, channels + 16) for channels in (inputs, outputs))
    with k.divided(size) as cell:
        for source, side, into in ((tiles, 0, spread), (grads, 2, spread_grads)):
            _spread_tile(source.at(*unravel(cell, cells)), taps, side, into.at(0, cell))
    for first, filters in k.divided_tiles(outputs, 2 * BLOCK):
        sums = by_term(k, many, filters, inputs)
        with k.loop(many) as term:
            left = replace(spread_grads.at(term, 0, first), shape=(filters, size), strides=(1, outputs + 16))
            right = replace(spread.at(term).trailing(2), shape=(size, inputs))
            product(k, left, right, functools.partial(keep, sums.at(term)), Axes(cells=1, depth=1))
        with k.loop(filters) as row:
            for start, lanes in k.tiles(inputs, k.target.lanes):
                for place, value in enumerate(_collect(sums.at(0, row, start), taps, lanes, side=1)):
                    finish([value], [first + row, *divmod(place, taps[1]), start])


def by_term(k: Kernel, many: int, *shape: int) -> Array:
    """Scratch memory for an array per term. A gap after each keeps them out of one set of the cache."""
    memory = k.scratch(many, math.prod(shape) + 16)
    return replace(memory, shape=(many, *shape), strides=(memory.strides[0], *dense(shape)))


def keep(sums: Array, values: list[Value], index: list[Index]) -> None:
    """A `Finish` that stores a product as the first term of `sums`."""
    sums.store(values[0], 0, *index)


def _collect(sums: Array, taps: Sequence[int], lanes: int, side: int = 2) -> list[Value]:
    """The output transform: a block's four outputs from the sums of its terms. With `side` 1, the taps."""
    down, across = (
        [
            {i: term[side][out] for i, term in enumerate(terms(length)) if out in term[side]}
            for out in range(length if side == 1 else 2)
        ]
        for length in taps
    )
    width = len(terms(taps[1]))
    lines = []
    for i in range(len(terms(taps[0]))):
        line = [sums.load(i * width + j, lanes=lanes) for j in range(width)]
        lines.append([mix(column, line) for column in across])
    return [mix(row, [line[out] for line in lines]) for row in down for out in range(len(across))]
