"""What a finished run's test scores are worth: their intervals, and the scores of a constant prediction."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from fedloom.core.evaluation import measure, measure_output, measure_rows
from fedloom.core.members import is_users
from fedloom.core.task import Metric, Task
from fedloom.reporting.progress import figure
from fedloom.runtime.log import Log
from fedloom.runtime.setup import Setup
from fedloom.store.summary import Summary
from fedloom.store.tables import headline_model
from fedloom.tasks.targets import target_names

CAUTION = "Caution: "  # starts the notes that a later end of the run replaces
RESAMPLES, FEWEST_RESAMPLES = 200, 20
RESAMPLED_VALUES = 2**21  # over all resamples and metrics, which keeps the cost below that of a round or two
FEWEST_GROUPS = 5
HIDDEN = 0.1  # an accuracy this far above the balanced one hides the classes that are never predicted


def intervals(
    measure_on: Callable[[Any], Mapping[str, float]], groups: np.ndarray, values: int = 0
) -> dict[str, list[float]]:
    """Each metric's 95% bootstrap interval. Whole groups are drawn, since a patient's rows are alike.

    The ends are percentiles. A large test set gets few resamples, and a normal interval from their spread.

    Args:
        measure_on: Gives the metrics on some rows.
        groups: The group of each row.
        values: How many numbers one call of `measure_on` reads.
    """
    order = np.argsort(groups, kind="stable")
    _, starts, sizes = np.unique(groups[order], return_index=True, return_counts=True)
    if len(sizes) < FEWEST_GROUPS:
        return {}
    count = int(np.clip(RESAMPLED_VALUES // max(1, values), FEWEST_RESAMPLES, RESAMPLES))
    rng = np.random.default_rng(0)
    resampled = []
    for _ in range(count):
        drawn = rng.integers(len(sizes), size=len(sizes))
        ends = sizes[drawn].cumsum()
        places = np.arange(ends[-1]) + np.repeat(starts[drawn] - ends + sizes[drawn], sizes[drawn])
        resampled.append(measure_on(order[places]))
    found = {}
    for name, value in measure_on(slice(None)).items():
        figures = np.array([each[name] for each in resampled])
        figures = figures[np.isfinite(figures)]
        if len(figures) < count / 2 or not np.ptp(figures):  # all resamples of a perfect score are perfect
            continue
        if count == RESAMPLES:
            found[name] = np.percentile(figures, [2.5, 97.5]).tolist()
        else:
            margin = (1.96 + 2.6 / count) * float(figures.std(ddof=1))  # Student's t, to two decimals
            found[name] = [value - margin, value + margin]
    return found


def withdraw(summary: Summary) -> None:
    """Remove what `assess` has said of an earlier end of the run."""
    summary.notes = [note for note in summary.notes if not note.startswith(CAUTION)]
    summary.intervals, summary.baseline = {}, {}


def assess(summary: Summary, setup: Setup, log: Log, predictions: Mapping[str, np.ndarray]) -> list[str]:
    """Enter the intervals and the baseline of a run's last evaluation in `summary`. Returns lines to show."""
    if not log.metrics or not log.round:
        return []
    rows = {row["scored"]: row for row in log.metrics}
    model = headline_model(rows)
    columns = _columns(predictions, model)
    task = log.tasks.get(model, setup.task)
    # A user's metric need not be defined on a constant, or on a resample that lacks a class.
    metrics = {name: metric for name, metric in setup.metrics.items() if not is_users(type(metric))}
    lines = []
    if "label" in columns:
        labels = torch.from_numpy(columns["label"])
        if (constant := task.best_constant(labels, setup.clients[0].net.classes)) is not None:
            values = measure_output(metrics, constant, labels).items()
            summary.baseline = {f"test_{name}": value for name, value in values if math.isfinite(value)}
    whose = f"For the {model} model, the" if len(rows.keys() - {"new"}) > 1 else "The"
    for scored, subject in {model: whose, "new": "At the unseen clients, the"}.items():
        own = _columns(predictions, scored)
        if found := _test_intervals(log.tasks.get(scored, task), metrics, own):
            summary.intervals[scored] = {f"test_{name}": ends for name, ends in found.items()}
        if (headline := setup.headline) in found:
            low, high = (figure(end, summary.task) for end in found[headline])
            units = f"{len(np.unique(own['group'])):,} {'samples' if setup.data.groups is None else 'groups'}"
            lines.append(f"{subject} 95% interval of the test {headline} is {low} to {high}, from {units}.")
    if thresholds := summary.thresholds.get(model):
        chosen = ", ".join("none" if each is None else f"{each:.3g}" for each in thresholds[:10])
        more = ", ..." if len(thresholds) > 10 else ""
        lines.append(f"The threshold of the risk, chosen on validation data: {chosen}{more}.")
    cautions = [_against_constant(summary, model, rows[model]), _never_predicted(setup, rows[model], columns)]
    notes = [CAUTION + each for each in cautions if each]
    summary.notes = notes + summary.notes
    return lines + notes


