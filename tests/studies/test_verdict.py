import csv

import numpy as np
import pytest
from sklearn import metrics
from support.small import blobs, cli
from support.writing import pfllib

import fedloom
from fedloom.studies.paired import difference, measures


@pytest.mark.parametrize(("groups", "size"), [(200, 1), (40, 1), (40, 8)])
def test_equal_methods_are_inconclusive_in_about_95_of_100_comparisons(groups, size):
    rng, verdicts = np.random.default_rng(0), []
    for _ in range(2000):
        labels, own = (rng.random(groups) < 0.3).repeat(size).astype(int), np.arange(groups).repeat(size)
        skills = rng.beta(2, 0.7, (2, groups)).repeat(size, 1)  # a model is good or bad at a whole patient
        first, second = np.where(rng.random(skills.shape) < skills, labels, 1 - labels)
        verdicts.append(difference(labels, first, second, own).verdict)
    assert 0.935 < verdicts.count("inconclusive") / 2000 < 0.975


def test_the_difference_and_the_measures_equal_scikit_learn():
    rng = np.random.default_rng(0)
    labels = (rng.random(300) < 0.2).astype(int)
    odds = np.clip(0.3 * labels + 0.7 * rng.random(300), 0, 1)
    good, poor = (odds > 0.5).astype(int), rng.integers(2, size=300)
    gain = difference(labels, good, poor, np.arange(300))
    assert gain.estimate == pytest.approx(
        metrics.balanced_accuracy_score(labels, good) - metrics.balanced_accuracy_score(labels, poor)
    )
    assert (gain.verdict, difference(labels, poor, good, np.arange(300)).verdict) == ("better", "worse")
    found = measures(labels, good, np.column_stack([1 - odds, odds]), 1)
    expected = [metrics.recall_score(labels, good, pos_label=label) for label in (1, 0)] + [
        metrics.roc_auc_score(labels, odds)
    ]
    assert [found[name] for name in ("sensitivity", "specificity", "auc")] == pytest.approx(expected)


def test_a_site_that_lacks_a_class_gains(tmp_path, capsys):
    x, y = blobs(1500, 2, (12,))
    rows = [np.flatnonzero(y[:300] == 0), np.arange(300, 700)], [np.arange(700, 1100), np.arange(1100, 1500)]
    pfllib(tmp_path / "sites", [[(x[part], y[part]) for part in site] for site in zip(*rows, strict=True)])
    flags = ("--model", "mlr", "--rounds", 4, "--lr", 0.05, "--engine", "eager")
    status, printed, _ = cli(
        capsys, "compare", "--data", tmp_path / "sites", "--out", tmp_path / "out", *flags
    )
    assert status == 0 and "Federated: better than training alone at 0; inconclusive at 1." in printed
    assert all(
        "simulation with all the data on one machine" in text
        for text in (printed, (tmp_path / "out/report.html").read_text("utf-8"))
    )
    saved = {
        (row["site"], row["way"]): row
        for row in csv.DictReader((tmp_path / "out/verdict.csv").read_text().splitlines())
    }
    runs = {name: fedloom.Result(tmp_path / "out" / name) for name in ("alone", "federated", "pooled")}
    assert len(saved) == 8 and len({run.summary["data_fingerprint"] for run in runs.values()}) == 1
    assert float(saved["1", "pooled"]["accuracy"]) == runs["pooled"].last_clients()[1]["test_accuracy"]
