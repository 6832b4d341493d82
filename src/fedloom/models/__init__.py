"""Networks, shaped from the data. Each builder takes `shape`, that of one sample, and `classes`."""

from collections.abc import Callable

from torch import nn

from fedloom.models import small

MODELS: dict[str, Callable[..., nn.Module]] = {
    "cnn": small.cnn,
    "dnn": small.dnn,
    "dnn-pfllib": small.dnn_pfllib,
}
