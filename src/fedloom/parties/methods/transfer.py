"""Liu et al., "A Secure Federated Transfer Learning Framework", 2020.

The source has labels y = ±1. Each party maps its columns to u = tanh(W x + b). Over the M rows that they
share,

    L = mean(ln 2 - y s/2 + s²/8 - κ uA·uB),    s = Φ·uB,    Φ = mean of y uA over all the source's rows,

with κ = agreement/width. The chain rule is applied under encryption, since a row's own gradient would reveal
its label. There is one model per class, or one for two classes. The shared rows come first in both parties'
data.
"""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from fedloom.core.streams import stream
from fedloom.parties.packing import FRACTION, decode, encode
from fedloom.parties.paillier import Plain, objects
from fedloom.parties.party import Party

SLOT = 3 * FRACTION + 64


def _with_ones(x: Tensor) -> Tensor:
    return torch.cat([x, x.new_ones(len(x), 1)], 1)


class Mapper(Party):
    """`key` is the other party's, and `_own_key` its own."""

    def _layers(self, task: int) -> list[str]:
        return [f"{task}.hidden"] * bool(self.settings.hidden) + [f"{task}.last"]

    def on_start(self, tasks: int) -> int:
        settings, self._weights = self.settings, {}
        sizes = [self.x[0].size, *[settings.hidden] * bool(settings.hidden), settings.width]
        for task in range(tasks):
            for name, before, after in zip(self._layers(task), sizes, sizes[1:], strict=False):
                random = stream(settings.seed, "party", self.names.index(self.name), name)
                self.model[name] = random.uniform(-1, 1, (after, before + 1)) / math.sqrt(before)
                self._weights[name] = torch.from_numpy(self.model[name])
        self._optimizer, self._inputs = (
            self.optimizer(self._weights.values(), settings.l2),
            self.scaled(self.x),
        )
        return len(self.x)

    def _map(self, inputs: np.ndarray, task: int) -> np.ndarray:
        self._leaves = [torch.from_numpy(self.model[name]).requires_grad_() for name in self._layers(task)]
        self._u = torch.from_numpy(inputs)
        for weights in self._leaves:
            self._u = torch.tanh(_with_ones(self._u) @ weights.T)
        return self._u.detach().numpy()

    def on_swap_keys(self, key: Plain) -> Plain:
        self.key, self._own_key = key, self.on_new_key()
        return self._own_key

    def _step(self, task: int, sealed: np.ndarray, shared: int, common: np.ndarray | None = None) -> None:
        """M ∂L/∂u of a shared row is its row of `sealed`. With `common`, each row adds that times the
        last."""
        u, inputs = self._u.detach().numpy(), _with_ones(torch.from_numpy(self._inputs)).numpy()
        if self.settings.hidden:  # with the plain back end only
            rows, slopes = decode(sealed, 2 * FRACTION), np.zeros_like(u)
            slopes[:shared] = rows[:shared]
            slopes += 0 if common is None else np.outer(common, rows[-1])
            gradients = torch.autograd.grad(self._u, self._leaves, torch.from_numpy(slopes / shared))
        else:
            sums = []
            for slope, column in zip(1 - u.T**2, sealed.T, strict=True):
                weights = (slope[:shared, None] * inputs[:shared]).T
                weights = weights if common is None else np.column_stack([weights, (common * slope) @ inputs])
                sums.append(self.key.combine(encode(weights), column[:, None])[:, 0])
            opened = self.reveal(self.others[0], objects(sums), SLOT)
            gradients = (torch.from_numpy(decode(opened, 3 * FRACTION) / shared),)
        self._optimizer.zero_grad()
        for name, gradient in zip(self._layers(task), gradients, strict=True):
            self._weights[name].grad = gradient
        self._optimizer.step()


class Target(Mapper):
    def on_terms(self, task: int, outer: np.ndarray, linear: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        u = self._map(self._inputs, task)
        self._step(task, self.key.add(self.key.combine(encode(u), outer), linear), len(u))
        return self._own_key.encrypt(encode(u.T @ u)), self._own_key.encrypt(encode(u))

    def on_embed(self, task: int) -> np.ndarray:
        return self._own_key.encrypt(encode(self._map(self.scaled(self.new), task).T))


class Source(Mapper):
    def _connect(self) -> None:
        self._own_key = self.on_new_key()
        self.key = self.ask(self.others[0], "swap_keys", self._own_key)

    def _embed(self, task: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        u, y = self._map(self._inputs, task), 2 * self.y[:, task] - 1
        return u, y, y @ u / len(y)

    def train(self) -> Iterator[float | None]:
        self._connect()
        tasks = self.y.shape[1]
        self.on_start(tasks)
        shared = self.ask(self.others[0], "start", tasks)
        for _ in range(self.settings.rounds):
            loss = np.mean([self._epoch(task, shared) for task in range(tasks)])
            self.model["translators"] = np.array([self._embed(task)[2] for task in range(tasks)])
            yield float(loss)

    def _epoch(self, task: int, shared: int) -> float:
        (u, y, phi), kappa, key = self._embed(task), self.settings.agreement / self.settings.width, self.key
        outer, linear = np.outer(phi, phi) / 4, -np.outer(y[:shared], phi) / 2 - kappa * u[:shared]
        terms = self._own_key.encrypt(encode(outer)), self._own_key.encrypt(encode(linear, 2 * FRACTION))
        gram, theirs = self.ask(self.others[0], "terms", task, *terms)
        both = np.vstack([gram, theirs])
        loss = key.combine(encode(np.vstack([outer / 2, linear]).reshape(1, -1)), both.reshape(-1, 1))
        pull = key.combine(encode(np.concatenate([phi / 4, -y[:shared] / 2])[None]), both)
        self._step(
            task, np.vstack([key.times(theirs, -round(kappa * 2**FRACTION)), pull]), shared, y / len(y)
        )
        return math.log(2) + decode(self.reveal(self.others[0], loss, SLOT), 2 * FRACTION).item() / shared

    def predict(self) -> np.ndarray:
        self._connect()
        scores = [
            self.key.combine(encode(phi[None]), self.ask(self.others[0], "embed", task))[0]
            for task, phi in enumerate(self.model["translators"])
        ]
        return decode(self.reveal(self.others[0], objects(scores).T, SLOT), 2 * FRACTION)
