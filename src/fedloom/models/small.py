"""The small networks that most FL papers measure with."""

import math
from collections import OrderedDict

from torch import nn

from fedloom.settings.errors import Refused

Shape = tuple[int, ...]


def base_and_head(base: list[nn.Module], head: nn.Module) -> nn.Module:
    return nn.Sequential(OrderedDict(base=nn.Sequential(*base), head=head))


def dnn(shape: Shape, classes: int) -> nn.Module:
    """One hidden layer of 100 units."""
    return base_and_head([nn.Flatten(), nn.Linear(math.prod(shape), 100), nn.ReLU()], nn.Linear(100, classes))


def dnn_pfllib(shape: Shape, classes: int) -> nn.Module:
    """The DNN as PFLlib runs it, with a log-softmax before the head. For matching its published figures."""
    model = dnn(shape, classes)
    model.get_submodule("base").add_module("3", nn.LogSoftmax(1))
    return model


def cnn(shape: Shape, classes: int) -> nn.Module:
    """Two 5×5 convolutions with pooling and a hidden layer of 512 units, as in the FedAvg paper."""
    if len(shape) != 3 or min(shape[1:]) < 16:
        raise Refused(f"The cnn needs images of at least 16×16, but samples have shape {shape}. Try the dnn.")
    height, width = (((side - 4) // 2 - 4) // 2 for side in shape[1:])
    base = [
        *(nn.Conv2d(shape[0], 32, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(64 * height * width, 512), nn.ReLU()),
    ]
    return base_and_head(base, nn.Linear(512, classes))
