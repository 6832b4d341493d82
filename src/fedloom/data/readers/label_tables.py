"""A CSV table with a row per image file."""

import itertools
import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from fedloom.data.readers import columns
from fedloom.data.readers.folders import groups_by_name
from fedloom.data.readers.images import read_files
from fedloom.data.readers.tree import IMAGES, PARTS, Tree, part_of, set_of, text
from fedloom.data.samples import TRAIN, Samples
from fedloom.settings.errors import Refused
from fedloom.settings.names import plain
from fedloom.settings.reading import ReadSettings

BLANK = ("", "na", "n/a", "nan", "null", "#n/a")


class Row(NamedTuple):
    label: str
    part: int
    client: str | None
    group: str | None
    where: str


class Finder:
    """Finds the image that a cell means, with or without its folders and its extension."""

    def __init__(self, tree: Tree) -> None:
        self.root, self.files = tree.root, tree.ending(*IMAGES)
        self._named: dict[str, list[str]] = defaultdict(list)
        for file in self.files:
            name = text(file.rpartition("/")[2]).lower()
            self._named[name].append(file)
            self._named[name.rpartition(".")[0]].append(file)

    def __call__(self, cell: str, part: int | None = None) -> list[str]:
        *folders, name = text(cell).lower().replace("\\", "/").split("/")
        found = self._named.get(name, [])
        for depth in range(1, len(folders) + 1):  # more of the path, for as long as it narrows the choice
            closer = [
                file for file in found if text(file).lower().split("/")[-1 - depth : -1] == folders[-depth:]
            ]
            if not closer and depth == 1 and folders[-1] not in (".", "") and len(found) > 1:
                return []
            found = closer or found
        return (
            [file for file in found if part_of(file.rpartition("/")[0]) == part] or found
            if len(found) > 1
            else found
        )


def read(tree: Tree, settings: ReadSettings) -> Samples | None:
    tables = [path for path in tree.named(".csv", ".tsv") if "submission" not in path.name.lower()]
    find = (
        Finder(Tree(Path(settings.image_folder).expanduser()) if settings.image_folder else tree)
        if tables
        else None
    )
    if not find or not find.files:
        return None
    skipped: list[str] = []
    notes: list[str] = []
    found = {path: rows for path in tables if (rows := _rows(path, find, settings, skipped, notes))}
    if not found:
        if tree.main or settings.label_column:
            raise Refused(
                f"No row of {tables[0]} has a label and names an image under {find.root}. Give "
                "--image-folder or --file-column."
            )
        return None
    if len({set_of(path.name) for path in found}) > 1:
        raise Refused(
            f"{tree.root} has several label tables: {', '.join(path.name for path in found)}. Give one as "
            "the data."
        )
    kept: dict[str, Row] = {}
    for file, row in (pair for rows in found.values() for pair in rows):
        if (first := kept.setdefault(file, row))[:3] != row[:3]:
            raise Refused(
                f"{file} has another label, part or client at {row.where} than at {first.where}. Keep one "
                "row."
            )
    skipped += [f"{find.root / file}: has no label in the table" for file in find.files if file not in kept]
    labels, parts, clients, groups, _ = zip(*kept.values(), strict=True)
    samples = read_files(
        "label table",
        [f"{find.root}/{file}" for file in kept],
        settings,
        labels,
        parts if TRAIN in parts else None,
        None if None in clients else clients,
        groups_by_name(list(kept), settings) if None in groups else groups,
        notes=list(dict.fromkeys(notes)),
    )
    return replace(samples, skipped=(*samples.skipped, *skipped))


