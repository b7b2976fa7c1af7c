"""The snapshots of one switching state, and their likelihood with the latent loads integrated out.

Each snapshot is solved with its metered loads, and the checks leave residuals r. Those are nearly
linear in the latent causes and the noise, whose variances are learned from them.

A history is worth far less than its length suggests. Only white noise averages out. The latent
loads follow the same clock and weather as everything else, and so does whatever the model misses:
each could line up with the effect of any error. So the likelihood is −½ mean(rᵀ W r) with

    W⁻¹ = (latent causes + persistent noise) / 4 + white noise × (1 / snapshots + floor²)

Noise counts as persistent as far as it lasts from one snapshot to the next, or is louder than that
of the other meters and than its own meter states. So does any pattern that no cause explains.

An error's effect is worked out from the estimated loads, and those are correlated with r. To take
off that bias, some snapshots are simulated from the model itself, and count with a negative weight.

Readings are in units of their stated noise.
"""

from collections import defaultdict
from functools import cached_property

import numpy as np
from scipy import linalg, sparse

from gridinv.calibration.effects import Effect, Misfit
from gridinv.calibration.gaps import Gaps, affordable, inverse
from gridinv.calibration.inputs import Inputs, Kinship
from gridinv.calibration.spreads import Spreads
from gridinv.decoder.linear import operating_point
from gridinv.physics.arrays import Flags, Indices, Phasors, Reals
from gridinv.physics.meters import Meters
from gridinv.physics.network import Network
from gridinv.physics.powerflow import power_flow
from gridinv.physics.sensitivity import ReadingSensitivity
from gridinv.trained.parameters import ModelParameters

SAMPLES = 4.0
"""The independent snapshots that anything persistent counts as, however long the history."""
# A load's unbalance has little to do with anything else, so it counts as more.
_UNEVEN_SAMPLES = 24.0
# No average is better than this share of the noise, real or stated.
_FLOOR = 0.04
_SIMULATED = 128
# A pattern is unexplained if it has this many times the most variance that chance gives.
_BEYOND_CHANCE = 1.3
# So many latent causes have a scale that is fitted along with the errors.
_MOST_SCALES = 400
# The phases of one load differ in their mean by this share of what separate loads would.
_UNEVEN = 0.25
# A latent load's mean has Student's t for its prior, with so many degrees of freedom.
_FREEDOM = 3.0
# Until the ratios are known, a voltmeter's mean may be this far off, in pu.
_FIRST_OFFSET_PU = 0.03
_SHARED_NOISE = 0.2  # to start from
# A control moves by this share of its range from snapshot to snapshot, to start from.
_MOVES = 0.25
# It has stood still if it varies by less than this many steps.
_STILL = 0.3
# A residual this many of its robust standard deviations is a gross error.
_GROSS, _MAD_TO_STD = 6.0, 1.4826
# The operations that a round may spend on the gaps, and on the variances.
_GAP_WORK, _SPREAD_WORK = 2e10, 1e10
_FEWEST_STEPS, _MOST_STEPS = 3, 21
_IGNORED = 1e8  # the variance of a reading that is to say nothing


