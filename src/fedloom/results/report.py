"""report.html: one offline page about a run, made from the files in its folder alone."""

import math
import os
import statistics
from collections.abc import Mapping
from importlib import metadata, resources
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from markupsafe import Markup

from fedloom.results import charts, files
from fedloom.results.result import Result
from fedloom.results.tables import printable
from fedloom.settings.cache import cached

MAX_POINTS = 2_000  # per line; several to a pixel already
_MODELS = {"global": "Global model", "personal": "Personal models"}
_TIMES = {"train_seconds": "Training", "eval_seconds": "Scoring", "round_seconds": "Whole round"}
_STATUS = {
    "done": "Done",
    "running": "Not finished: still running, or killed",
    "diverged": "Diverged",
    "interrupted": "Interrupted",
    "failed": "Failed",
}


def write_report(path: str | os.PathLike[str]) -> Path:
    """Write report.html into the run folder at `path`, whatever the run's status, and return its path."""
    run = Result(path)
    with files.reading(run.path):
        content = _content(run)
    page = render("report.html.jinja", **content)
    with files.writing(run.path):
        files.replace(run.path / "report.html", page.encode())
    return run.path / "report.html"


def render(template: str, **content: Any) -> str:
    """Fill a template of this package, in which every value stays text."""
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: value if isinstance(value, Markup) else printable(str(value)),
        trim_blocks=True,
    )
    environment.filters |= {"percent": _percent, "number": _number}
    source = resources.files(__package__).joinpath(template).read_text("utf-8")
    return environment.from_string(source).render(library=Markup(_chart_library()), **content)


def _chart_library() -> str:
    """Vega, Vega-Lite and Vega-Embed as one script. Bundling them takes seconds, so it is done once."""

    def bundle(folder: Path) -> None:
        import vl_convert

        script = vl_convert.javascript_bundle()  # type: ignore[call-arg]  # its stub lacks the default
        (folder / "vega.js").write_text(script.replace("</script", r"<\/script"), "utf-8")

    key = f"vega-{metadata.version('vl-convert-python')}"
    return (cached("data", key, bundle) / "vega.js").read_text("utf-8")


def _percent(value: float | None) -> str:
    return "–" if value is None else f"{value:.2%}"


def _number(value: float | None) -> str:
    return "–" if value is None else f"{value:#.4g}".rstrip(".")


def _model(scored: str) -> str:
    return _MODELS.get(scored, f"Model “{scored}”")


def _thin(points: charts.Points) -> charts.Points:
    """At most about MAX_POINTS, the first and the last among them."""
    return [*points[: -1 : math.ceil(len(points) / MAX_POINTS) or 1], *points[-1:]]


def _pairs(value: Any, name: str = "") -> list[tuple[str, str]]:
    """Nested facts as rows of a table."""
    if isinstance(value, Mapping):
        return [pair for key, child in value.items() for pair in _pairs(child, f"{name} {key}".strip())]
    if isinstance(value, list):
        value = ", ".join(map(str, value))
    return [] if value in (None, "") else [(name, str(value))]


def _score_lines(run: Result, measure: str) -> dict[str, charts.Points]:
    return {
        f"{_model(scored)}, {data} data": _thin(run.curve(f"{part}_{measure}", scored))
        for scored in dict.fromkeys(row["scored"] for row in run.metrics)
        for part, data in (("test", "test"), ("train", "training"))
    }


def _by_round(run: Result, column: str) -> dict[int, float]:
    """A cost per round, which the rows of its scored models share. Round 0 trains nothing."""
    return {row["round"]: row[column] for row in run.metrics if row["round"] and row.get(column) is not None}


def _sizes(counts: np.ndarray) -> str:
    sizes = counts.sum(1)
    spread = f"{sizes.min():,} to {sizes.max():,}, median {np.median(sizes):,.0f}"
    return f"{sizes.sum():,} samples; per client {spread}"


def _content(run: Result) -> dict[str, Any]:
    summary, config = run.summary, run.config
    names = summary.get("client_names")
    times = {name: _by_round(run, column) for column, name in _TIMES.items()}
    scored = [row for row in run.last_clients() if row.get("test_accuracy") is not None]
    specs = {
        "accuracy": charts.curves(_score_lines(run, "accuracy"), "Accuracy, by sample", percent=True),
        "loss": charts.curves(_score_lines(run, "loss"), "Loss"),
        "clients": charts.client_scores({row["client"]: row["test_accuracy"] for row in scored}, names),
        "time": charts.curves(
            {name: _thin(list(seconds.items())) for name, seconds in times.items()}, "Seconds", zero=True
        ),
        "split": charts.split(run.counts["train"], summary.get("classes"), names),
    }
    for name in specs.keys() - {"split"}:
        specs[name] |= {"width": "container", "height": 320, "autosize": "fit"}
    clients, classes = run.counts["train"].shape
    order = sorted(run.scores, key=lambda name: name != run.headline)
    return {
        "algorithm": config.get("algorithm", "A run"),
        "model": config.get("model"),
        "data": summary.get("data") or config.get("data") or "the data",
        "status": run.status,
        "status_text": _STATUS.get(run.status, run.status),
        "error": str(summary.get("error") or "").splitlines(),
        "notes": list(summary.get("notes") or ()),
        "rounds": config.get("rounds"),
        "scores": [run.scores[name] | {"model": _model(name)} for name in order],
        "clients": f"{clients:,}",
        "classes": f"{classes:,}",
        "scored_clients": f"{len(scored):,}",
        "sizes": {part: _sizes(counts) for part, counts in run.counts.items()},
        "medians": {name: statistics.median(each.values()) for name, each in times.items() if each},
        "specs": {name: spec for name, spec in specs.items() if spec["data"]["values"]},
        "settings": _pairs(config),
        "facts": {
            title: _pairs(summary.get(key))
            for key, title in (
                ("engine", "Engine"),
                ("split", "How the data was split"),
                ("hardware", "Hardware"),
                ("versions", "Versions"),
            )
        },
    }
