"""What `Server` and `Client` share: frozen settings, the model, and any extra modules."""

import inspect
import typing
from collections.abc import Mapping
from typing import Any

import pydantic
from torch import nn

from fedloom.core.network import Network, Part
from fedloom.core.streams import derive, seeded
from fedloom.core.weights import Weights
from fedloom.settings.run import RunSettings


def setting(default: Any, description: str, **bounds: Any) -> Any:
    """Declare a setting of an algorithm: `mu: float = setting(0.1, "Weight of the penalty.", ge=0)`."""
    return pydantic.Field(default, description=description, **bounds)


class Hooks:
    """Annotated class attributes with a default are the algorithm's settings. Instances never change."""

    net: Network
    run: RunSettings
    initial: Weights  # of the model and the extra modules

    def __init__(self, net: Network, run: RunSettings) -> None:
        own = vars(self)
        own.update({name: run.set[name] for name in self.declared()}, net=net, run=run, initial=net.initial)
        with seeded(derive(run.seed, "parts")):
            parts = self.parts()
        for name, module in parts.items():
            own[name] = Part(module.to(net.sample.device, net.dtype), f"{name}.")
            own["initial"] |= own[name].initial
        self.check()

    @classmethod
    def declared(cls) -> dict[str, tuple[Any, Any]]:
        """Each setting's type and default."""
        hints = typing.get_type_hints(cls, include_extras=True)
        return {
            name: (hint, inspect.getattr_static(cls, name))
            for name, hint in hints.items()
            if hasattr(cls, name) and name != "uploads" and typing.get_origin(hint) is not typing.ClassVar
        }

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(
            f"Cannot set {name!r}: one {type(self).__name__} object serves every client, round and worker. "
            "Keep the value in the work or the state that the hook returns."
        )

    def parts(self) -> Mapping[str, nn.Module]:
        """Extra modules. Each becomes an attribute, a `Part` whose weights are named `<name>.…`."""
        return {}

    def check(self) -> None:
        """Raise `Refused` if the method cannot be right with this model or these settings."""
