"""Linear and logistic regression under encryption: Yang et al. 2019, and Hardy et al. 2017.

With r = Σ X_p w_p - c y, party p's gradient is κ X_pᵀ r / B + λ w_p. The linear model has c = κ = 1. The
logistic one has c = 2 and κ = 1/4, from its loss's Taylor form. Classes are one against the rest, in slots of
a ciphertext.
"""

from collections.abc import Iterator

import numpy as np
import torch

from fedloom.core.streams import stream
from fedloom.parties import packing
from fedloom.parties.party import Party

ARBITER = "the arbiter"
SLOT = 128  # two fractions of 40 bits; 20 for a score, 6 for the parties, 20 for a column's sum, and a sign


class Host(Party):
    def columns(self, x: np.ndarray) -> np.ndarray:
        return self.scaled(x)

    def on_start(self, outputs: int) -> None:
        self.model["weights"] = np.zeros((self.columns(self.x[:1]).shape[1], outputs))
        self._weights = torch.from_numpy(self.model["weights"])
        self._optimizer = self.optimizer([self._weights])

    def _share(self, rows: np.ndarray, offset: np.ndarray | float = 0) -> np.ndarray:
        self._batch = self.columns(self.x[rows])
        packed, self._bits = packing.pack(
            self.key, packing.encode(self._batch @ self.model["weights"] - offset), SLOT
        )
        return self.key.encrypt(packed)

    def on_batch(self, rows: np.ndarray) -> np.ndarray:
        return self._share(rows)

    def _penalised(self) -> np.ndarray:
        return self.model["weights"]

    def on_residual(self, residual: np.ndarray) -> None:
        opened = self.reveal(ARBITER, self.key.combine(packing.encode(self._batch.T), residual), self._bits)
        sums = packing.unpack(opened, SLOT, self._bits // SLOT)[:, : self._weights.shape[1]]
        curvature = 0.25 if self.settings.method == "logistic" else 1
        gradient = curvature * packing.decode(sums, 2 * packing.FRACTION) / len(residual)
        self._weights.grad = torch.from_numpy(gradient + self.settings.l2 * self._penalised())
        self._optimizer.step()

    def on_score(self) -> np.ndarray:
        return self.columns(self.new) @ self.model["weights"]


class Guest(Host):
    def columns(self, x: np.ndarray) -> np.ndarray:
        return np.column_stack([self.scaled(x), np.ones(len(x))])

    def _penalised(self) -> np.ndarray:
        return np.vstack([self.model["weights"][:-1], np.zeros(self.y.shape[1])])

    def train(self) -> Iterator[float | None]:
        settings, self.key = self.settings, self.ask(ARBITER, "new_key")
        self.tell_others("key", self.key)
        for name in self.names:
            self.ask(name, "start", self.y.shape[1])
        targets = (
            self.y if settings.regression else (2 * self.y - 1) * (2 if settings.method == "logistic" else 1)
        )
        for epoch in range(settings.rounds):
            order, size = (
                stream(settings.seed, "batches", epoch).permutation(len(self.x)),
                settings.batch_size,
            )
            for rows in np.split(order, range(size, len(order) - size + 1, size)):  # the last takes the rest
                residual = self._share(rows, targets[rows])
                for share in self.tell_others("batch", rows):
                    residual = self.key.add(residual, share)
                for name in self.names:
                    self.ask(name, "residual", residual)
            yield None

    def predict(self) -> np.ndarray:
        return np.sum([self.ask(name, "score") for name in self.names], axis=0)
