"""Where and when the voltage limits were broken, for how long, and how probably."""

from functools import cached_property

import numpy as np

from gridinv.model.result import Result
from gridinv.physics.arrays import Reals
from gridinv.report.bounds import Bounds, beyond
from gridinv.report.drawing import moment
from gridinv.report.durations import TAIL, Clock, periods, span
from gridinv.report.wording import MOST_ROWS, Finding, Table, counted, percent
from gridinv.results.voltages import standard_errors

# A violation is likely from the first probability, and worth listing from the second.
_LIKELY, _POSSIBLE = 0.5, TAIL
# Joint samples of the nodes' errors, and the probability that is too small to be worth them.
_SAMPLES, _NEGLIGIBLE = 256, 1e-3


class Violations:
    """A result set against its limits. Arrays are (snapshots, nodes).

    Attributes:
        chance: The probability that the true voltage lies beyond a limit.
        excess: How far the estimate lies beyond the nearer limit; negative within them.
        worst: The row and the column of the largest excess: among the possible violations if
            there are any, and among those in snapshots that are not suspect if there are any.
    """

    def __init__(self, result: Result, bounds: Bounds) -> None:
        self.result, self.bounds = result, bounds
        self.vm, self.std = result.estimate.vm, result.estimate.vm_std
        self.chance = beyond(self.vm, self.std, bounds)
        excess = np.maximum(bounds.low - self.vm, self.vm - bounds.high)
        self.excess = np.nan_to_num(excess, nan=-np.inf, copy=False)
        self.suspect = (result.status == "suspect").to_numpy()
        possible = self.chance > _POSSIBLE
        ranked = np.where(possible, self.excess, -np.inf) if possible.any() else self.excess
        most = ranked.max(1)
        trusted = np.where(self.suspect, -np.inf, most)
        row = int((trusted if np.isfinite(trusted).any() else most).argmax())
        self.worst = row, int(ranked[row].argmax())

    @cached_property
    def anywhere(self) -> Reals:
        """The probability that some node is beyond a limit, in each snapshot.

        It is that of the likeliest node, plus the share of joint samples in which only others are.
        """
        first = self.chance.max(1).astype(float)
        total = self.chance.sum(1, dtype=float).clip(max=1)
        rows = np.flatnonzero(total - first > _NEGLIGIBLE)
        if not len(rows):
            return first
        errors = standard_errors(self.result.estimate, _SAMPLES).T
        for row in rows:
            own = np.flatnonzero(self.chance[row] > _NEGLIGIBLE / len(errors))
            vm = self.vm[row, own, None] + self.std[row, own, None] * errors[own]
            broken = (vm < self.bounds.low[own, None]) | (vm > self.bounds.high[own, None])
            first[row] += (broken.any(0) & ~broken[self.chance[row, own].argmax()]).mean()
        return np.minimum(first, total)

    def finding(self, clock: Clock) -> Finding:
        title, likely = "Voltage limits", self.chance > _LIKELY
        remark = f"The limits are {self.bounds.origin}."
        if not np.isfinite(self.excess).any():
            return Finding(title, "There is no estimate to check.", True, remark)
        row, column = self.worst
        node, value, chance = self._cell(row, column)
        worst = f"bus {node} at {value} pu, {moment(self.result.time[row])} (probability {chance})"
        possible, time = self.anywhere > _POSSIBLE, clock.expected(self.anywhere)
        if likely.any():
            buses = self.result.grid.labels.get_level_values(0)[likely.any(0)].nunique()
            headline = (
                f"Likely broken at {counted(buses, 'bus', 'buses')}. Some bus was beyond its "
                f"limits for an expected {time}. The worst is {worst}."
            )
        elif possible.any():
            headline = (
                f"No violation is likely at any bus, but one is possible, for an expected {time}. "
                f"The nearest is {worst}."
            )
        else:
            headline = f"No violation. The nearest is {worst}."
        if possible.any() and clock.unit == "hours":
            remark += (
                f" The expected time is that of {self.anywhere.sum():,.0f} of the "
                f"{counted(len(likely), 'snapshot')}."
            )
        if (doubtful := possible & self.suspect).any():
            remark += f" For {clock.during(doubtful)} the finding rests on suspect estimates."
        tables = [self._by_node(clock), self._by_period()]
        return Finding(title, headline, bool(possible.any()), remark, tables)

    def _cell(self, row: int, column: int) -> tuple[str, str, str]:
        node = self.result.grid.nodes[self.result.grid.shown[column]]
        name = f" ({node.name})" if node.name and node.name != str(node.bus) else ""
        return (
            f"{node.bus}{name}" + (f", phase {node.phase}" if node.phase else ""),
            f"{self.vm[row, column]:.4f} ± {self.std[row, column]:.4f}",
            percent(self.chance[row, column]) + (", suspect" if self.suspect[row] else ""),
        )

    def _by_node(self, clock: Clock) -> Table:
        columns, rows = np.flatnonzero(self.chance.max(0) > _POSSIBLE), []
        expected = clock.weight @ self.chance[:, columns]
        for k in columns[np.lexsort([-self.excess.max(0)[columns], -expected.round(2)])][
            :MOST_ROWS
        ]:
            row, time = int(self.excess[:, k].argmax()), clock.expected(self.chance[:, k])
            node, value, _ = self._cell(row, k)
            limits = f"{self.bounds.low[k]:g} to {self.bounds.high[k]:g}"
            when = moment(self.result.time[row])
            rows.append((node, limits, time.mean, time.interval, value, when))
        header = [
            "Bus",
            "Limits, pu",
            f"Expected {clock.unit}",
            "95% interval",
            "Worst, pu",
            "When",
        ]
        return Table("Buses longest beyond a limit", header, rows, len(columns))

    def _by_period(self) -> Table:
        least, word = (
            (_LIKELY, "likely") if self.anywhere.max() > _LIKELY else (_POSSIBLE, "possible")
        )
        runs, rows = periods(self.result, self.anywhere > least), []
        for run in sorted(runs, key=lambda run: -self.anywhere[run].sum())[:MOST_ROWS]:
            chance = self.chance[run]
            excess = np.where(chance >= min(chance.max(), _POSSIBLE), self.excess[run], -np.inf)
            step, column = divmod(int(excess.argmax()), excess.shape[1])
            rows.append((*span(self.result, run), *self._cell(run[step], column)))
        header = ["From", "To", "Snapshots", "Worst bus", "Worst, pu", "Probability"]
        return Table(f"Longest periods with a {word} violation", header, rows, len(runs))
