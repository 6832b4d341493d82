"""Lowering rules for convolutions and max-pooling. Images and filters are channels last."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch.fx import Node

from fedloom.compiler.cpu import blocks, depthwise, grouped, lines, nesting, spreading, unpadded, volumes
from fedloom.compiler.cpu.builder import Builder, backwards, inside, rule
from fedloom.compiler.cpu.geometry import LAST, Geometry, permuted
from fedloom.compiler.cpu.kernels import halves, packing, winners, winograd
from fedloom.compiler.cpu.kernels.emit import Value
from fedloom.compiler.cpu.kernels.product import MAX_WINDOW
from fedloom.compiler.cpu.operations import Assemble, Map, Product
from fedloom.compiler.cpu.products import multiply
from fedloom.compiler.cpu.rewrite import Pair, pool, unpool
from fedloom.compiler.cpu.values import (
    Expression,
    Formula,
    View,
    fresh,
    leader,
    merged,
    number,
    rearrange,
    regroup,
)
from fedloom.compiler.widening import round_to_bfloat16

aten = torch.ops.aten
SHORTEST_ODD_SIDE = 9  # below this, one more row costs much of what Winograd's transform saves
FEWEST_PIXELS = 96  # in a batch, for it to pay in the weight's gradient
WIDE = 128  # filters, from which a copy of all patches costs their gradient little
MOST_UNFOLDED = 1 << 22  # values in that copy


@dataclass(frozen=True)
class Convolved:
    """A convolution whose lowering is deferred, to fuse it with the max-pooling that alone reads it."""

    padded: View
    weight: View
    bias: Expression | None
    geometry: Geometry
    mirrored: bool = False  # whether to take the taps in reverse, which only Winograd's transform can

    def compute(self, b: Builder, window: Pair | None) -> tuple[Expression, View]:
        """Lower it, pooled over `window` if there is one.

        Returns the result, and the indices of the maxima.
        """
        weight = permuted(self.weight, 2, 3, 1, 0)
        before_pooling = b.stored(self.bias, (0,)) if window and self.bias is not None else None
        if window == (2, 2) and nesting.nests(b, self.padded, weight, self.geometry):
            both = nesting.convolve(b, self.padded, weight, self.geometry, before_pooling)
        elif self.winograd_is_faster(b, window):
            filters = backwards(b.stored(weight, (2, 0, 1, 3)), (0, 1) if self.mirrored else ())
            if window:
                both = blocks.pooled(b, self.padded, filters, before_pooling)
            else:
                both = blocks.whole(b, self.padded, filters)
        else:
            both = multiply(
                b, self.geometry.patches(self.padded, window), weight, 3, 2 * bool(window), before_pooling
            )
        sums, places = (permuted(each, 0, 3, 1, 2) for each in both)
        return sums if window else _biased(b, sums, self.bias), places

    def winograd_is_faster(self, b: Builder, window: Pair | None) -> bool:
        geometry = self.geometry
        outputs, inputs, *taps = self.weight.shape
        images, rows, columns = geometry.patches(self.padded).shape[:3]
        fits = window == (2, 2) if window else rows % 2 == columns % 2 == 0
        if not fits or geometry.stride != (1, 1) or geometry.dilation != (1, 1) or max(taps) > 7:
            return False
        # Cycles per block: the products, the two transforms, and its share of preparing the filters.
        into, out = (math.ceil(channels / b.target.lanes) for channels in (inputs, outputs))
        shared = 0 if self.weight.storage.steady else 8 * inputs * out / (images * rows * columns / 4)
        return (
            winograd.count(taps) * (0.6 * inputs * out + 3 * into + 3 * out + shared)
            < 2 * math.prod(taps) * inputs * out
        )


@dataclass(frozen=True)
class Unpooled:
    """The gradient of a max-pooling's input, kept sparse: its output's gradient and the maxima's indices."""

    grad: View
    places: View
    window: Pair
    shape: Sequence[int]

    def compute(self, b: Builder) -> View:
        """Materialise the dense gradient."""
        out = fresh(self.shape, self.grad.dtype, leader(self.places).order)
        ragged = any(side % size for side, size in zip(self.shape[2:], self.window, strict=True))
        pieces: list[Any] = _zeroed(out) if ragged else []
        for place, spot in enumerate(_spots(out, self.window)):
            pieces.append(
                (spot, Formula(functools.partial(_won, place), (self.grad, self.places), out.dtype))
            )
        b.add(Assemble(pieces, name="unpool"))
        return out


