"""Learning from recorded readings, which have no true voltages and no labels.

The history is parted into stretches by switching state and by which meters were there. `Fit` finds
what is wrong with the grid and the meters. What is left of the readings then gives the meters' real
noise and the feeder's own load regimes.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import linalg, sparse

from gridinv.calibration.findings import corrections, doubts
from gridinv.calibration.fit import Fit
from gridinv.calibration.load_priors import Linearised, own_pattern, own_regimes
from gridinv.calibration.moments import Stretch
from gridinv.errors import ReadingError, listing
from gridinv.physics.arrays import Indices, Reals
from gridinv.priors.loads import SOURCE_SPREAD_PU, LoadPrior
from gridinv.priors.tolerances import (
    EXACT,
    Tolerances,
    Uncertainty,
    incidence,
    unbalance_spread,
)
from gridinv.readings.absence import FEWEST_ROWS, absence_groups
from gridinv.trained.parameters import ModelParameters

FEWEST_SNAPSHOTS = 96
# More snapshots than these, in runs spread through the history, add nothing but time.
_MOST_RUNS, _RUN = 30, 288
# A large grid has as many runs as make up this many values, and so many at least.
_MOST_VALUES, _FEWEST_RUNS = 15_000_000, 3
_MOST_STRETCHES, _FEWEST_ABSENT = 6, 4
# A sensor belongs to a stretch, and a snapshot too, if it has this share of its readings.
_PRESENT = 0.3
# The history's share of the prior. The rest keeps what it never showed within reach.
TRUST = 0.85
# A sensor's noise shows only if it makes this share of what the others leave unexplained of it.
_OWN_SHARE = 0.35
# More noise than stated must show even if the loads had this much more variance.
_LOAD_DOUBT = 16.0
# It is raised by no less than this factor, and lowered by no less than its square.
_NOISE_STEP = 1.4
# So much more noise may hide a gross error of the grid, so the fit is tried from another start.
_LOUD = 4.0
# Real noise has heavier tails than the tests expect, so a lowered one keeps this margin.
_MARGIN = 1.3
# A direction counts as settled if the history takes this share off its variance.
_SETTLED = 0.02
_FAINT_NOISE = 0.4  # of a meter's own, in a noise that it shares
_LEAST_UNBALANCE = 0.05  # of its tolerance


@dataclass(frozen=True)
class History:
    """Recorded readings in time order.

    Attributes:
        seconds: Each row's time, or None if the rows have none.
        minute: Each row's minute past the hour.
        width: The `Grid.size`, if fewer rows should be used on a large grid.
    """

    values: Reals
    seconds: Reals | None
    minute: Indices
    width: int = 1

    def some_rows(self) -> Indices:
        runs, row = -(-len(self.values) // _RUN), np.arange(len(self.values))
        most = int(np.clip(_MOST_VALUES // (self.width * _RUN), _FEWEST_RUNS, _MOST_RUNS))
        chosen = np.linspace(0, runs - 1, min(runs, most)).round()
        return row[np.isin(row // _RUN, chosen)]


def calibrate(
    filed: ModelParameters,
    tolerances: Tolerances,
    history: History,
    states: Indices,
    progress: Callable[[float], None],
) -> Fit:
    """`states` is the switching state of each row of the history, or −1 to leave the row out."""
    parts = []
    for state in np.unique(states[states >= 0]).tolist():
        alike = np.flatnonzero(states == state)
        for own, _ in absence_groups(np.isnan(history.values[alike]), _FEWEST_ABSENT):
            given = ~np.isnan(history.values[alike[own]])
            given = given[some := given.any(1)]
            columns = np.flatnonzero(given.sum(0) > _PRESENT * len(given))
            rows = alike[own][some][given[:, columns].sum(1) > _PRESENT * len(columns)]
            parts += [(state, rows, columns)] if len(rows) >= FEWEST_ROWS else []
    if not parts:
        raise ReadingError(
            f"Too few snapshots of the history have readings that can be used. Give at least "
            f"{FEWEST_SNAPSHOTS}, mostly in one switching state, and look at them with "
            "`gridinv check`."
        )
    parts = sorted(parts, key=lambda part: -len(part[1]))[:_MOST_STRETCHES]
    total = sum(len(rows) for _, rows, _ in parts)

    def fitted(trusting: bool) -> tuple[float, Fit]:
        """And its noisiest sensor's noise, over what that states."""
        stretches = [Stretch(filed, tolerances, *part, len(part[1]) / total) for part in parts]
        fit = Fit(filed, tolerances, history.values, history.seconds, stretches)
        fit.run((lambda _: None) if trusting else progress, trusting)
        return float(_real_noise(fit).max()), fit

    loudest, fit = fitted(False)
    if loudest > _LOUD and tolerances != EXACT and (again := fitted(True))[0] < loudest / 2:
        return again[1]
    return fit


