"""One CSV file per party: an id column, its own columns, and in one of them the label."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fedloom.data.readers import columns
from fedloom.data.readers.tree import text
from fedloom.settings.errors import Refused

IDS = ("id", "customerid", "userid", "rowid", "recordid", "sampleid", "personid", *columns.GROUPS)
MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "?")
MAX_CELLS, MAX_LEVELS = 50_000_000, 100
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d{1,2})?", re.I)
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
Layout = list[dict[str, Any]]  # per column: its name, and for text its levels


@dataclass
class Table:
    path: Path
    cells: dict[str, np.ndarray]  # by column, as text
    lines: np.ndarray

    @classmethod
    def read(cls, path: Path) -> "Table":
        if not path.is_file():
            raise Refused(f"There is no file {path}.")
        rows, kept, lines = columns.rows(path), [], []
        first = next((row for _, row in rows if sum(map(bool, row)) > 1), [])  # below any title
        header = [text(name) for name in first]
        if twice := [name for name, count in Counter(header).items() if name and count > 1]:
            raise Refused(f"{path} has two columns named {twice[0]!r}. Rename one.")
        for line, row in rows:
            if any(row[len(header) :]):
                raise Refused(
                    f"{path}, line {line}, has more cells than the header. Quote cells with commas."
                )
            kept.append((row + [""] * len(header))[: len(header)])
            lines.append(line)
            if len(kept) * len(header) > MAX_CELLS:
                raise Refused(f"{path} has over {MAX_CELLS:,} cells. Give a sample of its rows.")
        if not kept:
            raise Refused(f"{path} has no rows. It needs a header, and a row per id.")
        named = zip(header, np.array(kept, object).T, strict=True)
        return cls(path, {name: cells for name, cells in named if name and cells.any()}, np.array(lines))

    def column(self, given: str | None, usual: Sequence[str]) -> str | None:
        found = columns.find(list(self.cells), given, usual)
        return None if found is None else list(self.cells)[found]

    def _refuse(self, name: str, row: int, cause: str) -> Refused:
        return Refused(
            f"{self.path}, line {self.lines[row]}, column {name!r}: {self.cells[name][row]!r} {cause}."
        )

    def texts(self, name: str, rows: np.ndarray) -> list[str]:
        cells = self.cells[name]
        for row in (row for row in rows if cells[row].lower() in MISSING):
            raise self._refuse(name, row, "is a missing value. Fill it in, or remove the row")
        return [text(cells[row]) for row in rows]

    def is_text(self, name: str, rows: np.ndarray) -> bool:
        return not any(map(_NUMBER.fullmatch, self.cells[name][rows]))

    def numbers(self, name: str, rows: np.ndarray) -> np.ndarray:
        cells = self.texts(name, rows)
        for row in (row for row, cell in zip(rows, cells, strict=True) if not _NUMBER.fullmatch(cell)):
            raise self._refuse(name, row, "is not a plain number. Correct it")
        if commas := [row for row, cell in enumerate(self.cells[name]) if "," in cell]:
            dots = any("." in cell for cell in cells)
            if dots or all(_THOUSANDS.fullmatch(self.cells[name][row]) for row in commas):
                raise self._refuse(
                    name, commas[0], "may hold decimals or thousands. Save it with decimal points only"
                )
        grouped = [row for row, cell in zip(rows, cells, strict=True) if "." in cell]
        if grouped and all(_THOUSANDS.fullmatch(self.cells[name][row].replace(".", ",")) for row in grouped):
            for own in self.cells.values():
                if any("," in cell and _NUMBER.fullmatch(cell) for cell in own):
                    raise self._refuse(name, grouped[0], "may hold thousands. Save it with no such points")
        return np.array([float(cell.replace(",", ".")) for cell in cells])

    def layout(self, names: Sequence[str], rows: np.ndarray) -> Layout:
        """A column of text becomes a column of 0 and 1 for each of its values in `rows`."""
        layout: Layout = [{"name": name} for name in names]
        for each in (each for each in layout if self.is_text(each["name"], rows)):
            each["levels"] = sorted(set(self.texts(each["name"], rows)))
            if len(each["levels"]) > MAX_LEVELS:
                raise self._refuse(
                    each["name"], rows[0], f"is one of over {MAX_LEVELS} texts. Remove the column"
                )
        return layout

    def features(self, layout: Layout, rows: np.ndarray) -> np.ndarray:
        if missing := [each["name"] for each in layout if each["name"] not in self.cells]:
            raise Refused(
                f"{self.path} lacks the column {missing[0]!r}. Give each party's file, with all its columns."
            )
        parts = [
            np.array(self.texts(each["name"], rows))[:, None] == each["levels"]
            if "levels" in each
            else self.numbers(each["name"], rows)
            for each in layout
        ]
        return np.column_stack(parts or [np.zeros(len(rows))]).astype(np.float64)


def take_ids(tables: Sequence[Table], given: str | None) -> tuple[list[list[str]], list[str]]:
    """Remove each table's id column, and return its ids; and the first table's as they were typed.

    Spreadsheets drop leading zeros, and pandas adds a point. So 007 and 7.0 are 7, unless some file holds
    both.
    """
    typed = []
    for table in tables:
        if (name := table.column(given, IDS)) is None:
            raise Refused(f"{table.path} has no column named id. Name the shared one with --id-column.")
        typed.append(ids := table.texts(name, np.arange(len(table.lines))))
        del table.cells[name]
        for id in (id for id, count in Counter(ids).items() if count > 1):
            lines = ", ".join(map(str, table.lines[np.array(ids) == id][:5]))
            raise Refused(f"{table.path} has the duplicate id {id!r}, on lines {lines}. Keep one row per id.")
    short = [[re.sub(r"^0*(\d+)([.,]0)?$", r"\1", id) for id in ids] for ids in typed]
    return short if all(len(set(ids)) == len(ids) for ids in short) else typed, typed[0]