def _won(place: int, grad: Value, winner: Value) -> Value:
    return grad.k.select(winner.eq(place), grad, 0)


def _spots(images: Any, window: Pair) -> list[Any]:
    """For each position in a pooling window, a view of that position in all windows."""

    def spot(place: tuple[int, ...], tensor: torch.Tensor) -> torch.Tensor:
        for axis, size in enumerate(window, 2):
            tensor = tensor.unfold(axis, size, size)[..., place[axis - 2]]
        return tensor

    return [
        rearrange(images, functools.partial(spot, place)) for place in itertools.product(*map(range, window))
    ]


def _user(node: Node) -> Any:
    return next(iter(node.users))


def _feeds_only(node: Node, target: Any) -> bool:
    return len(node.users) == 1 and _user(node).target == target


def _biased(b: Builder, sums: Expression, bias: Expression | None) -> Expression:
    if bias is None:
        return sums
    column = rearrange(bias, lambda tensor: tensor.view(-1, *[1] * (len(sums.shape) - 2)))
    spread = b.operand(column, sums.shape, sums.dtype)
    return Formula(operator.add, (sums, spread), sums.dtype)


@rule(aten.convolution.default)
def _convolution(b: Builder, node: Node, x: Expression, weight: Expression, bias: Any, *options: Any) -> Any:
    """A transposed convolution is the input's gradient of a plain one with the same weight."""
    if volumes.takes_lines(x, weight, options):
        return _biased(b, lines.forward(b, x, weight, options[1]), bias)
    geometry, weight, transposed = Geometry.of(weight, options), b.stored(weight, LAST), options[3]
    if transposed:
        out = _input_gradient(b, b.stored(x, LAST), weight, geometry, node.meta["val"].shape)
        return _biased(b, out, bias)
    last = _user(node) if b.rounded and _feeds_only(node, round_to_bfloat16) else node
    if geometry.groups == 1 and _feeds_only(last, pool) and math.prod(_user(last).args[1]) <= MAX_WINDOW:
        return Convolved(b.padded(x, geometry.margins, LAST), weight, bias, geometry)
    return _biased(b, _forward(b, x, weight, geometry), bias)


def _forward(b: Builder, x: Expression, weight: View, geometry: Geometry) -> Expression:
    if geometry.groups > 1:
        return (depthwise if depthwise.applies(weight, geometry) else grouped).forward(b, x, weight, geometry)
    if _skips_padding(b, x.shape, weight, geometry):
        return unpadded.forward(b, x, weight, geometry)
    return _convolve(b, x, weight, geometry)


def _skips_padding(b: Builder, shape: Sequence[int], weight: View, geometry: Geometry) -> bool:
    """Whether images of this shape are so small that the taps within them beat any sum over all taps."""
    return unpadded.pays(
        geometry, shape, weight.shape[0], bool(_whole_block_margins(b, shape, weight, geometry))
    )


def _whole_block_margins(
    b: Builder, shape: Sequence[int], weight: View, geometry: Geometry
) -> list[Pair] | None:
    """The padding under which Winograd's transform pays for images of this shape; None if it does not.

    An output of odd height or width gets one more row or column, to fill its last blocks.
    """
    margins, sides = geometry.margins[:2], []
    for side, taps, padding in zip(shape[2:], geometry.taps, geometry.padding, strict=True):
        outputs = side + 2 * padding - taps + 1
        if outputs % 2 and outputs < SHORTEST_ODD_SIDE:
            return None
        margins.append((padding, padding + outputs % 2))
        sides.append(side + sum(margins[-1]))
    planned = Convolved(fresh((*shape[:2], *sides), weight.dtype, LAST), weight, None, geometry)
    return margins if planned.winograd_is_faster(b, None) else None


