"""What a summary needs of a run, gathered block by block."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from gridinv.inference.statuses import FAILED, STATUSES
from gridinv.model.result import Result
from gridinv.readings.times import time_order
from gridinv.results import equipment
from gridinv.results.outages import COLUMNS
from gridinv.results.suspects import Suspects


class Extreme(NamedTuple):
    """A value with its node, which is a bus or a (bus, phase), its time and that time's status.

    Attributes:
        snapshot: The result of that time alone, for the value's error bar.
        surely: The value, taken two standard deviations towards the middle.
    """

    value: float
    node: Any
    time: Any
    status: str
    snapshot: Result
    surely: float


@dataclass
class RunSummary:
    """The totals of some results. It grows with the changes, and not with the snapshots.

    Attributes:
        statuses, domains: The number of snapshots with each.
        reasons: The number for each (status, reason), of those that are not `ok`.
        lowest, highest: Of the voltage in pu. None if every snapshot failed.
        unbalance: The worst, in percent. None for a balanced grid.
        rejected: The number of readings for each (sensor, reason).
        suspects: Tells which sensors had more of them than chance explains.
        unsettled: The controls whose moves are too uncertain to be among the `changes`.
        seconds: Spent on estimating, without reading and writing files.
    """

    snapshots: int = 0
    statuses: Counter[str] = field(default_factory=lambda: Counter(dict.fromkeys(STATUSES, 0)))
    domains: Counter[str] = field(default_factory=Counter)
    reasons: Counter[tuple[str, str]] = field(default_factory=Counter)
    lowest: Extreme | None = None
    highest: Extreme | None = None
    unbalance: Extreme | None = None
    rejected: Counter[tuple[str, str]] = field(default_factory=Counter)
    suspects: Suspects = field(default_factory=Suspects)
    unsettled: set[str] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)
    seconds: float = 0.0
    _moves: list[tuple[Any, pd.DataFrame]] = field(default_factory=list, repr=False)
    _outages: list[tuple[Any, pd.DataFrame]] = field(default_factory=list, repr=False)
    _normal: dict[tuple[str, str], Any] = field(default_factory=dict, repr=False)

    def add(self, result: Result) -> None:
        """Count the next block. Its notes are left to the caller."""
        self.snapshots += len(result)
        self.statuses.update(result.status.value_counts().to_dict())
        self.domains += Counter(result.domain.value_counts().to_dict())
        self.reasons += reasons(result)
        self.lowest = _beyond(self.lowest, result.vm_pu, result, -1, result.vm_std_pu)
        self.highest = _beyond(self.highest, result.vm_pu, result, 1, result.vm_std_pu)
        if isinstance(result.grid.labels, pd.MultiIndex):
            self.unbalance = _beyond(self.unbalance, result.unbalance_percent, result, 1)
        self.rejected.update(result.rejected.value_counts(["sensor", "reason"]).to_dict())
        self.suspects.add(result.estimate, time_order(result.time))
        self._add_moves(result)
        self.unsettled.update(equipment.unsettled(result.equipment))
        if len(solved := result.time[result.estimate.status != FAILED]):
            self._outages.append((solved[time_order(solved)][0], result.outages))

    @property
    def changes(self) -> pd.DataFrame:
        """As `Result.changes`, over all the blocks."""
        blocks = [table for _, table in self._moves]
        starts = pd.Index([start for start, _ in self._moves])
        ordered = [blocks[k] for k in np.arange(len(blocks))[time_order(starts)]]
        table = pd.concat([t for t in ordered if len(t)] or blocks[:1], ignore_index=True)
        last, before = dict(self._normal), []
        for kind, name, after in zip(table["kind"], table["name"], table["after"], strict=True):
            before.append(last[kind, name])
            last[kind, name] = after
        table["before"] = pd.Series(before, dtype=table["after"].dtype)
        return table[table["before"] != table["after"]].reset_index(drop=True)

    @property
    def outages(self) -> pd.DataFrame:
        """As `Result.outages`, over all the blocks. One that spans several is one row."""
        starts = pd.Index([start for start, _ in self._outages])
        rows: list[dict[Any, Any]] = []
        for k in np.arange(len(starts))[time_order(starts)]:
            start, table = self._outages[k]
            own = table.to_dict("records")
            if rows and pd.isna(rows[-1]["end"]):
                rows[-1]["end"] = start
                if own and (own[0]["start"], own[0]["buses"]) == (start, rows[-1]["buses"]):
                    rest = own.pop(0)
                    chance = max(rest["probability"], rows[-1]["probability"])
                    rows[-1] |= {"end": rest["end"], "probability": chance}
            rows += own
        return pd.DataFrame(rows, columns=COLUMNS)

    def _add_moves(self, result: Result) -> None:
        """Keep a block's moves and its first sure positions, which may or may not be moves.

        A first position differs from the normal one or else from its negation, so it is found
        by looking for changes from both.
        """
        time, usual = result.time, result.equipment
        others = [replace(e, normal=(e.normal == 0).astype(e.normal.dtype)) for e in usual]
        order = np.arange(len(time))[time_order(time)]
        table = equipment.changes(result.estimate, [*usual, *others], time, order)
        self._moves.append((time[order[0]], table.drop_duplicates()))
        for one in usual:
            words = np.where(one.normal, "closed", "open") if one.kind == "switch" else one.normal
            keys = [(one.kind, name) for name in one.names]
            self._normal.update(zip(keys, words.tolist(), strict=True))


def reasons(result: Result) -> Counter[tuple[str, str]]:
    """The number of snapshots for each (status, reason), of those that are not `ok`."""
    doubted = result.status != "ok"
    return Counter(zip(result.status[doubted], result.reason[doubted], strict=True))


def briefly(state: str) -> str:
    """A state's name, with only the simplest of the others that would explain the readings."""
    names = state.split(" or ")
    fewest = min(name.count(", ") for name in names)
    kept = [name for name in names if name.count(", ") == fewest]
    rest = len(names) - len(kept)
    return " or ".join(kept + [f"{rest:,} with more changes"] * bool(rest))


def _beyond(
    record: Extreme | None,
    table: pd.DataFrame,
    result: Result,
    sign: int,
    std: pd.DataFrame | None = None,
) -> Extreme | None:
    """The value that is known to be greatest or, with a sign of −1, least: a record or a table's.

    One that is extreme only within its error bar does not count as such.
    """
    values = table.to_numpy() if std is None else table.to_numpy() - 2 * sign * std.to_numpy()
    by_row = (np.fmax if sign > 0 else np.fmin).reduce(values, axis=1, initial=np.nan)
    if np.isnan(by_row).all():
        return record
    row = int(np.nanargmax(sign * by_row))
    if record is not None and sign * record.surely >= sign * by_row[row]:
        return record
    column = int(np.nanargmax(sign * values[row]))
    value, node = float(table.iloc[row, column]), table.columns.tolist()[column]
    alone = Result(result.estimate.take(np.array([row])), result.time[[row]])
    return Extreme(value, node, table.index[row], result.status.iloc[row], alone, by_row[row])


class RejectedLog:
    """Gathers each block's rejected readings."""

    def __init__(self) -> None:
        self._tables: list[pd.DataFrame] = []

    def __call__(self, result: Result) -> None:
        if len(result.rejected) or not self._tables:
            self._tables.append(result.rejected)

    @property
    def table(self) -> pd.DataFrame:
        """As `Result.rejected`, over all the blocks."""
        return pd.concat([t for t in self._tables if len(t)] or self._tables, ignore_index=True)
