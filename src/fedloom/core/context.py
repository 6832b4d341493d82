"""What a hook knows of the round that it runs in."""

import functools
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from fedloom.core.optimizers import decay
from fedloom.core.streams import secret, stream
from fedloom.settings.run import RunSettings


class Context:
    """The server's view. Rounds count from 1; scoring after round r happens as if at the start of r + 1."""

    client: int | None = None
    turn = 0  # how often an asynchronous server has already sent to this client in this round
    selected: Sequence[int] = ()

    def __init__(self, run: RunSettings, round: int, sizes: np.ndarray, scoring: bool = False) -> None:
        self.run, self.round, self.scoring = run, round, scoring
        self.sizes = sizes  # training samples of every client; 0 for those that never train
        self.decay = decay(run, round)  # the schedule's factor, for rates other than lr
        self.lr = run.lr * self.decay
        self.scalars: dict[str, float] = {}

    @functools.cached_property
    def members(self) -> list[int]:
        """The clients that can train: the N of the papers."""
        return np.flatnonzero(self.sizes).tolist()

    def rng(self, purpose: str, *, every_round: bool = False) -> np.random.Generator:
        """A generator that depends on the seed, the round, the client and `purpose`, and on nothing else.

        With `every_round` it is the same in all rounds.
        """
        return stream(self.run.seed, None if every_round else self.moment, self.client, purpose)

    def secret(self, purpose: str) -> np.random.Generator:
        """A generator for privacy: seeded by the operating system, unless the run has a `noise_seed`."""
        return secret(self.run.noise_seed, self.moment, self.client, purpose)

    @property
    def moment(self) -> str:
        return f"{self.round}.{self.turn}" if self.turn else str(self.round)

    def log(self, **scalars: float | Tensor) -> None:
        """Record numbers in the run's scalars.csv."""
        self.scalars |= {name: float(value) for name, value in scalars.items()}
