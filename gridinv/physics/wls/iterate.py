"""Two ways to the minimum: a chord iteration for many snapshots, and Gauss-Newton for one."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from gridinv.physics.arrays import Factors, Flags, Indices, Phasors, Reals
from gridinv.physics.grid import Branch
from gridinv.physics.network import Network
from gridinv.physics.powerflow import power_flow
from gridinv.physics.wls.conditions import TINY, Conditions, Given
from gridinv.physics.wls.tangent import Gaps, Tangent

# A chord iteration that needs more steps than this is too far from its tangent.
_CHORD_STEPS = 40
# It blends each step with this many before it, as far as they differ by more than rounding.
_MEMORY, _DISTINCT = 3, 1e-10
# On a small grid, most snapshots converge within this many steps, which cost less than blending.
_PLAIN_STEPS = 8
# A step that is less than one in this many of the last counts for less: the next will be smaller.
_QUICK = 30
# No estimate moves a voltage this far in one step: the iteration has diverged.
_DIVERGED_PU = 3.0
# A longer Gauss-Newton step can cross to the low-voltage solution.
_LONGEST_STEP_PU = 0.3
# A node with less than this voltage at no load is a neutral, and does not belong near 1 pu.
_NEUTRAL_PU = 0.1
# Ties each load to the voltage wanted, as a multiple of the admittance there.
_TIE = 1e3
# Enough of a shunt to keep a floating part grounded.
_SHUNT_KEPT = 1e-3


@dataclass(frozen=True)
class Stop:
    """An iteration ends once about a tenth of `tolerance` is left to go, or after `most_steps`."""

    tolerance: float
    most_steps: int


def starting_point(conditions: Conditions, mean: Reals) -> Reals:
    """The unknowns at the power flow of `mean`, or at flat voltages if that is no guide."""
    network = conditions.network
    flow = power_flow(network, mean[None], drawn=True, tolerance=1e-6)
    nodes = np.flatnonzero(network.live)
    vm = np.abs(flow.x[0, nodes[np.abs(network.no_load[nodes]) > _NEUTRAL_PU]])
    if flow.solved[0] and np.abs(vm - 1).max(initial=0) < _LONGEST_STEP_PU:
        return conditions.unknowns(flow.x[0], flow.y[0])
    return at_voltages(conditions, mean, _flat(network))


def at_voltages(conditions: Conditions, mean: Reals, v: Phasors) -> Reals:
    """The unknowns at which each load draws whatever gives it the node voltages v."""
    network, at = conditions.network, conditions.network.grid.layout
    ports = sparse.diags_array(network.served.astype(float)) @ network.probe[: len(network.served)]
    tie = _TIE * (abs(ports) @ np.abs(network.matrix.diagonal()) + 1)
    wanted = ports[:, : len(v)] @ v
    tied = network.matrix + ports.T @ sparse.diags_array(tie) @ ports
    x = Factors(tied).solve(network.matrix @ network.no_load + ports.T @ (tie * wanted))
    x[network.variables.loads] = drawn = tie * (ports @ x - wanted)
    power, y = wanted * drawn.conj(), mean.copy()
    y[at.p], y[at.q] = power.real, power.imag
    return conditions.unknowns(x, y)


def _flat(network: Network) -> Phasors:
    """Voltages of 1 pu at the angles that the sources and the transformers' shifts give.

    They come from the grid at no load and with hardly any shunts, which could resonate.
    """

    def in_series(branch: Branch) -> Branch:
        if len(branch.nodes) > 2:
            return branch
        left, sizes, right = np.linalg.svd(branch.admittance)
        sizes[-1] *= _SHUNT_KEPT
        return replace(branch, admittance=left * sizes @ right)

    grid = replace(
        network.grid, branches=tuple(map(in_series, network.grid.branches)), capacitors=()
    )
    x = Network(grid, network.closed).no_load
    return np.where(np.abs(x) > _NEUTRAL_PU, x / (np.abs(x) + TINY), x)


def _held(conditions: Conditions, start: Reals, given: Given) -> Reals:
    """A copy of `start` with the fixed inputs at each snapshot's own values."""
    w = np.array(np.broadcast_to(start, (conditions.size, given.mean.shape[1])), order="C")
    w[conditions.y][~conditions.moving] = given.mean[~conditions.moving]
    return w


def _watched(conditions: Conditions, w: Reals, seen: Phasors) -> Phasors:
    """The voltages whose movement tells convergence: across the loads, and of the sources."""
    sources = w[conditions.y][conditions.network.grid.layout.sources]
    return np.concatenate([seen[: len(conditions.network.served)], sources])


