"""An estimate set against its limits, and the first-order effect of power and of its errors."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
from scipy import sparse

from gridinv.physics.arrays import Indices, Phasors, Reals
from gridinv.physics.customers import Place
from gridinv.physics.parameters import Parameters, corrected
from gridinv.studies.basis import Basis
from gridinv.studies.flow import Flows
from gridinv.studies.inverters import Inverter
from gridinv.studies.limits import DEAD_PU, Constraints, Limits

BLOCK_VALUES = 2**22
# The draws of so many snapshots, widened so much, show which constraints are worth drawing for all.
_PILOT_ROWS, _WIDER = 4, 1.5
# A branch that carries less than this share of a change in current adds no error to its effect.
_NEGLIGIBLE = 1e-3


def blocks(items: Indices, values_each: int) -> Iterator[Indices]:
    """Parts that hold about `BLOCK_VALUES` values."""
    step = max(BLOCK_VALUES // max(values_each, 1), 1)
    return (items[start : start + step] for start in range(0, len(items), step))


class Baseline:
    """Some snapshots of an estimate, with a new connection at each of some places.

    Arrays have a row for each of `rows`, and "row" means a place among them.

    Attributes:
        flows: On the grid with the mean of its errors over these snapshots.
        w: The constraints' values. `unbroken` has NaN in place of those beyond their limits.
        shares: (places, new ports). The share of a place's power at each.
    """

    def __init__(
        self,
        basis: Basis,
        rows: Indices,
        places: Sequence[Place],
        limits: Limits,
        draws: int,
        inverter: Inverter | None = None,
    ) -> None:
        self.basis, self.rows, self.places, self.draws = basis, rows, places, draws
        self.mean = mean = basis.mean(rows)
        grid = corrected(basis.grid, basis.mean_errors(rows))
        ports = [port for place in places for port in place.ports]
        self.flows = Flows(grid, basis.topologies, ports, inverter)
        self.constraints = Constraints(grid, limits, places, self.flows.size)
        self.cases, self.solved = self.flows.anchor(mean.y, mean.topology, mean.v)
        self.w = self.constraints.values(self.solved.v, self.solved.x)
        self.unbroken = np.where(self.constraints.excess(self.w) > 0, np.nan, self.w)
        counts = np.array([len(place.ports) for place in places])
        where = np.arange(len(ports)), np.append(0, counts.cumsum())
        self.shares = sparse.csr_array((1 / counts.repeat(counts), *where))

    def topologies(self) -> Iterator["Linear"]:
        """The rows of each switching state."""
        topology = np.where(self.solved.solved, self.cases.topology, -1)
        for number in np.unique(topology[topology >= 0]):
            yield Linear(self, np.flatnonzero(topology == number))

    @cached_property
    def parameters(self) -> Parameters:
        return Parameters(self.flows.grid)

    @cached_property
    def by_stamp(self) -> sparse.csr_array:
        return self.constraints.by_stamp(self.parameters)


class Linear:
    """The rows of one switching state, with the network's equations at their mean voltages.

    Attributes:
        served: Whether each place has a supply at all its ports.
    """

    def __init__(self, baseline: Baseline, rows: Indices) -> None:
        self.baseline, self.rows = baseline, rows
        self.network = baseline.flows.network(int(baseline.cases.topology[rows[0]]))
        loads, count = baseline.flows.loads, len(self.network.grid.loads)
        per_mw = 1 / self.network.probes(baseline.solved.x[rows].mean(0))[:count].conj()
        feed = self.network.feed[:, :count] @ sparse.diags_array(per_mw)
        self._by_load, self._by_place = feed[:, :loads], feed[:, loads:] @ baseline.shares.T
        self._factors = self.network.factors
        self.served = baseline.shares @ ~self.network.served[loads:] == 0

    def solutions(self, places: Indices) -> Phasors:
        """dx for 1 MW drawn at each of some places, a row each. For 1 Mvar it is −j times that."""
        return self._factors.solve(self._by_place[:, places].toarray()).T

    def _influence(self, constraints: Indices) -> Phasors:
        """Λ, such that dw = Λ @ (what is fed to the equations)."""
        seen = self.baseline.constraints.matrix[constraints]
        return self._factors.solve(seen.T.toarray(), trans="T").T

    def slope_errors(self, dx: Phasors, constraints: Indices, errors: Reals) -> Iterator[Phasors]:
        """What the grid's errors add to the effect of each change dx: (constraints, draws).

        Args:
            constraints: (changes, some). Those to work out for each change.
            errors: As `Basis.grid_errors` gives them.
        """
        if not errors.any():
            yield from np.zeros((*constraints.shape, len(errors)), complex)
            return
        parameters = self.baseline.parameters
        distinct, which = np.unique(constraints, return_inverse=True)
        influence = self._influence(distinct)
        direct = self.baseline.by_stamp[distinct]
        in_service = ~np.isin(parameters.branch, self.network.cut)
        uncertain = (np.abs(errors).max(0) > 0)[parameters.owner] & in_service
        errors, of_impedance = errors.T.copy(), parameters.owner < parameters.places.ratio.start
        for change, own in zip(dx, which.reshape(constraints.shape), strict=True):
            currents = parameters.currents(change) * uncertain
            size = np.abs(currents) * of_impedance
            carrying = np.zeros(len(self.network.grid.branches) + 1, bool)
            carrying[parameters.branch[size > _NEGLIGIBLE * size.max()]] = True
            carrying[-1] = True  # the sources
            stamps = np.flatnonzero(carrying[parameters.branch] & uncertain)
            effect = direct[own][:, stamps] - influence[np.ix_(own, parameters.equation[stamps])]
            yield (effect * currents[stamps]) @ errors[parameters.owner[stamps]]

    def errors(self, rows: Indices, constraints: Indices, draws: int) -> tuple[Phasors, Phasors]:
        """Draws of the errors of w and of the loads' power, each (rows, draws, ...).

        `constraints` are in rising order. A voltage's error is that of its magnitude, and it has
        none in a draw where it has no supply.
        """
        baseline, all_of = self.baseline, self.baseline.constraints
        voltages, currents = np.split(constraints, [(constraints < all_of.voltages).sum()])
        drawn = baseline.basis.sample(baseline.rows[rows], draws, all_of.voltage)
        dy, at = drawn.y - baseline.mean.y[rows, None], baseline.basis.grid.layout
        power = dy[..., at.p] + 1j * dy[..., at.q]
        centre = baseline.w[rows][:, None, voltages]
        size, turn = np.abs(centre), np.nan_to_num(np.exp(1j * np.angle(centre)))
        found = np.empty((len(rows), draws, len(constraints)), np.complex64)
        vm = np.abs(drawn.v[..., voltages])
        found[..., : len(voltages)] = np.where(vm > DEAD_PU, vm - np.nan_to_num(size), 0) * turn
        fed = power.reshape(-1, power.shape[-1]).conj().T
        if len(currents) * len(fed) < self.network.matrix.nnz * 16:  # dense products are quicker
            dw = (self._influence(currents) @ self._by_load) @ fed
        else:
            dw = all_of.matrix[currents] @ self._factors.solve(self._by_load @ fed)
        found[..., len(voltages) :] = dw.T.reshape(len(rows), draws, -1)
        return found, power

    @cached_property
    def margin(self) -> Reals:
        """More than the largest error of each constraint in the draws of a few snapshots."""
        rows = self.rows[np.unique(np.linspace(0, len(self.rows) - 1, _PILOT_ROWS).astype(int))]
        every = np.arange(len(self.baseline.constraints))
        return _WIDER * np.abs(self.errors(rows, every, self.baseline.draws)[0]).max((0, 1))
