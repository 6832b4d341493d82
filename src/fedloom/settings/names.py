"""Look up names as users type them: case, hyphens and underscores do not matter."""

import difflib
import re
from collections.abc import Iterable

from fedloom.settings.errors import Refused


def plain(name: str) -> str:
    return re.sub(r"[-_\s]", "", name).lower()


def choose(kind: str, name: str, known: Iterable[str]) -> str:
    """Return the entry of `known` that `name` spells, or refuse with the nearest and the valid names."""
    spellings = {plain(entry): entry for entry in known}
    if plain(name) in spellings:
        return spellings[plain(name)]
    nearest = difflib.get_close_matches(plain(name), spellings, n=1)
    hint = f" Did you mean {spellings[nearest[0]]!r}?" if nearest else ""
    valid = f"Choose from: {', '.join(spellings.values())}." if spellings else "There are none to choose."
    raise Refused(f"Unknown {kind} {name!r}.{hint} {valid}")
