"""Turning the user's settings into a job, and into the config and summary that its folder keeps."""

import functools
import os
import platform
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch

import fedloom
from fedloom.config.files import named
from fedloom.config.names import plain
from fedloom.config.references import (
    OBJECT,
    PLUGIN_SETTINGS,
    anchored,
    file_reference,
    hub_name,
    listed,
    short,
)
from fedloom.config.run import Execution, RunSettings
from fedloom.config.schema import check
from fedloom.config.splitting import PARTITION_SETTINGS
from fedloom.config.topology import spelled_out
from fedloom.core.data import FederatedData
from fedloom.core.plugins import Plugins
from fedloom.core.registry import Algorithm
from fedloom.data import catalogue_name, loading
from fedloom.data.features import without_frames
from fedloom.data.features.fitting import encoded
from fedloom.data.groups import Grouped
from fedloom.data.partition.holdout import Draw, draw_of
from fedloom.data.partition.reserving import reserve
from fedloom.data.partition.schemes import users_scheme
from fedloom.errors import PlainStepsOnly, Refused
from fedloom.experiment import disclosure, former_reading, parts, usercode
from fedloom.experiment.defaults import for_plain_steps, with_defaults_for
from fedloom.experiment.digests.reach import ignoring_writes
from fedloom.experiment.identity import runs
from fedloom.experiment.identity.runs import Stored
from fedloom.experiment.job import NO_PLUGINS, Job, resolve
from fedloom.experiment.plugins import find_plugins, metric_entries
from fedloom.experiment.pretrained import notes_on, with_tokenizer
from fedloom.experiment.targets import with_fitted_targets
from fedloom.experiment.tasks import read_for_task
from fedloom.store.scoring import Scoring
from fedloom.store.summary import Summary


class Prepared(NamedTuple):
    """A checked job, with the content of its config.toml and its summary.json."""

    job: Job
    config: dict[str, Any]
    summary: Summary


