"""One batch while it is searched: estimating some of its snapshots under another hypothesis."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gridinv.engines.answer import Answer, Batch
from gridinv.engines.variants import Engines
from gridinv.errors import GridError
from gridinv.inference.search.best import Best
from gridinv.inference.search.outages import Outages
from gridinv.inference.search.signs import Signs
from gridinv.physics.arrays import Flags, Indices, Reals
from gridinv.physics.topology import Topology
from gridinv.priors.loads import LoadPrior

WORTH_IT = 0.05
"""Many snapshots are searched only if this share of a few of them gains by it."""


class Aside(NamedTuple):
    """Readings that the screen kept from the trained engine. Masks are (snapshots, sensors).

    Attributes:
        dead: Voltmeters that read nothing.
        wild: Flows beyond the range of the filed loads, with NaN elsewhere.
        in_order: As for `Screened`.
        absent: Readings whose lack says nothing of the supply, for all snapshots or for each.
        alive: Voltmeters whose column is at fault, and which still show a supply.
    """

    dead: Flags | None = None
    wild: Reals | None = None
    in_order: bool = True
    absent: Flags = np.zeros((1, 1), dtype=bool)
    alive: Flags | None = None


class Attempts:
    """What has been tried for each snapshot, and the best of it.

    Attributes:
        read: The snapshots that have any reading.
        rivals: Some snapshots, their state, those one move from it, and the log odds of each.
        unsure: The supply is in doubt.
        misfiled: The answer has loads far from the file's.
        freed: It lets go of the controls that the method holds.
    """

    def __init__(
        self, engines: Engines, outages: Outages, batch: Batch, aside: Aside, best: Best
    ) -> None:
        self.params, self.engines, self.outages = engines.params, engines, outages
        self.batch, self.aside, self.best, self.sensing = batch, aside, best, outages.sensing
        self.dead = np.zeros(batch.values.shape, dtype=bool) if aside.dead is None else aside.dead
        self.rows = np.arange(count := len(batch.values))
        self.unsure, self.misfiled, self.freed = np.zeros((3, count), dtype=bool)
        self.read = ~np.isnan(batch.values[:, 0])
        self.read[~self.read] = ~np.isnan(batch.values[~self.read]).all(1)
        self.rivals: list[tuple[Indices, Topology, list[Topology], Reals]] = []
        self._tried: dict[object, Flags] = defaultdict(lambda: np.zeros(count, dtype=bool))

    @cached_property
    def p(self) -> Reals:
        """As for `Timeline`, from the answers as they are when it is first needed."""
        layout, answer = self.params.grid.layout, self.best.answer
        solved = answer.solved & (self.best.score > -np.inf)
        return np.where(solved[:, None], answer.targets[:, -layout.size :][:, layout.p], np.nan)

    @property
    def faulty(self) -> Flags:
        """The snapshots whose answer does not fit, or has rejected a reading."""
        return self.read & (~self.best.answer.fits | self.best.rejected.any(1))

    def by_state(
        self, rows: Indices, state: Indices | None = None
    ) -> Iterator[tuple[Indices, Topology]]:
        """Groups that are alike in their state, and in whether they are `freed`."""
        own = 2 * (self.best.answer.state if state is None else state)[rows] + self.freed[rows]
        for k in np.unique(own):
            yield rows[own == k], self.best.states[k // 2]

    def signs(self, rows: Indices, state: Topology | None = None) -> Signs:
        absent = np.broadcast_to(self.aside.absent, self.dead.shape)[rows]
        state = state or self.sensing.normal
        signs = self.sensing.signs(self.batch.values[rows], self.dead[rows], absent, state)
        alive = self.aside.alive
        return signs if alive is None else signs._replace(alive=signs.alive | alive[rows])

    def fresh(self, key: object, rows: Indices) -> Flags:
        """Which of the rows something has not been done for yet. Now it counts as done."""
        fresh = ~self._tried[key][rows]
        self._tried[key][rows] = True
        return fresh

    def estimate(
        self,
        rows: Indices,
        state: Topology,
        load_priors: tuple[LoadPrior, ...] = (),
        batch: Batch | None = None,
        free: bool | None = None,
    ) -> tuple[Answer, Reals] | None:
        """The answer in a state and its log likelihood, unless the state cannot be solved.

        Args:
            batch: In place of those rows of the whole one.
            free: As for `Variant`. By default, if the rows have needed it.
        """
        batch = batch or self.batch.take(rows)._replace(minute=None)
        if (dark := self.sensing.dark(state)).any():
            angles = np.array([sensor.quantity.is_angle for sensor in self.params.sensors])
            values = np.where(angles & dark, np.nan, batch.values)
            batch = batch._replace(values=np.where(self.dead[rows] & dark, 0, values))
        free = bool(self.freed[rows].any()) if free is None else free
        live = len(self.rows) == 1 and batch.shift is not None  # each update has its forecast
        try:
            answer = self.engines.solve(batch, state, load_priors, free, often=live)
        except GridError:
            return None
        return answer, answer.score + self.sensing.credit(self.signs(rows), state)

    def attempt(self, rows: Indices, state: Topology, prior: Reals) -> None:
        """Offer the answer in a state with this log prior, where that has not been done."""
        fresh = self.fresh(state, rows)
        if fresh.any() and (found := self.estimate(rows[fresh], state)):
            rows, prior = rows[fresh], prior[fresh]
            answer, score = found[0], found[1] + prior
            self.best.offer(rows, state, answer, score, prior, self.best.gain(rows, answer, score))
