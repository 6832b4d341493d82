"""q-FedAvg: Li, Sanjabi, Beirami and Smith, "Fair Resource Allocation in Federated Learning", ICLR 2020.

Favours clients with a high loss F_i, taken at w before training. With L = 1/η and d_i = L(w − θ_i),
w ← w − avg(F_i^q·d_i) / avg(q·F_i^(q−1)·‖d_i‖² + L·F_i^q).

Departure: the paper samples clients in proportion to their size and takes plain sums. Here selection is
uniform, and the averages are weighted instead.

The step shrinks by about 1 + q‖θ_i − w‖²/(ηF_i), so a small η with many local steps needs a small q.
"""

from fedloom.core import api as fl


class QFedAvg(fl.Client):
    q: float = fl.setting(0.001, "Fairness: 0 is FedAvg, and more favours the clients that do worst.", ge=0)

    uploads = {"direction": fl.Field("statistic"), "curvature": fl.Field("statistic")}

    def train(self, work: fl.Work, ctx: fl.Visit) -> fl.Work:
        loss = self.net.criterion(ctx.sweep(work, self.predict), ctx.labels).item() + 1e-10
        return ctx.fit(work).replace(start=work.weights, loss=loss)

    def upload(self, work: fl.Work, ctx: fl.Visit) -> fl.Message:
        direction, weight = (work.weights - work.start) / ctx.lr, work.loss**self.q
        curvature = weight * (self.q * direction.dot(direction).item() / work.loss + 1 / ctx.lr)
        return fl.Message(direction=weight * direction, curvature=curvature)


class QFedAvgServer(fl.Server):
    def aggregate(self, state: fl.State, inbox: fl.Inbox, ctx: fl.Context) -> fl.State:
        return fl.State(
            weights=(state.weights + inbox.direction / inbox.curvature.item()) | inbox.direction.buffers
        )


fl.register("q-fedavg", QFedAvg, QFedAvgServer, family="global", paper="Li et al., ICLR 2020")
