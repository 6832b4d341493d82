"""The three things that a worker does for clients: census, train and score.

A task maps (message, state) of a few clients to results. It changes nothing, so any worker can run it, again
if need be.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from fedloom.core.client import Client
from fedloom.core.messages import Totals, size
from fedloom.core.runner import Runner
from fedloom.core.streams import derive, reseed, restoring
from fedloom.core.table import Table
from fedloom.core.trees import Message, State, flatten, map_tensors
from fedloom.core.visit import Visit
from fedloom.settings.errors import Diverged


class Order(NamedTuple):
    client: int
    message: Message
    state: State | None  # None until the client has trained


class Task(NamedTuple):
    kind: Literal["census", "train", "score", "export"]  # an export returns the model that a score would use
    round: int  # which is the version of the model in its messages
    orders: list[Order]


class Trained(NamedTuple):
    state: State
    loss: float | None
    correct: int
    seen: int
    bytes_up: int
    scalars: dict[str, float]


class Scored(NamedTuple):
    """Losses are sums over samples."""

    train_loss: float
    train_correct: int
    test_loss: float
    test_correct: int
    test_probabilities: np.ndarray


@dataclass
class Done:
    """A task's results by client, the sum of its uploads, and the steps that each engine path took."""

    totals: Totals
    results: dict[int, Any] = field(default_factory=dict)
    paths: Counter[str] = field(default_factory=Counter)


def finite(tree: Any) -> bool:
    sums = [tensor.sum() for tensor in flatten(tree)[0] if tensor.is_floating_point()]
    return not sums or math.isfinite(sum(sums))


@dataclass
class Site:
    """All that a worker holds."""

    hooks: Client
    table: Table
    runner: Runner

    def __call__(self, task: Task) -> Done:
        done = Done(Totals(self.hooks.uploads))
        with restoring(self.table.device):
            for ctx, message, state in self._visits(task):
                done.results[ctx.client] = getattr(self, f"_{task.kind}")(ctx, message, state, done.totals)
        done.paths, self.runner.paths = self.runner.paths, Counter()
        return done

    def _visits(self, task: Task) -> Iterator[tuple[Visit, Message, State]]:
        scoring, device = task.kind in ("score", "export"), self.table.device
        for order in task.orders:
            reseed(
                derive(self.hooks.run.seed, task.round, order.client, "score" if scoring else "train"), device
            )
            self.hooks.net.reset()
            ctx = Visit(self.hooks, self.table, self.runner, order.client, task.round, scoring)
            # Private copies: an in-place edit in a hook cannot reach the server or another client, and the
            # tensors have the same layout and alignment whether or not they crossed a process boundary.
            message, state = map_tensors(
                lambda tensor: tensor.to(device, copy=True, memory_format=torch.contiguous_format),
                (order.message, order.state),
            )
            yield ctx, message, self.hooks.init(message, ctx) if state is None and task.round else state

    def _census(self, ctx: Visit, message: Message, state: State, totals: Totals) -> Message:
        return self.hooks.census(self.hooks.initial, ctx)

    def _train(self, ctx: Visit, message: Message, state: State, totals: Totals) -> Trained:
        work = self.hooks.train(self.hooks.receive(message, state, ctx), ctx)
        upload, state = map_tensors(
            torch.Tensor.detach, (self.hooks.upload(work, ctx), self.hooks.keep(work, state, ctx))
        )
        loss, correct, seen = (
            sum(t.get(name).item() for t in ctx.tallies) for name in ("loss", "correct", "seen")
        )
        if not (math.isfinite(loss) and finite((upload, state))):
            raise Diverged(
                f"Training diverged in round {ctx.round} at client {ctx.client}: its loss or weights are no "
                f"longer finite. Try a learning rate below {ctx.run.lr:g}."
            )
        totals.add(ctx.client, ctx.samples, upload)
        return Trained(state, loss if seen else None, correct, seen, size(upload, totals.fields), ctx.scalars)

    def _score(self, ctx: Visit, message: Message, state: State, totals: Totals) -> dict[str, Scored]:
        data, scores = self.table.data, {}
        rows = np.concatenate([data.train[ctx.client], data.test[ctx.client]])
        labels, parts = self.table.y(rows), [ctx.samples, len(rows) - ctx.samples]
        for name, work in self.hooks.scored(message, state, ctx).items():
            logits = ctx.sweep_rows(self.hooks.predict, work, rows)
            sums: list[Any] = []
            for z, y in zip(logits.split(parts), labels.split(parts), strict=True):
                loss = self.hooks.net.criterion(z, y).item() * len(y) if len(y) else 0.0
                sums += [loss, int((z.argmax(1) == y).sum())]
            scores[name] = Scored._make([*sums, logits[ctx.samples :].softmax(1).cpu().numpy()])
        return scores

    def _export(self, ctx: Visit, message: Message, state: State, totals: Totals) -> Any:
        work = self.hooks.scored(message, state, ctx).get("personal")
        return None if work is None else work.weights
