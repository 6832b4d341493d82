"""`fedloom.compare`: whether each site gains by federating, by cross-validation against training alone."""

import copy
import json
import sys
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import fedloom
from fedloom import hub
from fedloom.config.files import named
from fedloom.config.references import short
from fedloom.core.evaluation import FEW_CLASSES
from fedloom.core.task import Metric
from fedloom.data.partition.holdout import Draw, draw_of
from fedloom.data.partition.unseen import site_names
from fedloom.errors import Refused
from fedloom.experiment import disclosure
from fedloom.experiment.assessment import CAUTION
from fedloom.experiment.digests.reach import digest
from fedloom.experiment.hosting import Hosts
from fedloom.experiment.job import Job
from fedloom.experiment.plugins import find_plugins
from fedloom.experiment.request import RunRequest
from fedloom.experiment.running import carry_out
from fedloom.reporting.outputs import refuse_to_overwrite
from fedloom.reporting.verdict import FEDERATED, Verdict, write_verdict
from fedloom.store.result import SUMMARY, Location, Result
from fedloom.store.tables import Row, printable
from fedloom.studies.arms import baseline_settings
from fedloom.studies.crossvalidation import CrossValidation, FoldStore, chosen_round, tuned
from fedloom.studies.folds import Folds
from fedloom.studies.judging import site_rows
from fedloom.tasks.classification import class_metrics

FOLDS, MOST_FOLDS = 5, 20
FEWEST_ROUNDS, FINETUNE_EPOCHS = 20, 2  # by default
OF_CLASSES = ("accuracy", "balanced_accuracy", "sensitivity", "specificity", "auc")
OF_LABELS = ["sensitivity", "specificity"]
VERDICT_ROWS = "verdict.json"  # in a run at real sites, the rows that they have sent
SOME_SITES_ONLY = ("hold_out", "new_clients", "new_from", "eval_clients", "faulty")


@hub.honouring_trust
def compare(
    *,
    out: Location = "runs/verdict",
    folds: int | None = None,
    federation: Location | None = None,
    trust_code: bool = False,
    progress: bool = True,
    **settings: Any,
) -> list[Row]:
    """Train each site alone, federated, federated and fine-tuned, and pooled. Returns a row per site and way.

    A row has each metric. Unless it is the site's alone, it also has the `verdict`, and the `gain` over
    training alone with its 95% interval `gain_low` to `gain_high`. A positive gain is for the better.

    Args:
        out: The folder of report.html, verdict.csv and the saved run federated/. Work found there is kept.
        folds: Of the cross-validation. By default 5. With 1, the data's own split is used.
        federation: The admin's kit of a federation, to judge at its real sites: on one split, and not pooled.
        trust_code: Let a model of transformers run its own code.
        progress: Show progress on standard error.
        **settings: Those of `fedloom.run`. `algorithm` is the federated method, `metric` is what the verdict
            goes by, and `positive` is the class that sensitivity is about.
    """
    return list(reach_verdict(Path(out).expanduser(), folds, progress, settings, federation).rows)


