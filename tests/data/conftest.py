import gzip
import os
import struct

import numpy as np
import pytest

from fedloom.data import catalogue


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache, and an empty folder for files placed by hand."""
    monkeypatch.setenv("FEDLOOM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("FEDLOOM_DATA", str(tmp_path / "by-hand"))
    return tmp_path / "cache"


@pytest.fixture
def real_data():
    if not next(entry["local"] for entry in catalogue() if entry["name"] == "fashion-mnist"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs a local copy of Fashion-MNIST")
    return "fashion-mnist"


@pytest.fixture
def write_idx():
    """Write 12 training and 6 test images of 3 classes, and return all images and labels."""

    def write(folder, name="{part}-{kind}-idx{n}-ubyte", packed=False, test="t10k", first_label=0, seed=0):
        x = np.random.default_rng(seed).integers(0, 256, (18, 4, 5), np.uint8)
        y = (np.arange(18) % 3 + first_label).astype(np.uint8)
        for part, rows in (("train", slice(12)), (test, slice(12, 18))):
            for kind, magic, array in (("images", 2051, x[rows]), ("labels", 2049, y[rows])):
                content = struct.pack(f">{array.ndim + 1}I", magic, *array.shape) + array.tobytes()
                path = folder / name.format(part=part, kind=kind, n=array.ndim)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(gzip.compress(content) if packed else content)
        return x, y

    return write
