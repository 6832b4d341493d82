"""`Samples`, which every reader returns: labelled data that is not yet partitioned among clients.

Throughout this package, a sample's *part* is `TRAIN`, `VAL` or `TEST`, its *owner* is the index of its
client, and a *group* is a set of related samples, such as one patient's, that must stay together.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fedloom.config.names import folded, tidy

TRAIN, VAL, TEST = 0, 1, 2
PER_ROW = ("y", "is_test", "is_val", "owners", "groups", "targets")


@dataclass(frozen=True)
class Samples:
    """A data set as it was read. Fields that `FederatedData` also has mean the same here."""

    x: np.ndarray
    y: np.ndarray
    classes: tuple[str, ...]
    is_test: np.ndarray  # per row: does it belong to the data's own test set?
    name: str = "data"
    owners: np.ndarray | None = None  # per row: its client, where the clients come with the data
    client_names: tuple[str, ...] | None = None
    notes: tuple[str, ...] = ()
    is_val: np.ndarray | None = None
    groups: np.ndarray | None = None
    targets: np.ndarray | None = None
    preprocessing: dict[str, Any] = field(default_factory=dict)
    skipped: tuple[str, ...] = ()  # each a file and the reason

    @property
    def parts(self) -> np.ndarray:
        """Each sample's part: `TRAIN`, `VAL` or `TEST`."""
        return TEST * self.is_test + VAL * (False if self.is_val is None else self.is_val)

    def subset(self, rows: np.ndarray) -> "Samples":
        """Keep only `rows` of the per-sample fields.

        `x` stays whole, since it may be far larger than memory.
        """
        return replace(
            self, **{name: column[rows] for name in PER_ROW if (column := getattr(self, name)) is not None}
        )


_DIGITS = re.compile(r"(\d{1,99})")


def natural_order(name: str) -> list[str | int]:
    """A sort key that puts 2 before 10."""
    pieces = _DIGITS.split(name)
    pieces[1::2] = map(int, pieces[1::2])
    return pieces


def number_classes(labels: np.ndarray) -> tuple[np.ndarray, tuple[str, ...]]:
    """Map whole numbers or text to 0..K-1, in natural order, and return the names too."""
    values, y = np.unique(labels, return_inverse=True)
    if values.dtype.kind == "U":
        order = sorted(range(len(values)), key=lambda i: natural_order(values[i]))
        values, y = values[order], np.argsort(order)[y]
    return y.astype(np.int64), tuple(map(str, values.tolist()))


def usual_spellings(
    names: Sequence[str], counts: np.ndarray, key: Callable[[str], str] = folded
) -> np.ndarray:
    """For each name, the index of the commonest clean spelling among those with the same `key`."""
    alike = defaultdict(list)
    for index, name in enumerate(names):
        alike[key(name)].append(index)
    usual = np.arange(len(names))
    for indices in alike.values():
        if len(indices) > 1 and len({names[i] for i in indices}) > 1:  # ImageNet has two classes "crane"
            usual[indices] = max(indices, key=lambda i: (names[i] == tidy(names[i]), counts[i]))
    return usual


def unify(names: np.ndarray) -> np.ndarray:
    """Replace each of `names` with its most common spelling."""
    if names.dtype.kind not in "UO":
        return names
    values, inverse, counts = np.unique(names, return_inverse=True, return_counts=True)
    return values[usual_spellings(values.tolist(), counts)][inverse]


def assemble(
    format: str,
    x: np.ndarray,
    labels: Any,
    parts: Any = None,
    clients: Any = None,
    groups: Any = None,
    *,
    names: Sequence[str] | None = None,
    notes: Sequence[str] = (),
    **preprocessing: Any,
) -> Samples:
    """Build `Samples` from each row's label and, where known, its part, client and group.

    `names` are the class names of the labels 0, 1, and so on. `format` and any further keywords are recorded
    in `preprocessing`.
    """
    labels = np.asarray(labels)
    notes = list(notes)
    y, classes = number_classes(labels)
    if names and labels.dtype.kind in "iu" and 0 <= labels.min() <= labels.max() < len(names):
        classes = tuple(str(names[int(label)]) for label in classes)
    parts = np.zeros(len(y), np.int64) if parts is None else np.asarray(parts)
    if TRAIN not in parts:
        parts = np.zeros(len(y), np.int64)
        notes.append("There is no labelled training set, so all samples count as one part.")
    if VAL in parts and TEST not in parts:
        parts = np.where(parts == VAL, TEST, parts)
        notes.append("There is no labelled test set, so the validation set serves as one.")
    owners, client_names = (None, None) if clients is None else number_classes(np.asarray(clients))
    return Samples(
        x,
        y,
        classes,
        is_test=parts == TEST,
        is_val=parts == VAL if VAL in parts else None,
        owners=owners,
        client_names=client_names,
        groups=None if groups is None else np.unique(unify(np.asarray(groups)), return_inverse=True)[1],
        notes=tuple(notes),
        preprocessing={"format": format, **preprocessing},
    )
