"""Settings, written as the command that gives them."""

import shlex
from collections.abc import Mapping
from typing import Any


def command(settings: Mapping[str, Any]) -> str:
    words = ["fedloom", "run"]
    for name, value in settings.items():
        flag = f"--{name.replace('_', '-')}"
        if isinstance(value, Mapping):
            words += [word for key, each in value.items() for word in (flag, f"{key}={each}")]
        elif isinstance(value, bool):
            words.append(flag if value else flag.replace("--", "--no-"))
        else:
            words += [f"{flag}={value}"] if str(value).startswith("-") else [flag, str(value)]
    return shlex.join(words)
