"""Where new sensors remove the most error. Nothing is trained.

The error is the mean square of the voltage phasor's error, Δvm² + Δva² with the angle in radians,
on the grid's tangent at a usual day. It has three parts: what is left in each load load prior while
the taps and capacitors are known; what is left while they are not; and what it costs to take one
switching state for another, times the probability of doing so.

The errors of the grid file are further causes beside the loads, and a meter's gain adds to its
noise. No history is counted on. They can make the angle's error far the larger, though no limit
applies to it and few sensors lower it. It then counts for less, so that the magnitude leads.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse
from scipy.special import ndtr

from gridinv import limits
from gridinv.errors import OptionError
from gridinv.physics.arrays import Indices, Reals
from gridinv.physics.grid import Grid, Tap
from gridinv.physics.meters import Meters
from gridinv.physics.network import Network
from gridinv.physics.powerflow import power_flow
from gridinv.physics.sensitivity import Sensitivity
from gridinv.physics.sensors import Sensor
from gridinv.placement.grid_errors import Effects, GridErrors
from gridinv.placement.posterior import Covariance
from gridinv.placement.sites import Site, open_sites
from gridinv.priors.domains import Domain, find_domains
from gridinv.priors.loads import broad_load_prior, standard_load_priors
from gridinv.priors.tolerances import EXACT, Tolerances
from gridinv.trained.parameters import ModelParameters, Priors, SensorStatistics

# The weight of the snapshots whose taps and capacitors have to be found from the readings.
_DEVICES_UNKNOWN = 0.2
# A position is visible once it would be told from the next 95% of the time: 2σ from the midpoint.
_VISIBLE_SIGMAS = 4.0
# The error is averaged over this many nodes at most, spread evenly through the grid.
_MOST_NODES = 200
# No reading is taken to be finer than this share of its own spread, which keeps sums well posed.
_RESOLUTION = 1e-4
_EXCHANGE_ROUNDS = 3
_REMEDY = "Split the grid and its sensors into feeders."
_SIZE, _SENSORS = (
    replace(limit, remedy=_REMEDY) for limit in (limits.DENSE_SIZE, limits.DENSE_SENSORS)
)


@dataclass(frozen=True)
class Stage:
    """The expected errors once a site is added, and the equipment that still cannot be seen."""

    site: Site
    vm_error_pu: float
    va_error_degree: float
    error: float
    unseen: tuple[str, ...]


def plan(
    grid: Grid, sensors: Sequence[Sensor], add: int, tolerances: Tolerances = EXACT
) -> list[Stage]:
    """The present sensors, as an empty site, then sites of `add` sensors in all, best first."""
    _SIZE.check(max(len(grid.shown), len(grid.loads)) * len(grid.loads), f"Grid {grid.name!r}")
    _SENSORS.check(len(sensors) + add, "The planned sensor table")
    sites = open_sites(grid, sensors)
    cost = np.array([len(site) for site in sites])
    if add > cost.sum() or (add % 2 and not (cost == 1).any()):
        raise OptionError(
            f"Grid {grid.name!r} has room for {(cost == 1).sum()} more voltmeters and "
            f"{(cost == 2).sum()} more pairs of P and Q, which do not make {add} sensors. "
            "Ask for another number."
        )
    outlook = Outlook(grid, sensors, sites, tolerances)
    stages = [outlook.stage(())]
    chosen = _exchange(outlook, cost, _fill(outlook, cost, [], add))
    for site in chosen:
        outlook.update(site, -1)
    while chosen:
        chosen.remove(best := chosen[int((outlook.gains() / cost)[chosen].argmax())])
        outlook.update(best, 1)
        stages.append(outlook.stage(sites[best]))
    return stages


def _fill(outlook: "Outlook", cost: Indices, taken: list[int], budget: int) -> list[int]:
    """Add the sites that remove most for each sensor, until exactly `budget` is spent."""
    free, added = np.ones(len(cost), dtype=bool), []
    free[taken] = False
    while budget:
        singles = np.count_nonzero(free & (cost == 1))
        spare = singles > 1 or budget % 2 == 1  # else the last single would leave an odd budget
        allowed = free & np.where(cost == 1, spare, budget > 1)
        added.append(int(np.where(allowed, outlook.gains() / cost, -np.inf).argmax()))
        outlook.update(added[-1], 1)
        free[added[-1]], budget = False, budget - cost[added[-1]]
    return added


def _exchange(outlook: "Outlook", cost: Indices, chosen: list[int]) -> list[int]:
    """Take each site away in turn and spend its cost afresh, for as long as that helps."""
    for _ in range(_EXCHANGE_ROUNDS):
        before = set(chosen)
        for site in list(chosen):
            error, others = outlook.error, [other for other in chosen if other != site]
            outlook.update(site, -1)
            added = _fill(outlook, cost, others, cost[site])
            if outlook.error < error * (1 - 1e-6):
                chosen = others + added
            elif added != [site]:
                for other in added:
                    outlook.update(other, -1)
                outlook.update(site, 1)
        if set(chosen) == before:
            break
    return chosen


class Outlook:
    """The error to expect as sites are added and taken away."""

    def __init__(
        self,
        grid: Grid,
        sensors: Sequence[Sensor],
        sites: Sequence[Site],
        tolerances: Tolerances = EXACT,
    ) -> None:
        self._grid, usual = grid, broad_load_prior(grid)
        everything = [*sensors, *(sensor for site in sites for sensor in site)]
        domains = find_domains(grid, everything, None, ())[0]
        live = grid.shown[Network(grid).live[grid.shown]]
        live = live[[grid.nodes[k].phase[:1] != "n" for k in live]]
        nodes = live[np.unique(np.linspace(0, len(live) - 1, _MOST_NODES).round().astype(int))]
        slopes, targets, readings, voltages = _tangent(grid, everything, domains, nodes)
        controls = sparse.eye_array(grid.layout.size, format="csr")[grid.layout.controls]
        free = sparse.csr_array(sparse.hstack([usual.factor, controls.T * _control_spread(grid)]))
        noise = _noise(everything, readings[:, 0], slopes @ free, tolerances)
        errors = GridErrors(grid, everything, noise, tolerances)
        ends = np.cumsum([len(site) for site in sites])
        self._rows = [range(end - len(site), end) for site, end in zip(sites, ends, strict=True)]
        pairs = np.array([[*rows, ends[-1]][:2] for rows in self._rows])
        self._voltages = len(targets)
        targets = np.vstack([targets, controls.toarray()])

        def belief(factor: sparse.csr_array, effects: Effects, shifts: Reals) -> Covariance:
            h = np.hstack([slopes / noise[:, None], effects.readings])
            g = np.hstack([targets, np.pad(effects.targets, ((0, len(grid.controls)), (0, 0)))])
            # A last, empty reading stands in as the second of each voltmeter's pair.
            h, shifts = (
                np.pad(part / np.sqrt(1 + effects.noise)[:, None], ((0, 1), (0, 0)))
                for part in (h, shifts / noise[:, None])
            )
            factor = sparse.block_diag([factor, sparse.eye_array(effects.targets.shape[1])])
            present, offered = np.split(h, [len(sensors)])
            return Covariance(sparse.csr_array(factor), present, offered, pairs, g, shifts)

        # A contrast for each pair of switching states.
        both = np.array(np.triu_indices(len(domains), 1))
        effects = errors.effects(usual, nodes)
        self._free = belief(free, effects, np.diff(readings[:, both], axis=1)[:, 0])
        wrong = np.diff(voltages[:, both], axis=1)[:, 0] - self._free.misled[: self._voltages]
        self._harm = np.square(np.split(wrong, 2)).sum(1)
        self._priors = np.array([domain.probability for domain in domains])[both]
        self._differ = np.not_equal(*np.array([domain.closed for domain in domains])[both])
        load_priors = standard_load_priors(grid)
        weights = np.array([load_prior.weight for load_prior in load_priors])
        self._weights = [*(1 - _DEVICES_UNKNOWN) * weights / weights.sum(), _DEVICES_UNKNOWN]
        self._beliefs, self._extra_variance = [], _DEVICES_UNKNOWN * effects.extra_variance
        for load_prior, weight in zip(load_priors, self._weights, strict=False):
            effects = errors.effects(load_prior, nodes)
            self._beliefs.append(belief(load_prior.factor, effects, readings[:, :0]))
            self._extra_variance += weight * effects.extra_variance
        self._beliefs.append(self._free)
        vm, va = self._mean_squares()
        self._worth = np.array([1, min(vm / (va + 1e-30), 1) ** 2])

    @property
    def _chi_square(self) -> Reals:
        return self._free.explained[len(self._free.prior) :]

    def _confusion(self, chi_square: Reals) -> Reals:
        """The probability of a wrong choice between two Gaussians that lie this χ² apart."""
        d, (p, q) = np.sqrt(chi_square.clip(min=1e-12)), self._priors
        lean = np.log(p / q) / d
        return p * ndtr(-d / 2 - lean) + q * ndtr(-d / 2 + lean)

    def _mean_squares(self) -> Reals:
        """Of the magnitude, and of the angle in radians."""
        left = np.array(self._weights) @ [b.variance[: self._voltages] for b in self._beliefs]
        left += self._extra_variance
        return left.reshape(2, -1).sum(1) + self._harm @ self._confusion(self._chi_square)

    @property
    def error(self) -> float:
        return float(self._mean_squares() @ self._worth)

    def gains(self) -> Reals:
        """The error that each site would remove."""
        total = np.zeros(len(self._rows))
        for weight, belief in zip(self._weights, self._beliefs, strict=True):
            gains = belief.gains()
            total += weight * gains[:, : self._voltages] @ self._worth.repeat(self._voltages // 2)
            if belief is self._free:
                after = self._confusion(self._chi_square + gains[:, len(belief.prior) :])
                total += (self._confusion(self._chi_square) - after) @ (self._worth @ self._harm)
        return total

    def update(self, site: int, sign: int) -> None:
        """Add a site if `sign` is 1, or take it away again if it is −1."""
        for belief in self._beliefs:
            for row in self._rows[site]:
                belief.update(row, sign)

    def stage(self, site: Site) -> Stage:
        grid, (vm, va) = self._grid, np.sqrt(self._mean_squares())
        confused = self._differ[self._chi_square < _VISIBLE_SIGMAS**2].any(0)
        vague = self._free.variance[self._voltages :] > _VISIBLE_SIGMAS**-2
        unseen = [f"switch {grid.switches[k].name}" for k in np.flatnonzero(confused)]
        for control in (grid.controls[k] for k in np.flatnonzero(vague)):
            unseen.append(f"{'tap' if isinstance(control, Tap) else 'capacitor'} {control.name}")
        return Stage(site, float(vm), float(np.degrees(va)), float(vm**2 + va**2), tuple(unseen))


def _noise(sensors: Sequence[Sensor], usual: Reals, moves: Reals, tolerances: Tolerances) -> Reals:
    """Each sensor's own, with the error that its gain makes at the size of its readings."""
    spread = np.linalg.norm(moves, axis=1)
    size = np.where([s.quantity.is_voltmeter for s in sensors], 1, np.hypot(usual, spread))
    stated = np.array([sensor.std_dev for sensor in sensors])
    return np.hypot(np.hypot(stated, _RESOLUTION * spread), tolerances.gains(sensors) * size)


