"""Partition samples into each client's training, validation and test data, and record the recipe."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from fedloom.config.splitting import MAX_CLIENTS, PARTITION_SETTINGS, SplitSettings
from fedloom.core.data import FederatedData, Partition
from fedloom.data.features import FORMAT as TABLE_FORMAT
from fedloom.data.partition import pfllib_splits
from fedloom.data.partition.counts import ClassCounts, Random, ranks
from fedloom.data.partition.holdout import SEPARATE, Draw, hold_out, partition_test_set
from fedloom.data.partition.schemes import SCHEMES, PartitionRequest, Scheme
from fedloom.data.samples import TEST, TRAIN, VAL, Samples
from fedloom.errors import Refused

# Each row's client (−1 if it is left out), each row's part, and the recipe: the settings that decided them.
Assignment = tuple[np.ndarray, np.ndarray, dict[str, Any]]


def split(
    samples: Samples, settings: SplitSettings, own: Scheme | None = None, draw: Draw = Draw.BY_NAME
) -> FederatedData:
    """Partition `samples` among clients by `settings.split` or the user's `own` scheme.

    Samples that come with their own clients keep them, unless `settings.redeal` is set.
    """
    if len(samples.classes) < 2 and samples.targets is None:
        raise Refused(f"The labels are only {list(samples.classes)}. Give data with at least two classes.")
    notes = list(samples.notes)
    names = samples.client_names
    val = None
    if settings.redeal:
        samples, names = replace(samples, owners=None), None
    if samples.owners is None:
        for name in ("first", "largest", "drop_below", "clients_per_site"):
            if getattr(settings, name):
                raise Refused(f"{name} is for data that comes with its own clients. Leave it out.")
    if samples.owners is None and settings.split in pfllib_splits.SPLITS:
        train, test, recipe = _partition_as_pfllib(samples, settings, notes)
    else:
        assign = functools.partial(_assign_by_scheme, own=own)
        if samples.owners is not None:
            assign = functools.partial(_keep_clients, draw=draw)
            owners, names = _choose_clients(samples.owners, names, settings, notes)
            samples = replace(samples, owners=owners, client_names=names)
        owners, parts, recipe = _assign_groups(samples, settings, notes, assign)
        clients = recipe["clients"]
        names = _within_sites(names, clients, settings.clients_per_site or 1)
        train, val, test = (
            _rows_by_client(owners, np.flatnonzero((parts == part) & (owners >= 0)), clients)
            for part in (TRAIN, VAL, TEST)
        )
    if not len(train.rows):
        raise Refused("The data has no training samples. Give its training part too.")
    if samples.owners is None and samples.groups is not None and settings.split in pfllib_splits.SPLITS:
        notes.append(f"The {settings.split} split does not keep groups whole, which can flatter the scores.")
    if recipe["pooled"] and samples.is_test.any():
        notes.append(
            "Training and test data were pooled and 25% per client held out, "
            "so scores are not comparable with those on the data's own test set."
        )
    if untested := np.count_nonzero(test.sizes == 0):
        notes.append(f"Clients with no test data, which train but are not evaluated: {untested:,}.")
    return FederatedData(
        samples.x,
        samples.y,
        samples.classes,
        train,
        test,
        val if val and len(val.rows) else None,
        groups=samples.groups,
        targets=samples.targets,
        name=samples.name,
        client_names=names,
        dealt=samples.owners is None,
        own_test_set=samples.owners is None and bool(samples.is_test.any()) and not recipe["pooled"],
        recipe=recipe | {"held_out": not samples.is_test[test.rows].all()},
        preprocessing=samples.preprocessing,
        notes=tuple(notes),
    )


def refuse_contradictions(settings: SplitSettings, data: FederatedData) -> None:
    """Refuse a partition setting that does not hold for data that came with its own clients."""
    actual_settings: Mapping[str, Any] = {
        "rotations": 1,
        "noise": 0,
        "redeal": False,
        **data.recipe,
        "clients": data.clients,
    }
    for name in PARTITION_SETTINGS:
        asked = getattr(settings, name)
        if name not in settings.model_fields_set or asked is None:
            continue
        if name == "min_samples" and asked <= (data.train.sizes + data.test.sizes).min():
            continue
        if asked != actual_settings.get(name):
            actual = (
                f"with {name} = {actual_settings[name]!r}" if name in actual_settings else "in another way"
            )
            raise Refused(
                f"{name} = {asked!r} cannot apply: the data is already divided among clients, {actual}. "
                f"Leave {name} out, or start from the undivided data (--redeal ignores the clients in files)."
            )


def _seed(settings: SplitSettings, default: int) -> int:
    return default if settings.split_seed is None else settings.split_seed


def _rows_by_client(owners: np.ndarray, rows: np.ndarray, clients: int) -> Partition:
    offsets = np.concatenate([[0], np.cumsum(np.bincount(owners[rows], minlength=clients))])
    return Partition(rows[np.argsort(owners[rows], kind="stable")], offsets)


def _parts(samples: Samples, pooled: bool) -> np.ndarray:
    """Each sample's part. Pooling makes all of them `TRAIN`."""
    return samples.parts * (not pooled)


