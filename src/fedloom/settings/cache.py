"""The user's private cache of decoded data and compiled kernels."""

import atexit
import functools
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import filelock
import platformdirs


def cache_root() -> Path:
    return Path(os.environ.get("FEDLOOM_CACHE") or platformdirs.user_cache_dir("fedloom"))


@functools.cache
def _stand_in() -> Path:
    folder = tempfile.mkdtemp(prefix="fedloom-cache-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def _writable(section: str) -> Path:
    """The section's folder; with a read-only home, one that lasts as long as this process."""
    try:
        cache_root().mkdir(mode=0o700, parents=True, exist_ok=True)
        folder = cache_root() / section
        folder.mkdir(mode=0o700, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        folder = _stand_in() / section
        folder.mkdir(exist_ok=True)
    return folder


def cached(section: str, key: str, build: Callable[[Path], object]) -> Path:
    """Return the folder of entry `key`, first calling `build` to fill it if it is missing.

    The entry is built under a lock in a scratch folder, synced and renamed, so no reader sees half of one.
    """
    if os.access(entry := cache_root() / section / key, os.R_OK):
        return entry
    entry = _writable(section) / key
    with filelock.FileLock(entry.with_name(f"{key}.lock")):
        if not entry.exists():
            scratch = entry.with_name(f"{key}.partial")
            shutil.rmtree(scratch, ignore_errors=True)
            scratch.mkdir(mode=0o700)
            try:
                build(scratch)
                for path in filter(Path.is_file, scratch.rglob("*")):
                    with path.open("rb+") as file:
                        os.fsync(file.fileno())
                scratch.rename(entry)
            finally:
                shutil.rmtree(scratch, ignore_errors=True)
    return entry


def cache_sizes() -> dict[str, int]:
    """Bytes held by each section."""
    sections = sorted(filter(Path.is_dir, (cache_root() / name for name in ("data", "downloads", "kernels"))))
    return {
        section.name: sum(path.stat().st_size for path in section.rglob("*") if path.is_file())
        for section in sections
    }


def clear_cache() -> None:
    for section in cache_sizes():
        shutil.rmtree(cache_root() / section)
