"""A copy from one layout to another, in square blocks that are transposed in registers."""

from fedloom.compiler.cpu.kernels.emit import F32, Array, Kernel, Value
from fedloom.compiler.cpu.kernels.product import swapped


def _transposed(k: Kernel, rows: list[Value]) -> list[Value]:
    """The columns of a square of vectors. Each round swaps the off-diagonal blocks of one size."""
    size, rows = len(rows), list(rows)
    for block in (1 << shift for shift in range(size.bit_length() - 1)):
        upper = [size + lane - block if lane & block else lane for lane in range(size)]
        lower = [pick + block for pick in upper]
        for i in (i for i in range(size) if not i & block):
            first, second = rows[i], rows[i + block]
            rows[i], rows[i + block] = k.shuffle(first, upper, second), k.shuffle(first, lower, second)
    return rows


def fits(k: Kernel, source: Array, out: Array) -> bool:
    """Whether the last two axes hold a block, and one is dense in `source` and the other in `out`."""
    large = min(out.shape[-2:]) >= k.target.lanes
    return large and source.kind == out.kind == F32 and source.strides[-2:-1] == out.strides[-1:] == (1,)


def copy(k: Kernel, source: Array, out: Array) -> None:
    """Copy `source` to `out`, which has the same shape."""
    (*outer, rows, columns), size = out.shape, k.target.lanes
    with k.stage(*outer, -(-columns // size)), k.divided_loops(outer) as index:
        for column, width in k.divided_tiles(columns, size):
            for row, height in k.tiles(rows, size):
                start, target = (each.at(*index, row, column).trailing(2) for each in (source, out))
                lines = [
                    swapped(start).load(min(i, width - 1), lanes=height, width=size) for i in range(size)
                ]
                for i, line in enumerate(_transposed(k, lines)[:height]):
                    target.store(k.resize(line, width), i)
