"""The channel of each cell of a table, by its header and by the names and units in its row."""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np

from gridinv.errors import ReadingError, listing
from gridinv.physics.arrays import Indices, Reals
from gridinv.readings.channels import NAMELESS, RENAME, UNKNOWN, UNUSED
from gridinv.readings.parsing.cells import Block, Table, combined
from gridinv.readings.parsing.clock import ABBREVIATIONS, kind_of, zone_named
from gridinv.readings.parsing.layout import Layout, name_and_unit
from gridinv.readings.parsing.numbers import is_word
from gridinv.readings.parsing.timer import Shared
from gridinv.readings.parsing.words import ROLES, bare, is_flag, meaning_of, role_of
from gridinv.readings.units import unit_named

Fault = Callable[[Sequence[str]], None]
"""Is told of faults in some rows or columns. If it returns, their readings count as missing."""
_MULTIPLIER = re.compile(r"multipli(er|cation)|^([cvp]t(ratio|factor)|scal(e|ing)factor|mult)$")


class Matcher:
    """Attributes:
    layout: Without the columns of a wide table that are no sensor's.
    begun: Whether a reading has come, after which units and time columns stay as they are.
    """

    def __init__(self, table: Table, shared: Shared, fault: Fault) -> None:
        self._table, self._fault, self.begun = table, fault, False
        self._channels, self._options, _, self._notes = shared
        self._names, meant = shared.channels.names.within(table.meter), shared.options.meant
        header, index = [meant(cell) for cell in table.header], table.index and meant(table.index)
        self.layout = layout = Layout(header, self._names, index)
        self._units = dict.fromkeys(layout.values, "")  # those of a row under the header
        spare = layout.roles["spare"] if self._channels.surveying else ()
        self._multipliers = [k for k in spare if _MULTIPLIER.search(bare(header[k]))]
        self._labels: dict[int, str] = {}  # what each channel is called
        self._find, first = lru_cache(1 << 18)(self._found), dict[int, int]()
        for k in () if layout.long else layout.values:
            if (channel := self._find("", "", "", k)[0]) >= 0 and first.setdefault(channel, k) != k:
                fault([f"2 columns hold {self._channels.name(channel)!r}. Keep one of them."])
        layout.values[:] = layout.values if layout.long else first.values()
        if (
            table.live
            and first
            and (shared.options.skip_unknown or not self._channels.unknown.found)
        ):
            heard = {self._channels.name(channel) for channel in first}
            if absent := [name for name in self._names.all if name not in heard]:
                fault([f"These sensors have no column: {listing(absent)}."])

    def __call__(self, block: Block) -> tuple[Indices, Reals]:
        """The channel of each cell, or of each column if all rows are alike; and their gains."""
        layout, roles = self.layout, self.layout.roles
        self._learn(block)
        labels = {k: role for role in ("channel", "tariff", "phase") for k in roles[role]}
        keys = [*roles["name"][:1], *roles["unit"][:1], *labels]
        codes, rows = combined([block.texts(k) for k in keys]) if keys else (np.zeros(1, int), [()])
        columns, found = layout.values[:1] if layout.slots else layout.values, []
        for cells in map(list, rows):
            name, unit = (cells.pop(0) if roles[role] else "" for role in ("name", "unit"))
            label = " ".join(
                f"{role} {text}" if role != "channel" and len(text) < 3 else text
                for role, text in zip(labels.values(), map(self._options.meant, cells), strict=True)
                if text
            )
            nameless = roles["name"] and not name
            found.append(
                [(NAMELESS, 1) if nameless else self._find(name, label, unit, k) for k in columns]
            )
        table = np.array(found, dtype=float)
        return table[:, :, 0].astype(np.intp)[codes], table[:, :, 1][codes]

    def takes_units(self, row: Sequence[str], number: object) -> bool:
        """Whether a row gives units. One that is mistyped must not hide the rest."""
        units = {k: own for k in self.layout.values if (own := row[k].strip(" -[]()"))}
        words = all(unit_named(own) or is_word(own) for own in units.values())
        if not words or 2 * sum(map(bool, map(unit_named, units.values()))) < max(len(units), 1):
            return False
        for k, unit in units.items():
            old = self._units[k] or name_and_unit(self.layout.header[k], self._names)[1]
            if not self.begun:
                self._units[k] = unit
            elif unit_named(unit) != unit_named(old) and (
                old or self.layout.long or self._found("", "", unit, k) != self._find("", "", "", k)
            ):
                raise ReadingError(
                    f"row {number}: column {self._table.header[k]!r} changes its unit to "
                    f"{unit}. Give every part the same units, or estimate the parts one by one."
                )
        self._find.cache_clear()
        return True

    def _found(self, name: str, label: str, unit: str, column: int) -> tuple[int, float]:
        """The channel of a column in the rows that say these things, and its gain."""
        channels, layout, unit = self._channels, self.layout, self._units[column] or unit
        header, shown = layout.header[column], self._table.header[column]
        if layout.long:
            stem, own = name_and_unit(
                self._options.meant("value") if layout.slots else header, self._names
            )
            label = f"{label} {stem * (role_of(stem) != 'value')}".strip()
            if layout.slots and not (own := own or meaning_of(f"{label} {header}").unit):
                own = {"": "kWh", "p": "kWh", "q": "kvarh"}.get(
                    meaning_of(label).kind, ""
                ) * channels.surveying
            if not layout.roles["name"]:
                name, label = (label, "") if channels.knows(label) else (self._table.meter, label)
            shown, unit = (
                (label or "value") if layout.roles["channel"] or layout.slots else shown,
                unit or own,
            )
        try:
            channel, gain = channels.find(name if layout.long else header, label, unit, self._names)
        except ReadingError as error:
            if self._table.live and not layout.long:  # a fault of the header
                raise
            self._fault(error.problems)
            return UNUSED, 1
        stem = name_and_unit(name if layout.long else header, self._names)[0]
        if layout.long and not label:  # its name says what it is
            shown = header = name
        if channel == UNKNOWN:
            noun, others = ("name", ()) if layout.long else ("column", layout.header)
            where = noun, self._table.source
            channels.unknown.found.setdefault(self._names.in_full(stem, others), where)
        elif channel == UNUSED:
            self._notes.unused[shown] = None
        elif label or self._names.find(stem) is None:
            if bare(first := self._labels.setdefault(channel, shown)) != bare(shown):
                same = f"{first!r} and {shown!r} would be read as the same thing."
                self._fault([f"{same} Say what each is {RENAME.format(shown)}."])
                return UNUSED, 1
            if (meaning := meaning_of(f"{label or header} ({unit})")).is_channel:
                self._notes.columns[shown] = str(meaning)
        return channel, gain

    def _learn(self, block: Block) -> None:
        """What the cells of a column show of it, where its header says too little."""
        layout, roles, unused = self.layout, self.layout.roles, dict[int, bool]()

        def rank(k: int) -> tuple[bool, bool, bool]:
            names = [name for name in block.texts(k).distinct[:100] if name]
            channels = all(meaning_of(name).exact and not name.isdigit() for name in names)
            return (
                any(map(self._channels.knows, names)),
                not channels,
                bare(layout.header[k]) in ROLES,
            )

        if len(roles["name"]) > 1:
            best, *others = sorted(roles["name"], key=rank, reverse=True)
            roles["name"], roles["spare"] = [best], roles["spare"] + others
        for k in roles["period"][: not self.begun]:  # it may hold times of day, and not numbers
            if any(":" in cell for cell in block.texts(k).distinct):
                layout.times[0].columns.append(roles["period"].pop(0))
        for k in self._multipliers:
            if not all(re.fullmatch(r"(1([.,]0*)?)?", cell) for cell in block.texts(k).distinct):
                header = self._table.header[k]
                raise ReadingError(
                    f"Column {header!r} is not always 1, and the readings may or may not include "
                    f'it. If they do, give --column "{header}=ignore" (columns=). Otherwise '
                    "multiply them by it, and remove it."
                )
        for k in list(roles["spare"]):
            if cells := list(filter(None, block.texts(k).distinct)):
                roles["spare"].remove(k)
                if role := _role_shown(list(map(self._options.meant, cells[:1000])), layout):
                    roles[role].append(k)
                    layout.flags |= {k: layout.values} if role == "quality" else {}
                else:
                    unused[k] = kind_of(cells[-1]) == "date"
        if len(layout.times) == 1 and not self.begun:
            layout.split_times([k for k, dated in unused.items() if dated])
        timed = [k for times in layout.times for k in times.columns]
        for k in unused:  # what has no name and lies before the times is an index that was saved
            if k not in timed and (layout.header[k] or k > min(timed, default=0)):
                self._notes.unused[self._table.header[k] or f"number {k + 1}"] = None


def _role_shown(cells: Sequence[str], layout: Layout) -> str | None:
    long = layout.long
    if all(c in ABBREVIATIONS or (len(c) > 2 and c[0] != "-" and zone_named(c)) for c in cells):
        return "zone"
    if long and all(map(is_flag, cells)):
        return "quality"
    if long and all(map(unit_named, cells)) and cells != ["A"]:
        return "unit"
    # A column may only describe the meter: its transformer is T1, or its kind is solar.
    directed = {meaning_of(layout.header[k]).sign for k in layout.values} >= {1, -1}
    if directed or all(re.fullmatch(r"[Tt]\d", cell) for cell in cells):
        return None
    channels = long and all(not cell.isdigit() and meaning_of(cell).exact for cell in cells)
    return "channel" if channels and any(meaning_of(cell).is_channel for cell in cells) else None
