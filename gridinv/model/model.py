"""A trained estimator for one grid and one set of sensors."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike

from gridinv import limits
from gridinv.engines.answer import Batch
from gridinv.engines.hardware import choose_device
from gridinv.engines.learned import LearnedEngine
from gridinv.errors import ModelError, OptionError, ReadingError
from gridinv.inference.estimate import Estimate
from gridinv.inference.memory import Memory
from gridinv.inference.screening import Reason
from gridinv.inference.statuses import FAILED, REASONS, STATUSES, Cause
from gridinv.inference.step import Context, Estimator
from gridinv.model.module import EstimatorModule
from gridinv.model.result import Result
from gridinv.model.tracker import Tracker
from gridinv.physics.arrays import Reals
from gridinv.physics.grid import Grid
from gridinv.readings.align import OneRow, align
from gridinv.readings.profiles import Profiles, profiles_of
from gridinv.readings.record import Readings
from gridinv.readings.times import minutes, seconds, time_order
from gridinv.readings.timing.memory import Recalled
from gridinv.readings.units import unit_of
from gridinv.trained.corrections import correction_table, new_corrections
from gridinv.trained.modelfile import read_records, write_records
from gridinv.trained.parameters import METHODS, ModelParameters


class Snapshot:
    """One estimate, with no pandas. Arrays have an entry for each of `Grid.labels`.

    Attributes:
        reason: Why the status is not `ok`, or "".
        domain: "" if the status is `failed`.
        rejected: The names of the sensors whose readings were not used.
    """

    def __init__(self, estimate: Estimate, time: object = None) -> None:
        self._estimate, self._time, params = estimate, time, estimate.params
        self.vm_pu, self.va_degree = estimate.vm[0].copy(), estimate.va[0].copy()
        self.vm_std_pu, self.va_std_degree = estimate.vm_std[0], estimate.va_std[0]
        self.status = STATUSES[estimate.status[0]]
        self.status_code = FAILED - int(estimate.status[0])
        failed = estimate.status[0] == FAILED
        self.reason = REASONS[Cause(estimate.cause[0])]
        self.domain = "" if failed else params.domain_names[estimate.answer.state[0]]
        columns = params.recorded_as[0][estimate.rejected[1]]
        self.rejected = tuple(params.sensors[k].name for k in columns)

    @property
    def frozen(self) -> tuple[str, ...]:
        """Those of `rejected` whose meters are frozen."""
        reasons = zip(self.rejected, self._estimate.rejected[2], strict=True)
        return tuple(name for name, reason in reasons if reason == Reason.FROZEN)

    @property
    def p_mw(self) -> Reals:
        return self._estimate.power[0].real

    @property
    def q_mvar(self) -> Reals:
        return self._estimate.power[0].imag

    @cached_property
    def result(self) -> Result:
        """The same as a `Result` of one row, with all its tables and studies."""
        return Result(self._estimate, pd.Index([self._time or 0], name="time"))


class Model:
    """Make one with `gridinv.train` or `gridinv.load_model`.

    Attributes:
        params: The way in for gridinv's own tools. It is not part of the public interface.
    """

    def __init__(
        self, params: ModelParameters, device: torch.device, by_size: bool = False
    ) -> None:
        self.params, self._by_size = params, by_size
        self._device = torch.device("cpu") if params.method == "wls" else device
        self._scale = np.array([sensor.scale for sensor in params.sensors])

    def __repr__(self) -> str:
        return f"<Model {self.method} for {self.grid.name!r}: {len(self._scale)} sensors>"

    def __getstate__(self) -> dict[str, object]:
        """A copy builds its own estimator, which holds factorisations and compiled code."""
        return {name: value for name, value in vars(self).items() if name != "estimator"}

    @property
    def grid(self) -> Grid:
        return self.params.grid

    @property
    def sensors(self) -> tuple[str, ...]:
        """The sensors' names, in the order that `estimate_one` and `module` take their readings."""
        return tuple(sensor.name for sensor in self.params.sensors)

    @property
    def method(self) -> str:
        return self.params.method

    @property
    def device(self) -> str:
        """Where the estimates are computed. With `auto`, small batches stay on the CPU."""
        return str(self._device)

    @property
    def domains(self) -> tuple[str, ...]:
        """The switching states that the model tells apart."""
        return tuple(self.params.domain_names)

    @property
    def notes(self) -> tuple[str, ...]:
        """What the user should know about how the grid was read and the model trained."""
        return (*self.grid.notes, *self.params.notes)

    @property
    def calibration(self) -> pd.DataFrame:
        """Each sensor's `bias` at its usual reading and its `std_dev`, and their `unit`."""
        params = self.params
        unit = params.recorded_as[1]
        bias = params.stats.bias + params.stats.typical * (self._scale / np.abs(unit) - 1)
        columns = {
            "bias": bias / self._scale,
            "std_dev": params.stats.noise / self._scale,
            "unit": [unit_of(sensor) for sensor in params.sensors],
        }
        return pd.DataFrame(columns, pd.Index(self.sensors, name="sensor"))

    @property
    def corrections(self) -> pd.DataFrame:
        """What the history showed to be wrong with the grid file and the meters, worst first.

        The columns are kind, element, filed, learned, std_dev, probability, finding, since and
        elements.
        """
        return correction_table(self.params.calibration.corrections)

    def corrections_since(self, earlier: "Model") -> pd.DataFrame:
        """The findings that only one of two models has, with `change` as `new` or `gone`."""
        now, before = (own.params.calibration.corrections for own in (self, earlier))
        new, gone = new_corrections(now, before), new_corrections(before, now)
        return correction_table(new + gone).assign(change=["new"] * len(new) + ["gone"] * len(gone))

    def estimate(
        self,
        readings: pd.DataFrame | None,
        *,
        profiles: pd.DataFrame | None = None,
        smooth: bool = False,
        **options: Any,
    ) -> Result:
        """Estimate each snapshot.

        Args:
            readings: A row a snapshot and a column a sensor; long, as time, name and value; or a
                meter export. With None, the snapshots are those of `profiles`, ahead of any
                reading.
            profiles: Forecasts or billing data, laid out like readings, by load.
            smooth: Let neighbouring snapshots inform the switches, taps and capacitors.
            options: How the readings are read: `every`, `timezone`, `stamps`, `columns`,
                `skip_unknown`, `dayfirst`, `yearfirst`, `decimal` and `interval`.
        """
        if readings is None:
            return self._ahead(_profiles(profiles, self.grid, **options))
        aligned = align(
            readings, self.params.sensors, self.grid, self.params.stats.spread, **options
        )
        forecast = _profiles(profiles, self.grid, **options)
        notes = [*aligned.notes, *(forecast.notes if forecast else ())]
        time, estimate = self._estimate(aligned, smooth, forecast)
        notes += self.estimator.engines.notes
        return Result(
            replace(estimate, notes=(*estimate.notes, *notes)) if notes else estimate, time
        )

    def _ahead(self, profiles: Profiles | None) -> Result:
        if profiles is None:
            raise ReadingError("There are no readings. Give some, or profiles to look ahead by.")
        time = profiles.times
        limits.VALUES.check(
            len(time) * (4 * len(self.grid.shown) + self.grid.layout.size), "The result"
        )
        forecast = self.estimator.expectations(
            time, np.zeros((len(time), len(self._scale))), profiles
        )[0]
        if (forecast.group < 0).any():
            raise ReadingError(
                f"The profiles lack most of their loads at {time[forecast.group.argmin()]}. Fill "
                "that row, or leave it out."
            )
        return Result(replace(self.estimator.ahead(forecast), notes=profiles.notes), time)

    def estimate_one(self, values: ArrayLike | Mapping[str, float]) -> Snapshot:
        """Estimate one snapshot from a value for each of `sensors`, NaN if it is missing.

        A Series, a dict or a named tuple is matched by name.
        """
        row = self._one_row(values)[0][None] * self._scale
        return Snapshot(self.estimator.step(Batch(row)))

    def tracker(
        self, path: str | Path | None = None, *, profiles: pd.DataFrame | Profiles | None = None
    ) -> Tracker:
        """A live estimator with a memory: a new one, or the one that `Tracker.save` wrote."""
        return Tracker(self, path, _profiles(profiles, self.grid))

    def _snapshot(
        self, recalled: Recalled, time: object, profiles: Profiles | None, memory: Memory
    ) -> Snapshot:
        added_std = None if recalled.added_std is None else (recalled.added_std * self._scale)[None]
        batch = Batch((recalled.values * self._scale)[None], added_std)
        stuck = None if recalled.frozen is None else recalled.frozen[None]
        expectations, forecasts = self.estimator.expectations, []
        if (expectations.any or profiles) and time is not None:
            forecasts = expectations(pd.Index([time]), batch.values, profiles)
        context = Context(stuck=stuck, forecasts=forecasts)
        return Snapshot(self.estimator.step(batch, context, memory), time)

    def module(self, dtype: torch.dtype = torch.float32, *, wait: bool = True) -> EstimatorModule:
        """The estimator as a differentiable torch module, on the model's device.

        Args:
            wait: With False, no call after the first waits for the GPU. That takes float32 and no
                gradients, and at most 16 missing or rejected readings in a snapshot.
        """
        if self.method == "wls":
            raise OptionError("The method wls does not run in torch. Train with ciirl or dipdnn.")
        if dtype not in (torch.float32, torch.float64):
            raise OptionError(f"{dtype} cannot resolve a voltage. Use torch.float32 or float64.")
        if not wait and dtype != torch.float32:
            raise OptionError(f"wait=False takes torch.float32, not {dtype}.")
        nodes, loads = len(self.grid.shown), len(self.grid.loads)
        limits.DENSE_SIZE.check(max(nodes, loads) * loads, f"Grid {self.grid.name!r}")
        if self.params.learned.subset:
            raise OptionError(
                f"With {len(self._scale):,} sensors, part of an estimate does not run in torch. "
                "Use `estimate`, or train with fewer sensors."
            )
        with torch.inference_mode(False):  # or it could give no gradients later
            return EstimatorModule(LearnedEngine(self.params, dtype, self._device, wait))

    def save(self, path: str | Path) -> None:
        """Write the model, with its grid and sensors, to one safetensors file."""
        write_records(self.params, path)

    @cached_property
    def _one_row(self) -> OneRow:
        return OneRow(self.params.sensors, self.grid)

    @cached_property
    def estimator(self) -> Estimator:
        """The way in for gridinv's own tools. It is not part of the public interface."""
        return Estimator(self.params, self._device, self._by_size)

    def _estimate(
        self, aligned: Readings, smooth: bool, profiles: Profiles | None = None
    ) -> tuple[pd.Index, Estimate]:
        """The times and the estimate, with no note that would hold only of a whole history."""
        time, values = aligned.time, aligned.values
        if not len(values):
            raise ReadingError("The readings have no rows. Give at least one snapshot.")
        held = len(values) * (4 * len(self.grid.shown) + self.grid.layout.size)
        limits.VALUES.check(held, "The result")
        order = time_order(time)
        own = aligned if isinstance(order, slice) else aligned.take(order)
        added_std = None if own.added_std is None else own.added_std * self._scale
        batch = Batch(own.values, added_std, minutes(own.time) if smooth else None)
        forecasts = self.estimator.expectations(own.time, own.values, profiles)
        estimate = self.estimator.step(
            batch, Context(seconds(own.time), own.held, forecasts=forecasts)
        )
        return time, estimate if isinstance(order, slice) else estimate.take(np.argsort(order))


def _profiles(table: pd.DataFrame | Profiles | None, grid: Grid, **options: Any) -> Profiles | None:
    if isinstance(table, pd.DataFrame):
        return profiles_of(table, grid, **options)
    if table is None or isinstance(table, Profiles):
        return table
    raise OptionError(
        f"The profiles are a {type(table).__name__}. Give a DataFrame with a column for each load."
    )


def load_model(path: str | Path, *, device: str = "auto") -> Model:
    """Open a model file. `device` is `auto`, `cpu` or `cuda`."""
    params = read_records(path)
    if not isinstance(params, ModelParameters):
        raise ModelError(f"{path} holds no model. Make one with `gridinv train`.")
    if params.method not in METHODS:
        raise ModelError(f"{path} has the method {params.method!r}. Upgrade gridinv.")
    return Model(params, choose_device(device), device == "auto")
