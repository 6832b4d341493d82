"""pFedMe: Dinh, Tran and Nguyen, "Personalized Federated Learning with Moreau Envelopes", NeurIPS 2020.

Starting from u = θ = w, each batch gives K steps θ ← θ − η_p(∇ℓ(θ) + λ(θ − u)) and then one step
u ← u − ηλ(u − θ). The server sets w ← (1 − β)w + β·mean(u_i). The personal model is θ.

Departure: only selected clients train; the paper trains all and samples the uploads.
"""

import warnings

from fedloom.core.api import (
    Batch,
    Client,
    Context,
    Field,
    Grad,
    Inbox,
    Message,
    Server,
    State,
    Visit,
    Work,
    register,
    setting,
)  # fmt: skip


class PFedMe(Client):
    lam: float = setting(15.0, "Strength of the tie between the personal and the local model.", ge=0)
    k: int = setting(5, "Steps of the personal model on each batch.", ge=1)
    personal_lr: float = setting(0.01, "Learning rate of the personal model.", gt=0)

    uploads = {"weights": Field("update", "mean")}

    def check(self) -> None:
        if max(self.run.lr, self.personal_lr) * self.lam >= 2:
            warnings.warn("pFedMe is unstable unless lr·lam and personal_lr·lam are below 2.", stacklevel=1)

    def init(self, message: Message, ctx: Visit) -> State:
        return State(personal=message.weights)

    def receive(self, message: Message, state: State, ctx: Visit) -> Work:
        return Work(weights=message.weights, local=message.weights.params, local_lr=ctx.lr)

    def train(self, work: Work, ctx: Visit) -> Work:
        return ctx.fit(work, lr=self.personal_lr)

    def step(self, work: Work, batch: Batch, grad: Grad) -> Work:
        for _ in range(self.k):
            grads, work = grad(work, batch)
            work = self.descend(work, grads + self.lam * (work.weights - work.local))
        return work.replace(local=work.local - work.local_lr * self.lam * (work.local - work.weights))

    def upload(self, work: Work, ctx: Visit) -> Message:
        return Message(weights=work.weights | work.local)

    def keep(self, work: Work, state: State, ctx: Visit) -> State:
        return State(personal=work.weights)

    def scored(self, message: Message, state: State, ctx: Visit) -> dict[str, Work]:
        return {"global": Work(weights=message.weights), "personal": Work(weights=state.personal)}


class PFedMeServer(Server):
    beta: float = setting(1.0, "Share of the clients' mean in the next global model.", gt=0)

    def aggregate(self, state: State, inbox: Inbox, ctx: Context) -> State:
        return State(weights=self.beta * inbox.weights + (1 - self.beta) * state.weights)


register("pfedme", PFedMe, PFedMeServer, family="personal model", paper="Dinh, Tran and Nguyen, NeurIPS 2020")
