"""A convolution with 2×2 max-pooling by two levels of Winograd's transform, for four outputs of an axis.

The outer level is F(2,2) on the even and the odd taps. It leaves three filters of half the length, to which
`winograd` applies. Five taps then take 11 multiplications for four outputs, where one level takes 14 and the
direct sum 20, and the transforms still only add, subtract and halve.

An output's terms may hold one pixel beyond its taps, which cancels. Another output of the same pooling window
reads that pixel, so a NaN spreads no further than in PyTorch.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace

from fedloom.compiler.cpu.kernels import winograd
from fedloom.compiler.cpu.kernels.emit import Array, Index, Kernel, Value
from fedloom.compiler.cpu.kernels.product import Axes, Finish, product, unravel
from fedloom.compiler.cpu.kernels.winograd import by_term

Transform = Callable[[list[Value]], list[Value]]
BLOCK = 24  # the most tiles that share one pass over the transformed filters


def _halves(taps: int) -> list[list[winograd.Term]]:
    """The terms of the three shorter filters: the even taps plus the odd ones, the even, and the odd."""
    return [winograd.terms(length) for length in ((taps + 1) // 2, (taps + 1) // 2, taps // 2)]


def count(taps: int) -> int:
    """The multiplications for four outputs of one axis."""
    return sum(map(len, _halves(taps)))


def _spread(taps: int, side: int, phases: Sequence[list[Value]]) -> list[Value]:
    pairs = zip(_halves(taps), phases, strict=True)
    return [winograd.mix(term[side], phase) for terms, phase in pairs for term in terms]


def _of_pixels(pixels: list[Value]) -> list[Value]:
    """The terms of the pixels that four outputs read, which are three more than the taps."""
    even, odd = pixels[::2], pixels[1::2]
    steps = [[a - b for a, b in zip(each, odd, strict=False)] for each in (even, even[1:])]
    return _spread(len(pixels) - 3, 0, [odd, *steps])


def _of_filter(taps: list[Value]) -> list[Value]:
    even, odd = taps[::2], taps[1::2]
    both = [a + b for a, b in zip(even, odd, strict=False)] + even[len(odd) :]
    return _spread(len(taps), 1, [both, even, odd])


def _pair(terms: list[winograd.Term], sums: Sequence[Value]) -> list[Value]:
    """The two outputs of one of the shorter filters."""
    return [
        winograd.mix({i: term[2][out] for i, term in enumerate(terms) if out in term[2]}, sums)
        for out in (0, 1)
    ]


def _joined(pairs: Iterable[list[Value]]) -> list[Value]:
    """The four outputs, from those of the three shorter filters."""
    both, even, odd = pairs
    return [both[0] + even[0], both[0] + odd[0], both[1] + even[1], both[1] + odd[1]]


def _of_sums(taps: int, sums: list[Value]) -> list[Value]:
    rest = iter(sums)
    return _joined(_pair(terms, [next(rest) for _ in terms]) for terms in _halves(taps))


def _along(k: Kernel, transform: Transform, source: Array, out: Array) -> None:
    """Transform the first axis of `source` into that of `out`. They share their other axes."""
    with k.loops(source.shape[1:-1]) as index:
        for start, lanes in k.tiles(source.shape[-1], k.target.lanes):
            line, results = source.at(0, *index, start), out.at(0, *index, start)
            for i, value in enumerate(transform([line.load(i, lanes=lanes) for i in range(source.shape[0])])):
                results.store(value, i)


def _axes(array: Array, *axes: int) -> Array:
    """Only these axes, in this order."""
    return replace(
        array, shape=tuple(array.shape[i] for i in axes), strides=tuple(array.strides[i] for i in axes)
    )


def prepare_strips(k: Kernel, weight: Array, out: Array) -> None:
    """Transform the filters' rows: weight[tap row, tap column, in, out] -> out[tap row, term, in, out]."""
    _along(k, _of_filter, _axes(weight, 1, 0, 2, 3), _axes(out, 1, 0, 2, 3))


def prepare_blocks(k: Kernel, weight: Array, out: Array) -> None:
    """Transform whole filters: weight[tap row, tap column, in, out] -> out[term, term, in, out]."""
    with k.divided(weight.shape[2]) as channel:
        half = k.scratch(out.shape[0], weight.shape[1], weight.shape[3])
        _along(k, _of_filter, _axes(weight.at(0, 0, channel), 0, 1, 3), half)
        _along(k, _of_filter, _axes(half, 1, 0, 2), _axes(out.at(0, 0, channel), 1, 0, 3))


def _first_window(k: Kernel, tile: Index, windows: int) -> Index:
    """A tile has two pooling windows along an axis. If their number is odd, the last tile is moved back."""
    return k.intrinsic("smin", k.value(tile * 2), windows - 2) if windows % 2 else tile * 2


def _new_windows(k: Kernel, tile: Index, windows: int) -> Iterator[tuple[int, Index]]:
    """The tile's windows that no earlier tile has. Yields their places in the tile and on the axis."""
    first = _first_window(k, tile, windows)
    with k.builder.if_then(k.value(first).eq(tile * 2).ir) if windows % 2 else nullcontext():
        yield 0, first
    yield 1, first + 1