@dataclass
class RunRequest:
    """A run that the user has asked for: its checked settings, and the Python objects among them."""

    run: RunSettings  # with names in their stored form
    execution: Execution
    data: Any  # Python objects, if the data was given as such
    algorithm: Any
    models: list[Any]  # the run's, then the clients'
    plugins: dict[str, Any]  # what was given for each setting that may name the user's code
    prepared: Prepared | None = None
    earlier: Stored | None = None  # the run that this one continues or repeats
    groups: Any = None  # an id for each sample of `data`
    partitioned: FederatedData | None = None  # what `partition` gave, to use in place of reading again
    implied: dict[str, Any] = field(default_factory=dict)  # settings that read the data as `earlier` did
    occasion: str = field(default_factory=lambda: uuid.uuid4().hex)  # see `runs.identify`
    holdout: Draw = Draw.BY_NAME  # a run that joins a study takes that of the others

    @classmethod
    def of(cls, values: Mapping[str, Any], earlier: Stored | None = None) -> Self:
        """Check the keywords of `fedloom.run`. No data is read and no code is loaded yet."""
        values = {name: _plain(value) for name, value in named(values).items() if value is not None}
        groups = values.pop("groups", None)
        if values.get("metrics") in ("", [], (), {}):
            del values["metrics"]
        execution = check(
            Execution, {name: values.pop(name) for name in Execution.model_fields if name in values}
        )
        data = values.get("data", RunSettings.model_fields["data"].default)
        algorithm = values.get("algorithm", RunSettings.model_fields["algorithm"].default)
        model = values.get("model", RunSettings.model_fields["model"].default)
        others = values.get("client_models", [])
        others = listed(others) if isinstance(others, str) else [_plain(each) for each in others]
        _refuse_placeholder("data", data)
        _refuse_placeholder("algorithm", algorithm)
        for each in (model, *others):
            _refuse_placeholder("model", each)
        if groups is not None and isinstance(data, str):
            raise Refused("groups is for data that is given from Python. For files, give group_by.")
        values |= {"data": _data_name(data), "algorithm": _name(algorithm)}
        if "model" in values:  # its default depends on the data
            values["model"] = _model_name(model)
        for name in ("image_folder", "speeds"):
            if isinstance(values.get(name), str):
                values[name] = str(Path(values[name]).expanduser().absolute())
        if isinstance(values.get("topology"), str):
            values["topology"] = spelled_out(values["topology"])
        if isinstance(values.get("tokenizer"), str):
            values["tokenizer"] = hub_name(values["tokenizer"], Path())
        values["client_models"] = ",".join(map(_model_name, others)) or None
        plugins = {name: values[name] for name in PLUGIN_SETTINGS if name in values}
        values |= {name: _plugin_name(name, value) for name, value in plugins.items()}
        return cls(
            check(RunSettings, values),
            execution,
            None if isinstance(data, str) else data,
            algorithm,
            [model, *others],
            plugins,
            earlier=earlier,
            groups=groups,
        )

    def prepare(self) -> Prepared:
        """Read the data and build the job, once. The result no longer depends on any file."""
        if self.prepared is None:
            job = self.job()
            config = self._config(job)
            self.prepared = Prepared(job, config, self._summary(job, config))
            usercode.note_imports()
        return self.prepared

    def job(self) -> Job:
        """Load the code and the data, and build a new job from them."""
        algorithm = parts.find_algorithm(self.algorithm)
        if isinstance(self.algorithm, str) and not file_reference(self.algorithm):
            self.run = self.run.model_copy(update={"algorithm": algorithm.name})
        if self.earlier:
            self.run = _with_former_settings(self.run, algorithm, self.earlier.config)
        plugins = find_plugins(self.plugins)
        resolved = resolve(self.run, algorithm, plugins)  # a bad setting is refused before the data is read
        self.sources = [parts.find_model(model, resolved) for model in self.models]
        self.code = [algorithm.client, algorithm.server, *self.sources, *plugins.given().values()]
        data = encoded(self.load(plugins), algorithm.is_private(resolved))
        self.run = with_defaults_for(data.spec, self.run, resolved)
        if self.run.model != resolved.model:
            self.models = [self.run.model, *self.models[1:]]
            self.sources[0] = self.code[2] = parts.find_model(self.run.model, resolved)
        data = self.fit_targets(data, plugins, algorithm.is_private(resolved))
        with ignoring_writes(self.code):
            try:
                return Job(self.run, algorithm, data, self.sources, plugins, self.execution.engine)
            except PlainStepsOnly:
                if (self.run.grad_clip, self.run.optimizer) == (resolved.grad_clip, resolved.optimizer):
                    raise  # it is not the data's default that is at fault
            self.run = for_plain_steps(data.spec, self.run, resolved)
            return Job(self.run, algorithm, data, self.sources, plugins, self.execution.engine)

    def fit_targets(self, data: FederatedData, plugins: Plugins, private: bool) -> FederatedData:
        """`data` with what its task must know of the targets. Real sites fit that from their sums."""
        return with_fitted_targets(data, self.run, plugins.task, private)

    def load(self, plugins: Plugins = NO_PLUGINS) -> FederatedData:
        """Read and partition the data, as the earlier run did if there is one."""
        load = functools.partial(self._load, plugins=plugins)
        if not (self.earlier and former_reading.applies(self.earlier)):
            return load(self.run)
        added = former_reading.needed(self.earlier, self.run, load)
        self.implied |= added or {}
        self.run = self.run.model_copy(update=added)
        try:
            return load(self.run)
        except Refused as error:
            if added is None and os.path.exists(self.run.data):  # noqa: PTH110
                raise Refused(f"{error} {former_reading.GONE}") from None
            raise

    def _load(self, run: RunSettings, plugins: Plugins) -> FederatedData:
        return reserve(self.partitioned or self.partition(run, plugins), run)

    def partition(self, run: RunSettings, plugins: Plugins) -> FederatedData:
        """Read the data and divide it among the clients. Nothing is held out or fitted yet."""
        found = read_for_task(with_tokenizer(run, self.models[0]), self._objects(), plugins.task)
        self._data_digest = runs.data_digest(found)
        scheme = users_scheme(plugins.split) if plugins.split else None
        draw = draw_of(self.earlier.summary.split) if self.earlier else self.holdout
        return loading.partition_data(found, run, scheme, draw)

    def _objects(self) -> Any:
        """The Python data, with its groups. A stored run that took DataFrames for arrays still does."""
        data = self.data
        if self.earlier and "format" not in self.earlier.summary.spec.preprocessing:
            data = data if self.run.label_column else without_frames(data)
        return data if self.groups is None else Grouped(data, self.groups)

    def code_changes(self, stored: Stored) -> list[str]:
        """How the code differs from that of a stored run."""
        job, _, summary = self.prepare()
        return runs.code_changes(stored, summary.identity, job, self.sources)

    def changes(self, stored: Stored) -> list[str]:
        """How the data and the code differ from those of a stored run."""
        return runs.data_changes(stored, self.prepare().summary) + self.code_changes(stored)

    def _config(self, job: Job) -> dict[str, Any]:
        """The content of config.toml. A horizon equal to the rounds is left out, so that it follows them."""
        config = job.run.model_dump(
            exclude=set() if job.data.dealt else set(PARTITION_SETTINGS), exclude_none=True
        )
        if not job.data.dealt:
            config |= self.run.model_dump(
                include=self.run.model_fields_set.intersection(PARTITION_SETTINGS), exclude_none=True
            )
        if config["horizon"] == max(job.run.rounds, 1):
            del config["horizon"]
        config["set"] = job.algorithm.stored(config.pop("set"))
        return config

    def _summary(self, job: Job, config: Mapping[str, Any]) -> Summary:
        data = job.original
        notes = [*data.notes, *notes_on(job.run)]
        identity = runs.identify(job, self.sources, self._data_digest, self.occasion)
        if "unidentified" in identity:
            notes.append(
                f"{identity['unidentified']}. So a sweep always runs it again, and resuming it needs "
                "allow_changed_code."
            )
        directions = {name: bool(metric.higher_is_better) for name, metric in job.metrics.items()}
        summary = Summary(
            notes=notes,
            data=data.name,
            spec=data.spec,
            task=Scoring(
                job.headline,
                directions,
                job.task.has_classes,
                _task_name(job),
                job.stages.attacks("trigger"),
                data.preprocessing.get("positive_class"),
            ),
            outputs=job.outputs,
            publication=job.algorithm.publication,
            client_names=list(data.client_names) if data.client_names else None,
            split=data.recipe,
            faulty_clients=sorted(job.outbound.faulty),
            data_fingerprint=data.fingerprint(),
            test_fingerprint=data.test_fingerprint(),
            identity=identity,
            settings=runs.fixed_settings(config),
            parameters=[sum(p.numel() for p in client.net.initial.params.values()) for client in job.clients],
            versions={
                "fedloom": fedloom.__version__,
                "python": platform.python_version(),
                "torch": str(torch.__version__),
                "numpy": np.__version__,
            },
        )
        disclosure.state_privacy(summary, job)
        return summary


