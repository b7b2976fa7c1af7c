"""Where to put the next meters."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import pandas as pd

from gridinv.adapters.cases import load_grid
from gridinv.api import load_sensors
from gridinv.io.results import write_table
from gridinv.io.sensors import sensor_table
from gridinv.placement.search import plan
from gridinv.priors.tolerances import choose_tolerances
from gridinv.simulation.streams import whole_number


@dataclass(frozen=True)
class Placement:
    """What `gridinv.place` returns.

    Attributes:
        sensors: The sensor table: the old sensors, then the new ones, best first.
        ranking: Row 0 is the present sensors, and each further row adds a voltmeter or a pair.
            The columns are `sensors`; the root-mean-square `vm_error_pu` and `va_error_degree`
            to expect from then on; `removed_percent`, the row's share of the present error in
            the phasor; and `reveals`, the switches, taps and capacitors that become visible.
        unseen: Those whose position would still be in doubt in a single snapshot.
    """

    sensors: pd.DataFrame
    ranking: pd.DataFrame
    unseen: tuple[str, ...]

    def save(self, path: str | Path) -> None:
        """Write `sensors` to a CSV or Parquet file."""
        write_table(self.sensors, path)


def place(
    grid: Any,
    sensors: str | Path | pd.DataFrame | None = None,
    *,
    add: int,
    exact_grid: bool | None = None,
    tolerances: Mapping[str, float] | None = None,
) -> Placement:
    """Choose the new sensors that remove the most error. It needs no training.

    A new sensor is a voltmeter at a node, or one of a pair that reads P and Q on a branch, so a
    pair counts as two. Each takes its noise from the like sensors that are there.

    Args:
        grid: Anything that `load_grid` takes.
        sensors: Those already there: a built-in set's name, a file or a table. None is a built-in
            case's default set, and no sensors at all on another grid.
        add: How many rows to add to the sensor table.
        exact_grid: Take the grid and the meters' gains as exact. By default a built-in case is.
        tolerances: Sizes in place of the usual ones, such as `{"length": 0.05}`.
    """
    add, grid = whole_number("add", add, 1), load_grid(grid)
    old = load_sensors(sensors, grid) if sensors is not None or grid.case or grid.sensors else ()
    stages = plan(grid, old, add, choose_tolerances(grid, exact_grid, tolerances))
    start = stages[0].error ** 0.5 or 1.0
    rows = [
        {
            "sensors": ", ".join(sensor.name for sensor in stage.site) or "present",
            "vm_error_pu": stage.vm_error_pu,
            "va_error_degree": stage.va_error_degree,
            "removed_percent": 100 * (before.error**0.5 - stage.error**0.5) / start,
            "reveals": ", ".join(name for name in before.unseen if name not in stage.unseen),
        }
        for before, stage in pairwise([stages[0], *stages])
    ]
    new = [sensor for stage in stages for sensor in stage.site]
    ranking = pd.DataFrame(rows).rename_axis("rank")
    return Placement(sensor_table([*old, *new], grid), ranking, stages[-1].unseen)
