"""Give each client its test data: a share of the official test set, or a quarter of its own samples."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fedloom.data.partition.counts import ClassCounts, Random, apportion, ranks, separate_ranks

SEPARATE = "separate_holdout"  # the entry of a recipe that holds its `Draw`, unless that is `JOINT`


class Draw(enum.Enum):
    """How clients that come with the data draw their test and validation samples. Stored runs keep theirs."""

    BY_NAME = "by name"  # each on its own, as a real site must, from the seed and its name
    BY_PLACE = True  # each from the seed alone, so that all take the same places among their rows
    JOINT = False  # all from one stream


def draw_of(recipe: Mapping[str, Any]) -> Draw:
    """How to draw the hold-outs of the data's own clients again, for a stored run with this recipe."""
    return Draw.BY_NAME if "split" in recipe else Draw(recipe.get(SEPARATE, False))


def drawn_ranks(owners: np.ndarray, rng: Random, draw: Draw, names: Sequence[str] | None) -> np.ndarray:
    """Number each client's samples from 0, at random. A client without a name goes by its number."""
    if draw is Draw.JOINT:
        return ranks(owners, rng)
    keys = names or range(owners.max(initial=0) + 1)
    return separate_ranks(owners, rng, keys if draw is Draw.BY_NAME else None)


def training_size(samples: np.ndarray) -> np.ndarray:
    """How many of a client's samples are for training: three quarters, rounded down, and at least one."""
    return np.maximum(samples * 3 // 4, 1)


def hold_out(
    owners: np.ndarray, rng: Random, draw: Draw = Draw.JOINT, names: Sequence[str] | None = None
) -> np.ndarray:
    """Draw the samples that each client holds out for testing. Returns a boolean mask."""
    return drawn_ranks(owners, rng, draw, names) >= training_size(np.bincount(owners))[owners]


def partition_test_set(training: ClassCounts, labels: np.ndarray, rng: Random) -> np.ndarray:
    """Return each test sample's client.

    A class is divided among clients in proportion to their training samples of it.
    """
    owners = np.empty(len(labels), np.int64)
    known = np.isin(labels, training.label)
    totals = np.bincount(labels, minlength=training.label.max() + 1)
    counts = [
        apportion(totals[label], training.count[entries], rng) for label, entries in training.by_class()
    ]
    test_counts = replace(training, count=np.concatenate(counts))
    if known.sum() >= training.clients:  # rounding must not leave small clients without test data
        test_counts = test_counts.topped_up(1, keep=0)
    owners[known] = test_counts.assign(labels[known], rng)
    unseen = apportion(
        int(np.sum(~known)), training.sizes, rng
    )  # samples of classes that no client trains on
    owners[~known] = rng.permutation(np.repeat(np.arange(training.clients), unseen))
    return owners
