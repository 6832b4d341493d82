"""Networks, shaped from the data. A builder takes those it needs of `shape`, `classes` and `vocabulary`."""

import itertools
from collections.abc import Callable

from torch import nn

from fedloom.models import small, standard, text

_PLAIN: list[Callable[..., nn.Module]] = [
    *(
        small.cnn,
        small.dnn,
        small.dnn_pfllib,
        small.mlr,
        small.lenet5,
        small.cnn_dropout,
        small.alexnet_small,
    ),
    *(standard.alexnet, standard.googlenet, standard.mobilenet, small.amazon_mlp, small.harcnn),
    *(text.fasttext, text.textcnn, text.lstm, text.bilstm, text.transformer),
]
MODELS = {build.__name__.replace("_", "-"): build for build in _PLAIN} | {
    f"resnet{depth}{'-small' * stem}{'-gn' * groups}": standard.resnet(depth, stem, groups)
    for depth, stem, groups in itertools.product(standard.BLOCKS, (False, True), (False, True))
}
