"""Set aside what training must not see: validation samples, and whole clients."""

from dataclasses import replace

import numpy as np

from fedloom.core.data import FederatedData, Shares
from fedloom.data.holdings import Random, ranks
from fedloom.settings.errors import Refused


def reserve(data: FederatedData, val: float, new_clients: float, seed: int) -> FederatedData:
    if val:
        data = _with_validation(data, val, Random([seed, 1]))
    if new_clients:
        able = np.flatnonzero(data.train.sizes)
        count = max(1, round(new_clients * len(able)))
        if count >= len(able):
            raise Refused(
                f"new_clients = {new_clients} leaves none of {len(able)} clients to train. Lower it."
            )
        data = replace(data, new=np.sort(Random([seed, 2]).permutation(able)[:count]))
    return data


def _with_validation(data: FederatedData, share: float, rng: Random) -> FederatedData:
    """Each client gives the nearest whole number of samples, but keeps at least one to train on."""
    if data.val is not None:
        raise Refused("The data has validation samples of its own. Leave val out.")
    sizes = data.train.sizes
    given = np.minimum(np.round(share * sizes).astype(np.int64), np.maximum(sizes - 1, 0))
    if not given.any():
        raise Refused(f"val = {share} holds out no sample of any client. Raise it.")
    owners = np.repeat(np.arange(data.clients), sizes)
    held = ranks(owners, rng) < given[owners]
    offsets = np.concatenate([[0], np.cumsum(given)])
    train = Shares(data.train.rows[~held], data.train.offsets - offsets)
    return replace(data, train=train, val=Shares(data.train.rows[held], offsets))
