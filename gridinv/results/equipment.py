"""What an estimate says of the switches, taps and capacitors, and of when they moved."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch

from gridinv.inference.estimate import Estimate
from gridinv.inference.statuses import SUSPECT
from gridinv.physics.arrays import Indices, Reals

# So that noise does not flicker, a position counts only if it is this probable twice running,
SURE = 0.95
# or this probable once.
_CERTAIN = 0.9999
# A move is dated from when its position became possible. A control must be likely on either side.
_POSSIBLE, _LIKELY = 0.25, 0.8
# Nor can its move be dated after so many snapshots with no trusted estimate.
_UNSEEN = 3


@dataclass(frozen=True)
class Positions:
    """The likeliest position of each piece of one kind of equipment, and its probability.

    A snapshot with no estimate has the normal positions, with NaN for their probability.
    """

    kind: str
    names: list[str]
    normal: np.ndarray
    position: np.ndarray
    probability: Reals


def domain_probability(estimate: Estimate) -> Reals:
    return torch.from_numpy(estimate.answer.evidence.astype(float)).softmax(1).numpy()


def switch_positions(estimate: Estimate) -> Positions:
    grid, domains = estimate.params.grid, estimate.params.priors.domains
    chance = domain_probability(estimate) @ np.array([domain.share_closed for domain in domains])
    closed = np.array([domain.closed for domain in domains])[estimate.answer.state]
    closed = np.where(np.isnan(chance), grid.closed, closed)
    names = [switch.name for switch in grid.switches]
    return _told(
        estimate, "switch", names, grid.closed, closed, np.where(closed, chance, 1 - chance)
    )


def control_positions(estimate: Estimate, kind: str) -> Positions:
    """Of the kind `tap` or `capacitor`."""
    params, count = estimate.params, len(estimate.status)
    normal = np.array([control.position for control in params.grid.controls], dtype=int)
    position, probability = np.tile(normal, (count, 1)), np.ones((count, len(normal)))
    start = 0
    for k, setting in zip(params.moving, params.settings, strict=True):
        own = estimate.answer.settings[:, start : start + setting.highest - setting.lowest + 1]
        start += own.shape[1]
        best = own.argmax(1)
        probability[:, k] = own[np.arange(count), best]
        position[:, k] += np.where(np.isnan(probability[:, k]), 0, best + setting.lowest)
    part = (
        slice(None, len(params.grid.taps)) if kind == "tap" else slice(len(params.grid.taps), None)
    )
    names = [control.name for control in params.grid.controls[part]]
    return _told(estimate, kind, names, normal[part], position[:, part], probability[:, part])


def _told(
    estimate: Estimate, kind: str, names: list[str], normal: np.ndarray, *found: np.ndarray
) -> Positions:
    """Only CIIRL weighs every position. The others give it only for switches, and if reported."""
    position, probability = found
    if estimate.params.method != "ciirl":
        params = estimate.params
        held = (
            {params.grid.controls[k].name for k in params.moving[params.held]}
            if kind != "switch"
            else ()
        )
        moved = (position != normal).any(0) & np.array(
            [name not in held for name in names], dtype=bool
        )
        probability = np.where(moved, probability, np.nan)
    return Positions(kind, names, normal, position, probability.clip(max=1))


def changes(
    estimate: Estimate, equipment: list[Positions], time: pd.Index, order: Indices
) -> pd.DataFrame:
    """Each move, at the snapshot where it shows first. `order` puts the rows in time order."""
    found, trusted = [], np.flatnonzero(estimate.status[order] < SUSPECT)
    for one in equipment:
        for k, name in enumerate(one.names):
            position, chance = one.position[order[trusted], k], one.probability[order[trusted], k]
            for step, *seen, sure in _moves(position, chance, one.normal[k], one.kind == "switch"):
                if one.kind != "switch" and step and trusted[step] - trusted[step - 1] > _UNSEEN:
                    continue
                if one.kind == "capacitor" and step:
                    rows = order[trusted[step - 1 : step + 1]]
                    if _made_up_for(estimate, rows, k, seen[1] - seen[0]):
                        continue
                words = (
                    ["closed" if own else "open" for own in seen] if one.kind == "switch" else seen
                )
                found.append((trusted[step], one.kind, name, *words, sure))
    columns = ["time", "kind", "name", "before", "after", "probability"]
    table = pd.DataFrame(sorted(found, key=lambda move: move[0]), columns=columns)
    times = time[order[table["time"].to_numpy(dtype=int)]]
    return table.assign(time=pd.Series(times, dtype=times.dtype))


def unsettled(equipment: list[Positions]) -> list[str]:
    """The controls that seem to move by over a step, but are too seldom sure for `changes`."""
    return [
        name
        for one in equipment
        for name, position, chance in zip(one.names, one.position.T, one.probability.T, strict=True)
        if one.kind != "switch" and np.ptp(position) > 1 and (chance >= SURE).mean() < 0.5
    ]


def _made_up_for(estimate: Estimate, rows: Indices, capacitor: int, steps: int) -> bool:
    """Whether the loads' estimate jumps with a bank, so that the readings themselves did not."""
    grid = estimate.params.grid
    bank = grid.capacitors[capacitor]
    jump = np.diff(estimate.y[rows, grid.layout.q].sum(1))[0]
    return bool(jump / (steps * bank.admittance.imag * len(bank.ports)) > 0.5)


def _moves(
    position: np.ndarray, chance: Reals, normal: int, is_switch: bool
) -> Iterator[tuple[int, int, int, float]]:
    """The snapshot of each move, the positions before and after it, and how sure the second is.

    A position that differs from the filed one at the very start counts as a move there. A control
    that only seems to drift, so that no time can be given, is not listed.
    """
    steps = _believed(position, chance)
    seen, since = np.append(normal, position[steps]), np.append(-1, steps)
    for j in np.flatnonzero(seen[1:] != seen[:-1]):
        step, before, after = int(steps[j]), int(seen[j]), int(seen[j + 1])
        between = slice(since[j] + 1, step + 1)
        own = np.where(
            position[between] == after, chance[between], is_switch * (1 - chance[between])
        )
        first = step + 1 - int(np.cumprod(own[::-1] > _POSSIBLE).sum())
        if not is_switch and first:
            edge = np.arange(max(first - 2, 0), first)
            edge = edge[(chance[edge] >= _LIKELY) & (position[edge] != after)]
            if not len(edge) or own[first - between.start :][:2].max() < _LIKELY:
                continue
            before = int(position[edge[-1]])
        yield first, before, after, float(chance[step])


def _believed(position: np.ndarray, chance: Reals) -> Indices:
    """The snapshots whose position is certain, or is sure and agrees with the next one."""
    sure = chance >= SURE
    confirmed = np.append((position[:-1] == position[1:]) & sure[1:], len(chance) == 1)
    return np.flatnonzero((sure & confirmed[: len(sure)]) | (chance >= _CERTAIN))
