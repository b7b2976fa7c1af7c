"""What stands in for a snapshot whose estimate is `suspect` or `failed`.

Leaving it out would raise a capacity. So it counts as the nearest trusted snapshot, changed by
twice as much as trusted snapshots differ when they are that far apart: an estimate tends to fail
when something unusual happens. It stays within a standard deviation of the range of all the
estimates. A suspect one also counts as it is.
"""

import numpy as np

from gridinv.errors import listing
from gridinv.physics.arrays import Flags, Indices, Phasors
from gridinv.readings.times import time_order
from gridinv.studies.basis import Basis

_UNUSUAL = 2


class Periods:
    """The states that must all keep within the limits: estimates, and then stand-ins.

    Attributes:
        estimated: The snapshots whose estimates are needed.
        snapshot, row: For each period: the snapshot that it stands for, and the place in
            `estimated` of the one that it is made from.
        bounded: There are enough trusted snapshots to bound the others at this risk.
    """

    def __init__(self, basis: Basis, counts: Flags, risk: float) -> None:
        self._order = np.arange(len(counts))[time_order(basis.time)]
        self._trusted = basis.trusted[self._order]
        trusted = np.flatnonzero(self._trusted)
        wanted = np.flatnonzero(~self._trusted & counts[self._order])
        own = np.flatnonzero(counts & basis.solved)
        self.notes: list[str] = []
        self.bounded, near = len(trusted) > 0, wanted[:0]
        if self.bounded and len(wanted):
            after = np.searchsorted(trusted, wanted)
            sides = trusted[np.stack([after - 1, after]).clip(0, len(trusted) - 1)]
            near = sides[np.abs(sides - wanted).argmin(0), np.arange(len(wanted))]
            lags = np.unique(np.abs(wanted - near)).tolist()
            self.bounded = min(len(self._pairs(lag)) for lag in lags) * risk >= 1
        if len(wanted):
            times = listing(basis.time[self._order[wanted]], 3)
            self.notes.append(
                f"The estimate is suspect or failed at {times}. "
                + (
                    "The safe figures allow for what may have happened then, and so are lower. To "
                    "leave those times out, set the shape to 0 there."
                    if self.bounded
                    else "Too few others can be trusted to say what happened then, so the safe "
                    "figures are zero. Mend the cause, or set the shape to 0 at those times."
                )
            )
        wanted = wanted[: len(near)]
        self._lag = np.append(np.zeros(len(own), int), np.abs(wanted - near))
        self.snapshot = np.append(own, self._order[wanted])
        self.estimated = np.union1d(own, self._order[trusted]) if len(wanted) else own
        self.row = np.searchsorted(self.estimated, np.append(own, self._order[near]))
        self._rng = np.random.default_rng(0)

    def _pairs(self, lag: int) -> Indices:
        """Rows of two trusted snapshots that are so far apart."""
        first = np.flatnonzero(self._trusted[:-lag] & self._trusted[lag:])
        return self._order[np.column_stack([first, first + lag])]

    def drift(self, periods: Indices, w: Phasors, draws: int) -> Phasors | float:
        """Draws of how far these periods are from their rows of w: (periods, draws, columns)."""
        if not (self.bounded and self._lag[periods].any()):
            return 0.0
        found = np.zeros((len(periods), draws, w.shape[1]), np.complex64)
        w = np.nan_to_num(w)
        size = np.abs(w)
        low, high = size.min(0) - size.std(0), size.max(0) + size.std(0)
        for k in np.flatnonzero(self._lag[periods]):
            pairs = np.searchsorted(self.estimated, self._pairs(self._lag[periods[k]]))
            start, end = self._rng.permuted(self._rng.choice(pairs, draws), axis=1).T
            near = w[self.row[periods[k]]]
            moved = near + _UNUSUAL * np.nan_to_num(w[end] - w[start])
            found[k] = np.abs(moved).clip(low, high) * np.exp(1j * np.angle(moved)) - near
        return found
