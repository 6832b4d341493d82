"""FedPAC: Xu, Tong and Huang, "Personalized Federated Learning with Feature Alignment and Classifier
Collaboration", ICLR 2023.

A client trains its head for one epoch, then the shared base on CE + λ·(distance to the global prototypes).
The server averages the bases, merges the prototypes by count, and gives client i the head Σ_j α_j·h_j, where
α minimises αᵀQα on the simplex, Q_jk = v_j·[j = k] + ⟨H_i − H_j, H_i − H_k⟩. H has the rows π_c·μ_c (class
share times class mean of the features) and v is the variance of its estimate.
"""

from collections.abc import Collection

import numpy as np
import torch
from torch import Tensor

from fedloom.algorithms._prototypes import class_sums, empty_table, merge, pull
from fedloom.core.api import (
    Batch,
    Client,
    Context,
    Field,
    Inbox,
    Message,
    Output,
    Refused,
    Server,
    State,
    Visit,
    Weights,
    Work,
    register,
    setting,
)  # fmt: skip

SMALLEST_WEIGHT = 0.001
MAX_COHORT = 10_000


class FedPac(Client):
    lam: float = setting(1.0, "Weight of the pull towards the global prototypes.", ge=0)
    head_lr: float = setting(0.1, "Learning rate of the head.", ge=0)

    uploads = {
        "weights": Field("update", "weighted"),
        "head": Field("update", "each"),
        "sums": Field("statistic", "sum"),
        "counts": Field("statistic", "sum"),
        "moments": Field("statistic", "each"),
        "variance": Field("statistic", "each"),
    }

    def shared(self) -> Collection[str]:
        return self.net.base_names

    def receive(self, message: Message, state: State, ctx: Visit) -> Work:
        weights = super().receive(message, state, ctx).weights | message.head
        return Work(weights=weights, prototypes=message.prototypes)

    def train(self, work: Work, ctx: Visit) -> Work:
        features = ctx.sweep(Work(weights=work.weights)).features
        moments = class_sums(features, ctx.labels, self.net.classes) / ctx.samples
        variance = (features.square().sum(1).mean() - moments.square().sum()) / ctx.samples
        work = ctx.fit(work, trainable=self.net.head_names, epochs=1, lr=self.head_lr)
        work = ctx.fit(work, trainable=self.net.base_names, loss=self.aligned)
        return work.replace(moments=moments, variance=variance)

    def aligned(self, output: Output, batch: Batch, work: Work) -> Tensor:
        return self.loss(output, batch, work) + self.lam * pull(output.features, batch.y, work.prototypes)

    def upload(self, work: Work, ctx: Visit) -> Message:
        return (
            super()
            .upload(work, ctx)
            .replace(
                head=work.weights.only(self.net.head_names),
                sums=class_sums(ctx.sweep(Work(weights=work.weights)).features, ctx.labels, self.net.classes),
                counts=ctx.counts,
                moments=work.moments,
                variance=work.variance,
            )
        )


def head_weights(own: int, products: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """Client `own`'s α, from the inner products ⟨H_j, H_k⟩ and the variances v_j."""
    from scipy.optimize import nnls

    alone = np.eye(len(variances))[own]
    q = np.diag(variances.clip(0)) + products[own, own] - products[own] - products[own, :, None] + products
    if not np.isfinite(q).all() or q.trace() <= 0:
        return alone
    # Minimising xᵀQx/2 − Σx over x ≥ 0 gives α up to its scale, and is a least-squares problem in Q's factor.
    factor = np.linalg.cholesky(q * len(q) / q.trace() + 1e-9 * np.eye(len(q)))
    x = nnls(factor.T, np.linalg.solve(factor, np.ones(len(q))))[0]
    x[x <= SMALLEST_WEIGHT * x.sum()] = 0
    return x / x.sum() if x.any() else alone


class FedPacServer(Server):
    combine: bool = setting(True, "Combine the heads of similar clients.")

    def check(self) -> None:
        if self.combine and self.run.join * self.run.clients > MAX_COHORT:
            raise Refused(f"FedPAC compares all pairs of clients. Let at most {MAX_COHORT} join a round.")

    def init(self, weights: Weights, census: dict[int, Message], ctx: Context) -> State:
        return State(
            weights=weights,
            prototypes=empty_table(self.net.classes, self.net.width, self.net.dtype),
            heads={},
        )

    def send(self, state: State, client: int, ctx: Context) -> Message:
        return Message(
            weights=state.weights, prototypes=state.prototypes, head=state.heads.get(client, Weights())
        )

    def aggregate(self, state: State, inbox: Inbox, ctx: Context) -> State:
        heads = state.heads | self.combined(inbox) if self.combine else {}
        return State(
            weights=inbox.weights, prototypes=merge(state.prototypes, inbox.sums, inbox.counts), heads=heads
        )

    def combined(self, inbox: Inbox) -> dict[int, Weights]:
        moments = torch.stack([*inbox.moments.values()]).flatten(1).double()
        moments -= moments.mean(0)  # Q depends on differences only; centring keeps them exact
        products, variances = (
            (moments @ moments.T).numpy(),
            np.array([float(v) for v in inbox.variance.values()]),
        )
        heads = list(inbox.head.values())
        combined = {}
        for own, client in enumerate(inbox.head):
            alpha = head_weights(own, products, variances)
            combined[client] = sum((alpha[j] * heads[j] for j in alpha.nonzero()[0]), 0 * heads[own])
        return combined


register("fedpac", FedPac, FedPacServer, family="split model", paper="Xu, Tong and Huang, ICLR 2023")
