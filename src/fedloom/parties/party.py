"""What every party has: its own columns, its own part of the model, and the wire."""

import secrets
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from fedloom.parties import packing, paillier
from fedloom.parties.wire import Wire
from fedloom.settings.vertical import VerticalSettings


def secret_order(count: int) -> np.ndarray:
    return np.frombuffer(secrets.token_bytes(8 * count), np.uint64).argsort()


class Party:
    """`model` is all that a party saves. With it and the rows that were presented, it can predict."""

    key: paillier.Plain  # under which it computes
    _private: paillier.Private

    def __init__(self, name: str, names: Sequence[str], wire: Wire, settings: VerticalSettings) -> None:
        self.name, self.names, self.settings, self._wire = name, list(names), settings, wire
        self.others = [other for other in names if other != name]
        self.model: dict[str, np.ndarray] = {}
        wire.join(name, self)

    def ask(self, receiver: str, kind: str, *payload: Any) -> Any:
        return self._wire.ask(self.name, receiver, kind, *payload)

    def tell_others(self, kind: str, *payload: Any) -> list[Any]:
        return [self.ask(other, kind, *payload) for other in self.others]

    def take(self, x: np.ndarray, y: np.ndarray | None = None) -> None:
        """Its training rows. `y` has a column of 0 and 1 per class, one for two classes, or a quantity."""
        axes = 0 if x.ndim == 2 else None  # pixels share one scale, or a quiet corner would be amplified
        self.x, self.y = x, np.empty((0, 0)) if y is None else y
        self.on_scaling(x.mean(axes, np.float64), x.std(axes, np.float64))

    def on_scaling(self, mean: np.ndarray, deviation: np.ndarray) -> None:
        varies = deviation > 1e-12 * np.abs(mean)
        self.model |= {
            "mean": np.atleast_1d(mean),
            "deviation": np.atleast_1d(np.where(varies, deviation, 1)),
        }

    def scaled(self, x: np.ndarray) -> np.ndarray:
        return (x.reshape(len(x), -1) - self.model["mean"]) / self.model["deviation"]

    def present(self, x: np.ndarray) -> None:
        """Its columns of the rows to predict."""
        self.new = x

    def optimizer(self, parameters: Iterable[torch.Tensor], decay: float = 0) -> torch.optim.Optimizer:
        kind = torch.optim.Adam if self.settings.optimizer == "adam" else torch.optim.SGD
        return kind(parameters, self.settings.lr, weight_decay=decay)

    def train(self) -> Iterator[float | None]:
        """For the party that leads: yields after each round, with the training loss if it may know it."""
        raise NotImplementedError

    def predict(self) -> np.ndarray:
        """For the party that leads: a score for each presented row and each column of `y`."""
        raise NotImplementedError

    def on_new_key(self) -> paillier.Plain:
        self._private = paillier.generate(self.settings.key_bits, self.settings.backend)
        return self._private.public

    def on_key(self, key: paillier.Plain) -> None:
        self.key = key

    def on_decrypt(self, masked: np.ndarray) -> np.ndarray:
        return self._private.decrypt(masked)

    def reveal(self, owner: str, sealed: np.ndarray, bits: int) -> np.ndarray:
        """Learn values of `bits` from the key's owner, who sees only uniform noise."""
        joined = packing.compress(self.key, sealed, bits)
        masks = paillier.objects([secrets.randbelow(int(self.key.n)) for _ in joined])
        opened = self.ask(owner, "decrypt", self.key.add(joined, self.key.encrypt(masks))) - masks
        return packing.expand(self.key, opened, bits, sealed.size).reshape(sealed.shape)
