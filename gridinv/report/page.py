"""The report: one page that needs no other file, no script and no network."""

import warnings
from base64 import b64encode
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from gridinv.atomic import check_writable, whole
from gridinv.model.result import Result
from gridinv.physics.customers import customers_of
from gridinv.readings.times import time_order
from gridinv.report import branches, findings, planning, series
from gridinv.report.drawing import moment
from gridinv.report.durations import Clock
from gridinv.report.feeder import draw_feeder, draw_profile
from gridinv.report.latent import latent
from gridinv.report.records import draw_corrections
from gridinv.report.violations import Violations
from gridinv.report.wording import counted
from gridinv.studies.limits import Limits

_WIDTH_INCHES = 10
# Clusters say nothing of fewer snapshots than this.
_FEWEST_TO_CLUSTER = 20
_DOUBTS = ("suspect", "failed")
_METHODS = {
    "ciirl": "gridinv's CIIRL, which also infers the switches, taps and capacitors",
    "dipdnn": "gridinv's DipDNN, with taps and capacitors as filed unless reported",
    "wls": "gridinv's weighted least squares",
}
_TEMPLATES = Environment(
    loader=PackageLoader("gridinv.report", ""),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
)


class _Picture(NamedTuple):
    """`svg` is in base 64."""

    caption: str
    svg: str


def write_report(
    result: Result,
    path: str | Path,
    limits: Limits = None,
    *,
    inputs: Mapping[str, object] | None = None,
    notes: Sequence[str] = (),
    capacity: pd.DataFrame | None = None,
    envelopes: pd.DataFrame | None = None,
) -> None:
    """Write the findings of a result, and then its plots, to one HTML file.

    Args:
        limits: The lowest and highest voltage allowed, in pu or as in ("216V", "253V"). The
            default is each node's own limits in the grid, or 0.95 and 1.05 where it has none.
        inputs: Where the inputs came from, for the head of the page, as in
            `{"Readings": "may.csv"}`. The page has rows for `Grid`, `Sensors` and `Readings`.
        notes: To show before the result's own.
        capacity, envelopes: Tables from the result's studies, to open the page with.
    """
    check_writable(path)
    violations, clock = Violations(result, limits), Clock(result.time)
    found, plots = [], []
    if capacity is not None:
        found.append(planning.capacity_finding(capacity))
        caption = "The safe hosting capacity at each place, taken alone."
        plots.append(_figure(caption, 6, lambda ax: planning.capacity(result, capacity, ax=ax)))
    if envelopes is not None:
        found.append(planning.envelopes_finding(envelopes))
        caption = "What each customer may have, over time."
        plots.append(_figure(caption, 3.6, lambda ax: planning.envelopes(envelopes, ax=ax)))
    found += [
        *violations.findings(clock),
        *branches.overloads(result, clock),
        findings.outages(result),
        findings.switching(result),
        findings.meters(result.measured),
        *findings.corrections(result),
        findings.doubts(result, clock),
        branches.losses(result, clock),
    ]
    kind = "State estimate of" if result.measured is result else "What-if on"
    page = _TEMPLATES.get_template("page.html").render(
        title=f"{kind} {result.grid.name}",
        inputs=_inputs(result, inputs or {}),
        findings=found,
        notes=list(dict.fromkeys([*notes, *result.notes])),
        plots=[*plots, *_figures(result, violations, limits)],
        model_notes=[*result.grid.notes, *result.estimate.params.notes],
        latent=_latent(result.measured),
    )
    with whole(path) as draft:
        draft.write_text(page, encoding="utf-8", errors="replace")


def _inputs(result: Result, sources: Mapping[str, object]) -> dict[str, str]:
    params, time = result.estimate.params, result.time[time_order(result.time)]
    zone = f" ({time.tz})" if getattr(time, "tz", None) else ""
    buses = counted(params.grid.labels.get_level_values(0).nunique(), "bus", "buses")
    buses += f", {counted(len(customers_of(result.grid).places), 'customer')}"
    read = counted(int(np.isfinite(result.estimate.readings).sum()), "reading")
    rows = {
        "Period": " to ".join(dict.fromkeys([moment(time[0]), moment(time[-1])])) + zone,
        "Grid": buses if "Grid" in sources else f"{params.grid.name}: {buses}",
        "Sensors": counted(len(params.sensors), "sensor"),
        "Readings": f"{read} in {counted(len(time), 'snapshot')}",
    }
    for what, source in sources.items():
        rows[what] = f"{source}: {rows[what]}" if what in rows else str(source)
    exact = "taken as exact" if params.priors.uncertainty is None else "allowed its usual errors"
    return {**rows, "Method": f"{_METHODS[params.method]}. The grid's model is {exact}."}


def _figures(result: Result, found: Violations, limits: Limits) -> Iterator[_Picture]:
    (row, column), grid = found.worst, result.grid
    solved = np.count_nonzero(result.status != "failed")
    over_time = len(result) > 1 and found.places
    if over_time:
        yield _figure(
            "The range of the customers' voltages over time.",
            3.6,
            lambda ax: series.customers(result, limits=limits, ax=ax),
        )
    lanes = result.domain.nunique() + len(grid.controls) + result.status.isin(_DOUBTS).any()
    if len(result) > 1 and lanes > 1:
        yield _figure(
            "Switching over time. A control's likeliest position is grey, and its last "
            "sure one is black.",
            1.6 + 0.33 * min(lanes, 24),
            lambda ax: series.timeline(result, ax=ax),
        )
    if (params := result.estimate.params).calibration.corrections:
        caption = "Errors in the records. A hollow mark or a dotted line is less than 95% sure."
        yield _figure(caption, 6, partial(draw_corrections, params))
    if not solved:
        return
    if over_time:
        yield _figure(
            "The customer that is known to lie furthest beyond a limit, or nearest to one.",
            3.6,
            lambda ax: series.customers(result, found.places[column].name, limits=limits, ax=ax),
        )
    yield _figure(
        "The worst snapshot, along the feeder.",
        4.6,
        lambda ax: draw_profile(result, row, None, limits, ax),
    )
    for color, caption in (
        ("voltage", "The worst snapshot, on the map."),
        ("uncertainty", "Where its estimate is least certain."),
    ):
        yield _figure(caption, 6, partial(draw_feeder, result, row, color, None))


def _latent(result: Result) -> list[_Picture]:
    solved = np.count_nonzero(result.status != "failed")
    if result.estimate.params.method != "ciirl" or solved < _FEWEST_TO_CLUSTER:
        return []
    caption = (
        "Each dot is a snapshot. Switching states should lie apart on the left, in the part of "
        "the readings that shows the equipment (Zs). They should overlap on the right, in the "
        "part that shows the loads (Zc)."
    )
    plots = (lambda ax: latent(result, "Zs", ax=ax)), (lambda ax: latent(result, "Zc", ax=ax))
    return [_figure(caption, 4.8, *plots)]


def _figure(caption: str, height: float, *plots: Callable[..., Axes]) -> _Picture:
    """Plots side by side, as SVG. The browser sets the text, so a name may be in any script."""
    file = BytesIO()
    with style.context(["default", {"svg.fonttype": "none"}]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure = Figure((_WIDTH_INCHES, height), layout="constrained")
        for plot, ax in zip(plots, figure.subplots(1, len(plots), squeeze=False)[0], strict=True):
            plot(ax)
        figure.savefig(file, format="svg", dpi=150, metadata={"Date": None})
    return _Picture(caption, b64encode(file.getvalue()).decode())
