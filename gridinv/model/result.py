"""Estimates with the user's labels. Each table is made when it is first asked for."""

from functools import cached_property

import numpy as np
import pandas as pd

from gridinv.errors import OptionError
from gridinv.inference.estimate import Estimate
from gridinv.inference.posterior import Posterior
from gridinv.inference.statuses import FAILED, REASONS, STATUSES, Cause
from gridinv.model.studies import Studies
from gridinv.physics.arrays import Indices
from gridinv.physics.derived.unbalance import unbalance_percent
from gridinv.readings.times import time_order
from gridinv.results.equipment import (
    Positions,
    changes,
    control_positions,
    domain_probability,
    switch_positions,
)
from gridinv.results.expected import expected_readings, expected_spread
from gridinv.results.flows import BranchTables
from gridinv.results.misfit import misfit_notes
from gridinv.results.outages import outages
from gridinv.results.rejections import rejections
from gridinv.results.voltages import LineToLine, base_volts, line_to_line


class Result(Studies):
    """What `Model.estimate` returns. Each table has a row a snapshot, in the readings' order.

    The tables of nodes have a column a bus, or a (bus, phase). A dead node, and a snapshot that
    `failed`, have NaN. The tables of probabilities give that of the position reported.

    Attributes:
        outcome, time: The way in for gridinv's own tools, as are `equipment`, `flows` and
            `line_to_line`. They are not part of the public interface.
    """

    def __init__(self, estimate: Estimate, time: pd.Index) -> None:
        self.estimate, self.time = estimate, time

    def __len__(self) -> int:
        return len(self.time)

    def __repr__(self) -> str:
        counts = ", ".join(f"{n} {name}" for name, n in self.status.value_counts().items() if n)
        return f"<Result for {self.grid.name!r}: {counts}>"

    @property
    def measured(self) -> "Result":
        """The estimate that a what-if starts from, or else this result. For gridinv's own tools."""
        return self

    @property
    def posterior(self) -> Posterior:
        return self.estimate.posterior

    @cached_property
    def notes(self) -> tuple[str, ...]:
        """What the user should know about the readings as a whole."""
        return tuple(dict.fromkeys([*misfit_notes(self.estimate), *self.estimate.notes]))

    # The voltages are copies: other tables are made from them later, and the caller may edit these.
    @cached_property
    def vm_pu(self) -> pd.DataFrame:
        return self._table(self.estimate.vm.copy(), self.grid.labels)

    @cached_property
    def va_degree(self) -> pd.DataFrame:
        return self._table(self.estimate.va.copy(), self.grid.labels)

    @cached_property
    def vm_std_pu(self) -> pd.DataFrame:
        return self._table(self.estimate.vm_std, self.grid.labels)

    @cached_property
    def va_std_degree(self) -> pd.DataFrame:
        return self._table(self.estimate.va_std, self.grid.labels)

    @cached_property
    def vm_v(self) -> pd.DataFrame:
        """In volts: line to line on a balanced grid, and else from each phase to earth."""
        return self._table(self.estimate.vm * base_volts(self.grid), self.grid.labels)

    @cached_property
    def vm_std_v(self) -> pd.DataFrame:
        return self._table(self.estimate.vm_std * base_volts(self.grid), self.grid.labels)

    @cached_property
    def line_to_line(self) -> LineToLine:
        return line_to_line(self.estimate)

    @cached_property
    def vm_ll_pu(self) -> pd.DataFrame:
        """Between two phases, over the nominal. Columns are (bus, `ab`, `bc` or `ca`)."""
        return self._table(self.line_to_line.vm.copy(), self.line_to_line.labels)

    @cached_property
    def vm_ll_std_pu(self) -> pd.DataFrame:
        return self._table(self.line_to_line.vm_std.copy(), self.line_to_line.labels)

    @cached_property
    def vm_ll_v(self) -> pd.DataFrame:
        return self._table(
            self.line_to_line.vm * self.line_to_line.base_v, self.line_to_line.labels
        )

    @cached_property
    def vm_ll_std_v(self) -> pd.DataFrame:
        return self._table(
            self.line_to_line.vm_std * self.line_to_line.base_v, self.line_to_line.labels
        )

    @cached_property
    def va_ll_degree(self) -> pd.DataFrame:
        return self._table(self.line_to_line.va.copy(), self.line_to_line.labels)

    @cached_property
    def va_ll_std_degree(self) -> pd.DataFrame:
        return self._table(self.line_to_line.va_std.copy(), self.line_to_line.labels)

    @cached_property
    def p_mw(self) -> pd.DataFrame:
        """The power drawn at each node, shunts included."""
        return self._table(self.estimate.power.real, self.grid.labels)

    @cached_property
    def q_mvar(self) -> pd.DataFrame:
        return self._table(self.estimate.power.imag, self.grid.labels)

    @cached_property
    def unbalance_percent(self) -> pd.DataFrame:
        """The negative sequence over the positive, at each three-phase bus."""
        if not isinstance(self.grid.labels, pd.MultiIndex):
            raise OptionError(f"Grid {self.grid.name!r} is balanced, so it has no unbalance.")
        buses, values = unbalance_percent(self.grid.labels, self.estimate.vm, self.estimate.va)
        return self._table(values, buses)

    @cached_property
    def status(self) -> pd.Series:
        """`ok`, `corrected`, `suspect` or `failed`."""
        return self._series("status", self.estimate.status, list(STATUSES))

    @cached_property
    def status_code(self) -> pd.Series:
        """The status as a number: 3 for `ok`, down to 0 for `failed`."""
        return pd.Series(FAILED - self.estimate.status, self.time.view(), name="status_code")

    @cached_property
    def reason(self) -> pd.Series:
        """Why a snapshot is not `ok`, or "" if it is."""
        return self._series("reason", self.estimate.cause, [REASONS[cause] for cause in Cause])

    @cached_property
    def domain(self) -> pd.Series:
        """The likeliest switching state, such as `normal` or `151-300 closed, 60-160 open`."""
        names = self.estimate.params.domain_names
        return self._series("domain", self._unless_failed(self.estimate.answer.state), names)

    @cached_property
    def domain_probability(self) -> pd.DataFrame:
        """The probability of each switching state that the model knows, or found."""
        names = pd.Index(self.estimate.params.domain_names, name="domain")
        return self._table(domain_probability(self.estimate), names)

    @cached_property
    def solver(self) -> pd.Series:
        """The model's method, or `robust wls` where that had to look again."""
        names = [self.estimate.params.method, "robust wls"]
        return self._series("solver", self._unless_failed(self.estimate.answer.robust), names)

    @cached_property
    def rejected(self) -> pd.DataFrame:
        """A row for each reading that was not used: time, sensor, value, expected, reason."""
        return rejections(self.estimate, self.time)

    @cached_property
    def expected(self) -> pd.DataFrame:
        """What each sensor should read, in its own unit, whether or not it gave a reading."""
        values = expected_readings(self.estimate, np.arange(len(self)))
        return self._by_sensor(values / self.estimate.params.recorded_as[1])

    @cached_property
    def expected_std(self) -> pd.DataFrame:
        """One standard deviation of a reading about `expected`, with the meter's own noise."""
        unit = np.abs(self.estimate.params.recorded_as[1])
        return self._by_sensor(expected_spread(self.estimate) / unit)

    def _by_sensor(self, values: np.ndarray) -> pd.DataFrame:
        params = self.estimate.params
        names = pd.Index([sensor.name for sensor in params.sensors], name="sensor")
        return self._table(values[:, np.argsort(params.recorded_as[0])], names)

    @cached_property
    def equipment(self) -> list[Positions]:
        controls = (control_positions(self.estimate, k) for k in ("tap", "capacitor"))
        return [switch_positions(self.estimate), *controls]

    @property
    def switches(self) -> pd.DataFrame:
        """Whether each switch is closed."""
        return self._of_equipment(0, "position")

    @property
    def switch_probability(self) -> pd.DataFrame:
        return self._of_equipment(0, "probability")

    @property
    def taps(self) -> pd.DataFrame:
        """The position of each tap changer."""
        return self._of_equipment(1, "position")

    @property
    def tap_probability(self) -> pd.DataFrame:
        return self._of_equipment(1, "probability")

    @property
    def capacitors(self) -> pd.DataFrame:
        """How many steps of each capacitor are on."""
        return self._of_equipment(2, "position")

    @property
    def capacitor_probability(self) -> pd.DataFrame:
        return self._of_equipment(2, "probability")

    @cached_property
    def changes(self) -> pd.DataFrame:
        """A row for each move of a switch, tap or capacitor, from its normal position onwards.

        The columns are time, kind, name, before, after and probability.
        """
        order = np.arange(len(self))[time_order(self.time)]
        return changes(self.estimate, self.equipment, self.time, order)

    @cached_property
    def outages(self) -> pd.DataFrame:
        """A row for each outage: start, end, devices, probability, buses and load_mw.

        `end` is the first snapshot after it, and is empty if there is none. `devices` names all
        that would explain the readings. `load_mw` is what the buses drew just before.
        """
        return outages(self.estimate, self.time, np.arange(len(self))[time_order(self.time)])

    @cached_property
    def flows(self) -> BranchTables:
        return BranchTables(self.estimate)

    @cached_property
    def branch_p_mw(self) -> pd.DataFrame:
        """The power into each branch. Columns are (element_type, element, side[, phase])."""
        return self._table(*self.flows.table("branch_p_mw"))

    @cached_property
    def branch_q_mvar(self) -> pd.DataFrame:
        return self._table(*self.flows.table("branch_q_mvar"))

    @cached_property
    def branch_i_ka(self) -> pd.DataFrame:
        return self._table(*self.flows.table("branch_i_ka"))

    @cached_property
    def branch_p_std_mw(self) -> pd.DataFrame:
        return self._table(*self.flows.table("branch_p_std_mw"))

    @cached_property
    def branch_q_std_mvar(self) -> pd.DataFrame:
        return self._table(*self.flows.table("branch_q_std_mvar"))

    @cached_property
    def branch_i_std_ka(self) -> pd.DataFrame:
        return self._table(*self.flows.table("branch_i_std_ka"))

    @cached_property
    def loading_percent(self) -> pd.DataFrame:
        """Each branch's current over its rating. Columns are (element_type, element)."""
        return self._table(*self.flows.table("loading_percent"))

    @cached_property
    def loading_std_percent(self) -> pd.DataFrame:
        return self._table(*self.flows.table("loading_std_percent"))

    @cached_property
    def losses_mw(self) -> pd.DataFrame:
        return self._table(*self.flows.table("losses_mw"))

    @cached_property
    def losses_std_mw(self) -> pd.DataFrame:
        return self._table(*self.flows.table("losses_std_mw"))

    def _of_equipment(self, kind: int, what: str) -> pd.DataFrame:
        one = self.equipment[kind]
        return self._table(getattr(one, what).copy(), pd.Index(one.names, name=one.kind))

    def _unless_failed(self, codes: np.ndarray) -> Indices:
        return np.where(self.estimate.status == FAILED, -1, codes)

    def _table(self, values: np.ndarray, columns: pd.Index) -> pd.DataFrame:
        return pd.DataFrame(values, self.time.view(), columns.view(), copy=False)

    def _series(self, name: str, codes: np.ndarray, names: list[str]) -> pd.Series:
        return pd.Series(
            pd.Categorical.from_codes(codes.copy(), names), self.time.view(), name=name
        )
