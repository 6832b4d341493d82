"""Asynchronous training: a queue of jobs on the virtual clock, each from the model that it was sent."""

import heapq
import itertools
from collections import Counter
from typing import NamedTuple

from fedloom.core.context import Context
from fedloom.core.messages import Totals, size
from fedloom.core.server import AsyncServer
from fedloom.core.tasks import Trained
from fedloom.core.trees import Message, State
from fedloom.experiment.log import Log
from fedloom.experiment.schedules import Schedule, Trip


class Event(NamedTuple):
    finish: float
    client: int
    seconds: float
    version: int
    round: int  # in which it was sent out
    turn: int
    lost: bool


class Asynchronous(Schedule):
    """A job's length is known when it is sent out, so its training can wait until its upload is due. Then all
    that wait are trained at once, side by side."""

    server: AsyncServer

    def take_up(self, saved: State) -> None:
        super().take_up(saved)
        self._queue = [Event(*each) for each in saved.get("queue", [])]
        self._sent: dict[int, Message] = dict(saved.get("sent", {}))  # by version
        self._ready: dict[int, Trained] = {}

    def saved(self) -> State:
        return super().saved().replace(queue=[list(each) for each in self._queue], sent=self._sent)

    def train(self, state: State, log: Log) -> State:
        ctx = Context(self.run, log.round, self.sizes)
        turns: Counter[int] = Counter()
        statuses: list[tuple[int, str]] = []
        stalenesses = []
        for number in range(self.server.cohort(ctx)):
            if not self._queue or self._queue[0].finish > self.now:  # an instant's events all come first
                self._refill(state, ctx, number, turns)
            if not self._queue:
                break
            if not self._queue[0].lost and self._queue[0].client not in self._ready:
                self._train_waiting()
            event = heapq.heappop(self._queue)
            self.now, message, staleness = (
                event.finish,
                self._sent[event.version],
                state.version - event.version,
            )
            trained = self._ready.pop(event.client, None)
            if trained is None or trained.upload is None:
                status = "dropped"
            elif self.server.max_staleness is not None and staleness > self.server.max_staleness:
                status = "late"
            elif not trained.valid:
                status = "invalid"
            else:
                status, totals = "averaged", Totals(self.job.outbound.fields)
                totals.add(event.client, int(self.sizes[event.client]), trained.upload)
                state = self.aggregate(state, totals.inbox().replace(sent=message, staleness=staleness), ctx)
                stalenesses.append(staleness)
            up = trained.bytes_up if trained else 0
            self.settle(Trip(event.client, size(message), up, event.seconds, trained), status, log)
            statuses.append((event.client, status))
            self._sent = {each.version: self._sent[each.version] for each in self._queue}
        if stalenesses:
            ctx.log(staleness=sum(stalenesses) / len(stalenesses))
        self.review(statuses, ctx, log)
        return state

    def _refill(self, state: State, ctx: Context, number: int, turns: Counter[int]) -> None:
        able, rng = self.guarantees.able, ctx.rng(f"refill {number}")
        busy = {event.client for event in self._queue}
        drawn = rng.choice(able, min(len(able), self.server.concurrency), replace=False).tolist()
        for client in [each for each in drawn if each not in busy][: self.server.concurrency - len(busy)]:
            if state.version not in self._sent:
                self._sent[state.version] = self.server.send(state, client, ctx)
            seconds = self.expected_seconds(client, size(self._sent[state.version]))
            lost = bool(rng.random() < self.run.drop_rate)
            event = Event(self.now + seconds, client, seconds, state.version, ctx.round, turns[client], lost)
            heapq.heappush(self._queue, event)
            turns[client] += 1

    def _train_waiting(self) -> None:
        waiting = sorted(
            (event for event in self._queue if not event.lost and event.client not in self._ready),
            key=lambda event: event.round,
        )
        for round, alike in itertools.groupby(waiting, lambda event: event.round):
            events = list(alike)
            messages = {event.client: self._sent[event.version] for event in events}
            turns = {event.client: event.turn for event in events}
            for done in self.federation.dispatch(
                "train", round, list(messages), messages.__getitem__, apart=True, turns=turns
            ):
                self._ready |= done.results
