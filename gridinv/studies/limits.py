"""The limits that a study keeps to: the voltage at each connection, and each rated current."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from math import sqrt
from typing import Any

import numpy as np
from scipy import sparse

from gridinv.errors import OptionError, listing
from gridinv.physics.arrays import Indices, Phasors, Reals, stack
from gridinv.physics.customers import Place, customers_of
from gridinv.physics.derived.flows import Terminals
from gridinv.physics.grid import Branch, Grid, Port
from gridinv.physics.parameters import Parameters

Limits = tuple[float | str, float | str] | None
"""The lowest and the highest voltage: in pu, or as text with a unit, such as `253V`."""

DEAD_PU = 0.05
NOTICEABLE = 1e-3
"""Power that moves a voltage or a current by less than this share has no bearing on its limit."""
_USUAL_PU = (0.95, 1.05)
# An upper limit above this, or below its inverse, was meant in another unit.
_HIGHEST_PU = 2.0
# Limits in volts belong to the connections whose nominal voltage is within this factor of theirs.
_SAME_LEVEL = 1.25
_VOLTS = {"v": 1.0, "kv": 1e3}
_PU = {"": 1.0, "pu": 1.0, "%": 0.01}
_WITH_UNIT = re.compile(r"\s*([\d.]+)\s*([a-z%]*)\s*")


@dataclass(frozen=True)
class Bounds:
    """The limits of some ports in pu, and in words where they come from.

    Attributes:
        volts: What 1 pu is at each, if the limits were given in volts. NaN at other levels.
    """

    low: Reals
    high: Reals
    origin: str
    volts: Reals | None = None


def read_limits(limits: Any) -> tuple[float, float, bool]:
    """The two limits, and whether they are in volts. Otherwise they are in pu."""
    try:
        (low, first), (high, second) = (_with_unit(limit) for limit in limits)
        in_volts = first in _VOLTS or second in _VOLTS
        units = _VOLTS if in_volts else _PU
        # A bare number takes the other's unit, unless it looks like one in pu.
        mixed = in_volts and not (first and second) and 0 < low <= _HIGHEST_PU < high / 2
        low, high = low * units[first or second], high * units[second or first]
        if 0 <= low < high and not mixed and (in_volts or 1 / _HIGHEST_PU < high <= _HIGHEST_PU):
            return low, high, in_volts
    except (TypeError, ValueError, KeyError):
        pass
    raise OptionError(
        f"The limits {limits!r} cannot be used. Give the lowest and the highest voltage allowed: "
        "in per unit, such as 0.95 and 1.05, or with their unit, such as '216V' and '253V'."
    )


def _with_unit(limit: Any) -> tuple[float, str]:
    match = _WITH_UNIT.fullmatch(limit.lower()) if isinstance(limit, str) else None
    return (float(match[1]), match[2]) if match else (float(limit), "")


def voltage_bounds(grid: Grid, limits: Limits, ports: Sequence[Port]) -> Bounds:
    """The limits given; else those of the grid's nodes; else the usual ones."""
    if limits is not None:
        low, high, in_volts = read_limits(limits)
        if in_volts:
            return _in_volts(grid, low, high, ports)
        ones = np.ones(len(ports))
        return Bounds(low * ones, high * ones, f"{low:g} to {high:g} pu, as given")
    nodes = [grid.nodes[node] for node, _ in ports]
    own = np.array([(node.vm_min_pu, node.vm_max_pu) for node in nodes], float).reshape(-1, 2)
    usual = "{:g} to {:g} pu".format(*_USUAL_PU)
    if np.isnan(own).all():
        origin = f"{usual} by default, as the grid states none"
    else:
        origin = "the grid's own" + (f", and {usual} where it has none" * int(np.isnan(own).any()))
    lows, highs = np.where(np.isnan(own), _USUAL_PU, own).T
    return Bounds(lows, highs, origin)


def _in_volts(grid: Grid, low: float, high: float, ports: Sequence[Port]) -> Bounds:
    """Connections at another voltage level get the same limits in pu."""
    nominal = customers_of(grid).nominal_v(ports)
    middle = (low + high) / 2 if low > high / _SAME_LEVEL**2 else high
    if not grid.nodes[0].phase:  # a balanced grid's base is between lines
        nominal = np.where(nominal > middle * 3**0.25, nominal / sqrt(3), nominal)
    suits = np.abs(np.log(nominal / middle)) < np.log(_SAME_LEVEL)
    if not suits.any():
        levels = listing(f"{v:,.0f} V" for v in np.unique(customers_of(grid).nominal_v(ports)))
        raise OptionError(
            f"The limits {low:g} V to {high:g} V suit no connection in grid {grid.name!r}, whose "
            f"nominal voltages are {levels}. Correct them, or give them in per unit."
        )
    volts = np.where(suits, nominal, np.median(nominal[suits]))
    origin = f"{low:g} to {high:g} V, as given"
    origin += "" if suits.all() else ", and the same in pu at other voltage levels"
    return Bounds(low / volts, high / volts, origin, np.where(suits, volts, np.nan))


