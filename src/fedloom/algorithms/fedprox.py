"""FedProx: Li, Sahu, Zaheer, Sanjabi, Talwalkar and Smith, "Federated Optimization in Heterogeneous
Networks", MLSys 2020.

FedAvg with the local loss ℓ(θ) + (μ/2)‖θ − w‖², where w is the global model as received.
"""

from fedloom.core.api import Client, Message, State, Visit, Weights, Work, register, setting


class FedProx(Client):
    mu: float = setting(0.1, "Weight of the proximal term.", ge=0)

    def receive(self, message: Message, state: State, ctx: Visit) -> Work:
        return Work(weights=message.weights, anchor=message.weights)

    def correct(self, grads: Weights, work: Work) -> Weights:
        return grads + self.mu * (work.weights - work.anchor)


register("fedprox", FedProx, family="global", paper="Li et al., MLSys 2020")
