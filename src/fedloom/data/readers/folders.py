"""Images in folders: [client/][train|val|test/]class/image."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from fedloom.data.readers.images import read_files
from fedloom.data.readers.tree import IMAGES, PARTS, Tree, text
from fedloom.data.samples import TRAIN, Samples
from fedloom.settings.errors import Refused
from fedloom.settings.reading import ReadSettings

FILLERS = ("images", "imgs", "img")  # folders that mean nothing


def read(tree: Tree, settings: ReadSettings) -> Samples | None:
    images = [] if tree.main else tree.ending(*IMAGES)
    if not images:
        return None
    folders = {
        folder: _levels(folder) for folder in dict.fromkeys(file.rpartition("/")[0] for file in images)
    }
    listed = _annotations(tree)
    by_client, notes = _has_clients([names for _, names in folders.values() if names], settings)
    rows, unlabelled = [], []
    for file in images:
        folder, _, name = file.rpartition("/")
        part, names = folders[folder]
        names = names or ([listed[name]] if name in listed and "val" in folder.split("/") else [])
        if len(names) > by_client:
            rows.append((file, names[by_client], part, names[0]))
        else:
            unlabelled.append(f"{tree.root / file}: in no class folder")
    if not rows:
        raise Refused(
            f"The images in {tree.root} have no labels. Put them in a folder per class, or add a CSV table."
        )
    files, labels, parts, clients = zip(*rows, strict=True)
    if TRAIN not in parts:
        parts = (TRAIN,) * len(rows)
    if tree.empty:
        notes.append(f"Empty folders ({len(tree.empty)}): {', '.join(tree.empty[:10])}")
    paths, groups = [f"{tree.root}/{file}" for file in files], groups_by_name(files, settings)
    samples = read_files(
        "image folders", paths, settings, labels, parts, clients if by_client else None, groups, notes=notes
    )
    known = set(images)
    others = [f"{tree.root / file}: not named as an image" for file in tree.files if file not in known]
    return replace(samples, skipped=(*samples.skipped, *unlabelled, *others))


def _levels(folder: str) -> tuple[int, list[str]]:
    """The part that a folder belongs to, and its other levels."""
    names = [text(name) for name in folder.split("/") if name and name.lower() not in FILLERS]
    for index, name in enumerate(names):
        if (word := re.sub(r"^seg_|[-_ ]?(set|data|images)$", "", name.lower())) in PARTS:
            return PARTS[word], [other for other in names[:index] + names[index + 1 :] if other != name]
    return TRAIN, names


def _annotations(tree: Tree) -> dict[str, str]:
    """Tiny-ImageNet lists the classes of its validation images."""
    lines = (
        line.split("\t")
        for file in tree.ending("val_annotations.txt")
        for line in (tree.root / file).read_text("utf-8").splitlines()
    )
    return {line[0]: line[1] for line in lines if len(line) > 1}


def _has_clients(levels: list[list[str]], settings: ReadSettings) -> tuple[bool, list[str]]:
    """Two levels are clients and classes if names on the second recur under several of the first."""
    pairs = {tuple(names[:2]) for names in levels if len(names) > 1}
    if settings.layout != "auto" or not pairs:
        return settings.layout == "clients", []
    holders = Counter(second for _, second in pairs)
    top = {first for first, _ in pairs}
    if max(holders.values()) > 1 and all(len(names) > 1 or names[0] in top for names in levels):
        return True, ["The top folders were read as clients. If they are classes, add --layout classes."]
    return False, ["The top folders were read as classes. If they are clients, add --layout clients."]


def groups_by_name(files: Sequence[str], settings: ReadSettings) -> list[str] | None:
    """What `group_by` matches in each path: its bracketed parts, or all of the match."""
    if not settings.group_by:
        return None
    try:
        matches = list(map(re.compile(settings.group_by).search, files))
    except re.error as error:
        raise Refused(
            f"group_by is no column, and no regular expression ({error}). Try one like patient(\\d+)."
        ) from None
    if missed := [file for file, match in zip(files, matches, strict=True) if not match]:
        raise Refused(
            f"group_by = {settings.group_by!r} is no column, and does not match {missed[0]} ({len(missed):,} "
            "files in all). Give a column, or a pattern that matches every file."
        )
    return [str(match.groups() or match[0]) for match in matches if match]