def _assign_groups(
    samples: Samples, settings: SplitSettings, notes: list[str], assign: Callable[..., Assignment]
) -> Assignment:
    """Assign one sample of each group to a client and a part, and let the group's others follow it."""
    if samples.groups is None:
        return assign(samples, settings, notes)
    given = _parts(samples, settings.pooled)
    if crossing := len(np.intersect1d(samples.groups[given == TRAIN], samples.groups[given == TEST])):
        raise Refused(
            f"{crossing:,} groups, such as patients, have samples in both the given training and test "
            "data, which would flatter the scores. Add --pooled to split anew, or --group-by none to keep "
            "this split."
        )
    sites = np.zeros_like(given) if samples.owners is None else samples.owners + 1
    _, first_rows, group_of_row = np.unique(
        (samples.groups * (sites.max() + 1) + sites) * 3 + given, return_index=True, return_inverse=True
    )
    notes.append(
        f"The {len(np.unique(samples.groups)):,} groups were kept whole, so shares and minimum sizes count "
        "groups."
    )
    owners, parts, recipe = assign(samples.subset(first_rows), settings, notes)
    owners, parts = owners[group_of_row], parts[group_of_row]
    # A group that two clients share must not be held out by one and trained on by the other.
    if samples.preprocessing.get("format") == TABLE_FORMAT:
        # It goes as at its first client. Where each site numbers its patients from 1, most groups are shared,
        # and hardly any is held out by all.
        drawn = np.flatnonzero((given == TRAIN) & (owners >= 0))
        _, first, group = np.unique(samples.groups[drawn], return_index=True, return_inverse=True)
        parts[drawn] = parts[drawn[first]][group]
    parts[(given == TRAIN) & np.isin(samples.groups, samples.groups[parts == TRAIN])] = TRAIN
    return owners, parts, recipe


