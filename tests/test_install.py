"""Installed outside the checkout, the package has all that it needs."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
OFFLINE = """
import sys
def refuse(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        raise RuntimeError("no network")
sys.addaudithook(refuse)
import fedloom.cli
assert "site" in fedloom.__file__
fedloom.cli.main(["run", "--rounds", "1", "--model", "dnn", "--out", "run"])
"""


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_run_works_with_no_network(tmp_path, source):
    if source == "git" and not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    pip, local = [sys.executable, "-m", "pip", "--quiet"], ["--no-deps", "--no-index", "--no-build-isolation"]
    if source == "wheel":
        subprocess.run([*pip, "wheel", *local, "--wheel-dir", tmp_path, ROOT], check=True)
    package = next(tmp_path.glob("*.whl")) if source == "wheel" else f"git+{ROOT.as_uri()}"
    subprocess.run([*pip, "install", *local, "--target", tmp_path / "site", package], check=True)
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    subprocess.run([sys.executable, "-c", OFFLINE], cwd=tmp_path, env=environment, check=True)
    assert (tmp_path / "run/report.html").stat().st_size > 100_000
