"""A grid as nodes and the elements between them, with no notion of balanced or unbalanced.

A node is a bus, or one phase of a bus. Power is in MW and Mvar, which is per unit on 1 MVA, and
a node's voltage is per unit of its own `base_kv`. Elements refer to nodes by their position in
`Grid.nodes`.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from math import sqrt
from typing import TYPE_CHECKING, Literal

import numpy as np
import pandas as pd

from gridinv.physics.arrays import GROUND as GROUND
from gridinv.physics.arrays import Flags, Indices, Phasors, Reals
from gridinv.physics.response import VoltageResponse

if TYPE_CHECKING:
    from gridinv.physics.sensors import Sensor

_DAY_S = 86_400
_A_MONDAY = np.datetime64("2024-01-01")
# Plant below this share of its rating is off: an idle store draws about a hundredth.
_IDLE = 0.02

UNMETERED = "unmetered"
"""The `Load.kind` of demand that is known only from the voltages. It is no customer."""

Label = int | str
Port = tuple[int, int]
"""Two nodes that an element is connected across. The second may be `GROUND`."""


@dataclass(frozen=True)
class Node:
    """A point with one voltage.

    Attributes:
        bus: The user's own label: pandapower's index, or OpenDSS's name.
        base_kv: Line to line where there is no `phase`, else line to neutral.
        name: A second label that sensors may use.
        hidden: The node lies inside an element, behind a switch or a tap changer at `bus`, and
            appears in no result.
    """

    bus: Label
    base_kv: float
    phase: str = ""
    name: str = ""
    hidden: bool = False
    position: tuple[float, float] | None = None
    vm_min_pu: float | None = None
    vm_max_pu: float | None = None

    @property
    def base_ka(self) -> float:
        return 1 / (self.base_kv * (1 if self.phase else sqrt(3)))


@dataclass(frozen=True, eq=False)
class Branch:
    """A fixed linear element. The currents into it are `admittance @ v[nodes]`.

    Attributes:
        kind: The sensors' `element_type`, such as `line`, `trafo` or `trafo3w`.
        sides: The side of each node: `from` and `to`, or `hv`, `mv` and `lv`. A shunt has one
            side, and an inner node of the element has the side "".
        rated_ka: The current at each node that means 100% loading, or 0 if there is none.
        conductors: The first half of `nodes` is wired one to one to the second half, as in a
            line. Otherwise any live node makes all the others live, as in a transformer.
        line_code: The type of a line's conductors, which it shares with other lines.
    """

    kind: str
    index: Label
    name: str
    nodes: tuple[int, ...]
    sides: tuple[str, ...]
    admittance: Phasors
    rated_ka: tuple[float, ...] = ()
    conductors: bool = False
    length_km: float = 0.0
    line_code: str = ""


@dataclass(frozen=True)
class Switch:
    """Ideal contacts that open and close together. Each pole joins two nodes."""

    name: str
    poles: tuple[tuple[int, int], ...]
    closed: bool


@dataclass(frozen=True)
class Tap:
    """A tap changer: ideal transformers between a bus and the hidden ends of a winding.

    Each pole (outer, inner, common) holds v_outer − v_common = n (v_inner − v_common), with
    n = ratio + step · (p − position) at position p. `common` is usually `GROUND`.
    """

    name: str
    poles: tuple[tuple[int, int, int], ...]
    ratio: complex
    step: complex
    position: int
    lowest: int
    highest: int


@dataclass(frozen=True)
class Capacitor:
    """A switched shunt. Each port draws `position · admittance` times its voltage."""

    name: str
    ports: tuple[Port, ...]
    admittance: complex
    position: int
    highest: int = 1
    lowest: int = 0


@dataclass(frozen=True)
class Controller:
    """Moves a tap or a capacitor, to keep what it watches between `low` and `high`.

    A regulator's set point is their middle. A capacitor goes on below `low` for a voltage or a
    power factor, above `high` for a current or a reactive power, and from the hour `low` to the
    hour `high`. Of two controllers on one control, the later is a limit, and has the last word.

    Attributes:
        controls: Places in `Grid.controls`: one, or the unequal steps of a bank in their order.
        watches: In pu of `base_kv`, kA, Mvar or hours. A leading power factor f counts as 2 − f.
        ports, phase: Where it measures, and which of several counts.
        branch, side: Where it measures the current i and the power, both into the branch.
        drop, scalar_drop: Line-drop compensation. In pu, it sees |v + drop·i| − scalar_drop·|i|.
        per_step: What a tap's step up adds to the voltage that it sees. 0 for a capacitor.
        reversible: It has other settings for power that flows backwards, and is then held.
        delay_s: Of several that would move, the quickest goes first.
        least_reactive: For the power factor, a bank goes on only if this share of its own reactive
            power is drawn.
    """

    name: str
    controls: tuple[int, ...]
    watches: Literal["voltage", "current", "reactive_power", "power_factor", "hour"]
    low: float
    high: float
    ports: tuple[Port, ...]
    phase: Literal["mean", "highest", "lowest"] = "mean"
    branch: int = -1
    side: str = ""
    drop: complex = 0j
    scalar_drop: float = 0.0
    per_step: float = 0.0
    reversible: bool = False
    delay_s: float = 0.0
    least_reactive: float = 0.5


@dataclass(frozen=True)
class Load:
    """Anything that draws or feeds an unknown power at one port.

    An element on several phases is several loads with the same `kind` and `index`.

    Attributes:
        kind: The sensors' `element_type`, such as `load`, `sgen` or `gen`.
        power: The nominal P + jQ, positive for consumption.
        sign: 1 if a reading on this element counts consumption as positive, −1 if generation.
        role: `demand` follows the day's load and `generation` the weather. `free` may take any
            value of about its size, as storage or a generator that holds a voltage does.
        response: How the power varies with the voltage. None means that it does not.
        rating: The active power that a generator or a store can reach at this port, in MW,
            whatever the file sets it to. 0 if the file does not say.
        technology: A generator's, if the file says or implies it. Plant of one kind moves together.
        profile: The name of its `Profile`, or "".
        profile_base: What the profile multiplies, if that cannot be `power`, whose P or Q is 0.
        usual_share: The share of `power` that it draws in the normal state, if its voltage is then
            below the band of its response.
    """

    kind: str
    index: Label
    name: str
    port: Port
    power: complex
    sign: int = 1
    role: Literal["demand", "generation", "free"] = "demand"
    response: VoltageResponse | None = None
    rating: float = 0.0
    technology: Literal["", "solar", "wind"] = ""
    profile: str = ""
    profile_base: complex | None = None
    usual_share: float = 1.0

    @property
    def base(self) -> complex:
        """What its profile multiplies: `power`, or its rating fed in if the file has it off."""
        if self.profile_base is not None:
            return self.profile_base
        return complex(-self.rating) if abs(self.power.real) < _IDLE * self.rating else self.power


@dataclass(frozen=True, eq=False)
class Profile:
    """Multiples of the P and Q of `Load.base`, at even steps of time. They repeat.

    The first are for midnight: on a Monday if they last over a day, on 1 January if over a week.
    """

    name: str
    step_s: float
    p: Reals
    q: Reals

    def at(self, time: pd.DatetimeIndex) -> tuple[Reals, Reals]:
        """The multiples at these times of the local clock, with straight lines between steps."""
        period = self.step_s * len(self.p)
        stamps = (time.tz_localize(None) if time.tz else time).to_numpy()
        if period > 7 * _DAY_S:
            seconds = (stamps - stamps.astype("datetime64[Y]")) / np.timedelta64(1, "s")
        else:
            seconds = (stamps - _A_MONDAY) / np.timedelta64(1, "s")
            seconds %= _DAY_S * (7 if period > _DAY_S else 1)
        between, before = np.modf(seconds / self.step_s)
        ends = (before.astype(int) + np.arange(2)[:, None]) % len(self.p)
        p, q = (own[0] + between * (own[1] - own[0]) for own in (self.p[ends], self.q[ends]))
        return p, q


@dataclass(frozen=True)
class Source:
    """An ideal source that holds `nodes` at the angles `va_degree` and one common magnitude."""

    kind: str
    index: Label
    name: str
    nodes: tuple[int, ...]
    va_degree: tuple[float, ...]
    vm_pu: float


@dataclass(frozen=True)
class Layout:
    """Where each part lies in y, the vector of inputs that decides the voltages.

    y holds the P and the Q of each load, each source's magnitude, and the position of each tap
    and each capacitor. Taps and capacitors together are the controls.
    """

    p: slice
    q: slice
    sources: slice
    taps: slice
    capacitors: slice
    controls: slice
    size: int


@dataclass(frozen=True, eq=False, repr=False)
class Grid:
    """A network in its normal switching state. Make one with `gridinv.load_grid`.

    Attributes:
        case: The built-in case that this is, or "".
        notes: What the user should know of how the grid was read.
        sensors: Those that the grid file itself lists.
        dataset: Of a power-grid-model file, as JSON: the values that its updates may leave out.
    """

    name: str
    nodes: tuple[Node, ...]
    branches: tuple[Branch, ...]
    sources: tuple[Source, ...]
    loads: tuple[Load, ...]
    switches: tuple[Switch, ...] = ()
    taps: tuple[Tap, ...] = ()
    capacitors: tuple[Capacitor, ...] = ()
    case: str = ""
    notes: tuple[str, ...] = ()
    profiles: tuple[Profile, ...] = ()
    sensors: tuple["Sensor", ...] = ()
    controllers: tuple[Controller, ...] = ()
    dataset: str = ""

    def __repr__(self) -> str:
        return f"<Grid {self.name!r}: {len(self.shown)} nodes, {len(self.loads)} loads>"

    @cached_property
    def shown(self) -> Indices:
        """The nodes that results show."""
        return np.flatnonzero([not node.hidden for node in self.nodes])

    @cached_property
    def labels(self) -> pd.Index:
        """The label of each node shown: its bus, or its bus and phase."""
        nodes = [self.nodes[k] for k in self.shown]
        if any(node.phase for node in nodes):
            pairs = [(node.bus, node.phase) for node in nodes]
            return pd.MultiIndex.from_tuples(pairs, names=["bus", "phase"])
        return pd.Index([node.bus for node in nodes], name="bus")

    @property
    def controls(self) -> tuple[Tap | Capacitor, ...]:
        return (*self.taps, *self.capacitors)

    @property
    def size(self) -> int:
        """The nodes shown and the inputs: what the work on a snapshot grows with."""
        return len(self.shown) + self.layout.size

    @cached_property
    def layout(self) -> Layout:
        sizes = [len(self.loads)] * 2 + [len(self.sources), len(self.taps), len(self.capacitors)]
        p, q, sources, taps, size = (int(end) for end in np.cumsum(sizes))
        return Layout(
            p=slice(0, p),
            q=slice(p, q),
            sources=slice(q, sources),
            taps=slice(sources, taps),
            capacitors=slice(taps, size),
            controls=slice(sources, size),
            size=size,
        )

    @property
    def nominal(self) -> Reals:
        """The inputs y at nominal load, with every control in its normal position."""
        power = np.array([load.power for load in self.loads], dtype=complex)
        rest = [source.vm_pu for source in self.sources] + [d.position for d in self.controls]
        return np.concatenate([power.real, power.imag, rest])

    @property
    def closed(self) -> Flags:
        """The normal switching state."""
        return np.array([switch.closed for switch in self.switches], dtype=bool)


def add_hidden_node(nodes: list[Node], node: int) -> int:
    """Append a hidden node at the same bus and phase as `node`, and give its place."""
    nodes.append(replace(nodes[node], hidden=True))
    return len(nodes) - 1
