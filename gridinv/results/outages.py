"""The outages in an estimate, from the loss of supply to its restoration."""

from itertools import pairwise

import numpy as np
import pandas as pd

from gridinv.inference.estimate import Estimate
from gridinv.inference.statuses import FAILED, SUSPECT
from gridinv.physics.arrays import Indices
from gridinv.priors.loads import broad_load_prior
from gridinv.results.equipment import domain_probability

COLUMNS = ["start", "end", "devices", "probability", "buses", "load_mw"]


def outages(estimate: Estimate, time: pd.Index, order: Indices) -> pd.DataFrame:
    """A row for each stretch with the same buses dead. `order` puts the rows in time order."""
    params, grid = estimate.params, estimate.params.grid
    order = order[estimate.status[order] != FAILED]
    lost = params.live[0] & ~np.array(params.live)
    is_outage = lost.sum(1) > 0
    zone = np.unique(lost, axis=0, return_inverse=True)[1]
    state = estimate.answer.state[order]
    ends = np.flatnonzero(np.diff(zone[state], prepend=-1, append=-1))
    found, firsts, lasts = [], [], []
    for first, last in pairwise(ends.tolist()) if lost.any() else ():
        likeliest = int(np.bincount(state[first:last]).argmax())
        if not lost[likeliest].any():
            continue
        live = params.priors.domains[likeliest].live(grid)
        chance = domain_probability(estimate.take(order[first:last]))[:, is_outage].sum(1).max()
        sure = (estimate.status[order[first:last]] < SUSPECT).any()
        buses = tuple(dict.fromkeys(grid.nodes[k].bus for k in grid.shown[lost[likeliest]]))
        cut = np.array([not live[own.port[0]] for own in grid.loads], dtype=bool)
        supplied = np.flatnonzero(~is_outage[state[:first]])
        y = estimate.y[order[supplied[-1]]] if len(supplied) else broad_load_prior(grid).mean
        load = float(y[grid.layout.p][cut].sum())
        found.append(
            (params.domain_names[likeliest], min(chance, 1.0 if sure else 0.5), buses, load)
        )
        firsts.append(first)
        lasts.append(last)
    times = pd.Series(time[order])
    table = pd.DataFrame(found, columns=COLUMNS[2:])
    start, end = (times.reindex(rows).reset_index(drop=True) for rows in (firsts, lasts))
    return table.assign(start=start, end=end)[COLUMNS]