def _control_spread(grid: Grid) -> Reals:
    """How far from its normal position CIIRL expects to find each control."""
    spread = np.zeros(len(grid.controls))
    params = ModelParameters(grid, (), "ciirl", Priors((), ()), SensorStatistics.of(np.zeros(0)))
    spread[params.moving] = [setting.spread for setting in params.settings]
    return spread


def _tangent(
    grid: Grid, sensors: Sequence[Sensor], domains: list[Domain], nodes: Indices
) -> tuple[Reals, Reals, Reals, Reals]:
    """The slopes by the inputs on a usual day, and then the values in each domain, a column each.

    Each is given for the readings and for the targets. The targets are the magnitudes and then
    the angles at `nodes`, scaled so that their squares add up to the mean square.
    """
    y, readings, voltages = broad_load_prior(grid).mean[None], [], []
    for domain in reversed(domains):  # which leaves the normal one's meters and state
        meters = Meters(Network(grid, domain.closed), sensors)
        flow = power_flow(meters.network, y, drawn=True, tolerance=1e-7)
        readings.append(meters.read(flow.x, flow.y)[0])
        voltages.append(flow.x[0, nodes])
    x, v = flow.x[0], np.array(voltages[::-1]).T
    slope = Sensitivity(meters.network, x, y[0]).solutions().T
    slopes = (meters.tangent(x) @ slope).real + meters.direct.toarray()
    relative, scale = slope[nodes] / v[:, :1], len(nodes) ** -0.5
    targets = np.vstack([np.abs(v[:, :1]) * relative.real, relative.imag])
    values = np.vstack([np.abs(v), np.angle(v / v[:, :1])])
    return slopes, scale * targets, meters.unwrap(np.array(readings[::-1])).T, scale * values
