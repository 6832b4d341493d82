"""How the sites come to read their data alike, so that every machine builds the same job.

    describe   each site tells the form of its samples and the names of its classes
    count      given what they have in common, each holds out its test samples, and tells its sizes
    sum        each tells the sums from which any preprocessing is fitted, unless the run is private
    start      each is told the plan, builds the job, and checks it against its policy

The steps are those of a simulation over a folder of sites, so both give the same numbers.
"""

import functools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fedloom.config.reading import ReadSettings
from fedloom.config.run import RunSettings
from fedloom.core.data import FederatedData, Partition
from fedloom.core.plugins import Plugins
from fedloom.data import loading
from fedloom.data.features import encoding as features
from fedloom.data.features import fitting
from fedloom.data.partition.holdout import SEPARATE, Draw
from fedloom.data.partition.reserving import reserve
from fedloom.data.partition.unseen import hold_out_sites
from fedloom.data.readers.mask_classes import Coding, settings_of
from fedloom.data.samples import Samples
from fedloom.data.target_sums import target_sums
from fedloom.errors import FedloomError, Refused
from fedloom.experiment import parts
from fedloom.experiment.job import NO_PLUGINS, Job, resolve
from fedloom.experiment.plugins import find_plugins
from fedloom.experiment.pretrained import with_tokenizer
from fedloom.experiment.request import RunRequest
from fedloom.experiment.targets import with_fitted_targets
from fedloom.experiment.tasks import read_for_task
from fedloom.federation import descriptions
from fedloom.federation.calling import Sites
from fedloom.federation.kits import read_json, write_json
from fedloom.federation.link import digest_of
from fedloom.federation.policy import Declined, Policy
from fedloom.federation.spread import PARTS, agreed_draw, spread
from fedloom.federation.study import DATA
from fedloom.federation.vetting import Unfit
from fedloom.runtime import encoding
from fedloom.studies.verdict import verdict_defaults

Plan = dict[str, Any]  # all that the machines share of the data, as plain values
THROUGH_THE_SERVER = (
    "Real sites have no links to each other or to edge servers, so every site's model passes the server. "
    "The bytes and the simulated seconds are those that the method's own links would have."
)


def data_state(settings: Mapping[str, Any], say: Callable[[str], object]) -> str:
    """Whether a site's data can be read before any run has given its settings, in a few fixed words."""
    reading = ReadSettings(
        **{name: each for name, each in settings.items() if name in ReadSettings.model_fields}
    )
    try:
        loading.read(reading)
    except Refused as error:
        say(f"The data cannot be read without further settings, which a run may give: {error}")
        return "there, but readable only with further settings, such as a run's --label-column"
    return "readable"


def _held_out(run: RunSettings, sites: Sequence[str]) -> list[int]:
    """The numbers of the sites that `hold_out` names."""
    if run.hold_out is None:
        return []
    rows, none = np.arange(len(sites)), Partition.of([[]] * len(sites))
    one_each = FederatedData(
        rows, rows, (), Partition.of([[row] for row in range(len(sites))]), none, client_names=tuple(sites)
    )
    return np.asarray(hold_out_sites(one_each, run.hold_out).new).tolist()


class _Request(RunRequest):
    verdict = False  # see `Study`

    def job(self) -> Job:
        given, job = self.run.model_fields_set, super().job()
        if not self.verdict:
            return job
        if job.private:
            raise Declined("A verdict rests on scores that ε does not cover, and real sites keep those.")
        self.run = self.run.model_copy(update=verdict_defaults(job, given))
        return super().job()

    @functools.cached_property
    def private(self) -> bool:
        algorithm = parts.find_algorithm(self.algorithm)
        return algorithm.is_private(resolve(self.run, algorithm, find_plugins(self.plugins)))


