"""What runs on a Dask worker. The scheduler imports this too, so torch is loaded only by the first task."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import distributed
import numpy as np

import fedloom
from fedloom.settings.errors import FedloomError

_PARCELS: dict[str, bytes] = {}
_TURN = threading.Lock()  # the threads of one worker would share its generators


class Parcel(distributed.WorkerPlugin):
    def __init__(self, key: str, content: bytes) -> None:
        self.key, self.content = key, content

    def setup(self, worker: Any) -> None:
        _PARCELS[self.key] = self.content

    def teardown(self, worker: Any) -> None:
        _PARCELS.pop(self.key, None)
        _site.cache_clear()


def array(key: str, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
    return np.frombuffer(_PARCELS[key], dtype).reshape(shape)


def alone(version: str, function: Callable[[bytes], bytes], content: bytes) -> bytes:
    import torch

    if version != fedloom.__version__:
        raise FedloomError(
            f"A worker has fedloom {fedloom.__version__}, not {version}. Install the same on all."
        )
    with _TURN:
        torch.set_num_threads(1)
        return function(content)


@functools.lru_cache(maxsize=2)
def _site(job: str) -> Any:
    import torch

    from fedloom.engine.shipping import unpack

    return unpack(_PARCELS[job])(torch.device("cpu"))


def work(job: str, task: bytes) -> bytes:
    from fedloom.engine.shipping import pack, unpack

    return pack(_site(job)(unpack(task)))
