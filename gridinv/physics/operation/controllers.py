"""What the controllers of regulators and capacitors see in a solution, and what they would do."""

from dataclasses import dataclass
from math import sqrt

import numpy as np

from gridinv.physics.arrays import Indices, Phasors, Reals, across, stack
from gridinv.physics.grid import GROUND, Capacitor, Controller, Grid
from gridinv.physics.network import Network
from gridinv.physics.sensors import Locator

# A controller that sees less than this has no supply, and does nothing.
_DEAD_PU = 0.05


@dataclass(frozen=True)
class Reaction:
    """The controllers' answer to some solutions, a row each.

    Attributes:
        watched: (snapshots, controllers). NaN where one has no supply, or nothing to go by.
        excess: How far that is above `high` or, if negative, below `low`. Otherwise 0.
        positions: (snapshots, controls). Where each control would go, within its range: a tap to
            the nearest position in its band, and a capacitor by one step. The others stay.
    """

    watched: Reals
    excess: Reals
    positions: Indices


def regulator(
    grid: Grid,
    tap: str,
    *,
    volts: float,
    band: float,
    pt_ratio: float,
    ct_amperes: float = 1.0,
    r: float = 0.0,
    x: float = 0.0,
    delay_s: float = 0.0,
) -> Controller:
    """The controller of a tap in a balanced grid, from the settings on its relay.

    It holds the transformer's `lv` side, from line to neutral. `volts`, `band`, `r` and `x` are in
    volts behind the voltage transformer, the last two at a current of `ct_amperes`.
    """
    k = [own.name for own in grid.taps].index(tap)
    (outer, inner, _), step = grid.taps[k].poles[0], (grid.taps[k].step / grid.taps[k].ratio).real
    place, branch = next((j, b) for j, b in enumerate(grid.branches) if inner in b.nodes)
    node = branch.nodes[branch.sides.index("lv")]
    node, step = (outer, step) if node == inner else (node, -step)
    scale = pt_ratio * sqrt(3) / (1e3 * grid.nodes[node].base_kv)
    return Controller(
        tap,
        (k,),
        "voltage",
        scale * (volts - band / 2),
        scale * (volts + band / 2),
        ((node, GROUND),),
        branch=place,
        side="lv",
        drop=complex(r, x) * scale * 1e3 * grid.nodes[node].base_ka / ct_amperes,
        per_step=step * scale * volts,
        delay_s=delay_s,
    )


class Controllers:
    """`Grid.controllers` in one switching state."""

    def __init__(self, network: Network) -> None:
        grid = self.grid = network.grid
        locator = Locator(grid)
        self._probes = []  # the voltage and the current at each port, then at each terminal
        for own in grid.controllers:
            terminals = locator.terminals(grid.branches[own.branch], own.side) if own.side else {}
            by_phase = {grid.nodes[node].phase: row for node, row in terminals.items()}
            parts = (
                [across(port) for port in own.ports],
                [by_phase.get(grid.nodes[node].phase, []) for node, _ in own.ports],
                [[(node, 1)] for node in terminals],
                list(terminals.values()),
            )
            self._probes.append([stack(rows, network.variables.size) for rows in parts])

    def react(
        self, x: Phasors, y: Reals, hour: Reals | None = None, shift: Reals | None = None
    ) -> Reaction:
        """The answer to the solutions x of the inputs y, as `power_flow` gives them.

        Args:
            hour: The time of day of each. Without it, time switches do nothing.
            shift: (snapshots, controllers), to take off what each watches. NaN holds it still.
        """
        grid = self.grid
        hour = np.full(len(x), np.nan) if hour is None else hour
        now = np.rint(y[:, grid.layout.controls])
        watched, excess = np.zeros((2, len(x), len(grid.controllers)))
        positions = now.copy()
        for k, (own, probes) in enumerate(zip(grid.controllers, self._probes, strict=True)):
            v, i, at_terminals, into_terminals = ((probe @ x.T).T for probe in probes)
            power = (at_terminals * into_terminals.conj()).sum(axis=1)
            seen = hour if own.watches == "hour" else self._watch(own, v, i, power)
            seen = seen if shift is None else seen - shift[:, k]
            idle = ~(np.abs(v).max(axis=1) > _DEAD_PU) | (own.reversible & (power.real > 0))
            watched[:, k] = seen = np.where(idle, np.nan, seen)
            if own.watches != "hour":
                excess[:, k] = np.nan_to_num(seen - np.clip(seen, own.low, own.high))
            if own.per_step:
                least, most = _tap_steps(own, seen)
            else:
                least, most = self._bank_steps(own, seen, excess[:, k], power)
            places = list(own.controls)
            steps = np.fmin(np.fmax((positions - now)[:, places].sum(axis=1), least), most)
            positions[:, places] = self._moved(places, now[:, places], steps)
        return Reaction(watched, excess, positions.astype(int))

    def _watch(self, own: Controller, v: Phasors, i: Phasors, power: Phasors) -> Reals:
        if own.watches == "reactive_power":
            return power.imag
        if own.watches == "power_factor":
            lagging = np.abs(np.cos(np.angle(power)))
            return np.where(power.imag < 0, 2 - lagging, lagging)
        if own.watches == "current":
            size = values = np.abs(i) * self.grid.nodes[own.ports[0][0]].base_ka
        else:
            size, values = np.abs(v), np.abs(v + own.drop * i) - own.scalar_drop * np.abs(i)
        if own.phase == "mean":
            return values.mean(axis=1)
        chosen = size.argmax(axis=1) if own.phase == "highest" else size.argmin(axis=1)
        return values[np.arange(len(values)), chosen]

    def _bank_steps(
        self, own: Controller, seen: Reals, excess: Reals, power: Phasors
    ) -> tuple[Reals, Reals]:
        """The fewest and the most steps that a capacitor's controller allows."""
        if own.watches == "hour":
            since, period = (seen - own.low) % 24, (own.high - own.low) % 24
            on, off = since < period, since >= period
        elif own.watches in ("current", "reactive_power"):
            on, off = excess > 0, excess < 0
        else:
            on, off = excess < 0, excess > 0
        if own.watches == "power_factor":
            banks = [b for k in own.controls if isinstance(b := self.grid.controls[k], Capacitor)]
            size = sum(b.admittance.imag * b.highest * len(b.ports) for b in banks)
            on &= power.imag > own.least_reactive * size
        return np.where(on, 1, -np.inf), np.where(off, -1, np.inf)

    def _moved(self, places: list[int], now: Reals, steps: Reals) -> Reals:
        """Take steps up with the first control that has room, and down with the last."""
        moved = now.copy()
        for order, left in ((1, np.maximum(steps, 0)), (-1, np.minimum(steps, 0))):
            for column, k in list(enumerate(places))[::order]:
                control, before = self.grid.controls[k], moved[:, column].copy()
                moved[:, column] = np.clip(before + left, control.lowest, control.highest)
                left = left - (moved[:, column] - before)
        return moved


def _tap_steps(own: Controller, seen: Reals) -> tuple[Reals, Reals]:
    """The fewest and the most steps after which a regulator is in its band, or NaN."""
    ends = (own.low - seen) / own.per_step, (own.high - seen) / own.per_step
    return np.ceil(np.minimum(*ends)), np.floor(np.maximum(*ends))
