"""power-grid-model's asymmetric estimator on a suburb's three-phase network.

It takes no voltmeter on a single phase. In place of the homes' voltmeters it is given one on all
three phases of the transformer's busbar, which the suburb does not have.
"""

from typing import Any

import numpy as np
import power_grid_model as pgm
from power_grid_model.errors import PowerGridBatchError

from gridinv.benchmark.peers.problem import Solver
from gridinv.benchmark.suburb import Suburb
from gridinv.benchmark.tables import Skipped
from gridinv.physics.arrays import Reals

_VOLTMETER_V, _WATTMETER_W = 0.2, 10.0
_MOST_STEPS = 100


class StreetModel:
    """A home's missing power gets that home's mean and spread as a pseudo-measurement."""

    methods = ("iterative_linear", "newton_raphson")

    def __init__(self, suburb: Suburb) -> None:
        street, self._suburb = suburb.street, suburb
        ends = [end for line in street.lines for end in line.ends]
        if any(end.nodes != (1, 2, 3) for end in ends):
            raise Skipped("it is raced only where every line has three phases and no neutral.")
        node = {bus: k for k, bus in enumerate(dict.fromkeys(end.bus for end in ends))}
        self._nodes = [node[home.bus] for home in street.homes.values()]
        self._phases = [home.phases[0] - 1 for home in street.homes.values()]
        self._input: dict[str, np.ndarray] = {}
        self._add("node", len(node), u_rated=1e3 * street.bases_kv[1])
        self._add("source", 1, node=node[street.busbar], status=1, u_ref=1)
        z = np.array([line.km * street.cables[line.cable].ohm_km for line in street.lines])
        own = np.einsum("lkk->l", z) / 3
        mutual = (z.sum((1, 2)) - 3 * own) / 6
        z1, z0 = own - mutual, own + 2 * mutual
        first, second = np.reshape([node[end.bus] for end in ends], (-1, 2)).T
        series = {"r1": z1.real, "x1": z1.imag, "r0": z0.real, "x0": z0.imag}
        plain = {"from_status": 1, "to_status": 1, "c1": 0, "c0": 0, "tan1": 0, "tan0": 0}
        self._add("line", len(z), from_node=first, to_node=second, **series, **plain)
        homes = len(self._nodes)
        loads = self._add("asym_load", homes, node=self._nodes, status=1, type=0)
        at_load = {"measured_terminal_type": pgm.MeasuredTerminalType.load}
        self._add("asym_power_sensor", homes, measured_object=loads, **at_load)
        at_busbar = {"measured_object": node[street.busbar], "u_sigma": _VOLTMETER_V}
        self._add("asym_voltage_sensor", 1, u_measured=street.base_v, **at_busbar)
        self._model = pgm.PowerGridModel(self._input)

    def _add(self, kind: str, count: int, **columns: Any) -> np.ndarray:
        ids = sum(map(len, self._input.values())) + np.arange(count)
        self._input[kind] = array = pgm.initialize_array("input", kind, count)
        for name, values in {"id": ids, **columns}.items():
            array[name] = values
        return ids

    def prepare(self, rows: int, method: str, tolerance: float) -> Solver:
        """For the first rows of the suburb's readings, laid out by column."""
        suburb, on_phase = self._suburb, np.eye(3, dtype=bool)[self._phases]
        powers = {}
        for kind in "pq":
            watts = 1e3 * suburb.readings[[f"{kind}_{home}" for home in suburb.homes]]
            sigma = np.where(watts.isna(), watts.std(), _WATTMETER_W)[:rows, :, None]
            measured = watts.fillna(watts.mean()).to_numpy()[:rows, :, None]
            powers[f"{kind}_measured"] = np.ascontiguousarray(measured * on_phase)
            powers[f"{kind}_sigma"] = np.ascontiguousarray(np.where(on_phase, sigma, _WATTMETER_W))
        busbar = suburb.node_vm_pu[suburb.street.busbar.lower()].to_numpy()[:rows, None]
        volts = np.random.default_rng(0).normal(suburb.street.base_v * busbar, _VOLTMETER_V)
        update: Any = {"asym_power_sensor": powers, "asym_voltage_sensor": {"u_measured": volts}}

        def solve() -> Any:
            try:
                return self._model.calculate_state_estimation(
                    symmetric=False,
                    error_tolerance=tolerance,
                    max_iterations=_MOST_STEPS,
                    calculation_method=method,
                    update_data=update,
                    output_component_types={"node": ["u_pu", "u_angle"]},
                )["node"]
            except PowerGridBatchError as error:
                raise Skipped(f"it fails on {len(error.failed_scenarios)} snapshots.") from error

        return solve

    def voltages(self, answer: Any) -> Reals:
        """Each home's, in pu."""
        return answer["u_pu"][:, self._nodes, self._phases]
