"""One offline page about any number of runs."""

import math
import shlex
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fedloom.results import charts, pages
from fedloom.results.collection import Arm, Source, describe, find_runs, gather, within_noise
from fedloom.results.report import details
from fedloom.results.result import Result

DRAWN, DETAILED = 12, 24  # arms
POINTS = 250  # per line
AXES = {"round": (0, "Round"), "bytes": (1, "Megabytes sent, both ways"), "seconds": (2, "Seconds")}
TITLES = {"test_accuracy": "Test accuracy, by sample", "train_loss": "Training loss", "test_auc": "Test AUC"}


def ranked(sources: Iterable[Source]) -> list[Arm]:
    return sorted(gather(find_runs(sources)), key=lambda arm: -(arm.mean("test_accuracy") or -1))


def curves(arms: Sequence[Arm], column: str = "test_accuracy", against: str = "round") -> charts.Spec:
    """Each arm's mean over its seeds, in a band of one standard deviation."""
    lines, (axis, title) = {}, AXES[against]
    for arm in arms[:DRAWN]:
        series = arm.accuracies if column == "test_accuracy" else arm.series(column)
        thinned = np.concatenate([series[: -1 : math.ceil(len(series) / POINTS) or 1], series[-1:]])
        lines[arm.label] = thinned[:, [axis, 3, 4]].tolist()
    name = TITLES.get(column, column.replace("_", " ").capitalize())
    return charts.curves(lines, name, percent="accuracy" in column, against=title)


def write_comparison(sources: Iterable[Source], file: Path, target: float | None = None) -> Path:
    arms = ranked(sources)
    scored = [arm for arm in arms if arm.values("test_accuracy")]
    if target is None:  # one that the middle arm reaches
        target = (
            math.floor(20 * statistics.median(arm.mean("test_accuracy") or 0 for arm in scored) - 1e-9) / 20
            if scored
            else 0
        )
    tests = list(dict.fromkeys(arm.test_data for arm in scored))
    rows = [_row(arm, scored, tests, target) for arm in arms]
    specs = {axis: curves(arms, against=axis) for axis in AXES} | {"loss": curves(arms, "train_loss")}
    settings = {describe(arm.settings): arm for arm in reversed(arms[:DETAILED]) if arm.runs}
    specs["time"] = charts.time_spent({name: _seconds(arm) for name, arm in reversed(settings.items())})
    views, splits = [], {}
    for arm in scored[:DETAILED]:
        run = arm.runs[0]
        own = details(run, arm.scored)
        key = run.summary.get("data_fingerprint", "")
        splits[key] = own.pop("split")
        views.append({"label": f"{arm.label}, seed {run.config.get('seed')}", "specs": own, "split": key})
    runs = {id(run): run for arm in arms for run in (*arm.runs, *arm.unfinished)}.values()
    content = {
        "rows": rows,
        "target": target,
        "tests": len(tests),
        "drawn": min(DRAWN, len(arms)),
        "data": sorted({str(run.summary.get("data")) for run in runs}),
        "runs": [{"status": run.status, "command": _command(run)} for run in runs],
        "notes": list(dict.fromkeys(note for run in runs for note in run.summary.get("notes") or ()))[:20],
        "specs": {
            name: charts.fitted(spec, name != "time")
            for name, spec in specs.items()
            if spec["data"]["values"]
        },
        "views": views,
        "splits": splits,
    }
    return pages.save(file, pages.render("comparison", **content))


def _command(run: Result) -> str:
    return shlex.join(
        ["fedloom", "vertical" if "method" in run.config else "run", str(run.path / "config.toml")]
    )


def _seconds(arm: Arm) -> dict[str, float]:
    _, whole, training, scoring = np.mean([run.costs[max(run.costs)] for run in arm.runs], axis=0).tolist()
    return {"Training": training, "Scoring": scoring, "Saving and other": max(0, whole - training - scoring)}


def _row(arm: Arm, scored: Sequence[Arm], tests: list[Any], target: float) -> dict[str, Any]:
    row: dict[str, Any] = {"settings": describe(arm.settings), "scored": arm.scored, "seeds": len(arm.runs)}
    row |= {
        "accuracy": arm.mean("test_accuracy"),
        "deviation": arm.deviation("test_accuracy"),
        "worst": arm.mean("test_accuracy_worst"),
    }
    remarks = [
        f"{count} {status}"
        for status in ("diverged", "failed", "interrupted", "running")
        if (count := sum(run.status == status for run in arm.unfinished))
    ]
    row |= {"test": "", "reached": None, "megabytes": None, "seconds": None, "round": None}
    if arm in scored:
        series = arm.accuracies
        reached = series[series[:, 3] >= target, 0]
        row |= {"test": tests.index(arm.test_data) + 1, "reached": int(reached[0]) if len(reached) else None}
        row |= dict(
            zip(
                ("round", "megabytes", "seconds"),
                series[-1, :3].tolist() if len(series) else (),
                strict=False,
            )
        )
        newcomers = arm.scored.startswith("new")  # they have test samples of their own
        above = [
            each
            for each in scored[: scored.index(arm)]
            if each.test_data == arm.test_data and each.scored.startswith("new") == newcomers
        ]
        if peer := next((each for each in above if within_noise(arm, each)), None):
            remarks.append(f"within noise of {peer.label}")
        elif above and min(len(arm.runs), len(above[-1].runs)) < 2:
            remarks.append("one seed: the gap may be chance")
    return row | {"remarks": "; ".join(remarks)}
