"""A CSV table with a row per sample: its label and its pixels."""

import itertools
import re
from collections import defaultdict
from pathlib import Path

import numpy as np

from fedloom.data.decoded import decode_once
from fedloom.data.readers import columns
from fedloom.data.readers.flat import from_arrays
from fedloom.data.readers.tree import Tree, one_set, part_of, set_of
from fedloom.data.samples import TRAIN, Samples
from fedloom.settings.errors import Refused
from fedloom.settings.reading import ReadSettings

FEWEST_PIXELS = 16
_PIXEL = re.compile(r"(pixel|pix|px|p|x)?[-_ ]?\d+(x\d+)?", re.I)


def read(tree: Tree, settings: ReadSettings) -> Samples | None:
    sets = defaultdict(list)
    for path in tree.named(".csv", ".tsv"):
        if any(
            len(cells) > FEWEST_PIXELS and all(map(_is_number, cells[2:-1]))
            for _, cells in itertools.islice(columns.rows(path), 5)
        ):
            sets[set_of(path.name).replace("*", "part")].append(path)
    if not sets:
        return None
    files = one_set(sets, settings.subset, tree.root)
    return decode_once(
        files, f"pixels {settings.label_column} {settings.row_size}", lambda: _decode(files, settings)
    )


def _is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", cell, re.I))


def _is_image(count: int, settings: ReadSettings) -> bool:
    if settings.row_size:
        return count / np.prod([int(side) for side in settings.row_size.split("x")]) in (1, 3)
    return any((count / each) ** 0.5 % 1 == 0 and count >= each * FEWEST_PIXELS for each in (1, 3))


def _decode(files: list[Path], settings: ReadSettings) -> Samples:
    pieces, notes = [], []
    for path in files:
        x, labels = read_table(path, settings)
        if labels is None:
            notes.append(f"{path.name} has no labels, so it is not used.")
        else:
            pieces.append((x, labels, (part_of(path.name) or TRAIN) if len(files) > 1 else TRAIN, None))
    if not pieces:
        raise Refused(f"{files[0]} has no labels. Name their column with --label-column.")
    return from_arrays("pixel table", files[0], pieces, settings, flat=True, notes=notes)


def read_table(path: Path, settings: ReadSettings) -> tuple[np.ndarray, np.ndarray | None]:
    """The rows of pixels, and their labels if there are any."""
    lines = itertools.dropwhile(lambda line: sum(map(bool, line[1])) < FEWEST_PIXELS, columns.rows(path))
    first = next(lines, (0, []))
    if first[1][-1:] == [""]:  # every line ends in a separator
        lines = ((line, cells[:-1] if cells[-1] == "" else cells) for line, cells in lines)  # type: ignore[assignment]
        first = first[0], first[1][:-1]
    numbered = (
        first[1][-FEWEST_PIXELS - 1 : -1] == [str(n) for n in range(len(first[1]))][-FEWEST_PIXELS - 2 : -2]
    )
    header = first[1] if numbered or not all(map(_is_number, first[1][2:-1])) else None
    body = lines if header else itertools.chain([first], lines)
    width, ends, middles = len(first[1]), [], []
    for line, cells in body:
        if len(cells) != width:
            raise Refused(
                f"{path} line {line} has {len(cells)} cells, and the first row has {width}. Mend or remove "
                "it."
            )
        ends.append((line, cells[0], cells[1], cells[-1]))
        middles.append(_numbers(cells[2:-1], path, line))
    if not ends:
        raise Refused(f"{path} has a header and no rows.")
    numbers, *edges = zip(*ends, strict=True)
    outer = dict(zip((0, 1, width - 1), map(np.array, edges), strict=True))
    label, index = _roles(path, header, outer, settings)
    kept = {
        i: np.array([_numbers([cell], path, line)[0] for line, cell in zip(numbers, cells, strict=True)])
        for i, cells in outer.items()
        if i not in (label, index)
    }
    x = np.column_stack(
        [*(kept[i] for i in (0, 1) if i in kept), middles, *([kept[width - 1]] if width - 1 in kept else [])]
    )
    if not _is_image(x.shape[1], settings):
        raise Refused(
            f"{path} has {x.shape[1]} pixels in a row, which is no square image. Give its --row-size, such "
            "as 48x64."
        )
    if label is None:
        return x, None
    if blank := [line for line, cell in zip(numbers, outer[label], strict=True) if not cell]:
        raise Refused(f"{path} line {blank[0]} has no label. Fill it in or remove the row.")
    return x, outer[label].astype(float) if all(map(_is_number, set(outer[label]))) else outer[label]


def _numbers(cells: list[str], path: Path, line: int) -> np.ndarray:
    try:
        return np.array(cells, np.float32)
    except ValueError:
        bad = next(cell for cell in cells if not _is_number(cell))
        raise Refused(
            f"{path} line {line} holds {str(bad)!r}, which is no number. Mend or remove the row."
        ) from None


def _roles(
    path: Path, header: list[str] | None, outer: dict[int, np.ndarray], settings: ReadSettings
) -> tuple[int | None, int | None]:
    """The columns of the label and of a row number, which lie at the edges."""
    last = max(outer)
    counts = [str(start + n) for start in (0, 1) for n in range(len(outer[0]))]
    counting = outer[0].tolist() in (counts[: len(outer[0])], counts[len(outer[0]) :])
    if header:
        index = 0 if re.fullmatch(r"|unnamed.*|id|index|imageid", header[0].lower()) else None
        label = columns.find(header, settings.label_column, columns.LABELS)
        odd = [i for i in outer if i != index and not _PIXEL.fullmatch(header[i])]
        if label is not None and label not in outer:
            raise Refused(
                f"{path} has its labels among the pixels. Move them to the first or the last column."
            )
        if label is not None or odd or _is_image(last + 1 - (index is not None), settings):
            return odd[0] if label is None and odd else label, index
    else:
        index = 0 if counting and _is_image(last - 1, settings) else None
        if _is_image(last + 1, settings):
            return None, None
    first = 0 if index is None else 1
    if settings.label_column in ("first", "last"):
        return first if settings.label_column == "first" else last, index
    # A corner pixel is mostly one value; labels spread over theirs.
    spread = [np.unique(outer[i], return_counts=True)[1] for i in (first, last)]
    likely = [
        counts.max() < 0.9 * counts.sum() and len(counts) <= max(2, min(counts.sum() // 2, 120))
        for counts in spread
    ]
    if likely[0] == likely[1]:
        raise Refused(f"{path} does not say where its labels are. Add --label-column first, or last.")
    return first if likely[0] else last, index
