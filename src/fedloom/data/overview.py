"""Summarise how data was read, before it is partitioned, for `fedloom inspect`."""

from typing import Any, NamedTuple

import numpy as np

from fedloom.core.data import FederatedData
from fedloom.data.features.describing import column_lines
from fedloom.data.quality import quality_notes
from fedloom.data.samples import TEST, TRAIN, VAL, Samples


class Overview(NamedTuple):
    """The samples, their counts by class and by client, and the notes of their reader."""

    format: str
    x: np.ndarray
    y: np.ndarray
    classes: tuple[str, ...]
    by_class: list[tuple[Any, ...]]  # a name, and its training, validation and test samples
    by_client: list[tuple[Any, ...]]
    notes: list[str]
    skipped: tuple[str, ...]


def overview(found: Samples | FederatedData) -> Overview:
    """Count the samples by client and by class, which for a task without classes is their stratum."""
    notes = list(found.notes)
    owners: np.ndarray | None
    if isinstance(found, FederatedData):
        parts = np.full(len(found.y), -1)
        owners = np.zeros(len(found.y), np.int64)
        for part, partition in ((TRAIN, found.train), (VAL, found.val), (TEST, found.test)):
            if partition:
                parts[partition.rows] = part
                owners[partition.rows] = np.repeat(np.arange(len(partition)), partition.sizes)
    else:
        parts, owners = found.parts, found.owners
        train, test = np.flatnonzero(parts == TRAIN), np.flatnonzero(parts == TEST)
        notes += quality_notes(found, train, test)
        if not len(test):
            notes.append("The data has no test part, so a run holds out a quarter of each client's samples.")

    def counted(keys: np.ndarray, names: Any) -> list[tuple[Any, ...]]:
        counts = (
            np.bincount(keys[parts == part], minlength=len(names)).tolist() for part in (TRAIN, VAL, TEST)
        )
        return list(zip(names, *counts, strict=True))

    by_client = []
    if owners is not None:
        by_client = counted(owners, found.client_names or range(owners.max() + 1))
        pairs_present = len(np.unique(owners * len(found.classes) + found.y))
        if lacking := len(by_client) * len(found.classes) - pairs_present:
            notes.append(f"In {lacking:,} cases a client lacks a class.")
    if found.groups is not None:
        notes.append(f"The samples form {len(np.unique(found.groups)):,} groups.")
    if columns := found.preprocessing.get("columns"):
        notes += ["", *column_lines(found.x, columns)]
    kind = "saved split" if isinstance(found, FederatedData) else found.preprocessing.get("format", "data")
    return Overview(
        kind,
        found.x,
        found.y,
        found.classes,
        counted(found.y, found.classes),
        by_client,
        notes,
        getattr(found, "skipped", ()),
    )
