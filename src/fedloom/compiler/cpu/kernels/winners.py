"""Kernels for max-pooling, and for the sparse gradients of the convolution before it.

Only the *winner* of a window, its maximum, gets a gradient, and after a ReLU about half of those get none
either. So the gradients visit a list of the *live* winners: an eighth of the dense work, for a 2×2 window.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from fedloom.compiler.cpu.kernels.bits import WORD, as_bits, set_bits
from fedloom.compiler.cpu.kernels.emit import F32, I8, I32, I64, Array, Index, Kernel, Value, typed
from fedloom.compiler.cpu.kernels.jit import host
from fedloom.compiler.cpu.kernels.product import MAX_WINDOW, unravel
from fedloom.compiler.cpu.kernels.summation import PRODUCT_BLOCK, Sums

BLOCK_BYTES = 40 << 10  # of images or filters in use at once, which should stay in the first-level cache
NARROW_WINDOW = 4


def pick(k: Kernel, window: list[Value]) -> tuple[Value, Value]:
    """The window's maximum, and its index as a byte.

    As in PyTorch, the first of equals wins, and the last NaN.
    """
    best, place = window[0], k.value(0, I32, window[0].lanes)
    for number, value in enumerate(window[1:], 1):
        wins = (value > best) | value.ne(value)
        best, place = k.select(wins, value, best), k.select(wins, number, place)
    return best, k.cast(place, I8)


Span = tuple[int, int, int]  # offset in the sum, offset in what is added, lanes


def weight_gradient(k: Kernel, patches: Array, grad_weight: Array, grad: Array, winners: Array) -> None:
    """Add each winner's patch, times its gradient, to its channel's filter.

    patches          [image, row, column, window row, window column, taps..., run]
    grad_weight      [channel, taps..., run]; the runs of both are dense
    grad, winners    [image, row, column, channel]
    """
    images, rows, columns = patches.shape[:3]
    block = min(images, max(1, BLOCK_BYTES // (4 * max(1, patches.strides[0]))))
    chunks = _chunks(k, grad_weight.trailing(len(grad_weight.shape) - 1), patches)
    with k.stage(grad.shape[3]):
        for first, size in k.tiles(images, block):
            with k.divided(grad.shape[3]) as channel:
                own = (_one_channel(each.at(first, 0, 0, channel), size) for each in (grad, winners))
                count, offsets, factors = _live_winners(k, patches, *own)
                start = patches.at(first)
                for chunk in chunks:
                    sums = _Chunk(k, chunk, size * rows * columns, PRODUCT_BLOCK)
                    with sums.blocked.loop(count) as entry:
                        sums.add(start.shifted(k.cast(offsets.load(entry), I64)), factors.load(entry))
                    sums.add_to(grad_weight.at(channel))


def _one_channel(array: Array, images: int) -> Array:
    return replace(array, shape=(images, *array.shape[1:3]), strides=array.strides[:3])


def _live_winners(k: Kernel, patches: Array, grad: Array, winners: Array) -> tuple[Value, Array, Array]:
    """The number of one channel's live winners, the offsets of their patches, and their gradients."""
    spots = k.scratch(math.prod(patches.shape[3:5]), kind=I32)
    for number, spot in enumerate(_spot_offsets(patches)):
        spots.store(k.value(spot, I32), number)
    offsets, factors = (k.scratch(math.prod(grad.shape) + 1, kind=kind) for kind in (I32, F32))
    count = k.variable(0)
    with k.loops(grad.shape) as cell:
        spot, factor = spots.load(k.cast(winners.load(*cell), I64)), grad.load(*cell)
        # A dead winner is written and not counted, which needs no branch.
        offsets.store(spot + k.cast(k.value(patches.offset(cell)), I32), count.get())
        factors.store(factor, count.get())
        count.set(count.get() + k.cast(factor.ne(0), I64))
    return count.get(), offsets, factors


