"""A street in OpenDSS, with its loads set from Python."""

import time
from contextlib import chdir
from pathlib import Path
from typing import Any

import numpy as np

from gridinv.adapters.opendss.circuit import phasors
from gridinv.adapters.opendss.library import library
from gridinv.benchmark.suburb.network import Street
from gridinv.physics.arrays import Reals

_USUAL_TOLERANCE = 1e-4


def new_engine() -> Any:
    """OpenDSS would go back to the folder in which it was first loaded."""
    with chdir(Path.cwd()):
        return library().NewContext()


class Solver:
    """Solves one snapshot at a time.

    Attributes:
        nodes: The bus and the number of each node, in the order of `node_vm_pu`.
    """

    def __init__(self, street: Street, tolerance: float = 1e-7) -> None:
        self.street = street
        self.dss = dss = new_engine()
        dss.Text.Commands(street.script())
        dss.Solution.Convergence(tolerance)
        dss.Solution.MaxIterations(100)
        dss.Solution.Solve()
        names = (name.rpartition(".") for name in dss.Circuit.AllNodeNames())
        self.nodes = [(bus, int(number)) for bus, _, number in names]
        place = {node: k for k, node in enumerate(self.nodes)}
        ports = [(home.bus.lower(), (*home.nodes, 0)[:2]) for home in street.homes.values()]
        self._ports = np.array([[place.get((b, n), -1) for n in ends] for b, ends in ports]).T
        self._loads = dss.Loads
        self._source_pu = 1.0
        rated = {f"line.{line.name}": street.cables[line.cable].amps for line in street.lines}
        rated = {name.lower(): amps for name, amps in rated.items()}
        self._amps = np.concatenate([self._ratings(n, rated) for n in dss.PDElements.AllNames()])

    def _ratings(self, name: str, lines: dict[str, float]) -> Reals:
        """The rated current of each conductor of an element, or infinity."""
        self.dss.Circuit.SetActiveElement(name)
        element = self.dss.CktElement
        amps = np.full((element.NumTerminals(), element.NumConductors()), np.inf)
        if name.lower().startswith("transformer."):
            self.dss.Transformers.Name(name.partition(".")[2])
            kva = self.dss.Transformers.kVA()
            amps[:, :3] = kva / np.sqrt(3) / np.array(self.street.bases_kv)[:, None]
        else:
            amps[:] = lines.get(name.lower()) or np.inf
        return amps.ravel()

    def set_home(self, home: int, kw: float, kvar: float) -> None:
        self._loads.Idx(home + 1)
        self._loads.kW(kw)
        self._loads.kvar(kvar)

    def set(self, kw: Reals, kvar: Reals, source_pu: float) -> None:
        for home, (p, q) in enumerate(zip(kw.tolist(), kvar.tolist(), strict=True)):
            self.set_home(home, p, q)
        if source_pu != self._source_pu:
            self.dss.Vsources.First()
            self.dss.Vsources.PU(source_pu)
            self._source_pu = source_pu

    def solve(self) -> bool:
        self.dss.Solution.Solve()
        return bool(self.dss.Solution.Converged())

    def volts(self) -> Reals:
        """Each home's voltage from phase to neutral."""
        v = np.append(phasors(self.dss.Circuit.AllBusVolts()), 0)
        return np.abs(v[self._ports[0]] - v[self._ports[1]])

    def node_vm_pu(self) -> Reals:
        return np.asarray(self.dss.Circuit.AllBusMagPu())

    def loading(self) -> float:
        """The highest current as a share of its rating, of the transformer and the rated lines."""
        return float((np.abs(phasors(self.dss.PDElements.AllCurrents())) / self._amps).max())

    def run(self, kw: Reals, kvar: Reals, source_pu: Reals) -> Reals:
        """The homes' volts in each snapshot, or NaN where there is no solution."""
        volts = np.full(kw.shape, np.nan)
        for k, snapshot in enumerate(zip(kw, kvar, source_pu, strict=True)):
            self.set(*snapshot)
            if self.solve():
                volts[k] = self.volts()
        return volts


def replay_seconds(street: Street, kw: Reals, kvar: Reals) -> float:
    """The CPU time of one power flow for each snapshot, at OpenDSS's usual tolerance."""
    solver = Solver(street, _USUAL_TOLERANCE)
    start = time.process_time()
    for snapshot in zip(kw, kvar, strict=True):
        solver.set(*snapshot, 1.0)
        solver.solve()
    return time.process_time() - start