def reach_verdict(
    out: Path,
    folds: int | None,
    progress: bool,
    settings: Mapping[str, Any],
    federation: Location | None = None,
) -> Verdict:
    """Do what `compare` does, and return all that its page says."""

    def say(text: str) -> None:
        if progress:
            print(printable(text), file=sys.stderr)

    if folds is None:
        folds = 1 if federation else FOLDS
    if not isinstance(folds, int) or not 1 <= folds <= MOST_FOLDS:
        raise Refused(f"folds is {folds!r}. Give a whole number from 1, for one split, to {MOST_FOLDS}.")
    refuse_to_overwrite(out / ("report.html" if (out / "report.html").exists() else "verdict.csv"))
    given = {name: value for name, value in named(settings).items() if value is not None}
    notes = []
    if given.pop("patience", None):
        given.pop("stop_on_test", None)
        notes.append("patience has no effect here: the folds decide how long each model is trained.")
    if federation:
        return _at_real_sites(federation, out, folds, given, progress, notes)
    saved = out / "federated"
    holdout = draw_of(Result(saved).readable.metadata.split) if (saved / SUMMARY).exists() else Draw.BY_NAME
    request, given = _federated_request(given, holdout)
    job, config, summary = request.prepare()
    metrics, headline = verdict_metrics(job)
    validation = _cross_validation(request, given, folds, metrics, headline)
    identity = json.dumps([config, summary.identity, summary.data_fingerprint, folds], default=str)
    for note in summary.notes:
        say(note)
    with Hosts() as hosts:
        # A run that is there already comes first, so that other settings or data are refused at once.
        if (saved / SUMMARY).exists():
            done = Result(saved).whole.config["rounds"]
            _save_model(RunRequest.of(given), min(done, job.run.rounds), saved, hosts, say)
        scores = validation.scores(job, hosts, FoldStore(out / "folds", digest(identity)), say)
        best = chosen_round(scores, FEDERATED, headline, metrics[headline])
        if best is None:
            raise Refused(
                "No site has both samples to train on and samples to score. Give each at least two."
            )
        if not (saved / SUMMARY).exists():
            first = copy.copy(request)
            first.run = request.run.model_copy(update={"horizon": job.run.horizon})
            _save_model(first, best, saved, hosts, say)
        elif Result(saved).whole.config["rounds"] < best:
            _save_model(RunRequest.of(given), best, saved, hosts, say)
    run, names = Result(saved).whole, site_names(job.data)
    chosen = tuned(scores, headline, metrics[headline])
    if unjudged := [names[site] for site in range(len(names)) if site not in chosen]:
        notes.append(f"No verdict, for lack of samples to train on and to score: {', '.join(unjudged):.300}.")
    case = job.data.preprocessing.get("positive_class")
    verdict = Verdict(
        [row for site, ways in chosen.items() for row in site_rows(names[site], ways, metrics, headline)],
        headline,
        {name: bool(metric.higher_is_better) for name, metric in metrics.items()},
        data=job.data.name,
        recipe=_recipe(job, folds, run.config["rounds"]),
        folds=folds,
        positive=None if case is None else job.data.classes[case],
        private=job.private,
        notes=[*notes, *_cautions(job, folds, best, run)],
        details=summary.notes,
    )
    write_verdict(out, verdict)
    return verdict


def _at_real_sites(
    federation: Location, out: Path, folds: int, given: dict[str, Any], progress: bool, notes: list[str]
) -> Verdict:
    """The federation trains, and each site then trains alone and sends its own rows."""
    if folds > 1:
        raise Refused("Real sites are judged on one split. Leave folds out.")
    if refused := [name for name in SOME_SITES_ONLY if given.get(name)]:
        raise Refused(f"A verdict trains and scores every site. Leave out {' and '.join(refused)}.")
    run = fedloom.submit(
        federation, None, given, out / "federated", resume=True, progress=progress, verdict=True
    )
    sent, summary = json.loads((run.path / VERDICT_ROWS).read_bytes()), run.metadata
    if silent := set(summary.client_names or ()) - {row["site"] for row in sent["rows"]}:
        notes.append(f"No verdict, for too few test samples: {', '.join(sorted(silent))}.")
    if not sent["rows"]:
        raise Refused("No site has enough test samples for its policy to let a verdict leave.")
    case, config = summary.spec.preprocessing.get("positive_class"), run.config
    recipe = (
        f"The federated method was {short(config['algorithm'])}, for {config['rounds']} rounds. Each site "
        "also trained the same model alone, for as many steps, and judged both on its own test samples."
    )
    positive = None if case is None else summary.spec.classes[case]
    verdict = Verdict(
        **sent, data="real sites", recipe=recipe, positive=positive, simulated=False, notes=notes
    )
    write_verdict(out, verdict)
    return verdict


