"""The planning studies on misfiled suburbs, against searches in OpenDSS with the true grid."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

import numpy as np
import pandas as pd

from gridinv.api import train
from gridinv.benchmark.suburb.loads import CHARGER_KW
from gridinv.benchmark.suburb.searches import Searches
from gridinv.benchmark.suburb.simulation import LIMITS_V, Suburb
from gridinv.benchmark.suburb.solver import Solver, new_engine
from gridinv.benchmark.suburb.subjects import Network
from gridinv.benchmark.tables import Barred, Row, Table, barred, measured
from gridinv.benchmark.trial import percent
from gridinv.model.result import Result

LIMITS = f"{LIMITS_V[0]}V", f"{LIMITS_V[1]}V"
SIGNS = {"export": -1, "import": 1}
_CHARGERS, _SOLAR_SYSTEMS, _SOLAR_KW, _ENVELOPES = 12, 40, 5.0, 45
_DRAWS = 1
_Answer = TypeVar("_Answer")


def timed(work: Callable[[], _Answer]) -> tuple[_Answer, float]:
    """An answer and its CPU time."""
    start = time.process_time()
    return work(), time.process_time() - start


def missed_percent(estimated: pd.DataFrame, true: pd.DataFrame) -> float:
    """The root mean square of the error in a change, over that of the change."""
    errors = (estimated - true).to_numpy()
    return float(100 * np.sqrt(np.nanmean(errors**2) / np.mean(true.to_numpy() ** 2)))


@dataclass(frozen=True)
class _Trial:
    """One suburb, and its further days as estimated from the misfiled grid."""

    suburb: Suburb
    path: Path
    results: dict[str, Result]

    def some(self, count: int) -> list[str]:
        return np.random.default_rng(count).permutation(self.suburb.homes)[:count].tolist()

    @cached_property
    def truth(self) -> Searches:
        return Searches(self.suburb)


def tables(network: Network) -> Iterator[Table]:
    options = network.options
    with TemporaryDirectory() as folder:
        trials = []
        for draw in range(_DRAWS):
            suburb = network.simulate(draw)
            path = suburb.write_grids(Path(folder, str(draw)))[1]
            learn = partial(train, path, suburb.sensors, seed=options.seed, device="cpu")
            models = {"three weeks": learn(history=suburb.history), "none": learn()}
            results = {name: model.estimate(suburb.further) for name, model in models.items()}
            trials.append(_Trial(suburb, path, results))
        about = f"{len(trials)} misfiled suburbs of {len(network.street.homes)} homes. "
        yield from _capacity(network.name, trials, about)
        yield from _envelopes(network.name, trials, about)
        yield Table(
            f"What-if: {network.name}",
            [*_what_ifs(trials)],
            about + "The truth is OpenDSS's, at the homes, over the two further days.",
        )
        gap = max(_snapshot_gap(trial, name) for trial in trials for name in trial.results)
        row = measured("largest gap at any node, pu", Barred(gap, most=0.0005))
        note = "Four snapshots of each suburb, with its history and without, solved in OpenDSS."
        yield Table(f"Saved snapshots: {network.name}", [row], note)


def _what_ifs(trials: list[_Trial]) -> Iterator[Row]:
    for what, count in (
        (f"chargers of {CHARGER_KW:g} kW", _CHARGERS),
        ("solar systems of 5 kW", _SOLAR_SYSTEMS),
    ):
        for history in trials[0].results:
            parts = zip(*(_what_if(trial, history, count) for trial in trials), strict=True)
            change, true_change, sigmas = (pd.concat(own) for own in parts)
            judged = history != "none"
            yield {
                "change": f"{len(trials[0].some(count))} {what}",
                "history": history,
                "missed, %": barred(
                    missed_percent(change, true_change), most=7 if judged else None
                ),
                "within ±2σ, %": barred(percent(sigmas.abs() < 2), least=90 if judged else None),
            }


def _what_if(trial: _Trial, history: str, count: int) -> tuple[pd.DataFrame, ...]:
    """The change in the homes' voltages, the true change, and the errors over their σ."""
    suburb, result = trial.suburb, trial.results[history]
    times, homes = result.time, trial.some(count)
    kw = np.full(len(times), CHARGER_KW) if count == _CHARGERS else -_SOLAR_KW * suburb.sun[times]
    after = result.what_if(dict.fromkeys(homes, kw / 1e3))
    loads = suburb.kw.loc[times].to_numpy() + np.outer(kw, np.isin(suburb.homes, homes))
    rest = (own.loc[times].to_numpy() for own in (suburb.kvar, suburb.source_pu))
    true = Solver(suburb.street).run(loads, *rest) / suburb.street.base_v
    sigmas = (after.load_vm_pu - true) / after.load_vm_std_pu
    true_change = (true - suburb.vm_pu.loc[times]).set_axis(sigmas.columns, axis=1)
    return after.load_vm_pu - result.load_vm_pu, true_change, sigmas


