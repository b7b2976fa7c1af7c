"""What the plots share: axes, colours, names, and the choice of a snapshot or a phase."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from gridinv.errors import OptionError, listing
from gridinv.model.result import Result
from gridinv.physics.arrays import Indices, Reals
from gridinv.physics.grid import Grid
from gridinv.physics.sensors import Locator
from gridinv.report.bounds import phase_nodes
from gridinv.studies import options

# Okabe and Ito's colours, which stay apart for colour-blind readers.
COLORS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#f0e442", "#000000")
ALARM, INK, FAINT = "#c1272d", "#222222", "#b8b8b8"
# A band of this many standard deviations holds the truth 95% of the time.
BAND = 1.96
# Beyond this many marks, a vector file holds them as one picture.
MANY = 1_500
# A wait of this many usual steps is a gap in the readings: no line or energy is carried over it.
GAP_STEPS = 4
_LONGEST_NAME = 44
# About how wide a legend's key is, and each letter of its label.
_KEY_INCHES, _LETTER_INCHES = 0.42, 0.058


def axes(ax: Axes | None, title: str, *, frame: bool = True) -> Axes:
    if ax is None:
        from matplotlib import pyplot  # a page is drawn without it, and so with no window

        ax = pyplot.subplots(figsize=(9, 4.8), layout="constrained")[1]
    ax.set_title(title, loc="left", fontsize="medium", fontweight="bold")
    ax.spines[["top", "right"]].set_visible(False)
    if not frame:
        ax.set_axis_off()
    return ax


def width_inches(ax: Axes) -> float:
    return ax.bbox.width / ax.figure.dpi


def legend(ax: Axes, *, drop: float) -> None:
    """A legend that lies `drop` lines below the plot, so hides nothing, and is no wider."""
    if labels := ax.get_legend_handles_labels()[1]:
        widths = np.sort([_KEY_INCHES + _LETTER_INCHES * len(label) for label in labels])[::-1]
        columns = max(int((widths.cumsum() <= width_inches(ax)).sum()), 1)
        style: dict[str, Any] = {"frameon": False, "fontsize": "small", "columnspacing": 1.2}
        place: dict[str, Any] = {"loc": "upper center", "bbox_to_anchor": (0.5, 0)}
        ax.legend(ncols=columns, borderaxespad=drop + 0.6, handletextpad=0.5, **place, **style)


def plain(name: object) -> str:
    """A user's name, cut short, such that matplotlib draws it as it is."""
    text = "".join(letter if letter.isprintable() else " " for letter in str(name))
    text = text if len(text) <= _LONGEST_NAME else text[: _LONGEST_NAME - 1] + "…"
    return text.replace("$", r"\$")


def moment(label: Hashable) -> str:
    """A snapshot's label in words."""
    if isinstance(label, pd.Timestamp):
        return label.strftime("%Y-%m-%d %H:%M:%S" if label.second else "%Y-%m-%d %H:%M")
    return f"snapshot {label}".removesuffix(".0")


def row_at(result: Result, time: Hashable) -> int:
    """The row of a time. Among dates an integer counts rows, and None is the last estimate."""
    if time is not None:
        return options.row_at(result.time, time)
    solved = np.flatnonzero(result.status != "failed")
    return int(solved[-1]) if len(solved) else 0


def by_phase(grid: Grid, phase: str | None = None) -> dict[str, Indices]:
    """The columns of a result for each phase, or for one. A balanced grid has the phase ""."""
    columns = phase_nodes(grid)
    phases = np.array([grid.nodes[k].phase for k in grid.shown[columns]])
    groups = {str(name): columns[phases == name] for name in np.unique(phases)}
    if phase and phase not in groups:
        remedy = "It is balanced." if "" in groups else f"Use one of {listing(groups)}."
        raise OptionError(f"Grid {grid.name!r} has no phase {phase!r}. {remedy}")
    return {phase: groups[phase]} if phase else groups


def phase_color(grid: Grid, phase: str) -> str:
    return COLORS[list(by_phase(grid)).index(phase) % len(COLORS)]


def voltmeters(result: Result) -> tuple[Indices, Indices]:
    """The sensors that read one node's voltage, and the column of that node. A what-if has none."""
    grid, sensors = result.grid, result.estimate.params.sensors * (result.measured is result)
    column = {(grid.nodes[k].bus, grid.nodes[k].phase): j for j, k in enumerate(grid.shown)}
    locator, found = Locator(grid), []
    for k, sensor in enumerate(sensors):
        if sensor.quantity.is_voltmeter and len((view := locator.view(sensor)).phasor) == 1:
            node = grid.nodes[view.node]
            if (node.bus, node.phase) in column:
                found.append((k, column[node.bus, node.phase]))
    meters, columns = np.array(found, dtype=int).reshape(-1, 2).T
    return meters, columns


def used_readings(result: Result, rows: Indices | slice) -> Reals:
    """The readings of some snapshots, with NaN for those that were rejected."""
    readings = result.estimate.readings.copy()
    readings[result.estimate.rejected[:2]] = np.nan
    return readings[rows]


def draw_limits(ax: Axes, low: Reals, high: Reals, x: Reals | None = None) -> None:
    """A line for each limit that the nodes share, or else a mark at `x` for each node's."""
    label: str | None = "limits"
    for values in (low, high):
        distinct = np.unique(values[~np.isnan(values)])
        if len(distinct) > 1 and x is not None:
            ax.plot(x, values, "_", color=ALARM, label=label)
            label = None
            continue
        for value in distinct:
            ax.axhline(value, color=ALARM, linewidth=1, linestyle="--", label=label)
            label = None
