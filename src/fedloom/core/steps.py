"""The two steps that a runner repeats: one that trains on a batch, and one that only computes from it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fedloom.core.trees import Batch, Output, Record, Work, map_tensors
from fedloom.core.weights import Weights

Grad = Callable[[Work, Batch], tuple[Weights, Work]]


@dataclass(frozen=True)
class Decoder:
    """Turns stored samples into the model's input. It runs inside the step, where it can be fused."""

    scale: float
    shift: float
    dtype: torch.dtype

    def __call__(self, x: Tensor) -> Tensor:
        if x.dtype == torch.uint8:
            return x.to(self.dtype) * self.scale + self.shift
        return x.to(self.dtype) if x.is_floating_point() else x


@dataclass(frozen=True)
class SweepStep:
    decode: Decoder
    function: Callable[[Work, Batch], Any]

    def __call__(self, work: Work, batch: Batch) -> tuple[Work, Any]:
        with torch.no_grad():
            return work, self.function(work, batch.replace(x=self.decode(batch.x)))


@dataclass(frozen=True)
class FitStep:
    decode: Decoder
    trainable: tuple[str, ...]
    forward: Callable[[Work, Batch], Output]
    loss: Callable[[Output, Batch, Work], Tensor]
    observe: Callable[[Output, Batch, Work], Work]
    step: Callable[[Work, Batch, Grad], Work]

    def __call__(self, work: Work, batch: Batch) -> tuple[Work, None]:
        with torch.no_grad():
            return self.step(work, batch.replace(x=self.decode(batch.x)), self.grad), None

    def grad(self, work: Work, batch: Batch) -> tuple[Weights, Work]:
        """The gradient of the loss at `work.weights`, and the work as this forward pass leaves it.

        That work has the updated buffers and statistics; drop it for a gradient that should leave no trace.
        A parameter that the loss does not reach gets no gradient.
        """
        leaves = {name: work.weights[name].detach().requires_grad_() for name in self.trainable}
        buffers = Weights(None, {name: buffer.clone() for name, buffer in work.weights.buffers.items()})
        with torch.enable_grad():
            live = work.replace(weights=work.weights | Weights(leaves) | buffers)
            output, loss, grads = self.differentiate(live, batch, leaves)
        output, loss, tally = map_tensors(Tensor.detach, output), loss.detach(), work.tally
        tally = Record(
            last=loss.to(tally.last.dtype),
            loss=tally.loss + loss * len(batch.y),
            correct=tally.correct + (output.logits.argmax(1) == batch.y).sum(),
            seen=tally.seen + len(batch.y),
        )
        return grads, self.observe(output, batch, work.replace(weights=work.weights | buffers, tally=tally))

    def differentiate(
        self, live: Work, batch: Batch, leaves: dict[str, Tensor]
    ) -> tuple[Output, Tensor, Weights]:
        output = self.forward(live, batch)
        loss = self.loss(output, batch, live)
        found = torch.autograd.grad(loss, [*leaves.values()], allow_unused=True) if loss.requires_grad else ()
        grads = {name: grad for name, grad in zip(leaves, found, strict=False) if grad is not None}
        return output, loss, Weights(grads)
