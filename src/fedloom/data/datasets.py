"""The catalogue: standard data sets by name, and where their files are found."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import platformdirs

from fedloom.data import idx
from fedloom.data.decoded import checksum
from fedloom.data.download import download, downloaded
from fedloom.data.samples import Samples
from fedloom.settings.errors import Refused
from fedloom.settings.names import plain


@dataclass(frozen=True, kw_only=True)
class Entry:
    shape: tuple[int, ...]
    classes: tuple[str, ...]
    train: int
    test: int
    licence: str
    files: dict[str, str]  # name: MD5 as published
    url: str = ""  # of the folder that holds them
    installed: Path | None = None  # where a package puts them; Debian repacks, so the MD5s do not apply
    debian: str | None = None
    read: Callable[[Sequence[Path]], Samples] = idx.read_files


IDX_FILES = (
    "train-images-idx3-ubyte.gz",
    "train-labels-idx1-ubyte.gz",
    "t10k-images-idx3-ubyte.gz",
    "t10k-labels-idx1-ubyte.gz",
)


def _idx_files(*md5s: str) -> dict[str, str]:
    return dict(zip(IDX_FILES, md5s, strict=True))


FASHION = Entry(
    shape=(1, 28, 28),
    classes=tuple("T-shirt/top,Trouser,Pullover,Dress,Coat,Sandal,Shirt,Sneaker,Bag,Ankle boot".split(",")),  # noqa: SIM905
    train=60_000,
    test=10_000,
    licence="MIT",
    files=_idx_files(
        "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
        "25c81989df183df01b3e8a0aad5dffbe",
        "bef4ecab320f06d8554ea6380940ec79",
        "bb300cfdad3c16e7a12a480ee83cd310",
    ),
    url="http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
    installed=Path("/usr/share/datasets/fashion-mnist"),
    debian="dataset-fashion-mnist",
)

ENTRIES = {
    "fashion-mnist-sample": replace(
        FASHION, train=6_000, test=1_000, url="", installed=Path(__file__).with_name("sample"), debian=None
    ),
    "fashion-mnist": FASHION,
    "mnist": Entry(
        shape=(1, 28, 28),
        classes=tuple("0123456789"),
        train=60_000,
        test=10_000,
        licence="not stated",
        files=_idx_files(
            "f68b3c2dcbeaaa9fbdd348bbdeb94873",
            "d53e105ee54ea40749a09fcbcd1e9432",
            "9fb629c4189551a2d022fa330f9573f3",
            "ec29112dd5afa0611ce80d1b7f02629c",
        ),
        url="https://ossci-datasets.s3.amazonaws.com/mnist/",
    ),
}


def catalogue() -> list[dict[str, Any]]:
    """Describe every entry. `local` says whether it can be used without a network."""
    return [
        {
            "name": name,
            "shape": list(entry.shape),
            "classes": len(entry.classes),
            "size": entry.train + entry.test,
            "train": entry.train,
            "test": entry.test,
            "licence": entry.licence,
            "local": all(_local_copy(name, file) for file in entry.files),
        }
        for name, entry in ENTRIES.items()
    ]


def catalogue_name(text: str) -> str | None:
    """The entry that `text` spells, if any."""
    return next((name for name in ENTRIES if plain(name) == plain(text)), None)


def read_entry(name: str) -> Samples:
    entry = ENTRIES[name]
    samples = entry.read([_obtain(name, file) for file in entry.files])
    return replace(samples, name=name, classes=entry.classes)


def _by_hand(name: str) -> Path:
    """Where users put files themselves: outside the cache, so that clearing it loses nothing of theirs."""
    return Path(os.environ.get("FEDLOOM_DATA") or platformdirs.user_data_dir("fedloom")) / name


def _local_copy(name: str, file: str) -> Path | None:
    entry = ENTRIES[name]
    places = [entry.installed and entry.installed / file, downloaded(name, file), _by_hand(name) / file]
    return next((path for path in places if path and os.access(path, os.R_OK)), None)


def _obtain(name: str, file: str) -> Path:
    entry = ENTRIES[name]
    path = _local_copy(name, file)
    if path is None:
        package = f"run `sudo apt install {entry.debian}` (Debian, Ubuntu), or " if entry.debian else ""
        cure = f"To get it, {package}put {', '.join(entry.files)} from {entry.url} in {_by_hand(name)}."
        return download(name, entry.url, file, entry.files[file], cure)
    if path.parent != entry.installed and checksum(path, "md5") != entry.files[file]:
        raise Refused(
            f"{path} is not the published file of {name}: its MD5 is not {entry.files[file]}. "
            "Delete or replace it; or, to use your own files as they are, give their folder as the data."
        )
    return path
