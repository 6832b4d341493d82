"""A digest of the parts of fedloom that decide a result, whatever the method and the model."""

import ast
import functools
from pathlib import Path

from fedloom.cache import cached
from fedloom.experiment.digests.functions import syntax
from fedloom.experiment.digests.origins import FEDLOOM
from fedloom.experiment.digests.reach import digest
from fedloom.garbage import uncollected

# `data` shows in the data's digest, and `compiler` changes only rounding.
PACKAGES = ("core", "tasks", "stages", "runtime", "experiment")


@functools.cache
def framework_digest() -> str:
    """Digest the source of `PACKAGES`, without comments or layout. It is cached, as parsing is slow."""
    files = sorted(file for package in PACKAGES for file in (FEDLOOM / package).rglob("*.py"))
    sources = [file.read_bytes() for file in files]

    @uncollected()
    def parse() -> str:
        return digest([ascii(syntax(ast.parse(source))) for source in sources])

    def build(folder: Path) -> None:
        (folder / parse()).touch()  # as a name, which cannot be half written

    key = digest(b"".join(sources))
    stored = next(cached("data", f"source-{key}", build).glob("[0-9a-f]*"), None)
    return parse() if stored is None else stored.name
