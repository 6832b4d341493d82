"""Figures as PNG, SVG or PDF files."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from fedloom.results import charts, files
from fedloom.results.result import Result
from fedloom.results.tables import COLUMNS
from fedloom.settings.errors import Refused
from fedloom.settings.names import choose

_TITLES = {
    "test_accuracy": "Test accuracy, by sample",
    "test_accuracy_by_client": "Test accuracy, by client",
    "train_accuracy": "Training accuracy",
    "train_loss": "Training loss",
    "test_auc": "Test AUC",
    "train_seconds": "Seconds of training",
    "eval_seconds": "Seconds of scoring",
    "round_seconds": "Seconds per round",
}


def draw_split(
    counts: np.ndarray, classes: Sequence[str] | None, client_names: Sequence[str] | None, file: Path
) -> None:
    """Draw who holds which classes, from samples per client and class."""
    save_chart(charts.split(counts, classes, client_names), file)


def draw_curves(runs: Mapping[str, Result], column: str, file: Path) -> None:
    """Draw a column of metrics.csv against the round: a line per run, for its headline model."""
    column = choose("column", column, [name for name in COLUMNS["metrics.csv"] if name != "scored"])
    models = {run.headline for run in runs.values()} - {None}
    lines = {
        (f"{name} ({run.headline})" if len(models) > 1 else name): run.curve(column)
        for name, run in runs.items()
    }
    title = _TITLES.get(column, column.replace("_", " ").capitalize())
    if len(models) == 1 and not any(cost in column for cost in ("seconds", "bytes", "local")):
        title += f" ({models.pop()} model)"
    save_chart(charts.curves(lines, title, percent="accuracy" in column), file)


def save_chart(spec: charts.Spec, file: Path) -> None:
    """Render a chart in the format that the file's suffix names."""
    import vl_convert

    file = Path(file)
    match file.suffix.lower():
        case ".png":
            data = vl_convert.vegalite_to_png(spec, scale=2, allowed_base_urls=[])
        case ".svg":
            data = vl_convert.vegalite_to_svg(spec, allowed_base_urls=[]).encode()
        case ".pdf":
            data = vl_convert.vegalite_to_pdf(spec, allowed_base_urls=[])
        case _:
            raise Refused(f"Cannot tell the format of {file}. End its name in .png, .svg or .pdf.")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        files.replace(file, data)
    except OSError as error:
        raise Refused(f"Cannot write {file}: {error.strerror}. Choose another place for it.") from None
