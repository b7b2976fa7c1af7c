"""One snapshot in space: the map of the feeder, and its voltage profile."""

from collections.abc import Hashable
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.colors import Normalize

from gridinv.errors import OptionError, listing
from gridinv.model.result import Result
from gridinv.physics.arrays import Flags, Reals
from gridinv.physics.sensors import Locator
from gridinv.report import drawing
from gridinv.report.bounds import node_bounds
from gridinv.report.drawing import ALARM, BAND, FAINT, INK, MANY, moment, plain
from gridinv.report.geometry import Map, grid_map, routes
from gridinv.report.labels import Labels
from gridinv.studies.limits import Limits

_COLORINGS = {
    "voltage": ("Voltage", "viridis", "pu"),
    "uncertainty": ("Uncertainty", "plasma", "one standard deviation, pu"),
}
# More names than this would hide the map.
_MOST_SWITCH_NAMES, _MOST_BUS_NAMES = 10, 20
# So would more marks. Past this, sensors shrink, and normally closed switches are left out.
_MOST_MARKS = 40


def feeder(
    result: Result,
    time: Hashable = None,
    *,
    color: str = "voltage",
    phase: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The map of the feeder, with its sensors and the state of its switches.

    Args:
        time: A snapshot's time, or its number. The default is the last that has an estimate.
        color: `voltage` or `uncertainty`.
        phase: The default is each bus's worst: the furthest from 1 pu, or the least certain.
    """
    return draw_feeder(result, drawing.row_at(result, time), color, phase, ax)


def draw_feeder(result: Result, row: int, color: str, phase: str | None, ax: Axes | None) -> Axes:
    if color not in _COLORINGS:
        raise OptionError(f"color {color!r} is unknown. Use one of {listing(_COLORINGS)}.")
    name, palette, unit = _COLORINGS[color]
    grid, plan = result.grid, grid_map(result.grid)
    groups = drawing.by_phase(grid, phase)
    columns = np.concatenate(list(groups.values()))
    own = (result.estimate.vm if color == "voltage" else result.estimate.vm_std)[row, columns]
    worst_last = np.argsort(np.nan_to_num(np.abs(own - (color == "voltage")), nan=-1))
    values = np.full(len(plan.xy), np.nan)
    values[plan.bus[grid.shown[columns[worst_last]]]] = own[worst_last]
    which = "" if "" in groups else f", phase {plain(phase)}" if phase else ", worst phase"
    ax = drawing.axes(ax, f"{name}{which}, {_when(result, row)}", frame=False)

    known = values[~np.isnan(values)]
    scale = ScalarMappable(Normalize(*((known.min(), known.max()) if len(known) else ())), palette)
    closed = result.switches.to_numpy(dtype=bool)[row]
    size = float(np.clip(70 / np.sqrt(len(values)), 1.5, 10))
    _draw_buses(ax, plan, values, closed, scale, size)
    _draw_sensors(ax, result, plan, size)
    labels = Labels(ax)
    _draw_switches(ax, result, plan, closed, size, labels)
    if len(values) <= _MOST_BUS_NAMES:
        for k, label in dict(zip(plan.bus, (n.bus for n in grid.nodes), strict=True)).items():
            labels.add(label, plan.xy[k], INK)
    ax.margins(0.06)
    if plan.to_scale:
        ax.set_aspect("equal", adjustable="datalim")
    if len(known):
        ax.figure.colorbar(scale, ax=ax, label=unit, shrink=0.8, pad=0.01, aspect=28)
    drawing.legend(ax, drop=0)
    return ax


def _when(result: Result, row: int) -> str:
    status = result.status.iloc[row]
    doubt = f" ({status})" if status in ("suspect", "failed") else ""
    return plain(moment(result.status.index[row])) + doubt


def _draw_buses(
    ax: Axes, plan: Map, values: Reals, closed: Flags, scale: ScalarMappable, size: float
) -> None:
    edges, dense = np.concatenate([plan.edges, plan.ties[closed]]), len(values) > MANY
    along = values[edges].mean(1)
    colors = scale.to_rgba(along)
    colors[np.isnan(along)] = (0.8, 0.8, 0.8, 1)
    lines = LineCollection(list(plan.xy[edges]), colors=colors, linewidths=max(size / 3, 0.9))
    lines.set_rasterized(dense)
    ax.add_collection(lines)
    dead = np.isnan(values)
    x, y = plan.xy.T
    style: dict[str, Any] = {"color": FAINT, "linewidths": 0, "rasterized": dense}
    ax.scatter(x[dead], y[dead], s=size**2 / 2, label="no voltage" * bool(dead.any()), **style)
    ax.scatter(
        x[~dead],
        y[~dead],
        s=size**2,
        c=values[~dead],
        cmap=scale.cmap,
        vmin=scale.get_clim()[0],
        vmax=scale.get_clim()[1],
        linewidths=0,
        zorder=3,
        rasterized=dense,
    )


def _draw_sensors(ax: Axes, result: Result, plan: Map, size: float) -> None:
    sensors = [one for one in result.estimate.params.sensors if not one.quantity.is_position]
    buses = plan.bus[[view.node for view in Locator(result.grid).views(sensors)]]
    reads_voltage = np.array([sensor.quantity.signal == "voltage" for sensor in sensors], bool)
    for these, marker, label in (
        (reads_voltage, "o", "voltage sensor"),
        (~reads_voltage, "D", "power or current sensor"),
    ):
        if len(xy := plan.xy[np.unique(buses[these])]):
            ms = np.clip(1.4 * size + 1, 7 if len(xy) < _MOST_MARKS else 0, 12)
            style: dict[str, Any] = {"mfc": "none", "mec": INK, "mew": min(ms / 9, 1), "ms": ms}
            ax.plot(*xy.T, marker, label=label, zorder=4, rasterized=len(xy) > MANY, **style)
    sources = plan.xy[[plan.bus[source.nodes[0]] for source in result.grid.sources]]
    ax.plot(*sources.T, "*", color=INK, mec="white", mew=0.6, ms=15, label="source", zorder=5)


def _draw_switches(
    ax: Axes, result: Result, plan: Map, closed: Flags, size: float, labels: Labels
) -> None:
    switches, moved = result.grid.switches, closed != result.grid.closed
    gaps = list(plan.xy[plan.ties[~closed]])
    ax.add_collection(LineCollection(gaps, colors=FAINT, linestyles=":", linewidths=1.2))
    for these, face, edge, label in (
        (closed & ~moved & (closed.sum() < _MOST_MARKS), INK, INK, "closed switch"),
        (~closed & ~moved, "white", INK, "open switch"),
        (closed & moved, ALARM, ALARM, "closed, normally open"),
        (~closed & moved, "white", ALARM, "open, normally closed"),
    ):
        if these.any():
            ms = 8 if edge == ALARM else np.clip(size, 5 if these.sum() < _MOST_MARKS else 0, 8)
            xy = plan.switch_xy[these].T
            ax.plot(*xy, "s", mfc=face, mec=edge, mew=ms / 5, ms=ms, label=label, zorder=6)
    for named in (np.ones_like(moved), moved | ~closed, moved):
        if named.sum() <= _MOST_SWITCH_NAMES:
            for k in sorted(np.flatnonzero(named), key=lambda k: ~moved[k]):
                labels.add(switches[k].name, plan.switch_xy[k], ALARM if moved[k] else INK)
            break


def profile(
    result: Result,
    time: Hashable = None,
    *,
    phase: str | None = None,
    limits: Limits = None,
    ax: Axes | None = None,
) -> Axes:
    """The voltage against the distance from the source, with its 95% band and the readings.

    Args:
        time: A snapshot's time, or its number. The default is the last that has an estimate.
        phase: The default is all of them.
        limits: The lowest and highest voltage allowed, in place of the grid's.
    """
    return draw_profile(result, drawing.row_at(result, time), phase, limits, ax)


def draw_profile(
    result: Result, row: int, phase: str | None, limits: Limits, ax: Axes | None
) -> Axes:
    grid, estimate = result.grid, result.estimate
    groups, bounds = drawing.by_phase(grid, phase), node_bounds(grid, limits)
    way = routes(grid, result.switches.to_numpy(dtype=bool)[row])
    x, vm, half = way.distance, estimate.vm[row], BAND * estimate.vm_std[row]
    ax = drawing.axes(ax, f"Voltage profile, {_when(result, row)}")
    for name, columns in groups.items():
        color, dense = drawing.phase_color(grid, name), len(columns) > MANY / 3
        links = way.links[np.isin(way.links[:, 1], columns)]
        ring = links[:, [0, 1, 1, 0]]
        band = np.stack([x[ring], vm[ring] + half[ring] * [1, 1, -1, -1]], axis=2)
        ax.add_collection(
            PolyCollection(list(band), facecolors=color, alpha=0.22, lw=0, rasterized=dense)
        )
        lines = list(np.stack([x[links], vm[links]], axis=2))
        ax.add_collection(LineCollection(lines, colors=color, linewidths=1, rasterized=dense))
        label = f"phase {plain(name)}" if name else "estimate"
        ax.plot(x[columns], vm[columns], ".", color=color, ms=4, label=label, rasterized=dense)
    ax.fill_between([], [], color=FAINT, alpha=0.6, linewidth=0, label="95% band")
    shown = np.concatenate(list(groups.values()))
    meters, at = drawing.voltmeters(result)
    meters, at = meters[np.isin(at, shown)], at[np.isin(at, shown)]
    used = drawing.used_readings(result, np.array([row]))[0, meters]
    if len(meters):
        ax.plot(x[at], used, "o", mfc="none", mec=INK, mew=0.9, ms=5.5, label="reading")
    drawing.draw_limits(ax, bounds.low[shown], bounds.high[shown], x[shown])
    if (struck := np.isnan(used) & ~np.isnan(estimate.readings[row, meters])).any():
        ax.set_ylim(view := ax.get_ylim())  # a reading that is far out is marked at the edge
        values = estimate.readings[row, meters[struck]].clip(*view)
        ax.plot(x[at[struck]], values, "x", color=ALARM, clip_on=False, label="rejected reading")
    ax.set_xlabel("Distance from the source, km" if way.in_km else "Branches from the source")
    ax.set_ylabel("Voltage, pu")
    drawing.legend(ax, drop=4)
    return ax
