"""Which customers were beyond their voltage limits, and of which that is not known."""

from functools import cached_property

import numpy as np

from gridinv.model.result import Result
from gridinv.physics.arrays import Flags, Indices, Reals
from gridinv.physics.customers import customers_of
from gridinv.report.bounds import beyond, load_bounds
from gridinv.report.drawing import moment
from gridinv.report.durations import TAIL, Clock, periods, span
from gridinv.report.settling import settling_meters
from gridinv.report.wording import MOST_ROWS, Finding, Table, counted, percent
from gridinv.studies.connections import across_loads
from gridinv.studies.limits import DEAD_PU, Limits

_SAMPLES = 256
_NEGLIGIBLE = 1e-3  # a probability that is too small to be worth joint samples
_MOST_CUSTOMERS = 100


class Violations:
    """A result set against its limits. Arrays are (snapshots, customers).

    A customer on several phases has, in each snapshot, the one that lies furthest out.

    Attributes:
        chance: The probability that the true voltage lies beyond a limit.
        excess: How far the estimate lies beyond the nearer limit; negative within them.
        known: The snapshot is trusted, and leaves no room for doubt.
        unknown: The customers that may have been beyond a limit, and never surely were.
        worst: The row and the column of the violation that is known to be largest; or else of the
            voltage that is known to come nearest to one.
    """

    def __init__(self, result: Result, limits: Limits) -> None:
        self.result, self.bounds = result, load_bounds(result.grid, limits)
        self.places, (vm, std) = customers_of(result.grid).places, result.connections
        excess = np.nan_to_num(np.fmax(self.bounds.low - vm, vm - self.bounds.high), nan=-np.inf)
        self.loads = customers_of(result.grid).greatest(excess)
        self.vm, self.std, self.excess = (
            np.take_along_axis(own, self.loads, 1) for own in (vm, std, excess)
        )
        self.low, self.high = self.bounds.low[self.loads], self.bounds.high[self.loads]
        self.chance = beyond(self.vm, self.std, self.low, self.high)
        self.suspect = (result.status == "suspect").to_numpy()
        self.known = (self.chance > 1 - TAIL) & ~self.suspect[:, None]
        self.unknown = np.flatnonzero((self.chance > TAIL).any(0) & ~self.known.any(0))
        surely = np.nan_to_num(self.excess - 2 * self.std, nan=-np.inf, neginf=-np.inf)
        if np.isfinite(surely[~self.suspect]).any():
            surely[self.suspect] = -np.inf
        self.worst = divmod(int(surely.argmax()), surely.shape[1]) if surely.size else (0, 0)

    def _errors(self, row: int) -> Reals:
        """Joint samples (customers, samples) of the errors over their standard deviations."""
        of = across_loads(self.result.grid)[self.loads[row]]
        vm = np.abs(self.result.basis.sample(np.array([row]), _SAMPLES // 2, of).v[0].T)
        errors = np.where(vm > DEAD_PU, vm - np.median(vm, axis=1, keepdims=True), 0)
        still = ~errors.any(1)
        errors[still] = np.random.default_rng(0).standard_normal((still.sum(), errors.shape[1]))
        return np.hstack([errors, -errors]) / np.sqrt((errors**2).mean(1, keepdims=True))

    @cached_property
    def anywhere(self) -> Reals:
        """The probability that some customer is beyond a limit, in each snapshot.

        It is that of the likeliest one, plus the share of joint samples in which only others are.
        """
        first = self.chance.max(1, initial=0).astype(float)
        total = self.chance.sum(1, dtype=float).clip(max=1)
        rows = np.flatnonzero(total - first > _NEGLIGIBLE)
        errors = self._errors(rows[len(rows) // 2]) if len(rows) else np.zeros(0)
        for row in rows:
            own = np.flatnonzero(self.chance[row] > _NEGLIGIBLE / len(errors))
            vm = self.vm[row, own, None] + self.std[row, own, None] * errors[own]
            broken = (vm < self.low[row, own, None]) | (vm > self.high[row, own, None])
            first[row] += (broken.any(0) & ~broken[self.chance[row, own].argmax()]).mean()
        return np.minimum(first, total)

    def findings(self, clock: Clock) -> list[Finding]:
        title, remark = "Voltage limits", f"The limits are {self.bounds.origin}."
        if not np.isfinite(self.excess).any():
            return [Finding(title, "There is no estimate at a customer to check.", True, remark)]
        row, column = self.worst
        name, value = self._cell(row, column)
        worst = f"{name} at {value}, {moment(self.result.time[row])}"
        when, count = self.known.any(1), int(self.known.any(0).sum())
        if count:
            headline = (
                f"{counted(count, 'customer was', 'customers were')} beyond a limit, for at least "
                f"{clock.during(when)} in all. The worst is {worst}."
            )
        elif len(self.unknown):
            headline = "No customer is known to have been beyond a limit."
        else:
            headline = f"No violation. The nearest is {worst}."
        remark += f" Known means a probability over {1 - TAIL:.1%}, in a snapshot that is trusted."
        tables = [self._by_customer(clock), self._by_period(when)]
        found = Finding(title, headline, count > 0, remark, tables)
        return [found, self._not_known(clock)] if len(self.unknown) else [found]

    def _cell(self, row: int, column: int) -> tuple[str, str]:
        """The customer with its phase, and the voltage in the limits' own unit."""
        grid, load = self.result.grid, self.loads[row, column]
        phases = [grid.nodes[node].phase for node in grid.loads[load].port if node >= 0]
        phase = "".join(own for own in phases if not own.startswith("n"))
        vm, std, volts = self.vm[row, column], self.std[row, column], self.bounds.volts
        value = f"{vm:.4f} ± {std:.4f} pu"
        if volts is not None and np.isfinite(volts[load]):
            value = f"{vm * volts[load]:,.1f} ± {std * volts[load]:,.1f} V"
        return f"{self.places[column]}" + f" (phase {phase})" * bool(phase), value

    def _by_customer(self, clock: Clock) -> Table:
        columns, rows = np.flatnonzero(self.known.any(0)), []
        excess = np.where(self.known, self.excess, -np.inf)
        order = np.lexsort([-excess.max(0)[columns], -clock.weight @ self.known[:, columns]])
        for k in columns[order][:_MOST_CUSTOMERS]:
            row = int(excess[:, k].argmax())
            name, value = self._cell(row, k)
            times = (clock.during(own) for own in (self.known[:, k], self.chance[:, k] > TAIL))
            rows.append((name, *times, value, moment(self.result.time[row])))
        header = ["Customer", "At least", "At most", "Worst", "When"]
        return Table("Known to be beyond a limit", header, rows, len(columns), _MOST_CUSTOMERS)

    def _by_period(self, when: Flags) -> Table:
        runs, rows = periods(self.result, when), []
        for run in sorted(runs, key=lambda run: -len(run))[:MOST_ROWS]:
            excess = np.where(self.known[run], self.excess[run], -np.inf)
            step, column = divmod(int(excess.argmax()), excess.shape[1])
            count = f"{self.known[run].any(0).sum():,}"
            rows.append((*span(self.result, run), count, *self._cell(run[step], column)))
        header = ["From", "To", "Snapshots", "Customers", "Worst customer", "Worst"]
        return Table("Longest periods with a known violation", header, rows, len(runs))

    def _not_known(self, clock: Clock) -> Finding:
        columns = self.unknown[np.argsort(-self.chance.max(0)[self.unknown], kind="stable")]
        when = self.chance[:, columns].argmax(0)
        settled_by, meters = self._settled_by(columns, when)
        headline = (
            f"The readings cannot tell whether {counted(len(columns), 'customer')} kept within "
            "the limits."
        )
        if meters:
            count = settled_by.count(best := max(meters, key=settled_by.count))
            headline += f" A{best[1:]} would probably settle {count:,}."
        rows = [
            (*self._cell(row, k), moment(self.result.time[row]), percent(self.chance[row, k]), by)
            for row, k, by in zip(when[:_MOST_CUSTOMERS], columns, settled_by, strict=False)
        ]
        remark = (
            "These are not violations. With each snapshot counted by its probability, some "
            f"customer was beyond a limit for an expected {clock.expected(self.anywhere)}."
        )
        header = ["Customer", "Nearest", "When", "Probability", "What would settle it"]
        table = Table("May have been beyond a limit", header, rows, len(columns), _MOST_CUSTOMERS)
        return Finding("Not known", headline, False, remark, [table])

    def _settled_by(self, columns: Indices, when: Indices) -> tuple[list[str], list[str]]:
        """What would settle each of these customers, and the new voltmeters among that."""
        if self.result.measured is not self.result:
            return ["a history, to learn the grid's impedances"] * len(columns), []
        errors = self._errors(int(np.bincount(when).argmax()))[columns]
        cells = when, columns
        chosen = settling_meters(self.result, errors, self.std[cells], self.excess[cells])
        words = [
            "readings that fit: the estimate is suspect"
            if self.suspect[row]
            else f"a voltmeter at {self.places[columns[k]]}"
            if k >= 0
            else "a more exact voltmeter: it is very near the limit"
            for row, k in zip(when, chosen, strict=True)
        ]
        return words, list(dict.fromkeys(w for w in words if w.startswith("a voltmeter")))
