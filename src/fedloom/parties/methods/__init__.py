"""One file per method. In each, the guest holds the labels and leads, and hosts answer its messages."""

from collections.abc import Sequence

from fedloom.parties.methods import boosting, regression, split_network, svm, transfer
from fedloom.parties.party import Party
from fedloom.parties.wire import Wire
from fedloom.settings.vertical import VerticalSettings

ROLES: dict[str, tuple[type[Party], type[Party]]] = {
    "split-nn": (split_network.Guest, split_network.Host),
    "linear": (regression.Guest, regression.Host),
    "logistic": (regression.Guest, regression.Host),
    "secureboost": (boosting.Guest, boosting.Host),
    "svm": (svm.Guest, svm.Host),
    "transfer": (transfer.Source, transfer.Target),
}


def assemble(names: Sequence[str], wire: Wire, settings: VerticalSettings) -> tuple[Party, list[Party]]:
    """The party that leads, and those that hold data."""
    if settings.horizontal:
        owners: list[Party] = [svm.Owner(name, names, wire, settings) for name in names]
        return svm.Solver(svm.SOLVER, names, wire, settings), owners
    guest, host = ROLES[settings.method]
    if guest is regression.Guest:
        Party(regression.ARBITER, names, wire, settings)
    parties = [(host if place else guest)(name, names, wire, settings) for place, name in enumerate(names)]
    return parties[0], parties
