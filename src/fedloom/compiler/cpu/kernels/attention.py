"""Scaled dot-product attention and its gradient, block by block (Dao et al., "FlashAttention", 2022).

The weights of all queries and keys are never stored, so memory grows with the length and not with its square.
A block of them is [key, query], so that the softmax's vectors run along the queries and need no folding.
Queries, keys and values are [batch, head, position, feature], and a mask is [batch, head, key, query].
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from fedloom.compiler.cpu.kernels import elementary, transpose
from fedloom.compiler.cpu.kernels.emit import I32, Array, Index, Kernel, Value, typed
from fedloom.compiler.cpu.kernels.product import Axes, product, swapped

BLOCK = 64  # queries, and keys


@dataclass(frozen=True)
class Attention:
    """The kernels for one `scale`. With `causal`, a query sees no key at a later position."""

    scale: float
    causal: bool

    def forward(
        self, k: Kernel, query: Array, key: Array, value: Array, mask: Array | None, out: Array, logs: Array
    ) -> None:
        """Fill `out`, and logs[batch, head, query] with the logarithms of the softmax's denominators."""
        with k.divided_loops(query.shape[:2]) as head:
            for first, queries in k.tiles(query.shape[2], BLOCK):
                turned = _transposed(k, _block(query, head, first, queries))
                sums = k.scratch(queries, value.shape[3])
                tops, totals, shrinks = (k.scratch(queries) for _ in range(3))
                _fill(k, sums, lambda index, lanes: k.value(0.0, lanes=lanes))
                _fill(k, totals, lambda index, lanes: k.value(0.0, lanes=lanes))
                _fill(k, tops, lambda index, lanes: k.value(-math.inf, lanes=lanes))
                for start, keys in self._keys(k, key, first + queries):
                    own = _block(key, head, start, keys)
                    weights = self._scores(k, own, turned, mask and mask.at(*head), start, first)
                    _exponentiate(k, weights, tops, totals, shrinks)
                    _add_product(k, swapped(weights), _block(value, head, start, keys), sums, shrinks)
                _normalise(k, sums, tops, totals, _block(out, head, first, queries), logs.at(*head, first))

    def backward(
        self,
        k: Kernel,
        query: Array,
        key: Array,
        value: Array,
        mask: Array | None,
        grad: Array,
        logs: Array,
        means: Array,
        *grads: Array,
    ) -> None:
        """Add the gradients of query, key and value to `grads`. `means` is Σ grad · out for each query."""
        with k.divided_loops(query.shape[:2]) as head:
            for first, queries in k.tiles(query.shape[2], BLOCK):
                asked, of_out, of_query = (
                    _block(each, head, first, queries) for each in (query, grad, grads[0])
                )
                turned, turned_grad = _transposed(k, asked), _transposed(k, of_out)
                log, mean = (each.at(*head, first).trailing(1) for each in (logs, means))
                for start, keys in self._keys(k, key, first + queries):
                    own, values, of_key, of_value = (
                        _block(each, head, start, keys) for each in (key, value, *grads[1:])
                    )
                    weights = self._scores(k, own, turned, mask and mask.at(*head), start, first)
                    _softmax(k, weights, log)
                    _add_product(k, weights, of_out, of_value)
                    self._score_gradients(k, values, turned_grad, weights, mean)
                    _add_product(k, weights, asked, of_key)
                    _add_product(k, swapped(weights), own, of_query)

    def _keys(self, k: Kernel, key: Array, end: Index) -> Iterator[tuple[Index, int]]:
        """The blocks of keys that the queries before `end` see."""
        for start, keys in k.tiles(key.shape[2], BLOCK):
            with k.builder.if_then((k.value(start) < (end if self.causal else key.shape[2])).ir):
                yield start, keys

    def _scores(
        self, k: Kernel, keys: Array, turned: Array, mask: Array | None, start: Index, first: Index
    ) -> Array:
        """The scaled and masked scores of the keys from `start` and the queries from `first`."""
        scores = k.scratch(keys.shape[0], turned.shape[1])

        def finish(score: Value, key: Index, query: Index) -> None:
            score *= self.scale
            if self.causal:
                lanes = Value(k, typed(I32, score.lanes)(list(range(score.lanes)) if score.lanes > 1 else 0))
                score = k.select(lanes < k.cast(k.value(start + key - first - query), I32), -math.inf, score)
            if mask:
                score += mask.load(0, 0, start + key, first + query, lanes=score.lanes)
            scores.store(score, key, query)

        _product(k, keys, turned, finish)
        return scores

    def _score_gradients(self, k: Kernel, values: Array, turned: Array, weights: Array, means: Array) -> None:
        """Replace the weights with the gradients of the products that they came from."""

        def finish(of_weight: Value, key: Index, query: Index) -> None:
            weight, mean = (
                weights.load(key, query, lanes=of_weight.lanes),
                means.load(query, lanes=of_weight.lanes),
            )
            weights.store(weight * (of_weight - mean) * self.scale, key, query)

        _product(k, values, turned, finish)