def chord(gaps: Gaps, start: Reals, given: Given, stop: Stop) -> tuple[Reals, Indices]:
    """Iterate on the exact conditions with one tangent for all snapshots.

    Returns:
        The unknowns, and the steps that each snapshot took, or 0 where it did not converge.
    """
    conditions = gaps.tangent.conditions
    result = _held(conditions, start, given)
    steps = np.zeros(result.shape[1], dtype=int)
    active = np.flatnonzero(gaps.sound & _aligned(gaps.tangent, result, given))
    w, given = result.take(active, axis=1), given[active]
    seen, last = conditions.seen(w), np.zeros(len(active))
    past: list[tuple[np.ndarray, ...]] = []
    for count in range(1, min(_CHORD_STEPS, stop.most_steps) + 1):
        if not len(active):
            break
        before = _watched(conditions, w, seen)
        w += gaps.step(w, conditions.residual(w, seen, given), active)
        seen = conditions.seen(w)
        move = _watched(conditions, w, seen) - before
        change = np.abs(move).max(axis=0)
        done = (change <= stop.tolerance) | (_QUICK * change**2 <= stop.tolerance * last)
        done, last = done & (count > 1), change
        going = ~done & (change < _DIVERGED_PU)
        if not going.all():
            result[:, active[done]], steps[active[done]] = w[:, done], count
            w, seen = w.compress(going, axis=1), seen.compress(going, axis=1)
            active, given, move, last = active[going], given[going], move[:, going], last[going]
            past = [tuple(part[:, going] for part in step) for step in past]
        if len(active) and count > _PLAIN_STEPS * conditions.small:
            past = [*past[-_MEMORY:], (move, w, seen)]
            w, seen = _extrapolated(past)
    return result, steps


def _extrapolated(past: list[tuple[np.ndarray, ...]]) -> tuple[Reals, Phasors]:
    """Anderson's mixing: the blend of the last few (w, seen) whose moves most nearly cancel."""
    *earlier, (move, w, seen) = past
    if not earlier:
        return w.copy(), seen
    turns = np.array([(step[0] - move).T for step in earlier]).swapaxes(0, 1)
    gram = (turns.conj() @ turns.swapaxes(1, 2)).real
    pull = -(turns.conj() @ move.T[..., None]).real
    shares = (np.linalg.pinv(gram, _DISTINCT, hermitian=True) @ pull)[..., 0].T
    return (
        w + sum(share * (step[1] - w) for share, step in zip(shares, earlier, strict=True)),
        seen + sum(share * (step[2] - seen) for share, step in zip(shares, earlier, strict=True)),
    )


def _aligned(tangent: Tangent, w: Reals, given: Given) -> Flags:
    """Whether each current read flows the tangent's way, so that it cannot be turned round."""
    conditions = tangent.conditions
    if not conditions.currents.any():
        return np.ones(w.shape[1], dtype=bool)
    own, usual = (conditions.phasors(at, conditions.currents) for at in (w, tangent.w[:, None]))
    return ~(given.used[conditions.currents] & ((own * usual.conj()).real < -TINY)).any(axis=0)


def gauss_newton(
    conditions: Conditions, start: Reals, given: Given, stop: Stop
) -> tuple[Reals, int]:
    """Damped Gauss-Newton for one snapshot, with a new tangent at each step.

    Steps are shortened for as long as each one undoes the last.

    Returns:
        The unknowns, and the steps taken, or 0 if it did not converge.
    """
    w = _held(conditions, start, given)
    used, damping, last = given.used[:, 0], 1.0, np.zeros(1, dtype=complex)
    for count in range(1, stop.most_steps + 1):
        curved = bool(used[conditions.ammeters].any())
        try:
            tangent = Tangent(conditions, w[:, 0], used, curved=curved)
        except RuntimeError:  # singular, which only a collapsed solution is
            break
        seen = conditions.seen(w)
        w[conditions.a.start :] = 0  # the step finds the multipliers anew, without their rounding
        step = tangent.step(conditions.residual(w, seen, given))
        ahead = _watched(conditions, w + step, conditions.seen(w + step))
        move = (ahead - _watched(conditions, w, seen))[:, 0]
        length = np.abs(move).max()
        if not length < _DIVERGED_PU:
            break
        undone = (move * last.conj()).real.sum() < -0.5 * np.square(np.abs(last)).sum()
        damping, last = damping / 2 if undone else min(1.0, 1.2 * damping), move
        step[: conditions.a.start] *= min(damping, _LONGEST_STEP_PU / (length + TINY))
        w += step
        if length <= stop.tolerance:
            return w, count
        _settle(conditions, w)
    return w, 0


def _settle(conditions: Conditions, w: Reals) -> None:
    """Give each free load the power that the solution draws, so that only the voltages iterate."""
    network, x = conditions.network, conditions.solution(w)[:, 0]
    power = network.probes(x)[: len(network.served)] * x[network.variables.loads].conj()
    free = np.flatnonzero(conditions.free[: 2 * len(power)])
    w[conditions.y][free, 0] = np.concatenate([power.real, power.imag])[free]
