"""Choose how a site runs its steps."""

from collections.abc import Sequence

import torch

from fedloom.core.network import Network
from fedloom.core.runner import Runner


def make_runner(nets: Sequence[Network], engine: str) -> Runner:
    if engine == "eager":
        return Runner()
    if any(net.stateful for net in nets):
        return Runner("the model keeps state outside its state_dict")
    if any(net.dtype != torch.float32 for net in nets):
        return Runner("the model is not float32")
    if nets[0].sample.device.type != "cpu":
        return Runner("the device has no fast path")
    from fedloom.engine.compiled import Compiled

    return Compiled()