def _federated_request(given: dict[str, Any], holdout: Draw) -> tuple[RunRequest, dict[str, Any]]:
    """The federated run with its data read, and its settings with a verdict's defaults filled in."""
    request = RunRequest.of(given)
    request.holdout = holdout
    if refused := [name for name in SOME_SITES_ONLY if getattr(request.run, name)]:
        raise Refused(f"A verdict trains and scores every site. Leave out {' and '.join(refused)}.")
    request.partitioned = request.partition(request.run, find_plugins(request.plugins))
    defaults = verdict_defaults(request.job(), given)
    request.run = request.run.model_copy(update=defaults)
    if not request.run.rounds:
        raise Refused("A verdict needs training. Give at least one round.")
    disclosure.check_start(request.prepare().job)
    return request, given | defaults


def verdict_defaults(job: Job, given: Collection[str]) -> dict[str, Any]:
    """The settings that a verdict has unless they are `given`."""
    defaults = {"rounds": max(job.run.rounds, FEWEST_ROUNDS)}
    if job.clients[0].has_global:
        defaults["finetune_epochs"] = FINETUNE_EPOCHS
    return {name: value for name, value in defaults.items() if name not in given}


def verdict_metrics(job: Job) -> tuple[dict[str, Metric], str]:
    """The metrics to show, and the one to judge by."""
    known, names = job.task.optional_metrics, OF_LABELS
    if job.task.has_classes:
        known = class_metrics(job.data.preprocessing.get("positive_class"))
        names = [name for name in OF_CLASSES if name != "auc" or len(job.data.classes) <= FEW_CLASSES]
    metrics = {**{name: known[name] for name in names if name in known}, **job.metrics}
    if job.task.has_classes and job.headline == "accuracy" and not job.run.metric:
        return metrics, "balanced_accuracy"  # accuracy favours a model that ignores a rare class
    return metrics, job.headline


def _cross_validation(
    request: RunRequest, given: Mapping[str, Any], folds: int, metrics: Mapping[str, Metric], headline: str
) -> CrossValidation:
    job, data = request.prepare().job, request.partitioned
    assert data is not None
    federated = copy.copy(request)
    federated.prepared = federated.partitioned = federated.data = None  # the folds hold the samples
    baseline = RunRequest.of(baseline_settings(given, job) | {"rounds": job.run.rounds})
    baseline.partitioned = data
    other = baseline.job()  # which also checks its settings, before anything is trained
    baseline.partitioned = baseline.data = None
    same = other.algorithm.client is job.algorithm.client and other.run.model_dump() == job.run.model_dump()
    seed = job.run.seed if job.run.split_seed is None else job.run.split_seed
    return CrossValidation(
        federated, None if same else baseline, Folds.of(data, folds, seed), metrics, headline, not job.private
    )


def _save_model(
    request: RunRequest, rounds: int, folder: Path, hosts: Hosts, say: Callable[[str], None]
) -> None:
    """Train the federated model as an ordinary run, or continue that run."""
    request.run, request.prepared = request.run.model_copy(update={"rounds": rounds}), None
    say(f"Training the model to keep, for {rounds} rounds, in {folder}")
    carry_out(request, folder, resume=True, hosts=hosts, progress=False)


def _recipe(job: Job, folds: int, saved_rounds: int) -> str:
    run = job.run
    text = (
        f"The federated method was {short(run.algorithm)}. Every way of training had the same model "
        f"({short(run.model)}), loss and preprocessing, and {run.rounds} rounds. A site alone took as many "
        "steps as the federated model."
    )
    if folds > 1:
        text += " Each was scored after the round that did best on the other parts"
        text += ", but the private model after its last." if job.private else "."
    return f"{text} The model in federated/ was trained for {saved_rounds} rounds, on the data's usual split."


def _cautions(job: Job, folds: int, best: int, saved: Result) -> list[str]:
    notes = [
        f"Caution, on the saved model: {note.removeprefix(CAUTION)}"
        for note in saved.metadata.notes
        if note.startswith(CAUTION)
    ]
    if folds > 1 and best == job.run.rounds and not job.private:
        notes.append(f"The federated model did best in its last round, {best}. More rounds may change this.")
    if folds > 1 and not job.data.recipe.get("held_out", True):
        notes.append("The data's own test set was cross-validated with the rest. --folds 1 keeps it apart.")
    if job.run.threshold_rule:
        notes.append("In the verdict, each site chose each model's threshold on its own validation samples.")
    return notes
