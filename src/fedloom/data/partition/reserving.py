"""Hold data out of training: validation samples, new clients, and what a few-shot run does not use."""

from dataclasses import replace

import numpy as np

from fedloom.config.run import RunSettings
from fedloom.core.data import FederatedData, Partition
from fedloom.data.partition.counts import Random
from fedloom.data.partition.holdout import SEPARATE, Draw, drawn_ranks
from fedloom.data.partition.unseen import hold_out_sites
from fedloom.errors import Refused

PATIENCE_VAL = 0.1  # the validation fraction of a run that stops early and has no validation data
THRESHOLD_VAL = 0.2  # and of one that chooses a threshold


def reserve(data: FederatedData, run: RunSettings) -> FederatedData:
    """Apply `hold_out`, `per_class`, `val`, `patience`, `new_clients` and `new_from` to partitioned data."""
    seed = run.seed if run.split_seed is None else run.split_seed
    new_clients = run.new_clients
    if run.hold_out is not None:
        if new_clients or run.new_from:
            raise Refused("hold_out names the new clients. Leave out new_clients and new_from.")
        data = hold_out_sites(data, run.hold_out)
    if run.per_class:
        data = _few_shot(data, run.per_class)
    share = run.val
    if not share and data.val is None and (run.threshold_rule or (run.patience and not run.stop_on_test)):
        setting, share = ("threshold", THRESHOLD_VAL) if run.threshold_rule else ("patience", PATIENCE_VAL)
        note = f"{setting} needs validation data, so {share:.0%} of the training data is held out."
        data = replace(data, notes=(*data.notes, note))
    if share:
        # Under DP-SGD, one sample's label must not decide whether others are trained on.
        data = _with_validation(data, share, Random([seed, 1]), None if run.per_sample else _outcomes(data))
    if run.stop_on_test and not run.patience:
        raise Refused("stop_on_test says what patience watches. Give patience too, or leave it out.")
    if run.new_from:
        if new_clients or run.new_from >= data.clients:
            raise Refused(f"new_from must be below the {data.clients} clients, and excludes new_clients.")
        data = replace(data, new=np.arange(run.new_from, data.clients))
    if new_clients:
        trainable = np.flatnonzero(data.train.sizes)
        count = max(1, round(new_clients * len(trainable)))
        if count >= len(trainable):
            raise Refused(
                f"new_clients = {new_clients} leaves none of {len(trainable)} clients to train. Lower it."
            )
        data = replace(data, new=np.sort(Random([seed, 2]).permutation(trainable)[:count]))
    return data


def _few_shot(data: FederatedData, count: int) -> FederatedData:
    """Each client keeps its first `count` training samples of each class."""
    owners = np.repeat(np.arange(data.clients), data.train.sizes)
    cells = owners * len(data.classes) + data.y[data.train.rows]
    order = np.argsort(cells, kind="stable")
    kept = np.sort(order[np.arange(len(cells)) - np.searchsorted(cells[order], cells[order]) < count])
    return replace(
        data,
        train=Partition(data.train.rows[kept], np.searchsorted(owners[kept], np.arange(data.clients + 1))),
    )


def _outcomes(data: FederatedData) -> np.ndarray | None:
    """The columns by which validation samples are stratified: a table's class, the labels, or the event."""
    task = data.preprocessing.get("task", "classification")
    if task == "classification":
        return data.y[:, None] if data.preprocessing.get("format") == "table" else None
    return {"multilabel": data.labels, "survival": data.labels[..., 1:]}.get(task)


def _evenly(owners: np.ndarray, rank: np.ndarray, outcomes: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Mark `wanted[owner]` samples of each owner, at even steps through its samples in order of outcome.

    `owners` is sorted, and `rank` shuffles the samples of each.
    """
    order = np.lexsort((rank, *outcomes.T, owners))
    first, sizes, count = np.searchsorted(owners, owners), np.bincount(owners)[owners], wanted[owners]
    marked = np.empty(len(owners), bool)
    marked[order] = ((np.arange(len(owners)) - first) * count + rank[first]) % sizes < count
    return marked


def _with_validation(
    data: FederatedData, share: float, rng: Random, outcomes: np.ndarray | None = None
) -> FederatedData:
    """Hold out `share` of each client's training samples, or of its groups, for validation.

    The number is rounded to the nearest, but a client keeps at least one to train on.
    """
    if data.val is not None:
        raise Refused("The data has validation samples of its own. Leave val out.")
    owners = np.repeat(np.arange(data.clients), data.train.sizes)
    groups = np.arange(len(owners)) if data.groups is None else data.groups[data.train.rows]
    _, first_rows, group_of_row = np.unique(groups, return_index=True, return_inverse=True)
    sizes = np.bincount(owners[first_rows], minlength=data.clients)
    val_sizes = np.minimum(np.round(share * sizes).astype(np.int64), np.maximum(sizes - 1, 0))
    if not val_sizes.any():
        raise Refused(f"A validation share of {share} holds out no sample of any client. Raise val.")
    rank = drawn_ranks(owners[first_rows], rng, Draw(data.recipe.get(SEPARATE, False)), data.client_names)
    is_val = (rank < val_sizes[owners[first_rows]])[group_of_row]
    if outcomes is not None and data.groups is None:
        is_val = _evenly(owners, rank, outcomes[data.train.rows], val_sizes)
    return replace(data, train=data.train.where(~is_val), val=data.train.where(is_val))
