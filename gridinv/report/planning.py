"""Hosting capacities and envelopes, as pictures and as findings."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import Normalize

from gridinv.errors import OptionError
from gridinv.model.result import Result
from gridinv.physics.customers import customers_of
from gridinv.report import drawing
from gridinv.report.drawing import ALARM, COLORS, FAINT, INK, MANY, moment, plain
from gridinv.report.geometry import grid_map
from gridinv.report.labels import Labels
from gridinv.report.series import TimeAxis
from gridinv.report.wording import Finding, Table, counted, figure

_NAMED = 3  # the places with the least capacity
_MOST_LINES, _MOST_ROWS = 6, 200
# Places at one bus are drawn on a small circle around it, of this share of the map's size.
_APART = 0.012


def capacity(result: Result, table: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """The map of the feeder, with each place coloured by its safe hosting capacity.

    Args:
        table: From `Result.hosting_capacity`.
    """
    if "safe_p_mw" not in table:
        raise OptionError("The table has no column safe_p_mw. Give that of hosting_capacity.")
    grid, plan = result.grid, grid_map(result.grid)
    buses = plan.bus[[place.ports[0][0] for place in customers_of(grid).find_all(table.index)]]
    among = pd.Series(buses).groupby(buses)
    turn = 2 * np.pi * (among.cumcount() / among.transform("size")).to_numpy()
    apart = _APART * np.ptp(plan.xy, axis=0) * (among.transform("size").to_numpy() > 1)[:, None]
    xy = plan.xy[buses] + apart * np.column_stack([np.cos(turn), np.sin(turn)])
    kw = 1e3 * table.safe_p_mw.to_numpy()
    ax = drawing.axes(ax, f"Safe hosting capacity{_direction(table)}", frame=False)
    edges, dense = np.concatenate([plan.edges, plan.ties[grid.closed]]), len(plan.xy) > MANY
    ax.add_collection(LineCollection(list(plan.xy[edges]), colors=FAINT, lw=1, rasterized=dense))
    size, some = float(np.clip(90 / np.sqrt(len(kw)), 3, 12)) ** 2, kw > 0
    if some.any():
        finite = np.append(kw[some & np.isfinite(kw)], kw[some].min().clip(max=1e9))
        scale = Normalize(finite.min(), np.quantile(finite, 0.98))
        colors = kw[some].clip(max=finite.max())
        dots = ax.scatter(
            xy[some, 0], xy[some, 1], s=size, c=colors, norm=scale, linewidths=0, zorder=3
        )
        ax.figure.colorbar(dots, ax=ax, label="kW", shrink=0.8, pad=0.01, aspect=28, extend="max")
    if not some.all():
        ax.plot(*xy[~some].T, "x", ms=0.7 * size**0.5, color=ALARM, label="no capacity", zorder=4)
    sources = plan.xy[[plan.bus[source.nodes[0]] for source in grid.sources]]
    ax.plot(*sources.T, "*", color=INK, mec="white", mew=0.6, ms=15, label="source", zorder=5)
    labels = Labels(ax)
    for k in np.argsort(kw, kind="stable")[:_NAMED]:
        labels.add(f"{table.index[k]}: {figure(kw[k])} kW", xy[k], INK)
    ax.margins(0.06)
    if plan.to_scale:
        ax.set_aspect("equal", adjustable="datalim")
    drawing.legend(ax, drop=0)
    return ax


def envelopes(table: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """The envelopes over time: each customer's if they are few, or else their mean and range.

    Args:
        table: From `Result.envelopes`.
    """
    ax = drawing.axes(ax, f"Operating envelopes{_direction(table)}")
    axis, kw = TimeAxis(table.index, ax), 1e3 * table.replace(np.inf, np.nan).to_numpy()
    if (kw == kw[:, :1]).all() and kw.shape[1] > 1:
        curves = {f"each of {counted(kw.shape[1], 'customer')}": kw[:, 0]}
    elif kw.shape[1] <= _MOST_LINES:
        curves = {plain(name): own for name, own in zip(table.columns, kw.T, strict=True)}
    else:
        curves = {f"mean of {counted(kw.shape[1], 'customer')}": kw.mean(1)}
        (x, low), (_, high) = axis.stairs(np.fmin, kw.min(1)), axis.stairs(np.fmax, kw.max(1))
        ax.fill_between(x, low, high, color=COLORS[0], alpha=0.18, lw=0, label="least to most")
    for color, (label, own) in zip(COLORS, curves.items(), strict=False):
        ax.plot(*axis.stairs(np.fmin, own), color=color, linewidth=1.3, label=label)
    ax.set_ylim(bottom=0)
    ax.set_ylabel("kW")
    drawing.legend(ax, drop=3.8)
    return ax


def _direction(table: pd.DataFrame) -> str:
    return f" for {table.attrs['direction']}" if "direction" in table.attrs else ""


def what_binds(row: Any) -> str:
    """Of a row of a table of capacities."""
    return (" of " if row.limit == "rating" else " at ").join(
        filter(None, [row.limit, row.element])
    )


def capacity_finding(table: pd.DataFrame) -> Finding:
    kw, none = 1e3 * table.safe_p_mw, int((table.safe_p_mw == 0).sum())
    headline = (
        f"At {counted(len(table), 'place')}, each taken alone, the safe figure is from "
        f"{figure(kw.min())} to {figure(kw.max())} kW, with a median of {figure(kw.median())} kW."
    ) + f" It is zero at {none:,}." * bool(none)
    rows = [
        (
            own.Index,
            figure(1e3 * own.safe_p_mw),
            figure(1e3 * own.p_mw),
            what_binds(own),
            moment(own.time),
            own.remark,
        )
        for own in table.sort_values(["safe_p_mw", "p_mw"]).iloc[:_MOST_ROWS].itertuples()
    ]
    header = ["Place", "Safe, kW", "Best estimate, kW", "What binds", "When", ""]
    tables = [Table("Least first", header, rows, len(table), _MOST_ROWS)]
    remark = " ".join(table.attrs.get("notes", ()))
    return Finding(f"Hosting capacity{_direction(table)}", headline, none > 0, remark, tables)


def envelopes_finding(table: pd.DataFrame) -> Finding:
    kw = 1e3 * table
    total = kw.sum(axis=1)
    headline = (
        f"Together, {counted(kw.shape[1], 'customer')} may have from {figure(total.min())} kW, at "
        f"{moment(total.idxmin())}, to {figure(total.max())} kW."
    )
    rows = [
        (name, figure(own.min()), figure(own.mean()), figure(own.max()))
        for name, own in kw.iloc[:, :_MOST_ROWS].items()
    ]
    tables = [
        Table("Envelopes", ["Customer", "Least, kW", "Mean, kW", "Most, kW"], rows, kw.shape[1])
    ]
    remark = " ".join(table.attrs.get("notes", ()))
    return Finding(f"Envelopes{_direction(table)}", headline, not total.all(), remark, tables)
