"""The search for all that is wrong with a grid and its meters.

Each round solves the history on the grid as it is believed to be, and learns the variances. Every
error and every fault worth weighing is then a column of one linear model, and its likeliest set
of faults is the next belief. Any fault can be taken back in a later round.

A fault makes its own sensors look noisy, and noise that persists counts for little. So the first
rounds let it count for more, and take faults eagerly. A true fault then removes that noise, and
stays. One that only patches a misfit leaves it, and the last rounds drop the fault.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

import numpy as np

from gridinv.calibration.changes import Fault
from gridinv.calibration.connections import Connections, Move
from gridinv.calibration.miswiring import Meterings, Miswiring, wiring_of
from gridinv.calibration.moves import Moves
from gridinv.calibration.posterior import Posterior
from gridinv.calibration.rewiring import Recorded, Rewiring, suspects
from gridinv.calibration.segment import SAMPLES, Segment
from gridinv.calibration.tree import Tree
from gridinv.calibration.unknowns import Unknowns
from gridinv.physics.arrays import Flags, Reals
from gridinv.physics.edits import Edits, edited
from gridinv.physics.parameters import Places
from gridinv.priors.tolerances import EXACT, Tolerances
from gridinv.trained.parameters import Calibration, ModelParameters

_EAGER_SAMPLES, _EAGER_ROUNDS, _LAST_ROUNDS = 256.0, 6, 5
# A logarithm moves by at most this much in a round. The search has settled once none moves by more
# than the second.
_LONGEST_STEP, _SETTLED = 0.7, 0.15
# A fault is not added again once it has been taken back so often.
_MOST_UNDONE = 2
# The stated tolerance of the voltmeters' gains counts for this many meters.
_CLASS_WEIGHT = 1.0


class Fit:
    """What is believed so far.

    Args:
        filed: With the grid and the sensors as the user gave them.
        values: The history, with NaN for what is missing or plainly wrong.
        seconds: The time of each of its rows, if that is known.
        segments: The largest first.

    Attributes:
        known: `filed` with the corrections, but for the offsets and the controls' positions.
        right: The history with the meters' faults undone.
        posterior: That of the last round.
    """

    def __init__(
        self,
        filed: ModelParameters,
        tolerances: Tolerances,
        values: Reals,
        seconds: Reals | None,
        segments: Sequence[Segment],
    ) -> None:
        self.filed = self.params = filed
        self.segments, self.recorded = segments, Recorded(values, seconds)
        self.exact, tree = tolerances == EXACT, Tree(filed.grid)
        self.unknowns = Unknowns(filed, tolerances, tree)
        self.connections = Connections(filed.grid, filed.sensors, filed.views, tree, self.exact)
        self.meterings = Meterings(filed.grid, filed.sensors, filed.views, tree)
        self._to_errors, self._voltmeter = self.unknowns.to_errors(), tolerances.voltmeter
        self.faults: tuple[Fault, ...] = ()
        self._at_fault: list[int] = []
        self._undone: Counter[Hashable] = Counter()

    def run(self, progress: Callable[[float], None]) -> None:
        done = 0
        for samples, most in ((_EAGER_SAMPLES, _EAGER_ROUNDS), (SAMPLES, _LAST_ROUNDS)):
            for number in range(most):
                last = samples == SAMPLES and number == most - 1
                changed = self._round(samples, last)
                progress(1 - 0.7 ** (done := done + 1))
                if not changed and done > 1:
                    break
            if not changed and all(segment.white for segment in self.segments):
                break  # the last rounds would be the same
        self._correct()

    @property
    def miswirings(self) -> list[Miswiring]:
        return [own for own in self.faults if isinstance(own, Miswiring)]

    @property
    def moves(self) -> list[Move]:
        return [own for own in self.faults if isinstance(own, Move)]

    @property
    def foreign(self) -> Flags:
        """The sensors that belong to another grid."""
        own = [k for fault in self.miswirings if fault.kind == "foreign" for k in fault.sensors]
        return np.isin(np.arange(len(self.filed.sensors)), own)

    @property
    def bias(self) -> Reals:
        """Each sensor's offset, in pandapower's units."""
        return self.unknowns.values[self.unknowns.offsets] * self.filed.stats.noise

    def _correct(self) -> None:
        filed, at = self.filed, self.unknowns
        reconnections, sensors = self.connections.reconnected(self.moves)
        errors = (self._to_errors @ at.values)[: Places.of(filed.grid).size]
        steps = np.zeros(len(filed.grid.taps), dtype=int)
        edits = Edits(errors, steps, reconnections, at.asymmetries())
        wiring = wiring_of(self.miswirings, np.array([sensor.scale for sensor in sensors]))
        wiring = replace(wiring, gain=wiring.gain * np.exp(-at.sensor_gains))
        grid = edited(filed.grid, edits)
        calibration = Calibration(wiring, edits)
        self.params = replace(filed, grid=grid, sensors=sensors, calibration=calibration)
        self.right = self.recorded.right(wiring, np.arange(len(sensors))).T

    def _round(self, samples: float, last: bool) -> bool:
        """Returns whether much has changed. The last round only weighs the discrete faults."""
        self._correct()
        vars(self).pop("posterior", None)  # it is large
        at, main = self.unknowns, self.segments[0]
        moves = Moves(self.connections, self.params, self.moves, len(self.right))
        for segment in self.segments:
            segment.begin(self.params, self.right - self.bias, self.foreign, at.values[at.steps])
            segment.weigh(moves.earlier(segment), samples)
        at.set_controls(
            np.any([own.latent_controls() for own in self.segments], axis=0),
            np.any([own.still() for own in self.segments], axis=0),
        )
        suspect, gains = suspects(main), np.exp(-at.sensor_gains)
        rewiring = Rewiring(self.meterings, self.recorded, self.params, self.miswirings, gains)
        changes = [
            own
            for own in (*moves.changes(main, suspect), *rewiring.changes(main, suspect))
            if self._undone[_identity(own.added)] < _MOST_UNDONE
        ]
        fitted = suspect.copy()
        for unknown in (at.all[k] for k in self._at_fault):
            fitted[at.places(unknown) if unknown.of in ("sensor", "meter") else []] = True
        fitted[np.concatenate([own.inputs.checks for own in self.segments])] = True
        self.posterior = posterior = Posterior(
            at, self.segments, fitted, changes, self._at_fault, search=not last
        )
        return self._accept(posterior)

    def _accept(self, posterior: Posterior) -> bool:
        at, taken = self.unknowns, posterior.taken(posterior.best)
        step = posterior.values(posterior.best) - at.values
        for segment, change in zip(self.segments, posterior.mean_changes(step), strict=True):
            segment.follow(change)
        moved = np.abs(at.incidence[:, at.logarithms] @ step[at.logarithms])
        furthest = (at.incidence.T * moved).max(axis=1).toarray()  # of each one's parts
        at.values += step * _LONGEST_STEP / furthest.clip(min=_LONGEST_STEP)
        self._learn_gains(posterior)
        self._at_fault = posterior.at_fault(posterior.best)
        dropped = [fault for change in taken for fault in change.dropped]
        added = [change.added for change in taken if change.added]
        self._undone.update(map(_identity, dropped))
        self.faults = (*(own for own in self.faults if own not in dropped), *added)
        return bool(taken) or moved.max() > _SETTLED

    def _learn_gains(self, posterior: Posterior) -> None:
        """How large the sound voltmeters' gain errors are, by MacKay's update."""
        at = self.unknowns
        own = np.setdiff1d(at.gains[self.filed.voltmeters], posterior.at_fault(posterior.best))
        if self._voltmeter and len(own):
            squares = (at.values[own] ** 2).sum() + _CLASS_WEIGHT * self._voltmeter**2
            size = np.sqrt(squares / (posterior.determined(own) + _CLASS_WEIGHT))
            at.tolerance[at.gains[self.filed.voltmeters]] = size


def _identity(fault: Fault | None) -> Hashable:
    """The same for one move with any date."""
    return (fault.link, fault.nodes) if isinstance(fault, Move) else fault
