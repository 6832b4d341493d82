"""A federated-learning laboratory on PyTorch.

Each name is imported when it is first used, so that `import fedloom` does not load torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

_HOMES = {
    "experiment.running": "run resume",
    "experiment.reproduce": "reproduce",
    "experiment.trained": "load",
    "experiment.using": "evaluate export predict",
    "experiment.auditing": "audit",
    "experiment.hosting": "Hosts",
    "studies.sweeping": "sweep",
    "studies.verdict": "compare",
    "parties.running": "vertical",
    "parties.predicting": "predict_vertical",
    "results.reporting": "frame plot report",
    "results.result": "Result",
    "settings.errors": "Diverged FedloomError Refused",
    "core.api": "Algorithm AsyncServer Batch Client Context Field Grad Hooks Inbox Message Network "
    "Output Part Server State Visit Weights Work register setting",
}
_HOME = {name: home for home, names in _HOMES.items() for name in names.split()}

if TYPE_CHECKING:
    from fedloom.core.api import *  # noqa: F403
    from fedloom.experiment.auditing import audit as audit
    from fedloom.experiment.hosting import Hosts as Hosts
    from fedloom.experiment.reproduce import reproduce as reproduce
    from fedloom.experiment.running import resume as resume
    from fedloom.experiment.running import run as run
    from fedloom.experiment.trained import load as load
    from fedloom.experiment.using import evaluate as evaluate
    from fedloom.experiment.using import export as export
    from fedloom.experiment.using import predict as predict
    from fedloom.parties.predicting import predict_vertical as predict_vertical
    from fedloom.parties.running import vertical as vertical
    from fedloom.results.reporting import frame as frame
    from fedloom.results.reporting import plot as plot
    from fedloom.results.reporting import report as report
    from fedloom.results.result import Result as Result
    from fedloom.settings.errors import Diverged as Diverged
    from fedloom.settings.errors import FedloomError as FedloomError
    from fedloom.studies.sweeping import sweep as sweep
    from fedloom.studies.verdict import compare as compare
else:
    __all__ = sorted(_HOME)


def __getattr__(name: str) -> Any:
    if name not in _HOME:
        raise AttributeError(f"module 'fedloom' has no attribute {name!r}")
    return getattr(importlib.import_module(f"fedloom.{_HOME[name]}"), name)


def __dir__() -> list[str]:
    return sorted(_HOME)
