"""Give each run of a sweep its folder: the one that already holds the same run, or a new one."""

import itertools
import json
import re
import uuid
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from fedloom import files
from fedloom.config.references import ANY_CODE, CODE_SETTINGS, entries, short
from fedloom.config.shared import without_paths
from fedloom.data.partition.holdout import Draw, draw_of
from fedloom.errors import Refused
from fedloom.experiment.digests.reach import digest
from fedloom.experiment.identity import runs
from fedloom.experiment.identity.runs import Stored
from fedloom.experiment.request import RunRequest
from fedloom.experiment.running import stored_run
from fedloom.store.result import PRIVATE, SUMMARY, Result
from fedloom.store.summary import Summary
from fedloom.studies.plan import Point, label

ADOPTED = "adopted.json"  # in a finished run of the first release: the identity that a sweep took it for
_KEPT_WHEN_OLD = ("dp_unit", "stop_on_test")  # a run of the first release had no choice in these


class Planned(NamedTuple):
    """A run of a sweep, with the folder that holds it or will."""

    point: Point
    path: Path
    seconds: float  # an estimate of its duration
    identity: Mapping[str, Any]
    occasion: str  # see `runs.identify`
    older: bool = False  # another release of fedloom made it
    holdout: Draw = Draw.BY_NAME  # see `RunRequest`

    @property
    def status(self) -> str:
        return Result(self.path).status if (self.path / SUMMARY).exists() else "new"

    def request(self) -> RunRequest:
        request = RunRequest.of(self.point.keywords())
        request.occasion = self.occasion
        request.holdout = self.holdout
        return request


class _Folders:
    """The runs that `out` already holds. They are recognised by their content, not by their names."""

    def __init__(self, out: Path) -> None:
        self.names: set[str] = set()
        self.shared_only: set[str] = set()
        self.holdout = Draw.BY_NAME  # as one of the runs has, so that all of the sweep's share their split
        self._alike: dict[str, list[tuple[Path, Stored]]] = defaultdict(list)
        for path in sorted(out.glob("*/")):
            if inner := next((each for each in (path, path / PRIVATE) if (each / SUMMARY).exists()), None):
                self.names.add(path.name)
                with suppress(Refused):  # a damaged run is left as it is
                    stored = stored_run(Result(inner))
                    if stored.summary.published:
                        self.shared_only.add(path.name)
                    elif "method" not in stored.config:
                        if self.holdout is Draw.BY_NAME:
                            self.holdout = draw_of(stored.summary.split)
                        self._alike[_match_key(stored.settings, stored.summary)].append((path, stored))

    def find(self, request: RunRequest) -> tuple[Path, Stored] | None:
        """The stored run that has the request's settings, data and code, if there is one."""
        job, config, summary = request.prepare()
        for path, stored in self._alike[_match_key(config, summary)]:
            changed = set(runs.setting_changes(stored.settings, config, job.algorithm))
            if not stored.identity or "began" in stored.identity:
                changed -= {name for name in _KEPT_WHEN_OLD if not config.get(name)}
            if changed or runs.data_changes(stored, summary):
                continue
            before = stored.identity or _adopted(path)
            same_code = (
                runs.is_current(before, summary.identity) if before else not request.code_changes(stored)
            )
            if same_code:
                return path, stored
        return None


def _match_key(config: Mapping[str, Any], summary: Summary) -> str:
    """A cheap key that two runs must share before they are compared in full."""
    settings = {
        name: value for name, value in runs.run_settings(config).items() if name not in _KEPT_WHEN_OLD
    }
    names = [short(each) for name in CODE_SETTINGS for each in entries(name, config.get(name, ""))]
    return json.dumps([settings, names, summary.data_fingerprint], sort_keys=True, default=str)


def _adopted(path: Path) -> dict[str, Any]:
    file = (path / PRIVATE if (path / PRIVATE).is_dir() else path) / ADOPTED
    with files.reading(file):
        return json.loads(file.read_bytes()) if file.exists() else {}


def adopt(planned: Planned) -> None:
    """Record the current identity for a finished run that has none, so that the next edit is noticed."""
    whole = Result(planned.path).whole
    if not whole.metadata.identity and not _adopted(planned.path):
        with files.writing(whole.path):
            files.replace(whole.path / ADOPTED, json.dumps(planned.identity, indent=1).encode())


def place(points: Sequence[Point], out: Path, pick: bool) -> list[Planned]:
    """Check every run, and find its folder. Points that are the same run count once."""
    names = dict.fromkeys(name for point in points for name in point.settings if name != "algorithm")
    varied = [
        name for name in names if len({label(p.settings[name]) for p in points if name in p.settings}) > 1
    ]
    folders, call = _Folders(out), uuid.uuid4().hex
    planned: dict[str, tuple[Planned, Path | None]] = {}
    for point in points:
        request = RunRequest.of(point.keywords())
        request.occasion = call + label([point.settings.get(name) for name in ANY_CODE])
        request.holdout = folders.holdout
        job, config, summary = request.prepare()
        if pick and job.private:
            raise Refused(
                "pick would choose by scores on private data, which ε does not cover. Leave it out."
            )
        if pick and job.data.val is None:
            raise Refused(
                "Settings are picked by validation score, and there is no validation data. Add --val 0.2."
            )
        identity = summary.identity
        digests = [identity[name] for name in ("groups", "speeds", *runs.CODE)]
        key = digest(
            _match_key(config, summary), sorted(runs.all_settings(config, job.algorithm).items()), digests
        )
        # A private run's name is shared, so it comes from what was asked for and from nothing that was read.
        asked = without_paths(request.run.model_dump(exclude_none=True))
        ending = digest(json.dumps(asked, sort_keys=True, default=str)) if job.private else key
        stem = _folder_stem(point, job.algorithm.name, varied, asked)
        new = Planned(
            point, out / f"{stem}-{ending[:10]}", job.seconds(job.run.rounds), identity, request.occasion
        )._replace(holdout=folders.holdout)
        existing = None
        if found := folders.find(request):
            existing, stored = found
            new = new._replace(older=stored.identity.get("framework") != identity["framework"])
        planned.setdefault(key, (new, existing))
    return _assign_folders(list(planned.values()), folders)


def _folder_stem(point: Point, method: str, varied: Sequence[str], asked: Mapping[str, Any]) -> str:
    """The readable part of a folder's name: the variant, the method, and the settings that vary."""
    words = [point.variant, method] if point.variant else [method]
    for name in varied:
        if name in point.settings:
            value = Path(str(asked.get(name, point.settings[name]))).name
            words.append(f"{name.removeprefix('set.')}={value}")
    return re.sub(r"[^\w.=]+", "-", "-".join(words), flags=re.ASCII)[:100].strip("-.")


def _assign_folders(planned: Sequence[tuple[Planned, Path | None]], folders: _Folders) -> list[Planned]:
    """Give each run its existing folder or a free name. A folder that several runs match goes to none."""
    claims = Counter(found for _, found in planned)
    taken = set(folders.names)
    settled = []
    for new, found in planned:
        if found and claims[found] == 1:
            settled.append(new._replace(path=found))
            continue
        for number in itertools.count(1):
            name = new.path.name if number == 1 else f"{new.path.name}-{number}"
            if name in folders.shared_only:
                raise Refused(
                    f"{new.path.with_name(name)} lacks its private/ folder, so the sweep cannot tell "
                    "whether it has been run, and running it again would spend more privacy. Put private/ "
                    "back, or choose another folder with --out."
                )
            if name not in taken:
                break
        taken.add(name)
        settled.append(new._replace(path=new.path.with_name(name), older=False))
    return settled
