"""A trained model inside pandapower's `run_timeseries` and `run_control`.

Both `run=` functions fill `net.res_bus_est`. Its values are NaN unless the status is `ok` or
`corrected`, since a controller that reads a voltage does not ask how good it is.
"""

import logging
from collections import Counter
from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np
import pandapower as pp
import pandas as pd
from pandapower.control.basic_controller import Controller

from gridinv.adapters.pandapower.timeseries_sensors import NetSensors
from gridinv.errors import GridError, OptionError, ReadingError, listing
from gridinv.inference.statuses import STATUS_CODES
from gridinv.io.sensors import read_sensors
from gridinv.model.model import Model, Snapshot
from gridinv.model.tracker import Tracker
from gridinv.physics.arrays import Reals
from gridinv.readings.times import seconds_of
from gridinv.readings.timing.reports import SECOND, Span, span_of
from gridinv.simulation.streams import whole_number

__all__ = ["EstimateControl", "MeasuredRun", "SimulatedRun", "TrackerControl"]

_log = logging.getLogger(__name__)

_RES_BUS = pd.Index(["vm_pu", "va_degree", "p_mw", "q_mvar"])
_VALUES = (*_RES_BUS, "vm_std_pu", "va_std_degree")
_COLUMNS = pd.Index([*_VALUES, "status_code"])
_CONTROL = "_estimate_control"  # the key in a net of the EstimateControl that is at work
_TRACKER = "_tracker_control"  # and of the TrackerControl
_FIRST_LEVEL = -1_000_000  # before any other controller


class _Run:
    """Estimates at each call, and fills `res_bus_est`.

    Attributes:
        snapshot: The latest estimate, with its status, domain and rejected readings, and its
            values even if they are suspect. None before the first, or if the call raised.
    """

    def __init__(self, model: Model) -> None:
        if not isinstance(model, Model):
            raise OptionError(
                f"A {type(model).__name__} is not a model. Use gridinv.train or gridinv.load_model."
            )
        if model.grid.labels.nlevels > 1:
            raise GridError(
                f"The model of {model.grid.name!r} has phases, and res_bus_est has none. "
                "Train on the pandapower network, or call Model.estimate_one at each step."
            )
        self.snapshot: Snapshot | None = None
        self._model = model
        self._scale = np.array([sensor.scale for sensor in model.params.sensors])
        self._buses, self._rows = pd.Index([]), np.zeros(0, dtype=int)

    def __call__(self, net: Any, **options: Any) -> None:
        control = net.get(_CONTROL)
        if control is not None:
            control._restore(net)
        self.snapshot = None
        try:
            self._find_buses(net.bus.index)
            values, tracking = self._read(net, options) / self._scale, net.get(_TRACKER)
            if tracking is None:
                self.snapshot = self._model.estimate_one(values)
            else:
                self.snapshot = tracking._estimate(self._model, values)
        finally:
            net["res_bus_est"] = self._table(net.bus.index)
        net["converged"] = True
        if control is not None and control._in_service(net):
            control._show(net)
            control._served = True

    def _read(self, net: Any, options: dict[str, Any]) -> Reals:
        """A value for each sensor, in pandapower's units."""
        raise NotImplementedError

    def _find_buses(self, buses: pd.Index) -> None:
        if len(self._rows) and buses.equals(self._buses):
            return
        grid = self._model.grid
        rows = buses.get_indexer(grid.labels)
        if (rows < 0).any():
            raise GridError(
                f"The model of {grid.name!r} has the buses {listing(grid.labels[rows < 0])}, which "
                "net.bus lacks. Use the network that the model was trained on."
            )
        self._buses, self._rows = buses, rows

    def _table(self, buses: pd.Index) -> pd.DataFrame:
        code = STATUS_CODES[self.snapshot.status if self.snapshot else "failed"]
        values = np.full((len(_COLUMNS), len(buses)), np.nan)
        values[-1] = code
        if code >= STATUS_CODES["corrected"]:
            values[:-1, self._rows] = [getattr(self.snapshot, name) for name in _VALUES]
        return pd.DataFrame(values.T, buses, _COLUMNS)


class MeasuredRun(_Run):
    """A `run=` function that estimates from `net.measurement`, and runs no power flow.

    Rows are matched to the model's sensors by `name`, and `value` is in pandapower's units.
    NaN, or no row, is a missing reading.
    """

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._names: list[Any] | None = None
        self._sensors = np.zeros(0, dtype=int)

    def _read(self, net: Any, options: dict[str, Any]) -> Reals:
        table = net.measurement
        if table.empty or "name" not in table or "value" not in table:
            raise ReadingError(
                "net.measurement has no readings. Give it a row with a name and a value for each "
                f"sensor: {listing(self._model.sensors)}."
            )
        if (names := table["name"].tolist()) != self._names:
            self._match(table)
            self._names = names
        values = np.full(len(self._scale), np.nan)
        try:
            values[self._sensors] = table["value"].to_numpy(float, na_value=np.nan)
        except (TypeError, ValueError) as error:
            raise ReadingError(
                f"A value in net.measurement is no number ({error}). Use NaN if it is missing."
            ) from error
        return values

    def _match(self, table: pd.DataFrame) -> None:
        known = pd.Index(self._model.sensors)
        names = table["name"].astype("string").fillna("").str.strip().tolist()
        if not all(names):  # these get the names that training gave them
            names = [sensor.name for sensor in read_sensors(table, self._model.grid)]
        problems = [
            f"net.measurement has {count} rows named {name!r}. Keep one."
            for name, count in Counter(names).items()
            if count > 1
        ]
        if unknown := [name for name in names if name not in known]:
            problems.append(
                f"net.measurement names {listing(map(repr, unknown))}, which the model lacks. "
                f"Remove the rows, or use its sensors' names: {listing(known)}."
            )
        if problems:
            raise ReadingError(*problems)
        if len(absent := known.difference(names, sort=False)):
            _log.warning("net.measurement has no row for %s: they are missing.", listing(absent))
        self._sensors = known.get_indexer(names)


