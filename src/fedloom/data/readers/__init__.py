"""Readers of users' files. Each returns None if the files are not in its format, and changes none of them."""

from pathlib import Path

from fedloom.data.readers import cifar, folders, idx, label_tables, leaf, npz, parquet, pfllib, pixel_tables
from fedloom.data.readers.archives import ARCHIVES, unpacked
from fedloom.data.readers.tree import Tree
from fedloom.data.samples import Samples
from fedloom.settings.errors import Refused
from fedloom.settings.reading import ReadSettings

# In this order, since a data set may have stray files of a later kind.
READERS = (pfllib, idx, cifar, parquet, leaf, pixel_tables, label_tables, npz, folders)


def read_path(path: Path, settings: ReadSettings) -> Samples:
    tree = Tree(unpacked(path) if path.is_file() and path.name.lower().endswith(ARCHIVES) else path)
    for reader in READERS:
        if samples := reader.read(tree, settings):
            return samples
    if not tree.main and len(archives := tree.ending(*ARCHIVES)) == 1 and path.is_dir():
        return read_path(tree.root / archives[0], settings)
    raise Refused(
        f"Found no data in {path}. Give a saved split, folders of images, a CSV table of labels or of "
        "pixels, "
        "or files in the formats of NumPy, IDX, CIFAR, LEAF, Parquet or PFLlib."
    )
