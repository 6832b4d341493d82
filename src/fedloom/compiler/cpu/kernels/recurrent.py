"""The loop over time of a recurrent layer, and of its gradient. See `fedloom.core.recurrence` for the axes.

The gates have an axis of their own here. A time step is one product and one element-wise loop, which meet in
scratch memory. Each weight is [depth, panel, column], so that a tile of the product reads it in order.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from fedloom.compiler.cpu.kernels import elementary
from fedloom.compiler.cpu.kernels.emit import Array, Index, Kernel, Value
from fedloom.compiler.cpu.kernels.product import Axes, product
from fedloom.core.recurrence import Cell

BLOCK = 24  # rows, enough that reading the weight takes less time than multiplying by it
FUNCTIONS = SimpleNamespace(
    sigmoid=elementary.sigmoid,
    tanh=elementary.tanh,
    relu=lambda x: elementary.maximum(x, 0),
    where=lambda test, x, y: test.k.select(test, x, y),
)


def in_blocks(kernel: Callable[..., None], cell: Cell, k: Kernel, weight: Array, *arrays: Any) -> None:
    """Emit `forward` or `backward` for each block of the batch's rows. Threads share the blocks."""
    for first, rows in k.divided_tiles(arrays[0].shape[1], BLOCK):
        blocks = (
            each and replace(each.at(0, first), shape=(each.shape[0], rows, *each.shape[2:]))
            for each in arrays
        )
        kernel(cell, k, weight, *blocks)


def forward(
    cell: Cell,
    k: Kernel,
    weight: Array,
    inputs: Array,
    bias: Array,
    hidden: Array,
    states: Array,
    saved: Array | None,
) -> None:
    """Fill `hidden` and `saved`, and take `states` from the first to the last."""
    times, rows, gates, width = inputs.shape
    sums = k.scratch(rows, gates, width)
    with k.loop(times) as time:
        _multiply(k, states.at(0).trailing(2), weight, sums, add=False)
        # With two vectors at once, the long chains of the activations overlap.
        for row, start, lanes in _elements(k, rows, width, vectors=2):
            x = [inputs.load(time, row, gate, start, lanes=lanes) for gate in range(gates)]
            h = [
                sums.load(row, gate, start, lanes=lanes) + bias.load(0, row, gate, start, lanes=lanes)
                for gate in range(gates)
            ]
            old = [states.load(state, row, start, lanes=lanes) for state in range(cell.states)]
            new, kept = cell.forward(FUNCTIONS, x, h, old)
            hidden.store(new[0], time, row, start)
            for state, value in enumerate(new):
                states.store(value, state, row, start)
            for number, value in enumerate(kept if saved else ()):
                saved.store(value, time, row, number, start)  # type: ignore[union-attr]


def backward(
    cell: Cell, k: Kernel, weight: Array, saved: Array, of_hidden: Array, of_states: Array, *of_gates: Array
) -> None:
    """Fill `of_gates`, and take `of_states` from the gradients of the last to those of the first."""
    times, rows, width = of_hidden.shape
    flat = k.scratch(rows, cell.gates * width)
    with k.loop(times) as step:
        time = times - 1 - step
        for row, start, lanes in _elements(k, rows, width):
            grads = [of_states.load(state, row, start, lanes=lanes) for state in range(cell.states)]
            grads[0] += of_hidden.load(time, row, start, lanes=lanes)
            kept = [saved.load(time, row, number, start, lanes=lanes) for number in range(cell.saved)]
            x, h, direct = cell.backward(FUNCTIONS, grads, kept)
            for gate in range(cell.gates):
                flat.store(h[gate], row, start + gate * width)
                for out, values in zip(of_gates, (x, h), strict=False):
                    out.store(values[gate], time, row, gate, start)
            for state, value in enumerate(direct):
                of_states.store(k.value(value, lanes=lanes), state, row, start)
        _multiply(k, flat, weight, of_states, add=True)


def _elements(k: Kernel, rows: int, width: int, vectors: int = 1) -> Iterator[tuple[Index, Index, int]]:
    with k.loop(rows) as row:
        for start, lanes in k.tiles(width, vectors * k.target.lanes):
            yield row, start, lanes


def _multiply(k: Kernel, left: Array, weight: Array, out: Array, add: bool) -> None:
    """Store or add the product in the dense memory at the start of `out`."""
    _, panels, columns = weight.shape

    def finish(sums: list[Value], index: list[Index]) -> None:
        row, panel, column = index
        place = out.shifted((row * panels + panel) * columns + column)
        place.store(place.load(lanes=sums[0].lanes) + sums[0] if add else sums[0])

    product(k, left, weight, finish, Axes(cells=1, depth=1))
