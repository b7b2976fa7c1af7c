"""Plots against time. A long result is drawn as its range in each stretch, so no peak is lost."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter, date2num

from gridinv.errors import OptionError, listing
from gridinv.model.result import Result
from gridinv.physics.arrays import Flags, Reals
from gridinv.physics.customers import customers_of
from gridinv.physics.grid import Label
from gridinv.readings.times import time_order
from gridinv.report import drawing
from gridinv.report.bounds import load_bounds, node_bounds
from gridinv.report.drawing import ALARM, BAND, COLORS, FAINT, GAP_STEPS, INK, plain
from gridinv.results.equipment import SURE
from gridinv.studies.limits import Limits

# More snapshots than this are drawn in stretches, of which there are about half as many.
_MOST_POINTS = 800
_MOST_LANES = 8  # of each kind: domains, taps and capacitors


class TimeAxis:
    """The snapshots in order along an axis, in stretches that are each drawn as one step.

    Attributes:
        thinned: A stretch holds several snapshots.
        start, end: Where each stretch lies on the axis.
    """

    def __init__(self, time: pd.Index, ax: Axes) -> None:
        self._order = time_order(time)
        if isinstance(time, pd.DatetimeIndex) and not time.hasnans:
            x = date2num(time.tz_localize(None)[self._order].to_numpy())
            ax.xaxis_date()
            ticks = max(int(1.1 * drawing.width_inches(ax)), 7)
            ax.xaxis.set_major_locator(locator := AutoDateLocator(minticks=3, maxticks=ticks))
            ax.xaxis.set_major_formatter(ConciseDateFormatter(locator, show_offset=False))
            first, last = map(drawing.moment, time[self._order][[0, -1]])
            ax.set_xlabel(f"{first} to {last}")
        else:
            numbered = pd.api.types.is_numeric_dtype(time) and time.is_monotonic_increasing
            x = np.asarray(time if numbered else range(len(time)), dtype=float)
            ax.set_xlabel("Snapshot")
        waits = np.diff(x)
        step = float(np.median(waits[waits > 0])) if (waits > 0).any() else 1.0
        self.thinned = len(x) > _MOST_POINTS
        size = max(2 * np.ptp(x) / _MOST_POINTS, step)
        size = np.ceil(size) if 0.5 < size < 30 else size  # whole days do not beat with the sun
        stretch = (x - x[0]) // size if self.thinned else np.arange(len(x))
        self._first = np.flatnonzero(np.diff(stretch, prepend=-1))
        self.start = x[self._first]
        last = x[np.append(self._first[1:], len(x)) - 1]
        following = np.append(self.start[1:], np.inf)
        self._gap = following - last > GAP_STEPS * step
        self.end = np.where(self._gap, last + step, following)
        ax.set_xlim(self.start.min() - step * (len(x) == 1), self.end.max())

    def reduce(self, how: np.ufunc, values: np.ndarray) -> np.ndarray:
        return how.reduceat(values[self._order], self._first)

    def line(self, how: np.ufunc, values: Reals) -> tuple[Reals, Reals]:
        """A point for each stretch, broken at each gap."""
        after = np.flatnonzero(self._gap) + 1
        y = self.reduce(how, values).astype(float)
        return np.insert(self.start, after, self.end[self._gap]), np.insert(y, after, np.nan)

    def stairs(self, how: np.ufunc, values: Reals) -> tuple[Reals, Reals]:
        """A level for each stretch, broken at each gap."""
        after = 2 * np.flatnonzero(self._gap) + 2
        x, y = np.column_stack([self.start, self.end]).ravel(), self.reduce(how, values).repeat(2)
        return np.insert(x, after, self.end[self._gap]), np.insert(y.astype(float), after, np.nan)

    def band(self, ax: Axes, low: Reals, high: Reals, **style: Any) -> None:
        x, bottom = self.line(np.fmin, low)
        ax.fill_between(x, bottom, self.line(np.fmax, high)[1], linewidth=0, **style)

    def curve(self, ax: Axes, how: np.ufunc, values: Reals, color: str, label: str | None) -> None:
        marker = "." if len(values) < 30 else ""
        ax.plot(*self.line(how, values), color=color, linewidth=1.1, marker=marker, label=label)


def bus(
    result: Result,
    bus: Label,
    *,
    phase: str | None = None,
    limits: Limits = None,
    ax: Axes | None = None,
) -> Axes:
    """The voltage of one bus over time, with its 95% band, its readings and its limits.

    Args:
        bus: Its index or its name.
        phase: The default is all of them.
        limits: The lowest and highest voltage allowed, in place of the grid's.
    """
    grid, estimate = result.grid, result.estimate
    bounds, columns = node_bounds(grid, limits), _columns(result, bus, phase)
    ax = drawing.axes(ax, f"Voltage at bus {plain(bus)}")
    axis = TimeAxis(result.time, ax)
    for name, k in columns.items():
        color, label = drawing.phase_color(grid, name), f"phase {plain(name)}" if name else None
        vm, half = estimate.vm[:, k], BAND * estimate.vm_std[:, k]
        axis.band(ax, vm - half, vm + half, color=color, alpha=0.22)
        axis.curve(ax, np.fmin, vm, color, label or "estimate")
        if axis.thinned:
            axis.curve(ax, np.fmax, vm, color, None)
    label = "range, with 95% band" if axis.thinned else "95% band"
    ax.fill_between([], [], color=FAINT, alpha=0.6, linewidth=0, label=label)
    shown = list(columns.values())
    meters, at = drawing.voltmeters(result)
    if not axis.thinned:
        used = drawing.used_readings(result, slice(None))[:, meters[np.isin(at, shown)]]
        for k, values in enumerate(used.T):
            x, y = axis.line(np.fmin, values)
            ax.plot(x, y, ".", color=INK, ms=2.5, label=None if k else "reading")
    drawing.draw_limits(ax, bounds.low[shown], bounds.high[shown])
    ax.set_ylabel("Voltage, pu")
    drawing.legend(ax, drop=3.8)
    return ax


def customers(
    result: Result, name: Hashable = None, *, limits: Limits = None, ax: Axes | None = None
) -> Axes:
    """The voltage of one customer over time, with its 95% band; or the range of all, by phase.

    Args:
        limits: The lowest and highest voltage allowed. With limits in volts, the plot is in volts.
    """
    grid, (vm, std), bounds = result.grid, result.connections, load_bounds(result.grid, limits)
    known = customers_of(grid)
    places = known.places if name is None else [known.find(name, buses=False)]
    loads = np.array([k for place in places for k in place.loads], int)
    in_volts = bounds.volts is not None and np.isfinite(bounds.volts[loads]).all()
    scale = bounds.volts if bounds.volts is not None and in_volts else np.ones(len(grid.loads))
    title = (
        "Lowest and highest voltage at customers" if name is None else f"Voltage at {plain(name)}"
    )
    ax = drawing.axes(ax, title)
    axis, phases = (
        TimeAxis(result.time, ax),
        np.array([grid.nodes[own.port[0]].phase for own in grid.loads]),
    )
    for phase in np.unique(phases[loads]).tolist():
        own, color = loads[phases[loads] == phase], drawing.phase_color(grid, phase)
        v, half = vm[:, own] * scale[own], BAND * std[:, own] * scale[own]
        for how, sign, label in (
            (np.fmin, -1, f"phase {plain(phase)}" if phase else "estimate"),
            (np.fmax, 1, None),
        ):
            if name is None or sign < 0 or axis.thinned:
                axis.curve(ax, how, how.reduce(v, axis=1), color, label)
        ends = np.fmin.reduce(v - half, axis=1), np.fmax.reduce(v + half, axis=1)
        axis.band(ax, *ends, color=color, alpha=0.1 if name is None else 0.22)
    ax.fill_between([], [], color=FAINT, alpha=0.6, linewidth=0, label="with 95% band")
    drawing.draw_limits(ax, *((own * scale)[loads].round(6) for own in (bounds.low, bounds.high)))
    ax.set_ylabel("Voltage, V" if in_volts else "Voltage, pu")
    drawing.legend(ax, drop=3.8)
    return ax


def _columns(result: Result, bus: Label, phase: str | None) -> dict[str, int]:
    grid, wanted = result.grid, str(bus).casefold()
    nodes = [grid.nodes[k] for k in grid.shown]
    here = np.array([str(node.bus).casefold() == wanted for node in nodes])
    if not here.any():
        here = np.array([node.name.casefold() == wanted for node in nodes])
    found = {name: own[here[own]] for name, own in drawing.by_phase(grid, phase).items()}
    if max(len(own) for own in found.values()) != 1:
        raise OptionError(
            f"Grid {grid.name!r} has no single bus {bus!r}{f' on phase {phase}' * bool(phase)}. "
            f"Its buses are {listing(dict.fromkeys(node.bus for node in nodes))}."
        )
    return {name: int(own[0]) for name, own in found.items() if len(own)}


def extremes(result: Result, *, limits: Limits = None, ax: Axes | None = None) -> Axes:
    """The lowest and the highest voltage on the feeder over time, for each phase.

    Args:
        limits: The lowest and highest voltage allowed, in place of the grid's.
    """
    bounds = node_bounds(result.grid, limits)
    ax = drawing.axes(ax, "Lowest and highest voltage on the feeder")
    axis = TimeAxis(result.time, ax)
    for name, columns in drawing.by_phase(result.grid).items():
        color, vm = drawing.phase_color(result.grid, name), result.estimate.vm[:, columns]
        low, high = np.fmin.reduce(vm, axis=1), np.fmax.reduce(vm, axis=1)
        axis.band(ax, low, high, color=color, alpha=0.1)
        axis.curve(ax, np.fmin, low, color, f"phase {plain(name)}" if name else "estimate")
        axis.curve(ax, np.fmax, high, color, None)
    drawing.draw_limits(ax, bounds.low, bounds.high)
    ax.set_ylabel("Voltage, pu")
    drawing.legend(ax, drop=3.8)
    return ax


def timeline(result: Result, *, ax: Axes | None = None) -> Axes:
    """A lane for each domain that occurred, for doubtful snapshots, and for each tap and capacitor.

    A control's likeliest position is grey, and the last position that was sure is black. The label
    gives the range of the lane. Where there are many, the commonest domains and busiest controls
    are shown.
    """
    inferred = result.estimate.params.method == "ciirl"
    ax = drawing.axes(
        ax, "Switching states and taps" + ("" if inferred else ", as reported or assumed")
    )
    axis, names = TimeAxis(result.time, ax), []

    def lane(name: str) -> int:
        names.append(name)
        return 1 - len(names)

    counts = result.domain.value_counts()
    seen = counts.index[counts > 0]
    for k, name in enumerate(seen[:_MOST_LANES]):
        _bars(ax, axis, (result.domain == name).to_numpy(), lane(plain(name)), COLORS[k])
    if len(rest := seen[_MOST_LANES:]):
        _bars(ax, axis, result.domain.isin(rest).to_numpy(), lane(f"{len(rest)} others"), FAINT)
    for status in ("suspect", "failed"):
        if (these := (result.status == status).to_numpy()).any():
            _bars(ax, axis, these, lane(status), ALARM)
    if result.domain.notna().any():
        _controls(ax, axis, result, lane)
    ax.set_yticks(-np.arange(len(names)), names, fontsize="small")
    ax.set_ylim(0.4 - len(names), 0.6)
    ax.tick_params(axis="y", length=0)
    ax.spines["left"].set_visible(False)
    for k in range(0, len(names), 2):
        ax.axhspan(-k - 0.5, -k + 0.5, color="#f3f3f3", linewidth=0, zorder=0)
    return ax


def _bars(ax: Axes, axis: TimeAxis, these: Flags, level: int, color: str) -> None:
    """A stretch of time is filled as high as the share of its snapshots, and never out of sight."""
    share = axis.reduce(np.add, these.astype(int)) / axis.reduce(np.add, np.ones(len(these)))
    x = np.column_stack([axis.start, axis.start, axis.end, axis.end])
    height = np.where(share > 0, 0.12 + 0.24 * share, 0)[:, None] * [0, 1, 1, 0]
    ax.fill_between(x.ravel(), level - height.ravel(), level + height.ravel(), color=color, lw=0)


def _controls(ax: Axes, axis: TimeAxis, result: Result, lane: Callable[[str], int]) -> None:
    """In grey, each snapshot's likeliest position. In black, the last that was sure."""
    order = np.arange(len(result))[time_order(result.status.index)]
    failed = (result.status == "failed").to_numpy()
    for kind, table, chance in (
        ("tap", result.taps, result.tap_probability),
        ("capacitor", result.capacitors, result.capacitor_probability),
    ):
        likeliest = table.iloc[order].astype(float)
        sure = likeliest.mask(chance.to_numpy()[order] < SURE)
        sure = sure.mask(np.broadcast_to(failed[order, None], sure.shape)).ffill()
        moves = (sure.diff().abs() > 0).sum().to_numpy()
        for k in np.sort(np.argsort(-moves, kind="stable")[:_MOST_LANES]):
            both = np.stack([likeliest.iloc[:, k], sure.iloc[:, k]])[:, np.argsort(order)]
            both[:, failed] = np.nan
            low, high = np.nanmin(both), np.nanmax(both)
            span = f"{low:.0f} to {high:.0f}" if high > low else f"{low:.0f}"
            level = lane(f"{kind} {plain(table.columns[k])} ({span})")
            y = level + 0.72 * (both - (low + high) / 2) / max(high - low, 1)
            for values, color in zip(y, ("#cfcfcf", INK), strict=True):
                (x, bottom), (_, top) = axis.stairs(np.fmin, values), axis.stairs(np.fmax, values)
                ax.fill_between(x, bottom, top, color=color, linewidth=1)
