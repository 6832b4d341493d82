"""What in the data could make a score mislead."""

import hashlib

import numpy as np

from fedloom.core.data import FederatedData

GLANCE = 96  # values compared before a whole sample is


def findings(data: FederatedData) -> list[str]:
    notes, (train, test) = [], (data.train.rows, data.test.rows)
    for rows, others, text in (
        (train, test, "found only in test data"),
        (test, train, "with no test sample"),
    ):
        if len(rows) and len(absent := np.setdiff1d(data.y[others], data.y[rows])):
            notes.append(
                f"Classes {text} ({len(absent)}): "
                f"{', '.join(repr(data.classes[label]) for label in absent[:10])}."
            )
    if unscored := np.count_nonzero(data.test.sizes == 0):
        notes.append(f"Clients with no test data, which train but are not scored: {unscored:,}.")
    if len(data.shape) == 3 and (count := repeated(data.x, train, test)):
        notes.append(
            f"{count:,} test images are identical to a training image, which makes scores look better than "
            "they are."
        )
    return notes


def repeated(x: np.ndarray, train: np.ndarray, test: np.ndarray) -> int:
    """How many test rows equal some training row."""
    flat = np.asarray(x).reshape(len(x), -1)
    start = max(0, (flat.shape[1] - GLANCE) // 2)
    glances = np.ascontiguousarray(flat[:, start : start + GLANCE]).view(np.uint8)
    keys = np.array([hash(row.tobytes()) for row in glances])
    known = {hashlib.sha256(flat[row]).digest() for row in train[np.isin(keys[train], keys[test])]}
    return sum(hashlib.sha256(flat[row]).digest() in known for row in test[np.isin(keys[test], keys[train])])
