"""The search for all that is wrong with a grid and its meters.

Each round linearises the corrected grid, weighs every discrete fault, and takes those that gain.
A round that takes none moves the continuous unknowns instead, by a step of Gauss-Newton. Every
choice can be undone in a later round.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from gridinv.calibration import phases
from gridinv.calibration.evidence import Change, Evidence
from gridinv.calibration.miswiring import Meterings, Miswiring, wiring_of
from gridinv.calibration.moments import Stretch
from gridinv.calibration.phases import Attachment, attachments, reconnected
from gridinv.calibration.unknowns import Unknowns
from gridinv.physics.arrays import Flags, Indices, Reals
from gridinv.physics.edits import Edits, edited
from gridinv.priors.loads import standard_load_priors
from gridinv.priors.tolerances import Tolerances
from gridinv.readings.wiring import Wiring, rows_after, usual_step
from gridinv.trained.parameters import Calibration, ModelParameters

# The search ends when so many rounds have taken no choice.
_MOST_ROUNDS, _PASSES = 14, 2
# Then the sizes of the gains' errors and of the model's are learned too, in so many steps.
_REFINEMENTS = 3
_LONGEST_STEP, _TRUSTING_STEPS = 0.7, 4
# A choice is taken if it gains this much, and in the same round as a better one if it keeps
# this share of its gain.
_WORTH, _KEPT = 0.5, 0.4
# Once, the choices with this much evidence are tried, and then stay only if they beat a handicap.
_HINT, _ON_TRIAL = 2.5, 6.0
_MOST_WEIGHED_AGAIN = 200
# The grid's errors that are fitted: the most telling, if a tolerance's worth has this much χ².
_MOST_ERRORS, _TELLING = 1200, 1e-3
_SUSPECTS = 10
# The log odds against a customer who feeds power in at all hours, or a plant that draws it.
_BACKWARDS, _ALWAYS, _CLEARLY = 6.0, 0.98, 3.0
# A tap is taken to stand elsewhere once that is this probable.
_SURE = 0.95


@dataclass(frozen=True)
class Choice:
    """A step in the search among the discrete faults.

    Attributes:
        added, dropped: Miswirings.
        move: An attachment, and the node to hang it on.
        sensors: Those that it bears on.
        gain: In log posterior.
        prior: The part of that which the prior gives.
    """

    added: Miswiring | None
    dropped: tuple[Miswiring, ...]
    move: tuple[Attachment, int] | None
    sensors: frozenset[int]
    changes: dict[int, Change]
    prior: float
    gain: float

    @property
    def undoes(self) -> tuple[object, ...]:
        """The faults that it only takes back."""
        if self.move:
            return self.move[:1] if self.move[1] == self.move[0].node else ()
        return () if self.added else self.dropped

    @property
    def is_swap(self) -> bool:
        """A swap mends a little of any other fault, and any other a little of a swap."""
        return self.added is not None and self.added.kind == "swap"

    def rivals(self, other: "Choice") -> bool:
        same = self.move is not None and other.move is not None and self.move[0] is other.move[0]
        return same or not self.sensors.isdisjoint(other.sensors)


class Fit:
    """What is believed so far.

    Args:
        filed: With the grid and the sensors as the user gave them.
        values: The history, with NaN for what is missing or plainly wrong.
        seconds: The time of each of its rows, if that is known.

    Attributes:
        known: `filed` with the corrections.
        current: The unknowns. The offsets and the steps among them are not in `known`.
        stood: The whole steps of each tap that are in `known`.
        right: The history with the meters' faults undone.
        choices: Those of the last round, the best first.
    """

    def __init__(
        self,
        filed: ModelParameters,
        tolerances: Tolerances,
        values: Reals,
        seconds: Reals | None,
        stretches: Sequence[Stretch],
    ) -> None:
        self.filed = self.params = filed
        self.stretches, self.unknowns = stretches, Unknowns(filed, tolerances)
        self._values, self._seconds = np.asfortranarray(values), seconds
        self._exact = not self.unknowns.tolerated
        self._meterings = Meterings(filed.grid, filed.sensors)
        self._attachments = [
            one for one in attachments(filed.grid, filed.sensors) if not (self._exact and one.link)
        ]
        self._scale = np.array([sensor.scale for sensor in filed.sensors])
        self._recorded = np.array([np.isin(range(len(self._scale)), s.columns) for s in stretches])
        self._voltmeters = np.array([s.quantity.is_voltmeter for s in filed.sensors])
        self._usual_sign = np.zeros(len(self._scale))
        self._later: dict[float, Indices] = {0.0: np.arange(len(values))}
        self.faults: tuple[Miswiring, ...] = ()
        self.moves: dict[Attachment, int] = {}
        self.current = np.zeros(self.unknowns.size)
        self.stood = np.zeros(len(filed.grid.taps), dtype=int)
        self.stood_probability = np.zeros(len(filed.grid.taps))
        self.still = np.ones(len(filed.moving), dtype=bool)
        self.choices: list[Choice] = []
        self._gained: dict[object, float] = {}

    def run(self, progress: Callable[[float], None], trusting: bool = False) -> None:
        """With `trusting`, the first steps keep to the noise that the meters state."""
        for stretch in self.stretches:
            stretch.noise_too = not trusting
        for number in range(_TRUSTING_STEPS * trusting):
            self._weigh(first=number == 0)
            self._step()
        for stretch in self.stretches:
            stretch.noise_too = True
        passes, tried = 0, False
        for number in range(_MOST_ROUNDS):
            self._weigh(first=number == 0 and not trusting)
            self.choices = sorted(map(self._fair, self._choices()), key=lambda own: -own.gain)
            progress(1 - 0.7 ** (number + 1))
            left = _MOST_ROUNDS - _PASSES - number
            if left > 0 and self._choose([own for own in self.choices if own.gain > _WORTH], 0):
                passes = min(passes, _PASSES - 1)
                continue
            if left > 1 and not tried:
                tried, hints = True, (c for c in self.choices if c.gain - c.prior > _HINT)
                if self._choose([own for own in hints if own.prior < 0], _ON_TRIAL):
                    continue
            self._step()
            if (passes := passes + 1) == _PASSES:
                break
            self._weigh(first=False)
            self._step()
        for _ in range(_REFINEMENTS):
            self.evidence.refine()
            self.unknowns.refine(self.evidence.mixture)
            self._weigh(first=False)
            self._step()
        self._correct()

    @property
    def bias(self) -> Reals:
        """Each sensor's offset, in pandapower's units, if it likely has one."""
        own = self.unknowns.offsets
        return self.current[own] * (self.evidence.mixture.fault[own] > 0.5) * self.filed.stats.noise

    def wiring(self, faults: Sequence[Miswiring]) -> Wiring:
        wiring = wiring_of(faults, self._scale)
        return replace(wiring, gain=wiring.gain * np.exp(-self.current[self.unknowns.gains]))

    def readings(self, wiring: Wiring, sensors: Indices) -> Reals:
        """Some sensors' right readings, throughout the history."""
        right = np.empty((len(self._values), len(sensors)), order="F")
        for column, k in zip(right.T, sensors, strict=True):
            if (delay := float(wiring.delay[k])) not in self._later:
                assert self._seconds is not None
                self._later[delay] = rows_after(self._seconds, delay)
            rows = self._later[delay]
            column[:] = np.where(rows < 0, np.nan, self._values[rows, wiring.source[k]])
        return right * wiring.gain[sensors]

    def _correct(self) -> None:
        filed = self.filed
        links, sensors = reconnected(filed.grid, filed.sensors, self.moves.items())
        errors = self.unknowns.incidence @ self.current[self.unknowns.errors]
        edits, wiring = Edits(errors, self.stood.copy(), links), self.wiring(self.faults)
        grid = edited(filed.grid, edits)
        load_priors = standard_load_priors(grid) if self.stood.any() else filed.priors.loads
        self.params = replace(
            filed.with_priors(loads=load_priors),
            grid=grid,
            sensors=sensors,
            calibration=Calibration(wiring, edits),
        )
        self.right = self.readings(wiring, np.arange(len(sensors)))
        for stretch, present in zip(self.stretches, self._recorded[:, wiring.source], strict=True):
            if not np.array_equal(np.flatnonzero(present), stretch.columns):
                stretch.begin(filed, np.flatnonzero(present))

    def _weigh(self, first: bool) -> None:
        self._correct()
        at, prior = self.unknowns, self.unknowns.prior(self.still)
        doubt = np.sqrt(prior.chance * prior.slab**2 + (1 - prior.chance) * prior.spike**2)
        steps = self.current[at.steps]
        equations = [own.fit(self.params, self.right, at, doubt, steps) for own in self.stretches]
        self.still = np.any([own.still(self.params) for own in self.stretches], axis=0)
        if first:
            self._usual_sign[self.stretches[0].columns] = self.stretches[0].usual_signs()
            telling = sum((own.weigh(own.slopes) * own.slopes).sum((0, 1)) for own in equations)
            telling = (telling * doubt**2)[at.errors]
            kept = np.ones(at.size, dtype=bool)
            kept[at.errors] = (telling > _TELLING) & (
                np.argsort(np.argsort(-telling)) < _MOST_ERRORS
            )
            at.keep(kept[at.errors])
            equations = [replace(own, slopes=own.slopes[:, :, kept]) for own in equations]
            self.current = self.current[kept]
        applied = self.current.copy()
        applied[at.offsets.start :] = 0
        self.evidence = Evidence(self.stretches, equations, applied, at.prior(self.still))

    def _step(self) -> None:
        at, mixture = self.unknowns, self.evidence.mixture
        step = mixture.gaussian.mean - self.current
        step[: at.offsets.start] = step[: at.offsets.start].clip(-_LONGEST_STEP, _LONGEST_STEP)
        self.current = self.current + step
        whole = np.round(self.current[at.steps]) * (mixture.fault[at.steps] > _SURE)
        for j, (k, setting) in enumerate(
            zip(self.params.moving, self.params.settings, strict=True)
        ):
            if not self._exact and k < len(self.stood):
                self.stood[k] += (own := int(np.clip(whole[j], setting.lowest, setting.highest)))
                self.current[at.steps][j] -= own
                self.stood_probability[k] = (
                    mixture.fault[at.steps][j] if own else self.stood_probability[k]
                )

    def _fair(self, choice: Choice) -> Choice:
        """The spreads fit whatever is believed, and so favour it. A choice seemed worse than it is
        when it was taken, and seems better now: its undoing gains at least the mean of the two."""
        undone = [self._gained[own] for own in choice.undoes if own in self._gained]
        return (
            replace(choice, gain=max(choice.gain, (choice.gain - sum(undone)) / 2))
            if undone
            else choice
        )

    def _choose(self, choices: Sequence[Choice], handicap: float) -> bool:
        """Take the best choices that do not bear on each other. Returns whether there were any."""
        taken: list[Choice] = []
        waiting: list[Choice] = []
        for choice in choices[:_MOST_WEIGHED_AGAIN]:
            if any(choice.rivals(other) for other in (*taken, *waiting)):
                continue
            if taken and choice.is_swap != taken[0].is_swap:
                continue
            again = self.evidence.gain(choice.changes) + choice.prior
            if taken and not (handicap or choice.undoes) and again < _KEPT * choice.gain:
                waiting.append(choice)
                continue
            taken.append(choice)
            self._gained[choice.added or (choice.move and choice.move[0])] = again - handicap
            self.evidence.accept(choice.changes)
            self.faults = _with(self.faults, choice.added, choice.dropped)
            if choice.move:
                attachment, self.moves[attachment] = choice.move[0], choice.move[1]
                self.moves = {one: node for one, node in self.moves.items() if node != one.node}
        for stretch in self.stretches if taken else ():  # its spreads have fitted the faults
            stretch.begin(self.filed, stretch.columns)
        return bool(taken)

    def _choices(self) -> Iterator[Choice]:
        count, step = len(self._scale), 0 if self._seconds is None else usual_step(self._seconds)
        faulty = self.evidence.mixture.fault[self.unknowns.gains]
        suspects = {*np.argsort(-self.evidence.misfits(count))[:_SUSPECTS].tolist()}
        suspects |= {k for k in np.argsort(-faulty)[:_SUSPECTS].tolist() if faulty[k] > 0.1}
        for fault in self._meterings.faults(self.faults, sorted(suspects), step):
            if fault not in self.faults and self._testable(fault):
                yield self._rewired(fault, tuple(filter(fault.excludes, self.faults)))
        for fault in self.faults:
            yield self._rewired(None, (fault,))
        for attachment in self._attachments:
            now = self.moves.get(attachment, attachment.node)
            yield from (self._moved(attachment, now, n) for n in attachment.choices if n != now)

    def _testable(self, fault: Miswiring) -> bool:
        """Whether its columns have readings: together, if they are to change places."""
        present = self._recorded[:, fault.sensors]
        if fault.kind == "swap":
            return bool(present.any() and (present[:, 0] == present[:, 1]).all())
        if fault.kind == "channel":
            return bool((present.sum(1) > 1).any())
        return bool(present.any() if fault.kind == "clock" else present.any(0).all())

    def _rewired(self, added: Miswiring | None, dropped: tuple[Miswiring, ...]) -> Choice:
        now, then = self.params.calibration.wiring, self.wiring(_with(self.faults, added, dropped))
        assert now is not None
        differ = (now.source != then.source) | (now.gain != then.gain) | (now.delay != then.delay)
        sensors, noise = np.flatnonzero(differ), self.filed.stats.noise
        before, after = self.right[:, sensors], self.readings(then, sensors)
        difference, changes = (after - before) / noise[sensors], {}
        difference[np.isnan(difference)] = 0
        was = np.argsort(now.source)[then.source[sensors]]
        factor = (then.gain[sensors] * noise[was] / (now.gain[was] * noise[sensors])) ** 2
        unpatterned = self._voltmeters[sensors] | ((added or dropped[0]).kind == "channel")
        for k, present in enumerate(self._recorded[:, now.source]):
            if (inside := present[sensors] & present[was]).any():
                stretch = self.stretches[k]
                columns, sources = np.searchsorted(stretch.columns, [sensors[inside], was[inside]])
                own = difference[:, inside][stretch.rows] * stretch.sound[:, columns]
                white = stretch.spreads.noise.clip(max=1) ** 2
                louder = white[sources] * factor[inside].clip(max=1) - white[columns]
                changes[k] = self.evidence.change(k, columns, own, louder, unpatterned[inside])
        prior = sum(fault.cost for fault in dropped) - (added.cost if added else 0)
        if self._usual_sign[sensors].any():
            along = self._usual_sign[sensors] / noise[sensors]
            prior += _BACKWARDS * (_backwards(before * along) - _backwards(after * along))
        gain = self.evidence.gain(changes) + prior
        return Choice(added, dropped, None, frozenset(sensors.tolist()), changes, prior, gain)

    def _moved(self, attachment: Attachment, now: int, then: int) -> Choice:
        changes = {}
        for k, (stretch, own) in enumerate(
            zip(self.stretches, self.evidence.equations, strict=True)
        ):
            rows = (
                attachment.change(stretch, own, now, then) / self.filed.stats.noise[stretch.columns]
            )
            changes[k] = Change(np.arange(len(stretch.columns)), -rows)
        prior = phases.COST * ((now != attachment.node) - (then != attachment.node))
        gain, sensors = self.evidence.gain(changes) + prior, frozenset(attachment.sensors)
        return Choice(None, (), (attachment, then), sensors, changes, prior, gain)


def _with(
    faults: Sequence[Miswiring], added: Miswiring | None, dropped: Sequence[Miswiring]
) -> tuple[Miswiring, ...]:
    return (*(fault for fault in faults if fault not in dropped), *([added] if added else []))


def _backwards(along: Reals) -> int:
    """How many columns, in σ along their usual sign, all but always go clearly against it."""
    against: Flags = (along < -_CLEARLY).sum(0) > _ALWAYS * (~np.isnan(along)).sum(0)
    return int(against.sum())
