"""DipDNN on recordings alone: how well each learner gives the voltages' response to the powers."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gridinv.benchmark.recovery import learners
from gridinv.benchmark.recovery.learners import Learner, Predictor
from gridinv.benchmark.recovery.suburbs import (
    CHARGERS,
    NOMINAL_V,
    SOLAR_KW,
    SOLAR_SYSTEMS,
    simulated,
    some,
)
from gridinv.benchmark.suburb import Solver, Suburb
from gridinv.benchmark.suburb.loads import CHARGER_KW, HALF_HOURS
from gridinv.benchmark.suburb.subjects import Network
from gridinv.benchmark.tables import Row, Table
from gridinv.engines.hardware import one_thread
from gridinv.io.sensors import read_sensors
from gridinv.physics import network as physics
from gridinv.physics.arrays import Flags, Reals
from gridinv.physics.powerflow import power_flow
from gridinv.readings.times import seconds
from gridinv.recovery import recover
from gridinv.recovery.bursts import Trends

_ALL, _UNMETERED, _REGULATED = "all metered", "a fifth unmetered", "a regulator"
_STEPS, _TAP_PU = 600, 0.00625
_LEFT_OUT = 3  # every third day
_NETWORK = "the recovered network"


@dataclass(frozen=True)
class _Case:
    """A suburb with some physics that the recovered network lacks, or none."""

    suburb: Suburb
    what: str

    @property
    def homes(self) -> list[str]:
        absent = some(self.suburb.homes, len(self.suburb.homes) // 5 * (self.what == _UNMETERED))
        return [home for home in self.suburb.homes if home not in absent]

    def solve(self, rows: slice, powers: Reals) -> Reals:
        """The true volts, with these kW and kvar at the metered homes.

        The regulator moves in steps, to hold the mean of all homes' voltages.
        """
        suburb, own = self.suburb, np.isin(self.suburb.homes, self.homes)
        kw, kvar, source = (
            t.to_numpy(copy=True)[rows] for t in (suburb.kw, suburb.kvar, suburb.source_pu)
        )
        kw[:, own], kvar[:, own] = np.hsplit(powers, 2)
        volts = Solver(suburb.street).run(kw, kvar, source)
        if self.what == _REGULATED:
            taps = np.round((1 - volts.mean(axis=1) / suburb.street.base_v) / _TAP_PU)
            volts = Solver(suburb.street).run(kw, kvar, source + _TAP_PU * taps)
        return volts[:, own]

    def powers(self, rows: slice) -> Reals:
        return np.hstack(
            [t[self.homes].to_numpy()[rows] for t in (self.suburb.kw, self.suburb.kvar)]
        )

    def history(self) -> Reals:
        """Volts, kW and kvar as they are read."""
        suburb, rows = self.suburb, slice(len(self.suburb.history))
        values = suburb.history[[f"{k}_{home}" for k in "vpq" for home in self.homes]].to_numpy(
            copy=True
        )
        values[:, : len(self.homes)] += self.solve(rows, self.powers(rows))
        values[:, : len(self.homes)] -= suburb.volts[self.homes].to_numpy()[rows]
        return values


def _recovered(case: _Case, values: Reals, times: Reals) -> Predictor:
    table = case.suburb.sensors[case.suburb.sensors.element.isin(case.homes)]
    sensors = read_sensors(table, None, NOMINAL_V)
    grid = recover(sensors, values * [own.scale for own in sensors], times, NOMINAL_V).grid
    network, homes = physics.Network(grid), len(case.homes)

    def predict(powers: Reals) -> Reals:
        y = np.tile(grid.nominal, (len(powers), 1))
        y[:, grid.layout.p][:, :homes], y[:, grid.layout.q][:, :homes] = np.hsplit(powers / 1e3, 2)
        x = power_flow(network, y, tolerance=1e-7).x
        return NOMINAL_V * np.abs(x[:, [load.port[0] for load in grid.loads[:homes]]])

    return predict


class _Fitter:
    """Fits learners to a history with the primary taken out, as it is for the recovery."""

    def __init__(self, values: Reals, times: Reals) -> None:
        _, kw, kvar = np.hsplit(values, 3)
        self._trends = Trends(times, kw - 1j * kvar)
        self.volts, self.powers = np.split(self._trends.filled(values), [kw.shape[1]], axis=1)
        self.kept: Flags = np.arange(len(values)) // HALF_HOURS % _LEFT_OUT > 0
        self._read = ~np.isnan(values[:, : kw.shape[1]])

    def bursts(self, series: Reals) -> Reals:
        return series - self._trends(series)

    def left_out(self, predicted: Reals) -> float:
        """The error in the volts' bursts on the days left out."""
        errors = self.bursts(self.volts - predicted)[~self.kept]
        return float(np.sqrt(np.mean(errors[self._read[~self.kept]] ** 2)))

    def best(self, choices: list[Learner], x: Reals, volts: Reals) -> tuple[Learner, float]:
        """The best on the days left out, and its error on those."""
        errors = [self.left_out(own(x[self.kept], volts[self.kept])(x)) for own in choices]
        return choices[int(np.nanargmin(errors))], float(np.nanmin(errors))

    def fitted(self, choices: list[Learner], x: Reals, volts: Reals) -> tuple[Predictor, float]:
        """The same, fitted again to all days."""
        learner, error = self.best(choices, x, volts)
        return learner(x, volts), error

    def around(self, baseline: Reals) -> Reals:
        """Volts with the bursts that were read, and the trends of a baseline."""
        return baseline + self.bursts(self.volts - baseline) + (self.volts - baseline).mean(axis=0)


