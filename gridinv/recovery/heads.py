"""Head meters: those at a transformer or on a feeder, which read the sum of others."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gridinv.physics.arrays import Flags, Indices, Reals
from gridinv.recovery.meters import Meter
from gridinv.recovery.tree import Tree

_MOST_TESTED = 24
# A phase with less than this share of the meters that a head meter seems to supply is not its own.
_STRAY = 0.15


def with_heads(meters: Sequence[Meter], active: Reals, seconds: Reals | None) -> list[Meter]:
    """Find the meters that read the sum of others, as one at a transformer does.

    A regression on the other meters' steps then has slopes of 1, and leaves little in each quarter
    of the day. Two small solar systems add up to a large one only by daylight.
    """
    steps, meters = np.diff(active, axis=0), list(meters)
    quarter = np.zeros(len(steps)) if seconds is None else seconds[1:] // 21_600 % 4
    size = np.sqrt(np.nansum(steps**2, axis=0) / np.isfinite(steps).sum(axis=0).clip(min=1))
    customers = np.array([meter.customer for meter in meters])
    is_home = np.array([not meter.is_head for meter in meters])
    tested = np.union1d(np.argsort(size)[-_MOST_TESTED:], np.flatnonzero(~is_home))
    for _ in range(2):  # one channel of a head meter shows that the others are so too
        for k in (k for k in tested if not meters[k].supplies):
            others = np.flatnonzero(is_home & (customers != customers[k]) & (size < size[k]))
            rows = np.isfinite(steps[:, k])
            parts = np.nan_to_num(steps[rows][:, others])
            sign, summed = _summed(steps[rows, k], parts, quarter[rows].astype(int), not is_home[k])
            if summed.sum() > 1:
                meters[k] = replace(meters[k], supplies=tuple(others[summed]), sign=sign)
                is_home[customers == customers[k]] = False
        tested = np.flatnonzero(~is_home)
    return [replace(meter, is_head=not home) for meter, home in zip(meters, is_home, strict=True)]


def _summed(total: Reals, parts: Reals, quarter: Indices, declared: bool) -> tuple[int, Flags]:
    """The sign with which `total` adds up some of the parts, and which. Perhaps it is none.

    A part may have the other sign, since its meter may be reversed.
    """
    gram = parts.T @ parts
    slopes = np.linalg.solve(gram + np.diag(0.01 * gram.diagonal() + 1e-12), parts.T @ total)
    members = np.abs(slopes) > 0.5
    summed = parts @ (members * np.sign(slopes))
    explained = all(np.bincount(quarter, (total - summed) ** 2 - 0.6 * total**2) <= 0)
    in_full = abs(summed @ (total - summed)) < 0.15 * summed @ summed
    sign = -1 if np.sign(slopes[members]).sum() < 0 else 1
    return sign, members & (declared or (explained and in_full))


def measured_by(tree: Tree, meters: Sequence[Meter], head: int) -> tuple[int, list[int]]:
    """The line and the phases whose flow a head meter reads.

    It is the last line that feeds the meters that it supplies, and the fewest others.
    """
    if not (own := list(meters[head].supplies)):
        return int(tree.transformers[head]), [int(tree.phase[head])]
    supplied = [k for m in meters if m.customer == meters[head].customer for k in m.supplies]
    counted = np.isin(tree.phase, tree.phase[supplied]) & [not m.is_head for m in meters]
    fits = (counted * np.where(np.isin(np.arange(tree.meters), supplied), 3, -1)) @ tree.feeds
    line = int(np.lexsort((tree.paths.sum(axis=1), fits))[-1])
    shares = np.bincount(tree.phase[own], minlength=3) / len(own)
    return line, np.flatnonzero((shares > _STRAY) & tree.phases[line]).tolist()


def seated(tree: Tree, meters: Sequence[Meter]) -> Tree:
    """The tree with each head meter on the transformer and the phase that its power shows."""
    parent, phase = tree.parent.copy(), tree.phase.copy()
    for k, meter in enumerate(meters):
        line, phases = measured_by(tree, meters, k) if meter.supplies else (0, [])
        if line >= tree.meters and tree.transformers[k] != tree.transformers[line]:
            parent[k] = line
        if phases and phase[k] not in phases:
            phase[k] = phases[0]
    return replace(tree, parent=parent, phase=phase)
