"""Each row's own gradient, from one backward pass over the whole batch.

A layer's gradient for a row is a product of that row's input and of the gradient at that row's output. For a
linear layer it need not even be formed (Goodfellow, arXiv 2015; Bu et al., ICML 2023).
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fedloom.core.weights import Weights


class Rows(NamedTuple):
    """A parameter's gradient for row i: `left[i]`, or its outer product with `right[i]`."""

    left: Tensor
    right: Tensor | None = None

    def squares(self) -> Tensor:
        own = self.left.square().sum(tuple(range(1, self.left.ndim)))
        return own if self.right is None else own * self.right.square().sum(1)

    def total(self, factors: Tensor) -> Tensor:
        """The sum with a factor on each row. A row with the factor 0 may hold anything."""
        factors = factors.view(-1, *[1] * (self.left.ndim - 1))
        left = torch.where(factors > 0, self.left * factors, 0)
        return left.sum(0) if self.right is None else left.T @ torch.where(factors > 0, self.right, 0)


Found = Iterator[tuple[Tensor | None, Rows]]


def _linear(grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Found:
    if x.ndim == 2:
        yield from ((weight, Rows(grad, x)), (bias, Rows(grad)))
    else:
        yield weight, Rows(grad.flatten(1, -2).mT @ x.flatten(1, -2))
        yield bias, Rows(grad.flatten(1, -2).sum(1))


def _convolution(
    grad: Tensor, x: Tensor, weight: Tensor, bias: Any, stride: Any, padding: Any, dilation: Any, groups: int
) -> Found:
    """Channels go last, as the engine stores them."""
    if groups != 1:
        return
    if any(padding):
        x = functional.pad(x, (padding[1], padding[1], padding[0], padding[0]))
    patches = x.permute(0, 2, 3, 1)
    for axis, taps, step, gap in zip((1, 2), weight.shape[2:], stride, dilation, strict=True):
        patches = patches.unfold(axis, gap * (taps - 1) + 1, step)[..., ::gap]
    patches = patches.permute(0, 1, 2, 4, 5, 3)
    each = grad.flatten(2) @ patches.flatten(3).flatten(1, 2)
    yield weight, Rows(each.unflatten(2, patches.shape[3:]).permute(0, 1, 4, 2, 3))
    yield bias, Rows(grad.sum((2, 3)))


def _group_norm(grad: Tensor, x: Tensor, groups: int, weight: Any, bias: Any, eps: float) -> Found:
    for parameter, each in ((weight, grad * functional.group_norm(x, groups, eps=eps)), (bias, grad)):
        yield parameter, Rows(each.reshape(*x.shape[:2], -1).sum(2))


def _layer_norm(grad: Tensor, x: Tensor, shape: Any, weight: Any, bias: Any, eps: float) -> Found:
    for parameter, each in ((weight, grad * functional.layer_norm(x, shape, eps=eps)), (bias, grad)):
        yield parameter, Rows(each.reshape(len(x), -1, *shape).sum(1))


RULES: dict[Any, Callable[..., Found]] = {
    functional.linear: _linear,
    functional.conv2d: _convolution,
    functional.group_norm: _group_norm,
    functional.layer_norm: _layer_norm,
}


class Taps(TorchFunctionMode):
    """Notes the calls that have a rule. The result is right only if each parameter is used once, by such a
    call, on a first axis of rows that are never mixed; the caller must make sure of that."""

    def __init__(self, leaves: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._names = {id(leaf): name for name, leaf in leaves.items()}
        self._calls: list[tuple[Any, ...]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func in RULES and any(id(each) in self._names for each in (*args, *kwargs.values())):
            self._calls.append((get_gradient_edge(result), RULES[func], args, kwargs))
        return result

    def rows(self, total: Tensor) -> dict[str, Rows]:
        """The gradients of the terms of `total`, which is a sum over rows."""
        grads = torch.autograd.grad(total, [edge for edge, *_ in self._calls], allow_unused=True)
        with torch.no_grad():
            return {
                self._names[id(parameter)]: rows
                for grad, (_, rule, args, kwargs) in zip(grads, self._calls, strict=True)
                if grad is not None
                for parameter, rows in rule(grad, *args, **kwargs)
                if id(parameter) in self._names
            }


@torch.no_grad()
def clipped_sum(rows: Mapping[str, Rows], limit: Tensor, shares: Tensor) -> Weights:
    """Σ shares[i] · clip(row i, limit). A row that is not finite counts as zero."""
    norms = sum((each.squares() for each in rows.values()), torch.zeros_like(shares)).sqrt()
    factors = shares * (limit / norms).clamp(max=1)
    return Weights({name: each.total(factors) for name, each in rows.items()})