def _windows_and_tiles(taps: Sequence[int], images: Array) -> tuple[list[int], list[int]]:
    """The pooling windows by row and column, and the tiles by image, row and column."""
    windows = [(side - length + 1) // 2 for side, length in zip(images.shape[1:3], taps, strict=True)]
    return windows, [images.shape[0], *(-(-each // 2) for each in windows)]


def _block(grid: Sequence[int]) -> int:
    tiles = math.prod(grid)
    return -(-tiles // -(-tiles // BLOCK))


def prepared_blocks(taps: Sequence[int], k: Kernel, images: Array, weight: Array, finish: Finish) -> None:
    """`prepare_blocks` and `blocks`, with a copy of the transformed filters for each thread.

    To overwrite memory that another core has read takes longer than the transform itself.
    """
    grid = _windows_and_tiles(taps, images)[1]
    with k.stage(-(-math.prod(grid) // _block(grid))):
        down, across = map(count, taps)
        terms = by_term(k, down * across, *weight.shape[2:])
        strides = across * terms.strides[0], *terms.strides
        prepared = replace(terms, shape=(down, across, *weight.shape[2:]), strides=strides)
        with k.once():
            prepare_blocks(k, weight, prepared)
        blocks(taps, k, images, prepared, finish)


def blocks(taps: Sequence[int], k: Kernel, images: Array, prepared: Array, finish: Finish) -> None:
    """Emit the convolution of images[image, row, column, in], in tiles of 4×4 outputs.

    `finish` gets a pooling window's four outputs, row by row, and the index (image, row, column, out).
    """
    down, across, inputs, outputs = prepared.shape
    (rows, columns), grid = _windows_and_tiles(taps, images)
    for first, size in k.divided_tiles(math.prod(grid), _block(grid)):
        # One row of terms at a time, so that its pixels and sums stay in the nearest caches.
        lines, pixels = by_term(k, down, size, taps[1] + 3, inputs), by_term(k, across, size, inputs)
        sums, results = by_term(k, across, size, outputs), by_term(k, down, size, 4, outputs)
        with k.loop(size) as tile:
            image, row, column = unravel(tile + first, grid)
            corner = images.at(image, _first_window(k, row, rows) * 2, _first_window(k, column, columns) * 2)
            own = replace(corner.trailing(3), shape=(taps[0] + 3, taps[1] + 3, inputs))
            _along(k, _of_pixels, own, _axes(lines.at(0, tile), 0, 2, 3))
        with k.loop(down) as i:
            _along(k, _of_pixels, _axes(lines.at(i), 2, 1, 3), pixels)
            with k.loop(across) as j:
                keep = functools.partial(winograd.keep, sums.at(j))
                product(k, pixels.at(j).trailing(2), prepared.at(i, j).trailing(2), keep, Axes(1, 1))
            _along(k, functools.partial(_of_sums, taps[1]), sums, _axes(results.at(i), 2, 1, 3))
        whole = k.scratch(4, 4, outputs)
        with k.loop(size) as tile:
            image, row, column = unravel(tile + first, grid)
            _along(k, functools.partial(_of_sums, taps[0]), _axes(results.at(0, tile), 0, 2, 3), whole)
            for start, lanes in k.tiles(outputs, k.target.lanes):
                for lower, y in _new_windows(k, row, rows):
                    for right, x in _new_windows(k, column, columns):
                        corner = whole.at(2 * lower, 2 * right, start)
                        window = [corner.load(*divmod(place, 2), lanes=lanes) for place in range(4)]
                        finish(window, [image, y, x, start])


def strips(taps: Sequence[int], k: Kernel, images: Array, prepared: Array, finish: Finish) -> None:
    """Like `blocks`, for few input channels: only rows are transformed, and filters slide down a strip."""
    _, across, inputs, outputs = prepared.shape
    rows, columns = ((side - length + 1) // 2 for side, length in zip(images.shape[1:3], taps, strict=True))
    height = 2 * rows + taps[0] - 1
    at_once = k.target.registers - taps[0] - 3  # rows whose sums fit in the registers, beside the taps
    with k.divided_loops((images.shape[0], -(-columns // 2))) as (image, column):
        pixels = k.scratch(across, inputs, height)
        strip = _axes(images.at(image, 0, _first_window(k, column, columns) * 2), 2, 3, 1)
        _along(k, _of_pixels, replace(strip, shape=(taps[1] + 3, inputs, height)), pixels)
        for start, lanes in k.tiles(outputs, k.target.lanes):
            sums = k.scratch(2 * rows, across, lanes)
            for top, count in k.tiles(2 * rows, at_once):
                with k.loop(across) as term:
                    ends = pixels.at(term, 0, top).trailing(2), _axes(prepared.at(0, term, 0, start), 0, 2, 3)
                    for number, total in enumerate(_slide(k, *ends, count, lanes)):
                        sums.at(top, term).store(total, number)
            with k.loop(rows) as row:
                upper, lower = (
                    _of_sums(taps[1], [sums.at(row * 2).load(i, term, lanes=lanes) for term in range(across)])
                    for i in (0, 1)
                )
                for j, x in _new_windows(k, column, columns):
                    finish([*upper[2 * j : 2 * j + 2], *lower[2 * j : 2 * j + 2]], [image, row, x, start])


def _slide(k: Kernel, pixels: Array, filters: Array, count: int, lanes: int) -> list[Value]:
    """`count` outputs of filters[tap, in, out] down pixels[in, row]. They share their loads."""
    taps, inputs, _ = filters.shape
    sums = [k.variable(0.0, lanes) for _ in range(count)]
    with k.loops((inputs,)) as (channel,):
        weights = [filters.at(0, channel).load(tap, lanes=lanes) for tap in range(taps)]
        for row in range(count + taps - 1):
            pixel = k.value(pixels.at(channel).load(0, row), lanes=lanes)
            for tap, weight in enumerate(weights):
                if 0 <= row - tap < count:
                    sums[row - tap].set(k.fma(pixel, weight, sums[row - tap].get()))
    return [total.get() for total in sums]
