"""Folders that a release has written must open and resume in every later one. Never write these anew."""

import csv
import functools
import json
import platform
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support.small import cli

import fedloom

STORED = Path(__file__).with_name("stored")
RUNS = sorted(path.parent for path in STORED.glob("*/*/config.toml") if path.parent.name != "vertical")


@pytest.mark.parametrize("stored", RUNS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_a_run_opens_predicts_and_resumes_as_if_unbroken(stored, tmp_path):
    folder = shutil.copytree(stored.parent, tmp_path / "copy") / stored.name
    before = fedloom.Result(folder).whole
    assert [row["round"] for row in before.metrics if row["scored"] == "global"] == [0, 1, 2]
    assert before.clients and before.counts["train"].sum() == 24 and len(before.predictions()["label"]) == 8
    scored = fedloom.evaluate(folder, str(folder.parent / "split"))
    assert scored["accuracy"] == before.scores["global"]["test_accuracy"]
    assert fedloom.report(folder, format="csv", private=True).endswith(",1\n")
    options = {"rounds": 4, "engine": "eager", "device": "cpu", "progress": False}
    after = fedloom.resume(folder, **options).whole
    unbroken = fedloom.run(folder / "config.toml", out=tmp_path / "again", **options).whole
    assert after.metrics[: len(before.metrics)] == before.metrics
    noisy = "privacy" in before.summary  # a release may draw its noise from another generator
    for column in ("epsilon",) if noisy else ("train_loss", "simulated_seconds"):
        resumed, repeated = (dict(run.curve(column, "global")) for run in (after, unbroken))
        assert resumed == pytest.approx(repeated, rel=1e-4)


@pytest.mark.parametrize("stored", sorted(STORED.glob("*/vertical")), ids=lambda path: path.parent.name)
def test_a_vertical_run_opens_and_predicts(stored, capsys):
    status, printed, _ = cli(capsys, "predict", stored, *sorted(stored.parent.glob("*.csv")))
    said = [line.split(",")[1] for line in printed.splitlines()[1:]]
    truth = [line.split(",")[-1] for line in (stored.parent / "bank.csv").read_text().splitlines()[1:]]
    assert status == 0 and fedloom.Result(stored).accuracy == 1 and said == truth


# The first release's digest of users' code rests on bytecode, so another Python cannot check it.
SAME_PYTHON = platform.python_version_tuple()[:2] == ("3", "11")
OPTIONS = {"engine": "eager", "device": "cpu", "progress": False}


@pytest.fixture
def own(tmp_path, monkeypatch):
    """Runs of the first release with a user's own code, beside that code."""
    folder = shutil.copytree(STORED / "format-1", tmp_path / "copy") / "own-code"
    monkeypatch.syspath_prepend(folder)
    monkeypatch.delitem(sys.modules, "stored_layers", raising=False)
    monkeypatch.delitem(sys.modules, "stored_code", raising=False)
    return folder


def objects(name):
    import stored_code as code

    if name == "classes":
        return {"model": functools.partial(code.Net, gain=0.5), "algorithm": code.Shrinking}
    torch.manual_seed(0)
    layers = code.Net((3,), 4), torch.nn.ReLU(), torch.nn.Linear(4, 2)
    return {"model": torch.nn.Sequential(*layers)} if name == "module" else {"trust_code": True}


@pytest.mark.parametrize("name", ["from-file", "classes", "module"])
def test_a_run_with_the_users_own_code_predicts_and_resumes_as_if_unbroken(own, tmp_path, name):
    folder, given = own / name, objects(name)
    scored = fedloom.evaluate(folder, str(own.parent / "split"), **given)
    assert scored["accuracy"] == fedloom.Result(folder).accuracy
    after = fedloom.resume(folder, rounds=3, allow_changed_code=not SAME_PYTHON, **given, **OPTIONS)
    assert "after round 2" in after.summary["notes"][-1]
    after = fedloom.resume(folder, rounds=4, **given, **OPTIONS)
    unbroken = fedloom.run(folder / "config.toml", out=tmp_path / "again", **given, **OPTIONS)
    assert dict(after.curve("train_loss")) == pytest.approx(dict(unbroken.curve("train_loss")), rel=1e-4)


def test_an_edit_of_that_code_is_still_refused(own):
    (own / "stored_layers.py").write_text("def squash(x): return x.relu()")
    with pytest.raises(fedloom.Refused, match="the code of the model"):
        fedloom.resume(own / "from-file", rounds=4, trust_code=True, **OPTIONS)


def test_a_setting_that_came_later_keeps_its_former_value(own):
    settings = {
        "data": own.parent / "split",
        "model": "mlr",
        "algorithm": "fedlc",
        "batch_size": 3,
        "lr": 0.1,
    }
    after = fedloom.run(out=own / "fedlc", resume=True, rounds=4, **settings, **OPTIONS)
    assert after.config["set"]["floor"] == 1e-8
    assert after.curve("train_loss")[-1] == (4, pytest.approx(0.66005285))  # as the first release gives


@pytest.mark.skipif(not SAME_PYTHON, reason="needs Python 3.11")
def test_a_sweep_keeps_its_finished_run_and_resumes_the_other_until_the_code_is_edited(own):
    folders = [each["folder"] for each in json.loads((own / "sweep/sweep.json").read_text())["runs"]]

    def again():
        rounds = []
        settings = {"data": own.parent / "split", "model": f"{own}/stored_code.py:Net", "seed": [0, 1]}
        settings |= {"rounds": 2, "horizon": 4, "batch_size": 3, "lr": 0.1}
        runs = fedloom.sweep(out=own / "sweep", on_round=rounds.append, **settings, **OPTIONS)
        assert all(run.status == "done" and (run.path / "report.html").exists() for run in runs)
        return [run.path.name for run in runs], len(rounds)

    assert again() == (folders, 2)  # it had saved round 0
    assert again() == (folders, 0)
    code = own / "stored_code.py"  # the first release's digest would miss this attribute
    code.write_text(code.read_text() + "\nNet._limit = 3\n")
    assert again()[1] == 6


@pytest.fixture
def readings(tmp_path):
    """Runs of the first release on files that are read otherwise today, or refused."""
    return shutil.copytree(STORED / "format-1/readings", tmp_path / "copy")


@pytest.mark.parametrize(
    ("name", "classes"),
    [("folders", ["a", "b"]), ("arrays", ["Cat", "cat", "dog"])],
    ids=["folders", "arrays"],
)
def test_a_run_keeps_the_reading_of_its_release(readings, name, classes):
    folder = readings / name
    with pytest.raises(fedloom.Refused, match=r"--layout|--split-values"):
        fedloom.run(data=folder / fedloom.Result(folder).config["data"], out=readings / "new", **OPTIONS)
    repeated = fedloom.run(folder / "config.toml", seed=1, out=readings / "again", **OPTIONS)
    assert repeated.summary["classes"] == classes
    for rounds in (2, 3):  # the second time it is no longer a run of the first release
        after = fedloom.resume(folder, rounds=rounds, **OPTIONS)
        assert after.summary["classes"] == classes and after.metrics[-1]["round"] == rounds


def test_a_run_that_trained_on_copies_is_refused_with_the_cause(readings):
    with pytest.raises(fedloom.Refused, match=r"how it is read.*training on copies"):
        fedloom.resume(readings / "copies", rounds=2, **OPTIONS)


# Version 0.3 wrote these in a folder named /study. losses.json has its own training losses in round 4.
LATER = STORED / "format-1/version-0.3"
LOSSES = json.loads((LATER / "losses.json").read_text())


@pytest.fixture
def study(tmp_path):
    return shutil.copytree(LATER, tmp_path / "study")


@pytest.mark.parametrize("name", LOSSES)
def test_a_moved_run_of_each_later_kind_resumes_to_the_loss_of_its_release(study, name):
    if name == "adapters":
        pytest.importorskip("peft")
    folder = study / "runs" / name
    before = fedloom.Result(folder)
    metrics = before.metrics
    moved = {each: before.config[each].replace("/study", str(study)) for each in ("data", "model")}
    assert fedloom.report(folder, format="csv").count("\n") > 1
    allowed = {"trust_code": True, "allow_changed_code": name == "adapters"}
    after = fedloom.resume(folder, rounds=4, **allowed, **moved, **OPTIONS)
    assert after.metrics[: len(metrics)] == metrics
    losses = [row["train_loss"] for row in after.metrics if row["round"] == 4]
    assert losses == pytest.approx(LOSSES[name], rel=1e-4)


def test_a_run_whose_clients_drew_their_holdouts_by_name_resumes_to_the_loss_of_its_release(study):
    folder = shutil.copytree(STORED / "format-1/version-0.4/runs/named-sites", study / "runs/named-sites")
    after = fedloom.resume(folder, rounds=4, data=study / "data/clinics", **OPTIONS)
    assert after.curve("train_loss")[-1][1] == pytest.approx(0.617949, rel=1e-4)


@pytest.mark.parametrize("name", ["table", "trees"])
def test_a_stored_model_of_tables_gives_its_stored_risks(study, name):
    files = sorted(study.glob("data/clinics/*.csv"))
    risks = np.array([row["risk"] for row in fedloom.predict(study / "runs" / name, *files)])
    stored = fedloom.Result(study / "runs" / name).predictions()
    assert risks[stored["row"]] == pytest.approx(stored["probabilities"][:, 1], rel=1e-5)


def test_a_moved_pretrained_model_must_keep_its_weights_and_then_predicts_from_its_new_place(study):
    pytest.importorskip("transformers")
    from support import tiny_transformers

    folder, other = study / "runs/adapters", tiny_transformers.save("bert", study / "other", seed=1)
    options = {"data": study / "data/news.csv", "rounds": 3, "allow_changed_code": True, **OPTIONS}
    with pytest.raises(fedloom.Refused, match="the weights of the frozen base"):
        fedloom.resume(folder, model=other, **options)
    fedloom.resume(folder, model=f"hf:{study}/data/bert", **options)
    [row] = fedloom.predict(folder, text="the red")
    assert row["class"] in tiny_transformers.TOPICS


def test_a_stored_search_reports_its_winner_and_leaves_its_trials_out(study):
    [row] = csv.DictReader(fedloom.report(study / "tuned", format="csv").splitlines())
    assert (row["tuned"], float(row["test accuracy mean"])) == ("lr=0.005", 5 / 12)
