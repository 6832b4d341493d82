"""PFLlib's `pat` split, sample for sample, for comparing with results that were published on it."""

import math

import numpy as np

from fedloom.core.data import Shares
from fedloom.data.holdings import Random
from fedloom.data.holdout import training_size
from fedloom.data.schemes import Request, check_classes_fit
from fedloom.settings.errors import Refused

SEED = 1
CURE = "Change clients or classes_per_client, or use the pathological split."


def pat(request: Request) -> tuple[Shares, Shares]:
    """Training and test rows. Every draw, its order and its rounding are needed to match PFLlib."""
    settings, labels = request.settings, request.labels
    clients, classes = settings.clients, len(request.classes)
    check_classes_fit(classes, settings)
    most_holders = math.ceil(clients / classes * settings.classes_per_client)
    least = int(min(40, len(labels) / clients / 2)) / classes
    free = np.full(clients, settings.classes_per_client)
    by_class = []
    for label, total in enumerate(np.bincount(labels)):
        holders = np.flatnonzero(free)[:most_holders]
        if not len(holders):
            lost = ", ".join(request.classes[label:][:5]) + ", ..." * (classes - label > 5)
            raise Refused(f"PFLlib's pat split would lose {classes - label} classes ({lost}). {CURE}")
        free[holders] -= 1
        even = total / len(holders)
        low, high = int(max(even / 10, least)), int(even)
        if settings.balanced or len(holders) == 1:
            counts = np.full(len(holders) - 1, high)
        elif low < high:
            counts = request.rng.randint(low, high, len(holders) - 1)
        else:
            raise Refused(f"Class {request.classes[label]!r} is too small for PFLlib's pat split. {CURE}")
        by_class.append(np.repeat(holders, [*counts, total - counts.sum()]))
    owners = np.concatenate(by_class)
    sizes = np.bincount(owners, minlength=clients)
    if sizes.min() < (needed := max(2, settings.min_samples or 0)):
        raise Refused(
            f"PFLlib's pat split would give client {sizes.argmin()} only {sizes.min()} samples, "
            f"and {needed} are needed. {CURE}"
        )
    if free.any():
        request.notes.append(
            f"As in PFLlib, {np.count_nonzero(free)} clients hold fewer than "
            f"{settings.classes_per_client} classes."
        )
    rows = np.argsort(labels, kind="stable")[np.argsort(owners, kind="stable")]
    return _train_and_test(rows, sizes, request.rng)


def _train_and_test(rows: np.ndarray, sizes: np.ndarray, rng: Random) -> tuple[Shares, Shares]:
    shuffled = [rng.permutation(part) for part in np.split(rows, np.cumsum(sizes)[:-1])]
    cuts = list(zip(shuffled, sizes - training_size(sizes), strict=True))
    return Shares.of([part[cut:] for part, cut in cuts]), Shares.of([part[:cut] for part, cut in cuts])
