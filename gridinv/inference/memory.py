"""The past that live estimates are judged with: the latest snapshots' readings."""

from zlib import crc32

import numpy as np

from gridinv.engines.answer import Batch
from gridinv.inference.estimate import Estimate
from gridinv.inference.screening import DEAD_PU, FEWEST_JUDGED, Reason, Screened
from gridinv.inference.statuses import Cause
from gridinv.physics.arrays import Flags

# It keeps the latest snapshots, and has room for a few earlier ones and for those to come.
_LATEST, _EARLIER, _ROOM = 48, 8, 64
_OF_A_COLUMN = Reason.UNIT, Reason.SIGN, Reason.SWAP


class Memory:
    """Its size is fixed. The readings are in pandapower's units, with `Wiring` not yet undone."""

    def __init__(self, voltmeters: Flags) -> None:
        self._voltmeters = voltmeters
        self._values, self._added_std = np.zeros((2, _ROOM, len(voltmeters)))
        self._stuck = np.zeros(self._values.shape, dtype=bool)
        self._counts = np.zeros(2, dtype=np.int64)  # the rows held, and all that were added
        # The checksum of the latest verdict, the snapshots that have had it, and if it is plain ok.
        self._verdict = np.array([0, 0, 1], dtype=np.int64)
        # The past gave the last snapshot another verdict than it had by itself.
        self._unsettled = np.zeros(1, dtype=bool)
        # What it showed of each column: the `Reason` to reject it, or −1; and if it is absent.
        self._faults = np.full(len(voltmeters), -1, dtype=np.int8)
        self._never_heard = np.zeros(len(voltmeters), dtype=bool)

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        """All of its state. Writing into them restores an earlier one."""
        return {f"past{name}": own for name, own in vars(self).items() if name != "_voltmeters"}

    def impose(self, screened: Screened) -> None:
        """Give a new snapshot the faults of whole columns that the past has shown."""
        screened.never_heard = self._never_heard
        for reason in _OF_A_COLUMN if self._faults.max() >= 0 else ():
            screened.reject_columns(np.flatnonzero(self._faults == reason).tolist(), reason)

    def learn(self, latest: Estimate, screened: Screened, alone: Estimate) -> None:
        """From the latest snapshot as the whole batch has it, and as it was by itself."""
        self._unsettled[0] = latest.verdict(0) != alone.verdict(0)
        _, sensors, reasons = latest.rejected
        self._faults[~np.isnan(latest.readings[0])] = -1
        self._faults[sensors] = np.where(np.isin(reasons, _OF_A_COLUMN), reasons, -1)
        self._never_heard[:] = np.broadcast_to(screened.never_heard, screened.kept.shape)[-1]

    def add(self, batch: Batch, stuck: Flags | None, alone: Estimate) -> None:
        """One snapshot, with its own estimate. A `stuck` meter was so from its first repeat."""
        cause, domain, rejected = alone.verdict(0)
        rivals = bool(alone.posterior.rivals)
        checksum = crc32(repr((cause, domain, sorted(rejected), rivals)).encode())
        lasted = 1 + self._verdict[1] * (checksum == self._verdict[0])
        self._verdict[:] = checksum, lasted, cause == Cause.NONE and not rivals
        values = batch.values[0]
        if self._counts[0] == _ROOM:
            self._forget()
        row = self._counts[0]
        self._values[row], self._stuck[row] = values, False if stuck is None else stuck[0]
        self._added_std[row] = 0 if batch.added_std is None else batch.added_std[0]
        self._counts += 1
        if stuck is not None:
            same = np.logical_and.accumulate(self._values[row::-1] == values, axis=0)[::-1]
            self._stuck[1 : row + 1] |= same[:-1] & stuck

    def recall(self) -> tuple[Batch, Flags]:
        """The snapshots held, the latest last, and the readings of frozen meters."""
        rows = slice(int(self._counts[0]))
        added = self._added_std[rows].copy() if self._added_std[rows].any() else None
        return Batch(self._values[rows].copy(), added), self._stuck[rows]

    @property
    def is_due(self) -> bool:
        """Whether to judge the latest snapshot with its past.

        That is done often at first and after a change, and then seldom. Only the past can show that
        a rejected column has been mended, so it is then done every few snapshots.
        """
        row, count, (_, lasted, sound) = (
            self._counts[0] - 1,
            self._counts[1],
            self._verdict.tolist(),
        )
        return bool(
            self._unsettled[0]
            or count % (FEWEST_JUDGED if self._faults.max() >= 0 else _LATEST) == 0
            or (FEWEST_JUDGED <= count < _LATEST and int(count).bit_count() == 1)
            or (not sound and lasted.bit_count() == 1)
            or (row and (np.isnan(self._values[row]) > np.isnan(self._values[row - 1])).any())
        )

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
