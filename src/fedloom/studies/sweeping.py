"""Carry out a sweep, so that running it again does only what is left."""

import hashlib
import json
import os
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from fedloom.experiment.hosting import Hosts
from fedloom.experiment.request import Request
from fedloom.experiment.running import carry_out
from fedloom.results import files
from fedloom.results.collection import SWEEP
from fedloom.results.comparison import write_comparison
from fedloom.results.result import SUMMARY, Result
from fedloom.results.tables import printable
from fedloom.settings.errors import Diverged, Refused
from fedloom.studies.plan import Point, plan
from fedloom.studies.spreading import spread

Location = str | os.PathLike[str]
TUNED = (
    "lr",
    "batch_size",
    "epochs",
    "optimizer",
    "momentum",
    "weight_decay",
    "lr_schedule",
    "lr_decay",
    "finetune_epochs",
)


class Planned(NamedTuple):
    point: Point
    path: Path
    seconds: float  # a guess

    @property
    def status(self) -> str:
        return Result(self.path).status if (self.path / SUMMARY).exists() else "new"


def _say(text: str) -> None:
    print(printable(text), file=sys.stderr)


def _place(points: Sequence[Point], out: Path, pick: bool) -> list[Planned]:
    """Check every run. Its folder's name ends in a digest of its settings, data and code, so none is
    stale."""
    names = dict.fromkeys(name for point in points for name in point.settings)
    varied = [
        name for name in names if len({repr(p.settings[name]) for p in points if name in p.settings}) > 1
    ]
    existing = {path.name[-10:]: path for path in out.glob("*-*") if path.is_dir()}
    planned: dict[str, Planned] = {}
    for point in points:
        job, config, facts = Request.of(point.keywords()).prepare()
        if pick and job.private:
            raise Refused(
                "pick would choose by scores on private data, which ε does not cover. Leave it out."
            )
        if pick and job.data.val is None:
            raise Refused(
                "Settings are picked by validation score, and there is no validation data. Add --val 0.2."
            )
        identity = [config | {"data": None}, facts["data_fingerprint"], facts["code_fingerprint"]]
        digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:10]
        words = [point.variant, job.algorithm.name]
        words += [
            f"{name.removeprefix('set.')}={Path(str(config.get(name, point.settings[name]))).name}"
            for name in varied
            if name != "algorithm" and name in point.settings
        ]
        name = re.sub(r"[^\w.=]+", "-", "-".join(filter(None, words)), flags=re.ASCII)[:100].strip("-.")
        planned.setdefault(
            digest,
            Planned(point, existing.get(digest, out / f"{name}-{digest}"), job.seconds(job.run.rounds)),
        )
    return list(planned.values())


def sweep(
    study: Location | None = None,
    /,
    *,
    out: Location = "runs/sweep",
    pick: bool = False,
    shard: str | None = None,
    dry_run: bool = False,
    trust_code: bool = False,
    progress: bool = True,
    on_round: Callable[..., object] | None = None,
    **settings: Any,
) -> list[Result]:
    """Run every combination of the settings that are lists, and write a report on them.

    Args:
        study: A settings file in which lists are axes, with tables `[methods.NAME]` and `[variants.NAME]`.
        out: The folder of the runs. Finished ones found there are kept, and unfinished ones resumed.
        pick: Try each method's training settings on the first seed, and repeat those that do best on
            validation data over all seeds.
        shard: Such as "2/8": do only the second of every eight runs.
        dry_run: Print the runs and do none.
        settings: Those of `fedloom.run`, and `methods` and `variants`.
    """
    out, say = Path(out).expanduser(), _say if progress else lambda text: None
    match = re.fullmatch(r"(\d+)/(\d+)", shard or "1/1")
    if not match or not 1 <= int(match[1]) <= int(match[2]) or (pick and shard):
        raise Refused("shard is i/n with i from 1 to n, such as 2/8. It cannot be combined with pick.")
    everything = _place(plan(Path(study).expanduser() if study else None, settings, trust_code), out, pick)
    first_seed = everything[0].point.settings.get("seed")
    tried = [each for each in everything if each.point.settings.get("seed") == first_seed] if pick else []
    own = tried or everything[int(match[1]) - 1 :: int(match[2])]
    if dry_run:
        print("\n".join(f"{each.status:12}{printable(str(each.path))}" for each in own))
        return []

    def finish(runs: Sequence[Planned]) -> None:
        left = [each for each in runs if each.status not in ("done", "diverged")]
        hosts.expect(sum(each.seconds for each in left))
        fresh = [(Request.of(each.point.keywords()), each.path) for each in left if not each.path.exists()]
        if fresh and fresh[0][0].execution.cluster is not None:
            for number, path in enumerate(spread(hosts.cluster(fresh[0][0].execution), fresh), 1):
                say(f"Run {number} of {len(fresh)} is back: {path}")
            left = [each for each in left if each.status not in ("done", "diverged")]
        for number, each in enumerate(left, 1):
            say(f"Run {number} of {len(left)}; {len(runs) - len(left)} were finished before")
            try:
                carry_out(
                    Request.of(each.point.keywords()),
                    each.path,
                    resume=True,
                    hosts=hosts,
                    progress=progress,
                    on_round=on_round,
                )
            except Diverged as error:
                say(str(error))

    with Hosts() as hosts:
        if pick:
            _enter(out, tried, [])
            finish(tried)
            own = everything = _winners(tried, everything)
        _enter(out, everything, tried)
        finish(own)
    with filelock.FileLock(out / ".lock"), suppress(*[Refused] * bool(shard)):  # other shards may be starting
        write_comparison([out], out / "report.html")
    return [Result(each.path) for each in own]


def _winners(tried: Sequence[Planned], everything: Sequence[Planned]) -> list[Planned]:
    def key(point: Point, tuned: bool) -> str:
        kept = (pair for pair in point.settings.items() if pair[0] != "seed")
        return repr(
            [
                point.variant,
                sorted(
                    pair for pair in kept if tuned or not (pair[0] in TUNED or pair[0].startswith("set."))
                ),
            ]
        )

    def score(each: Planned) -> float:
        result = Result(each.path)
        return result.scores[result.headline or ""]["val_accuracy"] or 0 if result.status == "done" else -1

    rivals = defaultdict(list)
    for each in tried:
        rivals[key(each.point, False)].append(each)
    best = {key(max(each, key=score).point, True) for each in rivals.values()}
    return [each for each in everything if key(each.point, True) in best]


def _enter(out: Path, runs: Sequence[Planned], tried: Sequence[Planned]) -> None:
    """List the runs that are the sweep now, so that a report leaves out those of an earlier study."""
    listed = [{"folder": each.path.name, "variant": each.point.variant} for each in runs]
    content = {
        "format_version": files.FORMAT_VERSION,
        "runs": listed,
        "tried": [each.path.name for each in tried],
    }
    try:
        if (out / SUMMARY).exists() or ((out / "report.html").exists() and not (out / SWEEP).exists()):
            raise Refused(f"{out} holds something other than a sweep. Choose another folder with --out.")
        out.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(out / ".lock"):
            files.replace(out / SWEEP, json.dumps(content, indent=1).encode())
    except OSError as error:
        raise Refused(f"Cannot write to {out}: {error.strerror}. Choose another folder with --out.") from None
