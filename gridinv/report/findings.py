"""What a result shows of the switches, the meters and its own reliability."""

import numpy as np
import pandas as pd

from gridinv.errors import listing
from gridinv.model.result import Result
from gridinv.readings.times import time_order
from gridinv.report.drawing import moment
from gridinv.report.durations import Clock, periods, span
from gridinv.report.wording import MOST_ROWS, Finding, Table, counted, figure, percent, share
from gridinv.results.equipment import unsettled
from gridinv.results.suspects import Suspects
from gridinv.summary import briefly, reasons

_SURE = 0.95
_MOST_CORRECTIONS = 50
_MOST_BUSES = 4


def corrections(result: Result) -> list[Finding]:
    """What the model's history showed to be wrong, if anything."""
    chances: dict[str, float] = {}
    for one in result.estimate.params.calibration.corrections:
        chances.setdefault(one.finding, one.probability)
    if not chances:
        return []
    sure = sum(chance >= _SURE for chance in chances.values())
    headline = (
        f"The history showed {counted(len(chances), 'likely error')} in the grid file or the "
        f"meters, {sure:,} with a probability of at least {_SURE:.0%}."
    )
    remark = "The estimates allow for these already. Your own records still need the changes."
    rows = [(percent(chance), words) for words, chance in chances.items()]
    header = ["Probability", "Finding"]
    table = Table("Worst first", header, rows, len(rows), _MOST_CORRECTIONS)
    return [Finding("Corrections", headline, sure > 0, remark, [table])]


def outages(result: Result) -> Finding:
    table, title = result.outages, "Outages"
    if table.empty:
        return Finding(title, "None seen.", False)
    largest = table.iloc[np.argsort(-table.load_mw.abs().to_numpy(), kind="stable")]
    rows = [
        (
            moment(one.start),
            "not restored" if pd.isna(one.end) else moment(one.end),
            briefly(one.devices),
            percent(one.probability),
            listing(one.buses, _MOST_BUSES),
            figure(one.load_mw),
        )
        for one in largest[:MOST_ROWS].itertuples()
    ]
    worst, lasting = largest.iloc[0], " Supply was still off at the end."
    what = " of generation" if worst.load_mw < 0 else ""
    chance = "" if worst.probability >= _SURE else f" (probability {percent(worst.probability)})"
    headline = (
        f"{counted(len(table), 'outage')}. {'The largest' if len(table) > 1 else 'It'} cut off "
        f"{counted(len(worst.buses), 'bus', 'buses')} and {figure(abs(worst.load_mw))} MW{what} "
        f"from {moment(worst.start)}{chance}.{lasting * bool(table.end.isna().any())}"
    )
    remark = (
        "The load is that of the last snapshot before. Where several devices would explain the "
        "readings, all are named. Each step of a restoration has its own row."
    )
    header = ["From", "Until", "Cause", "Probability", "Buses", "Load, MW"]
    return Finding(
        title, headline, True, remark, [Table("Largest first", header, rows, len(table))]
    )


def switching(result: Result) -> Finding:
    title, method = "Switching", result.estimate.params.method
    if not result.grid.switches and not result.grid.controls:
        return Finding(title, "The grid has no switches, taps or capacitors.", False)
    changes = result.changes
    doubt = ""
    if vague := unsettled(result.equipment):
        doubt = f" The moves of {listing(vague)} are too uncertain to count."
    if method != "ciirl" and changes.empty:
        remark = "The method that was chosen can miss small moves that nobody reported."
        return Finding(title, "None seen." + doubt, False, remark)
    switches, controls = changes[changes.kind == "switch"], changes[changes.kind != "switch"]
    events = switches.groupby("time", sort=False)
    rows = [
        (moment(time), ", ".join(own.name + " " + own.after), percent(own.probability.min()))
        for (time, own), _ in zip(events, range(MOST_ROWS), strict=False)
    ]
    shares = result.domain.value_counts()
    domains = [(briefly(name), f"{n:,}", share(n, len(result))) for name, n in shares.items() if n]
    moves = [
        (name, kind, f"{len(own):,}", moment(own.time.iloc[0]), own.before.iloc[0], last)
        for (kind, name), own in sorted(
            controls.groupby(["kind", "name"]), key=lambda g: -len(g[1])
        )
        for last in own.after.iloc[-1:]
    ]
    kinds = [
        counted(int((controls.kind == kind).sum()), f"{kind} move")
        for kind, present in (("tap", result.grid.taps), ("capacitor", result.grid.capacitors))
        if present
    ]
    return Finding(
        title,
        ", ".join([counted(events.ngroups, "switching event"), *kinds]) + "." + doubt,
        events.ngroups > 0,
        "A move counts from the first snapshot that is sure of it, from the normal positions on.",
        [
            Table("Events", ["Time", "Switches", "Probability"], rows, events.ngroups),
            Table("Switching states", ["State", "Snapshots", "Share"], domains, len(domains)),
            Table(
                "Taps and capacitors",
                ["Name", "Kind", "Moves", "First move", "Normal position", "Last position"],
                moves,
                len(moves),
            ),
        ],
    )


