"""Histories of smart meters from OpenDSS, and a recovered grid put back into OpenDSS."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import pandas as pd

from gridinv.adapters.opendss.circuit import phasors
from gridinv.adapters.opendss.library import library
from gridinv.adapters.opendss.writer import model_script
from gridinv.benchmark.suburb import loads, street
from gridinv.physics.sensors import Sensor
from gridinv.recovery import recover


class Model:
    """An OpenDSS script whose loads are set by name."""

    def __init__(self, script):
        self.dss = library().NewContext()
        self.dss.Text.Commands(script)
        self.dss.Solution.Convergence(1e-7)

    def solve(self, kw, kvar, source_pu=None):
        for name in kw:
            self.dss.Loads.Name(name)
            self.dss.Loads.kW(kw[name])
            self.dss.Loads.kvar(kvar[name])
        if source_pu:
            self.dss.Vsources.First()
            self.dss.Vsources.PU(source_pu)
        self.dss.Solution.Solve()

    def volts(self, load):
        """Across the load, from its first conductor to its last."""
        self.dss.Loads.Name(load)
        v = phasors(self.dss.CktElement.Voltages())
        return abs(v[0] - v[-1])

    def rise(self, homes, kw_more):
        """Each home's change in volts when some draw more, from 1 kW each."""
        kw, kvar = dict.fromkeys(homes, 1.0), dict.fromkeys(homes, 0.2)
        self.solve(kw, kvar)
        before = np.array([self.volts(home) for home in homes])
        self.solve(kw | {home: 1 + more for home, more in kw_more.items()}, kvar)
        return np.array([self.volts(home) for home in homes]) - before


@dataclass(frozen=True)
class History:
    """`columns` has the readings in V, kW and kvar, by quantity, customer and phase."""

    script: str
    homes: tuple
    columns: dict
    seconds: np.ndarray
    nominal_v: float
    true_volts: pd.DataFrame

    def only(self, keep):
        return replace(self, columns={k: v for k, v in self.columns.items() if keep(*k)})

    def rows(self, rows):
        columns = {key: series[rows] for key, series in self.columns.items()}
        return replace(self, columns=columns, seconds=self.seconds[rows])

    def sensors(self, on_transformer=()):
        return [
            Sensor(
                f"{kind}_{name}{phase}",
                kind,
                "trafo" if name in on_transformer else "load",
                name,
                0.2 / self.nominal_v if kind == "v" else 1e-5,
                phase=phase,
            )
            for kind, name, phase in self.columns
        ]

    @property
    def values(self):
        scale = [self.nominal_v if kind == "v" else 1e3 for kind, *_ in self.columns]
        return np.column_stack(list(self.columns.values())) / scale

    def recover(self, on_transformer=(), **options):
        sensors = self.sensors(on_transformer)
        return recover(sensors, self.values, self.seconds, self.nominal_v, **options)

    def missed(self, grid, kw_more):
        """The share of the voltages' true change that the saved model misses."""
        homes = sorted({load.name for load in grid.loads} & set(self.homes))
        true = Model(self.script).rise(homes, kw_more)
        found = Model(model_script(grid)).rise(homes, kw_more)
        return np.linalg.norm(found - true) / np.linalg.norm(true)


def record(script, seed=0, days=14, nominal_v=230.0, more=None):
    """A third of the homes have solar, and the primary follows the sun and the evening peak."""
    rng, model = np.random.default_rng(seed), Model(script)
    homes = tuple(model.dss.Loads.AllNames())
    kw, kvar = loads.demand(1.5 * loads.generated_days(100, rng), len(homes), days, rng)
    sun = loads.sunshine(days, rng)
    kw -= loads.solar(sun, 5.0 * (np.arange(len(homes)) % 3 == 0), rng)
    rows = []
    for p, q, source_pu in zip(kw, kvar, loads.primary(sun, rng), strict=True):
        p, q = (dict(zip(homes, own, strict=True)) for own in (p, q))
        model.solve(p, q, source_pu)
        row = {("v", home, ""): model.volts(home) for home in homes}
        row |= {(kind, h, ""): own[h] for kind, own in (("p", p), ("q", q)) for h in homes}
        rows.append(row | (more(model) if more else {}))
    columns = {
        key: rng.normal([row[key] for row in rows], 0.2 if key[0] == "v" else 0.005)
        for key in rows[0]
    }
    true = pd.DataFrame({home: [row["v", home, ""] for row in rows] for home in homes})
    return History(script, homes, columns, 1800.0 * np.arange(1, len(rows) + 1), nominal_v, true)


def _busbar(model):
    model.dss.Circuit.SetActiveElement("transformer.t1")
    element = model.dss.CktElement
    v, s = phasors(element.Voltages())[4:7], -phasors(element.Powers())[4:7]
    parts = {"v": np.abs(v), "p": s.real, "q": s.imag}
    return {(kind, "main", "abc"[k]): own[k] for kind, own in parts.items() for k in range(3)}


STREET = street(21, seed=2)
PHASES = {home: "abc"[terminal.nodes[0] - 1] for home, terminal in STREET.homes.items()}


@cache
def with_main_meter():
    return record(STREET.script(), more=_busbar)


def homes_only():
    return with_main_meter().only(lambda kind, name, phase: name != "main")


def phases_of(grid):
    return {load.name: grid.nodes[load.port[0]].phase for load in grid.loads if load.kind == "load"}


def groups(labels):
    """The sets of keys that have the same label."""
    return {frozenset(k for k in labels if labels[k] == label) for label in labels.values()}
