"""The summary of a run, for an engineer to read."""

from collections import Counter, defaultdict
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from gridinv.cli.text import WIDTH, Row, counted, describe, few, place, when
from gridinv.errors import listing
from gridinv.model.model import Model
from gridinv.model.result import Result
from gridinv.results.voltages import unbalance_std_percent
from gridinv.summary import Extreme, RunSummary, briefly

if TYPE_CHECKING:
    from gridinv.cli.feeder import Day

_MOST_LINES = 8  # under one heading
_MOST_REPEATED = 3  # of the lines that training has shown
_MOST_MOVES = 2  # of one tap or capacitor, before they are summed up in one line
_MOST_BUSES = 200  # that are still a screenful
_UNBALANCED = 2.0  # percent: the usual limit. Below it, an error bar is not worth its time
_MEANINGS = {
    "corrected": "and trusted",
    "suspect": "with values that are a best effort",
    "failed": "with no values",
}


def summary(
    model: Model, totals: RunSummary, source: str, error: str = "", told: bool = False
) -> list[Row]:
    """`source` says where the readings came from, and `error` how far off the estimates are.

    `told` says that `gridinv train` has shown the model's corrections and notes.
    """
    notes = [*totals.notes, *model.notes]
    if told and len(model.notes) > 1:
        again = f"The model has {len(model.notes)} notes, which `gridinv train` and --report show."
        notes = [*totals.notes, again]
    states = [
        f"{briefly(name)}: {counted(n, 'snapshot')}" for name, n in totals.domains.most_common()
    ]
    unseen = f"none seen; {model.method} misses small unreported moves that ciirl finds"
    changes = _changes(totals.changes)
    if totals.unsettled:
        changes += (
            f"\nmoves of {listing(sorted(totals.unsettled))} are too uncertain to list; "
            "--equipment FILE has the likeliest positions"
        )
    changes = changes.strip() or ("none seen" if model.method == "ciirl" else unseen)
    rate = f"{totals.seconds:.2f} s, {_duration(totals.seconds / totals.snapshots)} a snapshot"
    return [
        ("Grid", f"{describe(model.grid, len(model.sensors))}; method {model.method}"),
        ("Readings", f"{counted(totals.snapshots, 'snapshot')}, {source}"),
        ("Lowest", _voltage(totals.lowest)),
        ("Highest", _voltage(totals.highest)),
        ("Unbalance", _unbalance(totals.unbalance)),
        ("Status", statuses(totals.statuses, totals.reasons)),
        ("Outages", _outages(totals.outages)),
        ("Switching", few(states, _MOST_LINES) if set(totals.domains) - {"normal"} else ""),
        ("Changes", changes),
        ("Rejected", _rejected(totals.rejected, set(totals.suspects.names)) or "none"),
        ("Corrections", correction_lines(model, _MOST_REPEATED if told else 2 * _MOST_LINES)),
        ("Error", error),
        ("Speed", f"{rate} on {model.device}, with set-up and without files"),
        ("Notes", few(notes, 2 * _MOST_LINES)),
    ]


def correction_lines(model: Model, most: int = 2 * _MOST_LINES) -> str:
    found = model.corrections.drop_duplicates("finding")
    lines = (
        f"{chance:4.0%}  {words}" for chance, words in found[["probability", "finding"]].values
    )
    return few(lines, most, "; `gridinv train --corrections FILE` lists them all")


def statuses(counts: Counter[str], reasons: Counter[tuple[str, str]] | None = None) -> str:
    """`reasons` is as in `RunSummary`."""
    lines = [", ".join(f"{n:,} {name}" for name, n in counts.items() if n)]
    for status, meaning in _MEANINGS.items():
        why = [
            f"{why} ({n:,})"
            for (own, why), n in (reasons or Counter()).most_common()
            if own == status
        ]
        if counts[status]:
            lines.append(f"{status}, {meaning}{': ' * bool(why)}{'; '.join(why)}")
    return "\n".join(lines)


def _outages(outages: pd.DataFrame) -> str:
    """In the order of time. Of many, those that cut the most load."""
    largest = outages.iloc[np.argsort(-outages["load_mw"].abs().to_numpy(), kind="stable")]
    lines = [
        f"{when(start)} {'onwards' if pd.isna(end) else f'to {when(end)}'}  {briefly(devices)} "
        f"({chance:.0%}): {counted(len(buses), 'bus', 'buses')} and {abs(load):.3g} MW"
        f"{' of generation' * bool(load < 0)} cut off"
        for start, end, devices, chance, buses, load in largest[:_MOST_LINES].sort_index().values
    ]
    rest = len(outages) - len(lines)
    return "\n".join(lines + [f"and {rest:,} smaller ones"] * bool(rest))


