"""What a private run promises, and the account of what it has spent."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fedloom.core.client import Client
from fedloom.settings.errors import Refused
from fedloom.settings.run import RunSettings
from fedloom.stages import accounting, words
from fedloom.stages.dpsgd import sampling

DELTA = 1e-5


class Charge(NamedTuple):
    """Steps of a Gaussian mechanism; or reports under local privacy, with each one's ε as `noise`."""

    kind: str  # "client", "sample" or "local"
    client: int | None
    rate: float
    noise: float
    steps: int


def _delta(run: RunSettings, default: float, count: int, what: str) -> float:
    if (delta := run.dp_delta or default) >= 1 / count:
        raise Refused(f"dp_delta = {delta:g} would allow publishing one of {count:,} {what}. Lower it.")
    return delta


@dataclass(frozen=True)
class Central:
    """DP-FedAvg: McMahan et al., "Learning Differentially Private Recurrent Language Models", ICLR 2018."""

    rate: float  # as accounted
    noise: float
    delta: float
    deviation: float  # of the noise on the sum
    denominator: float
    abort_chance: float  # in a round of secure aggregation, for a cohort that is too small or too large

    @classmethod
    def of(cls, run: RunSettings, clients: int, length: int) -> "Central":
        population = run.dp_population or clients
        rate = run.dp_cohort / population if run.dp_cohort else run.join
        delta = _delta(run, min(DELTA, 0.1 / population), population, "clients")
        noise = 1.0 if run.dp_noise is None else run.dp_noise
        if run.dp_epsilon:
            noise = accounting.calibrate(run.dp_epsilon, rate, run.horizon, delta)
        sensitivity, chance = run.dp_clip, 0.0
        if run.secure_aggregation:
            from scipy.special import bdtr, bdtrc

            sensitivity += math.sqrt(length) / words.SCALE  # what rounding can add
            chance = bdtr(2, max(clients - 1, 2), run.join) + bdtrc(
                min(words.MOST_CLIENTS, clients), clients, run.join
            )
        imitation = run.join * clients / run.dp_cohort if run.dp_cohort else 1
        denominator = run.join * (run.dp_total_weight or clients)
        return cls(rate, noise, delta, noise * sensitivity * imitation, denominator, float(chance))

    def epsilon(self, rounds: int) -> float:
        return accounting.epsilon({(self.rate, self.noise): rounds}, self.delta)

    def extra_delta(self, epsilon: float, rounds: int) -> float:
        return (1 + math.exp(min(epsilon, 700))) * rounds * self.abort_chance


