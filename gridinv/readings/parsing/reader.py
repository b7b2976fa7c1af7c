"""From the blocks of one table to rows of reports. Files, streams and DataFrames all come here."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache

import numpy as np
import pandas as pd

from gridinv import limits
from gridinv.errors import ReadingError
from gridinv.physics.arrays import Indices, Reals
from gridinv.readings.channels import NAMELESS
from gridinv.readings.parsing.cells import Block, Table, Texts
from gridinv.readings.parsing.clock import order_shown
from gridinv.readings.parsing.matcher import Fault, Matcher
from gridinv.readings.parsing.numbers import Numbers
from gridinv.readings.parsing.timer import Shared, Timer
from gridinv.readings.parsing.words import is_good
from gridinv.readings.timing.reports import BAD, Rows
from gridinv.readings.units import unit_named

_Plain = tuple[Reals, Indices, Texts]
_MOST_FAULTS = 1000  # of a block's cells, that get a sentence


class Reader:
    """Its errors name the row, but not the table.

    Args:
        order: Gives the order of the parts of dates, if neither an option nor this table does.
    """

    def __init__(
        self, table: Table, shared: Shared, fault: Fault, order: Callable[[], str | None]
    ) -> None:
        self.table, self._shared, self._fault = table, shared, fault
        self._channels, self._notes = shared.channels, shared.notes
        self._match, self._numbers = Matcher(table, shared, fault), Numbers(shared.options.decimal)
        self.layout = self._match.layout
        self._order = lambda: shared.options.order or self.order_shown() or order()
        self._order = self._order if table.live else cache(self._order)
        self._words = {_folded(cell) for cell in table.header if not cell.isdigit()} - {""}
        self._timers: list[Timer] = []
        self._latest: list[Block] = []

    def __iter__(self) -> Iterator[Rows]:
        for block in self.table.blocks():
            if len(block.rows):
                yield from (rows for rows in self._between_headers(block) if len(rows.time))
            elif self.table.live:
                yield Rows(np.zeros(0, int), np.zeros((0, 1), int), np.zeros((0, 1)))

    def order_shown(self) -> str | None:
        """That of the parts of dates, if the table shows it. A stream has only its latest rows."""
        blocks = self._latest if self.table.live else self.table.blocks()
        timers = [own for own in self._timers or self._new_timers() if own.times.columns]
        return order_shown(
            t for block in blocks for own in timers for t in own.spelt(block).distinct
        )

    def _new_timers(self) -> list[Timer]:
        layout = self.layout
        return [Timer(self.table, layout, own, self._shared, self._order) for own in layout.times]

    def _between_headers(self, block: Block) -> Iterator[Rows]:
        """Leaves out the rows of units, and the headers of files that were joined."""
        numbers, columns, start = self._numbers, self.layout.values, 0
        if not numbers.settled:
            numbers.learn(block.marked(columns))
        plain = _, cells, texts = block.plain(columns, numbers.mark or ".")
        odd = [_folded(text) in self._words or bool(unit_named(text)) for text in texts.distinct]
        suspects = set((cells[texts.where(odd)] // len(columns)).tolist())
        if len(cells) or self.layout.slots:
            first = block.texts(0)
            again = [text.lower().lstrip("\ufeff") in self._words for text in first.distinct]
            suspects |= set(np.flatnonzero(first.where(again)).tolist())
        for k in sorted(suspects):
            yield from self._read(block.take(np.arange(start, k))) if k > start else ()
            line, number = block.take(np.array([k])), block.rows[k]
            row = [line.texts(column).distinct[0] for column in range(len(self.table.header))]
            start = k + (self._repeats(row, number) or self._match.takes_units(row, number))
        if not suspects:
            yield from self._read(block, plain)
        elif start < len(block.rows):
            yield from self._read(block.take(np.arange(start, len(block.rows))))

    def _repeats(self, row: Sequence[str], number: object) -> bool:
        """Whether a row is the header again. Refuses another one."""
        if not any(_folded(row[k]) in self._words for k in (0, self.layout.values[0])):
            return False
        for cell, first, named in zip(row, self.table.header, self.layout.header, strict=False):
            if _folded(cell) not in ("", _folded(first)) and named:
                raise ReadingError(
                    f"row {number}: a second header has {cell!r} where the first has "
                    f"{first!r}. Give every part the same columns, in the same order."
                )
        return True

    def _read(self, block: Block, plain: _Plain | None = None) -> Iterator[Rows]:
        layout, notes, self._latest = self.layout, self._notes, [block]
        channel, gain = self._match(block)
        plain = values, _, _ = plain or block.plain(layout.values, self._numbers.mark or ".")
        each = np.broadcast_to(channel, values.shape)
        problems = (
            [
                f"row {row}: the reading has no name. Fill it in, or remove the row."
                for row in block.rows[(np.isfinite(values) & (channel == NAMELESS)).any(1)]
            ]
            if channel.min() == NAMELESS
            else []
        )
        if channel.min() < 0 or not (filled := np.isfinite(values)).all():
            values[np.isinf(values) | (channel < 0)] = np.nan
            self._other_cells(block, plain, each, problems)
            filled = np.isfinite(values)
        values = values * gain if (gain != 1).any() else values
        self._flag(block, values, problems)
        if (bad := values == BAD).any():
            counts = np.unique(self._channels.owners(each[bad]), return_counts=True)
            notes.refused.update(
                {self._channels.name(k): int(n) for k, n in zip(*counts, strict=True)}
            )
        if grouped := self._numbers.grouped:
            note = f"Numbers such as {grouped} were read as having a thousands separator."
            notes.remarks.setdefault("grouped", note)
        if not self._match.begun:
            self._timers, self._match.begun = self._new_timers(), bool(filled.any())
        for timer in self._timers:
            own = np.isin(layout.values, timer.times.values) if self._timers[1:] else slice(None)
            rows = Rows(np.arange(len(values)), channel[:, own], values[:, own], block.done)
            rows = timer(block, rows, np.asarray(filled[:, own].any(1)), problems)
            if self.table.index is None and not filled.all():
                analogue = ~self._channels.positions.mask[self._channels.owners(rows.channel)]
                whole = (rows.channel >= 0) & (rows.channel < len(self._channels.sensors))
                notes.empty += int((np.isnan(rows.values) & analogue & whole).sum())
            if problems:
                self._fault(problems)
            problems = []
            yield rows

    def _other_cells(
        self, block: Block, plain: _Plain, channel: Indices, problems: list[str]
    ) -> None:
        """Read the cells that are no plain numbers, each distinct one once, into the values."""
        (values, cells, texts), positions = plain, self._channels.positions
        row, column = np.divmod(cells, values.shape[1])
        used = (channel[row, column] >= 0) & texts.where(list(map(bool, texts.distinct)))
        row, column, many = row[used], column[used], limits.SENSORS.most + 1
        sensor = self._channels.owners(channel[row, column])
        pair, pairs = pd.factorize(texts.codes[used] * many + (sensor + 1) * positions.mask[sensor])
        found, counts = np.full(len(pairs), BAD), np.bincount(pair)
        for k, (code, position) in enumerate(divmod(own, many) for own in pairs.tolist()):
            text = texts.distinct[code]
            try:
                number = positions.number(position - 1, text) if position else np.nan
                if np.isfinite(number := self._numbers.one(text) if np.isnan(number) else number):
                    found[k] = number
                else:
                    self._notes.words[text[:80]] += int(counts[k])
            except ValueError as error:
                for j in np.flatnonzero(pair == k)[:20] if len(problems) < _MOST_FAULTS else ():
                    header = self.table.header[self.layout.values[column[j]]]
                    problems.append(f"row {block.rows[row[j]]}, column {header!r}: {error}")
        values[row, column] = found[pair]

    def _flag(self, block: Block, values: Reals, problems: list[str]) -> None:
        for column, targets in self.layout.flags.items():
            flags, header = block.texts(column), self.layout.header[column]
            good = [is_good(flag, header) for flag in flags.distinct]
            rows = flags.where([not own for own in good])
            cells = np.ix_(rows, np.isin(self.layout.values, targets))
            given = np.isfinite(values[cells])
            values[cells] = np.where(given, BAD, values[cells])
            counts = np.bincount(flags.codes[rows], given.sum(1), len(good))
            for flag, verdict, count in zip(flags.distinct, good, counts, strict=True):
                if count and verdict is None:
                    problems.append(
                        f"The quality flag {flag!r} means good in some systems and bad in others. "
                        f'Write the flags as good and bad, or give --column "{header}=valid" if 1 '
                        f'is good and "{header}=invalid" if 0 is.'
                    )
                elif count:
                    self._notes.flagged[flag[:80]] += int(count)


def _folded(cell: str) -> str:
    return " ".join(cell.lstrip("\ufeff").lower().split())
