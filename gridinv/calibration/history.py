"""Learning from recorded readings, which have no true voltages and no labels.

The history is parted into segments by switching state. `Fit` finds what is wrong with the grid and
the meters. What is left of the readings then gives the meters' real noise and the feeder's own
priors on its loads.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from gridinv.calibration.findings import LISTED, SURE, corrections, doubts, tap_steps
from gridinv.calibration.fit import Fit
from gridinv.calibration.generation import Plant, unlisted_plant
from gridinv.calibration.load_priors import Loads
from gridinv.calibration.remainder import real_noise, uncertainty
from gridinv.calibration.segment import SAMPLES, Segment
from gridinv.errors import ReadingError, listing
from gridinv.physics.arrays import Indices, Reals
from gridinv.physics.edits import edited
from gridinv.priors.loads import standard_load_priors
from gridinv.priors.tolerances import Tolerances, unbalance_spread
from gridinv.readings.absence import FEWEST_ROWS
from gridinv.trained.parameters import ModelParameters

FEWEST_SNAPSHOTS = 96
# More snapshots than these, in runs spread through the history, add nothing but time.
_MOST_RUNS, _RUN = 32, 96
# A large grid has as many runs as make up this many values, and so many at least.
_MOST_VALUES, _FEWEST_RUNS = 8_000_000, 8
_MOST_SEGMENTS = 4
# A snapshot is used if it has this share of the readings that the fullest ones have.
_PRESENT = 0.2
# The history's share of the prior. The rest keeps what it never showed within reach.
TRUST = 0.85
# A meter of another grid has this many times its noise, so that it counts for nothing.
_FOREIGN_NOISE = 1e3


@dataclass(frozen=True)
class History:
    """Recorded readings in time order.

    Attributes:
        seconds: Each row's time, or None if the rows have none.
        minute: Each row's minute past the hour.
        width: The `Grid.size`, if fewer rows should be used on a large grid.
        time: The rows' labels, as the user gave them.
    """

    values: Reals
    seconds: Reals | None
    minute: Indices
    width: int = 1
    time: pd.Index | None = None

    def some_rows(self) -> Indices:
        runs, row = -(-len(self.values) // _RUN), np.arange(len(self.values))
        most = int(np.clip(_MOST_VALUES // (self.width * _RUN), _FEWEST_RUNS, _MOST_RUNS))
        chosen = np.linspace(0, runs - 1, min(runs, most)).round()
        return row[np.isin(row // _RUN, chosen)]

    def date(self, row: int) -> str:
        return str(row if self.time is None else self.time[row])


def calibrate(
    filed: ModelParameters,
    tolerances: Tolerances,
    history: History,
    states: Indices,
    progress: Callable[[float], None],
) -> Fit:
    """`states` is the switching state of each row of the history, or −1 to leave the row out."""
    segments = _segments(filed, tolerances, history, states)
    fit = Fit(filed, tolerances, history.values, history.seconds, segments)
    fit.run(progress)
    return fit


def taught(fit: Fit, tolerances: Tolerances, states: Indices, history: History) -> ModelParameters:
    """All that the fit teaches. The inverses and the clusters must be learned afterwards."""
    filed, foreign, metered = fit.filed, fit.foreign, fit.segments[0].inputs.metered
    plant = unlisted_plant(
        fit.params, fit.right, history.seconds, metered[~foreign[metered]], LISTED
    )
    found, noise = corrections(fit, plant, history.date), real_noise(fit.params, fit.segments)
    assert fit.params.calibration.edits is not None
    edits = replace(
        fit.params.calibration.edits,
        steps=tap_steps(fit),
        plants=tuple(
            (load, own.size / len(filed.views[own.sensor].loads))
            for own in plant
            if own.probability >= SURE and own.output is not None
            for load, _ in filed.views[own.sensor].loads
        ),
        removed=tuple(
            sorted({j for k in np.flatnonzero(foreign) for j, _ in filed.views[k].loads})
        ),
    )
    grid = edited(filed.grid, edits)
    grid, calibration = (
        edited(filed.grid, edits),
        replace(fit.params.calibration, edits=edits, corrections=found),
    )
    params = replace(fit.params, grid=grid, calibration=calibration).with_priors(
        loads=standard_load_priors(grid),
        uncertainty=uncertainty(fit, unbalance_spread(grid, tolerances)),
    )
    params = _with_loads(params, fit.segments, states, history, plant)
    notes = (*_noise_notes(params, np.where(foreign, 1, noise)), *doubts(fit, found, history.date))
    noise = params.stats.noise * np.where(foreign, _FOREIGN_NOISE, noise)
    return replace(params.with_stats(noise=noise, bias=fit.bias), notes=(*params.notes, *notes))


def with_load_priors(params: ModelParameters, history: History) -> ModelParameters:
    """For a grid that has been fitted to this history by other means."""
    states = np.full(len(history.values), -1)
    states[history.some_rows()] = 0
    segments = _segments(params, Tolerances(), history, states)
    for segment in segments:
        foreign, steps = np.zeros(len(params.sensors), dtype=bool), np.zeros(len(params.moving))
        segment.begin(params, history.values - params.stats.bias, foreign, steps)
        segment.weigh(None, SAMPLES)
    return _with_loads(params, segments, states, history, ())


def _segments(
    filed: ModelParameters, tolerances: Tolerances, history: History, states: Indices
) -> list[Segment]:
    """The largest first."""
    given = np.isfinite(history.values[:, ~filed.positions]).sum(1)
    states = np.where(given > _PRESENT * given.max(), states, -1)
    counts = np.bincount(states[states >= 0], minlength=1)
    used = [k for k in np.argsort(-counts)[:_MOST_SEGMENTS].tolist() if counts[k] >= FEWEST_ROWS]
    if not used:
        raise ReadingError(
            f"Too few snapshots of the history have readings that can be used. Give at least "
            f"{FEWEST_SNAPSHOTS}, mostly in one switching state, and look at them with "
            "`gridinv check`."
        )
    total, unbalance = int(counts[used].sum()), unbalance_spread(filed.grid, tolerances)
    return [Segment(k, np.flatnonzero(states == k), total, unbalance) for k in used]


def _with_loads(
    params: ModelParameters,
    segments: Sequence[Segment],
    states: Indices,
    history: History,
    plant: Sequence[Plant],
) -> ModelParameters:
    """With the history's priors on the loads and on the switching states."""
    seen = (
        np.bincount(states[states >= 0], minlength=len(params.priors.domains)) / (states >= 0).sum()
    )
    counts = np.array([len(segment.rows) for segment in segments])
    loads, weights = [Loads(params, own, plant) for own in segments], TRUST * counts / counts.sum()
    own = [
        prior for part, weight in zip(loads, weights, strict=True) for prior in part.priors(weight)
    ]
    seconds = None if history.seconds is None else history.seconds[segments[0].rows]
    names = (
        f"{params.domain_names[k]!r} {seen[k]:.0%}" for k in np.argsort(-seen) if seen[k] > 0.005
    )
    priors = f"{len(own)} prior" + "s" * (len(own) > 1)
    note = (
        f"{counts.sum():,} snapshots of the history gave {priors} on the loads, and the "
        f"switching states {listing(names)}."
    )
    params = params.with_priors(
        domains=tuple(
            replace(domain, probability=TRUST * share + (1 - TRUST) * domain.probability)
            for domain, share in zip(params.priors.domains, seen, strict=True)
        ),
        loads=(
            *(replace(prior, name=f"history {k}") for k, prior in enumerate(own, start=1)),
            *(replace(prior, weight=(1 - TRUST) * prior.weight) for prior in params.priors.loads),
        ),
        pattern=None if seconds is None else loads[0].pattern(seconds, weights[0]),
    )
    return replace(params, notes=(*params.notes, note))


def _noise_notes(params: ModelParameters, noise: Reals) -> Iterator[str]:
    for way, own in (("more", noise > 1), ("less", noise < 1)):
        order = np.flatnonzero(own)[np.argsort(-np.abs(np.log(noise[own])))]
        if len(order):
            names = (f"{params.sensors[k].name!r} ({noise[k]:.2g} times)" for k in order)
            yield f"The model uses {way} noise than is stated for {listing(names, 4)}."
