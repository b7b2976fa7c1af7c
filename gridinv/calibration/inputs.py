"""The inputs y of a history, parted into those that meters read and those that nobody knows.

A meter of a load's power, or of a tap's position, reads an input itself. Calibration takes such
readings as given, with their noise, and tests the grid against all the others: the *checks*. So a
feeder with a meter at every customer is a problem of the size of its voltmeters.

    y = origin + (metered readings) @ by_meter + (latent causes) @ by_cause
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np
from scipy import linalg, sparse

from gridinv.physics.arrays import Flags, Indices, Reals
from gridinv.physics.grid import Grid
from gridinv.physics.sensors import Sensor, View
from gridinv.priors.loads import SHARED_CODES, broad_load_prior

Kinship = tuple[Hashable, Hashable]
"""A cause's class and its owner. Causes of one owner have the same variance."""

_ROUNDING = 1e-9


class Inputs:
    """For one set of sensors.

    Args:
        reads: (sensors, inputs). The part of each reading that is an input.
        present: The sensors that have readings.
        foreign: Those among them that are taken to belong to another grid.
        moving: The controls that can move, and by how many steps each may.

    Attributes:
        metered, checks: The sensors of each sort. Those of `metered` that are `foreign` move no
            input, and their loads are latent.
        by_meter: (metered, inputs).
        by_cause: (causes, inputs), at the variance of the broad prior on the loads.
        kinship: Of each cause.
        uneven: The causes that only share a load's power among its phases.
        control: The control that each cause moves, or −1.
    """

    def __init__(
        self,
        grid: Grid,
        sensors: Sequence[Sensor],
        views: Sequence[View],
        reads: sparse.csr_array,
        present: Flags,
        foreign: Flags,
        moving: dict[int, float],
    ) -> None:
        prior, at = broad_load_prior(grid), grid.layout
        whole = np.array([not (view.terms or view.phasor) for view in views])
        self.metered = _disjoint(reads, np.flatnonzero(present & whole))
        others = present & ~np.isin(np.arange(len(sensors)), self.metered)
        self.checks = np.flatnonzero(others & ~(whole & (np.diff(reads.indptr) == 0)))
        self.by_meter = _shared_out(grid, reads[self.metered], prior.spread)

        factor, kinship, uneven = _by_element(grid, prior.factor)
        controls = np.array(list(moving), dtype=int)
        steps = sparse.eye_array(at.size, format="csr")[at.controls.start + controls]
        causes = sparse.vstack([factor.T, steps * np.array([*moving.values()])[:, None]], "csr")
        kinship += [(("control", k),) * 2 for k in moving]
        own = np.flatnonzero(~foreign[self.metered])
        seen, by_meter = reads[self.metered[own]], self.by_meter[own]
        left = sparse.csr_array(causes - causes @ seen.T @ by_meter)
        left.data[np.abs(left.data) < _ROUNDING * np.abs(causes.data).min()] = 0
        kept = np.flatnonzero(abs(left).sum(axis=1) > _ROUNDING * abs(causes).sum(axis=1))
        left.eliminate_zeros()
        self.by_cause, self.kinship = left[kept], [kinship[k] for k in kept]
        self.uneven: Flags = np.append(uneven, np.zeros(len(controls), dtype=bool))[kept]
        self.control: Indices = np.append(np.full(len(uneven), -1), controls)[kept]
        self.origin: Reals = prior.mean - (seen @ prior.mean) @ by_meter


def _disjoint(reads: sparse.csr_array, sensors: Indices) -> Indices:
    """Sensors of which no two read the same input, the narrowest first."""
    taken, found = set[int](), []
    for k in sensors[np.argsort(np.diff(reads.indptr)[sensors], kind="stable")].tolist():
        own = reads.indices[reads.indptr[k] : reads.indptr[k + 1]].tolist()
        if own and taken.isdisjoint(own):
            taken.update(own)
            found.append(k)
    return np.sort(np.array(found, dtype=int))


def _shared_out(grid: Grid, reads: sparse.csr_array, spread: Reals) -> sparse.csr_array:
    """Each reading goes to its loads by their variance. Q follows P where no meter reads it."""
    weighted = sparse.csr_array(reads * np.where(spread > 0, spread**2, 1))
    shares = sparse.csr_array(weighted / (weighted * reads).sum(axis=1)[:, None])
    at, power = grid.layout, np.array([load.power for load in grid.loads], dtype=complex)
    ratio = np.divide(power.imag, power.real, out=np.zeros(len(power)), where=power.real > 0)
    inputs = np.arange(at.size)
    follows = shares @ sparse.csr_array((ratio, (inputs[at.p], inputs[at.q])), (at.size,) * 2)
    return sparse.csr_array(shares + follows - follows @ reads.T @ shares)


def _by_element(
    grid: Grid, factor: sparse.csr_array
) -> tuple[sparse.csr_array, list[Kinship], Flags]:
    """A standard prior's factor, with each load's total as one cause and its unbalance as others.

    Returns:
        The new factor, each cause's kinship, and a mask of those that are a load's unbalance.
    """
    elements, count = defaultdict(list), len(grid.loads)
    for k, load in enumerate(grid.loads):
        elements[load.kind, load.index].append(k)
    turn, owners = sparse.lil_array(sparse.eye_array(count)), dict[int, tuple[bool, Hashable]]()
    for name, own in elements.items():
        if len(own) > 1:
            turn[np.ix_(own, own)] = linalg.helmert(len(own), full=True).T
        owners |= {k: (k == own[0], name) for k in own}
    sources = len(grid.sources)
    kinship: list[Kinship] = [(("shared", k),) * 2 for k in range(SHARED_CODES)]
    kinship += [
        ((j, load.role, owners[k][0]), (j, *owners[k]))
        for j in range(3)
        for k, load in enumerate(grid.loads)
    ]
    kinship += [(("source", k),) * 2 for k in range(sources)]
    blocks = [sparse.eye_array(SHARED_CODES), turn, turn, turn, sparse.eye_array(sources)]
    uneven = np.pad(np.tile([not owners[k][0] for k in range(count)], 3), (SHARED_CODES, sources))
    return sparse.csr_array(factor @ sparse.block_diag(blocks)), kinship, uneven.astype(bool)
