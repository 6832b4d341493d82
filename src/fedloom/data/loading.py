"""From what the user names or hands over to data that is dealt to clients."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedloom.core.data import FederatedData
from fedloom.data import idx, saved
from fedloom.data.datasets import ENTRIES, read_entry
from fedloom.data.objects import read_objects
from fedloom.data.samples import Samples
from fedloom.data.splitting import refuse_contradictions, split
from fedloom.settings.errors import Refused
from fedloom.settings.names import choose
from fedloom.settings.splitting import SplitSettings

# By what each looks for. A reader returns None if the path holds nothing in its format.
READERS: dict[str, Callable[[Path], Samples | None]] = {
    "IDX files such as train-images-idx3-ubyte.gz": idx.read_path,
}


def load(settings: SplitSettings, given: Any = None) -> FederatedData:
    """Read `settings.data`, or the Python objects in `given`, and deal it to clients unless it has them."""
    found = _read(settings.data) if given is None else read_objects(given)
    data = split(found, settings) if isinstance(found, Samples) else found
    if not data.dealt:
        refuse_contradictions(settings, data)
    return data


def _read(source: str) -> Samples | FederatedData:
    try:
        path = Path(source).expanduser()
        exists = bool(source) and path.exists()
    except (RuntimeError, OSError):  # an unknown ~user, or a name too long
        exists = False
    try:
        try:
            name = choose("data set", source, ENTRIES)
        except Refused as unknown:
            if exists:
                return _read_path(path.absolute())
            raise Refused(f"{unknown} There is no such file or folder either.") from None
        samples = read_entry(name)
    except OSError as error:
        cause = f"{error.filename or source}: {error.strerror or error}"
        raise Refused(f"Cannot load {cause}. Check permissions, and free space for the cache.") from None
    # The name wins, so that a settings file means the same in every working directory.
    note = f"{source} is taken from the catalogue. Write ./{source} for the folder of that name."
    return replace(samples, notes=(*samples.notes, note)) if exists else samples


def _read_path(path: Path) -> Samples | FederatedData:
    if path.name == saved.MANIFEST:
        path = path.parent
    if (path / saved.MANIFEST).exists():
        return saved.read_split(path)
    for read in READERS.values():
        if samples := read(path):
            return replace(samples, name=path.resolve().name)
    raise Refused(
        f"Found no data in {path}. Give a saved split (a folder with {saved.MANIFEST}), "
        f"or a folder of {' or '.join(READERS)}."
    )
