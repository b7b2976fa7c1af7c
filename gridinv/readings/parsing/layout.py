"""What each column of a table of readings holds."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from gridinv.errors import ReadingError
from gridinv.physics.arrays import Indices
from gridinv.readings.names import Names
from gridinv.readings.parsing.cells import INDEX
from gridinv.readings.parsing.words import (
    ROLES,
    bare,
    edge_of,
    flagged_by,
    meaning_of,
    role_of,
    without_remark,
)
from gridinv.readings.timing.reports import DAY, HOUR, MINUTE
from gridinv.readings.units import unit_named

SHAPES = (
    "The header must be time and the sensors' names; or time, name, value; or a meter, a time and "
    "channels such as Import (kWh)."
)
_BRACKETED = re.compile(r"(?s)(.*?)\s*[(\[]([^()\[\]]{1,40})[)\]]")
_UNNAMED = re.compile(r"(Unnamed: \d+)?")
_OF_DAY = re.compile(r"(?i)\D{0,12}?(\d\d?):(\d\d)(?::00)? ?([ap]m)?( ?(?:-|–|to) ?\d.*)?(\.\d)?")
_NUMBERED = re.compile(r"(\D{0,16}?)(\d{1,4})(\D{0,8})")
_FEWEST_SLOTS = 24


class Times(NamedTuple):
    """The columns whose cells, one after another, spell a row's time.

    Attributes:
        edge: Whether their header says `start` or `end`, or "".
        until: Those that spell the end, where these spell the start.
        values: The columns of the readings that they time.
    """

    columns: list[int]
    edge: str
    until: list[int]
    values: list[int]


class Slots(NamedTuple):
    """The intervals of a row that holds a day: their starts after midnight, and their length."""

    starts: Indices
    length: int
    numbered: bool


def name_and_unit(header: str, names: Names) -> tuple[str, str]:
    """Split `v_83 [kV]`."""
    match = _BRACKETED.fullmatch(header) if header.endswith((")", "]")) else None
    if match and unit_named(match[2]) and names.find(header) is None:
        return match[1], match[2]
    return header, ""


def known_cells(cells: Sequence[str], names: Names) -> int:
    """How many of a row's cells would make sense in a header."""
    found = {name_and_unit(cell, names)[0]: cell for cell in cells if 0 < len(cell) < 500}
    timed = any(role_of(cell) in ("time", "date") for cell in found)
    return sum(
        names.find(name) is not None
        or role_of(name) is not None
        or (
            timed and bool(meaning_of(cell).is_channel or _OF_DAY.fullmatch(cell) or cell.isdigit())
        )
        for name, cell in found.items()
    )