def _convolve(
    b: Builder, x: Expression, weight: View, geometry: Geometry, mirrored: bool = False
) -> Expression:
    margins = _whole_block_margins(b, x.shape, weight, geometry) or geometry.margins
    out = Convolved(b.padded(x, margins, LAST), weight, None, geometry, mirrored).compute(b, None)[0]
    rows, columns = (
        side + before - after for side, (before, after) in zip(out.shape[2:], margins[2:], strict=True)
    )
    return rearrange(out, lambda tensor: tensor[:, :, :rows, :columns])


@rule(round_to_bfloat16)
def _round(b: Builder, node: Node, x: Any) -> Any:
    """A deferred convolution is rounded along with its pooling."""
    return x if isinstance(x, Convolved) else Formula(halves.rounded, (x,), x.dtype)


@rule(pool)
def _pool(b: Builder, node: Node, x: Any, window: Pair) -> tuple[Expression, View]:
    if isinstance(x, Convolved):
        both = x.compute(b, window)
        cast(Product, b.operations[-1]).rounded = b.rounded
        return both
    spots = tuple(_spots(x, window))
    best, places = (fresh(spots[0].shape, dtype, leader(x).order) for dtype in (x.dtype, torch.uint8))
    picks = [Formula(functools.partial(_picked, i), spots, out.dtype) for i, out in enumerate((best, places))]
    b.add(Map([(best, picks[0]), (places, picks[1])]))
    return best, places


def _picked(which: int, *window: Value) -> Value:
    return winners.pick(window[0].k, list(window))[which]


@rule(unpool)
def _unpool(
    b: Builder, node: Node, grad: Expression, places: View, window: Pair, shape: Sequence[int]
) -> Any:
    unpooled = Unpooled(b.stored(grad, places.order), places, window, shape)
    if _feeds_only(node, aten.convolution_backward.default):
        user = _user(node)
        if len(window) == 2 and user.args[0] is node and not user.args[7] and user.args[9] == 1:
            return unpooled
    return unpooled.compute(b)


@rule(aten.convolution_backward.default)
def _backward(
    b: Builder, node: Node, grad: Any, x: Expression, weight: Expression, _: Any, *options: Any
) -> list[Any]:
    if volumes.takes_lines(x, weight, options[:6]):  # `rewrite` has taken the bias's gradient apart
        return [*lines.backward(b, grad, x, weight, options[1]), None]
    geometry, weight, transposed = Geometry.of(weight, options[:6]), b.stored(weight, LAST), options[3]
    for_x, for_weight, for_bias = options[6]
    grad_x: Expression | None
    if isinstance(grad, Unpooled):
        padded = b.padded(x, geometry.margins, LAST)
        grad_padded = fresh(padded.shape, padded.dtype, LAST) if for_x else None
        grad_weight = _sparse_backward(b, grad, geometry, padded, weight, grad_padded, for_weight)
        grad, grad_x = grad.grad, grad_padded and inside(grad_padded, geometry.margins)
    elif transposed:
        grad = b.stored(grad, LAST)
        grad_x = _forward(b, grad, weight, geometry) if for_x else None
        grad_weight = _weight_gradient(b, b.stored(x, LAST), grad, weight, geometry) if for_weight else None
    else:
        grad = b.stored(grad, LAST)
        grad_x = _input_gradient(b, grad, weight, geometry, x.shape) if for_x else None
        grad_weight = _weight_gradient(b, grad, x, weight, geometry) if for_weight else None
    grad_bias = b.reduce("sum", grad, (0, 2, 3)).apply(torch.flatten) if for_bias else None
    return [grad_x, grad_weight, grad_bias]


