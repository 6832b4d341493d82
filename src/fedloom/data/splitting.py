"""Turn samples into clients with training and test data, and record how."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fedloom.core.data import FederatedData, Shares
from fedloom.data import pfllib_splits
from fedloom.data.holdings import Holdings, Random
from fedloom.data.holdout import deal_test_set, hold_out
from fedloom.data.samples import Samples
from fedloom.data.schemes import SCHEMES, Request
from fedloom.settings.errors import Refused
from fedloom.settings.splitting import MAX_CLIENTS, SplitSettings

Dealt = tuple[Shares, Shares, dict[str, Any]]  # training rows, test rows, recipe


def split(samples: Samples, settings: SplitSettings) -> FederatedData:
    notes = list(samples.notes)
    if samples.owners is not None:
        train, test, recipe = _keep_clients(samples, samples.owners, settings, notes)
    elif settings.split == "pfllib-pat":
        train, test, recipe = _deal_as_pfllib(samples, settings, notes)
    else:
        train, test, recipe = _deal(samples, settings, notes)
    if recipe["pooled"] and samples.is_test.any():
        notes.append(
            "Training and test data were pooled and 25% per client held out, "
            "so scores are not comparable with those on the data's own test set."
        )
    if len(untrained := np.setdiff1d(np.arange(len(samples.classes)), samples.y[train.rows])):
        names = ", ".join(repr(samples.classes[label]) for label in untrained[:10])
        notes.append(f"Classes found only in test data ({len(untrained)}): {names}.")
    if unscored := np.count_nonzero(test.sizes == 0):
        notes.append(f"Clients with no test data, which train but are not scored: {unscored:,}.")
    return FederatedData(
        samples.x,
        samples.y,
        samples.classes,
        train,
        test,
        name=samples.name,
        client_names=samples.client_names,
        dealt=samples.owners is None,
        recipe=recipe,
        notes=tuple(notes),
    )


def refuse_contradictions(settings: SplitSettings, data: FederatedData) -> None:
    """Where the clients came with the data, a split setting that the user gave must already hold."""
    facts: Mapping[str, Any] = {**data.recipe, "clients": data.clients}
    for name in SplitSettings.model_fields:
        asked = getattr(settings, name)
        if name in ("data", "seed") or name not in settings.model_fields_set or asked is None:
            continue
        if name == "min_samples" and asked <= (data.train.sizes + data.test.sizes).min():
            continue
        if asked != facts.get(name):
            actual = f"with {name} = {facts[name]!r}" if name in facts else "in another way"
            raise Refused(
                f"{name} = {asked!r} cannot apply: the data is already divided among clients, {actual}. "
                f"Leave {name} out, or start from the undivided data."
            )


def _seed(settings: SplitSettings, default: int) -> int:
    return default if settings.split_seed is None else settings.split_seed


def _shares(owners: np.ndarray, is_test: np.ndarray, clients: int) -> tuple[Shares, Shares]:
    def grouped(rows: np.ndarray) -> Shares:
        offsets = np.concatenate([[0], np.cumsum(np.bincount(owners[rows], minlength=clients))])
        return Shares(rows[np.argsort(owners[rows], kind="stable")], offsets)

    return grouped(np.flatnonzero(~is_test)), grouped(np.flatnonzero(is_test))


def _request(
    labels: np.ndarray, classes: tuple[str, ...], settings: SplitSettings, seed: int, notes: list[str]
) -> Request:
    clients = settings.clients
    if clients > len(labels):
        raise Refused(f"{len(labels):,} samples cannot be dealt to {clients:,} clients. Lower clients.")
    minimum = settings.min_samples or max(1, min(10, len(labels) // clients // 2))
    if clients * minimum > len(labels):
        raise Refused(
            f"{clients:,} clients with {minimum:,} samples each need {clients * minimum:,}, but there are "
            f"{len(labels):,}. Lower clients, or min_samples to {len(labels) // clients}."
        )
    present, labels = np.unique(labels, return_inverse=True)
    return Request(labels, tuple(classes[i] for i in present), settings, minimum, Random(seed), notes)


def _recipe(settings: SplitSettings, own: tuple[str, ...], notes: list[str]) -> dict[str, Any]:
    """The scheme and its own settings. Those of other schemes are named if the user changed them."""
    for name in sorted({name for scheme in SCHEMES.values() for name in scheme.settings} - set(own)):
        if getattr(settings, name) != SplitSettings.model_fields[name].default:
            notes.append(f"{name} has no effect on the {settings.split} split.")
    return {name: getattr(settings, name) for name in ("split", "clients", *own)}


def _deal(samples: Samples, settings: SplitSettings, notes: list[str]) -> Dealt:
    scheme, seed = SCHEMES[settings.split], _seed(settings, settings.seed)
    is_test = np.zeros_like(samples.is_test) if settings.pooled else samples.is_test
    labels = samples.y[~is_test]
    request = _request(labels, samples.classes, settings, seed, notes)
    owners = np.empty(len(is_test), np.int64)
    owners[~is_test] = scheme.deal(request)
    if is_test.any():
        training = Holdings.of(owners[~is_test], labels, settings.clients)
        owners[is_test] = deal_test_set(training, samples.y[is_test], request.rng)
    else:
        is_test = hold_out(owners, request.rng)
    recipe = _recipe(settings, scheme.settings, notes)
    recipe |= {"min_samples": request.minimum, "pooled": settings.pooled, "split_seed": seed}
    return *_shares(owners, is_test, settings.clients), recipe


def _deal_as_pfllib(samples: Samples, settings: SplitSettings, notes: list[str]) -> Dealt:
    seed = _seed(settings, pfllib_splits.SEED)
    train, test = pfllib_splits.pat(_request(samples.y, samples.classes, settings, seed, notes))
    recipe = _recipe(settings, SCHEMES["pathological"].settings, notes)
    return train, test, recipe | {"pooled": True, "split_seed": seed}


def _keep_clients(samples: Samples, owners: np.ndarray, settings: SplitSettings, notes: list[str]) -> Dealt:
    """Keep the given clients, and the test data of those that have some."""
    clients, is_test = int(owners.max()) + 1, samples.is_test
    if clients > MAX_CLIENTS:
        raise Refused(f"The data has {clients:,} clients, and the limit is {MAX_CLIENTS:,}. Merge some.")
    recipe: dict[str, Any] = {"clients": clients, "pooled": settings.pooled}
    if settings.pooled or not is_test.any():
        recipe["split_seed"] = _seed(settings, settings.seed)
        is_test = hold_out(owners, Random(recipe["split_seed"]))
    elif (without := np.bincount(owners[is_test], minlength=clients)[owners] == 0).any():
        recipe["split_seed"] = _seed(settings, settings.seed)
        is_test = is_test | without & hold_out(owners, Random(recipe["split_seed"]))
        notes.append("Clients that came with no test data held out 25% of their samples.")
    return *_shares(owners, is_test, clients), recipe
