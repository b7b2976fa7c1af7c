"""Whether `gridinv.place` beats chance, and what the report of a year costs."""

import time
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from gridinv.benchmark.bench import Subject
from gridinv.benchmark.calibration.draws import LINE_ERRORS, pooled, seeds, with_line_errors
from gridinv.benchmark.tables import Row, Table, barred, measured
from gridinv.benchmark.trial import Errors, Trial
from gridinv.model.model import Model
from gridinv.physics.arrays import Reals
from gridinv.physics.sensors import Sensor
from gridinv.placement.search import plan
from gridinv.placement.sites import Site, open_sites
from gridinv.priors.tolerances import EXACT, Tolerances
from gridinv.simulation import make_scenario, possible_shifts, solve_batched
from gridinv.trained.parameters import Method

_ADDED, _RANDOM_CHOICES = 5, 20
_SNAPSHOTS, _STEP = 3200, 11  # a year, at every time of day
# The changes that every method follows.
_LOADS = {"none": "ordinary", "solar": "solar", "charging": "charging"}
_DRAWS, _EACH, _EACH_STEP = 8, 700, 49  # a year for each draw of line errors
_LINES_ALONE = {"ratio": 0.0, "voltmeter": 0.0, "meter": 0.0, "unbalance": 0.0}
_YEAR, _REPORT_SECONDS, _REPORT_MB = 35_040, 20, 5


def tables(subject: Subject) -> Iterator[Table]:
    yield against_chance(subject, "dipdnn")
    yield with_errors(subject, "dipdnn")
    yield report_cost(subject)


def against_chance(subject: Subject, method: Method) -> Table:
    """Train and estimate again with the sensors placed, and with each random choice."""
    grid, old, options = subject.grid, subject.sensors, subject.options
    rng = np.random.default_rng(options.test_seed)
    placed, choices = _placed(subject, EXACT), _random_choices(subject, rng)
    every = tuple(dict.fromkeys([*old, *placed, *(sensor for new in choices for sensor in new)]))
    count, seed, trials = options.size(_SNAPSHOTS), options.test_seed, {}
    for shift in (shift for shift in possible_shifts(grid) if shift in _LOADS):
        scenario = make_scenario(grid, count, seed=seed, step=_STEP, shift=shift)
        truth = solve_batched(grid, every, scenario)
        trials[_LOADS[shift]] = Trial(grid, every, truth, truth.exact)
    draws = rng.standard_normal((count, len(old) + _ADDED))

    def errors(new: Sequence[Sensor]) -> list[Errors]:
        own = [*old, *new]
        model = Subject.of(grid, own, "", options).model(method)
        each = [_score(model, own, trial, draws) for trial in trials.values()]
        return [*each, pooled(each)]

    found = zip(
        [*trials, "together"], errors([]), errors(placed), *map(errors, choices), strict=True
    )
    rows = [row for loads, now, ours, *theirs in found for row in _rows(loads, now, ours, theirs)]
    note = (
        f"Placed: {', '.join(sensor.name for sensor in placed)}. Each choice is {_ADDED} sensors, "
        f"of which a pair of P and Q is two. Half of the {len(choices)} random choices are of "
        "voltmeters alone, which is the harder baseline. The best is taken column by column. All "
        f"are trained with the method {method}, which costs less than ciirl. They estimate the "
        f"same {count:,} snapshots from gridinv's batched power flow, with the same draws of "
        "noise, so that none wins by luck."
    )
    return Table(f"Placing sensors: {subject.name}", rows, note)


