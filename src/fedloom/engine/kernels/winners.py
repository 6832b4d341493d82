"""Max-pooling's winners, and the gradients of the convolution before it.

Only the winner of a window gets a gradient, and after a ReLU about half of those get none either. So the
gradients visit a list of the live winners: an eighth of the dense work, for a 2×2 window.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from fedloom.engine.kernels.emit import I8, I32, I64, Array, Index, Kernel, Value

BLOCK_BYTES = 40 << 10  # of input images in use at once, which should stay in the first-level cache
FEW_VECTORS = 5  # in a filter; up to here, a dead winner costs less than sifting it out


def pick(k: Kernel, window: list[Value]) -> tuple[Value, Value]:
    """The maximum and its place, as bytes. As in PyTorch, the first of equals wins, and the last NaN."""
    best, place = window[0], k.value(0, I32, window[0].lanes)
    for number, value in enumerate(window[1:], 1):
        wins = (value > best) | value.ne(value)
        best, place = k.select(wins, value, best), k.select(wins, number, place)
    return best, k.cast(place, I8)


Span = tuple[int, int, int]  # offset in a patch, offset in a filter, lanes
Entries = Iterator[tuple[Array, Value]]  # a loop over live winners: the patch, and the gradient


def gather(k: Kernel, patches: Array, grad_weight: Array, grad: Array, winners: Array) -> None:
    """Add each winner's patch, times its gradient, to its channel's filter."""
    for filter, chunk, entries in _visits(k, patches, grad_weight, grad, winners):
        sums = [k.variable(filter.load(w, lanes=lanes)) for _, w, lanes in chunk]
        for patch, factor in entries:
            for total, (x, _, lanes) in zip(sums, chunk, strict=True):
                total.set(k.fma(k.resize(factor, lanes), patch.load(x, lanes=lanes), total.get()))
        for total, (_, w, _) in zip(sums, chunk, strict=True):
            filter.store(total.get(), w)


def scatter(k: Kernel, grad_patches: Array, weight: Array, grad: Array, winners: Array) -> None:
    """Add each winner's filter, times its gradient, to its patch."""
    for filter, chunk, entries in _visits(k, grad_patches, weight, grad, winners):
        vectors = [filter.load(w, lanes=lanes) for _, w, lanes in chunk]
        for patch, factor in entries:
            for vector, (x, _, lanes) in zip(vectors, chunk, strict=True):
                patch.store(k.fma(k.resize(factor, lanes), vector, patch.load(x, lanes=lanes)), x)


def _visits(
    k: Kernel, patches: Array, weight: Array, grad: Array, winners: Array
) -> Iterator[tuple[Array, list[Span], Entries]]:
    """Loop over blocks of images, channels and parts of a filter.

    patches          [image, row, column, window row, window column, taps..., run]
    weight           [channel, taps..., run]; the runs of both are dense
    grad, winners    [channel, image, row, column]
    """
    images, rows, columns, *window = patches.shape[:5]
    block = min(images, max(1, BLOCK_BYTES // (4 * max(1, patches.strides[0]))))
    spots = k.scratch(math.prod(window), kind=I32)
    for place in range(math.prod(window)):
        down, across = divmod(place, window[1])
        spots.store(k.value(down * patches.strides[3] + across * patches.strides[4], I32), place)
    capacity = block * rows * columns + 1
    offsets, factors = k.scratch(capacity, kind=I32), k.scratch(capacity)

    chunks = _chunks(k, patches, weight)

    def all_winners(channel: Index, first: Index, size: int) -> Iterator[tuple[Value, Value]]:
        with k.loops((size, rows, columns)) as index:
            spot = spots.load(k.cast(winners.at(channel, first).load(0, *index), I64))
            cell = sum(i * stride for i, stride in zip(index, patches.strides, strict=False))
            yield k.cast(spot, I64) + cell, grad.at(channel, first).load(0, *index)

    def listed(count: Value) -> Iterator[tuple[Value, Value]]:
        with k.loop(count) as entry:
            yield k.cast(offsets.load(entry), I64), factors.load(entry)

    for first, size in k.tiles(images, block):
        with k.loop(weight.shape[0]) as channel:
            count, sift = k.variable(0), len(chunks[0]) > FEW_VECTORS
            for offset, factor in all_winners(channel, first, size) if sift else ():
                offsets.store(k.cast(offset, I32), count.get())
                factors.store(factor, count.get())
                count.set(count.get() + k.cast(factor.ne(0), I64))  # no branch to mispredict
            for chunk in chunks:
                found = listed(count.get()) if sift else all_winners(channel, first, size)
                start = patches.at(first)
                entries = ((_line(start, at), k.value(factor, lanes=k.target.lanes)) for at, factor in found)
                yield _line(weight.at(channel), 0), chunk, entries


def _chunks(k: Kernel, patches: Array, weight: Array) -> list[list[Span]]:
    """A filter as vectors, in groups that fit the registers."""
    starts = [(0, 0)]
    for extent, *strides in zip(weight.shape[1:-1], patches.strides[5:-1], weight.strides[1:-1], strict=True):
        starts = [(x + tap * strides[0], w + tap * strides[1]) for x, w in starts for tap in range(extent)]
    run, lanes = weight.shape[-1], k.target.lanes
    spans = [(x + i, w + i, min(lanes, run - i)) for x, w in starts for i in range(0, run, lanes)]
    size = math.ceil(len(spans) / math.ceil(len(spans) / (k.target.registers - 3)))
    return [spans[start : start + size] for start in range(0, len(spans), size)]


def _line(array: Array, offset: Index) -> Array:
    return replace(array.shifted(offset), shape=(1,), strides=(1,))
