"""Decode files once: the result is cached by their content, and mapped rather than read."""

import hashlib
import json
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from fedloom.data.samples import Samples
from fedloom.settings.cache import cached

LAYOUT = 1  # part of every key: raise it when an entry's files, or what a reader makes of a file, change


def checksum(path: Path, kind: str = "sha256") -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.new(kind, usedforsecurity=False)).hexdigest()


def decode_once(files: Sequence[Path], recipe: str, decode: Callable[[], Samples]) -> Samples:
    """Return the samples and classes of `decode()`, which must depend only on `files` and `recipe`."""

    def build(folder: Path) -> None:
        samples = decode()
        for name in ("x", "y", "is_test"):
            np.save(folder / f"{name}.npy", getattr(samples, name))
        (folder / "classes.json").write_text(json.dumps(samples.classes))

    key = hashlib.sha256(json.dumps([LAYOUT, recipe, *map(checksum, files)]).encode()).hexdigest()[:32]
    entry = cached("data", key, build)
    try:
        return _open(entry)
    except (OSError, ValueError, EOFError):  # cleaners of caches remove single files
        shutil.rmtree(entry)
        return _open(cached("data", key, build))


def _open(entry: Path) -> Samples:
    return Samples(
        x=np.load((entry / "x.npy").resolve(), mmap_mode="r"),
        y=np.load(entry / "y.npy"),
        classes=tuple(json.loads((entry / "classes.json").read_bytes())),
        is_test=np.load(entry / "is_test.npy"),
    )
