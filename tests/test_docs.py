"""The docs' examples run, their commands parse, and the generated pages are current."""

import itertools
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from support.small import cli

import fedloom
from fedloom.cli import app
from fedloom.core.algorithm import REGISTRY
from fedloom.experiment.job import resolve
from fedloom.experiment.request import Request
from fedloom.pfllib.flags import parse
from fedloom.studies.plan import plan

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.S)


def commands(page):
    lines = (shlex.split(line, comments=True) for block in blocks(page, "sh") for line in block.splitlines())
    return [words[1:] for words in lines if words[:1] == ["fedloom"]]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    REGISTRY.pop("bold", None)


def test_add_an_algorithm(tmp_path, capsys):
    page = "docs/add-an-algorithm.md"
    method, test = blocks(page, "python")
    (tmp_path / "bold.py").write_text(method)
    assert cli(capsys, *commands(page)[0])[0] == 0
    bold, fedavg = (fedloom.Result(next(tmp_path.glob(f"runs/bold/{name}-*"))) for name in ("bold", "fedavg"))
    assert (
        len(bold.scalars) == 3 and bold.scores["global"]["train_loss"] < fedavg.scores["global"]["train_loss"]
    )
    exec(test, scope := {})
    suite = scope["TestBold"]()
    for name in (name for name in dir(suite) if name.startswith("test_")):
        getattr(suite, name)()


@pytest.mark.parametrize("page", ["README.md", "docs/runs.md"])
def test_python_examples(tmp_path, page):
    exec(blocks(page, "python")[0], {})
    assert [fedloom.Result(path).status for path in tmp_path.glob("runs/*")] == ["done"]


def test_study_files(tmp_path):
    (tmp_path / "study.toml").write_text(blocks("docs/studies.md", "toml")[0])
    assert len(plan(tmp_path / "study.toml", {}, False)) == 2 * 3 * 2 * 2
    runs = {file.stem: plan(file, {}, False) for file in ROOT.glob("examples/*.toml")}
    assert len(runs["moon-cifar10"]) == 9 and len(runs["faults"]) == 24
    for point in itertools.chain(*runs.values()):
        request = Request.of(point.keywords())
        resolve(request.run, REGISTRY[request.algorithm])


@pytest.mark.parametrize("words", [words for page in PAGES for words in commands(page)], ids=" ".join)
def test_every_command_parses(words):
    if words[:2] == ["pfllib", "main"]:
        assert parse(words[2:])
    else:
        assert (
            app.parse_args(words[:1] if words[0] == "pfllib" else words, exit_on_error=False)[
                0
            ].__name__.strip("_")
            == words[0]
        )


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text("utf-8")):
            assert (page.parent / target).exists(), (page, target)


def test_generated_pages_are_current(tmp_path):
    subprocess.run([sys.executable, ROOT / "scripts/make_reference.py", tmp_path], check=True)
    for name in ("algorithms.md", "settings.md"):
        assert (tmp_path / name).read_text("utf-8") == (ROOT / "docs" / name).read_text("utf-8")