def taught(
    fit: Fit, tolerances: Tolerances, states: Indices, seconds: Reals | None
) -> ModelParameters:
    """All that the fit teaches. The inverses and the clusters must be learned afterwards."""
    params, found, noise = fit.params, corrections(fit), _real_noise(fit)
    seen = (
        np.bincount(states[states >= 0], minlength=len(params.priors.domains)) / (states >= 0).sum()
    )
    parts = [_loads(params, stretch, fit, noise) for stretch in fit.stretches]
    own = [load_prior for part in parts for load_prior in own_regimes(*part)]
    fullest = int(np.argmax([len(s.rows) * len(s.columns) for s in fit.stretches]))
    at = None if seconds is None else seconds[fit.stretches[fullest].rows]
    params = params.with_priors(
        domains=tuple(
            replace(domain, probability=TRUST * share + (1 - TRUST) * domain.probability)
            for domain, share in zip(params.priors.domains, seen, strict=True)
        ),
        loads=(
            *(
                replace(load_prior, name=f"history {k}")
                for k, load_prior in enumerate(own, start=1)
            ),
            *(
                replace(load_prior, weight=(1 - TRUST) * load_prior.weight)
                for load_prior in params.priors.loads
            ),
        ),
        uncertainty=_uncertainty(fit, tolerances),
        pattern=None if at is None else own_pattern(at, *parts[fullest]),
    ).with_stats(noise=params.stats.noise * noise, bias=fit.bias)
    calibration = replace(params.calibration, corrections=found)
    return replace(
        params,
        calibration=calibration,
        notes=(*params.notes, *_notes(fit, seen, len(own), noise), *doubts(fit, found)),
    )


def _real_noise(fit: Fit) -> Reals:
    """Each sensor's noise over the noise that it states."""
    squares, weights = np.zeros((2, len(fit.params.sensors)))
    for stretch in fit.stretches:
        noise = stretch.spreads.noise
        own = np.diag(noise**2)
        doubted = linalg.inv(_LOAD_DOUBT * (stretch.model - own) + own).diagonal()
        weight = np.where(noise > 1, doubted, linalg.inv(stretch.model).diagonal())
        shows = noise**2 * weight > _OWN_SHARE * noise.clip(max=1)
        squares[stretch.columns] += stretch.share * shows * noise**2
        weights[stretch.columns] += stretch.share * shows
    noise = np.sqrt(np.divide(squares, weights, out=np.ones_like(squares), where=weights > 0))
    noise[fit.params.positions] = 1
    return np.select([noise > _NOISE_STEP, noise < _NOISE_STEP**-2], [noise, _MARGIN * noise], 1)


def _loads(
    params: ModelParameters, stretch: Stretch, fit: Fit, noise: Reals
) -> tuple[Linearised, LoadPrior, sparse.csr_array, Reals, float, float]:
    """What `own_regimes` takes. All that is not load or source counts as noise, and is whitened."""
    at, codes = params.grid.layout, stretch.load_prior.factor.shape[1]
    others = np.vstack([stretch.factor[:, codes:].T @ stretch.slope, stretch.shared_noise])
    lower = linalg.cholesky(others.T @ others + np.diag(noise[stretch.columns] ** 2), lower=True)
    z = stretch.z - (fit.bias / params.stats.noise)[stretch.columns]
    z = z - stretch.causes[at.size :] @ stretch.slope[at.size :]
    origin = stretch.near.y.copy()
    origin[at.controls] = params.grid.nominal[at.controls]
    white = (linalg.solve_triangular(lower, part.T, lower=True).T for part in (z, stretch.slope))
    data = Linearised(next(white), next(white)[: at.size], origin)
    own = sparse.csr_array(stretch.factor[: at.size, :codes])
    sources = SOURCE_SPREAD_PU * np.eye(at.size)[:, at.sources]
    return data, stretch.load_prior, own, sources, TRUST * stretch.share, stretch.tails


