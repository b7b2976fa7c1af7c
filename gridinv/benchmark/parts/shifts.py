"""Accuracy, error bars and alarms under changes that nobody reports."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import pandas as pd
import torch
from scipy.sparse.csgraph import connected_components

from gridinv.benchmark.bench import BATCHED, CONTROLLED, Subject
from gridinv.benchmark.tables import Barred, Cell, Row, Table, barred, measured
from gridinv.benchmark.trial import WRONG_PU, Trial, percent
from gridinv.benchmark.variants import fresh_samples, own_engine
from gridinv.errors import GridError, OptionError
from gridinv.model.result import Result
from gridinv.simulation import OUTSIDE
from gridinv.simulation.equipment import Equipment

# The most that the errors in magnitude and in angle may be, over those of informed WLS.
_BALANCED = {
    "none": (1.15, 1.25),
    **dict.fromkeys(("solar", "charging", "loop", "capacitor"), (1.25, 1.5)),
    **dict.fromkeys(("transfer", "transfer-2"), (1.25, 1.5)),
    **dict.fromkeys(("taps", "all"), (1.4, 1.5)),
    "random-taps": (1.6, 1.5),
}
_UNBALANCED = {
    "none": (1.2, 1.3),
    **dict.fromkeys(("solar", "transfer", "transfer-2"), (1.4, 1.6)),
    CONTROLLED: (1.8, 1.6),
}
_PURITY_SAMPLES = 4000
# Two states are not told apart if even the decoder takes one for the other this often.
_CONFUSED = 0.05


def tables(subject: Subject) -> Iterator[Table]:
    yield from changes(subject)
    trial = subject.trial()
    row = accuracy(trial, subject.model("dipdnn").estimate(trial.readings), (1.1, 1.1), (92, 98))
    yield Table(f"The method dipdnn, with no change: {subject.name}", [row])


def changes(subject: Subject) -> Iterator[Table]:
    """The tables of the subject's own model."""
    trials, left_out = solvable(subject)
    for change in OUTSIDE:
        with suppress(OptionError, GridError):  # the grid lacks the equipment, or cannot carry it
            trials[change] = subject.trial(change)
    results = {change: subject.model().estimate(t.readings) for change, t in trials.items()}
    bars = _UNBALANCED if subject.unbalanced else _BALANCED
    rows = [
        {"change": change, **accuracy(trial, results[change], bars.get(change, (None, None)))}
        for change, trial in trials.items()
        if change not in OUTSIDE
    ]
    count, nodes = trials["none"].truth.vm_pu.shape
    note = (
        f"{count} snapshots for each change, {nodes} nodes and {len(subject.sensors)} readings. "
        f"The truth is from {subject.feeder.solver}. × is the error over that of informed WLS."
    )
    yield Table(f"Accuracy under unreported changes: {subject.name}", rows, note + left_out)
    yield _statuses(subject, trials, results)
    if subject.method == "ciirl":
        if subject.grid.taps:
            yield _taps(subject, results)
        if len(subject.model().domains) > 1:
            yield _purity(subject)


def solvable(subject: Subject) -> tuple[dict[str, Trial], str]:
    """A trial for each change that the grid can carry, and a note on the others."""
    trials, note = {"none": subject.trial()}, ""
    for change in subject.feeder.changes:
        try:
            trials[change] = subject.trial(change)
        except GridError:
            note += f" Under {change} the power flow has no solution, so it is left out."
    return trials, note


def accuracy(
    trial: Trial,
    result: Result,
    most: tuple[float | None, float | None],
    cover: tuple[float, float] = (90, 99),
) -> Row:
    """The errors as ratios, and the error bars' coverage, each against its bar."""
    ratio, covered = trial.score(result).over(trial.informed), trial.covered(result)
    uninformed = trial.uninformed.over(trial.informed)
    return {
        **trial.informed.cells("informed, "),
        "× magnitude": barred(ratio.vm_pu, most=most[0]),
        "× angle": barred(ratio.va_degree, most=most[1]),
        "uninformed, × magnitude": uninformed.vm_pu,
        "uninformed, × angle": uninformed.va_degree,
        "±2σ, % of magnitudes": Barred(covered[0], *cover),
        "±2σ, % of angles": Barred(covered[1], *cover),
    }


