"""What the sensors can and cannot observe, from the equations linearised on a usual day."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import torch

from gridinv.engines.answer import Batch
from gridinv.engines.variants import Engines, Variant
from gridinv.physics.arrays import Reals
from gridinv.physics.grid import Grid
from gridinv.physics.meters import Meters
from gridinv.physics.network import Network
from gridinv.physics.wls.conditions import Conditions
from gridinv.physics.wls.fit import residual_limit
from gridinv.physics.wls.iterate import starting_point
from gridinv.physics.wls.observability import loaded, observe
from gridinv.physics.wls.tangent import Tangent
from gridinv.priors.domains import Domain
from gridinv.priors.loads import broad_load_prior
from gridinv.trained.parameters import ModelParameters

GROSS_ERROR = 20
"""A reading is critical if an error of this many standard deviations in it does not stand out."""
# Rounding then gives the exact position in four snapshots out of five.
_RESOLVED_STEPS = 0.4
_ROUNDING = 1e-9


def control_spread(params: ModelParameters) -> Reals:
    """Over the inputs: how far CIIRL expects each tap and capacitor to move, and 0 for the rest."""
    ciirl = replace(params, method="ciirl")
    spread = np.zeros(params.grid.layout.size)
    spread[params.grid.layout.controls][ciirl.moving] = [s.spread for s in ciirl.settings]
    return spread


class Linearised:
    """The estimate's covariance, with pseudo-measurements for the loads, taps and capacitors.

    The buses' error bars also count the tolerances of the grid.
    """

    def __init__(self, params: ModelParameters) -> None:
        self._grid = grid = params.grid
        self._meters = Meters(Network(grid), params.sensors)
        usual = broad_load_prior(grid)
        self._at = Conditions(self._meters, usual.spread + control_spread(params))
        start = starting_point(self._at, loaded(grid, usual.mean))
        used = np.ones(len(self._meters), dtype=bool)
        self._tangent = Tangent(self._at, start, used)
        ends = [len(grid.shown), 2 * len(grid.shown)]
        self._vm, self._va, self._share = np.split(self._tangent.noise.variance, ends)
        if params.priors.uncertainty is not None:
            read = self._meters.read(self._at.solution(start)[None], start[self._at.y][None])
            answer = Engines(params, torch.device("cpu")).solve(Batch(read), Variant(free=True))
            vm, va = np.split(answer.spread[0], 2)
            self._vm, self._va = np.fmax(self._vm, vm**2), np.fmax(self._va, np.radians(va) ** 2)

    def buses(self) -> pd.DataFrame:
        live = self._meters.network.live[self._grid.shown]
        alone = observe(self._meters, spread=np.where(self._at.moving, np.inf, 0))
        columns = {
            "observable": live & ~alone.undetermined,
            "vm_std_pu": np.where(live, np.sqrt(self._vm), np.nan),
            "va_std_degree": np.where(live, np.degrees(np.sqrt(self._va)), np.nan),
        }
        return pd.DataFrame(columns, self._grid.labels)

    def controls(self) -> pd.DataFrame:
        """With a position's prior variance Λ⁻¹ and posterior P, the readings add P⁻¹ − Λ."""
        at, grid = self._at, self._grid
        inputs = np.arange(grid.layout.size)[grid.layout.controls]
        movable = np.flatnonzero(at.moving[inputs])
        cells = at.y.start + inputs[movable], np.arange(len(movable))
        lack = np.zeros((at.size, len(movable)))
        lack[cells] = -1
        posterior = self._tangent.step(lack)[cells] if len(movable) else np.empty(0)
        precision = 1 / posterior - at.weight[inputs[movable]]
        steps = np.where(precision > _ROUNDING, np.maximum(precision, _ROUNDING) ** -0.5, np.inf)
        names = [("tap", t.name) for t in grid.taps] + [
            ("capacitor", c.name) for c in grid.capacitors
        ]
        index = pd.MultiIndex.from_tuples([names[k] for k in movable], names=["kind", "name"])
        return pd.DataFrame({"std_steps": steps, "observable": steps <= _RESOLVED_STEPS}, index)

    def sensors(self) -> pd.DataFrame:
        """An error of e σ leaves a normalised residual of e √s, where s is the variance kept."""
        sensors = self._meters.sensors
        with np.errstate(divide="ignore"):
            sigmas = residual_limit(self._at) / np.sqrt(self._share * (self._share > _ROUNDING))
        own = sigmas * [sensor.std_dev / sensor.scale for sensor in sensors]
        index = pd.Index([sensor.name for sensor in sensors], name="sensor")
        return pd.DataFrame({"smallest_error": own, "critical": sigmas > GROSS_ERROR}, index)


def switch_table(grid: Grid, domains: Sequence[Domain]) -> pd.DataFrame:
    """A switch is observable if it moves, and no domain merges states that differ in it."""
    closed = np.array([domain.share_closed for domain in domains])
    moves = (np.abs(closed - grid.closed) > _ROUNDING).any(axis=0)
    sure = (np.minimum(closed, 1 - closed) < _ROUNDING).all(axis=0)
    index = pd.Index([switch.name for switch in grid.switches], name="switch")
    return pd.DataFrame({"moves": moves, "observable": moves & sure}, index)