def _methods(case: _Case, steps: int) -> dict[str, tuple[Predictor, float]]:
    values, times = case.history(), seconds(case.suburb.history.index)
    assert times is not None
    fitter, choices = _Fitter(values, times), learners.settings(steps)
    x, network = fitter.powers, _recovered(case, values, times)
    draft = _recovered(case, values[fitter.kept], times[fitter.kept])(x)
    ridge = fitter.fitted(choices["ridge"], fitter.bursts(x), fitter.bursts(fitter.volts))
    volts = fitter.around(ridge[0](x))
    learner, error = fitter.best(choices["DipDNN"], draft, fitter.around(draft))
    correct = learner(network(x), fitter.around(network(x)))
    return {
        _NETWORK: (network, fitter.left_out(draft)),
        "DipDNN around it": (lambda powers: correct(network(powers)), error),
        "DipDNN alone": fitter.fitted(choices["DipDNN"], x, volts),
        "a plain network": fitter.fitted(choices["plain"], x, volts),
        "a ridge": ridge,
    }


@one_thread()
def _rows(case: _Case, steps: int) -> list[Row]:
    suburb, further = case.suburb, slice(len(case.suburb.history), None)
    powers, sun = case.powers(further), suburb.sun.to_numpy()[further]

    def added(count: int, kw: Reals) -> Reals:
        own = np.isin(case.homes, some(case.homes, count))
        return powers + np.outer(kw, np.append(own, 0 * own))

    changes = {
        "another half-hour's loads": np.random.default_rng(0).permutation(powers),
        "chargers": added(CHARGERS, np.full(len(sun), CHARGER_KW)),
        "solar": added(SOLAR_SYSTEMS, -SOLAR_KW * sun),
    }
    true = {
        name: case.solve(further, own) - case.solve(further, powers)
        for name, own in changes.items()
    }
    return [
        {
            "suburb": case.what,
            "method": method,
            "days left out, V": error,
            **{
                f"{name}, %": 100 * _missed(predict(own) - predict(powers), true[name])
                for name, own in changes.items()
            },
        }
        for method, (predict, error) in _methods(case, steps).items()
    ]


def tables(network: Network) -> Iterator[Table]:
    suburb, options = simulated(network), network.options
    cases = (_ALL, _UNMETERED, _REGULATED)[: 1 if options.quick else None]
    rows = [row for what in cases for row in _rows(_Case(suburb, what), options.size(_STEPS))]
    note = (
        "Each method gives the homes' voltages from their kW and kvar. Every third day is left out "
        "to choose its settings, and the first figure is its error in the voltages' bursts on "
        "those days. The others are the share that it misses of the true change in the voltages: "
        f"inside the history's range, and with {CHARGERS} more chargers or {SOLAR_SYSTEMS} more "
        "solar systems."
    )
    yield Table(f"DipDNN on recordings: {network.name}", rows, note)


def _missed(change: np.ndarray, true: np.ndarray) -> float:
    return float(np.linalg.norm(change - true) / np.linalg.norm(true))
