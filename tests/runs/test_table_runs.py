"""Runs on tables: their defaults, and their encoding wherever the model is used."""

import zlib

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import r2_score, roc_auc_score
from support.clinics import QUICK, hospitals, patients, train
from support.small import cli

import fedloom
from fedloom.experiment.request import RunRequest

SITES = {"north": patients(300, 1), "south": patients(200, 2)}
NEW = patients(40, 3)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("table")
    return train(folder / "run", hospitals(folder / "sites", SITES), rounds=None, eval_every=30)


def test_the_defaults_come_close_to_a_pooled_logistic_regression(run):
    pooled = pd.concat(SITES.values(), ignore_index=True)
    x = pd.get_dummies(pooled[["age", "ward", "smoker"]])
    is_test = np.isin(np.arange(500), run.predictions()["row"])
    reference = LogisticRegression(max_iter=1000).fit(x[~is_test], pooled.died[~is_test])
    expected = roc_auc_score(pooled.died[is_test], reference.decision_function(x[is_test]))
    # Over seeds the network lies 0.02 lower, give or take 0.02, which is half an AUC's error on 125 rows.
    assert run.scores["global"]["test_auc"] > expected - 0.04
    assert (run.config["model"], run.config["rounds"], run.scoring.headline) == ("dnn", 30, "auc")
    assert train(run.path, run.config["data"], rounds=None, eval_every=30, resume=True).status == "done"


def test_predict_evaluate_and_load_encode_rows_as_training_did(run, tmp_path):
    seen = run.predictions()
    rows = pd.concat(SITES.values(), ignore_index=True).iloc[seen["row"]]
    other = rows.assign(ward=rows.ward.str.upper(), note="x").iloc[:, ::-1].rename(columns=str.upper)
    other.to_csv(tmp_path / "new.csv", sep=";", decimal=",", index=False)
    model = fedloom.load(run.path)
    for given in (rows.drop(columns="died"), tmp_path / "new.csv", model.preprocess(other)):
        assert np.allclose(model(given).detach(), seen["logits"], atol=1e-5)
    predicted = list(fedloom.predict(run.path, tmp_path / "new.csv"))
    assert np.allclose([row["risk"] for row in predicted], seen["probabilities"][:, 1], atol=1e-3)
    assert (predicted[0]["file"], predicted[0]["PATIENT_ID"]) == ("new.csv, line 2", rows.patient_id.iloc[0])
    for given in (tmp_path / "new.csv", rows, (rows.drop(columns="died"), rows.died.to_numpy())):
        assert fedloom.evaluate(run.path, given)["auc"] == pytest.approx(run.scores["global"]["test_auc"])


def test_new_rows_that_do_not_fit_are_refused_or_pointed_out(run, tmp_path):
    model = fedloom.load(run.path)
    with pytest.raises(fedloom.Refused, match="has no column 'age'"):
        model(NEW.drop(columns="age"))
    with pytest.raises(fedloom.Refused, match="takes rows of the 5 columns"):
        model(torch.zeros(2, run.metadata.spec.shape[0]))
    with pytest.raises(fedloom.Refused, match="holds no table"):
        fedloom.evaluate(run.path, (np.zeros((4, 5)), [0, 1, 0, 1]))
    with pytest.raises(fedloom.Refused, match="only predicts"):
        train(tmp_path / "again", SITES, model=model)
    with pytest.warns(UserWarning, match="rare or absent in training under 'ward': 40 of 40"):
        model(NEW.assign(ward="Maternity"))
    with pytest.warns(UserWarning, match="standard deviations from the training mean under 'age'"):
        model(NEW.assign(age=NEW.age * 12))


@pytest.mark.filterwarnings("ignore:Rows with")
@pytest.mark.parametrize("private", [False, True])
def test_the_onnx_graph_takes_the_columns(tmp_path, private):
    onnxruntime = pytest.importorskip("onnxruntime")
    frame = SITES["north"].rename(columns={"age": "input", "lactate": "relu"})
    frame.loc[:9, "ward"] = None
    run = train(tmp_path, frame, clients=2, **({"dp": "sample"} if private else {}))
    rows = frame[:30].assign(ward=[*frame.ward[:27], "HEART UNIT", "ÉMILE", "Maternity"])
    rows.loc[3, "input"] = 1e6
    feed = {name: rows[name].to_numpy(float) for name in ("input", "smoker", "relu")}
    feed["admitted"] = (rows.admitted - pd.Timestamp(0)).dt.days.to_numpy(float)
    feed["ward"] = wards = rows.ward.fillna("").to_numpy(object)
    if private:
        feed["ward"] = np.array([zlib.crc32(ward.lower().encode()) if ward else -1 for ward in wards])
    (found,) = onnxruntime.InferenceSession(fedloom.export(run.path)).run(None, feed)
    assert np.allclose(found, fedloom.load(run.path)(rows).detach(), atol=1e-4)


