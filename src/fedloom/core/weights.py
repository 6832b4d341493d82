"""A model's tensors as one vector, so that an update rule can be written as its paper writes it."""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

Scalar = float | Tensor


def largest(tensor: Tensor, count: int) -> Tensor:
    """A mask of the `count` entries of largest magnitude; of equals, the first."""
    sizes = tensor.abs().flatten().numpy(force=True)
    least = np.partition(sizes, -count)[-count] if count else np.inf
    mask = sizes > least
    mask[np.flatnonzero(sizes == least)[: count - np.count_nonzero(mask)]] = True
    return torch.from_numpy(mask).to(tensor.device).view(tensor.shape)


class Weights(Mapping[str, Tensor]):
    """Named parameters and buffers. Immutable.

    Arithmetic acts on parameters only, and the left operand decides the names: in `a + b` and `a - b`, a
    parameter that `b` lacks stays as it is, and the buffers of `a` ride along unchanged. So
    `weights - lr * grads` is a step even when `grads` covers the head alone, and no running variance is
    ever stepped or penalised. `a | b` takes every tensor that `b` has from `b`.
    """

    __slots__ = ("_buffers", "_params")
    __array_ufunc__ = None  # a NumPy scalar on the left defers to __rmul__

    def __init__(
        self, params: Mapping[str, Tensor] | None = None, buffers: Mapping[str, Tensor] | None = None
    ) -> None:
        self._params = dict(params or {})
        self._buffers = dict(buffers or {})

    @property
    def params(self) -> "Weights":
        return Weights(self._params)

    @property
    def buffers(self) -> "Weights":
        return Weights(None, self._buffers)

    def __getitem__(self, name: str) -> Tensor:
        return self._params[name] if name in self._params else self._buffers[name]

    def __iter__(self) -> Iterator[str]:
        yield from self._params
        yield from self._buffers

    def __len__(self) -> int:
        return len(self._params) + len(self._buffers)

    def __repr__(self) -> str:
        return f"Weights({', '.join(f'{name}{list(tensor.shape)}' for name, tensor in self.items())})"

    def only(self, names: Iterable[str]) -> "Weights":
        wanted = set(names)
        return Weights(
            {name: tensor for name, tensor in self._params.items() if name in wanted},
            {name: tensor for name, tensor in self._buffers.items() if name in wanted},
        )

    def without(self, names: Iterable[str]) -> "Weights":
        return self.only(set(self).difference(names))

    def __or__(self, other: "Weights") -> "Weights":
        return Weights(self._params | other._params, self._buffers | other._buffers)

    def map(self, function: Callable[..., Tensor], *others: "Weights") -> "Weights":
        """Apply `function` to each parameter and its namesakes in `others`."""
        params = {
            name: function(tensor, *(other[name] for other in others))
            for name, tensor in self._params.items()
        }
        return Weights(params, self._buffers)

    def _pairwise(self, function: Callable[[Tensor, Any], Tensor], other: "Weights | Scalar") -> "Weights":
        if isinstance(other, Weights):
            return self.map(function, other)
        return self.map(lambda tensor: function(tensor, other))

    def _additive(self, function: Callable[[Tensor, Any], Tensor], other: "Weights | Scalar") -> "Weights":
        return self | (self.only(other) if isinstance(other, Weights) else self)._pairwise(function, other)

    def __add__(self, other: "Weights | Scalar") -> "Weights":
        return self._additive(operator.add, other)

    def __sub__(self, other: "Weights | Scalar") -> "Weights":
        return self._additive(operator.sub, other)

    def __mul__(self, other: "Weights | Scalar") -> "Weights":
        return self._pairwise(operator.mul, other)

    def __truediv__(self, other: "Weights | Scalar") -> "Weights":
        return self._pairwise(operator.truediv, other)

    def __neg__(self) -> "Weights":
        return self.map(operator.neg)

    __radd__ = __add__
    __rmul__ = __mul__

    def zeros(self) -> "Weights":
        """Zeros in the shape of the parameters, without buffers."""
        return self.params.map(torch.zeros_like)

    def dot(self, other: "Weights") -> Tensor:
        """The inner product over the parameters that both have."""
        terms = [(tensor * other[name]).sum() for name, tensor in self._params.items() if name in other]
        return sum(terms[1:], terms[0])

    def norm(self) -> Tensor:
        return self.dot(self).sqrt()

    def clip(self, limit: Scalar) -> "Weights":
        """Scale down to a norm of at most `limit`."""
        return self * (limit / self.norm()).clamp(max=1)

    def toward(self, other: "Weights", share: Scalar) -> "Weights":
        """The parameters moved a `share` of the way to `other`, with the buffers of `other`."""
        return (self + share * (other - self)) | other.buffers

    def gradient(self, loss: Callable[["Weights"], Tensor]) -> "Weights":
        """The gradient of `loss` at these parameters, for a server. A client's step uses `grad`."""
        live = self.map(lambda tensor: tensor.detach().requires_grad_())
        found = torch.autograd.grad(loss(live), [*live._params.values()], materialize_grads=True)
        return Weights(dict(zip(self._params, found, strict=True)))

    def unflat(self, vector: Tensor) -> "Weights":
        """The inverse of `flat`: these weights, with their parameters read from `vector`."""
        parts = iter(vector.split([tensor.numel() for tensor in self._params.values()]))
        return self.map(lambda tensor: next(parts).view(tensor.shape))

    def flat(self) -> Tensor:
        """The parameters end to end."""
        return torch.cat([tensor.flatten() for tensor in self._params.values()])
