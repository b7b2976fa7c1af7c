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
    for k in np.union1d(np.argsort(size)[-_MOST_TESTED:], np.flatnonzero(~is_home)):
        others = np.flatnonzero(
            is_home & (customers != customers[k]) & (size > 0) & (size < size[k])
        )
        rows = np.isfinite(steps[:, k])
        parts = np.nan_to_num(steps[rows][:, others])
        sign, summed = _summed(steps[rows, k], parts, quarter[rows].astype(int), not is_home[k])
        if summed.sum() > 1:
            meters[k] = replace(meters[k], is_head=True, supplies=tuple(others[summed]), sign=sign)
            is_home[k] = False
    heads = {meter.customer for meter in meters if meter.is_head}
    return [replace(meter, is_head=meter.customer in heads) for meter in meters]


def _summed(total: Reals, parts: Reals, quarter: Indices, declared: bool) -> tuple[int, Flags]:
    """The sign with which `total` adds up some of the parts, and which. Perhaps it is none."""
    gram = parts.T @ parts
    slopes = np.linalg.solve(gram + np.diag(0.01 * gram.diagonal() + 1e-12), parts.T @ total)
    sign = -1 if slopes @ gram.diagonal() < 0 else 1
    summed = sign * parts[:, sign * slopes > 0.5].sum(axis=1)
    explained = all(np.bincount(quarter, (total - summed) ** 2 - 0.6 * total**2) <= 0)
    in_full = abs(summed @ (total - summed)) < 0.15 * summed @ summed
    return sign, (sign * slopes > 0.5) & (declared or (explained and in_full))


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
