"""Building snapshots from reports, in blocks, with the same answer wherever the tables are cut."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice, pairwise

import numpy as np
import pandas as pd

from gridinv import limits
from gridinv.errors import ReadingError, listing
from gridinv.physics.arrays import Indices, Reals
from gridinv.readings.intake import Intake
from gridinv.readings.netting import Netting
from gridinv.readings.record import Readings, joined
from gridinv.readings.timing.fill import Filler, Scatter, needs_filling
from gridinv.readings.timing.ordering import in_batches
from gridinv.readings.timing.reports import BAD, Reports, Rows, span_text, usual_span
from gridinv.readings.timing.resample import Resampler
from gridinv.readings.units import ENERGIES

_PIECE_VALUES = 1 << 20
_FEWEST_STEPS = 6  # before they show an interval, and not just gaps


class Snapshots:
    """Puts the reports in order, makes one of each sensor at each time, and gathers them.

    With `every`, `Resampler` gathers them at round times. Without it each distinct time is a
    snapshot, or each row of a lone wide table, and `Filler` adds positions and intervals.

    Args:
        spread: That of each sensor's readings under the model's prior, if there is a model.
    """

    def __init__(self, intake: Intake, spread: Reals | None = None) -> None:
        self._intake, self._spread, self._every = intake, spread, intake.options.every
        self._sensors, self._positions = intake.channels.sensors, intake.channels.positions
        self._net, self._scatter = Netting(intake.channels, spread), Scatter(self._sensors)
        self._gatherer: Filler | Resampler | None = None
        self._done, self._silent = 0.0, np.ones(len(self._sensors), dtype=bool)
        self._repeat: object = None

    def blocks(self, rows: int = limits.VALUES.most) -> Iterator[tuple[Readings, float]]:
        """`rows` snapshots at a go, in the sensors' own units, and the share done.

        The last block comes only when all has been read, so that `notes` is then complete.
        """
        held, count, before = list[Readings](), 0, 0.0
        for piece in self._pieces():
            held.append(piece)
            count += len(piece)
            limits.VALUES.check(min(count, rows) * len(self._sensors), "The table of readings")
            if count > rows:
                whole, cut = joined(held), (count - 1) // rows * rows
                for end in range(rows, cut + 1, rows):
                    share = before + (self._done - before) * end / count
                    yield self._seen(whole.take(slice(end - rows, end))), share
                held, count, before = [whole.take(slice(cut, None))], count - cut, share
        if not count:
            raise ReadingError(
                "The readings have no values for a snapshot. Give some that are not missing."
            )
        yield self._seen(joined(held)), 1.0

    def notes(self) -> list[str]:
        """What the user should know of the readings so far."""
        notes = self._intake.sentences() + self._net.notes()
        notes += self._gatherer.notes() if self._gatherer else []
        notes += self._intake.notes.bridged() if self._every else self._scatter.notes()
        if self._repeat is not None and not self._intake.axis.notes():
            notes.append(f"Some times occur twice, first {self._repeat}. Both snapshots are kept.")
        return notes

    @property
    def silent(self) -> list[str]:
        """The sensors that have had no reading."""
        return [self._sensors[k].name for k in np.flatnonzero(self._silent).tolist()]

    def _seen(self, block: Readings) -> Readings:
        self._silent &= np.isnan(block.values[0])
        self._silent[self._silent] = np.isnan(block.values[:, self._silent]).all(0)
        if not self._every:
            self._scatter.add(block)
            if self._repeat is None and block.time.has_duplicates:
                self._repeat = block.time[block.time.duplicated()][0]
        return block

    def as_stamped(self) -> Iterator[Readings]:
        """A snapshot for each time or row, with only the readings of that time."""
        rows = self._watched()
        rows = chain([next(rows)], rows)  # which shows the layout
        if self._row_by_row:
            return chain.from_iterable(map(self._by_row, rows))
        return self._by_time(rows)

    @property
    def _row_by_row(self) -> bool:
        return len(self._intake.tables) == 1 and self._intake.reader.layout.by_row

    def _pieces(self) -> Iterator[Readings]:
        """The gatherer is made once the first reports have shown which sensors are registers."""
        if self._every:
            batches = self._resampled(self._watched())
            first = list(islice(batches, 1))
            self._gatherer = Resampler(
                self._net.sensors, self._spread, self._every, self._intake.axis
            )
            return self._gatherer(chain(first, batches))
        pieces = self.as_stamped()
        if not needs_filling(self._sensors):
            return pieces
        pieces = chain([next(pieces)], pieces)
        self._gatherer = Filler(self._net.sensors, self._spread, events=not self._row_by_row)
        return self._gatherer(pieces)

    def _watched(self) -> Iterator[Rows]:
        for rows in self._intake:
            if self._every and not self._intake.axis.dated:
                raise ReadingError(
                    f"{listing(filter(None, self._intake.tables), 3) or 'The readings'}: The time "
                    f"{str(self._intake.axis.index(rows.time[:1])[0])!r} is not a date that can be "
                    "read, and --every (every=) needs dates. Write the times as 2024-01-31 13:15."
                )
            self._positions.see(self._intake.channels.owners(rows.channel), rows.values)
            yield rows

    def _netted(self, reports: Reports) -> Reports:
        time, sensor, value = self._net(reports)
        value = np.where(np.isinf(value), np.nan, value)
        return Reports(time, sensor, self._positions.decoded(sensor, value))

    def _check_intervals(self, reports: Reports) -> None:
        """Energies over other intervals than their sensors' would give wrong powers."""
        channels = self._intake.channels
        if channels.lengths_stated or not channels.parts or not self._intake.axis.dated:
            return
        parts = reports.take(reports.sensor >= len(self._sensors))
        for k, times in pd.Series(parts.time).groupby(channels.owners(parts.sensor)):
            sensor, steps = self._sensors[k], np.diff(np.unique(times))
            if sensor.unit in ENERGIES and not sensor.cumulative and len(steps) >= _FEWEST_STEPS:
                shares = steps / channels.intervals[k]
                if shares.min() > 1.1 or np.mean(shares < 0.9) > 0.1:
                    step = span_text(usual_span(steps[shares < 0.9] if shares.min() < 1 else steps))
                    raise ReadingError(
                        f"{sensor.name!r} has energies {step} apart, and an interval of "
                        f"{span_text(channels.intervals[k])}. Give theirs with --interval "
                        "(interval=), or export the end of each interval beside its start."
                    )

    def _resampled(self, pieces: Iterable[Rows]) -> Iterator[Reports]:
        intake = self._intake
        for reports, files, self._done in in_batches(pieces, intake.axis, gaps=False):
            self._check_intervals(reports)
            reports = self._netted(intake.once_each(reports, files, intake.axis.index))
            good = np.isfinite(reports.value)
            yield reports if good.all() else reports.take(good)

    def _by_row(self, rows: Rows) -> Iterator[Readings]:
        self._done, sensors = rows.done, rows.channel[0]
        times = self._intake.axis.index(rows.time) if rows.labels is None else rows.labels
        if self._intake.channels.parts:
            reports = rows._replace(time=np.arange(len(times))).reports(gaps=True)
            yield from self._spread_out(self._netted(reports), times)
            return
        values = (
            np.where(bad, np.nan, rows.values) if (bad := rows.values == BAD).any() else rows.values
        )
        values, width = self._positions.decoded(sensors, values), len(self._sensors)
        if sensors.tolist() == list(range(width)):
            yield Readings(times, values)
            return
        for start in range(0, len(times), step := max(_PIECE_VALUES // width, 1)):
            table = np.full((width, len(own := times[start : start + step])), np.nan).T
            table[:, sensors] = values[start : start + step]
            yield Readings(own, table)

    def _by_time(self, pieces: Iterable[Rows]) -> Iterator[Readings]:
        intake = self._intake
        for reports, files, self._done in in_batches(pieces, intake.axis, gaps=True):
            self._check_intervals(reports)
            row, stamps = _rows_of(reports, files, bool(intake.notes.unused))
            times = intake.axis.index(stamps)
            reports = intake.once_each(reports._replace(time=row), files, times.take)
            yield from self._spread_out(self._netted(reports), times)

    def _spread_out(self, reports: Reports, times: pd.Index) -> Iterator[Readings]:
        """As tables. The reports' times are the numbers of their rows, in order."""
        width = len(self._sensors)
        for start, stop in pairwise(
            [*range(0, len(times), max(_PIECE_VALUES // width, 1)), len(times)]
        ):
            row, sensor, value = reports.take(slice(*reports.time.searchsorted([start, stop])))
            table = np.full((stop - start, width), np.nan)
            table[row - start, sensor] = value
            yield Readings(times[start:stop], table)


def _rows_of(reports: Reports, files: Indices, doubtful: bool) -> tuple[Indices, np.ndarray]:
    """The snapshot of each report, and the time of each snapshot.

    A time at which a file has most channels twice, with other values, is two snapshots. But if
    most times are so, a column that was not used may tell them apart, where that is `doubtful`.
    """
    time, stamps = pd.factorize(reports.time, sort=True)
    cell = pd.Series(
        (time * (files.max() + 1) + files) * (reports.sensor.max() + 1) + reports.sensor
    )
    if not (again := cell.duplicated().to_numpy()).any():
        return time, stamps
    other = again & ~pd.DataFrame({"cell": cell, "value": reports.value}).duplicated().to_numpy()
    firsts, seconds, others = (
        np.bincount(time[own], minlength=len(stamps)) for own in (~again, again, other)
    )
    twice = (2 * seconds > firsts) & (others > 0)
    if doubtful and 2 * twice.sum() > len(stamps):
        return time, stamps
    nth = cell.groupby(cell).cumcount().to_numpy() * twice[time]
    row, keys = pd.factorize(time * (nth.max() + 1) + nth, sort=True)
    return row, stamps[keys // (nth.max() + 1)]
