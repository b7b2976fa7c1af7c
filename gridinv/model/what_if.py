"""The `Result` of a what-if."""

from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np
import pandas as pd
from scipy import sparse

from gridinv.errors import listing
from gridinv.inference.estimate import Estimate
from gridinv.inference.statuses import Cause
from gridinv.model.result import Result
from gridinv.physics.arrays import Phasors, Reals
from gridinv.physics.customers import customers_of
from gridinv.physics.derived.injections import Injections
from gridinv.physics.grid import Grid
from gridinv.physics.topology import topology_name
from gridinv.results.equipment import Positions
from gridinv.results.voltages import LineToLine
from gridinv.studies.connections import Connections, across_loads
from gridinv.studies.moments import Branches, Voltages
from gridinv.studies.what_if import WhatIf


@dataclass(frozen=True, eq=False)
class _Edited(Estimate):
    """The estimate's readings and statuses, with the voltages and the inputs of a what-if.

    Attributes:
        voltages: Of the nodes shown, and then across the loads.
    """

    study: WhatIf
    voltages: Voltages
    before: Estimate

    @cached_property
    def vm(self) -> Reals:
        return np.abs(self.voltages.mean[:, : self._nodes])

    @cached_property
    def va(self) -> Reals:
        return np.angle(self.voltages.mean[:, : self._nodes], deg=True)

    @cached_property
    def vm_std(self) -> Reals:
        return self.voltages.std(slice(self._nodes), self.before.vm_std)

    @cached_property
    def va_std(self) -> Reals:
        return self.voltages.std(slice(self._nodes), self.before.va_std, angle=True)

    @cached_property
    def inputs(self) -> Reals:
        """Those of the what-if's grid, which may have more loads."""
        study, rows = self.study, np.flatnonzero(self.study.solved)
        y = np.full((len(study.time), study.grid.layout.size), np.nan)
        y[rows] = study.mean(rows).y
        return y

    @cached_property
    def y(self) -> Reals:
        at, loads = self.study.grid.layout, len(self.params.grid.loads)
        return self.inputs[:, np.r_[:loads, at.q.start : at.q.start + loads, at.q.stop : at.size]]

    @cached_property
    def power(self) -> Phasors:
        study = self.study
        nodes, currents = study.flows.network(0).source_variables
        supplied = np.full((len(study.time), len(nodes)), complex(np.nan, np.nan))
        supplied[study.basis.solved] = study.after.x[:, nodes] * study.after.x[:, currents].conj()
        power = Injections(study.grid)(self.vm, self.va, self.inputs, supplied)
        return np.where(study.solved[:, None], power, complex(np.nan, np.nan))