def with_errors(subject: Subject, method: Method) -> Table:
    """The same where the lines are not as filed, and the plan and the models allow for that."""
    grid, old, options = subject.grid, subject.sensors, subject.options
    rng = np.random.default_rng(options.test_seed)
    placed, choices = _placed(subject, Tolerances(**_LINES_ALONE)), _random_choices(subject, rng)
    others = {
        "placed for an exact grid": _placed(subject, EXACT),
        "placed for wrong ratios and gains too": _placed(subject, Tolerances()),
    }
    every = tuple(dict.fromkeys(chain(old, placed, *others.values(), *choices)))
    count, trials = options.size(_EACH), []
    for seed in seeds(options, _DRAWS):
        true = with_line_errors(grid, seed)
        truth = solve_batched(true, every, make_scenario(grid, count, seed=seed, step=_EACH_STEP))
        noise = rng.standard_normal((count, len(old) + _ADDED))
        trials.append((Trial(true, every, truth, truth.exact), noise))

    def errors(new: Sequence[Sensor]) -> Errors:
        own = [*old, *new]
        model = Subject.of(grid, own, "", options).trained(method=method, tolerances=_LINES_ALONE)
        return pooled([_score(model, own, *trial) for trial in trials])

    rows = _rows("ordinary", errors([]), errors(placed), [errors(new) for new in choices])
    rows += [{**rows[0], "sensors": name, **errors(new).cells()} for name, new in others.items()]
    note = (
        f"Placed: {', '.join(sensor.name for sensor in placed)}. {LINE_ERRORS} The errors are "
        f"over {len(trials)} draws of {count:,} snapshots each. The plan and the models "
        "have the tolerances of the impedances alone, as nothing else is wrong, and no history. "
        "The rest is as on the exact grid."
    )
    return Table(f"Placing sensors, with ordinary line errors: {subject.name}", rows, note)


def _placed(subject: Subject, tolerances: Tolerances) -> list[Sensor]:
    stages = plan(subject.grid, subject.sensors, _ADDED, tolerances)
    return [sensor for stage in stages for sensor in stage.site]


def _random_choices(subject: Subject, rng: np.random.Generator) -> list[list[Sensor]]:
    sites = open_sites(subject.grid, subject.sensors)
    voltmeters = [site for site in sites if len(site) == 1]
    pools = [sites, voltmeters if len(voltmeters) >= _ADDED else sites]
    return [_draw(pools[k % 2], rng) for k in range(subject.options.size(_RANDOM_CHOICES))]


def _score(model: Model, sensors: Sequence[Sensor], exact: Trial, draws: Reals) -> Errors:
    """On readings with no noise, to which these standard normal draws are added."""
    noise = draws[:, : len(sensors)] * [sensor.std_dev / sensor.scale for sensor in sensors]
    return exact.score(model.estimate(exact.readings[list(model.sensors)] + noise))


def _rows(loads: str, now: Errors, ours: Errors, theirs: Sequence[Errors]) -> list[Row]:
    best, median = Errors(*np.min(theirs, axis=0)), Errors(*np.median(theirs, axis=0))
    bars = {
        "magnitude, % over best": barred(100 * (ours.vm_pu / best.vm_pu - 1), most=0),
        "phasor, % over best": barred(
            100 * (_phasor(ours) / min(map(_phasor, theirs)) - 1), most=0
        ),
    }
    return [
        {"loads": loads, "sensors": "present", **now.cells()},
        {"loads": loads, "sensors": "median random choice", **median.cells()},
        {"loads": loads, "sensors": "best random choice", **best.cells()},
        {"loads": loads, "sensors": "placed", **ours.cells(), **bars},
    ]


def _draw(sites: Sequence[Site], rng: np.random.Generator) -> list[Sensor]:
    new: list[Sensor] = []
    for k in rng.permutation(len(sites)):
        new += sites[k] if len(new) + len(sites[k]) <= _ADDED else ()
    return new


def _phasor(errors: Errors) -> float:
    return float(np.hypot(errors.vm_pu, np.radians(errors.va_degree)))


def report_cost(subject: Subject) -> Table:
    from gridinv.report import write_report  # matplotlib, which the other parts do without

    result = subject.model().estimate(subject.bulk(subject.options.size(_YEAR), "all").readings)
    with TemporaryDirectory() as folder:
        path, start = Path(folder, "report.html"), time.perf_counter()
        write_report(result, path)
        seconds, size = time.perf_counter() - start, path.stat().st_size / 1e6
    rows = [
        measured("seconds", barred(seconds, most=_REPORT_SECONDS)),
        measured("MB", barred(size, most=_REPORT_MB)),
    ]
    note = "Under every change at once. The time includes the flows, but not the estimate."
    return Table(f"The report of {len(result):,} snapshots: {subject.name}", rows, note)