def _input_gradient(
    b: Builder, grad: View, weight: View, geometry: Geometry, shape: Sequence[int]
) -> Expression:
    """The gradient of images of this `shape`. Where it pays, it is a convolution with mirrored filters."""
    back, filters = geometry.mirrored(), permuted(weight, 1, 0, 2, 3)
    if math.prod(shape[2:]) > 2 * math.prod(grad.shape[2:]):  # the mirrored filters would mostly see padding
        back = None
    if depthwise.applies(weight, geometry):
        return depthwise.input_gradient(b, grad, weight, geometry, shape)
    if geometry.groups > 1:
        if back:
            return grouped.input_gradient(b, grad, weight, back)
    elif _skips_padding(b, shape, weight, geometry):
        return unpadded.input_gradient(b, grad, weight, geometry, shape)
    elif back and (back.reach == (0, 0) or _whole_block_margins(b, grad.shape, filters, back)):
        return _convolve(b, grad, filters, back, mirrored=True)
    return spreading.input_gradient(b, grad, weight, geometry, shape)


def _weight_gradient(b: Builder, grad: View, x: Expression, weight: View, geometry: Geometry) -> Expression:
    if geometry.groups > 1:
        method = depthwise if depthwise.applies(weight, geometry) else grouped
        return method.weight_gradient(b, grad, x, geometry)
    margins = _whole_block_margins(b, x.shape, weight, geometry)
    if grad.shape[0] * math.prod(grad.shape[2:]) < FEWEST_PIXELS:
        margins = None
    if unpadded.pays(geometry, x.shape, weight.shape[0], bool(margins)):
        return unpadded.weight_gradient(b, grad, x, geometry)
    if margins:
        even = b.padded(grad, [(0, after - before) for before, after in margins], LAST)
        out = blocks.filter_gradient(b, b.padded(x, margins, LAST), even, permuted(weight, *LAST).shape)
    else:
        patches = geometry.patches(b.padded(x, geometry.margins, LAST))
        pixels = math.prod(patches.shape[:3])
        if weight.shape[0] >= WIDE and pixels <= packing.MAX_DEPTH and patches.footprint <= MOST_UNFOLDED:
            patches = b.stored(patches, range(6))  # as one matrix, which is packed
        out = multiply(b, permuted(grad, 1, 0, 2, 3), patches, 3)[0]
    return permuted(out, 0, 3, 1, 2)


def _zeroed(*outs: View | None) -> list[Any]:
    return [(out, number(0, out.shape, out.dtype)) for out in outs if out]


def _sparse_backward(
    b: Builder,
    grad: Unpooled,
    geometry: Geometry,
    padded: View,
    weight: View,
    grad_padded: View | None,
    for_weight: bool,
) -> Any:
    """Lower a convolution's gradients from a sparse `Unpooled`.

    Fills `grad_padded`, and returns the weight's.
    """
    grad_weight = fresh(weight.shape, weight.dtype, LAST) if for_weight else None
    patches, filters = geometry.patches(padded, grad.window), permuted(weight, *LAST)
    taps = merged(filters.shape[1:], [patches.strides[5:], filters.strides[1:]], range(3))
    if not taps[-1] or patches.strides[5 + taps[-1][-1]] != 1:
        taps.append([])

    def runs(view: View, kept: int) -> View:
        return regroup(
            view, [*([axis] for axis in range(kept)), *([kept + axis for axis in run] for run in taps)]
        )

    live = [permuted(each, *LAST) for each in (grad.grad, grad.places)]
    if grad_padded:
        arguments = [runs(geometry.patches(grad_padded, grad.window), 5), runs(filters, 1), *live]
        b.add(Assemble(_zeroed(grad_padded), winners.input_gradient, arguments, "winners"))
    if (
        grad_weight
        and weight.shape[1] <= b.target.lanes // 4
        and math.prod(grad.window) <= winners.NARROW_WINDOW
    ):
        arguments = [patches, permuted(grad_weight, *LAST), *live]
        b.add(Assemble([], winners.narrow_weight_gradient, arguments, "winners", [grad_weight]))
    elif grad_weight:
        arguments = [runs(patches, 5), runs(permuted(grad_weight, *LAST), 1), *live]
        b.add(Assemble(_zeroed(grad_weight), winners.weight_gradient, arguments, "winners"))
    return grad_weight