def _columns(predictions: Mapping[str, np.ndarray], model: str) -> dict[str, np.ndarray]:
    prefix = f"{model}/"
    return {key.removeprefix(prefix): each for key, each in predictions.items() if key.startswith(prefix)}


def _test_intervals(
    task: Task, metrics: Mapping[str, Metric], columns: Mapping[str, np.ndarray]
) -> dict[str, list[float]]:
    if not metrics or not columns:
        return {}
    if "logits" not in columns:
        return intervals(functools.partial(measure_rows, metrics, columns), columns["group"])
    logits, labels = columns["logits"], columns["label"]
    return intervals(
        lambda rows: measure(task, metrics, logits[rows], labels[rows]),
        columns["group"],
        logits.size * len(metrics),
    )


def _against_constant(summary: Summary, model: str, row: Mapping[str, Any]) -> str | None:
    scoring, column = summary.task, summary.task.column
    value, baseline = row.get(column), summary.baseline.get(column)
    if value is not None and math.isnan(value):
        return f"the test {scoring.headline} is not defined, since the test samples' targets are too alike."
    if value is None or baseline is None:
        return None
    constant = "always predicting the commonest class" if scoring.headline == "accuracy" else "a constant"
    scores = f"its test {scoring.headline} is {figure(value, scoring)}, against {figure(baseline, scoring)}"
    if scoring.sign * (value - baseline) <= 1e-9 * abs(baseline):
        return f"the {model} model is no better than {constant}: {scores}."
    low, high = summary.intervals.get(model, {}).get(column, (value, value))
    if low <= baseline <= high:
        return (
            f"the {model} model may be no better than {constant}: {scores}, which lies within its interval."
        )
    return None


def _never_predicted(setup: Setup, row: Mapping[str, Any], columns: Mapping[str, np.ndarray]) -> str | None:
    if "label" not in columns or "predicted" not in columns:
        return None
    labels, predicted = columns["label"], columns["predicted"]
    if setup.task.has_classes:
        if (
            len(setup.data.classes) > 2
            and np.mean(labels == predicted) < row["test_balanced_accuracy"] + HIDDEN
        ):
            return None
        missed = [setup.data.classes[each] for each in np.setdiff1d(labels, predicted)]
        cost = f" Its balanced accuracy is {row['test_balanced_accuracy']:.4f}."
    elif setup.task.name == "multilabel":
        names = target_names(setup.data.preprocessing.get("target_names", ()), labels.shape[1])
        missed, cost = (
            [names[each] for each in np.flatnonzero(labels.any(0) & ~predicted.any(0)).tolist()],
            "",
        )
    else:
        return None
    if not missed:
        return None
    which = ", ".join(map(repr, missed[:5])) + (f" and {len(missed) - 5:,} more" if len(missed) > 5 else "")
    cure = (
        "" if setup.run.class_weights or setup.run.threshold else " For a rare outcome, see --class-weights."
    )
    return f"on the test data, the model never predicts {which}.{cost}{cure}"