class Errors:
    """Compares each block of estimates with the truth, and keeps the last."""

    def __init__(self, day: "Day") -> None:
        self._day, self._done = day, 0
        self._squares, self._count, self._worst = np.zeros(2), 0, 0.0
        self.last: Result | None = None

    def __call__(self, result: Result) -> None:
        rows = slice(self._done, self._done + len(result))
        vm = result.vm_pu.to_numpy() - self._day.vm_pu[rows]
        va = (result.va_degree.to_numpy() - self._day.va_degree[rows] + 180) % 360 - 180
        both = ~np.isnan(vm)
        self._squares += [np.square(vm[both]).sum(), np.square(va[both]).sum()]
        self._count += int(both.sum())
        self._worst = np.abs(vm[both]).max(initial=self._worst)
        self._done, self.last = rows.stop, result

    def __str__(self) -> str:
        if not self._count:
            return ""
        vm, va = np.sqrt(self._squares / self._count)
        return (
            f"{vm:.5f} pu and {va:.3f} degrees against the truth (root mean square); "
            f"{self._worst:.4f} pu at worst"
        )


def last_voltages(result: Result) -> str:
    """The magnitude at every bus in the last snapshot, in columns. "" for a large grid."""
    last = result.vm_pu.iloc[-1]
    phased = last.index.nlevels > 1
    table = last.unstack().reindex(last.index.unique(0)) if phased else last.to_frame()
    if len(table) > _MOST_BUSES:
        return ""
    names = table.index.astype(str)
    cells = [
        name.rjust(names.str.len().max())
        + "".join("      -" if np.isnan(v) else f" {v:6.4f}" for v in values)
        for name, values in zip(names, table.to_numpy(), strict=True)
    ]
    height = -(-len(cells) // max((WIDTH + 3) // (len(cells[0]) + 3), 1))
    phases = f" of phases {', '.join(table.columns)}" if phased else ""
    title = f"Each bus and its voltage{phases} in pu, at {when(last.name)}:"
    return "\n".join([title, *(" | ".join(cells[k::height]) for k in range(height)), ""])


def _voltage(extreme: Extreme | None) -> str:
    if extreme is None:
        return ""
    spread = extreme.snapshot.vm_std_pu[extreme.node].iloc[0]
    return f"{extreme.value:.4f} pu at {_where(extreme)}; standard deviation {spread:.4f}"


def _unbalance(extreme: Extreme | None) -> str:
    if extreme is None:
        return ""
    words = f"at worst {extreme.value:.2f}% at {_where(extreme)}"
    if extreme.value > _UNBALANCED:
        spread = unbalance_std_percent(extreme.snapshot.estimate, extreme.node)
        words += f"; standard deviation {spread:.2f}"
    return words


def _where(extreme: Extreme) -> str:
    doubt = " (a suspect snapshot)" if extreme.status == "suspect" else ""
    return f"{place(extreme.node)}, {when(extreme.time)}{doubt}"


def _duration(seconds: float) -> str:
    return f"{seconds * 1e3:,.1f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.0f} µs"


def _changes(changes: pd.DataFrame) -> str:
    """A line for each time with a move, and one for each control that moves often."""
    moves = changes.groupby(["kind", "name"])["name"].transform("size")
    busy = (changes["kind"] != "switch") & (moves > _MOST_MOVES)
    by_time = defaultdict(list)
    for _, time, kind, name, before, after, _ in changes[~busy].itertuples():
        move = f"{kind} {name} from {before} to {after}"
        if kind == "switch":
            move = f"switch {name} {'closed' if after == 'closed' else 'opened'}"
        by_time[time].append(move)
    more = "; --changes FILE lists them all"
    single = (f"{when(time)}  {listing(words)}" for time, words in by_time.items())
    often = (
        f"{kind} {name} moved {len(own):,} times from {when(own['time'].iloc[0])} on, "
        f"between {own[['before', 'after']].min(axis=None)} and "
        f"{own[['before', 'after']].max(axis=None)}, and ended at {own['after'].iloc[-1]}"
        for (kind, name), own in changes[busy].groupby(["kind", "name"])
    )
    return "\n".join(filter(None, [few(lines, _MOST_LINES, more) for lines in (single, often)]))


def _rejected(counts: Counter[tuple[str, str]], suspects: set[str]) -> str:
    """A line for each suspect sensor, and one for all the others."""
    reasons: dict[str, Counter[str]] = defaultdict(Counter)
    for (sensor, reason), number in counts.items():
        reasons[sensor][reason] = number
    lines = (
        f"{sensor}: "
        + ", ".join(f"{why} ({counted(n, 'reading')})" for why, n in own.most_common())
        for sensor, own in sorted(reasons.items(), key=lambda item: -item[1].total())
        if sensor in suspects
    )
    text = few(lines, _MOST_LINES, " sensors; --rejected FILE lists every reading")
    if others := [sensor for sensor in reasons if sensor not in suspects]:
        number = sum(reasons[sensor].total() for sensor in others)
        text += (
            f"\nno more than chance explains: {counted(number, 'reading')} of {listing(others, 4)}"
        )
    return text.strip()