def branch_name(branch: Branch) -> str:
    kind = "transformer" if branch.kind.startswith("trafo") else branch.kind
    return f"{kind} {branch.name or branch.index}"


class Constraints:
    """Phasors w, with low ≤ |w| ≤ high: the voltages in pu, then the currents over their ratings.

    The voltages are those of all customers, and of the `places` that are buses. A bus's own
    limits count only for power at that bus.

    Attributes:
        voltage: (voltages, nodes), and `current`: (currents, variables).
        matrix: Both, (constraints, variables).
        only_for: The place that a constraint counts for, or −1 for all.
        own: The voltage at each place, or at its first port.
        elements: Whose each is, in words.
    """

    def __init__(self, grid: Grid, limits: Limits, places: Sequence[Place], size: int) -> None:
        """`size` is that of a solution, which may have further variables after the grid's own."""
        customers = customers_of(grid)
        owners = {port: (place, -1) for place in customers.places[::-1] for port in place.ports}
        rows = [(port, *own) for port, own in reversed(owners.items())]
        rows += [
            (port, p, k) for k, p in enumerate(places) for port in p.ports if port not in owners
        ]
        ports = [port for port, *_ in rows]
        number = {(port, only): k for k, (port, _, only) in enumerate(rows)}
        firsts = [place.ports[0] for place in places]
        self.own = np.array(
            [number[p, -1 if p in owners else k] for k, p in enumerate(firsts)], int
        )
        self.bounds, self.voltages = voltage_bounds(grid, limits, ports), len(ports)
        at = Terminals(grid)
        rated = np.flatnonzero(np.isfinite(at.rated_ka))
        self.voltage = customers.voltages(ports)
        self._terminals = list(zip(at.branch[rated].tolist(), at.node[rated].tolist(), strict=True))
        self._scale = (at.base_ka / at.rated_ka)[rated]
        self.current = sparse.csr_array(sparse.diags_array(self._scale) @ at.current[rated])
        voltage = self.voltage.copy()
        voltage.resize(len(ports), size)
        self.current.resize(len(rated), size)
        self.matrix = sparse.vstack([voltage, self.current], format="csr")
        self.low = np.append(self.bounds.low, np.zeros(len(rated)))
        self.high = np.append(self.bounds.high, np.ones(len(rated)))
        self.only_for = np.array([only for *_, only in rows] + [-1] * len(rated))
        self.elements = np.array(
            [str(place) for _, place, _ in rows]
            + [branch_name(grid.branches[k]) for k in at.branch[rated]],
            dtype=object,
        )

    def __len__(self) -> int:
        return len(self.low)

    def values(self, v: Phasors, x: Phasors) -> Phasors:
        """w, from the nodes' voltages and the solutions. NaN at a connection with no supply."""
        voltages = (self.voltage @ v.T).T
        voltages[np.abs(voltages) < DEAD_PU] = np.nan
        return np.hstack([voltages, (self.current @ x.T).T])

    def by_stamp(self, parameters: Parameters) -> sparse.csr_array:
        """(constraints, rows of the stamps). A branch's error changes its own current directly."""
        number = {terminal: k for k, terminal in enumerate(self._terminals)}
        stamps = zip(parameters.branch.tolist(), parameters.equation.tolist(), strict=True)
        own = [number.get(stamp, -1) for stamp in stamps]
        rows = [[(self.voltages + k, self._scale[k])] if k >= 0 else [] for k in own]
        return sparse.csr_array(stack(rows, len(self)).T)

    def excess(self, w: Phasors) -> Reals:
        """How far each is beyond its limits. Negative within them."""
        size = np.abs(w)
        beyond = np.maximum(size - self.high, np.where(self.low > 0, self.low - size, -np.inf))
        return np.nan_to_num(beyond, nan=-np.inf, neginf=-np.inf)

    def kinds(self, which: Indices, w: Phasors) -> np.ndarray:
        """The limit that these constraints are nearest to, at these values of theirs."""
        is_high = np.abs(w) > (self.low[which] + self.high[which]) / 2
        voltage = np.where(is_high, "high voltage", "low voltage")
        return np.where(which < self.voltages, voltage, "rating").astype(object)

    @property
    def notes(self) -> list[str]:
        unrated = ["The grid gives no ratings, so only the voltage counts."]
        return [f"The limits are {self.bounds.origin}.", *unrated * (len(self) == self.voltages)]


def reach(w: Phasors, slope: Phasors, low: Reals, high: Reals) -> Reals:
    """The least p ≥ 0 at which |w + p · slope| is `low` or `high`.

    It is 0 where |w| is beyond them already, and infinite where w is NaN or never gets there.
    """
    a, b = slope.real**2 + slope.imag**2, w.real * slope.real + w.imag * slope.imag
    size = w.real**2 + w.imag**2
    above, below = high.clip(min=0) ** 2 - size, np.where(low > 0, size - low**2, np.inf)
    with np.errstate(all="ignore"):
        up = above / (np.sqrt(b * b + a * above) + b)
        down = np.where(b < 0, below / (np.sqrt(b * b - a * below) - b), np.inf)
    first = np.fmin(np.fmin(np.abs(up), down), np.inf)
    return np.where((above < 0) | (below < 0), 0, first)
