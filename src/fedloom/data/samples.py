"""What every reader returns: labelled samples that are not yet dealt to clients."""

import re
from dataclasses import dataclass

import numpy as np

from fedloom.settings.errors import Refused


@dataclass(frozen=True)
class Samples:
    """`x`, `y` and `classes` are as in `FederatedData`."""

    x: np.ndarray
    y: np.ndarray
    classes: tuple[str, ...]
    is_test: np.ndarray  # per row: does it belong to the data's own test set?
    name: str = "data"
    owners: np.ndarray | None = None  # per row: its client, where the clients come with the data
    client_names: tuple[str, ...] | None = None
    notes: tuple[str, ...] = ()


def natural_order(name: str) -> list[str | int]:
    """A sort key that puts 2 before 10."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", name))]


def number_classes(labels: np.ndarray) -> tuple[np.ndarray, tuple[str, ...]]:
    """Map whole numbers or text to 0..K-1, in natural order, and return the names too."""
    values, y = np.unique(labels, return_inverse=True)
    if values.dtype.kind == "U":
        order = sorted(range(len(values)), key=lambda i: natural_order(values[i]))
        values, y = values[order], np.argsort(order)[y]
    if len(values) < 2:
        raise Refused(f"The labels are only {values.tolist()}. Give data with at least two classes.")
    return y.astype(np.int64), tuple(map(str, values.tolist()))
