"""The places where a sensor could be added, and the noise that it would have there."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from gridinv.physics.arrays import Reals
from gridinv.physics.grid import GROUND, Grid
from gridinv.physics.meters import Meters
from gridinv.physics.network import Network
from gridinv.physics.powerflow import power_flow
from gridinv.physics.sensors import Locator, Sensor
from gridinv.priors.domains import unsolvable
from gridinv.priors.loads import broad_load_prior, load_sizes

Site = tuple[Sensor, ...]
"""A voltmeter, or the P and the Q at one end of a branch."""

# The noise where there is no like sensor to take it from: that of class 0.2 and 0.5 meters.
_VOLTMETER_PU, _FLOW_SHARE = 0.002, 0.005


def open_sites(grid: Grid, sensors: Sequence[Sensor]) -> list[Site]:
    """Each live node with no voltmeter, then each phase of each live branch with no P and Q."""
    network = Network(grid)
    usable = {k for k, n in enumerate(grid.nodes) if network.live[k] and n.phase[:1] != "n"}
    voltmeters = list(_voltmeters(grid, sensors, usable))
    flows = list(_flow_meters(grid, sensors, usable))
    flows = [
        replace(sensor, std_dev=float(f"{noise:.4g}"))
        for sensor, noise in zip(flows, _flow_noise(network, sensors, flows), strict=True)
    ]
    taken = Counter(sensor.name.casefold() for sensor in sensors)

    def named(sensor: Sensor, quantity: str) -> Sensor:
        name = stem = "_".join(filter(None, [quantity, sensor.name, sensor.phase]))
        while taken[name.casefold()]:
            taken[stem.casefold()] += 1
            name = f"{stem}_{taken[stem.casefold()]}"
        taken[name.casefold()] += 1
        return replace(sensor, name=name, measurement_type=quantity)

    pairs = [(named(sensor, "p"), named(sensor, "q")) for sensor in flows]
    return [*((named(sensor, "v"),) for sensor in voltmeters), *pairs]


def _voltmeters(grid: Grid, sensors: Sequence[Sensor], usable: set[int]) -> Iterator[Sensor]:
    like = [sensor for sensor in sensors if sensor.quantity.is_voltmeter]
    noise = float(np.median([sensor.std_dev for sensor in like])) if like else _VOLTMETER_PU
    read = {view.phasor for view in Locator(grid).views(like)}
    for k in grid.shown.tolist():
        if k in usable and ((k, 1),) not in read:
            node = grid.nodes[k]
            yield Sensor(str(node.bus), "v", "bus", node.bus, noise, phase=node.phase)


def _flow_meters(grid: Grid, sensors: Sequence[Sensor], usable: set[int]) -> Iterator[Sensor]:
    """A reading of P at the first side of each branch, unless P and Q are read at some side."""
    locator = Locator(grid)
    read: dict[str, set[object]] = {"p": set(), "q": set()}
    for sensor in sensors:
        if sensor.measurement_type in read:
            read[sensor.measurement_type].update(
                current for _, current in locator.view(sensor).terms
            )
    both = read["p"] & read["q"]
    for branch in grid.branches:
        sides = list(filter(None, dict.fromkeys(branch.sides)))
        if len(sides) < 2 or branch.kind == "source_impedance":
            continue
        ends = [locator.terminals(branch, side) for side in sides]
        metered = {grid.nodes[k].phase for end in ends for k in end if tuple(end[k]) in both}
        for k in ends[0]:
            if k != GROUND and k in usable and (phase := grid.nodes[k].phase) not in metered:
                name = branch.name or f"{branch.kind}_{branch.index}"
                yield Sensor(name, "p", branch.kind, branch.index, 1.0, sides[0], phase)


def _flow_noise(network: Network, sensors: Sequence[Sensor], new: list[Sensor]) -> Reals:
    """The same noise as the flow meters that are there, if they all have the same.

    Otherwise a meter is taken to be sized for its branch: its noise is the same share of the
    nominal apparent flow as theirs, and no flow counts as less than a typical load.
    """
    grid = network.grid
    kinds = {branch.kind for branch in grid.branches} | {source.kind for source in grid.sources}
    like = [s for s in sensors if s.quantity.is_power and s.element_type in kinds]
    noise = np.array([sensor.std_dev for sensor in like])
    flow = power_flow(network, np.stack([grid.nominal, broad_load_prior(grid).mean]), drawn=True)
    if not flow.solved[1]:
        raise unsolvable(grid)
    row = [int(flow.solved.argmax())]
    twins = [replace(sensor, measurement_type=kind) for kind in "pq" for sensor in (*like, *new)]
    power = Meters(network, twins).read(flow.x[row], flow.y[row]) if twins else np.empty(0)
    smallest = np.median(load_sizes(grid)) if grid.loads else 1.0
    size = np.maximum(np.hypot(*power.reshape(2, -1)), smallest)
    if len(np.unique(size[: len(like)])) > 1 and np.ptp(noise) == 0:
        return np.full(len(new), noise[0])
    return (np.median(noise / size[: len(like)]) if like else _FLOW_SHARE) * size[len(like) :]
