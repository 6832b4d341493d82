"""The files under a folder, without what operating systems and archivers leave there."""

import functools
import os
import re
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedloom.data.samples import TEST, TRAIN, VAL, natural_order
from fedloom.settings.errors import Refused

MAX_FILES = 20_000_000
IMAGES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm", ".pbm")
PARTS = {"train": TRAIN, "training": TRAIN, "test": TEST, "testing": TEST, "t10k": TEST}
PARTS |= dict.fromkeys(("val", "valid", "validation", "dev"), VAL)
IMPOSTORS = {b"<": "a web page", b"version https://git-lfs": "a Git LFS pointer"}
_JUNK = ("__macosx", "thumbs.db", "desktop.ini", "lost+found", "$recycle.bin", "__pycache__", "@eadir")


def is_junk(name: str) -> bool:
    return name.startswith(".") or name.lower() in _JUNK


def text(name: str) -> str:
    """macOS stores an accent apart from its letter. Both spellings are one name."""
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="replace"))


def part_of(name: str) -> int | None:
    """The part that a name such as `Training` or `mnist_test.csv` spells, if exactly one."""
    found = {
        PARTS[word] for word in re.split(r"[^a-z0-9]+|(?<=[a-z])(?=\d+$)", name.lower()) if word in PARTS
    }
    return found.pop() if len(found) == 1 else None


class Tree:
    """What the user pointed at: a folder, or a `main` file in one. A wrapper folder is stepped into."""

    def __init__(self, path: Path) -> None:
        self.given = path
        self.main = None if path.is_dir() else path
        self.root = path.parent if self.main else path
        self.empty: list[str] = []  # folders, known once `files` is
        while (
            not self.main and len(entries := [e for e in os.scandir(self.root) if not is_junk(e.name)]) == 1
        ):
            if not entries[0].is_dir(follow_symlinks=False) or not any(
                e.is_dir() for e in os.scandir(entries[0])
            ):
                break
            self.root /= entries[0].name

    @functools.cached_property
    def files(self) -> list[str]:
        """Paths from the root, with forward slashes, in natural order."""
        found: list[str] = []

        def walk(prefix: str, above: frozenset[str]) -> None:
            if (real := os.path.realpath(self.root / prefix)) in above:  # a link to a folder above
                return
            entries = sorted(
                (e for e in os.scandir(real) if not is_junk(e.name)), key=lambda e: natural_order(e.name)
            )
            self.empty += [prefix] * (not entries)
            for each in entries:
                walk(f"{prefix}{each.name}/", above | {real}) if each.is_dir() else found.append(
                    prefix + each.name
                )
            if len(found) > MAX_FILES:
                raise Refused(
                    f"{self.root} holds over {MAX_FILES:,} files. Give the folder of the data itself."
                )

        walk("", frozenset())
        return found

    @functools.cached_property
    def _extensions(self) -> set[str]:
        return {file.rpartition(".")[2].lower() for file in self.files}

    def ending(self, *suffixes: str) -> list[str]:
        ends = tuple(suffix.rpartition(".")[2] for suffix in suffixes)
        if not any(extension.endswith(ends) for extension in self._extensions):
            return []
        return [file for file in self.files if file.lower().endswith(suffixes)]

    def named(self, *suffixes: str) -> list[Path]:
        """The files with these endings. For a main file: itself, and its siblings that differ only in
        part."""
        if self.main is None:
            return [self.root / file for file in self.ending(*suffixes)]
        if not self.main.name.lower().endswith(suffixes):
            return []
        siblings = (file for file in self.root.iterdir() if not is_junk(file.name) and file.is_file())
        return sorted(file for file in siblings if set_of(file.name) == set_of(self.main.name))


def set_of(name: str) -> str:
    return "-".join("*" if word in PARTS else word for word in re.split(r"[^a-z0-9]+", name.lower()))


def one_set(sets: dict[str, list[Path]], wanted: str | None, where: Path) -> list[Path]:
    """The files of the only set, or of the one whose name holds `wanted`."""
    exact = [name for name in sets if name.lower() == (wanted or "").lower()]
    names = exact or [name for name in sets if not wanted or len(sets) == 1 or wanted.lower() in name.lower()]
    if len(names) != 1:
        raise Refused(f"{where} holds several data sets: {', '.join(sets)}. Choose one with --subset.")
    return sets[names[0]]


@contextmanager
def blaming(path: Path, kind: str) -> Iterator[None]:
    """Whatever a parser raises about a file becomes a message that names it."""
    try:
        yield
    except Refused:
        raise
    except Exception as error:
        with path.open("rb") as file:
            start = file.read(64).lstrip()
        impostor = next((what for sign, what in IMPOSTORS.items() if start.startswith(sign)), None)
        cause = f"is {impostor}, not {kind}" if impostor else f"is cut off, or is not {kind} ({error!s:.120})"
        raise Refused(f"{path} {cause}. Get a complete copy of it.") from None
