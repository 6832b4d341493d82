"""A product whose left factor is about half zeros, as a ReLU's output and gradient are.

A row visits only its *live* terms, those that are not zero. So no two rows share their loads, and the right
factor is copied in panels that stay in the first-level cache. A panel that holds an infinity or a NaN is
multiplied with the zeros too, as in PyTorch.
"""

from fedloom.compiler.cpu.kernels import packing
from fedloom.compiler.cpu.kernels.bits import WORD, as_bits, set_bits
from fedloom.compiler.cpu.kernels.emit import I32, I64, Array, Index, Kernel, Value
from fedloom.compiler.cpu.kernels.product import Finish, part, prefetch, swapped

FEWEST_VECTORS = 8  # in a row of the result; fewer sums would wait for each other
ROWS, COLUMNS = 128, 256  # of the block of sums that one thread works on
PANEL_BYTES = 20 << 10


def product(k: Kernel, a: Array, b: Array, finish: Finish, transposed: bool = False) -> None:
    """Emit the product of a[row, depth] and b[depth, column], whose columns are dense.

    With `transposed`, `finish` gets [column, row].
    """
    columns = b.shape[1] if a.shape[1] <= WORD else COLUMNS
    packing.in_blocks(k, a, b, finish, multiply, (ROWS, WORD, columns), transposed)


def multiply(k: Kernel, a: Array, b: Array, finish: Finish) -> None:
    """The product over at most a `WORD` of terms. A *chunk* of a row's sums fills the registers."""
    (rows, terms), columns, lanes = a.shape, b.shape[1], k.target.lanes
    factors, live = _by_columns(k, a) if a.strides[0] == 1 else _by_rows(k, a)
    fitting = PANEL_BYTES // (4 * terms)  # columns
    vectors = min(k.target.accumulators, max(FEWEST_VECTORS, fitting // lanes))
    chunk = packing.even(columns, vectors * lanes, lanes)
    for left, width in k.tiles(columns, packing.even(columns, max(chunk, fitting // chunk * chunk), chunk)):
        panel, finite = _panel(k, part(b, 0, left, terms, width))
        also_live = k.select(finite, k.value(0), (1 << terms) - 1)
        with k.loop(rows) as row:
            word = live.load(row) | also_live
            for first, size in k.tiles(width, chunk):
                sums = _row_sums(k, factors.at(row), word, part(panel, 0, first, terms, size))
                for number, total in enumerate(sums):
                    finish([total], [row, left + first + number * lanes])


def _row_sums(k: Kernel, factors: Array, word: Value, panel: Array) -> list[Value]:
    """The first row of `factors` times `panel`, over the terms that have a bit in `word`."""
    lanes, columns = k.target.lanes, panel.shape[1]
    sums = {start: k.variable(0.0, min(lanes, columns - start)) for start in range(0, columns, lanes)}
    with set_bits(k, word) as term:
        factor, line = k.value(factors.load(0, term), lanes=lanes), panel.at(term)
        for start, total in sums.items():
            vector = line.load(0, start, lanes=total.lanes)
            total.set(k.fma(k.resize(factor, total.lanes), vector, total.get()))
    return [total.get() for total in sums.values()]


def _by_rows(k: Kernel, a: Array) -> tuple[Array, Array]:
    """A dense copy of `a`, and for each row a word with a bit for each live term."""
    (rows, terms), lanes = a.shape, k.target.lanes
    copy, live = k.scratch(rows, terms), k.scratch(rows, kind=I64)
    with k.loop(rows) as row:
        prefetch(a.at(row), terms, packing.AHEAD)
        word = k.value(0)
        for start in range(0, terms, lanes):
            values = a.load(row, start, lanes=min(lanes, terms - start))
            copy.store(values, row, start)
            word |= as_bits(k, values.ne(0)) << start
        live.store(word, row)
    return copy, live


def _by_columns(k: Kernel, a: Array) -> tuple[Array, Array]:
    """Like `_by_rows`, for a matrix whose columns are dense."""
    (rows, terms), lanes = a.shape, k.target.lanes
    copy, live = packing.dense_copy(k, swapped(a)), k.scratch(rows, kind=I64)
    for start, count in k.tiles(rows, lanes):
        word: Index = 0
        for low in range(0, terms, 32):  # a lane of a float's width holds half a word
            half, last = k.variable(k.value(0, I32, count)), min(terms, low + 32) - 1
            with k.loop(last - low + 1) as back:
                half.set(half.get() * 2 + k.cast(copy.load(last - back, start, lanes=count).ne(0), I32))
            word = (k.cast(half.get(), I64) & 0xFFFFFFFF) << low | word
        live.store(k.value(word), start)
    return swapped(copy), live


def _panel(k: Kernel, b: Array) -> tuple[Array, Value]:
    """A dense copy of `b`, and whether all of it is finite."""
    (terms, width), lanes = b.shape, k.target.lanes
    panel = k.scratch(terms, -(-width // lanes) * lanes)
    largest = k.variable(k.value(0, I32, lanes))  # without its sign, a float orders as its bits do
    with k.loop(terms) as term:
        for first, size in k.tiles(width, k.target.accumulators * lanes):
            for start in range(0, size, lanes):
                values = b.load(term, first + start, lanes=min(lanes, size - start), width=lanes)
                panel.store(values, term, first + start)
                largest.set(k.intrinsic("smax", largest.get(), k.reinterpret(values, I32) & 0x7FFFFFFF))
    return panel, as_bits(k, largest.get() >= 0x7F800000).eq(0)
