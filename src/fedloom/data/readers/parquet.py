"""Parquet shards with encoded images, as Hugging Face stores them."""

import functools
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fedloom.data.arrays import as_labels
from fedloom.data.decoded import checksum
from fedloom.data.readers import columns
from fedloom.data.readers.images import read_chunks
from fedloom.data.readers.pixels import Chunk, Source
from fedloom.data.readers.tree import PARTS, Tree, blaming, one_set, part_of
from fedloom.data.samples import TRAIN, Samples, natural_order
from fedloom.settings.errors import Refused
from fedloom.settings.reading import ReadSettings

_SHARD = re.compile(r"-(\d+)-of-(\d+)")


def _config(path: Path) -> Path:
    return path.parent.parent if path.parent.name.lower() in PARTS else path.parent


def _part(path: Path) -> int:
    return PARTS.get(path.parent.name.lower()) or part_of(_SHARD.split(path.stem)[0]) or TRAIN


def read(tree: Tree, settings: ReadSettings) -> Samples | None:
    found = tree.named(".parquet")
    if found and tree.main and (_SHARD.search(tree.main.name) or _config(tree.main) != tree.root):
        found = [
            path for path in Tree(_config(tree.main)).named(".parquet") if _config(path) == _config(tree.main)
        ]
    sets = defaultdict(list)
    for path in found:
        sets[_config(path).name].append(path)
    return read_files(one_set(sets, settings.subset, tree.root), settings) if sets else None


def _check_shards(files: list[Path]) -> None:
    series = defaultdict(set)
    for path in files:
        if match := _SHARD.search(path.name):
            series[path.with_name(path.name[: match.start()]), int(match[2])].add(int(match[1]))
        elif path.stem.isdigit():
            series[
                path.parent,
                max(int(p.stem) for p in files if p.parent == path.parent and p.stem.isdigit()) + 1,
            ].add(int(path.stem))
    for (name, total), present in series.items():
        if len(present) < total:
            raise Refused(
                f"{name} lacks shard {min(set(range(len(present) + 1)) - present)} of {total}. Download it "
                "too."
            )


def _sources(path: str, group: int, column: str, keep: np.ndarray) -> Iterator[Source]:
    import pyarrow.parquet as pq

    with blaming(Path(path), "a Parquet file"), pq.ParquetFile(path) as file:
        cells = file.read_row_group(group, [column], use_threads=False)[0].filter(keep)
    for cell in (each.as_py() for each in cells):
        if isinstance(cell, dict):
            beside = (folder / (cell.get("path") or "") for folder in Path(path).parents[:3])
            cell = cell.get("bytes") or str(next(filter(Path.is_file, beside), cell.get("path")))
        yield cell if isinstance(cell, bytes | str) else b""


def read_files(files: list[Path], settings: ReadSettings) -> Samples:
    import pyarrow.parquet as pq

    files = sorted(files, key=lambda path: (_part(path), natural_order(path.name)))
    _check_shards(files)
    chunks: list[tuple[Chunk, int]] = []
    found: dict[str, list[Any]] = defaultdict(list)
    names, notes = None, []
    for path in files:
        with blaming(path, "a Parquet file"), pq.ParquetFile(path) as file:
            header = file.schema_arrow.names
            image, label = (
                columns.find(header, settings.file_column, ("image", "img")),
                columns.find(header, settings.label_column, columns.LABELS),
            )
            if image is None or label is None:
                raise Refused(
                    f"{path} has the columns {', '.join(header)}. Name those to use with --file-column and "
                    "--label-column."
                )
            roles = {
                "label": label,
                "client": columns.find(header, settings.client_column, columns.CLIENTS),
                "group": columns.find(header, settings.group_by, columns.GROUPS),
            }
            table = {
                role: file.read([header[i]])[0].to_pylist() for role, i in roles.items() if i is not None
            }
            keep = np.array([value not in (None, -1, "") for value in table["label"]], bool)
            described = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
            names = names or described.get("info", {}).get("features", {}).get(header[label], {}).get("names")
            sizes = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
        for group, own in enumerate(np.split(keep, np.cumsum(sizes)[:-1])):
            chunks += [
                (functools.partial(_sources, str(path), group, header[image], own), int(own.sum()))
            ] * bool(own.any())
        if not keep.all():
            notes.append(f"{path.name} has {np.sum(~keep):,} rows with no label, which are not used.")
        origin: dict[str, Any] = {
            "part": [_part(path)] * len(keep),
            "file": [path] * len(keep),
            "row": range(len(keep)),
        }
        for role, values in (table | origin).items():
            found[role] += [values[row] for row in np.flatnonzero(keep)]
    if not chunks:
        raise Refused(f"{files[0]} has no labelled row. Give the training shards too.")
    clients, groups = ([str(each) for each in found[role]] or None for role in ("client", "group"))
    labels, parts = (
        as_labels(np.array(found["label"], object), f"file {files[0]}"),
        found["part"] if TRAIN in found["part"] else None,
    )
    key = json.dumps([header[image], header[label], *map(checksum, files)])
    size = sum(path.stat().st_size for path in files)
    return read_chunks(
        "Parquet",
        chunks,
        key,
        size,
        lambda i: f"{found['file'][i]} row {found['row'][i]}",
        settings,
        (labels, parts, clients, groups),
        names=names,
        notes=notes,
    )
