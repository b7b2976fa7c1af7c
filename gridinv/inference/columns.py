"""Faults of whole columns that only the physics shows: signs, swaps, energies and noise.

Each is proposed by the linearised grid. It is acted on only if the estimates of a few dozen
snapshots bear it out.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch

from gridinv.engines.answer import Answer, Batch, Engine
from gridinv.engines.hardware import plain_torch
from gridinv.engines.learned import LearnedEngine
from gridinv.engines.signs import flipped_signs
from gridinv.errors import GridError, listing
from gridinv.inference.screening import FEWEST_JUDGED, Reason, Screened, some_rows
from gridinv.inference.statuses import Cause
from gridinv.physics.arrays import Flags, Indices, Reals
from gridinv.priors.loads import standard_load_priors
from gridinv.trained.parameters import ModelParameters

Pairs = tuple[tuple[int, int], ...]
"""Columns to exchange. One that is paired with itself is negated."""

SIGNS = "Power counts as positive into a branch at its side, and into a load or a bus."

# For `wls`, columns are checked on dense matrices up to this many sensors × loads, or squared.
_MOST_CHECKED = 500_000
# Something is amiss if this share of the snapshots need a rejection or fit badly.
_OFTEN, _NEARLY_ALL = 0.25, 0.85
# The nats that a swap gains in a typical snapshot: to be estimated, and to be believed.
_PROMISING, _BELIEVED = 1.0, 4.0
_SUSPECTS, _SWAPS_TRIED, _MOST_SWAPS = 8, 3, 3
_USUAL = 0.5  # of the likeliest regime's weight
_GLANCE = 16  # snapshots
_EVERY_REGIME = 400  # sensors
_INTERVALS = {2: "half an hour", 4: "15 minutes", 6: "10 minutes", 12: "5 minutes"}
_NOISY = 5.0  # σ


class Columns:
    """Judges one model's columns.

    Args:
        trained: Gives the model's own engine.
        searched: Gives the score of some snapshots in whatever state explains each best.
    """

    def __init__(
        self,
        params: ModelParameters,
        trained: Callable[[], Engine] | None = None,
        searched: Callable[[Reals], Reals] | None = None,
    ) -> None:
        self._params, self._trained, self._searched = params, trained, searched
        self._names = [repr(sensor.name) for sensor in params.sensors]

    @cached_property
    def _engine(self) -> LearnedEngine | None:
        """For `wls`, one that needs nothing learned. A large grid then goes unchecked."""
        params = self._params
        if params.learned.subset:
            return None
        if params.method != "wls" and self._trained:
            engine = self._trained()
            assert isinstance(engine, LearnedEngine)
            return engine
        if len(params.sensors) * max(len(params.sensors), len(params.grid.loads)) > _MOST_CHECKED:
            return None
        wide = replace(params.with_priors(loads=standard_load_priors(params.grid)), method="ciirl")
        engine = LearnedEngine(wide, torch.float64, torch.device("cpu"), dense=False)
        try:
            engine.ciirl.regimes(0)
        except GridError:  # only Newton's method can solve this grid
            return None
        return engine

    def flipped(self, readings: Reals) -> tuple[list[int], bool]:
        """The sensors whose sign seems to be flipped throughout, and whether that is certain."""
        if not (engine := self._engine):
            return [], False
        kinds = [sensor.measurement_type for sensor in self._params.sensors]
        with torch.inference_mode(), plain_torch(engine.decoder.like.device):
            return flipped_signs(engine.ciirl, engine.scaled(readings), kinds)

    def judge_signs(self, screened: Screened) -> None:
        columns, certain = self.flipped(values := some_rows(screened.kept))
        if certain and self._may_reverse(columns):
            certain = _amiss(self._solve(values)).mean() >= _OFTEN
        mended = self._swapped(values, tuple((k, k) for k in columns)) if certain else values
        if certain and self._borne_out(values, mended):
            self._reject_flipped(screened, columns)
        else:
            screened.reversed = columns

    def _may_reverse(self, columns: list[int]) -> bool:
        """Whether only the prior speaks against these flows: cables and plant do reverse them."""
        plant = any(load.role != "demand" for load in self._params.grid.loads)
        return plant or any(self._params.sensors[k].quantity.part != "real" for k in columns)

    def _borne_out(self, values: Reals, mended: Reals) -> bool:
        """Whether the remedy still gains if the switches may be where training never had them."""
        if self._searched is None or self._params.grid.closed.all():
            return True
        rows = np.flatnonzero((np.nan_to_num(values) != np.nan_to_num(mended)).any(1))[
            :FEWEST_JUDGED
        ]
        before, after = self._searched(np.vstack([values[rows], mended[rows]])).reshape(2, -1)
        return bool((after > before).mean() > 0.5)

    def sign_note(self, columns: list[int]) -> str:
        return (
            f"{listing(self._names[k] for k in columns)} may have the sign flipped, or the flow is "
            "reversed throughout. The readings were used as given, and the error bars cover both. "
            f"{SIGNS}"
        )

    def _reject_flipped(self, screened: Screened, columns: list[int]) -> None:
        names = listing(self._names[k] for k in columns)
        screened.reject_columns(columns, Reason.SIGN)
        screened.notes.append(
            f"The readings of {names} have their sign flipped, and were rejected. {SIGNS}"
        )

    def judge(self, screened: Screened, answer: Answer, of: Indices, doubt: Reals | None) -> bool:
        """Look for swaps and, if the answer is often strained, for more. True if it rejects.

        Args:
            of: The rows that the answer is of.
        """
        if len(of) < FEWEST_JUDGED:
            return False
        rows = np.unique(some_rows(np.arange(len(of))))
        amiss = _amiss(answer)[rows].mean() >= _OFTEN
        hidden = len(self._names) <= _EVERY_REGIME and self._moved(answer, rows).mean() >= _OFTEN
        if not (amiss or hidden) or not self._engine:
            return False
        rows = of[rows]
        values = screened.kept[rows]
        if doubt is not None:  # a value that is not of its snapshot's time proves nothing
            values = np.where(doubt[rows] > self._params.stats.noise, np.nan, values)
        values = values[(~np.isnan(values)).sum(1) > 1]
        if len(values) < len(rows) / 2:
            return False
        if (amiss and self._energies(screened, values)) or self._swaps(screened, values):
            return True
        if amiss:
            self._noise(screened, values)
        return False

    def _moved(self, answer: Answer, rows: Indices) -> Flags:
        """Whether an answer has taken a move or an unusual load, which could hide a swap."""
        params = self._params
        values = [k for own in params.settings for k in range(own.lowest, own.highest + 1)]
        away = answer.settings[rows] @ (np.array(values) != 0) > 0.5
        weights = np.array([load_prior.weight for load_prior in params.priors.loads])
        unusual = weights[answer.load_prior[rows]] < _USUAL * weights.max()
        return away | unusual | (answer.state[rows] > 0) | (params.method == "wls")

    @cached_property
    def _gaussians(self) -> list[tuple[Reals, Reals, float]]:
        """Each regime's mean, precision and log height, for the readings over their noise."""
        assert self._engine
        ciirl, found = self._engine.ciirl, []
        weights = np.array([load_prior.weight for load_prior in self._engine.params.priors.loads])
        spread = ciirl.settings.relaxed_spread.numpy(force=True)[:, None]
        others = range(len(weights)) if len(self._names) <= _EVERY_REGIME else [weights.argmax()]
        for load_prior in dict.fromkeys([ciirl.widest, *others]):
            mean, by_code, by_setting = (
                own.numpy() for own in ciirl.decoder.sketch(0, int(load_prior))
            )
            root = np.vstack([by_code, spread * by_setting])
            covariance = root.T @ root + np.eye(len(mean))
            height = np.log(weights[load_prior]) - 0.5 * np.linalg.slogdet(covariance)[1]
            found.append((mean, np.linalg.inv(covariance), height))
        return found

    def _pulls(self, values: Reals, gaussian: int) -> tuple[Reals, Reals]:
        """The residuals r with their gaps filled, and r times the precision."""
        params, (mean, precision, _) = self._params, self._gaussians[gaussian]
        r = (params.normal_meters.unwrap(values) - params.stats.bias) / params.stats.noise - mean
        gaps, r = np.isnan(r), np.nan_to_num(r)
        for pattern in np.unique(gaps[gaps.any(1)], axis=0):
            rows = np.flatnonzero((gaps == pattern).all(1))
            block, pull = precision[np.ix_(pattern, pattern)], precision[pattern] @ r[rows].T
            r[np.ix_(rows, pattern)] = -np.linalg.solve(block, pull).T
        return r, r @ precision

    def _swaps(self, screened: Screened, values: Reals) -> bool:
        found: list[Pairs] = []
        for _ in range(_MOST_SWAPS):
            if not (swaps := self._promising(values[:: 1 + len(values) // _GLANCE])):
                break
            singles = {k for (pair, *others) in swaps if not others for k in pair}
            swaps += [
                ((k, k),) for k in sorted(singles) if self._params.sensors[k].quantity.is_power
            ]
            trials = [values, *(self._swapped(values, pairs) for pairs in swaps)]
            answer = self._solve(np.vstack(trials))
            score, strained = (
                answer.score.reshape(len(trials), -1),
                _amiss(answer)[: len(values)].mean() >= _OFTEN,
            )
            gain = score[1:] - score[0]
            typical = np.median(gain, axis=1) * ((gain > -1).mean(1) >= _NEARLY_ALL)
            if typical.max() < _BELIEVED or not self._borne_out(
                values, trials[typical.argmax() + 1]
            ):
                break
            (first, second), *_ = swaps[typical.argmax()]
            if first == second and self._may_reverse([first]) and not strained:
                break
            found.append(swaps[typical.argmax()])
            values = trials[typical.argmax() + 1]
        columns = {k for pairs in found for pair in pairs if pair[0] != pair[1] for k in pair}
        screened.reject_columns(sorted(columns), Reason.SWAP)
        for (first, second), *others in found:
            if first == second:
                self._reject_flipped(screened, [first])
                continue
            every = " So are P and Q at every other meter." if others else ""
            screened.notes.append(
                f"The readings of {self._names[first]} and {self._names[second]} are swapped, and "
                f"were rejected.{every} Exchange the columns, or their rows in the sensor table."
            )
        return bool(found)

    @cached_property
    def _p_and_q(self) -> Pairs:
        """The two parts of each power that is metered."""
        places: dict[tuple, list[int]] = defaultdict(list)
        for k, own in enumerate(self._params.sensors):
            if own.quantity.is_power:
                places[own.element_type, own.element, own.side, own.phase].append(k)
        return tuple((own[0], own[1]) for own in places.values() if len(own) == 2)

    def _heights(self, parts: list[tuple[Reals, Reals]]) -> Reals:
        """The log evidence (regimes, snapshots), from what `_pulls` gives in each regime."""
        heights = np.array([own[2] for own in self._gaussians])
        return heights[:, None] - 0.5 * np.array([(r * pull).sum(1) for r, pull in parts])

    def _promising(self, values: Reals) -> list[Pairs]:
        """The columns whose exchange the linearised grid favours most."""
        params, unit = self._params, np.abs(self._params.recorded_as[1])
        parts = [self._pulls(values, k) for k in range(len(self._gaussians))]
        before = self._heights(parts)
        likeliest = int(np.median(before, axis=1).argmax())
        z = np.abs(parts[likeliest][1]) / np.sqrt(self._gaussians[likeliest][1].diagonal())
        kinds = np.unique(
            [str(own.quantity.signal) for own in params.sensors], return_inverse=True
        )[1]
        gains: dict[Pairs, float] = {}
        if len(self._p_and_q) > 1:
            swapped = self._swapped(values, self._p_and_q)
            heights = self._heights([self._pulls(swapped, k) for k in range(len(parts))])
            gains[self._p_and_q] = np.median(heights.max(0) - before.max(0))
        for i in np.argsort(-np.median(z, axis=0) * ~params.positions)[:_SUSPECTS].tolist():
            apart = np.nan_to_num(values / unit - values[:, [i]] / unit[i])
            own, other = apart * unit[i] / params.stats.noise[i], -apart * unit / params.stats.noise
            after = [
                start[:, None]
                - own * (pull[:, [i]] + 0.5 * w[i, i] * own + w[i] * other)
                - other * (pull + 0.5 * w.diagonal() * other)
                for start, (_, pull), (_, w, _) in zip(before, parts, self._gaussians, strict=True)
            ]
            gain = np.median(np.max(after, axis=0) - before.max(0)[:, None], axis=0)
            j = int(np.where(kinds == kinds[i], gain, -np.inf).argmax())
            gains[((min(i, j), max(i, j)),)] = gain[j]
        ranked = sorted(gains, key=lambda pair: -gains[pair])[:_SWAPS_TRIED]
        return [pair for pair in ranked if gains[pair] > _PROMISING]

    def _swapped(self, values: Reals, pairs: Pairs) -> Reals:
        values, unit = values.copy(), np.abs(self._params.recorded_as[1])
        to, of = np.ravel(pairs), np.ravel(np.fliplr(pairs))
        values[:, to] = values[:, of] / unit[of] * unit[to] * np.where(to == of, -1, 1)
        return values

    def _solve(self, values: Reals) -> Answer:
        assert self._engine
        return self._engine.solve(Batch(values))

    def _energies(self, screened: Screened, values: Reals) -> bool:
        """Whether the customers' meters give an interval's energy where a power is declared."""
        params = self._params
        own = [
            s.quantity.is_power and view.branch < 0
            for s, view in zip(params.sensors, params.views, strict=True)
        ]
        active = np.array(own) & [sensor.quantity.part == "real" for sensor in params.sensors]
        if active.sum() < 2 or _amiss(self._solve(values)).mean() < 0.5:
            return False
        trials = [(group, factor) for group in (np.array(own), active) for factor in _INTERVALS]
        scaled = [values * np.where(group, factor, 1) for group, factor in trials]
        misfits = [np.median(np.multiply(*self._pulls(each, 0)).sum(1)) for each in scaled]
        group, factor = trials[best := int(np.argmin(misfits))]
        if _amiss(self._solve(scaled[best])).mean() > 1 - _NEARLY_ALL:
            return False
        columns = np.flatnonzero(group).tolist()
        screened.reject_columns(columns, Reason.UNIT)
        screened.notes.append(
            f"The readings of {listing((self._names[k] for k in columns), 3)} are {factor} times "
            f"too small, as the energy of {_INTERVALS[factor]} in kWh is beside a power in kW. "
            "They were rejected. Give their unit and their interval in the sensor table."
        )
        return True

    def _noise(self, screened: Screened, values: Reals) -> None:
        """Residuals far beyond the stated noise, to either side in turn, are noise too."""
        z = self._pulls(values, 0)[1] / np.sqrt(self._gaussians[0][1].diagonal())
        size = np.median(np.abs(z), axis=0) / 0.6745
        noisy = (size > _NOISY) & (np.median(np.abs(np.diff(z, axis=0)), axis=0) > 0.5 * size)
        if noisy.sum() >= max(2, np.count_nonzero(size > _NOISY) / 2):
            names = listing((self._names[k] for k in np.argsort(-size) if noisy[k]), 3)
            screened.doubt(np.full(len(screened.kept), True), Cause.COLUMNS)
            screened.notes.append(
                f"The readings of {names} are far noisier than their std_dev says, so the error "
                "bars are too narrow. Check std_dev and its unit in the sensor table."
            )


def _amiss(answer: Answer) -> Flags:
    amiss = ~answer.fits
    amiss[answer.rejected[0]] = True
    return amiss
