"""The server's half of an algorithm. Unchanged, it is FedAvg's."""

from typing import ClassVar

import numpy as np

from fedloom.core.context import Context
from fedloom.core.hooks import Hooks
from fedloom.core.messages import Inbox
from fedloom.core.trees import Message, State
from fedloom.core.weights import Weights


class Server(Hooks):
    """Hooks are pure: they return new values and change none that they are given."""

    federated: ClassVar[bool] = True  # False for a baseline with no network, so no drop-outs and no bytes

    def init(self, weights: Weights, census: dict[int, Message], ctx: Context) -> State:
        """The state before round 1, from the shared part of the initial model."""
        return State(weights=weights)

    def select(self, state: State, idle: np.ndarray, ctx: Context) -> list[int]:
        """Choose this round's clients among those free to train."""
        count = max(1, int(self.run.join * len(idle) + 1e-9))  # 0.29 * 100 is just under 29
        if self.run.join_varies:
            count = int(ctx.rng("cohort").integers(count, len(idle), endpoint=True))
        return sorted(ctx.rng("select").choice(idle, count, replace=False).tolist())

    def send(self, state: State, client: int, ctx: Context) -> Message:
        return Message(weights=state.weights)

    def aggregate(self, state: State, inbox: Inbox, ctx: Context) -> State:
        """The next state. Not called in a round from which no upload arrived."""
        return state.replace(weights=inbox.weights)
