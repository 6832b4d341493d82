"""Arrays from files, brought to one layout and one scale whatever the file used."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fedloom.data.arrays import as_labels, join_features
from fedloom.data.samples import Samples, assemble
from fedloom.settings.errors import Refused
from fedloom.settings.reading import ReadSettings, sides


def unflatten(x: np.ndarray, settings: ReadSettings, notes: list[str]) -> np.ndarray:
    """Rows as images, if their length allows just that. Three channels alternate, pixel by pixel."""
    length = x.shape[1]
    for channels in (1, 3):
        height, width = (
            sides(settings.row_size) if settings.row_size else (math.isqrt(length // channels),) * 2
        )
        if channels * height * width == length and (settings.row_size or height >= 4):
            order = ", with red, green and blue alternating" * (channels == 3)
            notes.append(f"Rows of {length} values were read as images of {height}×{width}{order}.")
            return x.reshape(-1, height, width, channels).transpose(0, 3, 1, 2)
    if settings.row_size:
        raise Refused(f"Rows of {length} values are no images of {settings.row_size}. Correct row_size.")
    return x


def rescale(x: np.ndarray) -> tuple[np.ndarray, dict[str, Any]]:
    """Float images from 0..1 or 0..255 go to −1..1, and others stay. If they were bytes once, they are
    again."""
    if x.dtype != np.float32 or x.ndim != 4:
        return x, {}
    low, high = x.min(), x.max()
    black, white = (-1, 1) if low < 0 else (0, 1) if high <= 1 else (0, 255)
    if low < black or high > white:
        return x, {}
    pixels = np.empty(x.shape, np.uint8)
    for start in range(0, len(x), 1024):
        levels = (x[start : start + 1024] - black) * (255 / (white - black))
        pixels[start : start + 1024] = levels.round()
        if np.abs(levels - pixels[start : start + 1024]).max() > 0.02:
            return (x, {}) if black else (x * np.float32(2 / white) - 1, {"scaled": True})
    return pixels, {}


def from_arrays(
    format: str,
    source: object,
    pieces: Sequence[tuple[Any, Any, int, Any]],
    settings: ReadSettings,
    *,
    flat: bool = False,
    scale: bool = True,
    **facts: Any,
) -> Samples:
    """Each piece is (x, labels, part, client or None). With `flat`, a row may be an image."""
    notes = list(facts.pop("notes", ()))
    for x, y, *_ in pieces:
        if len(x) != len(y):
            raise Refused(f"{source} has {len(x):,} samples but {len(y):,} labels. Give a label per sample.")
    if not (pieces := [piece for piece in pieces if len(piece[1])]):
        raise Refused(f"{source} holds no samples.")
    xs, ys, parts, clients = zip(*pieces, strict=True)
    try:
        xs = tuple(unflatten(x, settings, notes) if flat and x.ndim == 2 else x for x in map(np.asarray, xs))
        x, remarks = join_features(xs)
    except Refused as error:
        raise Refused(f"{source}: {error}") from None
    x, scaling = rescale(x) if scale or x.min() < 0 else (x, {})
    labels, sizes = (
        np.concatenate([as_labels(np.asarray(y), f"file {source}") for y in ys]),
        list(map(len, ys)),
    )
    owners = None if clients[0] is None else np.repeat(clients, sizes)
    notes = list(dict.fromkeys([*notes, *remarks]))
    return assemble(format, x, labels, np.repeat(parts, sizes), owners, notes=notes, **scaling, **facts)
