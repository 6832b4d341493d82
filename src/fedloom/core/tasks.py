"""The three things that a worker does for clients: census, train and score.

A task maps (message, state) of a few clients to results. It changes nothing, so any worker can run it, again
if need be.
"""

import json
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch

from fedloom.core.client import Client
from fedloom.core.messages import Totals, size
from fedloom.core.runner import Runner
from fedloom.core.scores import score
from fedloom.core.streams import derive, reseed, restoring
from fedloom.core.table import Table
from fedloom.core.trees import Message, State, Work, flatten, map_tensors
from fedloom.core.visit import Visit
from fedloom.settings.errors import Diverged


class Order(NamedTuple):
    client: int
    message: Message
    state: State | None  # None until the client has trained


class Task(NamedTuple):
    """A score may fine-tune as well; "adapt" scores new clients after a round of their own training; an
    export returns the models that a score would use."""

    kind: Literal["census", "train", "score", "adapt", "export"]
    round: int  # which is the version of the model in its messages
    orders: list[Order]
    finetune: bool = False


class Trained(NamedTuple):
    state: State
    loss: float  # summed over the samples seen
    correct: int
    seen: int
    bytes_up: int
    scalars: dict[str, float]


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
    """All that a worker holds. With several `hooks`, one per model, the clients take them in turn.

    Whatever the device, tasks and their results are on the CPU, where the server works.
    """

    hooks: Sequence[Client]
    table: Table
    runner: Runner

    def __call__(self, task: Task) -> Done:
        done = Done(Totals(self.hooks[0].uploads))
        with restoring(self.table.device):
            for order in task.orders:
                done.results[order.client] = self._serve(task, order, done.totals)
        done.totals.to_cpu()
        done.paths, self.runner.paths = self.runner.paths, Counter()
        return done

    def _serve(self, task: Task, order: Order, totals: Totals) -> Any:
        hooks, device = self.hooks[order.client % len(self.hooks)], self.table.device
        scoring = task.kind in ("score", "export")
        reseed(derive(hooks.run.seed, task.round, order.client, "score" if scoring else "train"), device)
        hooks.net.reset()
        ctx = Visit(hooks, self.table, self.runner, order.client, task.round, scoring)
        if task.kind == "census":
            return map_tensors(torch.Tensor.cpu, hooks.census(hooks.initial, ctx))
        # Private copies: an in-place edit in a hook cannot reach the server or another client, and the
        # tensors have the same layout and alignment whether or not they crossed a process boundary.
        message, state = map_tensors(
            lambda tensor: tensor.to(device, copy=True, memory_format=torch.contiguous_format),
            (order.message, order.state),
        )
        state = hooks.init(message, ctx) if state is None else state
        if task.kind == "train":
            return _train(hooks, message, state, ctx, totals)
        models = (
            _adapted(hooks, message, state, ctx)
            if task.kind == "adapt"
            else hooks.scored(message, state, ctx)
        )
        if task.finetune:
            models["finetuned" if "personal" in models else "personal"] = hooks.finetune(
                models["global"], ctx
            )
        if task.kind == "export":
            return {
                name: map_tensors(torch.Tensor.cpu, _exported(hooks, work)) for name, work in models.items()
            }
        return {name: score(hooks, work, self.table, ctx) for name, work in models.items()}


def _train(hooks: Client, message: Message, state: State, ctx: Visit, totals: Totals) -> Trained:
    work = hooks.train(hooks.receive(message, state, ctx), ctx)
    upload, state = map_tensors(torch.Tensor.detach, (hooks.upload(work, ctx), hooks.keep(work, state, ctx)))
    loss, correct, seen = (
        sum(t.get(name).item() for t in ctx.tallies) for name in ("loss", "correct", "seen")
    )
    if not (math.isfinite(loss) and finite((upload, state))):
        raise Diverged(ctx.round, f"the loss or the weights of client {ctx.client} are", ctx.run.lr)
    totals.add(ctx.client, ctx.samples, upload)
    return Trained(
        map_tensors(torch.Tensor.cpu, state), loss, correct, seen, size(upload, totals.fields), ctx.scalars
    )


def _adapted(hooks: Client, message: Message, state: State, ctx: Visit) -> dict[str, Work]:
    """What a client would use after one round of the method's own training, which it does not upload."""
    if not ctx.samples:
        return {}
    ctx.epochs = ctx.run.new_epochs or ctx.epochs
    work = hooks.train(hooks.receive(message, state, ctx), ctx)
    state = hooks.keep(work, state, ctx)
    return {"personal": hooks.scored(message, state, ctx).get("personal", work) if vars(state) else work}


def _exported(hooks: Client, work: Work) -> tuple[dict[str, torch.Tensor], str | None]:
    """A state_dict. If the method predicts in its own way, it has all of `work`, and a key to rebuild
    that."""
    named = hooks.state_dict(work.weights)
    if type(hooks).forward is Client.forward and type(hooks).predict is Client.predict:
        return named, None
    tensors, outline = flatten(work)
    known = {id(tensor): name for name, tensor in named.items()}
    names = [known.get(id(tensor), f"work.{index}") for index, tensor in enumerate(tensors)]
    return named | dict(zip(names, tensors, strict=True)), json.dumps([names, outline])
