"""power-grid-model's state estimator, built from a balanced `Grid` in its normal state."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import power_grid_model as pgm
from power_grid_model.errors import PowerGridBatchError

from gridinv.benchmark.peers.balanced import joined
from gridinv.benchmark.peers.problem import Problem, Solver
from gridinv.benchmark.tables import Skipped
from gridinv.physics.arrays import Reals
from gridinv.physics.grid import Branch, Grid
from gridinv.physics.sensors import Sensor
from gridinv.physics.topology import live_nodes

# Every node is rated at this voltage, so that an ohm is one per unit on 1 MVA.
_VOLTS, _WATTS = 1e3, 1e6
_HERTZ = 50
_MOST_STEPS = 100


class PowerGridModel:
    """The peer's model, built once.

    Args:
        symmetric: If false, it solves all three phases. The grid must then have lines alone.
    """

    methods = ("iterative_linear", "newton_raphson")

    def __init__(self, grid: Grid, sensors: Sequence[Sensor], *, symmetric: bool = True) -> None:
        if any(tap.ratio != 1 for tap in grid.taps) or len(grid.sources) > 1:
            raise Skipped("the grid has several sources, or a tap changer outside its transformer.")
        self._grid, self._symmetric = grid, symmetric
        self._problem = Problem(grid, sensors)
        self._node = joined(grid)
        self._live = live_nodes(grid, grid.closed)[grid.shown]
        self._input: dict[str, list[Any]] = {}
        self._add("node", self._node.max() + 1, u_rated=_VOLTS)
        self._add("source", 1, node=self._node[grid.sources[0].nodes[0]], status=1, u_ref=1)
        for bank in grid.capacitors:
            self._add_shunt(bank.ports[0][0], bank.position * bank.admittance)
        self._add_sensors([self._add_branch(branch) for branch in grid.branches])
        data = {kind: np.concatenate(parts) for kind, parts in self._input.items()}
        self._model = pgm.PowerGridModel(data, system_frequency=_HERTZ)

    def _add(self, kind: str, count: int, **columns: Any) -> np.ndarray:
        """Add components, and return their ids."""
        array = pgm.initialize_array("input", kind, count)
        array["id"] = sum(
            len(part) for parts in self._input.values() for part in parts
        ) + np.arange(count)
        for name, values in columns.items():
            array[name] = values
        self._input.setdefault(kind, []).append(array)
        return array["id"]

    def _add_shunt(self, node: int, y: complex) -> int:
        parts = {"g1": y.real, "b1": y.imag, "g0": y.real, "b0": y.imag}
        return self._add("shunt", 1, node=self._node[node], status=1, **parts)[0]

    def _add_branch(self, branch: Branch) -> int:
        """A π behind an ideal transformer of ratio n has y_ff = y_tt / |n|², y_tf = −1 / (z n)."""
        if len(branch.nodes) == 1:
            return self._add_shunt(branch.nodes[0], branch.admittance[0, 0])
        if len(branch.nodes) > 2:
            raise Skipped(f"{branch.kind} {branch.index} has more than two ends.")
        (y_ff, y_ft), (y_tf, y_tt) = branch.admittance
        first, second = self._node[list(branch.nodes)]
        ends = {"from_node": first, "to_node": second, "from_status": 1, "to_status": 1}
        n = np.sqrt(abs(y_tt / y_ff) * y_ft / y_tf)
        n *= np.sign((-y_tf * n / y_tt).real)
        z, shunt = -1 / (y_tf * n), 2 * (y_tt + y_tf * n)
        if self._symmetric:
            parts = {"g1": shunt.real, "b1": shunt.imag, "k": abs(n), "theta": np.angle(n)}
            return self._add("generic_branch", 1, **ends, r1=z.real, x1=z.imag, **parts)[0]
        line = {"r": z.real, "x": z.imag, "c": shunt.imag / (2 * np.pi * _HERTZ), "tan": 0}
        both = {f"{name}{sequence}": value for name, value in line.items() for sequence in "10"}
        return self._add("line", 1, **ends, **both)[0]

    def _add_sensors(self, branches: list[int]) -> None:
        grid, problem, terminal = self._grid, self._problem, pgm.MeasuredTerminalType
        self._v, nodes = np.array(problem.voltages, dtype=int).reshape(-1, 2).T
        sigma = _VOLTS * problem.noise[self._v]
        place = {"measured_object": self._node[nodes], "u_measured": _VOLTS, "u_sigma": sigma}
        self._voltmeters = self._add("sym_voltage_sensor", len(nodes), **place)

        def meters(objects: Any, kind: Any, power: Reals, std: Reals) -> np.ndarray:
            values = dict(zip(("p_measured", "q_measured"), _WATTS * power, strict=True))
            values |= dict(zip(("p_sigma", "q_sigma"), _WATTS * std, strict=True))
            place = {"measured_object": objects, "measured_terminal_type": kind}
            return self._add("sym_power_sensor", len(objects), **place, **values)

        self._pq = np.array(list(problem.flows.values()), dtype=int).reshape(-1, 2).T
        sides = [grid.branches[k].sides.index(side) for k, side in problem.flows]  # from is 0
        on = [branches[k] for k, _ in problem.flows]
        flows = meters(on, sides, np.zeros(self._pq.shape), problem.noise[self._pq])
        at = self._node[[load.port[0] for load in grid.loads]]
        loads = self._add(
            "sym_load", len(at), node=at, status=1, type=0, p_specified=0, q_specified=0
        )
        pseudo = problem.loads(np.zeros(len(problem.noise))).reshape(2, -1)
        own = meters(loads, terminal.load, pseudo, problem.load_std.reshape(2, -1))
        self._wattmeters = np.concatenate([flows, own[problem.metered]])

    def prepare(self, values: Reals, method: str, tolerance: float, threads: int) -> Solver:
        """Lay the readings out as it takes them best: by column, and only those that change."""
        problem, count = self._problem, len(values)
        loads = problem.loads(values).reshape(count, 2, -1)[:, :, problem.metered]
        p, q = _WATTS * np.concatenate([values[:, self._pq], loads], axis=2).swapaxes(0, 1)
        columns = {
            "sym_voltage_sensor": {
                "id": self._voltmeters,
                "u_measured": _VOLTS * values[:, self._v],
            },
            "sym_power_sensor": {"id": self._wattmeters, "p_measured": p, "q_measured": q},
        }
        update = {
            kind: {
                name: np.broadcast_to(a, (count, a.shape[-1])).copy() for name, a in part.items()
            }
            for kind, part in columns.items()
            if len(part["id"])
        }

        def solve() -> Any:
            try:
                return self._model.calculate_state_estimation(
                    symmetric=self._symmetric,
                    error_tolerance=tolerance,
                    max_iterations=_MOST_STEPS,
                    calculation_method=method,
                    update_data=update,
                    threading=threads if threads > 1 else -1,
                    output_component_types={"node": ["u_pu", "u_angle"]},
                )["node"]
            except PowerGridBatchError as error:
                first, failed = error.error_messages[0].splitlines()[0], len(error.failed_scenarios)
                raise Skipped(
                    f"it fails on {failed} of {count} snapshots with “{first}”"
                ) from error

        return solve

    def voltages(self, answer: Any) -> tuple[Reals, Reals]:
        """An answer over `Grid.shown`. Of three phases, the first."""
        vm, va = (np.atleast_3d(answer[name])[..., 0] for name in ("u_pu", "u_angle"))
        source, shown = self._grid.sources[0], self._node[self._grid.shown]
        va = np.degrees(va - va[:, self._node[source.nodes[0]], None]) + source.va_degree[0]
        return np.where(self._live, vm[:, shown], np.nan), np.where(
            self._live, va[:, shown], np.nan
        )