@pytest.mark.parametrize("algorithm", ["fedavg", "scaffold"])
def test_a_regression_on_many_correlated_columns_does_not_diverge(tmp_path, algorithm):
    rng = np.random.default_rng(0)
    cause = rng.normal(size=300)
    frame = pd.DataFrame(cause[:, None] + 0.3 * rng.normal(size=(300, 200))).add_prefix("band ")
    data, price = {"a": frame[:150], "b": frame[150:]}, 1e5 + 2e4 * cause
    data = {"a": (data["a"], price[:150]), "b": (data["b"], price[150:])}
    run = train(tmp_path, data, label_column=None, algorithm=algorithm, rounds=8, eval_every=8)
    assert r2_score(price, fedloom.load(run.path)(frame).detach()) > 0.8
    assert fedloom.evaluate(run.path, data)["r2"] > 0.8
    assert fedloom.resume(run.path, data=data, **QUICK | {"rounds": 9}).status == "done"


def test_the_user_the_algorithm_and_privacy_come_before_a_tables_defaults():
    def recipe(**settings):
        run = RunRequest.of({"data": SITES, "label_column": "age", **settings}).job().run
        return run.lr, run.grad_clip, run.batch_size

    assert recipe() == (0.05, 1, 32) and recipe(lr=0.01) == (0.01, None, 32)
    assert recipe(optimizer="adam") == (0.005, None, 32)
    assert recipe(dp="sample", target_range="0:100") == (0.25, None, 64)


@pytest.mark.parametrize("label", ["died", "age"])
def test_a_saved_split_trains_as_its_files_do(tmp_path, capsys, label):
    sites = hospitals(tmp_path / "sites")
    assert "ward: 3 categories" in cli(capsys, "inspect", sites, "--label-column", label)[1]
    cli(capsys, "split", "--data", sites, "--label-column", label, "--out", tmp_path / "split")
    direct = train(tmp_path / "a", sites, label_column=label, val=0.2)
    saved = train(tmp_path / "b", str(tmp_path / "split"), label_column=None, val=0.2)
    assert saved.scores["global"]["test_loss"] == direct.scores["global"]["test_loss"]
    found = fedloom.evaluate(direct.path, tmp_path / "split")["loss"]
    assert found == pytest.approx(direct.scores["global"]["test_loss"])


def test_a_changed_cell_is_another_run(tmp_path):
    sites = hospitals(tmp_path / "sites")
    study = {"data": sites, "label_column": "died", "out": tmp_path / "sweep"} | QUICK
    (first,) = fedloom.sweep(**study)
    assert (
        len({each.path for each in fedloom.sweep(drop_columns=[None, "ward"], **study)} - {first.path}) == 1
    )
    hospitals(tmp_path / "sites", {"north": patients(seed=1).replace({"age": {patients(seed=1).age[0]: 1}})})
    with pytest.raises(fedloom.Refused, match="the data, its labels or its split"):
        fedloom.resume(first.path, rounds=3)


def test_groups_keep_a_patients_admissions_on_one_side(tmp_path):
    rng = np.random.default_rng(0)
    patient = np.arange(240) // 6
    data = rng.normal(size=(40, 8))[patient], rng.integers(2, size=40)[patient]
    (run,) = fedloom.sweep(data=data, groups=patient.tolist(), clients=2, out=tmp_path, **QUICK)
    assert set(np.bincount(patient[run.predictions()["row"]])) == {0, 6}
    with pytest.raises(fedloom.Refused, match="has changed"):
        fedloom.resume(run.path, data=data, rounds=3)


def test_a_table_is_audited(tmp_path):
    run = train(tmp_path, SITES, model="mlr")
    assert fedloom.audit(run.path, data=SITES, samples=1, steps=5)["bare"]
