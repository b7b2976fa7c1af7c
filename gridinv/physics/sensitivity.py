"""How the solution and the readings move, to first order, about one solved snapshot."""

from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from gridinv.physics.arrays import Factors, Flags, Indices, Phasors, Reals, stack
from gridinv.physics.meters import Meters
from gridinv.physics.network import Network
from gridinv.physics.parameters import Parameters

_BLOCK_VALUES, _FEWEST_ROWS = 2**18, 16


class Sensitivity:
    """The equations F(x, y) = 0 of a network, factorised at their solution (x, y).

    Changes have a row each.
    """

    def __init__(self, network: Network, x: Phasors, y: Reals) -> None:
        self.network, self.x, self.y = network, x, y
        by_solution, self._by_input = network.tangent(x, y)
        self._factors = Factors(by_solution)

    def blocks(self, rows: Any) -> list[Any]:
        """An array in as many parts as keep the solutions for each part small."""
        step = max(_BLOCK_VALUES // len(self.x), _FEWEST_ROWS)
        return [rows[start : start + step] for start in range(0, max(len(rows), 1), step)]

    def solutions(self, dy: Reals | None = None) -> Phasors:
        """dx for changes of the inputs. By default, for one unit of each."""
        return self._solve(self._by_input.toarray() if dy is None else self._by_input @ dy.T)

    def after(self, mismatch: Phasors) -> Phasors:
        """dx when this is added to F."""
        return self._solve(np.vstack([mismatch.real.T, mismatch.imag.T]))

    def _solve(self, mismatch: Reals) -> Phasors:
        real = self._factors.solve(-mismatch)
        return (real[: len(self.x)] + 1j * real[len(self.x) :]).T

    def _adjoint(self, seen: Phasors) -> Phasors:
        real = self._factors.solve(-np.vstack([seen.real.T, -seen.imag.T]), trans="T")
        return (real[: len(self.x)] - 1j * real[len(self.x) :]).T

    def by_inputs(self, seen: Phasors) -> Reals:
        """The derivatives (inputs, rows) of Re(seen @ x). It takes a solve for each row."""
        return self._inputs_from(self._adjoint(seen))

    def _inputs_from(self, by_mismatch: Phasors) -> Reals:
        return self._by_input.T @ np.vstack([by_mismatch.real.T, -by_mismatch.imag.T])

    def voltages(self, dx: Phasors) -> Reals:
        """The change in the magnitudes of the nodes shown, and then in their angles, in degrees."""
        shown = self.network.grid.shown
        v = np.where(self.network.live[shown], self.x[shown], 1)
        relative = dx[:, shown] / v
        return np.hstack([relative.real * np.abs(v), np.degrees(relative.imag)])

    def supplied(self, dx: Phasors) -> Reals:
        """The change in the P, and then in the Q, that is fed in at each source node."""
        nodes, currents = self.network.source_variables
        fed = dx[:, nodes] * self.x[currents].conj() + self.x[nodes] * dx[:, currents].conj()
        return np.hstack([fed.real, fed.imag])


class ReadingSensitivity(Sensitivity):
    """The same, with what some meters read."""

    def __init__(self, meters: Meters, x: Phasors, y: Reals) -> None:
        super().__init__(meters.network, x, y)
        self.meters, self._by_phasor = meters, meters.by_phasor(x)
        self._seen = sparse.csr_array(self._by_phasor @ meters.phasor)

    @cached_property
    def by_mismatch(self) -> Phasors:
        """Λ, (sensors, equations), such that dh = Re(Λ @ dF). It takes a solve for each sensor."""
        return self._adjoint(self._seen.toarray())

    @cached_property
    def on_network(self) -> Flags:
        """The sensors that read the solution. The others read only inputs, and need no solve."""
        return np.diff(self._seen.indptr) > 0

    def by_mismatch_of(self, sums: Reals | sparse.sparray) -> Phasors:
        """Λ for weighted sums of the readings, a row each."""
        seen = sums @ self._seen
        return self._adjoint(seen.toarray() if sparse.issparse(seen) else seen)

    @cached_property
    def by_input(self) -> Reals:
        """dh/dy, (inputs, sensors)."""
        return self.by_input_of(np.arange(len(self.meters)))

    def by_input_of(self, sensors: Indices) -> Reals:
        """Some columns of that."""
        slopes = self.meters.direct[sensors].T.toarray()
        for own in self.blocks(np.flatnonzero(self.on_network[sensors])):
            slopes[:, own] += self.by_inputs(self._seen[sensors[own]].toarray())
        return slopes

    def readings(self, dx: Phasors, dy: Reals | None = None) -> Reals:
        """dh for changes of the solution, and of the inputs that cause them."""
        dh = (self._seen @ dx.T).real
        return (dh if dy is None else dh + self.meters.direct @ dy.T).T

    def by_stamp(self, parameters: Parameters, sums: Reals | None = None) -> Phasors:
        """(sensors, rows of the stamps), such that dh = Re(this @ `Parameters.currents`).

        Args:
            sums: Weighted sums of the readings, a row each, to take in place of the readings.
        """
        direct = self.read_directly(parameters)
        if sums is None:
            return self.by_mismatch[:, parameters.equation] + direct
        return self.by_mismatch_of(sums)[:, parameters.equation] + sums @ direct

    def with_stamps(self, parameters: Parameters, currents: Phasors) -> tuple[Phasors, Reals]:
        """dx and dh when the rows of the stamps add these currents."""
        dx = self.after((parameters.spread @ currents.T).T)
        return dx, (self._seen @ dx.T + self.read_directly(parameters) @ currents.T).real.T

    def read_directly(self, parameters: Parameters) -> sparse.csr_array:
        """A meter on a branch reads the change in that branch's current itself."""
        terminals = self.meters.terminals
        metered = np.flatnonzero(np.isin(parameters.branch, [branch for branch, _ in terminals]))
        places = zip(parameters.branch[metered], parameters.equation[metered], strict=True)
        rows = [terminals.get(place, {}).items() for place in places]
        spread = sparse.eye_array(len(parameters.branch), format="csr")[metered]
        return sparse.csr_array(self._by_phasor @ stack(rows, self._by_phasor.shape[1]).T @ spread)
