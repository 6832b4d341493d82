"""From what the user gives to what each party holds."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from fedloom.core.streams import stream
from fedloom.data.loading import deal, read
from fedloom.data.readers.columns import LABELS
from fedloom.data.samples import number_classes
from fedloom.parties.alignment import align
from fedloom.parties.tables import Table, take_ids
from fedloom.parties.wire import Wire
from fedloom.settings.errors import Refused
from fedloom.settings.names import choose, plain
from fedloom.settings.reading import ReadSettings
from fedloom.settings.references import listed
from fedloom.settings.splitting import SplitSettings
from fedloom.settings.vertical import VerticalSettings

MAX_ROWS, MAX_VALUES, MAX_CLASSES = 1_000_000, 500_000_000, 100


@dataclass
class Holdings:
    """The label holder comes first, and its `train` rows begin with those that every party holds."""

    names: list[str]
    train: list[np.ndarray]
    labels: list[np.ndarray]  # for the first party; or for each, where they hold different rows
    test: list[np.ndarray]
    test_labels: np.ndarray
    classes: tuple[str, ...]  # none in a regression
    facts: dict[str, Any] = field(default_factory=dict)

    def fingerprint(self, test_only: bool = False) -> str:
        digest = hashlib.sha256()
        for array in [*self.test, self.test_labels, *([] if test_only else self.train + self.labels)]:
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()


def party_files(data: Any) -> list[Path]:
    """The files, if `data` names several."""
    names = listed(data) if isinstance(data, str) and not os.path.exists(data) else data  # noqa: PTH110
    if (
        isinstance(names, list | tuple)
        and len(names) > 1
        and all(isinstance(n, str | os.PathLike) for n in names)
    ):
        return [Path(name).expanduser() for name in names]
    return []


def strips(x: np.ndarray, count: int) -> list[np.ndarray]:
    if x.shape[-1] < count:
        raise Refused(f"The data is {x.shape[-1]} columns wide, too narrow for {count} parties. Give fewer.")
    return np.array_split(x, count, axis=-1)


def _narrowed(
    y: np.ndarray, classes: Sequence[str], wanted: str | None
) -> tuple[np.ndarray, tuple[str, ...]]:
    """Labels among the wanted classes, and -1 for the others."""
    kept = list(range(len(classes)))
    if wanted:
        numbered = not any(name.isdigit() for name in classes)
        kept = sorted(
            {
                int(name)
                if numbered and name.isdigit() and int(name) < len(classes)
                else classes.index(choose("class", name, classes))
                for name in listed(wanted)
            }
        )
    if not 2 <= len(kept) <= MAX_CLASSES:
        raise Refused(
            f"The label has {len(kept):,} classes, and needs 2 to {MAX_CLASSES}. Choose with --classes, or "
            "for a "
            "quantity add --regression."
        )
    places = np.full(len(classes), -1)
    places[kept] = range(len(kept))
    return places[y], tuple(classes[index] for index in kept)


def _sample(rows: np.ndarray, settings: VerticalSettings, width: int) -> np.ndarray:
    rows = stream(settings.seed, "rows").permutation(rows)[: settings.rows]
    if len(rows) > MAX_ROWS or len(rows) * width > MAX_VALUES:
        raise Refused(
            f"The limits are {MAX_ROWS:,} rows and {MAX_VALUES:,} values. Take a sample with --rows."
        )
    return rows


def from_images(settings: VerticalSettings, given: Any) -> Holdings:
    reading = settings.model_dump(include=set(ReadSettings.model_fields))
    found = read(ReadSettings(**reading), given)
    whole: dict[str, Any] = {"split": "iid", "clients": 1} if getattr(found, "owners", ()) is None else {}
    data = deal(found, SplitSettings(**reading | whole, seed=settings.seed))
    if data.x.dtype == np.int64 or settings.regression:
        raise Refused("Text and regressions need a CSV file per party: --data bank.csv,shop.csv.")
    y, classes = _narrowed(data.y, data.classes, settings.classes)
    train, test = (np.sort(part.rows[y[part.rows] >= 0]) for part in (data.train, data.test))
    train, count = (
        _sample(train, settings, data.x[0].size),
        settings.parties or 2 + (settings.method == "svm"),
    )
    facts: dict[str, Any] = {
        "data": data.name,
        "notes": list(data.notes),
        "shape": list(data.shape),
        "dtype": data.x.dtype.name,
        "preprocessing": data.preprocessing,
    }
    names = [f"party {number}" for number in range(count)]
    if settings.horizontal:
        shares = np.array_split(train, count)
        return Holdings(
            names,
            [data.x[s] for s in shares],
            [y[s] for s in shares],
            [data.x[test]],
            y[test],
            classes,
            facts,
        )
    parts = strips(data.x[train], count)
    if settings.method == "transfer":
        parts[1] = parts[1][: settings.overlap or max(1, len(train) // 10)]
    return Holdings(names, parts, [y[train]], strips(data.x[test], count), y[test], classes, facts)


def _names(files: Sequence[Path]) -> list[str]:
    stems = [file.stem for file in files]
    return (
        stems
        if len(set(stems)) == len(stems)
        else [f"{file.parent.name}/{file.stem} ({i})" for i, file in enumerate(files)]
    )


def _labels(
    tables: Sequence[Table], label: str, rows: Sequence[np.ndarray], settings: VerticalSettings
) -> Any:
    """For these rows of the tables, one after another; and the classes."""
    pairs = list(zip(tables, rows, strict=True))
    if settings.regression:
        return np.concatenate([table.numbers(label, own) for table, own in pairs]), ()
    texts = [_whole(cell) for table, own in pairs for cell in table.texts(label, own)]
    return _narrowed(*number_classes(np.array(texts)), settings.classes)


def _whole(cell: str) -> str:
    return cell[:-2] if cell[-2:] in (".0", ",0") and cell[:-2].lstrip("-").isdigit() else cell


def from_tables(settings: VerticalSettings, files: Sequence[Path], wire: Wire) -> Holdings:
    if settings.parties not in (None, len(files)):
        raise Refused(f"There are {len(files)} files, one per party. Leave out --parties.")
    tables, usual = (
        list(map(Table.read, files)),
        [plain(settings.label_column)] if settings.label_column else LABELS,
    )
    label = next(filter(None, (table.column(None, [name]) for name in usual for table in tables)), None)
    holders = [table for table in tables if label in table.cells]
    if label is None or len(holders) != (len(tables) if settings.horizontal else 1):
        raise Refused(
            f"{'Every' if settings.horizontal else 'Exactly one'} file must hold the label, but "
            f"{len(holders)} "
            f"have a column {label or settings.label_column or 'label'!r}. Name it with --label-column."
        )
    tables.sort(key=lambda table: label not in table.cells)
    names, ids = _names([table.path for table in tables]), take_ids(tables, settings.id_column)[0]
    facts: dict[str, Any] = {"data": " + ".join(names), "notes": []}
    if settings.horizontal:
        return _by_rows(names, tables, ids, label, settings, facts)
    rows = align(names, ids, wire)
    shared = len(rows[0])
    counts = ", ".join(f"{name} has {len(own):,}" for name, own in zip(names, ids, strict=True))
    facts["notes"].append(f"The parties share {shared:,} ids: {counts}. {names[0]} holds the label, {label}.")
    if settings.method == "transfer":  # the source also trains on the rows that it alone holds
        rest = np.setdiff1d(range(len(ids[0])), rows[0])
        rows[0] = np.concatenate([rows[0], rest[np.array(ids[0])[rest].argsort()]])
    y, classes = _labels(tables[:1], label, rows[:1], settings)
    usable = np.flatnonzero(y >= 0) if classes else np.arange(len(y))
    train, test = _held_out(usable[usable < shared], settings)
    train = _sample(train, settings, sum(len(table.cells) for table in tables))
    places = [
        np.concatenate([train, usable[usable >= shared]]),
        *[train[: settings.overlap]] * len(tables[1:]),
    ]
    parts, tests, facts["layouts"] = [], [], []
    for table, own, place in zip(tables, rows, places, strict=True):
        facts["layouts"].append(
            layout := table.layout([name for name in table.cells if name != label], own[place])
        )
        parts.append(table.features(layout, own[place]))
        tests.append(table.features(layout, own[test]))
    return Holdings(names, parts, [y[places[0]]], tests, y[test], classes, facts)


def _held_out(rows: np.ndarray, settings: VerticalSettings) -> tuple[np.ndarray, np.ndarray]:
    rows, count = (
        stream(settings.seed, "test").permutation(rows),
        max(1, round(settings.test_share * len(rows))),
    )
    if len(rows) - count < 2:
        raise Refused(f"{len(rows)} usable rows are too few to train and test on. Give more.")
    return rows[count:], np.sort(rows[:count])


def _by_rows(
    names: list[str],
    tables: list[Table],
    ids: list[list[str]],
    label: str,
    settings: VerticalSettings,
    facts: Any,
) -> Holdings:
    """The first party's columns and levels are public, and its rows supply the test."""
    rows = [np.argsort(own) for own in ids]
    y, classes = _labels(tables, label, rows, settings)
    labels = np.split(y, np.cumsum(list(map(len, rows)))[:-1])
    places = [np.flatnonzero(own >= 0) for own in labels]
    places[0], test = _held_out(places[0], settings)
    places = [
        stream(settings.seed, "rows").permutation(own)[: settings.rows and -(-settings.rows // len(rows))]
        for own in places
    ]
    facts["layouts"] = [
        layout := tables[0].layout([n for n in tables[0].cells if n != label], rows[0][places[0]])
    ]
    parts = [
        table.features(layout, own[place]) for table, own, place in zip(tables, rows, places, strict=True)
    ]
    kept = [own[place] for own, place in zip(labels, places, strict=True)]
    return Holdings(
        names, parts, kept, [tables[0].features(layout, rows[0][test])], labels[0][test], classes, facts
    )