def _statuses(subject: Subject, trials: dict[str, Trial], results: dict[str, Result]) -> Table:
    rows: list[Row] = []
    wrong = {change: trial.silently_wrong(results[change]) for change, trial in trials.items()}
    for change, result in results.items():
        row: dict[str, Cell] = {"change": change + " (outside)" * (change in OUTSIDE)}
        right = (result.switches.to_numpy() == trials[change].truth.scenario.closed).all(1)
        least = 99 if change.startswith("transfer") else None
        row["right switches"] = None if change in OUTSIDE else barred(percent(right), least)
        row["corrected"] = percent(result.status == "corrected")
        most = 1 if change == "none" else None
        row["suspect"] = barred(percent(result.status == "suspect"), most=most)
        row["failed"] = percent(result.status == "failed")
        rows.append(row | {"ok but wrong": percent(wrong[change])})
    overall = Barred(percent(np.concatenate(list(wrong.values()))), most=0.1)
    note = (
        f"Wrong means that some node is off by more than both {WRONG_PU} pu and 4σ, or is dead and "
        "given a voltage. Corrected counts as ok there. No domain covers the outside changes, "
        f"whose truth is from {BATCHED}."
    )
    rows.append({"change": "all of these", "ok but wrong": overall})
    return Table(f"Statuses, % of snapshots: {subject.name}", rows, note)


def _taps(subject: Subject, results: dict[str, Result]) -> Table:
    """The bars are for the taps that the change `taps` moves, on a balanced grid."""
    grid = subject.grid

    def missed(change: str, result: Result) -> pd.DataFrame:
        return (result.taps - subject.trial(change).truth.scenario.y[:, grid.layout.taps]).abs()

    drawn = missed("random-taps", results["random-taps"])
    hourly = subject.trial("hourly-taps").readings
    smooth = missed("hourly-taps", subject.model().estimate(hourly, smooth=True))
    moves = Equipment(grid, subject.feeder.case.shifts).moves("taps")
    rows = []
    for k, tap in enumerate(grid.taps):
        main = moves is not None and k in moves.controls and not subject.unbalanced
        least = (85, 99, 95) if main else (None, None, None)
        rows.append(
            {
                "tap": tap.name,
                "random: exact": barred(percent(drawn[tap.name] == 0), least[0]),
                "random: within a step": barred(percent(drawn[tap.name] <= 1), least[1]),
                "hourly: exact": percent(
                    missed("hourly-taps", results["hourly-taps"])[tap.name] == 0
                ),
                "hourly, smoothed: exact": barred(percent(smooth[tap.name] == 0), least[2]),
            }
        )
    return Table(f"Tap positions, % of snapshots: {subject.name}", rows)


def _purity(subject: Subject) -> Table:
    engine, options = own_engine(subject.model()), subject.options
    rng = np.random.default_rng(options.test_seed)
    samples = fresh_samples(engine.params, options.size(_PURITY_SAMPLES), rng)
    noisy = samples.readings + engine.params.stats.noise * rng.standard_normal(
        samples.readings.shape
    )
    with torch.inference_mode():
        ciirl, scaled = engine.ciirl, engine.scaled(noisy)
        cluster = ciirl.clusters.membership(scaled).argmax(1).cpu().numpy()
        sample = ciirl.prepare(scaled)
        evidence = ciirl.do(sample, ciirl.shortlist(sample)[0], exact=True).states
        decoded = (evidence - ciirl.state_prior.log()).argmax(1).cpu().numpy()
    states = len(engine.params.priors.domains)
    confusion = np.zeros((states, states))
    np.add.at(confusion, (samples.state, decoded), 1)
    groups, group = connected_components(confusion > _CONFUSED * confusion.sum(1, keepdims=True))
    overall = barred(purity(cluster, samples.state), 95 if groups == states else None)
    rows = [measured(f"by each of the {states} states", overall)]
    if 1 < groups < states:
        what = f"by the {groups} groups of states that the sensors tell apart"
        rows.append(measured(what, Barred(purity(cluster, group[samples.state]), 95)))
    note = (
        f"{len(cluster):,} fresh snapshots, equally from each state. Two states are grouped if "
        f"the decoder's own likelihood mistakes one for the other in over {_CONFUSED:.0%} of them."
    )
    return Table(f"Purity of the clusters, %: {subject.name}", rows, note)


def purity(cluster: np.ndarray, label: np.ndarray) -> float:
    """The percentage of the samples that have the commonest label of their cluster."""
    return 100 * float(pd.crosstab(cluster, label).max(axis=1).sum()) / len(label)