def _uncertainty(fit: Fit, tolerances: Tolerances) -> Uncertainty | None:
    """The posterior of the errors and the gains; the tolerance of the errors that did not show."""
    at, gaussian, params = fit.unknowns, fit.evidence.mixture.gaussian, fit.params
    places, sensors = params.stamps.places, len(params.sensors)
    size, own = places.size + sensors, np.flatnonzero(gaussian.spread[: at.gains.stop])
    each, spread = sparse.eye_array(size, format="csc"), gaussian.spread[own]
    fitted = sparse.hstack([incidence(at.tolerated, size), each[:, places.size :]], format="csc")
    shown = set(at.tolerated)
    unseen = [error for error in at.everything if error not in shown]
    blocks = [
        fitted[:, own] * spread,
        incidence(unseen, size) * np.array([error.spread for error in unseen]),
        each[:, places.unbalance]
        * _unbalance(fit.stretches, unbalance_spread(params.grid, tolerances)),
        each[:, places.size :]
        @ sparse.csr_array(_shared_noise(fit).T * params.stats.noise[:, None]),
    ]
    factor = sparse.csr_array(sparse.hstack(blocks))
    if not factor.count_nonzero():
        return None
    left, axes = np.linalg.eigh(gaussian.covariance[np.ix_(own, own)] / np.outer(spread, spread))
    settled = (axes * np.sqrt(1 - np.sqrt(left.clip(0, 1))))[:, left < 1 - _SETTLED]
    return Uncertainty(factor, np.pad(settled, ((0, factor.shape[1] - len(own)), (0, 0))))


def _shared_noise(fit: Fit) -> Reals:
    """A few rows with the covariance of the noise that voltmeters have in common."""
    total, pairs = np.zeros((2, *[len(fit.params.sensors)] * 2))
    for stretch in fit.stretches:
        cells = np.ix_(stretch.columns, stretch.columns)
        total[cells] += stretch.share * stretch.shared_noise.T @ stretch.shared_noise
        pairs[cells] += stretch.share
    own = np.flatnonzero(total.diagonal())
    variances, axes = np.linalg.eigh((total / pairs.clip(min=1e-9))[np.ix_(own, own)])
    rows = np.zeros(((variances > _FAINT_NOISE**2).sum(), len(total)))
    rows[:, own] = (axes * np.sqrt(variances.clip(min=0)))[:, variances > _FAINT_NOISE**2].T
    return rows


def _unbalance(stretches: Sequence[Stretch], tolerance: Reals) -> Reals:
    """The size of each part of it, about zero."""
    own = slice(-len(tolerance), None)
    squares = sum(
        s.share * (s.factor[own].power(2).sum(axis=1) + s.causes[own] ** 2) for s in stretches
    )
    size = np.sqrt(np.reshape(squares, (-1, 2)).mean(1)).repeat(2)
    return np.maximum(size, _LEAST_UNBALANCE * tolerance)


def _notes(fit: Fit, seen: Reals, load_priors: int, noise: Reals) -> Iterator[str]:
    params, count = fit.params, sum(len(stretch.rows) for stretch in fit.stretches)
    states = (
        f"{params.domain_names[k]!r} {seen[k]:.0%}" for k in np.argsort(-seen) if seen[k] > 0.005
    )
    yield (
        f"{count:,} snapshots of the history gave {load_priors} load regimes, and the switching "
        f"states {listing(states)}."
    )
    for k in np.flatnonzero(noise > 1):
        yield (
            f"Sensor {params.sensors[k].name!r} has {noise[k]:.2g} times the noise that it states. "
            "The model uses the real figure."
        )
    if (noise < 1).any():
        names = (
            f"{params.sensors[k].name!r} ({noise[k]:.2g} times)" for k in np.flatnonzero(noise < 1)
        )
        yield f"The model uses less noise than is stated for {listing(names, 4)}."
