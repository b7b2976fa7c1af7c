"""Weeks in a suburb: what is true, what the meters read, and the files that a utility has."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from gridinv.benchmark.suburb import loads
from gridinv.benchmark.suburb.misfiling import misfile
from gridinv.benchmark.suburb.network import Street
from gridinv.benchmark.suburb.solver import Solver, replay_seconds
from gridinv.errors import GridError

LIMITS_V = 216.2, 253.0
"""230 V, less 6% and plus 10%."""
_START, _INTERVAL = pd.Timestamp("2025-05-05"), pd.Timedelta("30min")
_NOISE = {"v": (0.2, "V"), "p": (0.01, "kW"), "q": (0.01, "kvar")}
_VOLTMETER_GAIN = 0.001
_SOLAR_KW = (3.0, 4.0, 5.0, 6.0)


@dataclass(frozen=True, eq=False)
class Suburb:
    """Tables have a row for each half-hour, at its end, and most have a column for each home.

    Attributes:
        street, misfiled: The true network, and what the records say. Neither lists the solar.
        errors: How they differ: `kind` (phase, resistance or length), `element`, `filed`, `true`.
        kw, kvar, volts: Each home's true net power, and its voltage from phase to neutral.
        node_vm_pu: The true voltage to earth, by bus (in lower case) and phase.
        sun: The output of solar panels, as a share of their rating.
        solar_kw, gains: Each home's installed solar, and its voltmeter's gain.
        chargers: The homes that have one.
        readings: A column for each of `sensors`: `v_h1`, `p_h1`, `q_h1` and so on.
        days: The length of the history. The further days follow it.
    """

    street: Street
    misfiled: Street
    errors: pd.DataFrame
    kw: pd.DataFrame
    kvar: pd.DataFrame
    source_pu: pd.Series
    volts: pd.DataFrame
    node_vm_pu: pd.DataFrame
    sun: pd.Series
    solar_kw: pd.Series
    gains: pd.Series
    chargers: tuple[str, ...]
    readings: pd.DataFrame
    days: int

    @property
    def homes(self) -> list[str]:
        return list(self.street.homes)

    @property
    def history(self) -> pd.DataFrame:
        return self.readings.iloc[: self.days * loads.HALF_HOURS]

    @property
    def further(self) -> pd.DataFrame:
        """The readings of the days after the history."""
        return self.readings.iloc[self.days * loads.HALF_HOURS :]

    @property
    def vm_pu(self) -> pd.DataFrame:
        return self.volts / self.street.base_v

    @property
    def sensors(self) -> pd.DataFrame:
        rows = [
            (f"{kind}_{home}", kind, "load", home, *noise)
            for kind, noise in _NOISE.items()
            for home in self.homes
        ]
        columns = ["name", "measurement_type", "element_type", "element", "std_dev", "unit"]
        return pd.DataFrame(rows, columns=columns)

    def export(self, readings: pd.DataFrame | None = None) -> pd.DataFrame:
        """Some readings, or all, as a meter data system gives them: a row a meter and interval."""
        readings = self.readings if readings is None else readings
        volts, kw, kvar = (
            readings[[f"{kind}_{home}" for home in self.homes]].to_numpy().T.ravel()
            for kind in _NOISE
        )
        hours = _INTERVAL / pd.Timedelta("1h")
        table = {
            "Meter": np.repeat(self.homes, len(readings)),
            "Interval start": np.tile(readings.index - _INTERVAL, len(self.homes)),
            "Import (kWh)": (hours * kw).clip(0).round(3),
            "Export (kWh)": (-hours * kw).clip(0).round(3),
            "Import (kvarh)": (hours * kvar).clip(0).round(3),
            "Average voltage (V)": volts.round(2),
        }
        return pd.DataFrame(table).dropna().reset_index(drop=True)

    def replay_seconds(self) -> float:
        """The CPU time of one OpenDSS power flow for each snapshot of the history."""
        rows = len(self.history)
        return replay_seconds(self.street, self.kw.to_numpy()[:rows], self.kvar.to_numpy()[:rows])

    def write_grids(self, folder: str | Path) -> tuple[Path, Path]:
        """Write `right.dss` and `misfiled.dss`, and give their paths."""
        right, misfiled = Path(folder, "right.dss"), Path(folder, "misfiled.dss")
        right.parent.mkdir(parents=True, exist_ok=True)
        right.write_text(self.street.script(), encoding="utf-8")
        misfiled.write_text(self.misfiled.script(), encoding="utf-8")
        return right, misfiled

    def write(self, folder: str | Path) -> None:
        """Write the grids, the readings as tables and as exports, and the truth."""
        self.write_grids(folder)
        tables = {
            "sensors": self.sensors,
            "history": self.history.reset_index(),
            "further": self.further.reset_index(),
            "export": self.export(self.history),
            "export_further": self.export(self.further),
            "true_volts": self.volts.reset_index(),
            "errors": self.errors,
        }
        for name, table in tables.items():
            table.to_csv(Path(folder, f"{name}.csv"), index=False)


def simulate(
    street: Street,
    seed: int = 0,
    *,
    days: int = 21,
    further_days: int = 2,
    solar: float = 1 / 3,
    missing: float = 0.02,
    chargers: int = 0,
    chargers_from: int | None = None,
) -> Suburb:
    """Simulate a history and some further days. An option changes nothing but what it names.

    Args:
        solar, missing: The share of homes with solar, and of meter-days with no readings.
        chargers: The number of homes that charge a car at 7 kW each evening.
        chargers_from: The day on which they start, from 0. By default, after the history.
    """
    demand, roofs, weather, cars, meters, records = np.random.default_rng(seed).spawn(6)
    homes, total = pd.Index(list(street.homes), name="home"), days + further_days
    time = pd.date_range(_START, periods=total * loads.HALF_HOURS + 1, freq=_INTERVAL)[1:]
    time = time.rename("time")
    kw, kvar = loads.demand(street.days, len(homes), total, demand)
    sun = loads.sunshine(total, weather)
    has_solar = roofs.permutation(len(homes)) < round(solar * len(homes))
    solar_kw = roofs.choice(_SOLAR_KW, len(homes)) * has_solar
    kw -= loads.solar(sun, solar_kw, roofs)
    owners, first = cars.permutation(len(homes))[:chargers], days
    first = first if chargers_from is None else chargers_from
    kw[first * loads.HALF_HOURS :, owners] += loads.charging(total - first, len(owners), cars)
    source_pu = loads.primary(sun, weather)

    solver, volts, nodes = Solver(street), [], []
    for moment, *snapshot in zip(time, kw, kvar, source_pu, strict=True):
        solver.set(*snapshot)
        if not solver.solve():
            raise GridError(f"OpenDSS finds no solution for {street.name} at {moment}.")
        volts.append(solver.volts())
        nodes.append(solver.node_vm_pu())
    shown = [k for k, (_, number) in enumerate(solver.nodes) if number <= 3]
    labels = [(bus, "abc"[number - 1]) for bus, number in solver.nodes if number <= 3]

    gains = meters.normal(1, _VOLTMETER_GAIN, len(homes))
    exact = np.stack([np.array(volts) * gains, kw, kvar], axis=1)
    values = meters.normal(exact, [[std] for std, _ in _NOISE.values()]).round(3)
    absent = np.repeat(meters.random((total, 1, len(homes))) < missing, loads.HALF_HOURS, axis=0)
    names = [f"{kind}_{home}" for kind in _NOISE for home in homes]
    misfiled, errors = misfile(street, records)
    return Suburb(
        street=street,
        misfiled=misfiled,
        errors=errors,
        kw=pd.DataFrame(kw, time, homes),
        kvar=pd.DataFrame(kvar, time, homes),
        source_pu=pd.Series(source_pu, time),
        volts=pd.DataFrame(np.array(volts), time, homes),
        node_vm_pu=pd.DataFrame(
            np.array(nodes)[:, shown],
            time,
            pd.MultiIndex.from_tuples(labels, names=["bus", "phase"]),
        ),
        sun=pd.Series(sun, time),
        solar_kw=pd.Series(solar_kw, homes),
        gains=pd.Series(gains, homes),
        chargers=tuple(homes[owners]),
        readings=pd.DataFrame(np.where(absent, np.nan, values).reshape(len(time), -1), time, names),
        days=days,
    )