def _request(
    labels: np.ndarray, classes: tuple[str, ...], settings: SplitSettings, seed: int, notes: list[str]
) -> PartitionRequest:
    """Build a scheme's input from the classes that are present. Too many clients are refused."""
    clients = settings.clients
    if clients > len(labels):
        raise Refused(
            f"{len(labels):,} samples cannot be partitioned among {clients:,} clients. Lower clients."
        )
    minimum = settings.min_samples or max(1, min(10, len(labels) // clients // 2))
    if clients * minimum > len(labels):
        raise Refused(
            f"{clients:,} clients with {minimum:,} samples each need {clients * minimum:,}, but there are "
            f"{len(labels):,}. Lower clients, or min_samples to {len(labels) // clients}."
        )
    present, labels = np.unique(labels, return_inverse=True)
    return PartitionRequest(
        labels, tuple(classes[i] for i in present), settings, minimum, Random(seed), notes
    )


def _recipe(settings: SplitSettings, scheme_settings: tuple[str, ...], notes: list[str]) -> dict[str, Any]:
    """The scheme's name and the settings that it reads. A changed setting of another scheme gets a note."""
    for name in sorted(
        {name for scheme in SCHEMES.values() for name in scheme.settings} - set(scheme_settings)
    ):
        if getattr(settings, name) != SplitSettings.model_fields[name].default:
            notes.append(f"{name} has no effect on the {settings.split} split.")
    return {name: getattr(settings, name) for name in ("split", "clients", *scheme_settings)}


def _assign_by_scheme(
    samples: Samples, settings: SplitSettings, notes: list[str], own: Scheme | None
) -> Assignment:
    """Partition the training samples by the scheme, and then give each client its test samples."""
    scheme = own or SCHEMES[settings.split]
    seed = _seed(settings, settings.seed)
    parts = _parts(samples, settings.pooled)
    labels = samples.y[parts == TRAIN]
    request = _request(labels, samples.classes, settings, seed, notes)
    if own and samples.targets is not None and len(samples.classes) == 1:  # there are no strata to go by
        request = replace(request, labels=samples.targets[parts == TRAIN])
    owners = np.empty(len(parts), np.int64)
    owners[parts == TRAIN] = scheme.assign(request)
    if TEST not in parts:
        parts = TEST * hold_out(owners, request.rng)
    else:
        training = ClassCounts.of(owners[parts == TRAIN], labels, settings.clients)
        for rows in filter(np.any, (parts == TEST, parts == VAL)):
            owners[rows] = partition_test_set(training, samples.y[rows], request.rng)
    recipe = _recipe(settings, scheme.settings, notes)
    recipe |= {"min_samples": request.minimum, "pooled": settings.pooled, "split_seed": seed}
    return owners, parts, recipe


def _partition_as_pfllib(
    samples: Samples, settings: SplitSettings, notes: list[str]
) -> tuple[Partition, Partition, dict[str, Any]]:
    if settings.group_by:
        raise Refused(f"The {settings.split} split cannot keep groups whole. Choose another split.")
    seed = _seed(settings, pfllib_splits.SEED)
    scheme, scheme_settings = pfllib_splits.SPLITS[settings.split]
    train, test = scheme(_request(samples.y, samples.classes, settings, seed, notes))
    return train, test, _recipe(settings, scheme_settings, notes) | {"pooled": True, "split_seed": seed}


def _choose_clients(
    owners: np.ndarray, names: tuple[str, ...] | None, settings: SplitSettings, notes: list[str]
) -> tuple[np.ndarray, tuple[str, ...] | None]:
    """Apply `first`, `largest` and `drop_below`. Returns each row's new client, or −1, and their names."""
    sizes = np.bincount(owners)
    if (settings.first or 0) > len(sizes):
        raise Refused(
            f"{settings.first} clients are asked for, and the data has {len(sizes)}. Ask for fewer."
        )
    if not settings.largest and not settings.drop_below and settings.first in (None, len(sizes)):
        return owners, names
    kept = np.sort(np.argsort(-sizes[: settings.first], kind="stable")[: settings.largest])
    kept = kept[sizes[kept] >= (settings.drop_below or 0)]
    if not len(kept):
        raise Refused(
            f"No client has {settings.drop_below:,} samples; the largest has {sizes.max():,}. Lower "
            "drop_below."
        )
    notes.append(
        f"Left out {len(sizes) - len(kept):,} clients with {sizes.sum() - sizes[kept].sum():,} samples."
    )
    numbers = np.full(len(sizes), -1)
    numbers[kept] = np.arange(len(kept))
    return numbers[owners], tuple(names[client] if names else str(client) for client in kept)


def _within_sites(sites: tuple[str, ...] | None, clients: int, per_site: int) -> tuple[str, ...] | None:
    """The clients' names, where each of these sites is divided into so many."""
    if per_site == 1:
        return sites
    return tuple(
        f"{site}-{number}" for site in sites or range(clients // per_site) for number in range(per_site)
    )


def _keep_clients(samples: Samples, settings: SplitSettings, notes: list[str], draw: Draw) -> Assignment:
    """Keep the clients that came with the data. Those with no test data hold some out."""
    assert samples.owners is not None
    used = samples.owners >= 0
    owners = samples.owners[used]
    parts = _parts(samples, settings.pooled)
    per_site = settings.clients_per_site or 1
    clients = (int(owners.max()) + 1) * per_site
    seed = _seed(settings, settings.seed)
    if clients > MAX_CLIENTS:
        raise Refused(f"The data has {clients:,} clients, and the limit is {MAX_CLIENTS:,}. Merge some.")
    recipe = settings.model_dump(
        include={"pooled", "first", "largest", "drop_below", "clients_per_site"}, exclude_none=True
    )
    # Per row: whether its client has any training data, and any test data.
    has_train = np.isin(owners, owners[parts[used] == TRAIN])
    has_test = np.isin(owners, owners[parts[used] == TEST])
    if per_site > 1:
        owners = owners * per_site + ranks(owners * 3 + parts[used], Random([seed, 4])) % per_site
    # If some clients are only for testing, they are the test set, and no other client holds samples out.
    holds_out = has_train.all() and not has_test.all()
    if per_site > 1 or holds_out:
        recipe["split_seed"] = seed
    if draw is not Draw.JOINT:
        recipe[SEPARATE] = draw.value
    if holds_out:
        candidates = ~has_test & (parts[used] == TRAIN)
        names = _within_sites(samples.client_names, clients, per_site)
        held_out = hold_out(owners[candidates], Random(seed), draw, names)
        parts[np.flatnonzero(used)[candidates]] = TEST * held_out
        if has_test.any():
            notes.append("Clients that came with no test data held out 25% of their samples.")
    all_owners = np.full(len(used), -1)
    all_owners[used] = owners
    return all_owners, parts, {"clients": clients, **recipe}
