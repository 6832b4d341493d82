"""Many runs, gathered into arms: the runs that differ only in their seed."""

import functools
import json
import math
import os
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fedloom.results import files
from fedloom.results.result import COSTS, SUMMARY, Result
from fedloom.settings.errors import Refused
from fedloom.settings.references import short

SWEEP = "sweep.json"
MAX_DEPTH = 4
_NO_DIFFERENCE = ("seed", "split_seed", "eval_every", "finetune_every")
Source = str | os.PathLike[str] | Result


def find_runs(sources: Iterable[Source], private: bool = False) -> list[tuple[Result, str]]:
    """The runs in run folders, sweeps and folders of those, each with the name of its variant.

    Of a private run it is the part that may be shared, or with `private` all of it.
    """
    found: dict[Path, str] = {}
    for source in sources:
        path = source.path if isinstance(source, Result) else Path(source).expanduser()
        if not (inside := dict(_search(path, MAX_DEPTH))):
            raise Refused(f"There is no run in {path}. Give the folder that a run or a sweep wrote.")
        seen = {each.resolve() for each in found}
        found |= {each: variant for each, variant in inside.items() if each.resolve() not in seen}
    if not found:
        raise Refused("Give at least one run or sweep.")
    return [(Result(path).whole if private else Result(path), variant) for path, variant in found.items()]


def _search(path: Path, depth: int) -> Iterator[tuple[Path, str]]:
    if (path / SUMMARY).is_file():
        yield path, ""
    elif (path / SWEEP).is_file():
        with files.reading(path / SWEEP):
            listed = [
                (path / Path(each["folder"]).name, str(each["variant"]))
                for each in files.read_versioned(path / SWEEP)["runs"]
            ]
        yield from ((folder, variant) for folder, variant in listed if (folder / SUMMARY).is_file())
    elif depth and path.is_dir():
        for folder in sorted(filter(Path.is_dir, path.iterdir())):
            yield from _search(folder, depth - 1)


def flat_settings(run: Result) -> dict[str, Any]:
    own = {f"set.{name}": value for name, value in run.config.get("set", {}).items()}
    own |= {name: short(run.config[name]) for name in ("algorithm", "model") if name in run.config}
    return {"algorithm" if k == "method" else k: v for k, v in run.config.items() if k != "set"} | own


@dataclass(eq=False)
class Arm:
    """One scored model of some runs. `runs` are those that finished; the others only count as
    `unfinished`."""

    settings: dict[str, Any]  # those that tell it from the other arms
    scored: str
    runs: list[Result]
    unfinished: list[Result]
    label: str = ""

    def values(self, column: str) -> list[float]:
        return [
            value for run in self.runs if (value := run.scores.get(self.scored, {}).get(column)) is not None
        ]

    def mean(self, column: str) -> float | None:
        return statistics.fmean(values) if (values := self.values(column)) else None

    def deviation(self, column: str) -> float | None:
        return statistics.stdev(values) if len(values := self.values(column)) > 1 else None

    @property
    def test_data(self) -> frozenset[str]:
        return frozenset(run.summary.get("test_fingerprint", "") for run in self.runs)

    def series(self, column: str) -> dict[str, np.ndarray]:
        """The `round`, its costs, and the `mean` and `deviation` of `column`, where every seed has it."""
        runs = self.runs or self.unfinished[:1]
        curves = [dict(run.curve(column, self.scored)) for run in runs]
        rounds = sorted(set.intersection(*map(set, curves)))
        values = np.array([[curve[round] for round in rounds] for curve in curves])
        costs = {
            name: np.mean([[run.costs[round][name] for round in rounds] for run in runs], axis=0)
            for name in COSTS
        }
        spread = values.std(0, ddof=1) if len(runs) > 1 else np.zeros(len(rounds))
        return {"round": np.array(rounds), **costs, "mean": values.mean(0), "deviation": spread}

    @functools.cached_property
    def accuracies(self) -> dict[str, np.ndarray]:
        return self.series("test_accuracy")


def gather(found: Sequence[tuple[Result, str]]) -> list[Arm]:
    groups: dict[str, list[Result]] = defaultdict(list)
    described = {}
    for run, variant in found:
        settings = {name: value for name, value in flat_settings(run).items() if name not in _NO_DIFFERENCE}
        settings |= {
            "data": run.summary.get("data"),
            "source": settings.get("data"),
            "code": run.summary.get("code_fingerprint", "")[:6],
        }
        settings |= {"variant": variant} if variant else {}
        key = json.dumps(settings, sort_keys=True, default=str)
        repeats = any(
            (each.config.get("seed"), each.summary.get("data_fingerprint"), each.status)
            == (run.config.get("seed"), run.summary.get("data_fingerprint"), run.status)
            for each in groups[key]
        )
        groups[key] += [] if repeats else [run]  # the same run twice is not two seeds
        described[key] = settings
    names, arms = _telling(list(described.values())), []
    for key, runs in groups.items():
        settings = {name: described[key][name] for name in names if name in described[key]}
        done = [run for run in runs if run.status == "done"]
        models = list(dict.fromkeys(name for run in done or runs for name in run.scores)) or ["global"]
        for scored in models:
            arms.append(
                Arm(
                    settings,
                    scored,
                    [run for run in done if scored in run.scores or not run.scores],
                    [run for run in runs if run not in done],
                )
            )
            arms[-1].label = f"{describe(settings)} ({scored})"
    return arms


def _telling(settings: list[dict[str, Any]]) -> list[str]:
    """The fewest names, in order of importance, whose values tell all the settings apart."""
    everything = dict.fromkeys(name for each in settings for name in each)
    order: list[str] = [name for name in ("variant", "algorithm", "model", "data") if name in everything]
    order += sorted(
        everything.keys() - set(order),
        key=lambda name: (name in ("source", "code"), list(everything).index(name)),
    )
    names = ["algorithm"]

    def kinds(chosen: list[str]) -> int:
        return len({repr([each.get(name) for name in chosen]) for each in settings})

    for name in order:
        if kinds([*names, name]) > kinds(names) or (name in ("model", "data") and kinds([name]) > 1):
            names.append(name)
    return names


def describe(settings: dict[str, Any]) -> str:
    bare = ("variant", "algorithm", "model", "data")
    return ", ".join(
        str(value) if name in bare else f"{name.removeprefix('set.')}={value}"
        for name, value in settings.items()
    )


def within_noise(arm: Arm, other: Arm) -> bool:
    """Whether two test accuracies could be equal: by Welch's test over seeds, or by the size of the test
    set."""
    from scipy.special import stdtrit

    a, b = (np.array(each.values("test_accuracy")) for each in (arm, other))
    gap, samples = abs(a.mean() - b.mean()), arm.runs[0].test_samples
    if gap <= 1.96 * math.sqrt((a.mean() * (1 - a.mean()) + b.mean() * (1 - b.mean())) / samples):
        return True
    if (
        min(len(a), len(b)) < 2
        or not (parts := np.array([a.var(ddof=1) / len(a), b.var(ddof=1) / len(b)])).any()
    ):
        return False
    freedom = parts.sum() ** 2 / (parts**2 / [len(a) - 1, len(b) - 1]).sum()
    return bool(gap <= stdtrit(freedom, 0.975) * math.sqrt(parts.sum()))
