"""What a stretch of history says of the unknowns, with the loads integrated out.

Nobody knows the loads, and holding them at their estimate biases the impedances. But the readings
are nearly linear in them, so all that a history shows is in its mean and its covariance S. The
grid's model predicts a covariance C, given how much each load varies. That makes two kinds of
equation, each with a row of readings:

    the mean of the quietest snapshots, where a gain or a ratio shows and an impedance hardly does;
    for each main pattern v in which the readings move, v (S − C).

Where the sensors check each other, an equation is as good as the noise of a long average. Where a
change of the loads could explain it too, it counts as a few snapshots only.

Readings are in units of their stated noise. The causes are the inputs y and then each source's
unbalance.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy import linalg, sparse

from gridinv.calibration.spreads import Kinship, Spreads, by_element
from gridinv.calibration.unknowns import Unknowns
from gridinv.decoder.linear import operating_point
from gridinv.physics.arrays import Flags, Indices, Phasors, Reals
from gridinv.physics.meters import Meters
from gridinv.physics.network import Network
from gridinv.physics.powerflow import power_flow
from gridinv.physics.sensitivity import ReadingSensitivity
from gridinv.physics.sensors import Locator
from gridinv.priors.loads import LoadPrior, broad_load_prior, lighter
from gridinv.priors.tolerances import Tolerances, unbalance_spread
from gridinv.trained.parameters import ModelParameters

# What the model misses does not average out. At first that is taken to be this share of the noise,
# and never less than the second. A sensor's own leans on that of all as on so many equations.
_FLOOR, _LOWEST_FLOOR, _LEAN = 0.08, 0.01, 4.0
_PERSISTENCE = 2.0  # snapshots that an error lasts
# What the loads' own patterns count for in a pattern, in snapshots.
_LOAD_SAMPLES = 4.0
_QUIET = 0.25
_BEHIND = 0.3  # of a load passes a meter that it lies behind
# Of the filed loads, that the customers may draw.
_SHARES = (1.0, 0.5, 0.25, 0.12)
_QUIETEST = 0.3
_SHARED_NOISE = 0.2  # to start from
# A pattern counts if it has this many times the variance of the noise.
_STRONG, _MOST_PATTERNS, _MOST_VALUES = 4.0, 32, 4e7
# A residual this many of its robust standard deviations from the median is a gross error.
_GROSS, _MAD_TO_STD = 6.0, 1.4826
# A quantile of |residual|, what it is for a Gaussian, and the most that a tail widens a spread by.
_PEAKS, _HEAVIEST = (0.99, 2.58), 3.0
# A control has stood still if it varies by less than this many steps.
_STILL = 0.3
# Its mean may be this many times as far from its position as it moves from snapshot to snapshot.
_MOVES = 4.0
# The phases of one load differ in their mean by this share of what separate loads would.
_UNEVEN = 0.25
_FIRST_STEPS, _STEPS = 30, 10
# A load's mean has Student's t for its prior, with so many degrees of freedom.
_FREEDOM = 3.0


@dataclass(frozen=True)
class Equations:
    """Rows of readings: first the quiet mean, then the patterns.

    Attributes:
        residual: What the model leaves unexplained, (rows, sensors).
        slopes: Its derivative by the unknowns, (rows, sensors, unknowns).
        weights: The precision of the first row, and of each of the others.
        scores: (rows, snapshots). Times the readings, they give the rows.
        solutions: The solution in the first row, and its change in the others.
    """

    residual: Reals
    slopes: Reals
    weights: tuple[Reals, Reals]
    scores: Reals
    solutions: Phasors

    def weigh(self, rows: Reals) -> Reals:
        """Each row, or each row of the slopes, times its precision."""
        flat = rows.reshape(*rows.shape[:2], -1)
        weighted = np.concatenate([self.weights[0] @ flat[:1], self.weights[1] @ flat[1:]])
        return weighted.reshape(rows.shape)


class Stretch:
    """Snapshots in one switching state that have readings of the same sensors.

    Args:
        share: Its share of the history. What does not average out is much the same in each stretch.

    Attributes:
        rows, columns: Those snapshots in the history, and those sensors.
        z: The readings less those at `near`, and less what is not linear in the causes. A gap or
            a gross error holds its expected value.
        sound: False for those.
        slope: (causes, sensors).
        factor: (causes, codes), with the scales that fit.
        shared_noise: A row for each source of noise that several voltmeters have in common.
        model: The covariance of z that all those give.
        tails: How much wider than its variance says a load must be taken, for its peaks.
        regime: The standard regime that fits best,
        causes: and how far the causes are from its mean on average.
    """

    def __init__(
        self,
        params: ModelParameters,
        tolerances: Tolerances,
        state: int,
        rows: Indices,
        columns: Indices,
        share: float,
    ) -> None:
        self.state, self.rows, self.share = state, rows, share
        self._unbalance = unbalance_spread(params.grid, tolerances)
        self.begin(params, columns)

    def begin(self, params: ModelParameters, columns: Indices) -> None:
        """Start afresh, with these sensors."""
        self.columns, self._stated = columns, params.stats.noise[columns]
        self._centre = broad_load_prior(params.grid).mean
        self._bend = np.zeros((len(self.rows), len(columns)))
        self._gross = np.zeros(self._bend.shape, dtype=bool)
        self._together = _sampled_together(params, columns)
        self._load_priors: list[LoadPrior] = []
        self._floor = np.full(len(columns), _FLOOR)
        self.noise_too = True
        self._spreads: Spreads | None = None
        self._covariance: Reals | None = None

    @property
    def spreads(self) -> Spreads:
        assert self._spreads is not None
        return self._spreads

    def usual_signs(self) -> Reals:
        """The sign of each reading of P with only demand, or only generation, behind it; or 0."""
        meters = self.near.meters
        loads, shares = (
            meters.network.grid.loads,
            self.slope[meters.network.grid.layout.p] * self._stated,
        )
        behind = np.abs(shares) > _BEHIND
        way = np.sign(shares) * [
            [np.sign(load.power.real) * (load.role != "free")] for load in loads
        ]
        signs = (way * behind).sum(0) / behind.sum(0).clip(1)
        return np.trunc(signs) * [sensor.quantity.part == "real" for sensor in meters.sensors]

    def refine(self, equations: Equations, step: Reals) -> None:
        """Size what the model misses at each sensor, from what a step of the unknowns leaves."""
        left = equations.weigh(equations.residual - equations.slopes @ step)[1:]
        weight, error = equations.weights[1].diagonal(), self._error(1).diagonal() / self.share
        rows = len(left) * (weight * error) ** 2  # how many equations' worth is the sensor's own
        if rows.any():
            found = (self._floor**2 + self.share * ((left**2).mean(0) / weight - 1) / weight).clip(
                0
            )
            common = rows @ found.clip(max=_FLOOR**2) / rows.sum()
            self._floor = np.sqrt(
                (rows * found + _LEAN * common) / (rows + _LEAN) + _LOWEST_FLOOR**2
            )

    def still(self, params: ModelParameters) -> Flags:
        """Whether each of the moving controls stood still."""
        own = self.factor[params.grid.layout.controls.start + params.moving]
        return np.sqrt(own.power(2).sum(axis=1)) < _STILL

    def fit(
        self, params: ModelParameters, values: Reals, unknowns: Unknowns, doubt: Reals, steps: Reals
    ) -> Equations:
        """Take one more step in the loads' mean and spread, and form the equations.

        Args:
            known: With the grid and the sensors as they are now believed to be.
            values: The whole history, likewise.
            doubt: The standard deviation of each unknown.
            steps: Those of the controls that stand still, from their positions in `known`.
        """
        first = self._spreads is None
        for _ in range(2 if first else 1):  # the first centre is a guess
            self._linearise(params, values)
            nuisance = (self._by_unknown(params, unknowns, self.near.x[None], self._level[None]))[0]
            nuisance *= doubt
            if first:
                self._choose_regime(params, nuisance)
            scatter = self._fill()
            root = np.vstack([self._standard.T @ self.slope, _SHARED_NOISE * self._together])
            self.spreads.fit(
                root, scatter, len(self.z), _FIRST_STEPS if first else _STEPS, self.noise_too
            )
            scales, shared = np.split(self.spreads.causes, [self._standard.shape[1]])
            self.factor = sparse.csr_array(self._standard * scales)
            self.shared_noise = _SHARED_NOISE * shared[:, None] * self._together
            equations = self._equations(params, unknowns, scatter, nuisance)
            self._follow(params, scatter, nuisance, steps)
        return equations

    def _linearise(self, params: ModelParameters, values: Reals) -> None:
        network = Network(params.grid, params.priors.domains[self.state].closed)
        meters = Meters(network, [params.sensors[k] for k in self.columns])
        idle, controls = params.grid.nominal, params.grid.layout.controls
        for load_prior in self._load_priors:  # a tap may have been found to stand elsewhere
            load_prior.mean[controls] = idle[controls]
        idle[: params.grid.layout.q.stop] = 0
        point = operating_point(network, idle, self._centre)
        self.near = near = ReadingSensitivity(meters, *point)
        parameters = params.stamps
        self._by_stamp = near.by_stamp(parameters) / self._stated[:, None]
        unit = parameters.gather[parameters.places.unbalance] * parameters.currents(near.x)
        self._unbalanced = near.after((unit @ parameters.spread.T).toarray())
        self.slope = np.vstack([near.by_input / self._stated, (unit @ self._by_stamp.T).real])
        self._level = meters.read(near.x, near.y) / self._stated
        own = meters.unwrap(values[np.ix_(self.rows, self.columns)]) / self._stated
        self.z = np.where(self._gross, np.nan, own - self._level - self._bend)
        self.sound = ~np.isnan(self.z)

    def _fill(self) -> Reals:
        """Fill the gaps, and return the covariance."""
        counts = self.sound.sum(0).clip(1)
        mean = np.nansum(self.z, axis=0) / counts
        z = np.where(self.sound, self.z - mean, 0)
        for _ in range(1 if self.sound.all() or self._covariance is not None else 3):
            covariance = self._covariance
            if covariance is None:
                covariance = z.T @ z / len(z) + np.eye(len(mean))
            weight, unsure = linalg.inv(covariance), np.zeros_like(covariance)
            rows = np.flatnonzero(~self.sound.all(1))
            pull = (z[rows] * self.sound[rows]) @ weight
            for row, own in zip(rows, pull, strict=True):
                lost = np.flatnonzero(~self.sound[row])
                left = np.linalg.inv(weight[lost[:, None], lost])
                z[row, lost] = -left @ own[lost]
                unsure[lost[:, None], lost] += left
        self.z = z + mean
        z -= z.mean(0)
        return (z.T @ z + unsure) / len(z)

    def _with_others(self, params: ModelParameters, load_prior: LoadPrior) -> sparse.csr_array:
        """The regime's factor, and then the moving controls and the unbalance, over the causes."""
        at, count = params.grid.layout, len(self._unbalance)
        each = sparse.eye_array(at.size + count, format="csc")
        controls = each[:, at.controls.start + params.moving] * [
            s.spread / _MOVES for s in params.settings
        ]
        loads = each[:, : at.size] @ load_prior.factor
        return sparse.csr_array(
            sparse.hstack([loads, controls, each[:, at.size :] * self._unbalance])
        )

    def _off(self, load_prior: LoadPrior) -> Reals:
        """What a regime's mean adds to z."""
        return (load_prior.mean - self.near.y) @ self.slope[: len(load_prior.mean)]

    def _misfit(
        self, params: ModelParameters, z: Reals, nuisance: Reals
    ) -> Callable[[LoadPrior], float]:
        """−2 log likelihood of a regime, for a snapshot among z."""
        z = np.where(np.isnan(z), np.nanmean(self.z, axis=0), z)
        scatter, mean = np.atleast_2d(np.cov(z.T)), z.mean(0)
        fixed = nuisance @ nuisance.T + np.eye(len(mean))

        def misfit(load_prior: LoadPrior) -> float:
            root, off = (
                self._with_others(params, load_prior).T @ self.slope,
                mean - self._off(load_prior),
            )
            lower = linalg.cho_factor(root.T @ root + fixed)
            squares = np.trace(linalg.cho_solve(lower, scatter + np.outer(off, off)))
            return squares + 2 * np.log(lower[0].diagonal()).sum()

        return misfit

    def _choose_regime(self, params: ModelParameters, nuisance: Reals) -> None:
        """The likeliest standard regime, and the likeliest share of the filed loads."""
        misfit = cache(self._misfit(params, self.z, nuisance))
        families = [
            [lighter(params.grid, own, share) for own in params.priors.loads] for share in _SHARES
        ]
        self._load_priors = min(families, key=lambda family: min(map(misfit, family)))
        self.load_prior = min(self._load_priors, key=misfit)
        self._standard, self._uneven, kinship = by_element(
            params.grid, self._with_others(params, self.load_prior)
        )
        if self._spreads is None:
            wide = self._together.sum(1) > 3
            keys: list[Kinship] = [(("meters", own), ("meters", k)) for k, own in enumerate(wide)]
            keys += [(params.sensors[k].measurement_type, k) for k in self.columns]
            self._spreads = Spreads([*kinship, *keys], len(self.columns))

    def channel_precision(self) -> Reals:
        """The inverse of `model`, less what it may have learned from channels in a wrong order.

        That is a noise which differs between the channels of a voltmeter, and an unbalance that
        several share through one load.
        """
        root = self.factor[:, self._uneven].T @ self.slope
        shared, noise = root.T @ root, self.spreads.noise**2
        own = noise + shared.diagonal()
        for row in self._together[self._together.sum(1) <= 3] > 0:
            own[row] = own[row].mean()
        return linalg.inv(self.model - shared + np.diag(own - noise))

    def _by_unknown(
        self, params: ModelParameters, unknowns: Unknowns, solutions: Phasors, readings: Reals
    ) -> Reals:
        """The slopes of some rows, of which the first is a solution and the others are changes."""
        parameters, count = params.stamps, len(self.columns)
        slopes = np.zeros((len(solutions), count, unknowns.size))
        gather = unknowns.incidence.T @ parameters.gather
        for own, currents in zip(slopes, parameters.currents(solutions), strict=True):
            own[:, unknowns.errors] = (gather @ (self._by_stamp * currents).real.T).T
        slopes[:, np.arange(count), unknowns.gains.start + self.columns] = readings
        slopes[0, np.arange(count), unknowns.offsets.start + self.columns] = 1
        slopes[0, :, unknowns.steps] = self.slope[params.grid.layout.controls][params.moving].T
        return slopes

    def _mean_prior(
        self, params: ModelParameters, load_prior: LoadPrior, off: Reals, nuisance: Reals
    ) -> tuple[Reals, Reals]:
        """The covariance that the causes give an average, and the causes that explain `off`."""
        factor = by_element(params.grid, self._with_others(params, load_prior))[0]
        scales = np.where(self._uneven, _UNEVEN, 1.0)
        scales[load_prior.factor.shape[1] :][: len(params.moving)] = _MOVES * ~self.still(params)
        root, fixed = factor.T @ self.slope, nuisance @ nuisance.T + self._error(1)
        first = scales
        for _ in range(3):
            scaled = root * scales[:, None]
            codes = scales * (scaled @ linalg.solve(scaled.T @ scaled + fixed, off))
            scales = first * np.sqrt((_FREEDOM + codes**2) / (_FREEDOM + 1)).clip(min=1)
        return scaled.T @ scaled, factor @ codes

    def _error(self, part: float) -> Reals:
        """The covariance of the error in an average over this part of the snapshots.

        More noise than a meter states is likelier a fault of the model than white, so it averages
        out no better than the loads do.
        """
        sizes = np.append(self.spreads.noise, self.shared_noise.max(1, initial=0)) ** 2
        passing = self.share * _PERSISTENCE / (part * len(self.rows))
        each = np.vstack([np.eye(len(self.columns)), self._together])
        variance = passing * sizes + (sizes - 1).clip(min=0) / _LOAD_SAMPLES
        return each.T * variance @ each + np.diag(self._floor**2)

    def _equations(
        self, params: ModelParameters, unknowns: Unknowns, scatter: Reals, nuisance: Reals
    ) -> Equations:
        at, noise, z = params.grid.layout, self.spreads.noise, self.z - self.z.mean(0)
        root = self.factor.T @ self.slope
        loads = root.T @ root
        self.model = loads + self.shared_noise.T @ self.shared_noise + np.diag(noise**2)
        self._lift = self.factor @ linalg.solve(self.model, root.T, assume_a="pos").T

        drawn = self.near.y[: at.q.stop] + z @ self._lift[: at.q.stop].T
        quiet = np.argsort(np.abs(drawn).sum(1))[: int(_QUIET * len(z))]
        load_prior = min(self._load_priors, key=self._misfit(params, self.z[quiet], nuisance))
        mean = self.z[quiet].mean(0)
        of_mean, causes = self._mean_prior(
            params, load_prior, mean - self._off(load_prior), nuisance
        )
        causes[: at.size] += load_prior.mean - self.near.y
        causes[at.controls.start + params.moving[self.still(params)]] = 0

        noise = noise.clip(min=_QUIETEST)
        sizes, axes = linalg.eigh(scatter / np.outer(noise, noise))
        most = np.clip(_MOST_VALUES // (len(noise) * unknowns.size), 2, _MOST_PATTERNS)
        strong = np.flatnonzero(sizes > _STRONG)[-int(most) :]
        axes = (axes[:, strong] / np.sqrt(sizes[strong])).T / noise
        causes = np.vstack([causes, axes @ scatter @ self._lift.T])
        solutions = (
            self.near.solutions(causes[:, : at.size]) + causes[:, at.size :] @ self._unbalanced
        )
        solutions[0] += self.near.x
        readings = np.vstack([self._level + mean, causes[1:] @ self.slope])
        weights = (
            self.share * linalg.inv(of_mean + self._error(_QUIET)),
            self.share * linalg.inv(loads / _LOAD_SAMPLES + self._error(1)),
        )
        scores = np.vstack([np.isin(np.arange(len(z)), quiet) / len(quiet), axes @ z.T / len(z)])
        residual = np.vstack([mean - self._off(load_prior), axes @ (scatter - self.model)])
        slopes = self._by_unknown(params, unknowns, solutions, readings)
        return Equations(residual, slopes, weights, scores, solutions)

    def _follow(
        self, params: ModelParameters, scatter: Reals, nuisance: Reals, steps: Reals
    ) -> None:
        """Prepare the next step: the centre, each snapshot's curvature, and the gross errors."""
        near, size, z = self.near, params.grid.layout.size, self.z - self.z.mean(0)
        off = self.z.mean(0) - self._off(self.load_prior)
        causes = self._mean_prior(params, self.load_prior, off, nuisance)[1]
        causes[params.grid.layout.controls.start + params.moving] += steps * self.still(params)
        self.causes, self._centre = causes, self.load_prior.mean + causes[:size]
        x, y = operating_point(near.network, near.y, self._centre)
        moves = z @ self._lift[:size].T
        flow = power_flow(near.network, y + moves, drawn=True, tolerance=1e-6)
        there = ReadingSensitivity(near.meters, x, y)
        read = near.meters.read(flow.x, flow.y) - near.meters.read(x, y) - moves @ there.by_input
        self._bend, self._centre = np.nan_to_num(read / self._stated), y
        share = len(z) / (len(z) + z.shape[1])
        self._covariance = share * scatter + (1 - share) * self.model
        weight = linalg.inv(self.model)
        left = np.abs(z @ weight) * self.sound
        usual = np.maximum(_MAD_TO_STD * np.median(left, axis=0), np.sqrt(weight.diagonal()))
        excess = left / usual
        if not self._gross.any():
            flows = [not sensor.quantity.is_voltmeter for sensor in near.meters.sensors]
            peaks = np.quantile(excess[:, flows], _PEAKS[0]) / _PEAKS[1] if any(flows) else 1
            self.tails = float(np.clip(peaks**2, 1, _HEAVIEST))
        self._gross |= (excess > _GROSS) & (excess >= 0.9 * excess.max(1, keepdims=True))


def _sampled_together(params: ModelParameters, columns: Indices) -> Reals:
    """A row of 0 and 1 for the voltmeters at each bus, and for those at each level of voltage.

    The voltage moves between the instants at which two meters, or two systems of meters, sample it.
    """
    sensors, buses, levels = (
        [params.sensors[k] for k in columns],
        defaultdict(list),
        defaultdict(list),
    )
    for k, view in enumerate(Locator(params.grid).views(sensors)):
        if sensors[k].quantity.is_voltmeter:
            node = params.grid.nodes[view.node]
            buses[node.bus].append(k)
            levels[node.base_kv < 1].append(k)
    groups = [*buses.values(), *(levels.values() if len(levels) > 1 else ())]
    rows = [np.isin(range(len(columns)), own) for own in groups if len(own) > 1]
    return np.reshape(rows, (len(rows), len(columns))).astype(float)
