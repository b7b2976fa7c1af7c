"""Answering each snapshot of standard input as it comes."""

import sys
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import IO

from gridinv.cli.estimate.request import Request
from gridinv.cli.estimate.summary import statuses
from gridinv.cli.text import say, show
from gridinv.errors import listing
from gridinv.inference.statuses import STATUSES
from gridinv.io.live import of_stream
from gridinv.io.results import DECIMALS, RowFormatter
from gridinv.model.model import Model
from gridinv.readings.channels import Channels
from gridinv.readings.intake import Intake
from gridinv.readings.options import ReadOptions
from gridinv.readings.timing.gather import Gatherer


def answer_rows(model: Model, output: IO[str], request: Request) -> None:
    """Write and flush each snapshot's estimates. Rejected readings go to standard error."""
    note, spell = partial(say, err=True), RowFormatter(model.grid.labels)
    counts = Counter(dict.fromkeys(STATUSES, 0))
    reasons: Counter[tuple[str, str]] = Counter()
    sensors, header, memory = model.params.sensors, spell.header, request.memory
    profiles = request.forecast(model.grid)
    tracker = model.tracker(memory if memory and Path(memory).exists() else None, profiles=profiles)
    model.estimate_one(model.params.stats.typical / model._scale)  # so the first row need not wait
    options = ReadOptions.of(**request.reading)

    def fault(problems: Sequence[str]) -> None:
        note("\n".join(problems))

    intake = Intake(
        of_stream(sys.stdin.buffer, options, fault), Channels(sensors, model.grid), options, fault
    )
    for time, now, values, given, stamps in Gatherer(intake, note):
        one = tracker.advance(
            now, values, given, stamps, time=time if intake.axis.dated and now else None
        )
        if memory:  # before the answer, so that a restart knows all that has been answered
            tracker.save(memory)
        output.write(
            header + spell(str(time), [getattr(one, k) for k in DECIMALS], one.status, one.domain)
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
