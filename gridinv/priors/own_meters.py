"""Customers' own meters, which are far better evidence of their loads than any prior.

A home's load is not Gaussian: a charger or new solar puts it far outside what the file or a history
says. So such a reading is rejected only if the other readings contradict it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from gridinv.physics.arrays import Indices, stack
from gridinv.physics.grid import Grid
from gridinv.physics.network import Variables
from gridinv.physics.sensors import Sensor, View
from gridinv.priors.loads import load_sizes

# Least squares lets a metered load be this many times its size from its prior.
_ROOM = 1.5


class OwnMeters(NamedTuple):
    """The first meter of each load's P, and of its Q.

    Attributes:
        directions: (meters, inputs): the change of the loads that adds one to each reading.
        room: (inputs, meters): more codes for a load prior, one for each meter.
    """

    sensors: Indices
    directions: sparse.csr_array
    room: sparse.csr_array

    @classmethod
    def of(cls, grid: Grid, sensors: Sequence[Sensor], views: Sequence[View]) -> "OwnMeters":
        currents, sizes = Variables(grid).loads, load_sizes(grid)
        found, rows, spreads, claimed = [], [], [], set[int]()
        for j, (sensor, view) in enumerate(zip(sensors, views, strict=True)):
            drawn = [term for _, current in view.terms for term in current]
            if not sensor.quantity.is_power or any(k not in currents for k, _ in drawn):
                continue
            signs = {k - currents.start: complex(weight).real for k, weight in drawn} | dict(
                view.loads
            )
            first = grid.layout.q.start * (sensor.quantity.part == "imaginary")
            if signs and claimed.isdisjoint(inputs := [first + k for k in signs]):
                own = sizes[list(signs)] ** 2
                rows.append(list(zip(inputs, own * list(signs.values()) / own.sum(), strict=True)))
                spreads.append(_ROOM * np.sqrt(own.sum()))
                found.append(j)
                claimed.update(inputs)
        directions = sparse.csr_array(stack(rows, grid.layout.size).real)
        room = sparse.csr_array(directions.T * np.array(spreads))
        return cls(np.array(found, dtype=int), directions, room)