class SiteRequest(_Request):
    """A run as one site builds it: from its own files, and from the plan."""

    name: str
    sites: Sequence[str]
    policy: Policy
    plan: Plan
    notes: Sequence[str] = ()  # on its data, for its owner alone

    @functools.cached_property
    def _samples(self) -> Samples:
        return self._read(self.run)

    def _read(self, run: RunSettings) -> Samples:
        """All of the site's samples, as one client's."""
        found = read_for_task(with_tokenizer(run, self.models[0]), None, find_plugins(self.plugins).task)
        if not isinstance(found, Samples):
            raise Refused("A site reads its own files. Give those, and not a saved split.")
        self.policy.check_samples(len(found.y), "the site has")
        descriptions.refuse_ids(found, self.policy)
        return replace(found, owners=np.zeros(len(found.y), np.int64), client_names=(self.name,))

    def describe(self) -> dict[str, Any]:
        return descriptions.describe(self._samples, self.run, self.policy)

    def count(self, agreed: Mapping[str, Any]) -> dict[str, Any]:
        own = self._own(agreed)
        groups = None
        if self.run.per_sample and own.groups is not None:
            groups = len(np.unique(own.groups[own.train.rows]))
        return {part: len(each.rows) if (each := getattr(own, part)) else 0 for part in PARTS} | {
            "groups": groups
        }

    def sums(self, agreed: Mapping[str, Any], of: str) -> Any:
        """Sums over the training rows: of a table's columns, or of the targets."""
        own = self._own(agreed)
        if self.private:
            raise Unfit("it asks for sums, which ε does not cover")
        if of == "columns":
            columns = own.preprocessing["columns"]
            return fitting.column_sums(own.x, columns, self.policy.min_samples, own.train.rows)
        if self.run.class_weights != "balanced" and own.preprocessing.get("task") != "regression":
            raise Unfit("it asks for sums that the run does not need")
        return target_sums(own.labels[own.train.rows], len(own.classes) if own.targets is None else None)

    def _with_all_mask_classes(self, agreed: Mapping[str, Any]) -> Samples:
        """The site's samples. If its masks lack a class that others have, they are read again with it."""
        own, common = self._samples.preprocessing, agreed["preprocessing"]
        if "masks" not in own or own["masks"]["values"] == common["masks"]["values"]:
            return self._samples
        if self.run.mask_classes:
            raise Declined(
                "Its own --mask-classes differ from the other sites' classes. Give the same at all."
            )
        if not set(own["target_names"]) <= set(common["target_names"]):
            raise Declined(descriptions.TOO_RARE)
        settings = settings_of(common["target_names"], Coding(**common["masks"]))
        settings["mask_ignore"] = self.run.mask_ignore or settings.get("mask_ignore", "none")
        return self._read(self.run.model_copy(update=settings))

    def _own(self, agreed: Mapping[str, Any]) -> FederatedData:
        """The site's samples under the common names, divided into its parts."""
        samples = descriptions.conformed(self._with_all_mask_classes(agreed), agreed)
        own = loading.partition_data(samples, self.run, draw=agreed_draw(agreed))
        self.notes = own.notes
        if self.private and own.groups is None and own.preprocessing.get("has_ids"):
            own = replace(own, groups=np.arange(len(own.y)))  # as `fitting.encoded` does
        if self.sites.index(self.name) in _held_out(self.run, self.sites):
            return replace(
                own, train=Partition.of([[]]), val=None, test=Partition.of([np.arange(len(own.y))])
            )
        own = reserve(own, self.run.model_copy(update={"hold_out": None}))
        self.policy.check_samples(len(own.train.rows), "the site would train on")
        return own

    def load(self, plugins: Plugins = NO_PLUGINS) -> FederatedData:
        client, plan = self.sites.index(self.name), self.plan
        if plan["new"] != _held_out(self.run, self.sites) or len(plan["sizes"]) != len(self.sites):
            raise Unfit("its plan is not of this run")
        if plan["sizes"][client] != self.count(plan["agreed"]):
            raise Declined(descriptions.CHANGED)
        self._data_digest = digest_of(plan)
        own = self._own(plan["agreed"])
        local = {k: v for k, v in own.preprocessing.items() if k in (*descriptions.NAMING, *descriptions.OWN)}
        if "columns" in own.preprocessing:
            own = fitting.with_encoding(own, plan["preprocessing"]["encoding"])
        return spread(plan | {"preprocessing": plan["preprocessing"] | local}, self.sites, own, client)

    def fit_targets(self, data: FederatedData, plugins: Plugins, private: bool) -> FederatedData:
        return data  # the plan has them


