"""Real recordings, which have no truth: blank voltmeters, and compare with what they recorded."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from gridinv.benchmark.bench import Bench, Subject
from gridinv.benchmark.calibration import residuals
from gridinv.benchmark.calibration.protocol import Protocol, site_of
from gridinv.benchmark.parts.process import Cost, run_gridinv
from gridinv.benchmark.tables import Barred, Row, Skipped, Table, barred, measured
from gridinv.benchmark.trial import percent
from gridinv.calibration.findings import SURE
from gridinv.errors import listing
from gridinv.io.readings import read_readings
from gridinv.model.model import Model, load_model
from gridinv.physics.arrays import Reals
from gridinv.physics.sensors import Locator
from gridinv.validation.blanking import blanked, pooled

_OVER_RIDGE, _SITE_PU, _COVERED, _UNTRUSTED = 1.0, 0.0015, 90, 3
_MOST_COVERED = 98
_TRAINING_S, _TRAINING_GB = 180, 3
_WRONG_RATIO = 0.02
_ABSENT_PU = 0.5  # a voltmeter that reads less is not there


def subjects(bench: Bench) -> list[Subject]:
    if (protocol := bench.options.recordings) is None:
        raise Skipped("it needs a folder of real recordings. Give --recordings FOLDER.")
    return [bench.open(str(protocol.grid), str(protocol.sensors))]


def tables(subject: Subject) -> Iterator[Table]:
    assert subject.options.recordings is not None
    test = _Test(subject, subject.options.recordings)
    model, cost = test.train()
    row = cost.row("`gridinv train` with the history", _TRAINING_S, _TRAINING_GB)
    yield Table(f"Recordings, training: {test.name}", [row], test.protocol.credit)
    yield test.accuracy(model)
    yield test.findings(model)
    yield test.never_metered()
    yield test.ablation(model)


class _Test:
    def __init__(self, subject: Subject, protocol: Protocol) -> None:
        self.subject, self.protocol, self.name = subject, protocol, subject.grid.name
        self._sites = protocol.voltmeters(subject.sensors)
        self._groups = [self._channels(group) for group in protocol.groups]

    def _channels(self, sites: Sequence[str]) -> list[str]:
        return [sensor.name for site in sites for sensor in self._sites[site]]

    def _read(self, paths: Sequence[Path]) -> pd.DataFrame:
        read = read_readings(paths, self.subject.sensors, grid=self.subject.grid, skip_unknown=True)
        return read.frame.sort_index()

    @cached_property
    def _history(self) -> pd.DataFrame:
        return self._read(self.protocol.history)

    @cached_property
    def _readings(self) -> pd.DataFrame:
        return self._read(self.protocol.test)

    def train(self) -> tuple[Model, Cost]:
        """By the command, from the files as they are."""
        protocol, device = self.protocol, str(self.subject.options.device)
        with TemporaryDirectory() as folder:
            path = Path(folder, "model.safetensors")
            given = [
                ("--case", protocol.grid.resolve()),
                ("--sensors", protocol.sensors.resolve()),
                *(("--history", own.resolve()) for own in protocol.history),
                ("--seed", self.subject.options.seed),
                ("--device", device),
                ("-o", path),
            ]
            words = (str(word) for option in given for word in option)
            cost = run_gridinv(Path(folder), "train", "--skip-unknown", *words)
            return load_model(path, device=device), cost

    def accuracy(self, model: Model) -> Table:
        channels = blanked(model, self._readings, self._groups, self._history)
        misses, total = self._site_misses(model, self.protocol.groups), pooled(channels)
        rows = [
            {
                "site": site,
                **_cells(pooled(channels.loc[self._channels([site])])),
                "mean voltage, 1e-4 pu": Barred(_rms(miss), most=1e4 * _SITE_PU),
            }
            for site, miss in misses.items()
        ]
        rows.append(
            {
                "site": "all",
                **_cells(total, _OVER_RIDGE, _COVERED, _UNTRUSTED),
                "mean voltage, 1e-4 pu": Barred(_rms(*misses.values()), most=1e4 * _SITE_PU),
            }
        )
        untrusted = percent(model.estimate(self._readings).status.isin(["suspect", "failed"]))
        rows.append(
            {"site": "none blanked", "suspect or failed, %": Barred(untrusted, most=_UNTRUSTED)}
        )
        note = (
            f"{len(self._history):,} snapshots of history and {len(self._readings):,} for the "
            f"test, with each of {len(self._groups)} groups of sites blanked in turn. The error is "
            "`expected` less the reading, channel by channel. The ridge regression learns from the "
            "same history. The mean voltage is that of the bus's phases in `vm_pu`, less that of "
            "the site's channels as recorded."
        )
        return Table(f"Recordings, at blanked voltmeters: {self.name}", rows, note)

    def _site_misses(self, model: Model, groups: Sequence[Sequence[str]]) -> dict[str, Reals]:
        grid, locator, misses = self.subject.grid, Locator(self.subject.grid), {}
        nodes = [grid.nodes[k] for k in grid.shown]
        for group in groups:
            vm = model.estimate(_without(self._readings, self._channels(group))).vm_pu.to_numpy()
            for site in group:
                own = self._sites[site]
                bus = grid.nodes[locator.view(own[0]).node].bus
                phases = [node.bus == bus and node.phase[:1] != "n" for node in nodes]
                read = self._readings.reindex(columns=self._channels([site])).to_numpy()
                read = read * [sensor.scale for sensor in own]
                recorded = np.where(read > _ABSENT_PU, read, np.nan).mean(1)
                misses[site] = vm[:, phases].mean(1) - recorded
        return misses

    def findings(self, model: Model) -> Table:
        found, protocol = model.corrections, self.protocol
        ratios = found[(found.kind == "ratio") & (found.probability >= SURE)]
        large = ratios[(ratios.learned / ratios.filed - 1).abs() >= _WRONG_RATIO]
        signs = found[found.kind == "sign"]
        sure = {site_of(name) for name in signs.element[signs.probability >= SURE]}
        what = f"ratios {_WRONG_RATIO:.0%} or more off, at {SURE:.0%}"
        rows = [measured(what, barred(large.element.nunique(), least=protocol.wrong_ratios))]
        if (known := protocol.reversed) is not None:
            right = len(sure.intersection(known))
            others = sum(site_of(name) not in known for name in signs.element)
            rows += [
                measured(f"sites known to be reversed, at {SURE:.0%}", Barred(right, len(known))),
                measured("other signs listed", Barred(others, most=0)),
            ]
        rows.append(measured("corrections in all", len(found)))
        sizes = (f"{r.element} {r.learned / r.filed - 1:+.1%}" for r in ratios.itertuples())
        note = (
            f"Ratios: {listing(sizes, 30) or 'none'}. Signs: {listing(signs.element, 9) or 'none'}."
        )
        return Table(f"Recordings, findings: {self.name}", rows, note)

    def never_metered(self) -> Table:
        tables = []
        for group in self._groups:
            model = self.subject.trained(history=_without(self._history, group), exact_grid=False)
            tables.append(blanked(model, self._readings, [group], self._history))
        named = zip(map(", ".join, self.protocol.groups), tables, strict=True)
        rows: list[Row] = [
            {
                "sites": name,
                "error, 1e-4 pu": 1e4 * (total := pooled(table))["error_pu"],
                "σ, 1e-4 pu": 1e4 * total["std_pu"],
                "in ±2σ, %": Barred(100 * total["coverage"], least=_COVERED),
                "suspect or failed, %": 100 * total["untrusted"],
            }
            for name, table in (*named, ("all", pd.concat(tables)))
        ]
        note = "Each group is blanked in the history too, and the model is trained again."
        return Table(f"Recordings, at voltmeters that the history lacks: {self.name}", rows, note)

    def ablation(self, model: Model) -> Table:
        rows = [
            {
                **cells,
                **_cells(pooled(blanked(own, self._readings, self._groups, self._history))),
                "mean voltage, 1e-4 pu": _rms(
                    *self._site_misses(own, self.protocol.groups).values()
                ),
            }
            for cells, own in residuals.variants(model, self._history, self.subject.options)
        ]
        return Table(f"Recordings, what the physics misses: {self.name}", rows, residuals.NOTE)


def _cells(
    total: dict[str, float],
    over_ridge: float | None = None,
    covered: float | None = None,
    untrusted: float | None = None,
) -> Row:
    return {
        "error, 1e-4 pu": 1e4 * total["error_pu"],
        "ridge, 1e-4 pu": 1e4 * total["regression_pu"],
        "× ridge": barred(total["error_pu"] / total["regression_pu"], most=over_ridge),
        "in ±2σ, %": barred(100 * total["coverage"], covered, covered and _MOST_COVERED),
        "suspect or failed, %": barred(100 * total["untrusted"], most=untrusted),
    }


def _without(readings: pd.DataFrame, sensors: Sequence[str]) -> pd.DataFrame:
    return readings.assign(**dict.fromkeys(sensors, np.nan))


def _rms(*misses: Reals) -> float:
    """In 1e-4 pu."""
    return 1e4 * float(pd.Series(np.concatenate(misses) ** 2).mean()) ** 0.5