class Segment:
    """Snapshots in one switching state.

    Args:
        rows: Those in the history.
        total: The snapshots of all segments, which share what does not average out.
        unbalance: The tolerance of each part of the sources' unbalance.

    Attributes:
        near: The grid and the checks, linearised at the mean load.
        x, fitted: Each snapshot's likeliest solution, and each sensor's reading in it. The
            simulated snapshots follow the recorded ones.
        y, causes: The recorded snapshots' inputs, and their latent causes about the mean.
        missing: (snapshots, sensors), with the gross errors.
        columns: (sensors, checks). What one unit of each reading adds to the residuals.
        root: (causes, checks): the latent inputs, the sources' unbalance, and the noise that
            voltmeters share.
        unexplained: Rows for the patterns in the residuals that none of those gives.
        persistent, own_noise: The variance of each check's noise that lasts; and that of each
            sensor's, but for what is louder than a meter should be.
        white: Whether no noise lasts more than by chance.
    """

    def __init__(self, state: int, rows: Indices, total: int, unbalance: Reals) -> None:
        self.state, self.rows, self._total, self._unbalance = state, rows, total, unbalance
        self._kinship: list[Kinship] = []
        self._spreads: Spreads | None = None

    @property
    def spreads(self) -> Spreads:
        assert self._spreads is not None
        return self._spreads

    def begin(self, params: ModelParameters, values: Reals, foreign: Flags, steps: Reals) -> None:
        """Solve the snapshots.

        Args:
            known, values: The grid and the history as they are now believed to be.
            steps: How far each moving control stands from its position in `known`.
        """
        first = self._spreads is None
        if first:
            gaps = np.isnan(values[self.rows])
            self.rows = self.rows[affordable(gaps & ~gaps.all(0), _GAP_WORK)]
            self._gross = np.zeros((len(self.rows), values.shape[1]), dtype=bool)
        self._params, self.foreign = params, foreign
        network = Network(params.grid, params.priors.domains[self.state].closed)
        every = Meters(network, params.sensors)
        self.readings = every.unwrap(values[self.rows]) / params.stats.noise
        self._lay_out(params, every)
        at = params.grid.layout
        self._origin = self.inputs.origin.copy()
        self._origin[at.controls.start + params.moving] += steps
        self._meters = Meters(network, [params.sensors[k] for k in self.inputs.checks])
        self._solve()
        if first:
            offset = (params.voltmeters * _FIRST_OFFSET_PU / params.stats.noise)[self.inputs.checks]
            self._estimate(None)
            self._follow_mean(self._mean, self.covariance() / SAMPLES + np.diag(offset**2))
            self._solve()

    def _lay_out(self, params: ModelParameters, every: Meters) -> None:
        absent = np.isnan(self.readings)
        self._gross &= (~absent & ~self._gross).any(0)
        reads = sparse.csr_array(every.direct)
        reads.eliminate_zeros()
        moving = {
            int(k): _MOVES * own.spread
            for k, own in zip(params.moving, params.settings, strict=True)
        }
        self.reads, present = reads, (~absent).sum(0) > 1
        self.inputs = inputs = Inputs(
            params.grid, params.sensors, params.views, reads, present, self.foreign, moving
        )
        self._together = _sampled_together(params, inputs.checks)
        kinship = [*inputs.kinship]
        kinship += [(("unbalance", k // 2),) * 2 for k in range(len(self._unbalance))]
        kinship += [
            (("meters", sum(own) > 3), ("meters", k)) for k, own in enumerate(self._together)
        ]
        kinship += [(params.sensors[k].measurement_type, k) for k in inputs.checks]
        self.latent = len(inputs.kinship) + len(self._unbalance)
        if kinship != self._kinship:
            self._spreads = Spreads(kinship, len(inputs.checks), self._spreads)
            self.causes = np.zeros((len(self.rows), self.latent + len(self._together)))
            self._mean_scale = np.ones(self.latent)
            self._mean_scale[: len(inputs.uneven)] = np.where(inputs.uneven, _UNEVEN, 1.0)
            self._mean_scale[np.flatnonzero(inputs.control >= 0)] = 0  # they are unknowns
            self._mean_prior = self._mean_scale
            self.mean_causes, self._kinship = np.zeros(self.latent), kinship

    def _inputs_of(self, metered: Reals, causes: Reals) -> Reals:
        inputs, noise = self.inputs, self._params.stats.noise[self.inputs.metered]
        own = metered * noise * ~self.foreign[inputs.metered]
        return own @ inputs.by_meter + causes[:, : len(inputs.kinship)] @ inputs.by_cause

    def _solve(self) -> None:
        inputs, noise, network = self.inputs, self._params.stats.noise, self._meters.network
        self.missing = np.isnan(self.readings) | self._gross
        self.missing[:, np.setdiff1d(np.arange(len(noise)), [*inputs.metered, *inputs.checks])] = 0
        given = np.ma.array(self.readings, mask=self.missing)[:, inputs.metered]
        self._metered = np.where(given.mask, given.mean(0).filled(0), given.data)
        self._gap_variance = np.full(len(noise), np.inf)
        self._gap_variance[inputs.metered] = given.var(0).filled(0) + 1
        self._used = self.causes[:, : len(inputs.kinship)] + self.mean_causes[: len(inputs.kinship)]
        self.y = self._origin + self._inputs_of(self._metered, self._used)
        idle = self._origin.copy()
        idle[: network.grid.layout.q.stop] = 0
        self.near = near = ReadingSensitivity(
            self._meters, *operating_point(network, idle, self.y.mean(0))
        )
        vars(self).pop("white_by_mismatch", None)
        flow = power_flow(network, self.y, drawn=True, tolerance=1e-6, most_steps=30)
        self.x = flow.x
        self.x[~flow.solved] = near.x + near.solutions(self.y[~flow.solved] - near.y)

        checks = noise[inputs.checks]
        self.by_mismatch = np.ascontiguousarray(near.by_mismatch.T / checks)
        self._by_phasor = sparse.csr_array(self._meters.by_phasor(near.x).T / checks)
        self.level = self._meters.read(near.x, near.y) / checks
        self.slope = slope = near.by_input / checks
        self.columns = np.zeros((len(noise), len(checks)))
        self.columns[inputs.checks, np.arange(len(checks))] = 1
        self.columns[inputs.metered] = -(inputs.by_meter @ slope) * noise[inputs.metered, None]
        mismatch = _unbalance_mismatch(near) * self._unbalance[:, None]
        self._unbalanced = near.after(mismatch)
        parts = inputs.by_cause @ slope, (mismatch @ self.by_mismatch).real
        self.root = np.vstack([*parts, _SHARED_NOISE * self._together])
        self._by_meters = self.columns[inputs.metered[~self.foreign[inputs.metered]]]
        self._fixed = self._by_meters.T @ self._by_meters
        self.missing[:, inputs.metered[self.foreign[inputs.metered]]] = False

    def covariance(self) -> Reals:
        return self.spreads.covariance(self.root, self._fixed)

    def _estimate(self, earlier: Effect | None) -> tuple[Reals, Reals]:
        """Learn the variances. Returns C⁻¹ r for each snapshot, and the excess in its gaps."""
        inputs, count = self.inputs, len(self.rows)
        predicted = self._meters.read(self.x, self.y) / self._params.stats.noise[inputs.checks]
        residuals = self.readings[:, inputs.checks] - predicted
        residuals += self._used @ self.root[: len(inputs.kinship)]
        if earlier is not None:
            residuals -= earlier.series[:, :count].T @ earlier.columns
        self._mean = np.ma.array(residuals, mask=self.missing[:, inputs.checks]).mean(0).filled(0)
        self._residuals = np.nan_to_num(residuals - self._mean)

        covariance = self.covariance()
        gaps = Gaps(inverse(covariance), self.columns, self._gap_variance, self.missing)
        weighted, excess = gaps.weigh(self._residuals)
        filled, self._mean_precision = weighted @ covariance, gaps.mean
        scatter = filled.T @ filled / count + covariance - covariance @ gaps.mean @ covariance
        work = len(scatter) ** 2 * (len(scatter) + len(self.root)) + 1
        steps = int(np.clip(_SPREAD_WORK // work, _FEWEST_STEPS, _MOST_STEPS))
        self.spreads.fit(self.root, self._fixed, scatter, count, steps)
        self.unexplained = _unexplained(scatter, covariance := self.covariance(), count)
        self._precision = inverse(covariance + self.unexplained.T @ self.unexplained)
        weighted = filled @ self._precision
        self.causes = weighted @ self.root.T * self.spreads.causes**2
        self._find_gross(weighted, excess)
        return weighted, excess

    def _find_gross(self, weighted: Reals, excess: Reals) -> None:
        """For the next round. A reading that is left out now is tested again."""
        inputs = self.inputs
        own = np.append(inputs.metered, inputs.checks)
        columns = self.columns[inputs.metered]
        weight = np.append((columns @ self._precision * columns).sum(1), self._precision.diagonal())
        weight = np.sqrt(weight) + 1e-12
        off = np.abs(np.hstack([weighted @ columns.T, weighted])) / weight * ~self.foreign[own]
        filled = np.zeros_like(self.readings)
        filled[:, inputs.metered] = self.readings[:, inputs.metered] - self._metered
        again = np.abs(np.nan_to_num(filled + excess))[:, own]
        again /= np.sqrt(weight**-2 + np.nan_to_num(self._gap_variance[own], posinf=0))
        off = np.where(self._gross[:, own], again, off)
        off[np.isnan(self.readings[:, own])] = np.nan
        off = np.nan_to_num(off / np.maximum(_MAD_TO_STD * np.nanmedian(off, axis=0), 1))
        worst = (off * ~self._gross[:, own]).max(1, keepdims=True)
        self._gross[:, own] = (off > _GROSS) & (self._gross[:, own] | (off >= 0.9 * worst))

    def weigh(self, earlier: Effect | None, samples: float) -> None:
        """Estimate the latent causes, and form the likelihood.

        Args:
            earlier: What the predictions lack before the date of a change.
            samples: What persistent noise counts as.
        """
        weighted, excess = self._estimate(earlier)
        inputs, count = self.inputs, len(self.rows)
        variance = self._gap_variance / SAMPLES
        gaps = Gaps(inverse(self._lasting(weighted, samples)), self.columns, variance, self.missing)
        share = count / self._total
        self._lower = lower = linalg.cholesky(_regular(share * gaps.mean), lower=True)

        rows = np.linspace(0, count - 1, _SIMULATED).astype(int)
        metered, causes, simulated = self._simulate(rows)
        parts = gaps.weigh(self._residuals)[0], gaps.weigh(simulated, rows)[0]
        white = [share * linalg.solve_triangular(lower, own.T, lower=True).T for own in parts]
        centre = self._mean @ lower + white[0].mean(0)
        self._white_root = self.root[: self.latent] @ lower
        scaled = self._white_root * self._mean_scale[:, None]
        upper = linalg.cholesky(scaled.T @ scaled + np.eye(len(lower)))
        mean_root = linalg.lapack.dtrtri(upper)[0] if len(upper) else upper
        residuals = np.vstack([own - own.mean(0) for own in white])
        causes = np.vstack([self.causes[:, : self.latent], causes])
        sizes = np.linalg.norm(self._white_root, axis=1) * causes[:count].std(0)
        scales = [
            Effect(self._white_root[[k]], causes.T[[k]]) for k in np.argsort(-sizes)[:_MOST_SCALES]
        ]
        each = linalg.cholesky(_regular(self._mean_precision), lower=True)
        each = linalg.solve_triangular(lower, each, lower=True)
        self.misfit = Misfit(residuals, count, centre, mean_root, each, scales)

        moved = -excess[:, inputs.metered] - weighted @ self.columns[inputs.metered].T
        # The mean precision fits an effect only if its series varies in a gap as it does elsewhere.
        moved += self._in_gaps(np.arange(count))
        metered = np.vstack([self._metered + moved, self._metered.mean(0) + metered])
        self._move(metered, causes + self.mean_causes)

    def _lasting(self, weighted: Reals, samples: float) -> Reals:
        """W⁻¹."""
        inputs, count, scales = self.inputs, len(self.rows), self.spreads.causes
        sources = np.vstack([self._together, np.eye(len(inputs.checks))])
        variance = np.append(_SHARED_NOISE * scales[self.latent :], self.spreads.noise) ** 2
        noise = np.hstack([weighted @ self._together.T, weighted])
        lasts = (noise[1:] * noise[:-1]).sum(0) / ((noise**2).sum(0) + 1e-300)
        seen = np.vstack([self._together @ self._precision, self._precision])
        latent = ((seen @ self.root[: self.latent].T * scales[: self.latent]) ** 2).sum(1)
        latent /= (seen * sources).sum(1)  # their share in that noise's estimate, which may last
        lasts = (lasts - latent - 2 / np.sqrt(count)).clip(min=0) / (1 - latent).clip(min=1e-9)
        white = variance * (1 - lasts)
        kinds = np.array([self._params.sensors[k].measurement_type for k in inputs.checks])
        usual = np.ones(len(sources))
        for kind in np.unique(kinds):
            own = len(self._together) + np.flatnonzero(kinds == kind)
            usual[own] = max(np.median(white[own]), 1)
        usual *= 1 + 3 * np.sqrt(2 / count)
        white = np.minimum(white, usual)
        self.own_noise = np.ones(len(self.columns))
        self.own_noise[inputs.checks] = np.minimum(variance, usual)[len(self._together) :]
        self.persistent = (variance - white)[len(self._together) :]
        self.white = bool((variance - white < 3 / np.sqrt(count) * variance).all())
        self.white &= not len(self.unexplained)
        passing = 1 / self._total + _FLOOR**2
        variance = white * passing + (variance - white) / samples
        variance[len(self._together) :] += _FLOOR**2 * (1 - white[len(self._together) :]).clip(
            min=0
        )
        variance[len(self._together) :] += _IGNORED * self.foreign[inputs.checks]
        each = np.full(self.latent, SAMPLES)
        each[: len(inputs.uneven)][inputs.uneven] = _UNEVEN_SAMPLES
        shared = slice(len(self._together))
        rows = np.vstack([self.root[: self.latent], self._together])
        rows *= np.sqrt(np.append(scales[: self.latent] ** 2 / each, variance[shared]))[:, None]
        rows = np.vstack([rows, self.unexplained / np.sqrt(samples)])
        return rows.T @ rows + passing * self._fixed + np.diag(variance[len(self._together) :])

    def _simulate(self, rows: Indices) -> tuple[Reals, Reals, Reals]:
        """Random loads in the gaps of some snapshots, random latent causes, and the residuals."""
        metered, loads = self.inputs.metered, self._in_gaps(rows)
        causes = np.random.default_rng(0).standard_normal((len(rows), self.latent))
        causes = (causes - causes.mean(0)) / causes.std(0) * self.spreads.causes[: self.latent]
        return loads, causes, causes @ self.root[: self.latent] - loads @ self.columns[metered]

    def _in_gaps(self, rows: Indices) -> Reals:
        """Random departures from the mean, for the metered readings that some snapshots lack."""
        own = self.inputs.metered
        size = self.missing[np.ix_(rows, own)] * np.sqrt(self._gap_variance[own])
        return size * np.random.default_rng(len(rows)).standard_normal(size.shape)

    def _move(self, metered: Reals, causes: Reals) -> None:
        """To the likeliest inputs, to first order, and add the simulated snapshots."""
        near, inputs, count = self.near, self.inputs, len(self.rows)
        y = self._origin + self._inputs_of(metered, causes)
        start = np.vstack([self.y, np.tile(near.y, (_SIMULATED, 1))])
        self.x = np.vstack([self.x, np.tile(near.x, (_SIMULATED, 1))])
        for rows in near.blocks(np.arange(len(y))):
            self.x[rows] += near.solutions(y[rows] - start[rows])
        self.x += causes[:, len(inputs.kinship) :] @ self._unbalanced
        self.y, noise = y[:count], self._params.stats.noise
        self.fitted = np.zeros((len(noise), len(y)))
        self.fitted[inputs.metered] = (y @ self.reads[inputs.metered].T / noise[inputs.metered]).T
        self.fitted[inputs.checks] = (self._meters.read(self.x, y) / noise[inputs.checks]).T
        self.white_columns = self.columns @ self._lower

    @cached_property
    def white_by_mismatch(self) -> Phasors:
        """(equations, checks): what a unit of current, drawn at each node, adds to the checks."""
        parts = self.by_mismatch.real, self.by_mismatch.imag
        real, imag = (linalg.blas.dtrmm(1, self._lower.T, own.T).T for own in parts)
        return real + 1j * imag

    def at_terminals(self, branch: int) -> Phasors:
        """The rows of that for a current into one branch, which a meter on the branch reads too."""
        nodes = self.near.network.grid.branches[branch].nodes
        rows = self.white_by_mismatch[list(nodes)]
        for row, node in zip(rows, nodes, strict=True):
            for phasor, weight in self._meters.terminals.get((branch, node), {}).items():
                row += weight * self.whiten(self._by_phasor[[phasor]].toarray()[0])
        return rows

    def whiten(self, columns: np.ndarray) -> np.ndarray:
        return columns @ self._lower

    def follow(self, change: Reals) -> None:
        """Estimate the latent causes' mean, after this whitened change in the mean prediction."""
        self._follow_mean(self.misfit.mean - change, None)

    def _follow_mean(self, mean: Reals, noise: Reals | None) -> None:
        """With no `noise`, the mean is whitened."""
        root = self._white_root if noise is None else self.root[: self.latent]
        fixed = np.eye(len(mean)) if noise is None else noise
        for _ in range(3):
            scaled = root * self._mean_scale[:, None]
            factor = linalg.cho_factor(scaled.T @ scaled + fixed)
            self.mean_causes = self._mean_scale * (scaled @ linalg.cho_solve(factor, mean))
            codes = self.mean_causes / (self._mean_prior + 1e-300)
            tails = np.sqrt((_FREEDOM + codes**2) / (_FREEDOM + 1))
            self._mean_scale = self._mean_prior * tails.clip(min=1)

    def still(self) -> Flags:
        """Whether each of the moving controls stood still."""
        own = np.flatnonzero(self.inputs.control >= 0)
        steps = abs(self.inputs.by_cause[own]).sum(axis=1) * self.spreads.causes[own]
        return ~np.isin(self._params.moving, self.inputs.control[own][steps >= _STILL])

    def latent_controls(self) -> Flags:
        """Whether each of the moving controls has no sensor of its position."""
        return np.isin(self._params.moving, self.inputs.control)

    def recorded(self, series: Reals) -> Reals:
        """Series that are made of readings, with zeros for the simulated snapshots."""
        return np.concatenate([series, np.zeros((len(series), _SIMULATED))], axis=1)

    def during(self, start: int, end: int) -> Reals:
        """1 for the snapshots within these rows of the history, and their share for the others."""
        inside = ((self.rows >= start) & (self.rows < end)).astype(float)
        return np.append(inside, np.full(len(self.x) - len(inside), inside.mean()))


def _unexplained(scatter: Reals, covariance: Reals, count: int) -> Reals:
    """Rows for the patterns in which the residuals vary more than the model or chance allows."""
    most = _BEYOND_CHANCE * (1 + np.sqrt(len(scatter) / count)) ** 2  # Marchenko and Pastur
    try:
        linalg.cholesky(most * covariance - scatter)
    except linalg.LinAlgError:
        sizes, axes = linalg.eigh(scatter, covariance, subset_by_value=(most, np.inf))
        return (covariance @ axes * np.sqrt(sizes - 1)).T
    return np.zeros((0, len(scatter)))


def _regular(matrix: Reals) -> Reals:
    return matrix + 1e-9 * np.diag(matrix.diagonal() + 1e-9)


def _unbalance_mismatch(near: ReadingSensitivity) -> Phasors:
    """What each part of the sources' unbalance adds to the equations, as in `Parameters`."""
    network = near.network
    rows = np.zeros((len(network.grid.sources), 4, len(near.x)), dtype=complex)
    for own, source, at in zip(rows, network.grid.sources, network.variables.sources, strict=True):
        if len(source.nodes) == 3:
            back = np.exp(-1j * np.radians(np.subtract(source.va_degree, source.va_degree[0])))
            own[:, at] = -near.x[source.nodes[0]] * np.array(
                [back, 1j * back, back**0, 1j * back**0]
            )
    return rows.reshape(-1, len(near.x))


def _sampled_together(params: ModelParameters, checks: Indices) -> Reals:
    """A row of 0 and 1 for the voltmeters at each bus, and for those at each level of voltage.

    The voltage moves between the instants at which two meters, or two systems of meters, sample it.
    """
    buses, levels = defaultdict(list), defaultdict(list)
    for k, sensor in enumerate(checks):
        if params.voltmeters[sensor] and params.sensors[sensor].element_type != "load":
            node = params.grid.nodes[params.views[sensor].node]
            buses[node.bus].append(k)
            levels[node.base_kv < 1].append(k)
    groups = [*buses.values(), *(levels.values() if len(levels) > 1 else ())]
    rows = [np.isin(range(len(checks)), own) for own in groups if len(own) > 1]
    return np.reshape(rows, (len(rows), len(checks))).astype(float)