class SimulatedRun(_Run):
    """A `run=` function that solves the power flow, reads the sensors with noise, and estimates.

    The estimator is told nothing but the readings. The noise is drawn afresh at each call.

    Args:
        flow: The power flow that gives the truth. It gets the options of `run_timeseries`.
    """

    def __init__(
        self, model: Model, *, seed: int = 0, flow: Callable[..., object] = pp.runpp
    ) -> None:
        super().__init__(model)
        # run_timeseries reuses the admittance matrices only for a function named runpp.
        self.__name__ = getattr(flow, "__name__", "flow")
        self._flow, self._random = flow, np.random.default_rng(whole_number("seed", seed, 0))
        sensors = model.params.sensors
        self._std_dev = np.array([s.std_dev * (not s.quantity.is_position) for s in sensors])
        self._sensors: NetSensors | None = None

    def _read(self, net: Any, options: dict[str, Any]) -> Reals:
        if options.get("only_v_results"):  # the sensors need the tables that this would skip
            options["only_v_results"] = False
        self._flow(net, **options)
        if not (net["converged"] or net["OPF_converged"]):
            raise pp.LoadflowNotConverged("The power flow that gives the truth did not converge.")
        if self._sensors is None or self._sensors.net is not net:
            self._sensors = NetSensors(self._model.grid, net, self._model.params.sensors)
        return self._random.normal(self._sensors.read(), self._std_dev)


class EstimateControl(Controller):
    """Makes every other controller find the estimate in `res_bus`, in place of the truth.

    It needs a `SimulatedRun` or a `MeasuredRun` as `run=`. The truth is put back once the
    controllers have settled, before OutputWriter logs it.
    """

    def __init__(self, net: Any, *, name: str | None = None, in_service: bool = True) -> None:
        super().__init__(net, name=name, in_service=in_service, level=_FIRST_LEVEL)
        net.controller.at[self.index, "recycle"] = {"trafo": False, "gen": False, "bus_pq": False}
        self._truth: pd.DataFrame | None = None
        self._served = False

    def time_step(self, net: Any, time: Any) -> None:
        """A controller that looks back at the step before finds that step's estimate."""
        if self._served and "res_bus_est" in net:
            self._show(net)

    def initialize_control(self, net: Any) -> None:
        if net.get(_CONTROL, self) is not self:  # a twin, or one left by a run that raised
            net[_CONTROL]._restore(net)
        net[_CONTROL], self._served = self, False

    def is_converged(self, net: Any) -> bool:
        if net[_CONTROL] is self and not self._served:
            self._truth = None
            self.finalize_control(net)
            raise OptionError(
                "EstimateControl has no estimate to give. Pass run=SimulatedRun(model) or "
                "run=MeasuredRun(model) to run_timeseries or run_control."
            )
        return True

    def finalize_control(self, net: Any) -> None:
        self._restore(net)
        net.pop(_CONTROL, None)

    def finalize_step(self, net: Any, time: Any) -> None:
        """A step that did not converge never got to `finalize_control`."""
        self.finalize_control(net)

    def _in_service(self, net: Any) -> bool:
        table = net.controller
        return table["object"].get(self.index) is self and table["in_service"][self.index]

    def _show(self, net: Any) -> None:
        if self._truth is None:
            self._truth = net["res_bus"]
        net["res_bus"] = net["res_bus_est"].reindex(columns=_RES_BUS)

    def _restore(self, net: Any) -> None:
        if self._truth is not None:
            net["res_bus"], self._truth = self._truth, None


class TrackerControl(Controller):
    """Makes a `SimulatedRun` or a `MeasuredRun` estimate through a `Tracker`, by telling the time.

    A reading that is NaN or has no row is then held, and frozen meters are rejected.

    Args:
        tracker: From the run's model.
        step: The time from one time step to the next, if they are numbers and not dates.
    """

    def __init__(
        self,
        net: Any,
        tracker: Tracker,
        step: Span = "15min",
        *,
        name: str | None = None,
        in_service: bool = True,
    ) -> None:
        if not isinstance(tracker, Tracker):
            raise OptionError(f"A {type(tracker).__name__} is not a tracker. Use model.tracker().")
        self._step, self._now = span_of(step, "step") / SECOND, 0.0
        super().__init__(net, name=name, in_service=in_service, level=_FIRST_LEVEL)
        net.controller.at[self.index, "recycle"] = {"trafo": False, "gen": False, "bus_pq": False}
        self.tracker = tracker

    def time_step(self, net: Any, time: Any) -> None:
        self._now = seconds_of(time) * (self._step if isinstance(time, Real) else 1)

    def initialize_control(self, net: Any) -> None:
        net[_TRACKER] = self

    def is_converged(self, net: Any) -> bool:
        return True

    def finalize_control(self, net: Any) -> None:
        net.pop(_TRACKER, None)

    def finalize_step(self, net: Any, time: Any) -> None:
        self.finalize_control(net)

    def _estimate(self, model: Model, values: Reals) -> Snapshot:
        """The runs of one time step revise its readings, and are no repeats."""
        if self.tracker.model is not model:
            raise OptionError("The tracker is another model's. Make it from the model of run=.")
        given = np.isfinite(values)
        return self.tracker.advance(self._now, np.where(given, values, np.nan), given)