def meters(result: Result) -> Finding:
    params, rejected, suspects = result.estimate.params, result.rejected, Suspects()
    suspects.add(result.estimate, time_order(result.time))
    names = [params.sensors[k].name for k in params.recorded_as[0]]
    read = dict(zip(names, (~np.isnan(result.estimate.readings)).sum(0), strict=True))
    counts, rows = rejected.sensor[rejected.sensor.isin(suspects.names)].value_counts(), []
    for name, count in counts.iloc[:MOST_ROWS].items():
        own = rejected[rejected.sensor == name]
        off, time = (own.value - own.expected).dropna(), pd.Index(own.time)
        how = own.reason.mode()[0], f"{off.median():+.3g}" if len(off) else ""
        when = map(moment, time[time_order(time)][[0, -1]])
        rows.append((name, f"{count:,}", share(count, read[name]), *how, *when))
    headline = "None." if len(rejected) else "None: no reading was rejected."
    if len(counts):
        headline = (
            f"{counted(len(counts), 'meter')}, with {counted(counts.sum(), 'rejected reading')}. "
            f"The worst is {counts.index[0]}."
        )
    if others := len(rejected) - counts.sum():
        headline += (
            f" Chance explains the rejection of {others:,}{' more' * bool(len(counts))} of the "
            f"{counted(sum(read.values()), 'reading')}."
        )
    header = ["Meter", "Rejected", "Share", "Usual reason", "Off by", "First", "Last"]
    return Finding(
        "Suspect meters",
        headline,
        bool(rows),
        "Errors are in each meter's own unit." if rows else "",
        [Table("Rejected readings", header, rows, len(counts))],
    )


def doubts(result: Result, clock: Clock) -> Finding:
    title, counts = "Suspect periods", result.status.value_counts()
    runs = [
        (status, rows)
        for status in ("suspect", "failed")
        for rows in periods(result, (result.status == status).to_numpy())
    ]
    if not runs:
        return Finding(title, "Every estimate fits its readings.", False)
    longest = sorted(runs, key=lambda run: -len(run[1]))[:MOST_ROWS]
    rows = [
        (*span(result, own), status, result.reason.iloc[own].mode()[0]) for status, own in longest
    ]
    causes = [
        (why, status, f"{n:,}", share(n, len(result)))
        for (status, why), n in reasons(result).most_common()
    ]
    doubted = result.status.isin(("suspect", "failed")).to_numpy()
    return Finding(
        title,
        f"{counts['suspect']:,} suspect and {counts['failed']:,} failed of "
        f"{counted(len(result), 'snapshot')}, in {counted(len(runs), 'period')}: "
        f"{clock.during(doubted)} in all.",
        True,
        "The values of a suspect snapshot are a best effort. A failed snapshot has no estimate, "
        "and counts towards none of the totals.",
        [
            Table("Reasons", ["Reason", "Status", "Snapshots", "Share"], causes, len(causes)),
            Table(
                "Longest periods",
                ["From", "To", "Snapshots", "Status", "Usual reason"],
                rows,
                len(runs),
            ),
        ],
    )
