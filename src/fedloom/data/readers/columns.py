"""Open a CSV file as spreadsheets save it, and tell which column is which."""

import csv
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

from fedloom.data.readers.tree import IMPOSTORS
from fedloom.settings.errors import Refused
from fedloom.settings.names import choose, plain

LABELS = (
    "label",
    "labels",
    "finelabel",
    "class",
    "classname",
    "classid",
    "category",
    "diagnosis",
    "dx",
    "target",
    "y",
    "character",
)
CLIENTS = ("client", "clientid", "site", "siteid", "hospital", "center", "centre", "institution", "writerid")
GROUPS = ("patientid", "patient", "subjectid", "subject", "caseid", "lesionid")
SPLITS = ("split", "set", "subset", "partition")


def rows(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not blank, with its line number and its cells stripped."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            start = list(itertools.islice(file, 20))
            first = "".join(start).lstrip().encode()
            if impostor := next((what for sign, what in IMPOSTORS.items() if first.startswith(sign)), None):
                raise Refused(f"{path} is {impostor}, not a table. Get a complete copy of it.")
            delimiter = max(
                ",;\t", key=lambda mark: sum(len(row) > 1 for row in csv.reader(start, delimiter=mark))
            )
            reader = csv.reader(itertools.chain(start, file), delimiter=delimiter, skipinitialspace=True)
            for row in reader:
                if any(cells := [cell.strip() for cell in row]) and not cells[0].startswith("sep="):
                    yield reader.line_num, cells
    except UnicodeDecodeError:
        raise Refused(f'{path} is not UTF-8 text. Save it as "CSV UTF-8".') from None
    except csv.Error as error:
        raise Refused(f"{path} is not a CSV table ({error}). Save it again as one.") from None


def find(header: Sequence[str], given: str | None, usual: Sequence[str]) -> int | None:
    """The column that the user named, or else the first with a usual name."""
    if given:
        return list(header).index(choose("column", given, filter(None, header)))
    names = [plain(name) for name in header]
    return next((names.index(name) for name in usual if name in names), None)


def group_column(header: Sequence[str], given: str | None) -> int | None:
    """None also where `given` is no column, since it may be a pattern."""
    return find(header, None, [plain(given)] if given else GROUPS)
