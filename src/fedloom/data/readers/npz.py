"""NumPy archives of images and labels, MedMNIST's among them."""

import re
import zipfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import psutil

from fedloom.data.decoded import decode_once
from fedloom.data.readers.flat import from_arrays
from fedloom.data.readers.tree import PARTS, Tree, blaming, is_junk, one_set, part_of
from fedloom.data.samples import TRAIN, Samples
from fedloom.settings.errors import Refused
from fedloom.settings.reading import ReadSettings

ROLES = dict.fromkeys(("x", "images", "image", "imgs", "img", "data", "features"), "x")
ROLES |= dict.fromkeys(("y", "labels", "label", "targets", "target"), "y")


def _words(name: str) -> list[str]:
    return re.split(r"[^a-z0-9]+", name.lower())


def _set(path: Path) -> str:
    return "-".join(word for word in _words(path.stem) if word not in PARTS and word not in ROLES)


def read(tree: Tree, settings: ReadSettings) -> Samples | None:
    sets = defaultdict(list)
    found = tree.named(".npz", ".npy")
    if found and tree.main:
        found = [p for p in tree.root.glob("*.np[zy]") if not is_junk(p.name) and _set(p) == _set(tree.main)]
    for path in sorted(found):
        sets[_set(path)].append(path)
    return read_files(one_set(sets, settings.subset, tree.root), settings) if sets else None


def read_files(files: list[Path], settings: ReadSettings) -> Samples:
    return decode_once(files, f"npz {settings.row_size}", lambda: _decode(files, settings))


def check_size(path: Path, archive: zipfile.ZipFile) -> None:
    size, free = sum(member.file_size for member in archive.infolist()), psutil.virtual_memory().available
    if 2 * size > free:
        raise Refused(
            f"{path} unpacks to {size / 1e9:,.1f} GB, which is over half of the free memory. Save it as "
            "image files."
        )


def arrays(path: Path) -> dict[str, np.ndarray]:
    with blaming(path, "a NumPy file of plain arrays"):
        if path.suffix.lower() == ".npy":
            return {"arr_0": np.lib.format.open_memmap(path, "r")}
        with zipfile.ZipFile(path) as archive:
            check_size(path, archive)
            members = (name for name in archive.namelist() if name.endswith(".npy"))
            return {
                name[:-4]: np.lib.format.read_array(archive.open(name), allow_pickle=False)
                for name in members
            }


def _decode(files: list[Path], settings: ReadSettings) -> Samples:
    found: dict[tuple[int, str], np.ndarray] = {}
    keys = []
    for path in files:
        held = arrays(path)
        keys += list(held)
        for key, array in held.items():
            words = _words(path.stem if list(held) == ["arr_0"] else key)
            role = next((ROLES[word] for word in reversed(words) if word in ROLES), None)
            part = (
                part_of(key) if part_of(key) is not None else part_of(path.stem) if len(files) > 1 else None
            )
            if role and found.setdefault((part or TRAIN, role), array) is not array:
                raise Refused(
                    f"{path} has several arrays that could be the same {role}: {', '.join(held)}. Keep one."
                )
    if (TRAIN, "x") not in found or (TRAIN, "y") not in found:
        raise Refused(
            f"{files[0]} has the arrays {', '.join(keys)}. Name them x and y, images and labels, or x_train, "
            "y_train, x_test and y_test."
        )
    pieces, notes = [], []
    for part in sorted(part for part, role in found if role == "x"):
        x, y = found[part, "x"], found.get((part, "y"))
        if x.ndim not in (2, 3, 4) or (x.ndim == 4 and min(x.shape[1], x.shape[3]) > 4):
            raise Refused(
                f"{files[0]} has samples of shape {x.shape[1:]}, which are not 2D images. Give 2D slices."
            )
        if y is None:
            notes.append("Images without labels are not used.")
        elif y.ndim == 0 or (
            y.ndim == 2 and y.shape[1] > 1 and (y.dtype.kind not in "biuf" or (y.sum(1) != 1).any())
        ):
            raise Refused(
                f"{files[0]} has labels of shape {y.shape}: several per sample. Give each sample one class."
            )
        else:
            pieces.append((x, y, part, None))
    return from_arrays("NumPy arrays", files[0], pieces, settings, flat=True, notes=notes)