def _task_name(job: Job) -> str:
    return "" if job.plugins.task else job.task.name


def _refuse_placeholder(setting: str, value: Any) -> None:
    """Refuse the name that stands for a Python object in config.toml. Only the object itself can be run."""
    if isinstance(value, str) and value.startswith(OBJECT):
        raise Refused(
            f"The {setting} of this run was a Python object. Give it again, from Python: "
            f"fedloom.resume(folder, {setting}=...) or fedloom.run(file, {setting}=...)."
        )


def _with_former_settings(run: RunSettings, algorithm: Algorithm, stored: Mapping[str, Any]) -> RunSettings:
    """`run` with a stored run's values for the settings that are not given and whose default has changed."""
    had = runs.all_settings(stored, algorithm, stored=True)
    general = {
        name: value
        for name, value in runs.former_settings(RunSettings).items()
        if had.get(name) == value and name not in run.model_fields_set
    }
    own = {
        name: value
        for name, value in runs.former_settings(algorithm.schema).items()
        if had[f"set.{name}"] == value and plain(name) not in map(plain, run.set)
    }
    same_method = short(stored.get("algorithm", "")) == short(run.algorithm)
    return run.model_copy(update=general | {"set": own | run.set if same_method else run.set})


def _plain(value: Any) -> Any:
    """A NumPy scalar, a device or a path as the plain value that a settings file would hold."""
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, torch.device):
        return str(value)
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _name(given: Any) -> str:
    """The name of code in config.toml: a built-in name, an absolute file.py:Name, or python:Name."""
    if isinstance(given, str):
        return anchored(given, Path())
    return OBJECT + (getattr(given, "__name__", None) or str(getattr(given, "name", type(given).__name__)))


def _plugin_name(setting: str, given: Any) -> str:
    """The name in config.toml of a task, metric, optimiser, split or stage."""
    if setting != "metrics":
        return _name(given)
    entries = metric_entries(given).items()
    return ",".join(_name(each) if isinstance(each, str) else OBJECT + name for name, each in entries)


def _model_name(given: Any) -> str:
    return parts.model_name(given) if isinstance(given, str) and not file_reference(given) else _name(given)


def _data_name(given: Any) -> str:
    if not isinstance(given, str):
        return f"{OBJECT}data"
    path = os.path.expanduser(given)  # noqa: PTH111  (Path's raises on an unknown user)
    if name := catalogue_name(given):
        return name
    return str(Path(path).absolute()) if given and os.path.exists(path) else given  # noqa: PTH110
