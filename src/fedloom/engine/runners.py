"""Choose how a site runs its steps."""

from collections.abc import Sequence

from fedloom.core.network import Network
from fedloom.core.runner import Runner


def make_runner(nets: Sequence[Network], engine: str) -> Runner:
    return Runner()