def _capacity(name: str, trials: list[_Trial], about: str) -> Iterator[Table]:
    rows = []
    for what in ("export", "export, with the sun", "import"):
        direction = what.partition(",")[0]
        shapes = [t.suburb.sun[t.truth.time].to_numpy() ** ("sun" in what) for t in trials]
        searched = [
            timed(partial(trial.truth.capacities, SIGNS[direction], shape))
            for trial, shape in zip(trials, shapes, strict=True)
        ]
        true = np.concatenate([kw for kw, _ in searched]) / 1e3
        for history in trials[0].results:
            found = [
                timed(
                    partial(
                        t.results[history].hosting_capacity,
                        limits=LIMITS,
                        direction=direction,
                        shape=shape,
                    )
                )
                for t, shape in zip(trials, shapes, strict=True)
            ]
            table, judged = pd.concat(own for own, _ in found), history != "none"
            best, safe = (
                np.divide(own, true, out=1.0 + (own > 0), where=true > 0)
                for own in (table.p_mw.to_numpy(), table.safe_p_mw.to_numpy())
            )
            rows.append(
                {
                    "power": what,
                    "history": history,
                    "true median, kW": 1e3 * np.median(true),
                    "median error, %": barred(
                        100 * np.median(abs(best - 1)), most=10 if judged else None
                    ),
                    "safe over the truth, %": Barred(percent(safe > 1), most=10),
                    "its median shortfall, %": barred(
                        100 * np.median(1 - safe), most=25 if judged else None
                    ),
                    **_cost([own for _, own in found], [own for _, own in searched], judged),
                }
            )
    note = (
        "The search bisects in OpenDSS to 0.2%, and only in a snapshot where the figure so far "
        "breaks a limit. The first row's time includes the posterior's set-up, which is then kept."
    )
    yield Table(f"Hosting capacity: {name}", rows, about + note)


def _cost(seconds: list[float], searches: list[float], judged: bool) -> Row:
    share = sum(seconds) / sum(searches)
    return {
        "CPU, s": float(np.mean(seconds)),
        "of the search's": barred(share, most=0.2 if judged else None),
    }


def _envelopes(name: str, trials: list[_Trial], about: str) -> Iterator[Table]:
    rows = []
    for direction, sign in SIGNS.items():
        searched = [
            timed(partial(t.truth.equal_envelopes, t.some(_ENVELOPES), sign)) for t in trials
        ]
        ideal = np.concatenate([kw for kw, _ in searched])
        for history in trials[0].results:
            found = [
                timed(
                    partial(
                        t.results[history].envelopes,
                        t.some(_ENVELOPES),
                        limits=LIMITS,
                        direction=direction,
                    )
                )
                for t in trials
            ]
            kw, judged = [1e3 * own for own, _ in found], history != "none"
            broken = [t.truth.broken(own, sign) for t, own in zip(trials, kw, strict=True)]
            energy = 100 * sum(own.iloc[:, 0].sum() for own in kw) / ideal.sum()
            rows.append(
                {
                    "direction": direction,
                    "history": history,
                    "ideal mean, kW": ideal.mean(),
                    "snapshots that break a limit, %": Barred(
                        percent(np.concatenate(broken)), most=10
                    ),
                    "energy, % of the ideal": barred(energy, least=85 if judged else None),
                    **_cost([own for _, own in found], [own for _, own in searched], judged),
                }
            )
    note = (
        f"Equal envelopes for {len(trials[0].some(_ENVELOPES))} homes, used by each set of phases."
    )
    yield Table(f"Envelopes: {name}", rows, about + note)


def _snapshot_gap(trial: _Trial, history: str) -> float:
    result, gaps = trial.results[history], []
    rows = np.flatnonzero(result.status != "failed")
    for row in rows[:: -(-len(rows) // 4) + 1].tolist():
        result.save_snapshot(row, trial.path, saved := trial.path.with_name("snapshot.dss"))
        dss = new_engine()
        dss.Text.Commands(trial.path.read_text("utf-8") + saved.read_text("utf-8"))
        solved = dict(zip(dss.Circuit.AllNodeNames(), dss.Circuit.AllBusMagPu(), strict=True))
        nodes = [f"{bus.lower()}.{'abc'.index(phase) + 1}" for bus, phase in result.grid.labels]
        gaps.append(np.abs(result.vm_pu.iloc[row] - [solved[node] for node in nodes]).max())
    return max(gaps)
