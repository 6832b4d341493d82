"""Complete a request, and refuse one that would leak or cannot run."""

from collections.abc import Mapping
from typing import Any

from fedloom.parties.holdings import Holdings
from fedloom.parties.methods.svm import MAX_ROWS
from fedloom.settings.errors import Refused
from fedloom.settings.schema import check
from fedloom.settings.vertical import VerticalSettings

_SMALL = {"classes": "0,6", "image_size": "8x8"}
# What lets each method finish soon on the embedded sample, with real keys.
NARROWED: dict[str, dict[str, Any]] = {
    "linear": _SMALL | {"rounds": 10},
    "logistic": _SMALL | {"rounds": 10},
    "secureboost": _SMALL | {"rounds": 10},
    "svm": {"rows": 3000},
    "transfer": _SMALL | {"rounds": 30, "width": 4, "overlap": 60, "lr": 0.03},
}


def settle(values: Mapping[str, Any], own_data: bool) -> tuple[VerticalSettings, list[str]]:
    """The settings, and what to tell the user about them."""
    settings, notes = check(VerticalSettings, values), []
    given = settings.model_fields_set
    if not own_data and (
        narrowed := {k: v for k, v in NARROWED.get(settings.method, {}).items() if k not in given}
    ):
        settings = check(VerticalSettings, settings.model_dump(include=given) | narrowed)
        flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in narrowed.items())
        notes.append(f"With no --data, the task is narrowed to finish soon: {flags}.")
    settings = settings.resolved()
    if settings.backend == "plain" or settings.method == "split-nn":
        notes.append("Nothing is encrypted: what the parties send can reveal their columns and the labels.")
    return settings, notes


def fitted(settings: VerticalSettings, held: Holdings) -> VerticalSettings:
    rows, widest = min(map(len, held.train)), max(int(x[:1].size) for x in held.train) + 1
    if rows < 1 or not len(held.test_labels):
        raise Refused("A party has no training rows, or there are no test rows. Give more data.")
    if settings.method == "svm":
        if len(held.names) < 3 and not settings.horizontal:
            raise Refused(
                "With two parties, the SVM's secure sum shows each the other's term. Give three or more."
            )
        if sum(map(len, held.labels)) > MAX_ROWS:
            raise Refused(f"The SVM takes at most {MAX_ROWS:,} training rows. Add --rows {MAX_ROWS}.")
    if settings.method == "transfer" and len(held.names) != 2:
        raise Refused("transfer is between two parties, a source and a target. Give two.")
    if settings.method in ("linear", "logistic"):
        rows = min(settings.batch_size or max(256, 2 * widest), rows)
        settings = settings.model_copy(update={"batch_size": rows})
    if (
        settings.method in ("linear", "logistic", "transfer")
        and settings.backend != "plain"
        and rows <= widest
    ):
        what = "--overlap" if settings.method == "transfer" else "--batch-size"
        raise Refused(
            f"A party with {widest - 1:,} columns could solve its gradient over {rows:,} rows for the "
            "labels. Give "
            f"more than {widest:,} rows ({what}), or fewer columns (--image-size)."
        )
    return settings
