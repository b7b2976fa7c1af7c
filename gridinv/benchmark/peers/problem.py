"""The estimation problem as the peers take it: voltages, branch flows, and a power for each load.

They need every load observed, so each gets the pseudo-measurement of the method `wls`. A load's
own meter is merged into that beforehand, by inverse variance, which loses nothing.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gridinv.benchmark.tables import Skipped
from gridinv.physics.arrays import Reals
from gridinv.physics.grid import Grid
from gridinv.physics.sensors import Locator, Sensor
from gridinv.priors.loads import broad_load_prior

Solver = Callable[[], Any]
"""Estimates the snapshots that it was prepared for. Its peer's `voltages` reads the answer."""


class Problem:
    """Raises `Skipped` for a sensor of any other kind.

    Attributes:
        voltages: (sensor, node) for each voltmeter.
        flows: The sensors of P and of Q, by the branch's place in the grid and the side.
        load_std: That of the P and then of the Q of each load.
        metered: The loads that have a meter.
    """

    def __init__(self, grid: Grid, sensors: Sequence[Sensor]) -> None:
        self.grid, self.noise = grid, np.array([sensor.std_dev for sensor in sensors])
        self.voltages: list[tuple[int, int]] = []
        pairs: dict[tuple[int, str], dict[str, int]] = {}
        locator, loads = Locator(grid), len(grid.loads)
        ends = {
            (branch.kind, node, tuple(current)): (k, side)
            for k, branch in enumerate(grid.branches)
            for side in branch.sides
            for node, current in locator.terminals(branch, side).items()
        }
        self._weights = np.zeros((len(sensors), 2 * loads))
        for k, (sensor, view) in enumerate(zip(sensors, locator.views(sensors), strict=True)):
            kind, current = sensor.measurement_type, view.terms[0][1] if view.terms else ()
            if kind == "v":
                self.voltages.append((k, view.node))
            elif len(view.loads) == 1 and not view.terms:
                load, sign = view.loads[0]
                self._weights[k, load + loads * (kind == "q")] = sign / sensor.std_dev**2
            elif end := ends.get((sensor.element_type, view.node, current)):
                pairs.setdefault(end, {})[kind] = k
            else:
                raise Skipped(
                    f"sensor {sensor.name!r} is not a voltage, a branch's power or one load's."
                )
        if any(len(pair) < 2 for pair in pairs.values()):
            raise Skipped("a branch has a meter of P or of Q without the other.")
        self.flows = {end: (pair["p"], pair["q"]) for end, pair in pairs.items()}
        usual = broad_load_prior(grid)
        self._mean, self._prior = usual.mean[: 2 * loads], usual.spread[: 2 * loads] ** -2
        self.load_std = (self._prior + np.abs(self._weights).sum(0)) ** -0.5
        self.metered = np.flatnonzero(self._weights.any(0).reshape(2, loads).any(0))

    def loads(self, values: Reals) -> Reals:
        """The P and then the Q of each load, for each snapshot of readings."""
        return (self._mean * self._prior + values @ self._weights) * self.load_std**2
