"""True hosting capacities and envelopes, by bisection in OpenDSS with the true grid and loads."""

from collections.abc import Callable, Iterator
from itertools import combinations

import numpy as np
import pandas as pd

from gridinv.benchmark.suburb.simulation import LIMITS_V, Suburb
from gridinv.benchmark.suburb.solver import Solver
from gridinv.physics.arrays import Reals

_MOST_KW, _TOLERANCE, _LEAST_KW = 256.0, 0.002, 0.005
_SOLVER_TOLERANCE = 1e-5


def _bisect(holds: Callable[[float], bool], high: float) -> float:
    """The least kW that fails, to within the tolerance. So a figure above it is surely too high."""
    low = 0.0
    while high - low > max(_TOLERANCE * high, _LEAST_KW):
        low, high = (middle, high) if holds(middle := (low + high) / 2) else (low, middle)
    return high if low else 0


class Searches:
    """On the further days of a suburb. `sign` is 1 for import and −1 for export."""

    def __init__(self, suburb: Suburb, limits_v: tuple[float, float] = LIMITS_V) -> None:
        self._suburb, self._limits = suburb, limits_v
        self._solver, self.time = Solver(suburb.street, _SOLVER_TOLERANCE), suburb.further.index
        self._kw, self._kvar, self._source = (
            table.loc[self.time].to_numpy() for table in (suburb.kw, suburb.kvar, suburb.source_pu)
        )

    def _holds(self, row: int, homes: list[int], kw: Reals) -> bool:
        solver, (low, high) = self._solver, self._limits
        for home, own in zip(homes, kw.tolist(), strict=True):
            solver.set_home(home, own, self._kvar[row, home])
        if not solver.solve():
            solver.dss.YMatrix.SolutionInitialized(False)
            return False
        volts = solver.volts()
        return bool(low <= volts.min() and volts.max() <= high and solver.loading() <= 1)

    def _start(self, row: int) -> None:
        self._solver.set(self._kw[row], self._kvar[row], self._source[row])

    def capacities(self, sign: float, shape: Reals) -> pd.Series:
        """Each home's kW. In each snapshot it is searched only if the figure so far fails."""
        found = np.full(len(self._suburb.homes), _MOST_KW)
        for row in np.argsort(-shape, kind="stable")[: np.count_nonzero(shape)].tolist():
            self._start(row)
            for home in np.flatnonzero(found).tolist():
                own = self._kw[row, [home]]

                def holds(kw: float, home: int = home, row: int = row, own: Reals = own) -> bool:
                    return self._holds(row, [home], own + sign * shape[row] * kw)

                if not holds((1 - _TOLERANCE) * found[home]):
                    found[home] = _bisect(holds, found[home]) if holds(0) else 0
                self._solver.set_home(home, own[0], self._kvar[row, home])
        return pd.Series(found, self._suburb.homes)

    def _phase_sets(self, homes: list[str]) -> Iterator[Reals]:
        phases = np.array([self._suburb.street.homes[home].phases[0] for home in homes])
        for count in (1, 2, 3):
            yield from (1.0 * np.isin(phases, own) for own in combinations((1, 2, 3), count))

    def _all_hold(self, row: int, homes: list[int], kw: Reals, sets: list[Reals]) -> bool:
        return all(self._holds(row, homes, kw * used) for used in sets)

    def equal_envelopes(self, homes: list[str], sign: float) -> pd.Series:
        """The kW that each may have in each snapshot, whichever set of phases uses it."""
        numbers, sets = [*map(self._suburb.homes.index, homes)], list(self._phase_sets(homes))
        found = []
        for row in range(len(self.time)):
            self._start(row)

            def holds(kw: float, row: int = row) -> bool:
                return self._all_hold(row, numbers, np.full(len(homes), sign * kw), sets)

            found.append(_bisect(holds, _MOST_KW / 8))
        return pd.Series(found, self.time)

    def broken(self, envelopes_kw: pd.DataFrame, sign: float) -> pd.Series:
        """Whether some set of phases breaks a limit, in each snapshot with an envelope."""
        homes = list(envelopes_kw.columns)
        numbers, sets = [*map(self._suburb.homes.index, homes)], list(self._phase_sets(homes))
        found = []
        for row, kw in enumerate(envelopes_kw.to_numpy()):
            self._start(row)
            found.append(kw.any() and not self._all_hold(row, numbers, sign * kw, sets))
        return pd.Series(found, self.time)
