"""The past that live estimates are judged with: the latest snapshots' readings."""

import numpy as np

from gridinv.engines.answer import Batch
from gridinv.inference.screening import DEAD_PU, FEWEST_JUDGED
from gridinv.physics.arrays import Flags, Reals

# It keeps the latest snapshots, and has room for a few earlier ones and for those to come.
_LATEST, _EARLIER, _ROOM = 48, 8, 64


class Memory:
    """Its size is fixed. The readings are in pandapower's units, with `Wiring` not yet undone.

    Attributes:
        unsettled: The past gave the last snapshot another verdict than it has by itself.
    """

    def __init__(self, voltmeters: Flags) -> None:
        self._voltmeters = voltmeters
        self._values, self._added_std = np.zeros((2, _ROOM, len(voltmeters)))
        self._stuck = np.zeros(self._values.shape, dtype=bool)
        self._counts = np.zeros(2, dtype=np.int64)  # the rows held, and all that were added
        self.unsettled = np.zeros(1, dtype=bool)

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        """All of its state. Writing into them restores an earlier one."""
        own = ("_values", "_added_std", "_stuck", "_counts", "unsettled")
        return {f"past_{name.lstrip('_')}": getattr(self, name) for name in own}

    def add(self, values: Reals, added_std: Reals | None, stuck: Flags | None) -> None:
        """One snapshot. A meter that is found `stuck` was so from its first repeat."""
        if self._counts[0] == _ROOM:
            self._forget()
        row = self._counts[0]
        self._values[row], self._stuck[row] = values, False if stuck is None else stuck
        self._added_std[row] = 0 if added_std is None else added_std
        self._counts += 1
        if stuck is not None:
            same = np.logical_and.accumulate(self._values[row::-1] == values, axis=0)[::-1]
            self._stuck[1 : row + 1] |= same[:-1] & stuck

    def recall(self) -> tuple[Batch, Flags]:
        """The snapshots held, the latest last, and the readings of frozen meters."""
        rows = slice(int(self._counts[0]))
        added = self._added_std[rows]
        return Batch(self._values[rows].copy(), added.copy() if added.any() else None), self._stuck[
            rows
        ]

    @property
    def is_due(self) -> bool:
        """Whether it is time to judge the whole columns again: often at first, and then seldom."""
        count = int(self._counts[1])
        return count % _LATEST == 0 or (FEWEST_JUDGED <= count < _LATEST and count.bit_count() == 1)

    @property
    def fell_silent(self) -> bool:
        """Whether the latest snapshot lacks a sensor that the one before had."""
        row = self._counts[0] - 1
        return bool(row and (np.isnan(self._values[row]) > np.isnan(self._values[row - 1])).any())

    def _forget(self) -> None:
        """The earlier rows in which a meter was last heard stay: they show an outage's step."""
        heard = (
            ~np.isnan(self._values) & ~self._stuck & ~(self._voltmeters & (self._values < DEAD_PU))
        )
        gone = heard.any(0) & ~heard[-_LATEST:].any(0)
        last = _ROOM - 1 - heard[::-1, gone].argmax(0)
        earlier = np.unique([last - 1, last, last + 1]).clip(0)
        earlier = np.unique(earlier[earlier < _ROOM - _LATEST])[-_EARLIER:]
        rows = np.append(earlier, np.arange(_ROOM - _LATEST, _ROOM)).astype(int)
        for table in (self._values, self._added_std, self._stuck):
            table[: len(rows)] = table[rows]
        self._counts[0] = len(rows)
