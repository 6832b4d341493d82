"""New inputs for a trained model, read as its own data was. `facts` is the summary of its run."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from fedloom.core.data import FederatedData
from fedloom.data import loading
from fedloom.data.readers import flat, npz, pixel_tables, pixels
from fedloom.data.readers.tree import IMAGES, Tree
from fedloom.settings.errors import Refused
from fedloom.settings.reading import ReadSettings
from fedloom.settings.schema import check

FILES = 256  # read at once


def _refuse(text: str) -> None:
    raise Refused(f"Cannot read {text}.")


def read_inputs(
    paths: Sequence[Any], facts: Mapping[str, Any], skip: Callable[[str], object] = _refuse
) -> Iterator[tuple[list[str], np.ndarray]]:
    """Batches of names and samples."""
    given, found = [Path(path).expanduser() for path in paths], False
    if missing := [path for path in given if not path.exists()]:
        raise Refused(f"There is no file or folder {missing[0]}.")
    tables = [path for path in given if path.suffix.lower() in (".npy", ".csv", ".tsv") and path.is_file()]
    images: list[str] = []
    for path in (path for path in given if path not in tables):
        images += [str(path)] if path.is_file() else map(str, Tree(path).named(*IMAGES))
    for batch in _images(images, facts, skip):
        found = True
        yield batch
    for path in tables:
        x = (
            npz.arrays(path)["arr_0"]
            if path.suffix.lower() == ".npy"
            else pixel_tables.read_table(path, ReadSettings())[0]
        )
        x = x[None] if list(x.shape) in (facts["shape"], facts["shape"][1:]) else x
        as_pixels = _takes_pixels(facts)
        x = flat.from_arrays(
            "", path, [(x, np.zeros(len(x), int), 0, None)], ReadSettings(), flat=as_pixels, scale=as_pixels
        ).x
        found = True
        yield [f"{path}[{row}]" for row in range(len(x))], _fitted(x, facts, path)
    if not found:
        raise Refused(f"Found no readable image in {', '.join(map(str, given)) or 'no paths'}.")


def _takes_pixels(facts: Mapping[str, Any]) -> bool:
    return len(facts["shape"]) == 3 and (
        facts["dtype"] == "uint8" or bool(facts["preprocessing"].get("scaled"))
    )


def _images(
    paths: list[str], facts: Mapping[str, Any], skip: Callable[[str], object]
) -> Iterator[tuple[list[str], np.ndarray]]:
    if paths and not (_takes_pixels(facts) and facts["shape"][0] in (1, 3)):
        raise Refused(
            "The run was trained on numbers whose relation to pixels is unknown. Give a .npy array like them."
        )
    levels = {
        name: facts["preprocessing"][name] for name in ("black", "white") if name in facts["preprocessing"]
    }

    def read(path: str) -> np.ndarray | str:
        try:
            return pixels.read(path, pixels.Form(*facts["shape"], **levels))
        except Exception as error:
            return f"{path}: {pixels.reason(error)}"

    with ThreadPoolExecutor(os.cpu_count()) as threads:
        for start in range(0, len(paths), FILES):
            batch = list(
                zip(
                    paths[start : start + FILES], threads.map(read, paths[start : start + FILES]), strict=True
                )
            )
            for problem in (each for _, each in batch if isinstance(each, str)):
                skip(problem)
            if good := [(path, each) for path, each in batch if not isinstance(each, str)]:
                yield [path for path, _ in good], np.stack([each for _, each in good])


def _fitted(x: np.ndarray, facts: Mapping[str, Any], source: object) -> np.ndarray:
    shape = tuple(facts["shape"])
    if x.ndim == 4 and len(shape) == 3 and x.shape[2:] != shape[1:]:
        x = np.stack([pixels.resize(image, *shape[1:]) for image in x])
    if x.shape[1:] != shape or (x.dtype == np.int64) != (facts["dtype"] == "int64"):
        raise Refused(
            f"{source} has {x.dtype} samples of shape {x.shape[1:]}, but the run had {facts['dtype']} of "
            f"{shape}."
        )
    return x


def read_labelled(
    data: Any, reading: Mapping[str, Any], facts: Mapping[str, Any]
) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[str]]:
    """The samples, the rows to score, their labels in the run's numbering, and notes."""
    named, usual = isinstance(data, str | os.PathLike), {}
    if len(shape := facts["shape"]) == 3 and shape[0] in (1, 3):
        usual = {"channels": shape[0], "image_size": shape[1:], "white": facts["preprocessing"].get("white")}
    settings = check(ReadSettings, usual | dict(reading) | {"data": os.fspath(data) if named else "data"})
    found = loading.read(settings, None if named else data)
    rows = found.test.rows if isinstance(found, FederatedData) else np.flatnonzero(found.is_test)
    notes = [
        f"Scored on {'the test part' if len(rows) else 'all'} of {found.name}.",
        *getattr(found, "skipped", ())[:10],
    ]
    rows = rows if len(rows) else np.arange(len(found.y))
    known = {name: label for label, name in enumerate(facts["classes"])}
    if not any(map(str.isdecimal, known)) and all(map(str.isdecimal, found.classes)):
        known = {str(label): label for label in known.values()}
        notes.append("Its labels are numbers, which were taken as places in the run's list of classes.")
    if unknown := [
        found.classes[label] for label in np.unique(found.y[rows]) if found.classes[label] not in known
    ]:
        raise Refused(
            f"The run has no class {unknown[0]!r}. Its classes are: {', '.join(facts['classes'][:30])}."
        )
    labels = np.array([known.get(name, -1) for name in found.classes])[found.y[rows]]
    return _fitted(found.x, facts, found.name), rows, labels, notes