def _rows(
    path: Path, find: Finder, settings: ReadSettings, skipped: list[str], notes: list[str]
) -> list[tuple[str, Row]]:
    lines = list(columns.rows(path))
    width = max((len(cells) for _, cells in lines[:20]), default=0)
    while len(lines) > 1 and sum(map(bool, lines[0][1])) < min(2, sum(map(bool, lines[1][1]))):
        lines.pop(0)  # a title above the header
    above = list(itertools.takewhile(lambda line: not any(map(find, line[1])), lines[:20]))
    usual = [plain(settings.label_column)] if settings.label_column else columns.LABELS
    named_at = (n for n, (_, cells) in enumerate(above) if columns.find(cells, None, usual) is not None)
    del lines[: next(named_at, 0)]  # notes above it
    if len(lines) < 2:
        return []
    if not any(map(find, lines[0][1])):
        header = lines.pop(0)[1]
    else:
        header = [f"column{number + 1}" for number in range(width)]
    header += [""] * (width - len(header))
    body = [(line, cells + [""] * (width - len(cells))) for line, cells in lines]
    file = _file_column(header, body, find, settings)
    if file is None:
        return []
    client, split = (
        columns.find(header, settings.client_column, columns.CLIENTS),
        columns.find(header, None, columns.SPLITS),
    )
    if split is not None and not any(cells[split].lower() in PARTS for _, cells in body):
        split = None
    group = columns.group_column(header, settings.group_by)
    label = _label_columns(path, header, body, {file, client, split, group}, settings)
    if not label:
        notes.append(f"{path.name} has no labels, so it is not used.")
        return []
    roles = {"images": file, "labels": label[0], "clients": client, "parts": split, "groups": group}
    named = {
        role: "one-hot" if role == "labels" and len(label) > 1 else header[i]
        for role, i in roles.items()
        if i is not None
    }
    notes.append(f"Columns: {', '.join(f'{role} from {name!r}' for role, name in named.items())}.")
    rows = []
    for line, cells in body:
        where = f"{path} line {line}"
        if any(cells[width:]):
            raise Refused(
                f"{where} has more cells than the header. Put quotes round a value that holds a comma."
            )
        part = part_of(path.name) if split is None else PARTS.get(cells[split].lower())
        name, files = _label(header, cells, label, where), find(cells[file], part)
        if len(files) > 1:
            raise Refused(
                f"{where}: {cells[file]!r} may be {files[0]} or {files[1]}. Give its folder and extension."
            )
        if (
            name
            and files
            and ((split is not None and part is None) or (client is not None and not cells[client]))
        ):
            raise Refused(f"{where} names no client, or a part other than train, val and test. Fill it in.")
        if name and files:
            own = None if group is None else cells[group] or where
            rows.append(
                (files[0], Row(name, part or TRAIN, None if client is None else cells[client], own, where))
            )
        elif cells != header:
            skipped.append(f"{where}: {'no label' if files else f'no image {cells[file]}'}")
    return rows


Body = list[tuple[int, list[str]]]


def _file_column(header: list[str], body: Body, find: Finder, settings: ReadSettings) -> int | None:
    """The column that names the most images. A row number may do so by chance, so a named column wins a
    tie."""
    if settings.file_column:
        return columns.find(header, settings.file_column, ())
    sample = body[:: max(1, len(body) // 200)]
    hits = [len({cells[i] for _, cells in sample if find(cells[i])}) for i in range(len(header))]
    named = [i for i in range(len(header)) if hits[i] and header[i] and not header[i].startswith("Unnamed")]
    return max(named, key=hits.__getitem__, default=None)


def _label_columns(
    path: Path, header: list[str], body: Body, taken: set[int | None], settings: ReadSettings
) -> list[int]:
    if (named := columns.find(header, settings.label_column, columns.LABELS)) is not None:
        return [named]
    free = [i for i, name in enumerate(header) if i not in taken and name and not name.startswith("Unnamed")]
    flags = [i for i in free if all(re.fullmatch(r"[01]([.,]0*)?|", cells[i]) for _, cells in body)]
    if len(free) <= 1 or flags == free:
        return free
    raise Refused(
        f"{path} has the columns {', '.join(filter(None, header))}. Name the labels' with --label-column."
    )


def _label(header: list[str], cells: list[str], label: list[int], where: str) -> str:
    if len(label) == 1:
        names = [name.strip() for name in cells[label[0]].split("|")]
    else:
        names = [header[i] for i in label if cells[i].startswith("1")] or [""]
    if len(names) > 1:
        raise Refused(f"{where} has several labels: {', '.join(names)}. Give each image one class.")
    return "" if names[0].lower() in BLANK else re.sub(r"^(\d+)[.,]0+$", r"\1", text(names[0]))
