"""The conditions that hold at the weighted least squares minimum.

The problem is to minimise |(z − h(x, y)) / σ|² + |E (y − mean) / spread|² subject to the network's
equations, where E takes from each input what it has in common with others. The equations are linear
but for the rows that the drives feed, so x follows from the values j fed there. With a multiplier a
for each of those rows and μ for each reading, the unknowns are

    w = [Re j; Im j; y; Re a; Im a; μ]

and at the minimum μ is the readings' residual in units of σ (Hachtel's augmented form).
Arrays here have a column a snapshot.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from gridinv.physics.arrays import Factors, Flags, Indices, Phasors, Reals, as_real
from gridinv.physics.meters import VANISHING, Meters

# Up to this many unknowns a dense product is faster than a sparse solve.
DENSE_UNKNOWNS = 1500
# Keeps a vanishing phasor from being divided by.
TINY = 1e-12


@dataclass(frozen=True)
class Given:
    """What is known of some snapshots. `readings` is 0 where it is not `used`."""

    readings: Reals
    used: Flags
    mean: Reals

    def __getitem__(self, columns: Indices | Flags) -> "Given":
        columns = np.flatnonzero(columns) if columns.dtype == bool else columns
        return Given(*(part.take(columns, axis=1) for part in vars(self).values()))

    def only(self, used: Flags) -> "Given":
        """The same snapshots with no more than the readings `used`."""
        return Given(self.readings * used, self.used & used, self.mean)


class Conditions:
    """The optimality conditions of one estimation problem.

    Attributes:
        currents, ammeters: The readings of a current, and those of them that are its magnitude.
        j, y, a, mu: Where each part lies in w.
        offsets: What each of the first inputs that `Meters.with_offsets` added to y adds to the
            magnitudes and then to the angles, in radians.
        own: E. Each of the last inputs adds a row of `common` to the mean of the grid's inputs.
        offsetting: Where those inputs lie in y.
        moving, free: The inputs that are estimated, and those of them with no prior.
        lift: Takes a residual in w to the rows of the sparse system in (x, y, multipliers, μ).
        lower: Its transpose, which takes that system's solution to a step in w.
    """

    def __init__(
        self,
        meters: Meters,
        spread: Reals,
        offsets: Reals | None = None,
        common: Reals | sparse.sparray | None = None,
    ) -> None:
        self.meters, self.network = meters, meters.network
        network, layout = self.network, self.network.grid.layout
        self.present = np.ones(len(spread), dtype=bool)
        self.offsets = np.zeros((0, 2 * len(network.grid.shown))) if offsets is None else offsets
        self.present[layout.p] = self.present[layout.q] = network.served
        self.spread = np.where(self.present, spread, 0.0)
        self.moving, self.free = self.spread > 0, np.isinf(self.spread)
        self.weight = self.moving / np.where(self.moving, self.spread, 1) ** 2
        self.own = sparse.eye_array(len(spread), format="csr")
        if common is not None:
            shift = sparse.coo_array(common * self.moving[: layout.size])
            cells = shift.col, shift.row + len(spread) - shift.shape[0]
            self.own -= sparse.csr_array((shift.data, cells), self.own.shape)
        self._to_prior = sparse.csr_array(self.own.T @ sparse.diags_array(self.weight) @ self.own)
        kinds = [sensor.quantity for sensor in meters.sensors]
        self.currents = np.array([kind.signal == "current" for kind in kinds], dtype=bool)
        self.ammeters = np.array([kind.is_ammeter for kind in kinds], dtype=bool)
        self._phasor_of = np.zeros(len(meters), dtype=int)
        self._phasor_of[meters.magnitudes] = meters.magnitude_of
        self._phasor_of[meters.angles] = meters.angle_of

        self.rows = np.flatnonzero(abs(network.feed).sum(axis=1))
        ends = np.cumsum([0, 2 * len(self.rows), len(spread), 2 * len(self.rows), len(meters)])
        self.j, self.y, self.a, self.mu = (slice(*ends[k : k + 2]) for k in range(4))
        self.size = int(ends[-1])
        self.offsetting = slice(layout.size, layout.size + len(self.offsets))
        self.small = self.size <= DENSE_UNKNOWNS

        self._place = sparse.eye_array(network.variables.size, dtype=complex).tocsc()[:, self.rows]
        self._factors = Factors(network.matrix)
        self._feed = sparse.csr_array(network.feed[self.rows])
        self._seen = sparse.csr_array(sparse.vstack([network.probe, meters.phasor]))
        if self.small:
            self._to_solution = self._factors.solve(self._place.toarray())
            self._to_seen = self._seen @ self._to_solution
            self._from_seen = self._to_seen.conj().T
        parts = [
            as_real(sparse.csr_array(network.matrix)[self.rows]).T,
            sparse.diags_array(self.moving.astype(float)),
            as_real(self._place),
            sparse.eye_array(len(meters)),
        ]
        self.lift = sparse.csr_array(sparse.block_diag(parts))
        self.lower = sparse.csr_array(self.lift.T)
        self._prepare_adjoints()

    def _prepare_adjoints(self) -> None:
        network, meters = self.network, self.meters
        of = [meters.magnitude_of, meters.angle_of, meters.voltage_of, meters.current_of]
        self._to_phasors = _gather(np.concatenate(of), meters.phasor.shape[0])
        self._to_controls = _gather(network.control, len(network.grid.controls))
        self._to_drives = sparse.csr_array(-self._feed.conj().T)
        self._to_variables = sparse.csr_array(self._seen.conj().T)
        self._to_terms = sparse.csr_array(meters.power.T)
        self._to_inputs = sparse.csr_array(meters.direct.T)

    def unknowns(self, x: Phasors, y: Reals) -> Reals:
        """w at one solution, with no multipliers."""
        fed = (self.network.matrix @ x)[self.rows]
        return np.concatenate([fed.real, fed.imag, y, np.zeros(self.size - self.a.start)])

    def solution(self, w: Reals) -> Phasors:
        """The network's solution x."""
        fed = _complex(w[self.j])
        return self._to_solution @ fed if self.small else self._factors.solve(self._place @ fed)

    def seen(self, w: Reals) -> Phasors:
        """The network's probes, and below them the meters' phasors."""
        seen = self._to_seen @ _complex(w[self.j]) if self.small else self._seen @ self.solution(w)
        seen[np.flatnonzero(~self.network.served)] = 1
        return seen

    def phasors(self, w: Reals, sensors: Flags) -> Phasors:
        """The phasor behind each of these readings of a magnitude or an angle."""
        return self.seen(w)[self.network.probe.shape[0] + self._phasor_of[sensors]]

    def residual(self, w: Reals, seen: Phasors, given: Given) -> Reals:
        """What the conditions lack at w. It is zero at the minimum."""
        probes, u = np.split(seen, [self.network.probe.shape[0]])
        y, per_sigma = w[self.y], 1 / self.meters.std_dev[:, None]
        pull = w[self.mu] * per_sigma
        by_probe, by_input = self._pull_drives(self._to_drives @ _complex(w[self.a]), probes, y)
        by_seen = np.concatenate([by_probe, self._pull_readings(pull, u)])
        if self.small:
            by_fed = self._from_seen @ by_seen
        else:
            by_fed = self._factors.solve(self._to_variables @ by_seen, trans="H")[self.rows]
        fed = self._feed @ self.network.drives(probes.T, y.T).T
        miss = self.misses(w, seen, given)
        by_input += self._to_inputs @ pull
        prior = self._to_prior @ (y - given.mean) - by_input
        lack = np.concatenate([-by_fed.real, -by_fed.imag, prior, fed.real, fed.imag, miss])
        lack[self.j] -= w[self.a]
        lack[self.a] -= w[self.j]
        lack[self.mu] -= w[self.mu]
        return lack

    def misses(self, w: Reals, seen: Phasors, given: Given) -> Reals:
        """The readings' residuals at w, in σ."""
        meters, u = self.meters, seen[self.network.probe.shape[0] :]
        miss = given.readings - meters.read_phasors(u.T, w[self.y].T).T
        directed = np.abs(u[meters.angle_of]) > VANISHING  # any angle suits no current
        miss[meters.angles] = ((miss[meters.angles] + 180) % 360 - 180) * directed
        miss *= given.used / meters.std_dev[:, None]
        return miss

    def _pull_drives(self, pull: Phasors, probes: Phasors, y: Reals) -> tuple[Phasors, Reals]:
        """The gradient of Re(pullᴴ drives) in the probes and in y."""
        network, at = self.network, self.network.grid.layout
        loads = len(network.served)
        on_loads, on_controls, on_sources = np.split(pull, [loads, len(probes)])
        inverse = 1 / probes[:loads]
        by_power = on_loads * inverse
        by_voltage = -np.conj(by_power * inverse * _complex(y[: at.q.stop]))
        geared = on_controls * network.gain.conj()[:, None]
        moved = (y[at.controls] - network.normal[:, None])[network.control]
        by_position = self._to_controls @ (geared.conj() * probes[loads:]).real
        by_input = [by_power.real, -by_power.imag, on_sources.real, by_position, 0 * y[at.size :]]
        return np.concatenate([by_voltage, geared * moved]), np.concatenate(by_input)

    def _pull_readings(self, pull: Reals, u: Phasors) -> Phasors:
        """The gradient of pullᵀ h in the phasors u."""
        meters = self.meters
        sized, turned = u[meters.magnitude_of], u[meters.angle_of]
        on_terms = self._to_terms @ pull
        parts = [
            sized * (pull[meters.magnitudes] / (np.abs(sized) + TINY)),
            turned * (1j * np.degrees(pull[meters.angles]) / (np.abs(turned) + VANISHING) ** 2),
            u[meters.current_of] * on_terms.conj(),
            u[meters.voltage_of] * on_terms,
        ]
        return self._to_phasors @ np.concatenate(parts)


def _complex(stacked: Reals) -> Phasors:
    """The phasors whose real parts lie above their imaginary parts."""
    half = len(stacked) // 2
    values = np.empty((half, *stacked.shape[1:]), dtype=complex)
    values.real, values.imag = stacked[:half], stacked[half:]
    return values


def _gather(targets: Indices, size: int) -> sparse.csr_array:
    """The matrix that adds row k to row targets[k]."""
    count = len(targets)
    return sparse.csr_array((np.ones(count), (targets, np.arange(count))), shape=(size, count))
