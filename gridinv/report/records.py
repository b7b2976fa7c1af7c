"""A model's findings on the map of its grid."""

from collections import defaultdict

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection

from gridinv.errors import OptionError
from gridinv.model.model import Model
from gridinv.physics.topology import element_name
from gridinv.priors.tolerances import Tolerances, grid_errors
from gridinv.report import drawing
from gridinv.report.drawing import COLORS, FAINT, INK, MANY
from gridinv.report.geometry import grid_map
from gridinv.report.labels import Labels
from gridinv.trained.corrections import Correction
from gridinv.trained.parameters import ModelParameters

# Each sort of finding: its kinds, its colour and its mark.
_SORTS = {
    "impedance": (("resistance", "reactance"), COLORS[0], "s"),
    "ratio": (("ratio",), COLORS[4], "P"),
    "wrong phase": (("phase",), COLORS[5], "o"),
    "other transformer": (("transformer",), COLORS[3], "D"),
    "unlisted plant": (("generation",), COLORS[1], "^"),
    "meter": (("gain", "sign", "channel", "swap", "clock"), COLORS[2], "v"),
}
_SURE, _MOST_NAMES = 0.95, 25


def corrections(model: Model, *, ax: Axes | None = None) -> Axes:
    """The findings of a model's history on the map. Those below 95% are hollow or dotted."""
    if model.params.calibration.edits is None:
        raise OptionError("The model has no findings to draw. Train it with a history.")
    return draw_corrections(model.params, ax)


def draw_corrections(params: ModelParameters, ax: Axes | None) -> Axes:
    plan, places = grid_map(params.grid), _Places(params)
    ax = drawing.axes(ax, "Errors in the records", frame=False)
    edges = np.concatenate([plan.edges, plan.ties[params.grid.closed]])
    grid = LineCollection(list(plan.xy[edges]), colors=FAINT, linewidths=0.8)
    grid.set_rasterized(len(edges) > MANY)
    ax.add_collection(grid)
    labels, keyed = Labels(ax), set[str]()
    for k, one in enumerate(params.calibration.corrections):
        sort = next(name for name, own in _SORTS.items() if one.kind in own[0])
        (_, color, mark), sure = _SORTS[sort], one.probability >= _SURE
        ends = plan.xy[plan.bus[np.array(places.of(one), dtype=int).reshape(-1, 2)]]
        if not len(ends):
            continue
        middle, label = ends[len(ends) // 2].mean(0), "" if sort in keyed else sort
        if np.ptp(ends, axis=1).any():
            style = "-" if sure else ":"
            ax.add_collection(
                LineCollection(list(ends), colors=color, linewidths=2, linestyles=style)
            )
        face = color if sure else "white"
        ax.plot(*middle, mark, color=color, markerfacecolor=face, markersize=6, label=label)
        keyed.add(sort)
        if k < _MOST_NAMES:
            labels.add(one.element, middle, INK)
    ax.autoscale()
    ax.margins(0.06)
    if plan.to_scale:
        ax.set_aspect("equal", adjustable="datalim")
    drawing.legend(ax, drop=0)
    return ax


class _Places:
    """Where each name lies: the nodes at a branch's two ends, or one node twice."""

    def __init__(self, params: ModelParameters) -> None:
        grid = params.grid
        ends = [(own.nodes[0], own.nodes[-1]) for own in grid.branches]
        self._branches = defaultdict(list)
        for error in grid_errors(grid, Tolerances(), infers_taps=True):
            if error.kind == "resistance":
                self._branches[error.element] = [ends[k] for k in error.branches]
        self._branches |= {tap.name: [tap.poles[0][:2]] for tap in grid.taps}
        self._branches |= {
            element_name(b): [own] for b, own in zip(grid.branches, ends, strict=True)
        }
        self._loads = {element_name(load): [(load.port[0],) * 2] for load in grid.loads}
        self._sensors = {
            sensor.name: [(view.node,) * 2]
            for sensor, view in zip(params.sensors, params.views, strict=True)
        }

    def of(self, one: Correction) -> list[tuple[int, ...]]:
        if one.kind in _SORTS["meter"][0]:
            return [own for name in one.elements for own in self._sensors.get(name, [])]
        if one.kind in ("phase", "transformer", "generation") and one.element in self._loads:
            return list(self._loads[one.element])
        return [own for name in one.elements for own in self._branches[name]]
