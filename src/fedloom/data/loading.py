"""Load the data that the user names or passes in, and partition it among clients."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedloom.config.names import choose
from fedloom.config.reading import ReadSettings
from fedloom.config.splitting import SplitSettings
from fedloom.core.data import FederatedData
from fedloom.data import dict_rows, saved
from fedloom.data.catalogue.datasets import ENTRIES, catalogue_name, read_entry
from fedloom.data.features import detection, holds_frames, labelled_images
from fedloom.data.groups import Grouped
from fedloom.data.labels import UNCERTAIN_LABELS, check_labels
from fedloom.data.mask_arrays import with_masks
from fedloom.data.objects import read_objects
from fedloom.data.partition.holdout import Draw
from fedloom.data.partition.schemes import Scheme
from fedloom.data.partition.splitting import refuse_contradictions, split
from fedloom.data.quality import quality_notes
from fedloom.data.readers import read_path
from fedloom.data.readers.patients import without_file_names
from fedloom.data.samples import Samples
from fedloom.data.spellings import merge_spellings
from fedloom.data.text import finding as text
from fedloom.data.transforms import resized, shifted
from fedloom.data.unused_settings import unused_settings
from fedloom.errors import Refused


def load(settings: SplitSettings, given: Any = None) -> FederatedData:
    """Read `settings.data`, or the Python objects in `given`, and partition it unless it has clients."""
    return partition_data(read(settings, given), settings)


def partition_data(
    found: Samples | FederatedData,
    settings: SplitSettings,
    own: Scheme | None = None,
    draw: Draw = Draw.BY_NAME,
) -> FederatedData:
    """Partition what `read` returned among clients, by the user's `own` scheme if there is one."""
    data = found
    if isinstance(data, Samples):
        data = split(replace(data, notes=(*data.notes, *skipped_note(data))), settings, own, draw)
        warnings = quality_notes(data, data.train.rows, data.test.rows)
        notes = without_file_names(data.notes) if "scans" in data.preprocessing else data.notes
        data = shifted(replace(data, notes=(*notes, *warnings)), settings)
    if not data.dealt:
        refuse_contradictions(settings, data)
    return data


def skipped_note(data: Samples | FederatedData) -> list[str]:
    """A note on the files that could not be used, in a list that is empty if there are none."""
    skipped = data.skipped if isinstance(data, Samples) else ()
    if not skipped:
        return []
    more = "; `fedloom inspect` lists all" if len(skipped) > 3 else ""
    return [f"Skipped ({len(skipped):,}): {'; '.join(skipped[:3])}{more}."]


def read(
    settings: ReadSettings,
    given: Any = None,
    defaults: Mapping[str, Any] | None = None,
    *,
    has_classes: bool = True,
) -> Samples | FederatedData:
    """Read the data without partitioning it. Only a saved split comes back as `FederatedData`.

    `defaults` fill in for settings that the user did not give, and cause no note if they go unused.
    """
    if settings.group_by == "none":
        ungrouped = settings.model_copy(update={"group_by": ""})  # with None, a table would look for groups
        return replace(read(ungrouped, given, defaults, has_classes=has_classes), groups=None)
    asked = settings
    settings = asked.model_copy(
        update={k: v for k, v in (defaults or {}).items() if getattr(asked, k) is None}
    )
    try:
        found = _read(settings, has_classes) if given is None else _read_given(given, settings, has_classes)
    except OSError as error:
        cause = f"{error.filename or settings.data}: {error.strerror or error}"
        raise Refused(f"Cannot load {cause}. Check permissions, and free space for the cache.") from None
    from_catalogue = given is None and catalogue_name(settings.data) is not None
    if isinstance(found, Samples) and not from_catalogue:
        found = merge_spellings(found, settings)
        task = settings.task or found.preprocessing.get("task")
        if not task and found.preprocessing.get("format") in UNCERTAIN_LABELS:
            check_labels(found)
    if isinstance(found, Samples) and _has_mask_arrays(found, settings, has_classes):
        found = with_masks(found, settings)
    from_files = given is None and not from_catalogue and isinstance(found, Samples)
    notes = (*found.notes, *unused_settings(asked, found, from_files))
    return resized(replace(found, notes=notes), settings)


def _has_mask_arrays(found: Samples, settings: ReadSettings, has_classes: bool) -> bool:
    """Whether the targets are masks that no reader has taken as such yet."""
    if "masks" in found.preprocessing:
        return False
    like_masks = has_classes and found.targets is not None and found.targets.ndim > 2
    if like_masks and settings.task not in (None, "segmentation"):
        raise Refused(
            f"Each label of {found.name} is an array, as a mask is. Give one class per sample, or set the "
            "task to segmentation."
        )
    return like_masks or settings.task == "segmentation"


def _read_given(given: Any, settings: ReadSettings, has_classes: bool) -> Samples:
    """Read Python objects: DataFrames as a table of features, and anything else as arrays."""
    data, grouped = (given.data, given) if isinstance(given, Grouped) else (given, None)
    if grouped and settings.group_by is not None:
        raise Refused("groups and group_by both say which samples belong together. Leave one out.")
    data = dict_rows.without_dict_rows(data, settings)
    if not holds_frames(data):
        samples = read_objects(data, has_classes)
        if settings.label_column and dict_rows.holds_pairs(data):
            samples = replace(samples, preprocessing=samples.preprocessing | {"format": dict_rows.FORMAT})
        return replace(samples, groups=grouped.numbers(len(samples.y))) if grouped else samples
    from fedloom.data.features.reading import read_features  # imports Arrow
    from fedloom.data.features.sources import from_objects

    sources, settings = from_objects(data, settings)
    groups = grouped.numbers(sum(len(source.table) for source in sources)) if grouped else None
    if text.is_text(sources[0].table.names, settings):
        from fedloom.data.text.reading import read_texts

        return read_texts(sources, settings, has_classes, groups)
    return read_features(sources, settings, has_classes, groups)


def _read(settings: ReadSettings, has_classes: bool) -> Samples | FederatedData:
    """Read `settings.data`: a saved split, the user's files, or a data set of the catalogue."""
    source = settings.data
    try:
        path = Path(source).expanduser()
        exists = bool(source) and path.exists()
    except (RuntimeError, OSError):  # an unknown ~user, or a name too long
        exists = False
    if exists and not catalogue_name(source):
        path = path.absolute().parent if path.name == saved.MANIFEST else path.absolute()
        if (path / saved.MANIFEST).exists():
            stored = saved.read_split(path)
            text.check_tokenizer(stored.preprocessing, settings)
            return stored
        return replace(
            read_path(path, settings, has_classes, [text, detection, labelled_images]),
            name=path.resolve().name,
        )
    try:
        name = choose("data set", source, ENTRIES)
    except Refused as unknown:
        raise Refused(f"There is no such file or folder. {unknown}") from None
    samples = read_entry(name, settings)
    # The name wins, so that a settings file means the same in every working directory.
    note = f"{source} is taken from the catalogue. Write ./{source} for the folder of that name."
    return replace(samples, notes=(*samples.notes, note)) if exists else samples
