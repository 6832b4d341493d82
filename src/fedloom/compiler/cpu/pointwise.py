"""Lowering rules for element-wise operators, fills, concatenation, padding and reductions."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from fedloom.compiler.cpu.builder import RULES, Builder, rule
from fedloom.compiler.cpu.kernels import elementary
from fedloom.compiler.cpu.kernels.elementary import maximum, minimum
from fedloom.compiler.cpu.kernels.emit import Value
from fedloom.compiler.cpu.kernels.jit import host
from fedloom.compiler.cpu.operations import Assemble
from fedloom.compiler.cpu.values import KINDS, Expression, Formula, Unsupported, View, fresh, leader, number

aten = torch.ops.aten


def _intrinsic(name: str) -> Callable[[Value], Value]:
    return lambda x: x.k.intrinsic(name, x)


def _sign(x: Value) -> Value:
    return x.k.cast(x > 0, x.kind) - x.k.cast(x < 0, x.kind)


# Operands are converted to the result's type first.
ANY_TYPE: dict[Any, Callable[..., Value]] = {
    aten.mul: operator.mul,
    aten.neg: operator.neg,
    aten.maximum: maximum,
    aten.minimum: minimum,
    aten.clamp_min: maximum,
    aten.clamp_max: minimum,
    aten.relu: lambda x: maximum(x, 0),
    aten.bitwise_and: operator.and_,
    aten.bitwise_or: operator.or_,
    aten.logical_and: operator.and_,
    aten.logical_or: operator.or_,
    aten.logical_not: lambda x: x.eq(0),
    aten.bitwise_not: lambda x: x ^ (1 if x.kind.width == 1 else -1),
}
FLOATS: dict[Any, Callable[..., Value]] = {
    aten.div: operator.truediv,
    aten.reciprocal: lambda x: 1 / x,
    aten.abs: _intrinsic("fabs"),
    aten.sqrt: _intrinsic("sqrt"),
    aten.rsqrt: lambda x: 1 / x.k.intrinsic("sqrt", x),
    aten.sign: _sign,
    aten.sgn: _sign,
    aten.exp: elementary.exp,
    aten.expm1: elementary.expm1,
    aten.log: elementary.log,
    aten.log1p: elementary.log1p,
    aten.sigmoid: elementary.sigmoid,
    aten.tanh: elementary.tanh,
    aten.sigmoid_backward: lambda grad, y: grad * (1 - y) * y,
    aten.tanh_backward: lambda grad, y: grad * (1 - y * y),
}
COMPARISONS: dict[Any, Callable[..., Value]] = {
    aten.eq: Value.eq,
    aten.ne: Value.ne,
    aten.lt: operator.lt,
    aten.le: operator.le,
    aten.gt: operator.gt,
    aten.ge: operator.ge,
}
POWERS: dict[float, Callable[[Value], Value]] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: FLOATS[aten.sqrt],
    -0.5: FLOATS[aten.rsqrt],
    -1: FLOATS[aten.reciprocal],
}


def formula(
    b: Builder, node: Node, function: Callable[..., Value], *operands: Any, dtype: Any = None
) -> Formula:
    """Apply `function` to `operands`, in the node's shape, and in `dtype` or else the node's own."""
    result = node.meta["val"]
    return Formula(
        function,
        tuple(b.operand(each, result.shape, dtype or result.dtype) for each in operands),
        result.dtype,
    )


def _plain(
    function: Callable[..., Value], floats: bool, b: Builder, node: Node, *operands: Any, **options: Any
) -> Formula:
    if any(options.values()) or (floats and node.meta["val"].dtype != torch.float32):
        raise Unsupported
    return formula(b, node, function, *operands)


def _compare(function: Callable[..., Value], b: Builder, node: Node, *operands: Any) -> Formula:
    recorded: Any = [each.meta["val"] if isinstance(each, Node) else each for each in node.args]
    dtype = torch.result_type(*recorded)
    beyond_bytes = dtype == torch.uint8 and isinstance(operands[1], int) and not 0 <= operands[1] <= 255
    if dtype not in KINDS or beyond_bytes:
        raise Unsupported
    return formula(b, node, function, *operands, dtype=dtype)


RULES.update({op: functools.partial(_plain, function, False) for op, function in ANY_TYPE.items()})
RULES.update({op: functools.partial(_plain, function, True) for op, function in FLOATS.items()})
RULES.update({op: functools.partial(_compare, function) for op, function in COMPARISONS.items()})


@rule(aten.add, aten.sub, aten.rsub)
def _add(b: Builder, node: Node, first: Any, second: Any, alpha: float = 1) -> Formula:
    packet = node.target.overloadpacket  # type: ignore[union-attr]
    combine = operator.add if packet == aten.add else operator.sub
    if node.meta["val"].dtype == torch.bool:
        combine = operator.or_
    operands = (second, first) if packet == aten.rsub else (first, second)
    if alpha != 1 and node.meta["val"].dtype == torch.float32:  # as in PyTorch, the product is not rounded
        factor = alpha if packet == aten.add else -alpha
        name = "fmuladd" if "-fma" in host()[1].split(",") else "fma"  # the first rounds a constant product
        return formula(b, node, lambda x, y: x.k.intrinsic(name, y, float(factor), x), *operands)
    return formula(b, node, combine if alpha == 1 else lambda x, y: combine(x, y * alpha), *operands)


@rule(aten.pow.Tensor_Scalar)
def _pow(b: Builder, node: Node, x: Expression, exponent: float) -> Formula:
    if exponent not in POWERS or node.meta["val"].dtype != torch.float32:
        raise Unsupported
    return formula(b, node, POWERS[exponent], x)


@rule(aten.clamp, aten.hardtanh)
def _clamp(b: Builder, node: Node, x: Expression, low: Any = None, high: Any = None) -> Expression:
    if node.target == aten.hardtanh.default:
        low, high = -1 if low is None else low, 1 if high is None else high
    x = x if low is None else formula(b, node, maximum, x, low)
    return x if high is None else formula(b, node, minimum, x, high)


@rule(aten.threshold_backward)
def _threshold_backward(b: Builder, node: Node, grad: Expression, x: Expression, limit: float) -> Formula:
    if grad.dtype != x.dtype:
        raise Unsupported
    return formula(b, node, lambda grad, x, limit: x.k.select(x <= limit, 0, grad), grad, x, limit)


@rule(aten.isnan)
def _isnan(b: Builder, node: Node, x: Expression) -> Formula:
    return formula(b, node, lambda value: value.ne(value), x, dtype=x.dtype)


@rule(aten.where.self)
def _where(b: Builder, node: Node, condition: Expression, first: Any, second: Any) -> Formula:
    choice = formula(b, node, lambda test, x, y: test.k.select(test, x, y), first, second)
    return Formula(
        choice.function, (b.operand(condition, choice.shape, torch.bool), *choice.operands), choice.dtype
    )


@rule(aten.masked_fill)
def _masked_fill(b: Builder, node: Node, x: Expression, mask: Expression, value: Any) -> Formula:
    return _where(b, node, mask, value, x)


@rule(aten._to_copy, aten.clone, aten.lift_fresh_copy)
def _convert(b: Builder, node: Node, x: Expression, **_: Any) -> Expression:
    return b.operand(x, node.meta["val"].shape, node.meta["val"].dtype)


@rule(aten.copy)
def _copy(b: Builder, node: Node, _: Expression, source: Expression, *blocking: bool) -> Expression:
    return _convert(b, node, source)


def _filled(find: Callable[..., Any], b: Builder, node: Node, *args: Any, **_: Any) -> Expression:
    return b.operand(find(*args), node.meta["val"].shape, node.meta["val"].dtype)


_ZEROS = (aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero, aten.empty, aten.empty_like, aten.new_empty)
RULES.update(dict.fromkeys(_ZEROS, functools.partial(_filled, lambda *_: 0)))
RULES.update(
    dict.fromkeys((aten.ones, aten.ones_like, aten.new_ones), functools.partial(_filled, lambda *_: 1))
)
_FULL = (aten.full, aten.full_like, aten.new_full, aten.fill, aten.scalar_tensor)
RULES.update(dict.fromkeys(_FULL, functools.partial(_filled, lambda *args: args[-1])))


@rule(aten.sum, aten.amax, aten.amin)
def _reduce(
    b: Builder, node: Node, x: Expression, dim: Any = None, keepdim: bool = False, **_: Any
) -> Expression:
    result, rank = node.meta["val"], len(x.shape)
    if result.dtype not in (torch.float32, torch.int64):
        raise Unsupported
    axes = [axis % max(rank, 1) for axis in dim] if dim else range(rank)
    how = node.target.overloadpacket.__name__  # type: ignore[union-attr]
    reduced = b.reduce(how, b.operand(x, x.shape, result.dtype), axes)
    return reduced.apply(lambda tensor: tensor.view(result.shape))


@rule(aten.cat)
def _cat(b: Builder, node: Node, parts: list[Expression], dim: int = 0) -> View:
    result = node.meta["val"]
    out = fresh(result.shape, result.dtype, leader(*parts).order)
    sizes = [part.shape[dim] for part in parts]
    places = [out.apply(lambda tensor, i=i: tensor.split(sizes, dim)[i]) for i in range(len(parts))]  # type: ignore[misc]
    b.add(
        Assemble(
            [
                (place, b.operand(part, part.shape, out.dtype))
                for place, part in zip(places, parts, strict=True)
            ]
        )
    )
    return out


@rule(aten.constant_pad_nd)
def _pad(b: Builder, node: Node, x: Expression, pad: list[int], value: float = 0) -> View:
    margins = [*zip(pad[::2], pad[1::2], strict=True), *[(0, 0)] * (len(x.shape) - len(pad) // 2)][::-1]
    cuts = tuple(slice(max(-a, 0), n - max(-z, 0)) for n, (a, z) in zip(x.shape, margins, strict=True))
    cropped = b.viewed(x, lambda tensor: tensor[cuts])
    return b.padded(cropped, [(max(a, 0), max(z, 0)) for a, z in margins], leader(x).order, value)


@rule(aten.flip)
def _flip(b: Builder, node: Node, x: Expression, axes: list[int]) -> Expression:
    return b.flipped(x, {axis % len(x.shape) for axis in axes}, leader(x).order) if x.shape else x


@rule(aten.slice_backward, aten.select_backward)
def _embed(b: Builder, node: Node, grad: Expression, sizes: list[int], *place: int) -> View:
    out = fresh(sizes, grad.dtype)
    cut = aten.slice.Tensor if node.target == aten.slice_backward.default else aten.select.int
    b.add(
        Assemble([(out, number(0, sizes, out.dtype)), (out.apply(lambda tensor: cut(tensor, *place)), grad)])
    )
    return out
