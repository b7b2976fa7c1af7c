"""What a model's sensors read in the caller's own network, after each of its power flows."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from gridinv.adapters.pandapower.results import Results
from gridinv.errors import GridError, listing
from gridinv.physics.arrays import Indices, Reals
from gridinv.physics.grid import Grid, Load
from gridinv.physics.sensors import Sensor


class NetSensors(Results):
    """Exact readings of one snapshot at a time, from only the cells that the sensors need."""

    def __init__(self, grid: Grid, net: Any, sensors: Sequence[Sensor]) -> None:
        super().__init__(grid, net, (), 1)
        self._cells.clear()
        self._readings = [self._reading(sensor) for sensor in sensors]
        self._places: dict[tuple[str, str], tuple[pd.Index, Indices]] = {}

    def read(self) -> Reals:
        """In pandapower's units. A sensor with no supply reads zero."""
        for key in self._cells:
            table = self.net[key[0]]
            cells = table[key[1]].to_numpy(float)[self._rows_of(key, table.index)]
            self._values[key] = np.where(np.isnan(cells), 0, cells)[None]
        with np.errstate(invalid="ignore"):  # the current at a dead bus is 0 / 0
            return self.readings()[0]

    def _rows_of(self, key: tuple[str, str], index: pd.Index) -> Indices:
        if key not in self._places or not self._places[key][0].equals(index):
            labels = pd.Index(self._cells[key])
            rows = index.get_indexer(labels)
            if (rows < 0).any():
                raise GridError(
                    f"net.{key[0]} lacks the rows {listing(labels[rows < 0])}, which the model's "
                    "sensors read. Use the network that the model was trained on."
                )
            self._places[key] = index, rows
        return self._places[key][1]

    def _sum(self, terms: list[tuple[int, Callable[[], Reals]]]) -> Callable[[], Reals]:
        zero = np.zeros(1)
        return lambda: sum((sign * series() for sign, series in terms), zero)

    def _load(self, load: Load, quantity: str) -> Callable[[], Reals]:
        if load is not self._found[load.kind, str(load.index)][0]:
            return self._sum([])  # a ward is two loads, and its result counts both
        return self._sum([(load.sign, self._cell(f"res_{load.kind}", load.index, quantity))])
