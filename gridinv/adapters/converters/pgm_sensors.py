"""power-grid-model's sensors, as gridinv's."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from math import inf, isnan, sqrt

import numpy as np

from gridinv.adapters.converters.pgm_branches import Row, given
from gridinv.errors import listing
from gridinv.io.measured import ATTRIBUTES, balanced
from gridinv.physics.grid import Branch, Grid, Load, Source
from gridinv.physics.sensors import Locator, Sensor
from gridinv.readings.units import unit_scale

# The place among a branch's nodes, by `measured_terminal_type`.
_TERMINALS = {0: 0, 1: 1, 6: 0, 7: 1, 8: 2}
_LOCAL_ANGLE = 0


def with_sensors(grid: Grid, data: Mapping[str, list[Row]]) -> Grid:
    """The grid with a sensor for each quantity that the dataset's sensors measure."""
    parts: tuple[Branch | Load | Source, ...] = (*grid.branches, *grid.loads, *grid.sources)
    elements = {part.index: part for part in parts if part.kind != "source_impedance"}
    volts = {node.bus: 1e3 * node.base_kv for node in grid.nodes}
    locator, sensors = Locator(grid), []
    left: dict[str, list[int]] = {}
    for component, row in ((c, row) for c in data if c.endswith("sensor") for row in data[c]):
        at = row["measured_object"]
        element = elements.get(at)
        if element is None and at not in volts:
            left.setdefault("the sensors on what is switched off", []).append(row["id"])
            continue
        if row.get("angle_measurement_type") == _LOCAL_ANGLE and not isnan(balanced(row)["ia"]):
            left.setdefault("the currents' angles to their own voltages", []).append(row["id"])
        side = ""
        if isinstance(element, Branch):
            side = element.sides[_TERMINALS.get(row["measured_terminal_type"], 0)]
        for kind, sigma in _sigmas(component, row, volts.get(at, np.nan)):
            name, unit = f"{kind}_{row['id']}", ATTRIBUTES[kind][1]
            if not 0 < sigma < inf:
                left.setdefault("the sensors with no finite sigma", []).append(row["id"])
                continue
            sensor = Sensor(name, kind, element.kind if element else "bus", at, sigma, side)
            scale = unit_scale(sensor, unit, locator)
            sensors.append(replace(sensor, std_dev=sigma * scale, unit=unit, scale=scale))
    notes = [f"Left out are {what}: {listing(dict.fromkeys(ids))}." for what, ids in left.items()]
    return replace(grid, sensors=tuple(sensors), notes=(*grid.notes, *notes))


def _sigmas(component: str, row: Row, volts: float) -> Iterator[tuple[str, float]]:
    """The standard deviation of each quantity, as `balanced` gives it.

    `power_sigma` is that of a complex power, so P and Q each have half its variance.
    """
    phases = 3 if component.startswith("asym") else 1
    if "u_sigma" in row:
        yield "v", row["u_sigma"]
        if not isnan(balanced(row)["va"]):
            yield "va", row["u_sigma"] / volts
    elif "i_sigma" in row:
        yield "i", row["i_sigma"] / sqrt(phases)
        if row["angle_measurement_type"] != _LOCAL_ANGLE and not isnan(balanced(row)["ia"]):
            yield "ia", row["i_angle_sigma"] / sqrt(phases)
    else:
        for kind in "pq":
            own = float(np.linalg.norm(row[f"{kind}_sigma"]))
            yield kind, given(own, row["power_sigma"] * sqrt(phases / 2))
