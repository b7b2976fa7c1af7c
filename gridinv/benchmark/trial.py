"""Simulated readings with their truth, the two yardsticks, and how an estimate is scored."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from gridinv.model.result import Result
from gridinv.physics.arrays import Flags, Reals
from gridinv.physics.grid import Grid
from gridinv.physics.meters import Meters
from gridinv.physics.network import Network
from gridinv.physics.sensors import Sensor
from gridinv.physics.wls import WLS
from gridinv.priors.loads import broad_load_prior
from gridinv.simulation import Truth

# An estimate that is further than this from the truth must not be called `ok`.
WRONG_PU = 0.01
# An error this small is rounding, as in the angle of a source, whose error bar is zero.
_ROUNDING_PU, _ROUNDING_DEGREE = 1e-6, 1e-5


class Errors(NamedTuple):
    """Root-mean-square over all snapshots and nodes that have both a truth and an estimate."""

    vm_pu: float
    va_degree: float

    def over(self, other: "Errors") -> "Errors":
        return Errors(*np.divide(self, other).tolist())

    def cells(self, prefix: str = "") -> dict[str, float]:
        return {f"{prefix}1e-4 pu": 1e4 * self.vm_pu, f"{prefix}0.001°": 1e3 * self.va_degree}


@dataclass(frozen=True, eq=False)
class Trial:
    """Snapshots in one switching state.

    Attributes:
        values: The readings, (snapshots, sensors), in pandapower's units.
    """

    grid: Grid
    sensors: tuple[Sensor, ...]
    truth: Truth
    values: Reals

    @cached_property
    def readings(self) -> pd.DataFrame:
        """The readings as a user has them."""
        values = self.values / [sensor.scale for sensor in self.sensors]
        return pd.DataFrame(values, self.truth.scenario.time, [s.name for s in self.sensors])

    @cached_property
    def informed(self) -> Errors:
        """Of a WLS that is told the switches, each snapshot's taps and capacitors, and the true
        mean and spread of each load and source."""
        scenario, controls = self.truth.scenario, self.grid.layout.controls
        y = scenario.y
        mean, spread = np.tile(y.mean(0), (len(y), 1)), y.std(0)
        mean[:, controls], spread[controls] = y[:, controls], 0
        meters = Meters(Network(self.grid, scenario.closed[0]), self.sensors)
        fit = WLS(meters, mean.mean(0), spread).solve(self.values, mean=mean)
        return self.errors(fit.vm_pu, fit.va_degree)

    @cached_property
    def uninformed(self) -> Errors:
        """Of a WLS that takes the equipment to be as it normally is, and the loads ordinary."""
        usual = broad_load_prior(self.grid)
        wls = WLS(Meters(Network(self.grid), self.sensors), usual.mean, usual.spread)
        fit = wls.solve(self.values)
        return self.errors(fit.vm_pu, fit.va_degree)

    def misses(self, vm_pu: ArrayLike, va_degree: ArrayLike) -> tuple[Reals, Reals]:
        """Estimate less truth. The estimates may cover only the first snapshots."""
        vm, va = np.asarray(vm_pu, dtype=float), np.asarray(va_degree, dtype=float)
        turned = va - self.truth.va_degree[: len(va)]
        return vm - self.truth.vm_pu[: len(vm)], (turned + 180) % 360 - 180

    def errors(self, vm_pu: ArrayLike, va_degree: ArrayLike) -> Errors:
        return Errors(*(_mean(miss**2) ** 0.5 for miss in self.misses(vm_pu, va_degree)))

    def score(self, result: Result) -> Errors:
        return self.errors(result.vm_pu, result.va_degree)

    def covered(self, result: Result) -> tuple[float, float]:
        """The percentage of the true magnitudes, and of the angles, that lie within ±2σ."""
        vm, va = self.misses(result.vm_pu, result.va_degree)
        vm_bar, va_bar = result.vm_std_pu.to_numpy(), result.va_std_degree.to_numpy()
        live = np.isfinite(self.truth.vm_pu)
        return (
            percent((np.abs(vm) <= 2 * vm_bar + _ROUNDING_PU)[live]),
            percent((np.abs(va) <= 2 * va_bar + _ROUNDING_DEGREE)[live]),
        )

    def silently_wrong(self, result: Result) -> Flags:
        """The snapshots that are `ok` or `corrected`, though some node is wrong.

        It is if it is off by more than both `WRONG_PU` and four of its standard deviations, if it
        is dead and has a voltage, or if it is left empty while no node is dead.
        """
        vm, dead = result.vm_pu.to_numpy(), ~(self.truth.vm_pu > 0)
        far = np.abs(vm - self.truth.vm_pu) > np.maximum(WRONG_PU, 4 * result.vm_std_pu.to_numpy())
        wrong = np.where(np.isnan(vm), ~dead.any(1, keepdims=True), far | dead)
        return result.status.isin(["ok", "corrected"]).to_numpy() & wrong.any(1)


def percent(flags: ArrayLike) -> float:
    return 100 * float(np.mean(np.asarray(flags)))


def _mean(values: Reals) -> float:
    known = values[np.isfinite(values)]
    return float(known.mean()) if known.size else np.nan
