"""Estimates as plain arrays: what each method gives, and what a `Result` is made from."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from gridinv.physics.arrays import Flags, Indices, Phasors, Reals
from gridinv.priors.rates import GROSS_ERROR
from gridinv.trained.parameters import SensorStatistics


def log_range(stats: SensorStatistics) -> Reals:
    """A gross error may be anywhere in a sensor's range: the log of that, over its noise."""
    return np.log1p(stats.spread.clip(max=1e3) / stats.noise)


def rejection_cost(stats: SensorStatistics) -> Reals:
    """What each sensor's rejection takes off a score."""
    return GROSS_ERROR.cost + log_range(stats)


class Batch(NamedTuple):
    """Snapshots to estimate, a row each.

    Attributes:
        values: In pandapower's units, NaN where missing.
        added_std: The standard deviation that each value has besides its meter's.
        minute: Each one's minute past the hour. If it is given, they are smoothed in their order.
        shift: What to add to the means of the load priors' inputs. It needs a single state.
    """

    values: Reals
    added_std: Reals | None = None
    minute: Indices | None = None
    shift: Reals | None = None

    def take(self, rows: Indices | Flags | slice) -> "Batch":
        return Batch(*(None if part is None else part[rows] for part in self))  # type: ignore[arg-type]


@dataclass
class Answer:
    """A row a snapshot.

    Attributes:
        targets: Side by side: the magnitudes and the angles of the nodes shown, the P and the Q
            fed in at each source node, and the inputs y. NaN where there is no value.
        spread: The standard deviations of those magnitudes and angles.
        evidence: The log probability of each domain, up to a constant.
        score: log p(readings) over all the domains, less what the rejections cost. Those of two
            engines with the same sensors compare.
        state, regime: The likeliest domain, and the likeliest load load prior in it.
        settings: The probability of each position of each moving control, side by side.
        solved: There is an estimate,
        fits: and it passes the χ² tests.
        robust: The robust solver gave it.
        rejected: The rows and the sensors of the readings that it rejected.
        x: The solutions of the `Network`, if the method forms them.
        high_residual: For a method that holds the controls: a residual hints that one has moved.
    """

    targets: Reals
    spread: Reals
    evidence: Reals
    score: Reals
    state: Indices
    load_prior: Indices
    settings: Reals
    solved: Flags
    fits: Flags
    robust: Flags
    rejected: tuple[Indices, Indices]
    x: Phasors | None = None
    high_residual: Flags | None = None

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        """The attributes that have a row a snapshot."""
        return {name: own for name, own in vars(self).items() if isinstance(own, np.ndarray)}

    def take(self, which: Indices | slice) -> "Answer":
        """Some of the snapshots, each at most once."""
        arrays = {name: own[which] for name, own in self.arrays.items()}
        (rows, sensors), place = self.rejected, np.full(len(self.state), -1)
        place[which] = np.arange(len(arrays["state"]))
        inside = place[rows] >= 0
        return Answer(**arrays, rejected=(place[rows[inside]], sensors[inside]))


def joined(parts: Sequence[tuple[Indices, Answer]]) -> Answer:
    """One answer from several, each with its rows. It has the rows in rising order."""
    if len(parts) == 1:
        return parts[0][1]
    every = np.concatenate([rows for rows, _ in parts])
    order = np.argsort(every)
    arrays = {
        name: np.concatenate([getattr(answer, name) for _, answer in parts])[order]
        for name in parts[0][1].arrays
    }
    rows = np.concatenate([rows[answer.rejected[0]] for rows, answer in parts])
    sensors = np.concatenate([own.rejected[1] for _, own in parts])
    return Answer(**arrays, rejected=(np.searchsorted(every[order], rows), sensors))


class Engine(Protocol):
    """A method of estimation."""

    def solve(self, batch: Batch) -> Answer:
        """It takes no notice of `added_std`: see `Engines`."""
