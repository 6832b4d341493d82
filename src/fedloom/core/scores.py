"""One model's score on one client's data."""

from typing import NamedTuple

import numpy as np

from fedloom.core.client import Client
from fedloom.core.table import Table
from fedloom.core.trees import Work
from fedloom.core.visit import Visit

PARTS = ("train", "val", "test")


class Scored(NamedTuple):
    """The first four have an entry for each of `PARTS`."""

    samples: np.ndarray
    correct: np.ndarray
    loss: np.ndarray  # summed over the samples that have one
    with_loss: np.ndarray  # a sample has no loss if the model rules its class out, with a logit of -inf
    test_probabilities: np.ndarray


def score(hooks: Client, work: Work, table: Table, ctx: Visit) -> Scored:
    data, client = table.data, ctx.client
    parts = [data.train[client], data.val[client] if data.val else data.train.rows[:0], data.test[client]]
    rows, sizes = np.concatenate(parts), [len(part) for part in parts]
    logits, labels = ctx.sweep_rows(hooks.predict, work, rows).cpu(), table.y(rows).cpu()
    correct, loss, with_loss = np.zeros(3, np.int64), np.zeros(3), np.zeros(3, np.int64)
    for part, (z, y) in enumerate(zip(logits.split(sizes), labels.split(sizes), strict=True)):
        correct[part] = np.count_nonzero(z.numpy().argmax(1) == y.numpy())
        if np.isneginf(z.numpy()).any():
            possible = ~z.gather(1, y[:, None])[:, 0].isneginf()
            z, y = z[possible], y[possible]
        if len(y):
            loss[part], with_loss[part] = hooks.net.criterion(z, y).item() * len(y), len(y)
    return Scored(
        np.array(sizes), correct, loss, with_loss, logits[len(rows) - sizes[2] :].softmax(1).numpy()
    )
