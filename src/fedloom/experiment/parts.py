"""From names, files or objects to the algorithm and the models of a run."""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

import fedloom.algorithms  # noqa: F401  (registers them)
from fedloom.core.algorithm import REGISTRY, Algorithm
from fedloom.core.client import Client
from fedloom.core.data import FederatedData
from fedloom.core.server import Server
from fedloom.experiment import usercode
from fedloom.models import MODELS
from fedloom.settings.errors import FedloomError, Refused
from fedloom.settings.names import choose, plain
from fedloom.settings.references import file_reference


def find_algorithm(given: Any) -> Algorithm:
    """Takes a name, `file.py:Name`, an `Algorithm`, or a `Client` or `Server` class."""
    if isinstance(given, str) and file_reference(given):
        before = dict(REGISTRY)
        module, name = usercode.load(given)
        own = [each for key, each in REGISTRY.items() if before.get(key) is not each]
        # A class that the file registered stands for the whole method, with its other half.
        for each in own:
            if plain(name) in map(plain, (each.name, each.client.__name__, each.server.__name__)):
                return each
        given = own[0] if len(own) == 1 and not name else usercode.attribute(module, name)
    if isinstance(given, str):
        return REGISTRY[choose("algorithm", given, sorted(REGISTRY))]
    if isinstance(given, type) and issubclass(given, Client | Server):
        known = [each for each in REGISTRY.values() if given in (each.client, each.server)]
        half: dict[str, Any] = {"client" if issubclass(given, Client) else "server": given}
        return known[0] if len(known) == 1 else Algorithm(given.__name__, **half)
    if not isinstance(given, Algorithm):
        raise Refused(f"{given!r} is no algorithm. Give a name, a Client class or what register() returned.")
    return given


def find_model(given: Any) -> Any:
    """Takes a name, `file.py:Name`, a module, or a class or function that makes one."""
    if not isinstance(given, str):
        return given
    if file_reference(given):
        return usercode.attribute(*usercode.load(given))
    return MODELS[choose("model", given, MODELS)]


def builder(source: Any, data: FederatedData) -> Callable[[], nn.Module] | None:
    """What makes a model with fresh weights for this data; None for a model that is already made."""
    if isinstance(source, nn.Module):
        return None
    if not callable(source):
        raise Refused(f"{source!r} is no model. Give a name, an nn.Module, or a class or function for one.")
    facts = {"shape": tuple(data.shape), "classes": len(data.classes)}
    wanted = inspect.signature(source).parameters
    return functools.partial(source, **{name: value for name, value in facts.items() if name in wanted})


def make(source: Any, data: FederatedData) -> nn.Module:
    """A model of the run's own: a given module is copied, never trained in place."""
    build = builder(source, data)
    try:
        module = build() if build else copy.deepcopy(source)
    except FedloomError:
        raise
    except Exception as error:
        raise Refused(
            f"The model cannot be built: {error!r}. It is called with `shape` and `classes` if it has such "
            "parameters, and otherwise with no arguments."
        ) from error
    if not isinstance(module, nn.Module):
        raise Refused(f"The model must be an nn.Module, but is a {type(module).__name__}.")
    return module.cpu()