def narrow_weight_gradient(
    k: Kernel, patches: Array, grad_weight: Array, grad: Array, winners: Array
) -> None:
    """Like `weight_gradient`, for so few input channels that a run would not fill a vector.

    The taps are not merged, and a window has at most `NARROW_WINDOW` places. Vectors run along the output
    channels, and each lane looks up its own winner's pixel.
    """
    taps = list(itertools.product(*map(range, patches.shape[5:7])))
    filters = replace(grad_weight, strides=(*grad_weight.strides[1:], grad_weight.strides[0]))
    groups, candidates = _even_groups(taps, _most_sums(k)), _candidates(k, patches)

    def add_up(start: Index, lanes: int, group: list[tuple[int, int]], channel: Index) -> None:
        sums = [k.variable(0.0, lanes) for _ in group]
        blocked = Sums(k, sums, math.prod(patches.shape[:3]), PRODUCT_BLOCK)
        for cell, _ in blocked.tiles(patches.shape[:3]):
            factor, patch = grad.load(*cell, start, lanes=lanes), candidates.at(*cell, 0, 0, channel)
            place = k.cast(winners.load(*cell, start, lanes=lanes), I32)
            for tap, total in zip(group, sums, strict=True):
                pixel = _look_up(k, patch.load(0, 0, 0, *tap, lanes=NARROW_WINDOW), place)
                total.set(k.fma(factor, pixel, total.get()))
        for tap, result in zip(group, blocked.results(), strict=True):
            filters.store(result, *tap, channel, start)

    with k.stage(-(-grad.shape[3] // k.target.lanes), len(groups), patches.shape[7]):
        for start, lanes in k.divided_tiles(grad.shape[3], k.target.lanes):
            for group in k.divided_each(groups):
                with k.divided(patches.shape[7]) as channel:
                    add_up(start, lanes, group, channel)


def _candidates(k: Kernel, patches: Array) -> Array:
    """A copy of the images in which the pixels that a tap may read for one window lie side by side.

    Its axes are [image, row, column, tap row, tap column, channel, place in the window].
    """
    spots = _spot_offsets(patches)
    spots += spots[-1:] * (NARROW_WINDOW - len(spots))
    shape, strides = ((*each[:3], *each[5:]) for each in (patches.shape, patches.strides))
    length = 1 + sum((extent - 1) * stride for extent, stride in zip(shape[1:], strides[1:], strict=True))
    table = k.scratch(shape[0], length, NARROW_WINDOW)
    with k.divided(shape[0]) as image:
        pixels = replace(patches.at(image), shape=(length,), strides=(1,))
        for start, lanes in k.tiles(length, k.target.lanes):
            a, b, c, d = (pixels.at(start).load(spot, lanes=lanes) for spot in spots)
            upper, lower = (k.shuffle(first, range(2 * lanes), second) for first, second in ((a, b), (c, d)))
            order = [place * lanes + lane for lane in range(lanes) for place in range(NARROW_WINDOW)]
            table.store(k.shuffle(upper, order, lower), image, start)
    inner = (NARROW_WINDOW * stride for stride in strides[1:])
    return replace(table, shape=(*shape, NARROW_WINDOW), strides=(table.strides[0], *inner, 1))


def _look_up(k: Kernel, options: Value, places: Value) -> Value:
    """`options[place]` in each lane."""
    if places.lanes == 8 and "+avx" in host()[1].split(","):  # AMD permutes faster within each half
        twice = k.shuffle(options, [*range(NARROW_WINDOW)] * 2)
        return Value(k, k.call("llvm.x86.avx.vpermilvar.ps.256", twice.ir.type, twice.ir, places.ir))
    if k.target.lanes > NARROW_WINDOW:
        return _permuted(k, options, places)
    # NEON and SSE can permute only bytes.
    picks = k.resize(places, NARROW_WINDOW) * 0x04040404 + 0x03020100
    sixteen = (Value(k, k.builder.bitcast(each.ir, typed(I8, 16))) for each in (options, picks))
    return k.resize(Value(k, k.builder.bitcast(_permuted(k, *sixteen).ir, options.ir.type)), places.lanes)


def _permuted(k: Kernel, options: Value, places: Value) -> Value:
    """LLVM makes one instruction of this."""
    result = k.value(0, options.kind, places.lanes).ir
    for lane in range(places.lanes):
        option = k.builder.extract_element(options.ir, k.shuffle(places, [lane]).ir)
        result = k.builder.insert_element(result, option, I32(lane)) if places.lanes > 1 else option
    return Value(k, result)


def input_gradient(k: Kernel, grad_patches: Array, weight: Array, grad: Array, winners: Array) -> None:
    """Add each winner's filter, times its gradient, to its patch. The axes are as in `weight_gradient`."""
    images, rows, columns, *window = grad_patches.shape[:5]
    channels = weight.shape[0]
    words = -(-channels // WORD)
    cached = max(8, BLOCK_BYTES // (4 * k.target.lanes * channels))  # vectors of every channel's filter
    live = k.scratch(images, rows, columns, *window, words, kind=I64)
    with k.divided(images) as image:
        _mark_live(k, grad.at(image).trailing(3), winners.at(image).trailing(3), live.at(image).trailing(5))
    with k.stage(images):
        for chunk in _chunks(k, grad_patches.trailing(len(weight.shape) - 1), weight, cached):
            with k.divided(images) as image, k.loops((rows, columns, *window)) as index:
                sums = _Chunk(k, chunk, words, PRODUCT_BLOCK // WORD)
                for (word,), _ in sums.blocked.tiles((words,)):
                    filters, factors = weight.at(word * WORD), grad.at(image, *index[:2], word * WORD)
                    with set_bits(k, live.load(image, *index, word)) as bit:
                        sums.add(filters.at(bit), factors.load(0, 0, 0, bit))
                sums.add_to(grad_patches.at(image, *index))


def _mark_live(k: Kernel, grad: Array, winners: Array, live: Array) -> None:
    """Set a bit in live[row, column, window row, window column, word] for each live winner's channel."""
    *cells, channels = grad.shape
    with k.loops(cells) as cell:
        for first, count in k.tiles(channels, WORD):
            spans = [(start, min(16, count - start)) for start in range(0, count, 16)]
            for number, spot in _places(k, live.shape[2:4]):
                word = k.value(0)
                for start, lanes in spans:
                    own, place = (each.load(*cell, first + start, lanes=lanes) for each in (grad, winners))
                    word |= as_bits(k, own.ne(0) & place.eq(number)) << start
                live.store(word, *cell, *spot, first // WORD)


def _places(k: Kernel, window: Sequence[int]) -> Iterator[tuple[Index, Sequence[Index]]]:
    """The number and the index of each place in a window. Only a small window is unrolled."""
    if math.prod(window) <= MAX_WINDOW:
        yield from enumerate(itertools.product(*map(range, window)))
    else:
        with k.loop(math.prod(window)) as number:
            yield k.cast(number, I8), unravel(number, window)


class _Chunk:
    """Sums in registers, for some vectors of a filter or a patch."""

    def __init__(self, k: Kernel, spans: list[Span], terms: int, block: int) -> None:
        self.k, self._spans = k, spans
        self.blocked = Sums(k, [k.variable(0.0, lanes) for _, _, lanes in spans], terms, block)

    def add(self, source: Array, factor: Value) -> None:
        k, factor = self.k, self.k.value(factor, lanes=self.k.target.lanes)
        for total, (_, at, lanes) in zip(self.blocked.running, self._spans, strict=True):
            total.set(k.fma(k.resize(factor, lanes), source.shifted(at).load(lanes=lanes), total.get()))

    def add_to(self, out: Array) -> None:
        for result, (to, _, lanes) in zip(self.blocked.results(), self._spans, strict=True):
            place = out.shifted(to)
            place.store(place.load(lanes=lanes) + result)


def _spot_offsets(patches: Array) -> list[Any]:
    """The offset of each place in a pooling window."""
    return [patches.offset([0, 0, 0, *place]) for place in itertools.product(*map(range, patches.shape[3:5]))]


def _chunks(k: Kernel, out: Array, source: Array, most: float = math.inf) -> list[list[Span]]:
    """The vectors of a filter or a patch, in even groups that fit the registers."""
    source, (*taps, run), lanes = source.trailing(len(out.shape)), out.shape, k.target.lanes
    starts = ([*tap, start] for tap in itertools.product(*map(range, taps)) for start in range(0, run, lanes))
    spans: list[Any] = [(out.offset(at), source.offset(at), min(lanes, run - at[-1])) for at in starts]
    return _even_groups(spans, min(most, _most_sums(k)))


def _most_sums(k: Kernel) -> int:
    """One more than a product has, since these kernels hold no operand for long."""
    return k.target.accumulators + 1


def _even_groups(items: list[Any], most: float) -> list[list[Any]]:
    size = math.ceil(len(items) / math.ceil(len(items) / most))
    return [items[start : start + size] for start in range(0, len(items), size)]
