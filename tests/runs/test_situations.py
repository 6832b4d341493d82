"""What users meet in a run: tiny clients, divergence, and numbers that could mislead."""

import json
import random

import numpy as np
import pytest
import safetensors.torch
import torch
from support.checks import linear
from support.small import blobs, outcome, small
from torch import nn

import fedloom
from fedloom.models import MODELS


def test_a_client_with_one_sample_trains_and_has_no_score(tmp_path):
    x, y = blobs(41)
    result = small(tmp_path, data=[(x[:40], y[:40]), (x[40:], y[40:])], clients=2)
    large, tiny = result.last_clients()
    assert (tiny["status"], tiny["train_samples"], tiny["test_accuracy"]) == ("averaged", 1, None)
    assert result.accuracy == result.scores["global"]["test_accuracy_by_client"] == large["test_accuracy"]


@pytest.mark.parametrize("algorithm", ["fedavg", "pfedme"])
def test_divergence_names_round_and_client_and_keeps_the_last_finite_models(tmp_path, algorithm):
    own = {"set": {"personal_lr": 0.5, "k": 1, "lam": 1}} if algorithm == "pfedme" else {}
    settings = {"algorithm": algorithm, "lr": 0.5, "weight_decay": 12, **own}
    with pytest.raises(fedloom.Diverged, match=r"round \d+: .*client \d+.*learning rate") as caught:
        small(tmp_path / "broken", rounds=30, **settings)
    last, broken = caught.value.args[0] - 1, fedloom.Result(tmp_path / "broken")
    assert last >= 1
    assert (broken.status, broken.metrics[-1]["round"]) == ("diverged", last)
    small(tmp_path / "short", rounds=last, **settings)
    assert outcome(tmp_path / "broken") == outcome(tmp_path / "short")
    assert "Diverged" in (tmp_path / "broken/report.html").read_text("utf-8")


def test_the_headline_is_the_last_round_even_if_an_earlier_was_better(tmp_path):
    class Forgetting(fedloom.Server):
        def aggregate(self, state, inbox, ctx):
            return state.replace(weights=inbox.weights * (ctx.round <= 3))

    result = small(tmp_path, algorithm=Forgetting, rounds=10)
    curve = dict(result.curve("test_accuracy"))
    assert (
        curve[3] > 0.6 > curve[10] == result.accuracy == result.summary["scores"]["global"]["test_accuracy"]
    )


def test_accuracy_by_sample_and_by_client(tmp_path):
    def client(right, total):
        x = np.array([[1.0]] * right + [[-1.0]] * (total - right), np.float32)
        return {"train": (x[:2], np.array([0, 1])), "test": (x, np.zeros(total, int))}

    data = [client(9, 10), client(45, 90)]
    result = small(tmp_path, data=data, clients=2, model=linear([[1.0], [-1.0]]), rounds=0)
    assert result.scores["global"]["test_accuracy"] == pytest.approx(0.54)
    assert result.scores["global"]["test_accuracy_by_client"] == pytest.approx(0.70)
    page = (tmp_path / "report.html").read_text("utf-8")
    assert all(text in page for text in ("by sample", "54.00%", "by client", "70.00%"))


@pytest.mark.parametrize("algorithm", ["fedavg", "fedpac"])
def test_saved_models_reproduce_each_clients_score(tmp_path, algorithm):
    x, y = blobs(300)
    parts = [
        {"train": (x[i : i + 60], y[i : i + 60]), "test": (x[i + 60 : i + 100], y[i + 60 : i + 100])}
        for i in (0, 100, 200)
    ]
    result = small(tmp_path, data=parts, clients=3, algorithm=algorithm, engine="auto", rounds=1)
    for row, part in zip(result.last_clients(), parts, strict=True):
        model = MODELS["dnn"]((5,), 3)
        file = "model.safetensors" if algorithm == "fedavg" else f"personal/{row['client']}.safetensors"
        model.load_state_dict(safetensors.torch.load_file(tmp_path / file))
        samples, labels = part["test"]
        assert np.mean(model(torch.tensor(samples)).argmax(1).numpy() == labels) == row["test_accuracy"]


def test_one_seed_gives_one_result_and_leaves_the_callers_generators_alone(tmp_path):
    def draws():
        return (
            random.getstate(),
            np.random.get_state()[1].tolist(),
            torch.get_rng_state().tolist(),
            torch.get_num_threads(),
        )

    before = draws()
    first, again, other = (small(tmp_path / str(i), join=0.5, seed=seed) for i, seed in enumerate((0, 0, 1)))
    assert draws() == before
    assert outcome(first.path) == outcome(again.path)
    assert (first.counts["train"] != other.counts["train"]).any()
    assert [row["status"] for row in first.clients] != [row["status"] for row in other.clients]


def test_data_is_read_once_and_times_are_kept_apart(tmp_path):
    x, y = blobs()
    reads = []

    class Counted(torch.utils.data.Dataset):
        def __len__(self):
            return len(y)

        def __getitem__(self, index):
            reads.append(index)
            return torch.tensor(x[index]), y[index]

    small(tmp_path / "none", data=Counted(), rounds=0)
    once = len(reads)
    result = small(tmp_path / "three", data=Counted())
    assert len(reads) == 2 * once
    for row in result.metrics:
        assert 0 < row["train_seconds"] + row["eval_seconds"] <= row["round_seconds"]


def test_rows_and_bytes_with_sparse_scoring_and_drop_outs(tmp_path):
    result = small(tmp_path, rounds=5, eval_every=2, drop_rate=0.4)
    model = 4 * (5 * 100 + 100 + 100 * 3 + 3)
    assert [row["round"] for row in result.metrics] == [0, 2, 4, 5]
    statuses = [row["status"] for row in result.clients]
    assert statuses.count("dropped") + statuses.count("averaged") == 20 > statuses.count("averaged") > 0
    assert sum(row["bytes_down"] for row in result.metrics) == 20 * model
    assert sum(row["bytes_up"] for row in result.metrics) == statuses.count("averaged") * model


def test_a_round_from_which_nobody_returns_changes_nothing(tmp_path):
    assert len({loss for _, loss in small(tmp_path, drop_rate=1).curve("train_loss")}) == 1


def test_a_given_module_is_not_trained_in_place(tmp_path):
    model = nn.Linear(5, 3)
    before = model.weight.clone()
    small(tmp_path, model=model)
    assert torch.equal(model.weight, before)
    assert json.loads((tmp_path / "summary.json").read_text())["parameters"] == [18]
