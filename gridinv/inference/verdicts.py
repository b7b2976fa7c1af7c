"""What the leading hypotheses mean for the user: readings set aside, warnings, and notes."""

from collections.abc import Mapping

import numpy as np

from gridinv.errors import listing
from gridinv.inference.averaging import Average
from gridinv.inference.hypotheses import MeterFault
from gridinv.inference.profiles import LEAST_TRUST
from gridinv.inference.proposers.meters import INTERVALS
from gridinv.inference.proposers.outages import DOUBTFUL
from gridinv.inference.scorer import RIVAL, Scorer
from gridinv.inference.screening import FEWEST_JUDGED, Reason, Screened
from gridinv.inference.statuses import Cause
from gridinv.physics.arrays import Flags, Indices
from gridinv.physics.topology import element_name
from gridinv.trained.parameters import ModelParameters

SIGNS = "Power counts as positive into a branch at its side, and into a load or a bus."
REJECTED = "They were rejected."
_FEW = (
    " Only {} of the snapshots show this, so the grid file may be at fault instead: "
    "gridinv train --history tells them apart."
)


def record(
    scorer: Scorer, average: Average, trust: Mapping[str, float], screened: Screened
) -> None:
    """`trust` is the share of the snapshots in which each profile holds, by its name."""
    params, judged = scorer.params, len(scorer.rows) >= FEWEST_JUDGED
    if len(scorer.entries) > 1 or scorer.observed.any:
        _supply(scorer, average, screened)
    faults: dict[MeterFault, Flags] = {}
    for k, entry in enumerate(scorer.entries):
        hypothesis, leads = entry.hypothesis, scorer.leader == k
        if not leads.any():
            continue
        for fault in hypothesis.faults:
            faults[fault] = faults.get(fault, leads) | leads
        if hypothesis.misfiled:
            _misfiled(scorer, average, np.flatnonzero(leads), screened)
        if hypothesis.noisy:
            screened.distrust(leads, Cause.COLUMNS)
            screened.notes.append(
                f"The readings of {_names(params, hypothesis.noisy, 3)} are far noisier than their "
                "std_dev says, or far from the grid. Check std_dev and its unit in the sensor "
                "table."
            )
    for fault, rows in faults.items():
        screened.reject_columns(list(fault.sensors), fault.reason, rows)
        if fault.reason != Reason.OUTLIER:
            few = judged and bool(rows.mean() < 0.5)
            screened.notes.append(fault_note(params, fault) + _FEW.format(rows.sum()) * few)
    for k, entry in enumerate(scorer.entries) if judged else ():
        signs = [own for own in entry.hypothesis.faults - {*faults} if own.reason == Reason.SIGN]
        close = average.behind[:, k] > -RIVAL
        if entry.hypothesis.lines and (close.mean() > 0.5 or (scorer.leader == k).any()):
            lines = (element_name(params.grid.branches[j]) for j in entry.hypothesis.lines)
            screened.notes.append(
                f"The impedance along {listing(lines, 3)} may be far from the filed one. The error "
                "bars allow for that. Check its length and its conductor."
            )
        if signs and close.mean() > 0.5:
            screened.notes.append(
                f"{_names(params, signs[0].sensors)} may have the sign flipped, or the flow is "
                "reversed throughout. The readings were used as given, and the error bars cover "
                f"both. {SIGNS}"
            )
    for name, share in trust.items():
        if name and judged and not share > LEAST_TRUST:
            why = "do not cover these times" if np.isnan(share) else "do not fit the readings"
            screened.notes.append(f"{name} {why}, so the estimates make little use of them.")


def fault_note(params: ModelParameters, fault: MeterFault) -> str:
    names = _names(params, fault.sensors)
    if fault.reason == Reason.SIGN:
        return f"The readings of {names} have their sign flipped. {REJECTED} {SIGNS}"
    if fault.reason == Reason.SWAP:
        every = " So are P and Q at every other meter." if len(fault.sensors) > 2 else ""
        first, second = (repr(params.sensors[k].name) for k in fault.sensors[:2])
        return (
            f"The readings of {first} and {second} are swapped.{every} {REJECTED} Exchange the "
            "columns, or their rows in the sensor table."
        )
    times = max(fault.factor, 1 / fault.factor)
    size = f"{times:.3g} times too {'small' if fault.factor > 1 else 'large'}"
    if interval := INTERVALS.get(fault.factor):  # type: ignore[call-overload]
        return (
            f"The readings of {names} are {size}, as the energy of {interval} in kWh is beside a "
            f"power in kW. {REJECTED} Give their unit and their interval in the sensor table."
        )
    return (
        f"The readings of {names} are about {size}. {REJECTED} Check their phases and their ratio."
    )


def _names(params: ModelParameters, sensors: tuple[int, ...], most: int = 5) -> str:
    return listing((repr(params.sensors[k].name) for k in sensors), most)


def _supply(scorer: Scorer, average: Average, screened: Screened) -> None:
    """An outage accounts for its dead meters. Where one is neither shown nor ruled out, say so."""
    at, state, grid = scorer.observed.sensors, average.answer.state, scorer.params.grid
    live = np.array([at.feeding(own).live[grid.shown] for own in (at.normal, *scorer.topologies)])
    is_outage = (live[0] & ~live[1:]).any(1)
    unsure = np.zeros(len(state), dtype=bool)
    for entry, odds in zip(scorer.entries, average.behind.T, strict=True):
        unsure |= (odds > -DOUBTFUL) & (is_outage[entry.state] != is_outage[state])
    for k in np.unique(state[suspected := scorer.observed.suspected]).tolist():
        rows, topology = suspected[state[suspected] == k], scorer.topologies[k]
        unsure[rows] |= scorer.observed.unexplained(rows, topology)
        screened.restore(rows, at.de_energised(topology), Reason.DEAD, Reason.ABSENT)
    screened.distrust(unsure, Cause.SUPPLY)


def _misfiled(scorer: Scorer, average: Average, rows: Indices, screened: Screened) -> None:
    """Flows beyond all range are trusted only if most snapshots have them: the file is at fault."""
    usual = len(scorer.rows) >= FEWEST_JUDGED and len(rows) > len(scorer.rows) / 2
    if (wild := scorer.observed.wild) is not None:
        screened.restore(rows, ~scorer.params.voltmeters, Reason.RANGE)
        if not usual and any(load.power for load in scorer.params.grid.loads):
            average.answer.fits[rows[(~np.isnan(wild[rows])).any(1)]] = False
