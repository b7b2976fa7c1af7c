"""How the estimates of one day are judged against its truth."""

import re
from dataclasses import astuple, dataclass

import numpy as np
import pandas as pd

from gridinv.benchmark.sweep.days import Day
from gridinv.benchmark.trial import WRONG_PU
from gridinv.model.result import Result
from gridinv.physics.arrays import Flags
from gridinv.physics.grid import Grid
from gridinv.simulation import Scenario

_WRONG_SIGMAS = 4
_NEAR = 2  # snapshots
_ROUNDING_PU = 1e-6


@dataclass(frozen=True)
class Score:
    """Counts, which add up over days.

    Attributes:
        snapshots: Those in which the readings can show the fault. The next three count among them.
        wrong: Trusted, but wrong.
        values, covered: The true magnitudes in those snapshots, and those within ±2σ.
        outages, found: Snapshots of an outage that shows, and those with it found and named.
        changes, happened: The changes listed with smoothing, and the true ones among them.
    """

    days: int = 0
    refused: int = 0
    snapshots: int = 0
    not_ok: int = 0
    trusted: int = 0
    wrong: int = 0
    values: int = 0
    covered: int = 0
    outages: int = 0
    found: int = 0
    changes: int = 0
    happened: int = 0

    def __add__(self, other: "Score") -> "Score":
        return Score(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))


def refusal(day: Day) -> Score:
    shown = int(day.shows.sum())
    return Score(1, 1, shown, not_ok=shown, outages=shown * bool(day.tripped))


def score(day: Day, result: Result, changes: pd.DataFrame) -> Score:
    truth, shows = day.truth.vm_pu, day.shows
    trusted = result.status.isin(["ok", "corrected"]).to_numpy()
    miss = np.abs(result.vm_pu.to_numpy() - truth)
    covered = miss <= 2 * result.vm_std_pu.to_numpy() + _ROUNDING_PU
    counts = {
        "snapshots": shows,
        "not_ok": shows & (result.status != "ok").to_numpy(),
        "trusted": shows & trusted,
        "wrong": shows & trusted & wrong(day, result),
        "values": np.isfinite(truth[shows]),
        "covered": covered[shows],
        "outages": shows & bool(day.tripped),
        "found": shows & found(day, result),
        "changes": np.ones(len(changes)),
        "happened": happened(result.grid, day.truth.scenario, changes),
    }
    return Score(days=1, **{name: int(np.sum(flags)) for name, flags in counts.items()})


def wrong(day: Day, result: Result) -> Flags:
    """Some node is off by both 0.01 pu and 4σ, or is dead and has a voltage.

    A live node that is left empty is wrong too, unless the outage is found: then it lies behind
    another of the devices named.
    """
    truth, vm = day.truth.vm_pu, result.vm_pu.to_numpy()
    off = np.abs(vm - truth) > np.fmax(WRONG_PU, _WRONG_SIGMAS * result.vm_std_pu.to_numpy())
    lit, emptied = np.isnan(truth) & ~np.isnan(vm), ~np.isnan(truth) & np.isnan(vm)
    return (off | lit).any(1) | (emptied.any(1) & ~found(day, result))


def found(day: Day, result: Result) -> Flags:
    """The switch that tripped is open and among those named, and the dead nodes are empty."""
    if not day.tripped:
        return np.zeros_like(day.shows)
    place = [switch.name for switch in result.grid.switches].index(day.tripped)
    pattern = re.compile(f"(^|, | or ){re.escape(day.tripped)} open($|, | or )")
    named = np.array([bool(pattern.search(str(state))) for state in result.domain])
    lit = np.isnan(day.truth.vm_pu) & ~np.isnan(result.vm_pu.to_numpy())
    return named & ~lit.any(1) & ~day.truth.scenario.closed[:, place]


def happened(grid: Grid, true: Scenario, changes: pd.DataFrame) -> Flags:
    """Within two snapshots the device moved the way listed, and stood at the position listed.

    Before the first snapshot everything is in its normal position.
    """
    keys = [("switch", own.name) for own in grid.switches]
    keys += [("tap", own.name) for own in grid.taps]
    keys += [("capacitor", own.name) for own in grid.capacitors]
    at = grid.layout.controls
    normal = np.concatenate([grid.closed, grid.nominal[at]])
    positions = np.hstack([true.closed, true.y[:, at]]).round()
    moves = np.sign(np.diff(positions, axis=0, prepend=normal[None]))
    flags = []
    for change in changes.itertuples():
        k, row = keys.index((change.kind, change.name)), true.time.get_loc(change.time)
        near = slice(max(row - _NEAR, 0), row + _NEAR + 1)
        before, after = ({"open": 0, "closed": 1}.get(p, p) for p in (change.before, change.after))
        flags.append(np.sign(after - before) in moves[near, k] and after in positions[near, k])
    return np.array(flags, dtype=bool)