def _block(array: Array, head: list[Index], start: Index, count: int) -> Array:
    return replace(array.at(*head, start).trailing(2), shape=(count, array.shape[3]))


def _fill(k: Kernel, out: Array, value: Callable[[list[Index], int], Value]) -> None:
    with k.loops(out.shape[:-1]) as index:
        for start, lanes in k.tiles(out.shape[-1], k.target.lanes):
            out.store(value([*index, start], lanes), *index, start)


def _transposed(k: Kernel, matrix: Array) -> Array:
    out = k.scratch(*matrix.shape[::-1])
    if transpose.fits(k, swapped(matrix), out):
        transpose.copy(k, swapped(matrix), out)
    else:
        _fill(k, out, lambda index, lanes: swapped(matrix).load(*index, lanes=lanes))
    return out


def _product(k: Kernel, left: Array, right: Array, finish: Callable[..., None]) -> None:
    product(k, left, right, lambda sums, index: finish(sums[0], *index), Axes(cells=1, depth=1))


def _add_product(k: Kernel, left: Array, right: Array, out: Array, shrinks: Array | None = None) -> None:
    """Add the product to `out`, whose rows are first multiplied by `shrinks`."""

    def finish(value: Value, row: Index, column: Index) -> None:
        old = out.load(row, column, lanes=value.lanes)
        out.store(k.fma(old, shrinks.load(row), value) if shrinks else old + value, row, column)

    _product(k, left, right, finish)


def _finite(top: Value) -> Value:
    """A query whose keys are all masked has no largest score. As in PyTorch, its output is zero."""
    return top.k.select(top.eq(-math.inf), 0.0, top)


def _exponentiate(k: Kernel, scores: Array, tops: Array, totals: Array, shrinks: Array) -> None:
    """One step of the running softmax. `shrinks` gets the factor on all that was summed before."""
    keys, queries = scores.shape
    for query, lanes in k.tiles(queries, k.target.lanes):
        before = tops.load(query, lanes=lanes)
        top, total = k.variable(before), k.variable(0.0, lanes)
        with k.loop(keys) as key:  # a NaN is passed over here, and spoils the total
            score = scores.load(key, query, lanes=lanes)
            top.set(k.select(score > top.get(), score, top.get()))
        shift = _finite(top.get())
        with k.loop(keys) as key:
            weight = elementary.exp(scores.load(key, query, lanes=lanes) - shift)
            scores.store(weight, key, query)
            total.set(total.get() + weight)
        shrink = elementary.exp(before - shift)
        shrinks.store(shrink, query)
        tops.store(top.get(), query)
        totals.store(k.fma(totals.load(query, lanes=lanes), shrink, total.get()), query)


def _normalise(k: Kernel, sums: Array, tops: Array, totals: Array, out: Array, logs: Array) -> None:
    for query, lanes in k.tiles(totals.shape[0], k.target.lanes):
        total = totals.load(query, lanes=lanes)
        total = k.select(total.eq(0), 1.0, total)
        logs.store(_finite(tops.load(query, lanes=lanes)) + elementary.log(total), 0, 0, query)
        totals.store(1 / total, query)
    _fill(k, out, lambda index, lanes: sums.load(*index, lanes=lanes) * totals.load(index[0]))


def _softmax(k: Kernel, scores: Array, logs: Array) -> None:
    def weight(index: list[Index], lanes: int) -> Value:
        return elementary.exp(scores.load(*index, lanes=lanes) - logs.load(index[1], lanes=lanes))

    _fill(k, scores, weight)
