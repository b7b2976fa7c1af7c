"""The part of a `Result` that planners use: customers, and the studies."""

from collections.abc import Callable, Hashable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from gridinv.errors import OptionError
from gridinv.inference.estimate import Estimate
from gridinv.physics.arrays import Reals
from gridinv.physics.customers import customers_of
from gridinv.physics.grid import Grid
from gridinv.studies.basis import Basis, Estimated
from gridinv.studies.connections import Connections, connections, customer_power
from gridinv.studies.limits import Limits
from gridinv.studies.options import row_at

if TYPE_CHECKING:
    from gridinv.model.result import Result


class Studies:
    """A customer is a load or a plant, by its name.

    Attributes:
        basis, connections, inputs: The way in for gridinv's own tools.
    """

    estimate: Estimate
    time: pd.Index

    @property
    def grid(self) -> Grid:
        return self.estimate.params.grid

    @cached_property
    def basis(self) -> Basis:
        return Estimated(self.estimate, self.time)

    @cached_property
    def connections(self) -> Connections:
        return connections(self.estimate)

    @property
    def inputs(self) -> Reals:
        return self.estimate.y

    def _by_customer(self, values: np.ndarray) -> pd.DataFrame:
        return pd.DataFrame(values, self.time.view(), customers_of(self.grid).names.view())

    @cached_property
    def load_vm_pu(self) -> pd.DataFrame:
        """The voltage across each customer's connection: on its phase furthest from 1 pu."""
        return self._by_customer(self.connections.by_customer(self.grid).vm)

    @cached_property
    def load_vm_std_pu(self) -> pd.DataFrame:
        return self._by_customer(self.connections.by_customer(self.grid).std)

    @cached_property
    def load_p_mw(self) -> pd.DataFrame:
        """The power that each customer draws, on all its phases. A plant's is negative."""
        return self._by_customer(customer_power(self.grid, self.inputs).real)

    @cached_property
    def load_q_mvar(self) -> pd.DataFrame:
        return self._by_customer(customer_power(self.grid, self.inputs).imag)

    def what_if(
        self,
        p_mw: Any = None,
        q_mvar: Any = None,
        switches: Any = None,
        taps: Any = None,
        capacitors: Any = None,
    ) -> "Result":
        """Each snapshot again, with extra power and other positions. The rest stays as estimated.

        Each argument is a dict by name, whose values are a number or a Series over time.

        Args:
            p_mw, q_mvar: The extra power drawn, at customers or at buses.
            switches: True for closed.
            taps, capacitors: Positions. The others move as their controllers would.
        """
        from gridinv.model.what_if import WhatIfResult  # it is a Result
        from gridinv.studies.what_if import WhatIf

        return WhatIfResult(self, WhatIf(self.basis, p_mw, q_mvar, switches, taps, capacitors))  # type: ignore[arg-type]

    def hosting_capacity(
        self,
        at: Any = None,
        *,
        limits: Limits = None,
        direction: str = "export",
        shape: Any = None,
        risk: float = 0.05,
        power_factor: float = 1.0,
        volt_var: Any = None,
        progress: Callable[[float], None] | None = None,
    ) -> pd.DataFrame:
        """The most extra power at each place, taken alone, that keeps every snapshot within limits.

        The columns are `p_mw`, the best estimate; `safe_p_mw`, which is too high only with the
        probability `risk`; `limit`, `element` and `time`, which say what binds; and `remark`.

        Args:
            at: Customers or buses. By default, every customer.
            limits: The lowest and the highest voltage, in pu or as in ("216V", "253V").
            direction: `export` or `import`. The figures are positive in it.
            shape: A Series over time that multiplies the power. Snapshots at 0 do not count.
            power_factor: Below 1 it absorbs reactive power. A negative one feeds it.
            volt_var: Pairs of a voltage in pu and the reactive power fed, as a share of the
                capacity. True is the default curve of IEEE 1547-2018, category B.
            progress: Takes the share done, from 0 to 1.
        """
        from gridinv.studies.capacity import hosting_capacity
        from gridinv.studies.inverters import Inverter

        inverter = Inverter.of(power_factor, volt_var)
        return hosting_capacity(self.basis, at, limits, direction, shape, risk, inverter, progress)

    def envelopes(
        self,
        customers: Any,
        *,
        limits: Limits = None,
        direction: str = "export",
        share: str = "equal",
        most_mw: Any = None,
        risk: float = 0.05,
        progress: Callable[[float], None] | None = None,
    ) -> pd.DataFrame:
        """The net power that each of some customers may have in each snapshot, in place of its own.

        Wherever each then stands between zero and its envelope, some limit is broken with the
        probability `risk` at the most. Their reactive power stays as estimated. A `suspect` or
        `failed` snapshot gets zeros.

        Args:
            share: `equal`, `proportional` to `most_mw`, or for the greatest `total`.
            most_mw: The most that each may have: one number, or a number or a Series for each.
        """
        from gridinv.studies.envelopes import envelopes

        return envelopes(self.basis, customers, limits, direction, share, most_mw, risk, progress)

    def save_snapshot(self, time: Hashable, grid: Any, path: str | Path) -> None:
        """Write the user's own grid with one snapshot's loads, plant, source and positions.

        Args:
            time: A snapshot's time, or its number.
            grid: The file, built-in name or pandapower network that the model was trained on.
            path: A `.json` file for pandapower. For OpenDSS, a `.dss` script to redirect after
                the model's own. With no grid, it is a whole OpenDSS model.
        """
        from gridinv.adapters.recovered import is_recovered, write_solved_model
        from gridinv.adapters.snapshot import write_snapshot
        from gridinv.studies.snapshot import solved_case

        row = row_at(self.time, time, exact=True)
        if not self.basis.solved[row]:
            raise OptionError(f"The snapshot at {self.time[row]} has no estimate. Choose another.")
        case = solved_case(self.basis, row, self.estimate.params)
        if is_recovered(self.grid):
            write_solved_model(case, str(self.time[row]), Path(path))
        elif grid is None:
            raise OptionError("Give as `grid` the file or network that the model was trained on.")
        else:
            write_snapshot(grid, case, str(self.time[row]), Path(path))
