"""The kinds of fault, each put into a clean day at a seeded place and time."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np

from gridinv.benchmark.sweep.days import SEASONS, SNAPSHOTS, Day, Days
from gridinv.physics.arrays import Flags, Indices, Reals
from gridinv.physics.network import Network
from gridinv.physics.operation.switching import plausible_states
from gridinv.physics.powerflow import power_flow
from gridinv.physics.sensors import views_of
from gridinv.physics.topology import live_nodes, topology_name
from gridinv.simulation.streams import stream

SHOWN = 5.0
"""The readings can show a fault that moves one of them by this many standard deviations."""

_LASTS, _MARGIN = 24, 8  # snapshots: a fault's length, and the least before and after it
_GROSS = (10, 100)  # standard deviations
_MISSING = 0.3
_MOST_STEPS = 3
# An operator's transfer widens the range of the voltages by no more than this.
_SANE_PU = 0.05
_TRANSFERS_TRIED = 40


class Draw:
    """One seeded fault. Each method gives a day, or None if the feeder cannot have the fault."""

    def __init__(self, days: Days, fault: str, draw: int) -> None:
        self._days, self._grid = days, days.grid
        self._rng = stream(days.seed, f"{fault} {draw}")
        self._number = draw % SEASONS
        start = int(self._rng.integers(_MARGIN, SNAPSHOTS - _LASTS - _MARGIN))
        self._rows = slice(start, start + _LASTS)
        self._during = np.isin(np.arange(SNAPSHOTS), range(start, start + _LASTS))
        self._when = f"in snapshots {start} to {start + _LASTS - 1}"
        self._names = [sensor.name for sensor in days.sensors]
        self._analogue = np.flatnonzero([not s.quantity.is_position for s in days.sensors])

    @property
    def _clean(self) -> Day:
        return self._days.clean(self._number)

    def outage(self, *, metered: bool = True, silent: bool = False) -> Day | None:
        """A switch cuts off some load: with a meter behind it or none, which may fall silent."""
        grid, normal = self._grid, live_nodes(self._grid, self._grid.closed)
        nodes = [view.node for view in views_of(grid, self._days.sensors)]
        ports = [load.port[0] for load in grid.loads]
        for k in self._rng.permutation(np.flatnonzero(grid.closed)):
            closed = grid.closed & (np.arange(len(grid.switches)) != k)
            lost = normal & ~live_nodes(grid, closed)
            dark = self._analogue[lost[nodes][self._analogue]]
            if lost[ports].any() and bool(len(dark)) == metered:
                day = self._switched(closed)
                values = day.readings.to_numpy(copy=True)
                if silent:
                    values[self._rows, dark] = np.nan
                day = self._told(day, values, topology_name(grid, closed), self._during)
                return replace(day, tripped=grid.switches[k].name)
        return None

    def transfer(self) -> Day | None:
        if (closed := next(self._sane_transfers(), None)) is None:
            return None
        day = self._switched(closed)
        return self._told(day, day.readings.to_numpy(), topology_name(self._grid, closed))

    def _sane_transfers(self) -> Iterator[Flags]:
        grid, normal = self._grid, self._grid.closed
        if normal.all():
            return
        states = [s for s in plausible_states(grid) if (s & ~normal).any() and (normal & ~s).any()]
        y, vm = self._days.scenario(self._number).y[self._rows], self._clean.truth.vm_pu
        fed = grid.shown[np.isfinite(vm[0])]
        low, high = np.nanmin(vm) - _SANE_PU, np.nanmax(vm) + _SANE_PU
        for k in islice(self._rng.permutation(len(states)), _TRANSFERS_TRIED):
            changed = np.abs(power_flow(Network(grid, states[k]), y).x[:, fed])
            if low <= changed.min() and changed.max() <= high:
                yield states[k]

    def _switched(self, closed: Flags) -> Day:
        scenario = self._days.scenario(self._number)
        states = np.where(self._during[:, None], closed, scenario.closed)
        return self._days.changed(self._number, replace(scenario, closed=states))

    def control(self, kind: str) -> Day | None:
        """A tap or a capacitor is moved by hand, and held there."""
        grid = self._grid
        own = range(len(grid.taps)) if kind == "tap" else range(len(grid.taps), len(grid.controls))
        free = [k for k in own if grid.controls[k].lowest < grid.controls[k].highest]
        if not free:
            return None
        k, scenario = int(self._rng.choice(free)), self._days.scenario(self._number)
        control, column, y = grid.controls[k], grid.layout.controls.start + k, scenario.y.copy()
        before = round(y[self._rows.start, column])
        positions = range(control.lowest, control.highest + 1)
        after = self._rng.choice([p for p in positions if 0 < abs(p - before) <= _MOST_STEPS])
        y[self._rows, column] = after
        manual = self._during[:, None] & (np.arange(len(grid.controls)) == k)
        day = self._days.changed(self._number, replace(scenario, y=y), manual)
        return self._told(day, day.readings.to_numpy(), f"{control.name} from {before} to {after}")

    def gross_error(self) -> Day:
        k, values = self._rng.choice(self._analogue), self._values()
        size = self._rng.choice([-1, 1]) * np.exp(self._rng.uniform(*np.log(_GROSS)))
        values[self._rows, k] += size * self._days.std_dev[k] / self._days.scale[k]
        return self._told(self._clean, values, f"{self._names[k]} off by {size:.0f} σ")

    def repeats(self, *, every: bool) -> Day:
        """One meter freezes, or all do. A repeat shows, however little the truth has moved."""
        k, values = self._rng.choice(self._analogue), self._values()
        columns = slice(None) if every else k
        values[self._rows, columns] = values[self._rows.start - 1, columns]
        what = f"{'every reading' if every else self._names[k]} repeats {self._when}"
        return replace(self._told(self._clean, values, ""), what=what, shows=self._during)

    def missing(self) -> Day:
        values = self._values()
        values[self._rng.random(values.shape) < _MISSING] = np.nan
        day = self._told(self._clean, values, "")
        shows = np.asarray(np.isnan(values).any(1))
        return replace(day, what=f"{_MISSING:.0%} are missing", shows=shows)

    def flipped_sign(self) -> Day | None:
        powers = np.flatnonzero([sensor.quantity.is_power for sensor in self._days.sensors])
        return self._scaled(powers, -1) if len(powers) else None

    def wrong_unit(self) -> Day:
        return self._scaled(self._analogue, self._rng.choice([1e-3, 1e3]))

    def _scaled(self, among: Indices, factor: float) -> Day:
        k, values = self._rng.choice(among), self._values()
        values[:, k] *= factor
        day = self._told(self._clean, values, "")
        return replace(day, what=f"{self._names[k]} times {factor:g}")

    def swapped(self) -> Day | None:
        """Two voltages or two powers, which differ enough to matter in a typical snapshot."""
        values, sensors = self._values(), self._days.sensors
        noise = self._days.std_dev / self._days.scale
        for i in self._rng.permutation(self._analogue):
            alike = [sensor.quantity.signal == sensors[i].quantity.signal for sensor in sensors]
            apart = np.median(np.abs(values - values[:, [i]]), axis=0) >= SHOWN * noise[i]
            if len(others := np.flatnonzero(alike & apart)):
                j = self._rng.choice(others)
                values[:, [i, j]] = values[:, [j, i]]
                day = self._told(self._clean, values, "")
                return replace(day, what=f"{self._names[i]} and {self._names[j]} swapped")
        return None

    def _values(self) -> Reals:
        return self._clean.readings.to_numpy(copy=True)

    def _told(self, day: Day, values: Reals, what: str, within: Flags | bool = True) -> Day:
        """The day with these readings. It shares its noise with the clean day."""
        moved = np.abs(values - self._clean.readings.to_numpy()) * self._days.scale
        readings = day.readings.copy()
        readings[:] = values
        shows = (moved >= SHOWN * self._days.std_dev).any(1) & within
        return replace(day, readings=readings, shows=shows, what=f"{what} {self._when}")


FAULTS: dict[str, Callable[[Draw], Day | None]] = {
    "outage": Draw.outage,
    "silent outage": partial(Draw.outage, silent=True),
    "unmetered outage": partial(Draw.outage, metered=False),
    "transfer": Draw.transfer,
    "tap": partial(Draw.control, kind="tap"),
    "capacitor": partial(Draw.control, kind="capacitor"),
    "gross error": Draw.gross_error,
    "frozen meter": partial(Draw.repeats, every=False),
    "stalled link": partial(Draw.repeats, every=True),
    "flipped sign": Draw.flipped_sign,
    "swapped columns": Draw.swapped,
    "wrong unit": Draw.wrong_unit,
    "missing readings": Draw.missing,
}