class WhatIfResult(Result):
    """What it says of the readings, such as `rejected` and `expected`, is the estimate's own."""

    estimate: _Edited

    def __init__(self, before: Result, study: WhatIf) -> None:
        self._before, self._study, grid = before, study, study.grid
        nodes = sparse.eye_array(len(grid.nodes), format="csr")[grid.shown]
        voltages = Voltages(study, sparse.vstack([nodes, across_loads(grid)], format="csr"))
        own = {field.name: getattr(before.estimate, field.name) for field in fields(Estimate)}
        own["cause"] = np.where(study.collapsed, Cause.DIVERGED, own["cause"]).astype(np.int8)
        estimate = _Edited(**own, study=study, voltages=voltages, before=before.estimate)
        super().__init__(estimate, before.time)

    @property
    def grid(self) -> Grid:
        return self._study.grid

    @property
    def basis(self) -> WhatIf:
        return self._study

    @property
    def posterior(self) -> WhatIf:  # type: ignore[override]
        return self._study

    @property
    def inputs(self) -> Reals:
        return self.estimate.inputs

    @cached_property
    def notes(self) -> tuple[str, ...]:
        study, notes = (
            self._study,
            ["This is a what-if: these voltages and flows were not measured."],
        )
        if (lost := study.collapsed).any():
            notes.append(
                f"The power flow has no solution at {listing(self.time[lost], 3)}: the grid cannot "
                "carry that power. Those snapshots are failed."
            )
        served = np.isfinite(self._before.connections.vm) & study.solved[:, None]
        cut_off = np.any(served & np.isnan(self._across_loads[:, : served.shape[1]]), axis=0)
        places = customers_of(self._before.grid).places
        if names := [place.name for place in places if cut_off[list(place.loads)].any()]:
            notes.append(f"The change cuts off {listing(names)}.")
        if held := study.held:
            notes.append(
                f"In some snapshots the estimate has {listing(held)} far outside the controller's "
                "band, so it is taken to be held there."
            )
        return tuple(dict.fromkeys([*notes, *self._before.notes]))

    @property
    def _across_loads(self) -> Phasors:
        return self.estimate.voltages.mean[:, len(self.grid.shown) :]

    @cached_property
    def connections(self) -> Connections:
        stated = np.full(self._across_loads.shape, np.nan)
        stated[:, : len(self._before.grid.loads)] = self._before.connections.std
        std = self.estimate.voltages.std(slice(len(self.grid.shown), None), stated)
        return Connections(np.abs(self._across_loads), std)

    @cached_property
    def load_vm_pu(self) -> pd.DataFrame:
        """This needs no draws."""
        vm = np.abs(self._across_loads)
        return self._by_customer(Connections(vm, vm).by_customer(self.grid).vm)

    @cached_property
    def line_to_line(self) -> LineToLine:
        before, node = (
            self._before.line_to_line,
            dict(zip(self.grid.labels, self.grid.shown, strict=True)),
        )
        ports = [(node[bus, pair[0]], node[bus, pair[1]]) for bus, pair in before.labels]
        pairs, every = Voltages(self._study, customers_of(self.grid).voltages(ports)), slice(None)
        return before._replace(
            vm=np.abs(pairs.mean),
            va=np.angle(pairs.mean, deg=True),
            vm_std=pairs.std(every, before.vm_std),
            va_std=pairs.std(every, before.va_std, angle=True),
        )

    @cached_property
    def flows(self) -> Branches:  # type: ignore[override]
        return Branches(self._study, self.estimate.params)

    @cached_property
    def equipment(self) -> list[Positions]:
        """A position that was given is certain. One that has moved is as sure as it was."""
        study, (switches, taps, banks) = self._study, self._before.equipment
        moves = np.nan_to_num(self.estimate.y - self._before.estimate.y).round().astype(int)
        at = self.estimate.params.grid.layout
        return [
            _moved(switches, 0, study.switches, 0),
            _moved(taps, moves[:, at.taps], study.fixed, 0),
            _moved(banks, moves[:, at.capacitors], study.fixed, len(self.grid.taps)),
        ]

    @cached_property
    def domain(self) -> pd.Series:
        study, rows = self._study, np.flatnonzero(self._study.solved)
        if not study.switches:
            return self._before.domain.where(study.solved)
        codes = np.full(len(self), -1)
        codes[rows] = study.mean(rows).topology
        names = [topology_name(self.grid, own.closed, own.cut) for own in study.topologies]
        return self._series("domain", codes, names)

    @cached_property
    def domain_probability(self) -> pd.DataFrame:
        """With switches given, only the likeliest state, at its probability in the estimate."""
        chance = self._before.domain_probability
        if not self._study.switches:
            return chance
        states = pd.get_dummies(self.domain, dtype=float).rename_axis(columns="domain")
        return states * chance.max(axis=1).to_numpy()[:, None]

    @property
    def rejected(self) -> pd.DataFrame:
        return self._before.rejected

    @property
    def expected(self) -> pd.DataFrame:
        return self._before.expected

    @property
    def expected_std(self) -> pd.DataFrame:
        return self._before.expected_std

    @property
    def outages(self) -> pd.DataFrame:
        return self._before.outages

    @property
    def measured(self) -> Result:
        return self._before.measured


def _moved(
    one: Positions, steps: np.ndarray | int, given: dict[int, Reals], first: int
) -> Positions:
    position, probability = (
        (one.position + steps).astype(one.position.dtype),
        one.probability.copy(),
    )
    for k, values in given.items():
        if 0 <= k - first < len(one.names):
            position[:, k - first], probability[:, k - first] = values, 1
    return replace(one, position=position, probability=probability)
