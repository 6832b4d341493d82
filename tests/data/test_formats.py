"""The real sample, written out in every format, gives the same pixels and labels."""

import gzip
import struct

import numpy as np
import pytest
from support import writing
from support.writing import encoded, put, read

from fedloom.data.decoded import checksum

COUNT, TESTS = 1200, 200


@pytest.fixture(scope="module")
def sample():
    whole = read("fashion-mnist-sample")
    rows = np.r_[: COUNT - TESTS, 6000 : 6000 + TESTS]
    return (
        whole.x[rows, 0],
        whole.y[rows],
        {"train": range(COUNT - TESTS), "test": range(COUNT - TESTS, COUNT)},
    )


def folders(root, x, y, parts):
    for part, rows in parts.items():
        for row in rows:
            put(root / part / str(y[row]) / f"{row}.png", encoded(x[row]))


def label_table(root, x, y, parts):
    lines = [f"{row}.png,{y[row]},{part}" for part, rows in parts.items() for row in rows]
    for row in range(len(y)):
        put(root / f"images/{row}.png", encoded(x[row]))
    return put(root / "labels.csv", "\n".join(["filename,label,split", *lines]))


def pixel_table(root, x, y, parts):
    header = ",".join(["label", *(f"pixel{n}" for n in range(1, 785))])
    for part, rows in parts.items():
        np.savetxt(
            root / f"fashion-mnist_{part}.csv",
            np.column_stack([y[rows], x[rows].reshape(-1, 784)]),
            "%d",
            ",",
            header=header,
            comments="",
        )
    return root / "fashion-mnist_train.csv"


def npz(root, x, y, parts):
    return writing.npz(
        root / "set.npz",
        **{
            f"{part}_{key}": array[rows]
            for part, rows in parts.items()
            for key, array in (("images", x), ("labels", y[:, None]))
        },
    )


def idx(root, x, y, parts):
    for part, rows in parts.items():
        put(
            root / f"{part}-images-idx3-ubyte.gz",
            gzip.compress(struct.pack(">4I", 2051, len(rows), 28, 28) + x[rows].tobytes()),
        )
        put(
            root / f"{part}-labels-idx1-ubyte",
            struct.pack(">2I", 2049, len(rows)) + y[rows].astype(np.uint8).tobytes(),
        )
    return root / "train-images-idx3-ubyte.gz"


def cifar(root, x, y, parts):
    padded = np.pad(x, ((0, 0), (2, 2), (2, 2)))[:, None].repeat(3, 1)
    return writing.cifar10(root / "cifar-10-batches-py", padded, y, TESTS) / "data_batch_1"


def leaf(root, x, y, parts):
    for part, rows in parts.items():
        main = writing.leaf(
            root / part / f"all_data_0_{part}_9.json",
            {"f0": ((x[rows].reshape(-1, 784) / 255).tolist(), y[rows].tolist())},
        )
    return main


def parquet(root, x, y, parts):
    for part, rows in parts.items():
        main = writing.parquet(root / f"data/{part}-00000-of-00001.parquet", x[rows], label=y[rows])
    return main


def pfllib(root, x, y, parts):
    scaled = ((x[:, None] / np.float32(255)) - 0.5) / 0.5
    return (
        writing.pfllib(root, [[(scaled[rows], y[rows]) for rows in parts.values()]], num_clients=1)
        / "config.json"
    )


@pytest.mark.parametrize("write", [folders, label_table, pixel_table, npz, idx, cifar, leaf, parquet, pfllib])
def test_same_pixels_and_labels_from_the_folder_and_from_its_main_file(tmp_path, sample, write):
    x, y, parts = sample
    main = write(tmp_path, x, y, parts)
    before = {path: checksum(path) for path in tmp_path.rglob("*") if path.is_file()}
    expected = sorted(
        zip(map(bytes, x), y.tolist(), (np.arange(COUNT) >= COUNT - TESTS).tolist(), strict=True)
    )
    for path in filter(None, (tmp_path, main)):
        found = read(path)
        images = found.x[:, 0, 2:-2, 2:-2] if write is cifar else found.x[:, 0]
        assert found.classes == tuple("0123456789")
        assert (
            sorted(zip(map(bytes, images), found.y.tolist(), found.is_test.tolist(), strict=True)) == expected
        )
    assert before == {path: checksum(path) for path in tmp_path.rglob("*") if path.is_file()}
