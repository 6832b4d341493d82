import json
import subprocess
import sys

import pytest
from support.small import cli, outcome

import fedloom

QUICK = ("--model", "dnn", "--rounds", 1, "--batch-size", 100, "--engine", "eager")


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_help_imports_no_torch():
    script = "import sys, atexit; atexit.register(lambda: print({'torch', 'numpy'} & set(sys.modules)))"
    done = subprocess.run(
        [sys.executable, "-c", f"{script}; import fedloom.cli as c; c.main(['run', '--help'])"],
        capture_output=True,
        text=True,
    )
    assert "--batch-size" in done.stdout
    assert done.stdout.endswith("set()\n")


def test_a_run_prints_what_it_saves_and_its_settings_repeat_it(tmp_path, capsys):
    status, printed, progress = cli(
        capsys, "run", *QUICK, "--algorithm", "Fed-Prox", "--set", "MU=5", "--out", "a"
    )
    result = fedloom.Result("a")
    assert status == 0 and f"{result.accuracy:.4f}" in printed and "Round 1/1" in progress
    assert (result.config["algorithm"], result.config["set"]) == ("fedprox", {"mu": 5})
    assert cli(capsys, "run", "a/config.toml", "--engine", "eager", "--out", "b")[0] == 0
    assert outcome(tmp_path / "a") == outcome(tmp_path / "b")
    assert (
        cli(
            capsys,
            "run",
            "a/config.toml",
            "--algorithm",
            "fedavg",
            "--seed",
            1,
            "--engine",
            "eager",
            "--out",
            "c",
        )[0]
        == 0
    )
    assert (fedloom.Result("c").counts["train"] != result.counts["train"]).any()


def test_a_saved_split_gives_the_same_run(tmp_path, capsys):
    dealing = ("--split", "pathological", "--clients", 5)
    status, printed, _ = cli(capsys, "split", *dealing, "--out", "split")
    assert status == 0 and printed.count(": 600") == 10
    assert (tmp_path / "split/split.png").read_bytes().startswith(b"\x89PNG")
    cli(capsys, "run", *QUICK, "--data", "split", "--out", "saved")
    cli(capsys, "run", *QUICK, *dealing, "--out", "direct")
    assert outcome(tmp_path / "saved") == outcome(tmp_path / "direct")
    assert cli(capsys, "resume", "saved", "--rounds", 2, "--engine", "eager")[0] == 0
    assert fedloom.Result("saved").metrics[-1]["round"] == 2


@pytest.mark.parametrize("name", ["cnn", "CNN"])
def test_names_ignore_case(capsys, name):
    assert (
        cli(
            capsys,
            "run",
            "--model",
            name,
            "--rounds",
            0,
            "--eval-clients",
            1,
            "--engine",
            "eager",
            "--out",
            "a",
        )[0]
        == 0
    )
    assert fedloom.Result("a").config["model"] == "cnn"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model cnnn", "Did you mean 'cnn'? Choose from: cnn, dnn"),
        ("--algorithm mon", "Did you mean 'moon'?"),
        ("--algorithm moon --set muu=1", "Did you mean 'mu'?"),
        ("--algorithm moon --set mu", "name=value"),
        ("--algorithm moon --set tau=0", "greater than 0"),
        ("--lr fast", "lr = 'fast'"),
        ("--lr nan", "finite"),
        ("--join 30", "less than or equal to 1"),
        ("--clients 2000000", "less than or equal to 1000000"),
        ("--optimizer adam --momentum 0.9", "momentum"),
        ("--data nowhere", "no such file or folder"),
        ("--model nowhere.py:Net", "no file"),
        ("--device tpu", "no device 'tpu'"),
        ("--round 3", "--rounds"),
        ("--resume", "--out"),
        ("missing.toml", "Cannot read"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(tmp_path, capsys, flags, message):
    status, printed, errors = cli(capsys, "run", *flags.split())
    assert status == 2 and message in errors and not printed
    assert list(tmp_path.iterdir()) == []


def test_divergence_exits_with_one(capsys):
    status, _, errors = cli(capsys, "run", *QUICK, "--lr", 1e30)
    assert status == 1 and "diverged in round 1" in errors


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_settings_file_as_people_type_it(tmp_path, capsys, encoding):
    (tmp_path / "my.toml").write_bytes(
        '# é\r\nModel = "DNN"\r\nbatch-size = 100\r\nrounds = "1"\r\n'.encode(encoding)
    )
    assert cli(capsys, "run", "my.toml", "--engine", "eager", "--out", "a")[0] == 0
    assert fedloom.Result("a").config["batch_size"] == 100


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"model = cnn", "not TOML"),
        ("rounds = 1".encode("utf-16"), "Save it as UTF-8"),
        (b"workers = 2", "Give it as a flag"),
        (b"round = 2", "'rounds'"),
    ],
)
def test_a_bad_settings_file(tmp_path, capsys, content, message):
    (tmp_path / "my.toml").write_bytes(content)
    status, _, errors = cli(capsys, "run", "my.toml")
    assert status == 2 and message in errors


def test_lists(capsys):
    listed = {each["name"]: each for each in json.loads(cli(capsys, "list", "algorithms", "--json")[1])}
    assert listed["moon"]["settings"]["tau"]["default"] == 0.5
    assert all(word in cli(capsys, "list")[1] for word in ("mu=0.1", "cnn", "1x28x28"))


def test_the_cache_can_be_listed_and_cleared(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("FEDLOOM_CACHE", str(tmp_path / "cache"))
    cli(capsys, "split")
    assert "\ndata" in cli(capsys, "cache")[1]
    assert "\ndata" not in cli(capsys, "cache", "clear")[1]
