"""Which forecasts a model has for some snapshots: the user's, the grid's own, and a history's."""

from functools import cached_property, lru_cache

import numpy as np
import pandas as pd

from gridinv.errors import ReadingError
from gridinv.physics.arrays import Reals
from gridinv.priors.forecasts import A_YEAR, Forecast, Forecaster, overruled, own_profiles
from gridinv.readings.profiles import Profiles
from gridinv.readings.times import as_dates, seconds
from gridinv.trained.parameters import ModelParameters

_TYPICAL = 600  # so many of a table's times show its range


class Expectations:
    """It keeps the load priors of each forecast, so that their engines are built once."""

    def __init__(self, params: ModelParameters) -> None:
        self._params, self._grid = params, params.grid
        self._users = lru_cache(maxsize=2)(self._forecaster)
        self._flows = np.array([sensor.quantity.is_flow for sensor in params.sensors])
        plant = any(load.profile or load.technology == "solar" for load in self._grid.loads)
        plant &= not params.learned.subset  # so many meters leave a profile little to add
        self.any = plant or params.priors.pattern is not None

    def __call__(self, time: pd.Index, values: Reals, profiles: Profiles | None) -> list[Forecast]:
        """A history's pattern adds nothing to what the meters show, so it serves only in gaps."""
        if profiles is None and not self.any:
            return []
        if (dates := as_dates(time)) is None or dates.hasnans:
            if profiles is not None:
                raise ReadingError(
                    "Profiles need readings with a date and a time, such as 2025-05-05 12:00."
                )
            return []
        forecaster = self._own if profiles is None else self._users(profiles)
        found = [forecaster(dates)] if forecaster else []
        if self._params.priors.pattern is not None and (at := seconds(dates)) is not None:
            gaps = np.asarray(np.isnan(values[:, self._flows]).any(1))
            found += [self._params.priors.pattern(at, gaps)] if gaps.any() else []
        return found

    @cached_property
    def _own(self) -> Forecaster | None:
        expected, filed = own_profiles(self._grid), any(own.profile for own in self._grid.loads)
        return expected and Forecaster("The grid file's profiles" * filed, self._grid, expected)

    def _forecaster(self, profiles: Profiles) -> Forecaster:
        times = profiles.times
        if profiles.coarse:
            times = times[0] + pd.TimedeltaIndex(A_YEAR - A_YEAR[0])
        elif len(times) > _TYPICAL:
            times = times[np.random.default_rng(0).choice(len(times), _TYPICAL, replace=False)]
        expected = overruled(self._grid, profiles, profiles.coarse)
        return Forecaster("The profiles given", self._grid, expected, times)