class Guarantees:
    """With `local`, the algorithm itself gives local privacy, and has the settings `epsilon` and
    `reports`."""

    def __init__(self, hooks: Client, sizes: np.ndarray, local: bool) -> None:
        self.run, self._hooks, self._sizes, self._local = hooks.run, hooks, sizes, local
        self._members = np.flatnonzero(sizes)
        length = sum(each.numel() for each in hooks.initial.only(hooks.shared()).params.values())
        self.central = Central.of(self.run, len(self._members), length) if self.run.per_client else None
        self._noise, self._target = self.run.dp_noise, self.run.dp_epsilon
        if self.run.dp_sample_noise is not None or self.run.dp_sample_epsilon:
            self._noise, self._target = self.run.dp_sample_noise, self.run.dp_sample_epsilon
        if self.run.per_sample:
            most = int(sizes.max())
            self._delta = _delta(self.run, DELTA if most * DELTA < 1 else 0.1 / most, most, "samples")
        self.take_up([])

    @property
    def private(self) -> bool:
        return self.run.dp != "none" or self._local

    def take_up(self, charges: list[Any]) -> None:
        """Start from a ledger."""
        self.fresh: list[Charge] = []  # what the ledger does not have yet
        self._spent: dict[int | None, Counter[tuple[float, float]]] = defaultdict(Counter)
        self._epsilons: dict[int, float] = {}
        self._retired: set[int] = set()
        self._able: np.ndarray | None = self._members
        self._worst = 0.0
        for charge in charges:
            self._enter(Charge(*charge))

    def noise(self, client: int) -> float:
        """The client's multiplier under DP-SGD. A target ε is spread over the rounds that it can expect."""
        if not self.run.per_sample:
            return 0.0
        if not self._target:
            return 1.0 if self._noise is None else self._noise
        rate, steps = self._round_of(client)
        rounds = math.ceil(self.run.join * (self.run.horizon or 1) - 1e-9)
        return accounting.calibrate(self._target, rate, steps * rounds, self._delta)

    def charge_round(self) -> None:
        if self.central:
            self._charge(Charge("client", None, self.central.rate, self.central.noise, 1))

    def charge_upload(self, client: int, steps: int) -> None:
        """For any upload that the server has seen, also one that it turns away."""
        if self._local:
            self._charge(Charge("local", client, 1, self.run.set["epsilon"] / self.run.set["reports"], 1))
        elif self.run.per_sample:
            rate, planned = self._round_of(client)
            if steps > planned and (self._target or self.run.dp_budget):
                raise Refused(
                    "The algorithm trains for more epochs than its client's `passes` says. Raise that."
                )
            self._charge(Charge("sample", client, rate, self.noise(client), steps))

    @property
    def able(self) -> np.ndarray:
        """The clients whose budget covers another round."""
        if self._able is None:
            self._able = self._members[~np.isin(self._members, list(self._retired))]
        return self._able

    @property
    def exhausted(self) -> bool:
        budget = self.run.dp_epsilon or self.run.dp_budget
        if self.central and budget and self._next(None, self.central.rate, self.central.noise, 1) > budget:
            return True
        return len(self._retired) == len(self._members)

    def affordable(self, client: int) -> bool:
        if self._local:
            return self._spent[client].total() < self.run.set["reports"]
        if not (self.run.per_sample and (budget := self._target or self.run.dp_budget)):
            return True
        rate, steps = self._round_of(client)
        return self._next(client, rate, self.noise(client), steps) <= budget

    @property
    def epsilon(self) -> float:
        """So far: the clients' if there is one, and else the largest of any sample's."""
        return accounting.epsilon(self._spent[None], self.central.delta) if self.central else self._worst

    def facts(self) -> dict[str, Any]:
        """For the summary. An infinite ε, which no noise gives, is saved as null."""
        each: dict[str, dict[str, float]] = {}
        if self.central:
            delta = self.central.delta + self.central.extra_delta(self.epsilon, self._spent[None].total())
            each["client"] = {"epsilon": self.epsilon, "delta": delta, "noise": self.central.noise}
        if self._local or self.run.per_sample:
            median = float(np.median([self._epsilons.get(client, 0.0) for client in self._members.tolist()]))
            own = {
                "epsilon": self._worst,
                "delta": 0.0 if self._local else self._delta,
                "median_epsilon": median,
            }
            each["local" if self._local else "sample"] = own
        first = next(iter(each.values()))
        claim = "guaranteed" if math.isfinite(first["epsilon"]) else "no noise: no privacy guarantee"
        claim = "extrapolated, not a guarantee for this run" if self.run.dp_cohort else claim
        claim = claim if self.run.noise_seed is None else "reproducible noise: no privacy guarantee"
        return {"epsilon": first["epsilon"], "delta": first["delta"], "privacy": {"claim": claim, **each}}

    def _round_of(self, client: int) -> tuple[float, int]:
        rate, steps = sampling(self.run, int(self._sizes[client]))
        return rate, steps * self._hooks.passes

    def _next(self, account: int | None, rate: float, noise: float, steps: int) -> float:
        delta = self.central.delta if account is None and self.central else self._delta
        return accounting.epsilon(self._spent[account] + Counter({(rate, noise): steps}), delta)

    def _charge(self, charge: Charge) -> None:
        self.fresh.append(charge)
        self._enter(charge)

    def _enter(self, charge: Charge) -> None:
        spent = self._spent[charge.client]
        spent[charge.rate, charge.noise] += charge.steps
        if charge.client is not None:
            own = spent.total() * charge.noise if self._local else accounting.epsilon(spent, self._delta)
            self._epsilons[charge.client], self._worst = own, max(self._worst, own)
            if not self.affordable(charge.client):
                self._retired.add(charge.client)
                self._able = None
