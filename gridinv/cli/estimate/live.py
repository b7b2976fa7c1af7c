"""Answering each snapshot of standard input as it comes."""

import io
import sys
from collections import Counter
from functools import partial
from pathlib import Path
from typing import IO

from gridinv.cli.estimate.request import Request
from gridinv.cli.estimate.summary import statuses
from gridinv.cli.text import say, show
from gridinv.errors import listing
from gridinv.inference.statuses import STATUSES
from gridinv.io.live import Lines
from gridinv.io.results import DECIMALS, RowFormatter
from gridinv.model.model import Model
from gridinv.readings.timing.gather import Gatherer
from gridinv.readings.timing.options import Timing


def answer_rows(model: Model, output: IO[str], request: Request) -> None:
    """Write and flush each snapshot's estimates. Rejected readings go to standard error."""
    note, spell = partial(say, err=True), RowFormatter(model.grid.labels)
    counts = Counter(dict.fromkeys(STATUSES, 0))
    reasons: Counter[tuple[str, str]] = Counter()
    sensors, header, memory = model.params.sensors, spell.header, request.memory
    profiles = request.forecast(model.grid)
    tracker = model.tracker(memory if memory and Path(memory).exists() else None, profiles=profiles)
    model.estimate_one(model.params.stats.typical / model._scale)  # so the first row need not wait
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="replace")  # a garbled byte costs one cell, not the stream
    lines = Lines(
        sys.stdin,
        sensors,
        grid=model.grid,
        decimal=request.decimal,
        skip_unknown=request.skip_unknown,
        note=note,
    )
    gather = Gatherer(sensors, Timing.of(request.every, request.timezone), request.dayfirst, note)
    for time, now, values, given, stamps in gather(lines, lambda: lines.long):
        one = tracker.advance(now, values, given, stamps, time=gather.date_of(now))
        if memory:  # before the answer, so that a restart knows all that has been answered
            tracker.save(memory)
        output.write(
            header + spell(time, [getattr(one, k) for k in DECIMALS], one.status, one.domain)
        )
        output.flush()
        header = ""
        counts[one.status] += 1
        reasons[one.status, one.reason] += 1
        if one.rejected:
            names = (name + " (frozen)" * (name in one.frozen) for name in one.rejected)
            note(f"{time}: rejected {listing(names, len(sensors))}.")
    output.write(header)
    notes = [*(profiles.notes if profiles else ()), *model.notes]
    show([("Status", statuses(counts, reasons)), ("Notes", "\n".join(notes))], err=True)