class ServerRequest(_Request):
    """A run as the server builds it: from the plan, which for a new run it makes from the replies."""

    sites: Sites
    plan_file: Path

    @functools.cached_property
    def _plan(self) -> Plan:
        return read_json(self.plan_file) if self.earlier else self._agree()

    def load(self, plugins: Plugins = NO_PLUGINS) -> FederatedData:
        algorithm = parts.find_algorithm(self.algorithm)
        if algorithm.name == "centralized":
            raise Refused("centralized pools the data, which real sites never do. Choose another algorithm.")
        self.run = self.run.model_copy(update={"data": DATA})
        self._data_digest = digest_of([self._plan["agreed"], self._plan["sizes"]])
        notes = list(self._plan["notes"])
        if algorithm.family == "topology" and THROUGH_THE_SERVER not in notes:
            notes.append(THROUGH_THE_SERVER)
        return replace(spread(self._plan, self.sites.names), notes=tuple(notes))

    def fit_targets(self, data: FederatedData, plugins: Plugins, private: bool) -> FederatedData:
        if self._plan.get("fitted"):
            return data
        with _well_formed("sum"):
            ask = functools.partial(self._sums, self._plan, "targets")
            data = with_fitted_targets(data, self.run, plugins.task, private, ask)
        self._plan.update(preprocessing=data.preprocessing, notes=list(data.notes), fitted=True)
        return data

    def start(self) -> None:
        """Have every site accept the plan, and keep it."""
        self.sites.ask_all("start", plan=self._plan, frozen=frozen_digest(self.prepare().job))
        write_json(self.plan_file, self._plan)

    def _agree(self) -> Plan:
        names, run = self.sites.names, self.run
        new = _held_out(run, names)
        with _well_formed("description"):
            agreed = descriptions.agree([vars(each) for each in self.sites.ask_all("describe")], names)
        agreed[SEPARATE] = Draw.BY_NAME.value
        with _well_formed("count"):
            sizes = [_sizes(each) for each in self.sites.ask_all("count", agreed=agreed)]
        stated = dict(agreed["preprocessing"])
        if "tokenizer_digest" in stated:
            stated["tokenizer"] = with_tokenizer(run, self.models[0]).tokenizer
        seed = run.seed if run.split_seed is None else run.split_seed
        plan = {"agreed": agreed, "sizes": sizes, "new": new, "seed": seed, "shape": agreed["shape"]}
        if not agreed["columns"]:
            return plan | {"preprocessing": stated, "notes": []}
        with _well_formed("sum"):
            if self.private:
                entries = fitting.fixed_encoding(agreed["columns"])
            else:
                training = [name for client, name in enumerate(names) if client not in new]
                entries = fitting.fit_encoding(self._sums(plan, "columns"), training)
        plan |= {"shape": [features.width(entries)], "notes": fitting.encoding_notes(entries)}
        return plan | {"preprocessing": stated | {"encoding": entries}}

    def _sums(self, plan: Plan, of: str) -> list[Any]:
        """The sums of each site that trains. A site that is held out has only zeros to tell."""
        sums = [reply.sums for reply in self.sites.ask_all("sum", agreed=plan["agreed"], of=of)]
        json.dumps(sums, allow_nan=False)  # which fails unless all are finite, plain values
        return [each for client, each in enumerate(sums) if client not in plan["new"]]


def frozen_digest(job: Job) -> str:
    """A digest of the weights that never travel, which every machine must have for itself."""
    return encoding.digest(
        [job.frozen if job.run.pretrained else {}, [each.net.base_digest.hex() for each in job.clients]]
    )


def _sizes(reply: Any) -> dict[str, int | None]:
    sizes = {name: reply.get(name) for name in (*PARTS, "groups")}
    if not all(0 <= int(each) == each < 2**31 for name, each in sizes.items() if each or name in PARTS):
        raise ValueError
    return sizes


@contextmanager
def _well_formed(what: str) -> Iterator[None]:
    try:
        yield
    except FedloomError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError):
        raise Refused(
            f"A site's {what} of its data is damaged. Do all have this version of fedloom?"
        ) from None
