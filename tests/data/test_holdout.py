"""A client that comes with the data holds out the same samples alone as among others."""

import numpy as np
import pytest
from support.small import SMALL, blobs

import fedloom
from fedloom.config.run import RunSettings
from fedloom.data.partition.holdout import Draw
from fedloom.data.partition.reserving import reserve
from fedloom.data.partition.splitting import split
from fedloom.data.samples import assemble
from fedloom.experiment.request import RunRequest
from fedloom.experiment.running import carry_out
from fedloom.federation.spread import agreed_draw


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_a_clients_holdout_does_not_depend_on_the_others(seed, grouped):
    rng = np.random.default_rng(seed)
    owners = rng.integers(0, 3, 150)
    groups = owners * 100 + rng.integers(0, 20, 150)
    x, y = blobs(150)

    def parts(rows):
        samples = assemble("test", x[rows], y[rows], None, owners[rows], groups[rows] if grouped else None)
        run = RunSettings(seed=seed, val=0.2)
        data = reserve(split(samples, run), run)
        return [
            [rows[part[c]].tolist() for part in (data.train, data.val, data.test)]
            for c in range(data.clients)
        ]

    assert parts(np.arange(150)) == [parts(np.flatnonzero(owners == client))[0] for client in range(3)]


@pytest.mark.parametrize("seed", range(3))
def test_clients_whose_rows_are_sorted_by_class_are_not_all_skewed_alike(seed):
    y = np.tile(np.repeat([0, 1], 30), 200)
    run = RunSettings(seed=seed, val=0.2)
    data = reserve(split(assemble("test", blobs(len(y))[0], y, None, np.arange(len(y)) // 60), run), run)
    for part in (data.test, data.val):  # a share of 1,800 or more has a standard deviation of at most 0.012
        assert np.bincount(part.rows % 60, minlength=60) == pytest.approx(len(part.rows) / 60, rel=0.6)
        assert y[part.rows].mean() == pytest.approx(0.5, abs=0.04)


def test_real_sites_keep_the_draw_of_their_stored_plan():
    assert agreed_draw({}) is Draw.BY_PLACE
    assert agreed_draw({"separate_holdout": "by name"}) is Draw.BY_NAME


@pytest.mark.parametrize("draw", [Draw.JOINT, Draw.BY_PLACE])
def test_a_stored_run_resumes_with_the_draw_that_it_had(tmp_path, draw):
    x, y = blobs(80)
    former = split(assemble("test", x, y, None, np.arange(80) % 2), RunSettings(), draw=draw)
    rng = np.random.RandomState(0)
    order = rng.permutation(80) if draw is Draw.JOINT else 2 * np.argsort(rng.random_sample(40))
    assert former.test[0].tolist() == sorted(order[order % 2 == 0][30:])  # the client's last quarter in it

    np.savez(tmp_path / "data.npz", x=x, y=y, clients=np.arange(80) % 2)
    settings = {name: SMALL[name] for name in ("model", "engine", "device")} | {"data": tmp_path / "data.npz"}
    request = RunRequest.of(settings | {"rounds": 1})
    request.holdout = draw
    began = carry_out(request, tmp_path / "run", progress=False).metadata.data_fingerprint
    options = {"engine": "eager", "progress": False}
    assert fedloom.resume(tmp_path / "run", rounds=2, **options).metadata.data_fingerprint == began
    new = fedloom.run(out=tmp_path / "new", **settings, rounds=0, progress=False)
    assert new.metadata.data_fingerprint != began
