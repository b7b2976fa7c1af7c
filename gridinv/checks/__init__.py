"""All that is wrong with a grid, its sensors and its readings, found before any training."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from gridinv import api
from gridinv.checks.inputs import salvage_readings, salvage_sensors
from gridinv.checks.observability import Linearised, switch_table
from gridinv.checks.values import examine
from gridinv.errors import GridError, LimitError, OptionError, listing
from gridinv.inference.proposers.outages import blind_spots
from gridinv.io.sensors import sensor_table
from gridinv.physics.grid import Grid
from gridinv.physics.sensors import Sensor
from gridinv.physics.topology import live_nodes, topology_name
from gridinv.priors.domains import find_domains
from gridinv.readings.notes import BRIDGED
from gridinv.readings.options import ReadOptions
from gridinv.trained.parameters import METHODS
from gridinv.training.subset import check_size, sensor_subset


@dataclass(frozen=True, eq=False)
class Findings:
    """What `gridinv.check` found. It is true if there are no faults.

    The tables are None if the grid, or every sensor, is unusable. Otherwise they hold for the
    sensors that have no fault in the sensor table, in the normal switching state.

    Attributes:
        faults: What must be mended.
        warnings: What an estimate will work round, such as gaps and frozen meters. The worst
            come first, and each meter has one.
        notes: How the inputs were read, and which switching states are merged or left out.
        snapshots: How many were read.
        buses: For each bus, or bus and phase: whether it is `observable` by the readings alone,
            and `vm_std_pu` and `va_std_degree` with the loads as pseudo-measurements.
        domains: The switching states that the sensors tell apart.
        switches: For each switch, whether it `moves` in any plausible state, and whether its
            position is `observable`.
        devices: For each tap and capacitor: `std_steps`, the standard deviation of its position
            from one snapshot's readings, and whether that is `observable`.
        sensors: For each sensor: the `smallest_error` that would stand out, in its own unit, and
            whether it is `critical`, so that an error of 20 standard deviations would not.
    """

    faults: tuple[str, ...]
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    grid: Grid | None = None
    snapshots: int = 0
    buses: pd.DataFrame | None = None
    domains: tuple[str, ...] = ()
    switches: pd.DataFrame | None = None
    devices: pd.DataFrame | None = None
    sensors: pd.DataFrame | None = None

    def __bool__(self) -> bool:
        return not self.faults

    def __repr__(self) -> str:
        head = f"<Findings: {len(self.faults)} faults, {len(self.warnings)} warnings>"
        return "\n".join([head, *self.faults, *self.warnings])


def check(
    grid: Any,
    sensors: api.SensorSource = None,
    measurements: api.ReadingSource | None = None,
    *,
    method: str = "ciirl",
    states: Sequence[Mapping[str, bool]] | None = None,
    known: Sequence[str] = (),
    exact_grid: bool | None = None,
    tolerances: Mapping[str, float] | None = None,
    **options: Any,
) -> Findings:
    """Find every fault in the inputs, and what the sensors can and cannot observe.

    The arguments are those of `train`. A fault in the inputs is reported, and not raised.
    """
    if method not in METHODS:
        raise OptionError(f"Method {method!r} is unknown. Use one of {listing(METHODS)}.")
    ReadOptions.of(**options)
    try:
        grid = api.load_grid(grid)
    except (GridError, LimitError) as error:
        unread = "The sensors and the readings can be checked once the grid loads."
        return Findings(error.problems, notes=(unread,))
    faults: list[str] = []
    notes, readings = list(grid.notes), None
    meters, unusable = salvage_sensors(sensors, grid, faults, measurements, notes, **options)
    if measurements is not None and meters:
        readings = salvage_readings(measurements, meters, unusable, grid, faults, **options)
    found = Findings(tuple(dict.fromkeys(faults)), _unsupplied(grid), tuple(notes), grid)
    if not meters:
        return found
    try:
        model = api.train(
            grid, sensor_table(meters), method="wls", exact_grid=exact_grid, tolerances=tolerances
        )
        found = _with_domains(found, meters, method, states, known)
        linear = Linearised(model.params)
    except GridError as error:
        return replace(found, faults=(*error.problems, *found.faults))
    found = replace(
        found,
        notes=(*found.notes, *blind_spots(model.params)),
        buses=linear.buses(),
        devices=linear.controls(),
        sensors=linear.sensors(),
    )
    if readings is None:
        return found
    own = readings.simultaneous(meters)
    faults, warnings = examine(model, own.time, own.values, np.isnan(readings.values))
    gaps = [note for note in own.notes if note.startswith(BRIDGED)]
    return replace(
        found,
        faults=(*found.faults, *faults),
        warnings=(*warnings, *gaps, *found.warnings),
        notes=(*found.notes, *(note for note in own.notes if note not in gaps)),
        snapshots=len(readings.time),
    )


def _with_domains(
    found: Findings,
    meters: Sequence[Sensor],
    method: str,
    states: Sequence[Mapping[str, bool]] | None,
    known: Sequence[str],
) -> Findings:
    """Add the switching states that training would find, or why it would refuse."""
    grid = found.grid
    assert grid is not None
    try:
        if method != "wls":
            check_size(grid, meters)
        if method != "ciirl":
            return found
        pinned = [known] if isinstance(known, str) else known
        domains, notes = find_domains(grid, meters, states, pinned, sensor_subset(grid, meters))
    except (GridError, LimitError, OptionError) as error:
        return replace(found, faults=(*found.faults, *error.problems))
    names = tuple(topology_name(grid, domain.closed) for domain in domains)
    switches = switch_table(grid, domains)
    return replace(found, notes=(*found.notes, *notes), domains=names, switches=switches)


def _unsupplied(grid: Grid) -> tuple[str, ...]:
    dead = grid.labels[~live_nodes(grid, grid.closed)[grid.shown]].unique(0)
    if not len(dead):
        return ()
    return (f"These buses normally have no supply, and so no estimate: {listing(dead)}.",)
