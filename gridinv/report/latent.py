"""What CIIRL makes of the readings: the domain's own part Zs, and the invariant cause Zc."""

from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes

from gridinv.engines.learned import LearnedEngine
from gridinv.engines.variants import subset_part
from gridinv.errors import OptionError
from gridinv.model.result import Result
from gridinv.physics.arrays import Indices, Reals
from gridinv.report import drawing
from gridinv.report.drawing import COLORS, FAINT, plain

_TITLES = {
    "Zs": "Zs, which tells the switching states apart",
    "Zc": "Zc, which describes the loads",
}
_MOST_POINTS = 3_000


def latent(result: Result, part: str = "Zs", *, ax: Axes | None = None) -> Axes:
    """Snapshots on the two principal axes of `Zs` or of `Zc`, coloured by their cluster.

    Domains should lie apart in Zs and overlap in Zc. The legend names each of the largest
    clusters by its commonest domain. Of a long result, a seeded sample is drawn.
    """
    if part not in _TITLES:
        raise OptionError(f"part {part!r} is unknown. Use Zs or Zc.")
    if result.estimate.params.method == "wls":
        raise OptionError("The method wls has no Zs or Zc. Train with ciirl or dipdnn.")
    ax = drawing.axes(ax, _TITLES[part])
    ax.set(xlabel="First principal axis", ylabel="Second principal axis", xticks=[], yticks=[])
    rows = np.flatnonzero(result.status != "failed")
    rows = np.sort(np.random.default_rng(0).permutation(rows)[:_MOST_POINTS])
    if not len(rows):
        return ax
    values, cluster = encode(result, rows, part)
    xy = _principal(values)
    sizes = np.bincount(cluster)
    largest = [k for k in np.argsort(-sizes, kind="stable")[: len(COLORS)] if sizes[k]]
    style: dict[str, Any] = {"s": 9, "linewidths": 0, "alpha": 0.75, "rasterized": True}
    for color, k in zip(COLORS, largest, strict=False):
        domain = result.domain.iloc[rows[cluster == k]].mode()[0]
        ax.scatter(*xy[cluster == k].T, color=color, label=f"cluster {k}: {plain(domain)}", **style)
    if (rest := ~np.isin(cluster, largest)).any():
        ax.scatter(*xy[rest].T, color=FAINT, label="other clusters", zorder=0, **style)
    drawing.legend(ax, drop=1.8)
    return ax


@torch.no_grad()
def encode(result: Result, rows: Indices, part: str) -> tuple[Reals, Indices]:
    """The Zs or Zc of some snapshots, and their clusters.

    Zc is taken under each snapshot's own state and settings, but all in the widest load prior, so
    that one code stands for the same injections everywhere. The codes of the grid's errors,
    whose number depends on the state, are left out.
    """
    params = result.estimate.params
    engine = LearnedEngine(subset_part(params), torch.float32, torch.device("cpu"), dense=False)
    ciirl = engine.ciirl
    used = drawing.used_readings(result, rows)[:, list(params.learned.subset) or slice(None)]
    readings = ciirl.prepare(engine.scaled(used)).values
    cluster = ciirl.clusters.membership(readings).argmax(1).numpy()
    if part == "Zs":
        return ((readings - ciirl.clusters.centre) @ ciirl.clusters.projection).numpy(), cluster
    at, state = params.grid.layout.controls, result.estimate.answer.state[rows]
    moved = engine.tensor((result.estimate.y[rows, at] - params.grid.nominal[at])[:, params.moving])
    of_loads = params.priors.loads[ciirl.widest].factor.shape[1]
    codes, order = [], np.argsort(state, kind="stable")
    for k in np.unique(state).tolist():
        encoder, these = ciirl.encoder(k, ciirl.widest), torch.from_numpy(state == k)
        residual = readings[these] - encoder.centre - moved[these] @ encoder.by_setting
        codes.append(residual @ encoder.code[:, :of_loads])
    return torch.cat(codes).numpy()[np.argsort(order)], cluster


def _principal(values: Reals) -> Reals:
    centred = np.pad(values - values.mean(0), ((0, 2), (0, 2)))  # so that there are two axes
    return centred[:-2] @ np.linalg.svd(centred, full_matrices=False)[2][:2].T