class Layout:
    """The numbers of a table's columns, by what they hold.

    Args:
        index: The header of a DataFrame's index, if that has the times; "" if it may; else None.

    Attributes:
        roles: The columns of each role. Those of `spare` have no known use.
        long: Whether each row says whose its readings are. Otherwise the headers do.
        values: The columns of readings.
        flags: Each column of quality flags, with the columns that it speaks of.
        times: One entry, unless each tag has its own time column.
        slots: The intervals of `values`, if a row holds a day.
    """

    def __init__(self, header: Sequence[str], names: Names, index: str | None = None) -> None:
        self.header = ["" if _UNNAMED.fullmatch(cell) else cell for cell in header] + [index or ""]
        self._names, self.roles = names, defaultdict[str | None, list[int]](list)
        roles, named = self.roles, False
        for k, cell in enumerate(self.header[:-1]):
            if names.find(name_and_unit(cell, names)[0]) is not None:
                role, named = None, True
            else:
                role = role_of(cell) if cell else "spare"
            roles[role].append(k)
        self.slots: Slots | None = None
        self.values = roles.pop(None, [])
        if (roles["date"] or roles["time"]) and not named:
            self._find_slots()
        self._find_values(named)
        self.flags = self._find_flags()
        self.times = self._find_times(index)

    @property
    def by_row(self) -> bool:
        """Whether each row is a snapshot."""
        return not self.long and len(self.times) == 1

    def _find_values(self, named: bool) -> None:
        roles, header = self.roles, self.header
        rest = [k for k in self.values if not (named or flagged_by(header[k]))]
        channels = [k for k in rest if meaning_of(header[k]).is_channel]
        channels += [k for k in rest if k not in channels and self._names.is_channel(header[k])]
        if not (roles["value"] or channels or named):
            roles["value"] = [k for k in self.values if bare(header[k]) == "quantity"]
        keyed = roles["name"] or roles["channel"]
        self.long = bool(self.slots or (keyed and (roles["value"] or channels)))
        if not self.long:  # these can only be names of sensors
            for role in ("name", "value", "unit", "channel", "phase", "tariff"):
                self.values = sorted(self.values + roles.pop(role, []))
        elif not self.slots:
            if len(roles["value"]) > 1:
                raise ReadingError(
                    f"{header[roles['value'][1]]!r} is a second value column. Keep one."
                )
            kept = roles["value"] or sorted(channels)
            roles["spare"] += [k for k in self.values if k not in kept]
            self.values = kept

    def _find_slots(self) -> None:
        """Headers such as 00:30 to 24:00, or 1 to 48."""
        header, rest = self.header, self.values
        clock = {k: match for k in rest if (match := _OF_DAY.fullmatch(header[k]))}
        series = defaultdict[tuple[str, str], dict[int, int]](dict)
        for k in rest:
            if match := _NUMBERED.fullmatch(header[k]):
                series[match[1], match[3]][k] = int(match[2])
        numbered = max(series.values(), key=len, default={})
        counts = list(numbered.values())
        if len(clock) >= _FEWEST_SLOTS:
            found, shown = list(clock), [_minutes(match) for match in clock.values()]
        elif len(counts) >= _FEWEST_SLOTS and counts[-1] in (2300, 2330, 2345, 2400):
            found, shown = list(numbered), [own // 100 * 60 + own % 100 for own in counts]
        elif len(counts) >= _FEWEST_SLOTS and counts[0] < 2 and set(np.diff(counts)) == {1}:
            found, shown = list(numbered), []
        else:
            return
        if shown:  # they are the ends, unless the first is midnight
            step = int(np.median(np.diff(shown)))
            ends = np.array([own or 24 * 60 for own in shown])
            starts = ends - step if shown[0] else np.array(shown)
            self.slots = Slots(starts * MINUTE, step * MINUTE, False)
        elif self.roles["date"] and (day := [d for d in (DAY, DAY + HOUR) if _fits(d, len(found))]):
            length = day[-1] // len(found)
            self.slots = Slots(length * np.arange(len(found)), length, True)
        else:
            return
        self.roles["spare"] += [k for k in rest if k not in found]
        self.values = found

    def _find_flags(self) -> dict[int, list[int]]:
        """One that names a column, as `v1_quality` does, is that column's. So is each of several
        called `quality`, if all are after their values or all before them."""
        header, flags, names = self.header, dict[int, list[int]](), self._names
        stems = {k: name_and_unit(header[k], names)[0] for k in self.values}
        for k in [*self.values, *self.roles["spare"]]:
            if names.find(stems.get(k, "")) is None and (whose := flagged_by(header[k])):
                whose = name_and_unit(whose, names)[0]
                if own := [
                    j
                    for j in stems
                    if j != k
                    and (bare(whose) == bare(stems[j]) or self._speaks_of(whose, header[j]))
                ]:
                    flags[k] = own
        self.values = [k for k in self.values if k not in flags]
        self.roles["spare"] = [k for k in self.roles["spare"] if k not in flags]
        plain = self.roles["quality"]
        for side in (-1, 1) if len(plain) > 1 else ():
            if all(k + side in self.values for k in plain):
                return flags | {k: [k + side] for k in plain}
        return flags | dict.fromkeys(plain, self.values)

    def _speaks_of(self, whose: str, header: str) -> bool:
        """In an export, `Import` speaks of `Import kWh` too."""
        if not (self.long and (said := meaning_of(whose)).is_channel):
            return False
        return all(a in ("", 0, b) for a, b in zip(said[:6], meaning_of(header), strict=False))

    def _find_times(self, index: str | None) -> list[Times]:
        header, roles = self.header, self.roles
        clocks, dates = roles.pop("time", []), roles.pop("date", [])
        if self.slots:
            clocks, dates, roles["spare"] = [], [*dates, *clocks][:1], roles["spare"] + dates[1:]
        plain = [k for k in clocks + dates if bare(without_remark(header[k])) in ROLES]
        if index and not plain:
            clocks, dates, roles["spare"] = [], [], roles["spare"] + clocks + dates
        if not (clocks or dates or index) and header[0] == "" and len(header) > 1:
            # As pandas saves an index, or after a margin of empty columns.
            clocks = [next((k for k, cell in enumerate(header) if cell), 1) - 1]
            roles["spare"].remove(clocks[0])
        if not (clocks or dates):
            columns = [] if index is None else [INDEX]
            return [Times(columns, edge_of(index or ""), [], self.values)]

        def spelt(edge: str) -> list[int]:
            def own(columns: list[int], edge: str) -> list[int]:
                found = [k for k in columns if edge_of(header[k]) == edge]
                return sorted(
                    found,
                    key=lambda k: (
                        "utc" not in bare(header[k]),
                        k not in plain or bare(header[k]) == "day",
                    ),
                )

            clock, date = own(clocks, edge)[:1], own(dates, edge)[:1]
            return (date or own(dates, "")[:1]) + clock if clock else date

        start, end, neither = (spelt(edge) for edge in ("start", "end", ""))
        if set(neither) & set(plain) & set(clocks) and not (start and end):
            start = end = []
        found = Times(start, "start", end, self.values) if start else None
        found = found or Times(end or neither, "end" if end else "", [], self.values)
        rest = [k for k in clocks + dates if k not in (*found.columns, *found.until)]
        if not dates or clocks:
            roles["spare"] += roles.pop("period", [])
        roles["spare"] += rest
        return [found]

    def split_times(self, dated: Sequence[int]) -> None:
        """Take the spare columns that hold dates as the times, or as each tag's own."""
        (first,) = self.times
        if self.long and dated and not (first.columns and self.header[first.columns[0]]):
            self.times = [
                first._replace(columns=list(dated[:1]), edge=edge_of(self.header[dated[0]]))
            ]
        columns = sorted([*first.columns[-1:], *dated])
        if self.long or first.until or len(first.columns) != 1 or not self.values:
            return
        after = min(self.values) < columns[0]
        bounds = [-1, *columns] if after else [*columns, len(self.header)]
        groups = [[k for k in self.values if low < k < high] for low, high in pairwise(bounds)]
        if all(groups) and sum(map(len, groups)) == len(self.values):
            pairs = zip(columns, groups, strict=True)
            self.times = [Times([k], first.edge, [], own) for k, own in pairs]
            self.roles["spare"] = [k for k in self.roles["spare"] if k not in dated]


def _minutes(match: re.Match[str]) -> int:
    hour = int(match[1]) % 12 + 12 * (match[3].lower() == "pm") if match[3] else int(match[1])
    return 60 * hour + int(match[2])


def _fits(day: int, count: int) -> bool:
    """Whether so many equal intervals of whole minutes make up a day, and some of them an hour."""
    return not (day % (count * MINUTE) or HOUR % (day // count))
