"""An algorithm is a client class and a server class under a name; the registry finds it by that name."""

import functools
import sys
from dataclasses import dataclass, field
from typing import Any

import pydantic

from fedloom.core.client import Client
from fedloom.core.server import Server
from fedloom.settings.errors import Refused
from fedloom.settings.names import plain
from fedloom.settings.run import RunSettings
from fedloom.settings.schema import Checked, check


@dataclass(frozen=True)
class Algorithm:
    name: str
    client: type[Client] = Client
    server: type[Server] = Server
    family: str = ""
    paper: str = ""
    defaults: dict[str, Any] = field(default_factory=dict)  # of the run's settings, such as lr
    privacy: tuple[str, ...] = ()  # the kinds of differential privacy that it vouches for; see `register`
    module: str = ""  # where it was registered

    @property
    def schema(self) -> type[Checked]:
        """The settings that its two classes declare."""
        return _schema(self.client, self.server)  # type: ignore[arg-type]  # a class is hashable

    def resolve(self, run: RunSettings) -> RunSettings:
        """`run` with this method's defaults filled in and its own settings checked."""
        defaults = {name: value for name, value in self.defaults.items() if name not in run.model_fields_set}
        own = check(self.schema, run.set, f"{self.name} setting").model_dump()
        return run.model_copy(update=defaults | {"set": own})


@functools.cache
def _schema(client: type[Client], server: type[Server]) -> type[Checked]:
    fields: dict[str, Any] = server.declared() | client.declared()
    return pydantic.create_model("Settings", __base__=Checked, **fields)


REGISTRY: dict[str, Algorithm] = {}


def register(
    name: str, client: type[Client] = Client, server: type[Server] = Server, **facts: Any
) -> Algorithm:
    """Make a method available by name. `facts` are `family`, `paper`, `defaults` and `privacy`.

    `privacy` may hold "client", if the server uses nothing but the mean of the uploaded weights, and
    "sample", if a client's data acts only through one `grad` per step, of a loss that is a mean over rows.
    """
    algorithm = Algorithm(
        name, client, server, module=sys._getframe(1).f_globals.get("__name__", ""), **facts
    )
    for other in [other for other in REGISTRY.values() if plain(other.name) == plain(name)]:
        if other.module.startswith("fedloom.algorithms."):
            raise Refused(f"{other.name!r} is a built-in algorithm. Register yours under another name.")
        del REGISTRY[other.name]  # a notebook cell that runs again
    REGISTRY[name] = algorithm
    return algorithm
