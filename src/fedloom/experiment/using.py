"""Predict with a run's model, score it on other data, and export it."""

import json
import math
import os
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedloom.data.inputs import read_inputs, read_labelled
from fedloom.experiment.metrics import auc, balanced_accuracy
from fedloom.experiment.trained import load
from fedloom.results import files
from fedloom.settings.errors import Refused
from fedloom.settings.reading import ReadSettings

Location = str | os.PathLike[str]
VALUES = 2**20  # of the samples in one batch


@torch.no_grad()
def _logits(model: Any, x: np.ndarray, rows: np.ndarray) -> Tensor:
    size = max(1, VALUES // math.prod(x.shape[1:]))
    return torch.cat(
        [model(model.preprocess.batch(x[rows[start : start + size]])) for start in range(0, len(rows), size)]
    )


def predict(
    folder: Location, *paths: Location, skip: Callable[[str], object] = warnings.warn, **options: Any
) -> Iterator[dict[str, Any]]:
    """Yield each input's `file`, `class` and `probability`. `skip` hears of the files that cannot be read.

    `paths` are image files, folders of them, .npy arrays or pixel tables. `options` are those of `load`.
    """
    model: Any = load(folder, **options)
    for names, x in read_inputs(paths, model.preprocess.facts, skip):
        best = _logits(model, x, np.arange(len(x))).softmax(1)[:, : len(model.classes)].max(1)
        for name, label, probability in zip(names, best.indices.tolist(), best.values.tolist(), strict=True):
            yield {"file": name, "class": model.classes[label], "probability": probability}


def evaluate(folder: Location, data: Any, **options: Any) -> dict[str, Any]:
    """Score the run's model on the test part of `data`, or on all of it if it has none.

    `options` are those of `load`, and the settings that say how to read the data.
    """
    reading = {name: options.pop(name) for name in list(options) if name in ReadSettings.model_fields}
    model: Any = load(folder, **options)
    x, rows, labels, notes = read_labelled(data, reading, model.preprocess.facts)
    logits = _logits(model, x, rows)
    probabilities, losses = (
        logits.softmax(1).numpy(),
        nn.functional.cross_entropy(logits, torch.from_numpy(labels), reduction="none"),
    )
    return {
        "model": "global" if options.get("client") is None else f"personal, of client {options['client']}",
        "samples": len(rows),
        "accuracy": float(np.mean(logits.argmax(1).numpy() == labels)),
        "balanced_accuracy": balanced_accuracy(labels, probabilities.argmax(1)),
        "auc": auc(labels, probabilities),
        "loss": losses[losses.isfinite()].mean().item(),
        "notes": notes,
    }


def export(folder: Location, out: Location | None = None, **options: Any) -> Path:
    """Write the run's model as ONNX, from `input` to `logits`, with its classes and preprocessing as
    metadata."""
    model: Any = load(folder, **options)
    facts, client = model.preprocess.facts, options.get("client")
    path = Path(
        out
        or Path(
            folder,
            "model.onnx" if client is None else f"model-{''.join(filter(str.isalnum, str(client)))}.onnx",
        )
    ).expanduser()
    if path.suffix.lower() != ".onnx" or path.exists():
        raise Refused(f"{path} exists, or does not end in .onnx. Choose another file with --out.")
    try:
        import onnxscript  # noqa: F401
    except ImportError:
        raise Refused("Exporting needs onnx. Install it with: pip install 'fedloom[onnx]'") from None
    sample = model.preprocess.batch(np.zeros((2, *facts["shape"]), facts["dtype"]))
    try:
        program: Any = torch.onnx.export(
            model,
            (sample,),
            input_names=["input"],
            output_names=["logits"],
            dynamo=True,
            verbose=False,
            dynamic_shapes=({0: torch.export.Dim.DYNAMIC},),
        )
    except Exception as error:
        raise Refused(
            f"PyTorch cannot export this model to ONNX: {error!s:.300}. Use fedloom.load instead."
        ) from error
    for key in ("classes", "shape", "scaling", "preprocessing"):
        program.model.metadata_props[key] = json.dumps(facts[key])
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        files.replace(path, program.model_proto.SerializeToString())
    except OSError as error:
        raise Refused(f"Cannot write {path}: {error.strerror}. Choose another place with --out.") from None
    return path
