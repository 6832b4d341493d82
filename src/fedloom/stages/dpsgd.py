"""DP-SGD: Abadi et al., "Deep Learning with Differential Privacy", CCS 2016.

Each step takes every row with probability q, clips each row's gradient, adds noise to their sum, and divides
by the expected number of rows. A batch is padded with rows that count for nothing, so that a few recordings
serve all sizes.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fedloom.core.steps import FitStep
from fedloom.core.streams import seeded
from fedloom.core.trees import Batch, Output, Work, map_tensors
from fedloom.core.visit import Visit
from fedloom.core.weights import Weights
from fedloom.settings.errors import FedloomError
from fedloom.settings.run import RunSettings
from fedloom.stages.rows import Rows, Taps, clipped_sum

NOISE_VALUES = 1 << 21  # drawn at once
PROBED_ROWS = 5
Result = tuple[Output, Tensor, Weights]


def sampling(run: RunSettings, samples: int) -> tuple[float, int]:
    """A row's chance of being in a batch, and the steps of an epoch."""
    return min(1.0, run.batch_size / samples), math.ceil(samples / run.batch_size)


def sample_clip(run: RunSettings) -> float:
    return run.dp_sample_clip or run.dp_clip


def gaussian(rng: np.random.Generator, count: int, deviation: float) -> Tensor:
    """By Box and Muller's method, like `torch.randn`, whose seeds have only 32 bits. NumPy's own normal draws
    would take most of a step."""
    bits = torch.from_numpy(rng.bit_generator.random_raw(-(-count // 2)).view(np.int32))
    radius, angle = pairs = bits.float().view(2, -1)
    length = radius.abs_().add_(0.5).mul_(2.0**-31).log_().mul_(-2).sqrt_() * deviation
    torch.cos(angle.mul_(math.pi * 2.0**-31), out=radius)
    angle.sin_()
    return pairs.mul_(length).view(-1)[:count]


def _part(batch: Batch, rows: slice) -> Batch:
    own = {name: value for name, value in vars(batch).items() if name not in ("limit", "noise")}
    return batch.replace(**map_tensors(lambda tensor: tensor[rows], own))


@dataclasses.dataclass(frozen=True)
class PrivateStep(FitStep):
    """Its batches also have each row's `share` of the sum, the `limit` on a row's norm, and the `noise`."""

    at_once: bool = True  # or else a row at a time, which is right for any model

    def __call__(self, work: Work, batch: Batch) -> tuple[Work, None]:
        calls = itertools.count()

        def once(work: Work, batch: Batch) -> tuple[Weights, Work]:
            if next(calls):
                raise FedloomError("Under DP-SGD a step may take one gradient, and this one takes more.")
            return self.grad(work, batch)

        with torch.no_grad():
            return self.step(work, batch.replace(x=self.decode(batch.x)), once), None

    def differentiate(self, live: Work, batch: Batch, leaves: dict[str, Tensor]) -> Result:
        output, loss, total = (self._together if self.at_once else self._singly)(live, batch, leaves)
        return output, loss, Weights(leaves).unflat(batch.noise) + total

    def _together(self, live: Work, batch: Batch, leaves: dict[str, Tensor]) -> Result:
        with Taps(leaves) as taps:
            output = self.forward(live, batch)
            loss = self.loss(output, batch, live)
        return output, loss, clipped_sum(taps.rows(loss * len(batch.y)), batch.limit, batch.share)

    def _singly(self, live: Work, batch: Batch, leaves: dict[str, Tensor]) -> Result:
        total, results = Weights(leaves).zeros(), []
        for index in range(len(batch.y)):
            row = _part(batch, slice(index, index + 1))
            output, loss, grads = super().differentiate(live, row, leaves)
            total += clipped_sum(
                {name: Rows(each[None]) for name, each in grads.items()}, row.limit, row.share
            )
            results.append(map_tensors(Tensor.detach, (output, loss[None])))
        output, losses = map_tensors(lambda *parts: torch.cat(parts), *results)
        return output, losses.mean(), total


class _NoDropout(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if "dropout" in getattr(func, "__name__", "") else func(*args, **kwargs or {})


def works_at_once(step: PrivateStep, work: Work, batch: Batch, initial: Weights, classes: int) -> bool:
    """Whether one pass gives what a row at a time does, on made-up rows and weights."""
    with seeded(0, batch.x.device), _NoDropout():
        batch = _part(batch.replace(x=step.decode(batch.x)), slice(PROBED_ROWS))
        batch = batch.replace(
            x=torch.randn_like(batch.x) if batch.x.is_floating_point() else torch.randint_like(batch.x, 2),
            y=torch.arange(PROBED_ROWS, device=batch.y.device) % classes,
            share=torch.ones_like(batch.share),
            limit=torch.full_like(batch.limit, 1e-3),
            noise=torch.zeros_like(batch.noise),
        )
        weights = work.weights | initial.only(work.weights)
        work = work.replace(weights=weights.map(lambda each: each + 0.02 * torch.randn_like(each)))
        right = dataclasses.replace(step, at_once=False).grad(work, batch)[0]
        try:
            found = step.grad(work, batch)[0]
        except (RuntimeError, TypeError, ValueError, IndexError):
            return False
    return all((found[name] - each).norm() <= 1e-3 * each.norm() + 1e-9 for name, each in right.items())


class PrivateVisit(Visit):
    """A turn in which every fit is DP-SGD."""

    noise: float
    probed: dict[Hashable, bool]  # the site's memory of `works_at_once`

    @functools.cached_property
    def _draws(self) -> tuple[np.random.Generator, np.random.Generator]:
        return self.secret("batches"), self.secret("gradient noise")

    @property
    def processed(self) -> int:
        return self.steps * min(self.run.batch_size, self.samples)  # the true number is a secret

    @functools.cached_property
    def _granule(self) -> int:
        """Batches are padded to a multiple of this, which is about two deviations of their size."""
        return 8 * math.ceil(math.sqrt(self.run.batch_size) / 4)

    def fit(self, work: Work, **options: Any) -> Work:
        if options.get("rows") is not None or options.get("extra") or not options.get("training", True):
            raise FedloomError("Under DP-SGD a fit takes no `rows` or `extra`, and is in training mode.")
        return super().fit(work, **options)

    def _batches(
        self, samples: int, epoch: int, shuffle: bool, batch_norm: bool
    ) -> Iterator[tuple[np.ndarray, dict[str, Tensor]]]:
        (rate, steps), rng = sampling(self.run, samples), self._draws[0]
        most = max(1, NOISE_VALUES // sum(each.numel() for each in self._hooks.initial.params.values()))
        counts = rng.binomial(samples, rate, steps).tolist()
        for size, alike in itertools.groupby(counts, lambda count: max(1, -(-count // self._granule))):
            size *= self._granule
            while chunk := list(itertools.islice(alike, most)):
                places = [
                    np.resize(rng.choice(samples, min(size, samples), replace=False), size) for _ in chunk
                ]
                shares = (np.arange(size) < np.array(chunk)[:, None]) / (rate * samples)
                yield np.array(places), {"share": self._table.place(shares).to(self._hooks.net.dtype)}

    def _scan(self, step: FitStep, carry: Work, feed: Batch) -> Work:
        hooks, (steps, size), limit = self._hooks, feed.y.shape, sample_clip(self.run)
        length = sum(carry.weights[name].numel() for name in step.trainable)
        deviation = self.noise * limit / min(self.run.batch_size, self.samples)
        noise = (
            gaussian(self._draws[1], steps * length, deviation)
            .view(steps, length)
            .to(hooks.net.sample.device, hooks.net.dtype)
        )
        feed = feed.replace(noise=noise, limit=noise.new_full([steps], limit))
        private = PrivateStep(**vars(step))
        key = id(hooks), step.trainable, step.forward.__code__, step.loss.__code__
        if key not in self.probed:
            first = map_tensors(lambda each: each[0], feed)
            self.probed[key] = works_at_once(private, carry, first, hooks.initial, hooks.net.classes)
        if self.probed[key]:
            return self._runner.scan(
                private, carry, feed, rare=size > self.run.batch_size + 2 * self._granule
            )[0]
        singly = dataclasses.replace(private, at_once=False)
        return self._runner.eagerly(singly, carry, feed, "DP-SGD takes this model a row at a time")[0]
