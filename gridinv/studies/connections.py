"""The voltage and the power at each customer's connection."""

from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import sparse

from gridinv.inference.estimate import Estimate
from gridinv.inference.linear_model import Effect
from gridinv.inference.posterior import Component, Moments, Posterior
from gridinv.physics.arrays import GROUND, Phasors, Reals
from gridinv.physics.customers import customers_of
from gridinv.physics.grid import Grid
from gridinv.studies.baseline import blocks
from gridinv.studies.limits import DEAD_PU


class Connections(NamedTuple):
    """A column for each of `Grid.loads`: the voltage across it, in pu of its nominal."""

    vm: Reals
    std: Reals

    def by_customer(self, grid: Grid) -> "Connections":
        """A customer on several phases has that of the phase furthest from 1 pu."""
        loads = customers_of(grid).greatest(np.nan_to_num(np.abs(self.vm - 1), nan=-1))
        return Connections(*(np.take_along_axis(own, loads, 1) for own in self))


def across_loads(grid: Grid) -> sparse.csr_array:
    return customers_of(grid).voltages([load.port for load in grid.loads])


def connections(estimate: Estimate) -> Connections:
    """Between a phase and earth it is that node's own. The others take the posterior."""
    grid = estimate.params.grid
    column = dict(zip(grid.shown.tolist(), range(len(grid.shown)), strict=True))
    ports = [load.port for load in grid.loads]
    columns = np.array([column.get(a, -1) if b == GROUND else -1 for a, b in ports], int)
    vm, std = estimate.vm[:, columns], estimate.vm_std[:, columns]
    if len(others := np.flatnonzero(columns < 0)):
        of = across_loads(grid)[others]
        vm[:, others], std[:, others] = estimate.posterior.moments(lambda c: _across(c, of))["vm"]
    dead = ~(vm > DEAD_PU) | np.isnan(estimate.y[:, :1])
    return Connections(np.where(dead, np.nan, vm), np.where(dead, np.nan, std))


def _across(own: Component, of: sparse.csr_array) -> Moments:
    """The phases have the component's own voltages, and the neutrals those of its power flow."""
    grid, nodes = own.params.grid, of.shape[1]
    count, v = len(grid.shown), Posterior(own).mean().x[:, :nodes]
    vm, va = own.answer.targets[:, :count], own.answer.targets[:, count : 2 * count]
    v[:, grid.shown] = np.nan_to_num(vm * np.exp(1j * np.radians(va.astype(float))))
    variance = np.full((len(v), of.shape[0]), np.nan)
    for group, model in own.groups():
        turned = sparse.diags_array(np.exp(-1j * np.angle(of @ model.near.x[:nodes]))) @ of
        errors = model.errors("customers", partial(_along, turned))
        shared = (errors.draws**2).sum(0) + own.setting_variance[group] @ errors.by_setting**2
        variance[group] = shared
        for rows in blocks(group, of.shape[0] * int((~own.used[group]).sum(1).max() + 1)):
            variance[rows] += (errors.without(~own.used[rows]) ** 2).sum(1)
    return {"vm": (np.abs(of @ v.T).T, np.sqrt(variance))}


def _along(turned: sparse.csr_array, effect: Effect) -> Reals:
    return np.ascontiguousarray((turned @ effect.dx[:, : turned.shape[1]].T).real.T)


def customer_power(grid: Grid, y: Reals) -> Phasors:
    """(snapshots, customers), over all the phases of each."""
    places, at = customers_of(grid).places, grid.layout
    loads = np.array([k for place in places for k in place.loads], int)
    first = np.cumsum([0, *(len(place.loads) for place in places)])
    adding = sparse.csr_array((np.ones(len(loads)), loads, first), (len(places), len(grid.loads)))
    return (adding @ (y[:, at.p] + 1j * y[:, at.q]).T).T
