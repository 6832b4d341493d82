"""Every built-in metric and loss against an independent library, on random and awkward samples."""

import math
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import metrics as sk
from sklearn.utils.class_weight import compute_class_weight

import fedloom as fl
from fedloom.core.evaluation import add_statistics, measure, statistics
from fedloom.data.target_sums import balanced_weights, target_scaling, target_sums
from fedloom.experiment.assessment import intervals
from fedloom.tasks import survival
from fedloom.tasks.builtin import task_of
from fedloom.tasks.risks import choose_threshold

SEEDS = range(12)
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def task_with(**stated):
    return task_of(fl.DataSpec(preprocessing=stated))


def drawn(seed, width):
    """A generator and logits: from one sample to hundreds, and with many ties for an odd seed."""
    rng = np.random.default_rng(seed)
    logits = 2 * rng.normal(size=([1, 2, 3, 7, 40, 300][seed // 2 % 6], width))
    return rng, torch.tensor(logits.round() if seed % 2 else logits, dtype=torch.float32)


def mean_of(values):
    defined = [each for each in values if not math.isnan(each)]
    return np.mean(defined) if defined else math.nan


def one_label(actual, predicted, risk):
    """scikit-learn's figures for one label, with NaN for those that it is left out of."""
    occurs, both = actual.any() or predicted.any(), 0 < actual.sum() < len(actual)
    return {
        "auc": sk.roc_auc_score(actual, risk) if both else math.nan,
        "pr_auc": sk.average_precision_score(actual, risk) if actual.any() else math.nan,
        "f1": sk.f1_score(actual, predicted, zero_division=np.nan),
        "sensitivity": sk.recall_score(actual, predicted, zero_division=np.nan),
        "specificity": sk.recall_score(~actual, ~predicted, zero_division=np.nan),
        "precision": sk.precision_score(actual, predicted, zero_division=0) if occurs else math.nan,
    }


def label_means(actual, predicted, risks):
    each = [one_label(*columns) for columns in zip(actual.T, predicted.T, risks.T, strict=True)]
    return {name: mean_of([own[name] for own in each]) for name in each[0]}


def assert_equal(task, logits, y, expected, rel=1e-6):
    """The metrics are as expected, also when summed over clients of a sample or a few."""
    metrics = {**task.metrics, **task.optional_metrics}
    assert measure(task, metrics, logits, y) == pytest.approx(expected, rel=rel, abs=1e-6, nan_ok=True)
    sums, totals = (
        {name: each for name, each in metrics.items() if not isinstance(each, fl.GatheredMetric)},
        {},
    )
    for rows in filter(len, np.split(np.arange(len(y)), [1, 2, 5, 100])):
        add_statistics(totals, statistics(sums, task.evaluated(logits[rows]), torch.as_tensor(y[rows])))
    for name, metric in sums.items():
        assert metric.value(totals[name]) == pytest.approx(expected[name], rel=rel, abs=1e-6, nan_ok=True)


def calibration_error(stated, right):
    from torchmetrics.functional.classification import binary_calibration_error

    # Its bins differ from ours only for a probability on an edge, which ties at 0.5 are.
    return binary_calibration_error(torch.tensor(stated) + 1e-12, torch.tensor(right).long(), 10).item()


@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("seed", SEEDS)
def test_metrics_of_classes(seed, classes):
    rng, logits = drawn(seed, classes)
    y = rng.choice(classes, len(logits), p=[0.8, 0.2] if classes == 2 else [0.6, 0.3, 0.0, 0.1])
    risks, predicted, labels = (
        logits.double().softmax(1).numpy(),
        logits.numpy().argmax(1),
        np.arange(classes),
    )
    scored = labels[1:] if classes == 2 else labels
    expected = label_means(y[:, None] == scored, predicted[:, None] == scored, risks[:, scored]) | {
        "accuracy": sk.accuracy_score(y, predicted),
        "balanced_accuracy": sk.balanced_accuracy_score(y, predicted),
        "macro_f1": sk.f1_score(y, predicted, average="macro"),
        "log_loss": sk.log_loss(y, risks, labels=labels),
        "brier": len(scored) * sk.mean_squared_error(y[:, None] == scored, risks[:, scored]),
        "calibration_error": calibration_error(risks.max(1), risks.argmax(1) == y),
    }
    if classes == 2:
        expected["brier"] = sk.brier_score_loss(y, risks[:, 1], pos_label=1)
        expected["calibration_error"] = calibration_error(risks[:, 1], y == 1)
    assert_equal(task_with(positive_class=1 if classes == 2 else None), logits, y, expected)


@pytest.mark.parametrize("seed", SEEDS)
def test_metrics_and_loss_of_several_labels(seed):
    rng, logits = drawn(seed, 3)
    actual = rng.random(logits.shape) < [0.5, 0.1, 0.0]
    risks, predicted, y = logits.double().sigmoid().numpy(), logits.numpy() > 0, actual.astype(np.float32)
    columns = [(a, p) for a, p in zip(actual.T, predicted.T, strict=True) if 0 < a.sum() < len(a)]
    expected = label_means(actual, predicted, risks)
    expected |= {
        "macro_f1": expected["f1"],
        "accuracy": 1 - sk.hamming_loss(actual, predicted),
        "balanced_accuracy": mean_of([sk.balanced_accuracy_score(*each) for each in columns]),
        "log_loss": sk.log_loss(actual.ravel(), risks.ravel(), labels=[False, True]),
        "brier": sk.brier_score_loss(actual.ravel(), risks.ravel(), pos_label=True),
        "calibration_error": np.mean([*map(calibration_error, risks.T, actual.T)]),
    }
    assert_equal(task_with(task="multilabel"), logits, y, expected)
    weighted = task_with(task="multilabel", class_weights=[[1, 2], [1, 9], [1, 0.5]])
    reference = torch.nn.BCEWithLogitsLoss(pos_weight=torch.tensor([2, 9, 0.5]))
    torch.testing.assert_close(
        weighted.criterion(logits, torch.tensor(y)), 3 * reference(logits, torch.tensor(y))
    )


@pytest.mark.parametrize("width", [1, 3])
@pytest.mark.parametrize("seed", SEEDS)
def test_metrics_of_regression_are_in_the_targets_units(seed, width):
    rng, logits = drawn(seed, width)
    y = (3e5 + 5e4 * rng.normal(size=logits.shape)).astype(np.float32).squeeze(*[1] * (width == 1) or [()])
    predicted, exact = (3e5 + 1e4 * logits).double().numpy(), y.astype(np.float64)
    expected = {
        "r2": sk.r2_score(exact, predicted) if len(y) > 1 else math.nan,
        "mae": sk.mean_absolute_error(exact, predicted),
        "mse": sk.mean_squared_error(exact, predicted),
        "rmse": math.sqrt(sk.mean_squared_error(exact, predicted)),
    }
    task = task_with(task="regression", target_scaling={"centre": [3e5], "scale": [1e4]})
    assert_equal(task, logits, y, expected)
    assert task.criterion(logits, torch.tensor(y)).item() == pytest.approx(expected["mse"] / 1e8, rel=1e-5)


def survival_targets(rng, samples, ties):
    time = rng.integers(0, 6, samples) if ties else rng.permutation(samples) + 1
    return np.stack([time, rng.random(samples) < 0.6], 1).astype(np.float32)


@pytest.mark.parametrize("seed", range(24))
def test_c_index(seed):
    from lifelines.utils import concordance_index

    rng, logits = drawn(seed, 1)
    y = survival_targets(rng, len(logits), ties=seed >= 12)
    try:
        expected = concordance_index(y[:, 0], -logits[:, 0].numpy(), y[:, 1])
    except ZeroDivisionError:
        expected = math.nan
    assert_equal(task_with(task="survival"), logits, y, {"c_index": expected})


@pytest.mark.parametrize("pairwise_rows", [0, 512])
def test_cox_loss_is_the_partial_likelihood_of_lifelines(pairwise_rows, monkeypatch):
    from lifelines import CoxPHFitter

    monkeypatch.setattr(survival, "PAIRWISE_ROWS", pairwise_rows)
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(80, 2)), survival_targets(rng, 80, ties=False)
    fitted = CoxPHFitter().fit(pd.DataFrame(np.hstack([x, y]), columns=[*"abte"]), "t", "e")
    beta = torch.tensor(fitted.params_.to_numpy(), requires_grad=True)
    loss = survival.Survival().criterion((torch.tensor(x) @ beta)[:, None], torch.tensor(y))
    loss.backward()
    assert -80 * loss.item() == pytest.approx(fitted.log_likelihood_, rel=1e-7)
    assert beta.grad.abs().max() < 1e-5  # its optimum is ours


@pytest.mark.parametrize("pairwise_rows", [0, 512])
@pytest.mark.parametrize("seed", SEEDS)
def test_cox_loss_follows_breslow_on_ties_and_huge_risks(seed, pairwise_rows, monkeypatch):
    from scipy.special import logsumexp

    monkeypatch.setattr(survival, "PAIRWISE_ROWS", pairwise_rows)
    rng, logits = drawn(seed, 1)
    y, logits = survival_targets(rng, len(logits), ties=True), (100 ** (seed % 2) * logits).requires_grad_()
    risk = logits.detach().double().numpy()[:, 0]
    expected = [
        event * (logsumexp(risk[y[:, 0] >= time]) - own) for (time, event), own in zip(y, risk, strict=True)
    ]
    losses = survival.Survival().loss(fl.Output(logits=logits), fl.Batch(y=torch.tensor(y)))
    assert losses.tolist() == pytest.approx(expected, abs=1e-3 if seed % 2 else 1e-5)
    assert torch.autograd.grad(losses.sum(), logits)[0].isfinite().all()


@pytest.mark.parametrize("spread", [0.3, 3])
def test_histograms_give_nearly_the_exact_areas(spread):
    rng = np.random.default_rng(0)
    y = torch.tensor(rng.random(4000) < 0.05).long()
    logits = torch.stack([0 * y, spread * (y + torch.tensor(rng.normal(size=4000))) - 3], 1)
    task = task_with(positive_class=1)
    for name in ("auc", "pr_auc"):
        metric, output, batch = task.optional_metrics[name], task.evaluated(logits), fl.Batch(y=y)
        assert metric.value(metric.statistics(output, batch)) == pytest.approx(
            metric.compute(output, batch), abs=0.02
        )


@pytest.mark.parametrize("seed", SEEDS)
def test_sums_of_clients_give_the_pooled_weights_and_scaling(seed):
    rng = np.random.default_rng(seed)
    clients = np.split(np.arange(60), np.sort(rng.integers(0, 60, 5)))
    y, prices = rng.choice([0, 1, 3], 60, p=[0.7, 0.2, 0.1]), 1e6 + rng.normal(size=(60, 2))
    weights = np.array(balanced_weights([target_sums(y[rows], 4) for rows in clients]))
    present = np.unique(y)
    assert weights[present] == pytest.approx(compute_class_weight("balanced", classes=present, y=y))
    scaling = target_scaling([target_sums(prices[rows], None) for rows in clients])
    assert scaling == {"centre": pytest.approx(prices.mean(0)), "scale": pytest.approx(prices.std(0))}
    logits, targets = torch.tensor(rng.normal(size=(60, 4))), torch.tensor(y)
    reference = torch.nn.functional.cross_entropy(logits, targets, torch.tensor(weights))
    torch.testing.assert_close(
        task_with(class_weights=weights.tolist()).criterion(logits, targets), reference
    )


@pytest.mark.parametrize("seed", range(6, 12))
def test_no_threshold_is_better_than_the_chosen_one(seed):
    rng, logits = drawn(seed, 1)
    risks = logits.double().sigmoid().numpy()[:, 0]
    y = np.append([True, False], rng.random(len(risks) - 2) < risks[2:] ** 2)
    false_alarms, found, _ = sk.roc_curve(y, risks, drop_intermediate=False)
    precision, recall, _ = sk.precision_recall_curve(y, risks)

    def flagged(rule):
        return risks >= choose_threshold(rule, risks, y)

    with warnings.catch_warnings(action="ignore"):
        assert sk.f1_score(y, flagged("f1")) == pytest.approx(np.nanmax(2 / (1 / precision + 1 / recall)))
    best = (found + 1 - false_alarms).max() / 2
    assert sk.balanced_accuracy_score(y, flagged("balanced_accuracy")) == pytest.approx(best)
    assert flagged("sensitivity=0.9")[y].mean() >= 0.9
    assert flagged("sensitivity=0.9")[~y].mean() == pytest.approx(false_alarms[found >= 0.9].min())
    assert flagged("specificity=0.75")[y].mean() == pytest.approx(found[false_alarms <= 0.25].max())


@pytest.mark.parametrize("values", [0, 10**9])  # with many resamples, and with few
def test_intervals_count_patients_and_not_rows(values):
    rng, covered = np.random.default_rng(0), 0
    for _ in range(60):
        groups = rng.permutation(np.repeat(np.arange(80), rng.integers(3, 10, 80)))
        right = (rng.random(80) < 0.7)[groups]  # all rows of a patient are alike
        low, high = intervals(lambda rows: {"m": right[rows].mean()}, groups, values)["m"]  # noqa: B023
        covered += low < 0.7 < high
    assert covered >= 53  # by rows it would be about 33
    assert intervals(lambda rows: {"perfect": 1.0}, groups, values) == {}
