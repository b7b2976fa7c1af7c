"""One snapshot as a case whose power flow gives the estimate's voltages.

The estimate takes the grid's errors to first order, and a grid file takes them in full. So they are
fitted once more: the smallest further errors, by their prior, that close the gap.
"""

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, aslinearoperator, lsmr

from gridinv.adapters.snapshot import SolvedCase
from gridinv.physics.arrays import Phasors, Reals
from gridinv.physics.grid import Grid
from gridinv.physics.network import Network
from gridinv.physics.parameters import Parameters, Places, corrected
from gridinv.physics.powerflow import power_flow
from gridinv.studies.basis import Basis
from gridinv.studies.what_if import ADDED
from gridinv.trained.parameters import ModelParameters

_CLOSE_PU, _ROUNDS, _MOST_STEPS = 1e-4, 4, 200
# A gap of this size at every node weighs as much as one standard deviation of an error.
_GAP_PU = 2e-5


def solved_case(basis: Basis, row: int, params: ModelParameters) -> SolvedCase:
    grid, rows = basis.grid, np.array([row])
    (y,), (number,), (v,) = basis.mean(rows)
    topology, errors = basis.topologies[number], basis.mean_errors(rows)
    at, factor = Places.of(grid), _causes(grid, params)
    y[grid.layout.controls] = y[grid.layout.controls].round()
    for _ in range(_ROUNDS if factor.shape[1] else 0):
        network = Network(corrected(grid, errors), topology.closed, topology.cut)
        stamps = Parameters(network.grid)
        x = power_flow(network, y[None], drawn=True).x[0]
        live = grid.shown[network.live[grid.shown]]
        effect = _effect(network, stamps, x, live)
        unbalance = np.zeros(at.size)
        unbalance[at.unbalance] = errors[at.unbalance]
        gap = np.abs(v[live]) - np.abs(x[live]) - effect @ unbalance
        if not np.abs(gap).max() > _CLOSE_PU:
            break
        by_cause = effect @ aslinearoperator(factor)
        errors = (
            errors
            + factor @ lsmr(by_cause, gap, _GAP_PU * np.sqrt(len(gap)), maxiter=_MOST_STEPS)[0]
        )
    added = np.array([load.kind == ADDED for load in grid.loads], bool)
    power = y[grid.layout.p] + 1j * y[grid.layout.q]
    extra = tuple(
        (load.port, complex(own))
        for load, own in zip(grid.loads, power, strict=True)
        if load.kind == ADDED
    )
    y = y[np.concatenate([~added, ~added, np.ones(len(y) - 2 * len(added), bool)])]
    return SolvedCase(params.grid, params.calibration.edits, errors, y, topology, v, extra)


def _causes(grid: Grid, params: ModelParameters) -> sparse.csr_array:
    """The errors that may be fitted, (errors, causes).

    An estimate averages over a tap's positions, so its ratio may move by a part of a step.
    """
    at, uncertainty = Places.of(grid), params.priors.uncertainty
    step = {pole[1]: abs(tap.step / tap.ratio) for tap in grid.taps for pole in tap.poles}
    steps = np.zeros(at.size)
    for k, branch in enumerate(grid.branches):
        steps[at.ratio.start + k] = max(step.get(node, 0) for node in branch.nodes)
    parts = [sparse.diags_array(steps / 2, format="csc")[:, np.flatnonzero(steps)]]
    parts += [uncertainty.factor[: at.size]] if uncertainty else []
    return sparse.csr_array(sparse.hstack(parts))


def _effect(network: Network, stamps: Parameters, x: Phasors, nodes: np.ndarray) -> LinearOperator:
    """From the grid's errors to the change in the magnitudes at these nodes."""
    currents = stamps.currents(x) * ~np.isin(stamps.branch, network.cut)
    mismatch = -(stamps.spread @ sparse.diags_array(currents) @ stamps.gather.T)
    turn = np.exp(-1j * np.angle(x[nodes]))

    def forward(errors: Reals) -> Reals:
        return (turn * network.factors.solve(mismatch @ errors)[nodes]).real

    def backward(gap: Reals) -> Reals:
        seen = np.zeros(len(x), complex)
        seen[nodes] = turn * gap
        return (mismatch.T @ network.factors.solve(seen, trans="T")).real

    return LinearOperator((len(nodes), mismatch.shape[1]), forward, backward, dtype=float)
