"""What an outcome says of the switches, taps and capacitors, and of when they moved."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import softmax

from gridinv.estimator.outcome import SUSPECT, Outcome
from gridinv.physics.arrays import Indices, Reals

# A position counts as a change only once it is this probable, so that noise does not flicker.
_SURE = 0.95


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


def domain_probability(outcome: Outcome) -> Reals:
    return softmax(outcome.answer.evidence.astype(float), axis=1)


def switch_positions(outcome: Outcome) -> Positions:
    grid, domains = outcome.knowledge.grid, outcome.knowledge.domains
    chance = domain_probability(outcome) @ np.array([domain.share_closed for domain in domains])
    closed = np.array([domain.closed for domain in domains])[outcome.answer.state]
    closed = np.where(np.isnan(chance), grid.closed, closed)
    names = [switch.name for switch in grid.switches]
    return _told(
        outcome, "switch", names, grid.closed, closed, np.where(closed, chance, 1 - chance)
    )


def device_positions(outcome: Outcome, kind: str) -> Positions:
    """Of the kind `tap` or `capacitor`."""
    known, count = outcome.knowledge, len(outcome.status)
    normal = np.array([device.position for device in known.grid.devices], dtype=int)
    position, probability = np.tile(normal, (count, 1)), np.ones((count, len(normal)))
    start = 0
    for k, setting in zip(known.moving, known.settings, strict=True):
        own = outcome.answer.settings[:, start : start + setting.highest - setting.lowest + 1]
        start += own.shape[1]
        probability[:, k] = own.max(1)
        position[:, k] += np.where(np.isnan(probability[:, k]), 0, own.argmax(1) + setting.lowest)
    part = slice(None, len(known.grid.taps)) if kind == "tap" else slice(len(known.grid.taps), None)
    names = [device.name for device in known.grid.devices[part]]
    return _told(outcome, kind, names, normal[part], position[:, part], probability[:, part])


def _told(
    outcome: Outcome, kind: str, names: list[str], normal: np.ndarray, *found: np.ndarray
) -> Positions:
    """Only CIIRL infers positions. The other methods assume them, and give no probability."""
    position, probability = found
    if outcome.knowledge.method != "ciirl":
        probability = np.full_like(probability, np.nan)
    return Positions(kind, names, normal, position, probability.clip(max=1))


def changes(
    outcome: Outcome, equipment: list[Positions], time: pd.Index, order: Indices
) -> pd.DataFrame:
    """Each move, at the first snapshot that is sure of it. `order` puts the rows in time order."""
    found = []
    for one in equipment:
        sure = ((one.probability >= _SURE) & (outcome.status < SUSPECT)[:, None])[order]
        for k, name in enumerate(one.names):
            steps = np.flatnonzero(sure[:, k])
            seen = np.concatenate([one.normal[k : k + 1], one.position[order[steps], k]]).tolist()
            if one.kind == "switch":
                seen = ["closed" if closed else "open" for closed in seen]
            for j in (
                np.flatnonzero(np.array(seen[1:]) != np.array(seen[:-1])) if len(steps) else ()
            ):
                chance = one.probability[order[steps[j]], k]
                found.append((steps[j], one.kind, name, seen[j], seen[j + 1], chance))
    columns = ["time", "kind", "name", "before", "after", "probability"]
    table = pd.DataFrame(sorted(found, key=lambda move: move[0]), columns=columns)
    return table.assign(time=time[order[table["time"].to_numpy(dtype=int)]])
