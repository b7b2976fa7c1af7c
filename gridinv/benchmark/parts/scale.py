"""How time, memory and accuracy change with the size of the grid."""

from collections.abc import Iterator

from gridinv.benchmark.bench import BATCHED, Subject
from gridinv.benchmark.layouts import multiplied
from gridinv.benchmark.tables import Barred, Row, Table
from gridinv.benchmark.timing import peak_gigabytes, time_estimate

_COPIES, _QUICK_COPIES = 10, 2
_TIMED_SNAPSHOTS, _REPEATS = 5000, 3


def tables(subject: Subject) -> Iterator[Table]:
    options = subject.options
    copies = _QUICK_COPIES if options.quick else _COPIES
    if subject.method not in subject.training_s:  # a saved model's training time is not known
        subject = Subject.of(subject.grid, subject.sensors, subject.label, options)
    large = Subject.of(*multiplied(subject.grid, subject.sensors, copies), subject.label, options)
    small_row, large_row = (_figures(each) for each in (subject, large))
    ratios = {
        name: Barred(large_row[name] / small_row[name], most=1.5 * copies)
        for name in ("training, s", "µs a snapshot")
    }
    judged = {name: Barred(large_row[name], most=1.3) for name in ("× magnitude", "× angle")}
    judged["peak memory, GB"] = Barred(peak_gigabytes(), most=8)
    rows: list[Row] = [
        {"feeder": subject.grid.name, **small_row},
        {"feeder": large.grid.name, **large_row, **judged},
        {"feeder": "the large over the small", **ratios},
    ]
    note = (
        f"The copies share one source bus, and their truth is from {BATCHED}. × is the error over "
        "that of informed WLS. The memory is the peak of the whole benchmark so far."
    )
    yield Table(f"A larger feeder: {subject.name}", rows, note)


def _figures(subject: Subject) -> dict[str, float]:
    model, trial = subject.model(), subject.trial()
    ratio = trial.score(model.estimate(trial.readings)).over(trial.informed)
    readings = subject.bulk(subject.options.size(_TIMED_SNAPSHOTS)).readings
    return {
        "nodes": len(subject.grid.shown),
        "readings": len(subject.sensors),
        "states": len(model.domains),
        "training, s": subject.training_s[subject.method],
        "µs a snapshot": 1e6 * time_estimate(model, readings, _REPEATS).median / len(readings),
        "× magnitude": ratio.vm_pu,
        "× angle": ratio.va_degree,
    }
