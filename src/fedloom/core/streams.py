"""Random streams. Each is a function of (seed, round, client, purpose), so no draw depends on any other."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive(*key: int | str | None) -> int:
    """A 64-bit seed for `key`."""
    return int.from_bytes(hashlib.sha256("/".join(map(str, key)).encode()).digest()[:8], "little")


def stream(*key: int | str | None) -> np.random.Generator:
    return np.random.default_rng(derive(*key))


def secret(noise_seed: int | None, *key: int | str | None) -> np.random.Generator:
    """A stream for privacy, which no one can repeat unless the user has fixed `noise_seed`."""
    return np.random.Generator(np.random.SFC64(None if noise_seed is None else derive(noise_seed, *key)))


def some(pool: np.ndarray, share: float, *key: int | str | None) -> np.ndarray:
    """A fixed `share` of `pool`, rounded down."""
    return stream(*key).choice(pool, int(share * len(pool) + 1e-9), replace=False)


def _generators(device: torch.device | None) -> list[torch.Generator]:
    if device is not None and device.type == "cuda":
        return [torch.default_generator, torch.cuda.default_generators[device.index]]
    return [torch.default_generator]


@contextmanager
def restoring(device: torch.device | None = None) -> Iterator[None]:
    """Put the global generators of Python, NumPy and PyTorch back as they were."""
    python, numpy = random.getstate(), np.random.get_state()
    saved = [(generator, generator.get_state()) for generator in _generators(device)]
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        for generator, state in saved:
            generator.set_state(state)


def reseed(seed: int, device: torch.device | None = None) -> None:
    """Seed the global generators, which dropout, initialisers and users' code draw from."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    for generator in _generators(device):
        generator.manual_seed(seed)


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    with restoring(device):
        reseed(seed, device)
        yield
