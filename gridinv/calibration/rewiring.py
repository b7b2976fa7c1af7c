"""What the readings would be if a meter's fault were undone, and which faults to weigh."""

from collections.abc import Iterator, Sequence
from functools import cache, partial

import numpy as np

from gridinv.calibration.changes import Change
from gridinv.calibration.effects import Effect
from gridinv.calibration.miswiring import Meterings, Miswiring, wiring_of
from gridinv.calibration.segment import Segment
from gridinv.physics.arrays import Flags, Indices, Reals
from gridinv.priors import rates
from gridinv.readings.wiring import Wiring, rows_after, usual_step
from gridinv.trained.parameters import ModelParameters

# A clock is tried this many snapshots from where it is now thought to be, and at whole hours,
_LAGS, _HOURS = (1, 2, 3, 4, 6, 8, 12, 20), (1, 2)
# but no further than this share of the history.
_LONGEST_LAG = 0.1
# A round weighs so many changes in full, and tries about so many swaps between buses.
_MOST_CHANGES, _FAR_PAIRS = 100, 200
# The sensors that misfit most are suspects: so many, and up to so many that misfit by so many σ.
_SUSPECTS, _MOST_SUSPECTS, _MISFIT = 24, 160, 5.0
# A flow is backwards if it goes against all that lies behind it so often, and by so many σ.
_ALWAYS, _CLEARLY = 0.98, 3.0
# A fault must gain so many standard deviations of what moving the noise alone could gain.
_BY_CHANCE = 2.0
_BEHIND = 0.3  # of a load passes a meter that it lies behind
# The standard deviation of the log noise among sound voltmeters, and among all others.
_SOUND_NOISE, _ANY_NOISE = 0.2, 1.5


class Recorded:
    """The history as it was given.

    Attributes:
        step: The seconds from one row to the next, or 0 if they have no times.
    """

    def __init__(self, values: Reals, seconds: Reals | None) -> None:
        self.values, self.seconds = np.asfortranarray(values), seconds
        self.step = 0.0 if seconds is None else usual_step(seconds)
        self.later = cache(self._later)

    def _later(self, delay: float) -> Indices:
        if self.seconds is None or not delay:
            return np.arange(len(self.values))
        return rows_after(self.seconds, delay)

    def right(self, wiring: Wiring, sensors: Indices, rows: Indices | slice = slice(None)) -> Reals:
        """(sensors, rows): their right readings under some wiring."""
        found = self.values.T[wiring.source[sensors]]
        for k in np.flatnonzero(wiring.delay[sensors]):
            own = self.later(float(wiring.delay[sensors[k]]))
            found[k] = np.where(own < 0, np.nan, found[k, own])
        return found[:, rows] * wiring.gain[sensors, None]


def suspects(segment: Segment) -> Flags:
    """The sensors whose own reading goes with the residuals, or that are noisier than others."""
    misfit, count, columns = segment.misfit, len(segment.rows), segment.white_columns
    series = misfit.centred(segment.fitted)[:, :count]
    seen, size = columns @ misfit.residuals[:count].T, np.linalg.norm(columns, axis=1) + 1e-12
    along = np.abs((seen * series).mean(1)) / (size * series.std(1) + 1e-12)
    checks, noise = segment.inputs.checks, segment.spreads.noise
    along[checks] += _MISFIT * np.log(noise / np.median(noise)).clip(min=0)
    order = np.argsort(-along)[:_MOST_SUSPECTS]
    chosen = order[(np.arange(len(order)) < _SUSPECTS) | (along[order] > _MISFIT)]
    return np.isin(np.arange(len(columns)), chosen) | (len(columns) <= 4 * _SUSPECTS)


class Rewiring:
    """The changes to the meters' faults that are worth weighing in one round.

    Args:
        known: With the `faults` undone, and with the gains.
    """

    def __init__(
        self,
        meterings: Meterings,
        recorded: Recorded,
        params: ModelParameters,
        faults: Sequence[Miswiring],
        gains: Reals,
    ) -> None:
        self._meterings, self._recorded, self._params = meterings, recorded, params
        self._faults, self._gains = faults, gains
        self._scale = np.array([sensor.scale for sensor in params.sensors])
        self._now = self._wiring(faults)
        self._coupling = cache(lambda own, k: own.white_columns @ own.white_columns[k])

    def _wiring(self, faults: Sequence[Miswiring]) -> Wiring:
        wiring = wiring_of(faults, self._scale)
        return Wiring(wiring.source, wiring.gain * self._gains, wiring.delay)

    def changes(self, segment: Segment, suspect: Flags) -> Iterator[Change]:
        """Each fault's undoing, the rivals for its sensors, and the likeliest others."""
        self._usual_sign = _usual_signs(segment, self._params)
        made = {k for fault in self._faults for k in fault.sensors}
        suspect = suspect | np.isin(np.arange(len(suspect)), list(made))
        yield from (self._change(None, (fault,), segment) for fault in self._faults)
        present = np.isfinite(self._recorded.values).sum(0) > 0
        found = [
            *self._meterings.faults(suspect),
            *self._clocks(segment, suspect),
            *self._far_swaps(segment, suspect),
            *(
                Miswiring("foreign", own)
                for own in self._meterings.customers
                if suspect[[*own]].any()
            ),
        ]
        changes = [
            self._change(fault, tuple(filter(fault.excludes, self._faults)), segment)
            for fault in dict.fromkeys(found)
            if fault not in self._faults and _testable(fault, present)
        ]
        changes = [own for own in changes if own.touches]
        if len(changes) > _MOST_CHANGES:
            changes.sort(key=lambda own: -self._promise(own, segment))
        yield from changes[:_MOST_CHANGES]

    def _promise(self, change: Change, segment: Segment) -> float:
        """How well its effect goes with the residuals, in σ; and more if it rivals a fault."""
        return (
            segment.misfit.match(change.effect(segment))
            + _MISFIT * bool(change.dropped)
            + max(change.odds, 0)
        )

    def _change(
        self, added: Miswiring | None, dropped: tuple[Miswiring, ...], segment: Segment
    ) -> Change:
        faults = [own for own in (*self._faults, added) if own and own not in dropped]
        now, then = self._now, self._wiring(faults)
        differ = (now.source != then.source) | (now.gain != then.gain) | (now.delay != then.delay)
        sensors, ways = np.flatnonzero(differ), [(added, 1), *((own, -1) for own in dropped)]
        odds = sum(way * own.odds for own, way in ways if own)
        foreign = [(own.sensors, way) for own, way in ways if own and own.kind == "foreign"]
        odds += sum(way * self._noise_odds(own, segment) for own, way in foreign)
        if (usual := self._usual_sign[sensors] / self._params.stats.noise[sensors]).any():
            before, after = (
                self._recorded.right(own, sensors, segment.rows) for own in (now, then)
            )
            odds += rates.ALWAYS_BACKWARDS.cost * (
                _backwards(before * usual[:, None]) - _backwards(after * usual[:, None])
            )
        touches = frozenset([*sensors.tolist(), *(k for own, _ in foreign for k in own)])
        rewired = cache(partial(self._rewired, then, sensors))
        if len(sensors):
            more = bool(added) - bool(dropped)
            odds -= rewired(segment)[1] + more * _BY_CHANCE * self._by_chance(sensors, segment)

        def effect(segment: Segment) -> Effect:
            parts = [rewired(segment)[0]] if len(sensors) else []
            return Effect.total(parts + [_unmetered(own, way, segment) for own, way in foreign])

        apart = not foreign and bool(self._params.voltmeters[sensors].all())
        return Change(added, dropped, odds, touches, effect, apart)

    def _rewired(self, then: Wiring, sensors: Indices, segment: Segment) -> tuple[Effect, float]:
        """Its effect, and what the likelihood overlooks of its cost.

        That takes a sensor's gaps to fall evenly on any series, but these series are flat in them.
        And a column takes its noise with it, which is no evidence of where it belongs.
        """
        count, noise = len(segment.rows), self._params.stats.noise
        before, after = (
            self._recorded.right(own, sensors, segment.rows) / noise[sensors, None]
            for own in (self._now, then)
        )
        was = np.argsort(self._now.source)[then.source[sensors]]
        lost = (segment.missing[:, sensors] | segment.missing[:, was]).T | np.isnan(before - after)
        series, columns = np.where(lost, 0, before - after), segment.white_columns[sensors]
        mean = series.sum(1, keepdims=True) / (~lost).sum(1, keepdims=True).clip(min=1)
        series, absent = (series - mean) * ~lost, segment.missing[:, sensors].mean(0)[:, None]
        overlooked = (
            Effect(columns, series * np.sqrt(absent / (1 - absent + 1e-12))).size(count) / 2
        )
        louder = segment.own_noise[was] - segment.own_noise[sensors]
        overlooked -= (
            float((columns**2).sum(1) @ louder) / 2 * np.isin(sensors, segment.inputs.checks).all()
        )
        return Effect(columns, segment.recorded(series + mean)), overlooked

    def _by_chance(self, sensors: Indices, segment: Segment) -> float:
        """The standard deviation of the log likelihood that some columns' noise gains by moving."""
        noise, others = segment.own_noise, np.setdiff1d(np.arange(len(self._scale)), sensors)
        if len(sensors) > len(others):  # only how the two sets are coupled counts
            sensors, others = others, sensors
        squares = (noise[k] * self._coupling(segment, k)[others] ** 2 for k in sensors.tolist())
        return float(np.sqrt(2 * sum(own @ noise[others] for own in squares) / len(segment.rows)))

    def _noise_odds(self, meter: tuple[int, ...], segment: Segment) -> float:
        """A foreign voltmeter is far noisier than the others. So, seldom, is one that belongs."""
        checks, noise = segment.inputs.checks, segment.spreads.noise
        voltmeters, own = self._params.voltmeters[checks], np.isin(checks, meter)
        if not own.any():
            return -rates.NOISY_METER.cost
        louder = max(np.log(noise[own].max() / max(np.median(noise[voltmeters]), 1)), 0)
        sound = (_ANY_NOISE / _SOUND_NOISE) ** 2 * np.exp(-0.5 * (louder / _SOUND_NOISE) ** 2)
        return -float(np.log(rates.NOISY_METER.chance + sound))

    def _clocks(self, segment: Segment, suspect: Flags) -> Iterator[Miswiring]:
        """For each clock, the lag that goes best with the residuals."""
        recorded, now = self._recorded, self._now
        clocks = [own for own in self._meterings.clocks if suspect[list(own)].any()]
        if not recorded.step or not clocks:
            return
        lags = {*_LAGS, *(round(3600 * hours / recorded.step) for hours in _HOURS)}
        lags = {lag for lag in lags if 0 < lag <= _LONGEST_LAG * len(recorded.values)}
        delays = [way * lag * recorded.step for lag in sorted(lags) for way in (-1, 1)]
        sensors, count = np.unique(np.concatenate(clocks)), len(segment.rows)
        seen = segment.white_columns[sensors] @ segment.misfit.residuals[:count].T
        seen /= self._params.stats.noise[sensors, None]
        right = recorded.right(now, sensors)
        weights = (segment.white_columns[sensors] ** 2).sum(1) / self._params.stats.noise[
            sensors
        ] ** 2
        scores, squares = np.zeros((2, len(delays), len(suspect)))
        for k, delay in enumerate(delays):
            rows = recorded.later(delay)[segment.rows]
            change = np.nan_to_num(right[:, segment.rows] - right[:, rows]) * (rows >= 0)
            scores[k, sensors], squares[k, sensors] = (
                (change * seen).sum(1),
                weights * change.var(1),
            )
        for own in clocks if delays else ():
            match = scores[:, own].sum(1) / np.sqrt(squares[:, own].sum(1) + 1e-300)
            if delay := now.delay[own[0]] + delays[int(match.argmax())]:
                columns = tuple(sorted(now.source[list(own)].tolist()))
                yield Miswiring("clock", columns, delay=float(delay))

    def _far_swaps(self, segment: Segment, suspect: Flags) -> Iterator[Miswiring]:
        """For each suspect, the columns whose readings would suit it best."""
        count, noise, own = len(segment.rows), self._params.stats.noise, np.flatnonzero(suspect)
        read = np.nan_to_num(
            segment.readings - np.ma.masked_invalid(segment.readings).mean(0).filled(0)
        ).T
        read *= noise[:, None]
        columns = segment.white_columns[own] / noise[own, None]
        weight = (columns**2).sum(1, keepdims=True) + 1e-300
        wanted = read[own] - columns @ segment.misfit.residuals[:count].T / weight
        size = np.linalg.norm(wanted, axis=1, keepdims=True) * np.linalg.norm(read, axis=1)
        match = wanted @ read.T / (size + 1e-300)
        each = max(_FAR_PAIRS // max(len(own), 1), 2)
        for k, row in zip(own.tolist(), match, strict=True):
            others = (
                j
                for j in np.argsort(-row)[: 4 * each].tolist()
                if j != k and self._meterings.may_swap(k, j)
            )
            for j in list(others)[:each]:
                yield from self._meterings.far_swaps(k, j)


def _unmetered(meter: tuple[int, ...], way: int, segment: Segment) -> Effect:
    """If a load does not follow its meter's readings; or for a `way` of −1, if it does again."""
    own = np.intersect1d(meter, segment.inputs.metered)
    series, read = segment.fitted[own, : len(segment.rows)], segment.readings[:, own].T
    series = series if way > 0 else np.nan_to_num(series - read)
    series = series - series.mean(1, keepdims=True)
    return Effect(segment.white_columns[own], segment.recorded(series))


def _testable(fault: Miswiring, present: Flags) -> bool:
    """Whether its columns have readings."""
    own = present[list(fault.sensors)]
    return bool(
        own.sum() > (fault.kind == "channel") if fault.kind in ("clock", "channel") else own.all()
    )


def _usual_signs(segment: Segment, params: ModelParameters) -> Reals:
    """The sign of each reading of P with only demand, or only generation, behind it; or 0."""
    at, checks = params.grid.layout, segment.inputs.checks
    real = (
        np.array([sensor.quantity.part == "real" for sensor in params.sensors]) & ~params.positions
    )
    ways = np.array([np.sign(own.power.real) * (own.role != "free") for own in params.grid.loads])
    reads, signs = segment.reads[:, at.p], np.zeros(len(real))
    signs = reads @ ways / abs(reads).sum(axis=1).clip(1)
    shares = segment.slope[at.p] * params.stats.noise[checks]
    behind = np.abs(shares) > _BEHIND
    signs[checks] = ways @ (np.sign(shares) * behind) / behind.sum(0).clip(1)
    return np.trunc(signs) * real


def _backwards(along: Reals) -> int:
    """How many series, in σ along their usual sign, all but always go clearly against it."""
    against: Flags = (along < -_CLEARLY).sum(1) > _ALWAYS * (~np.isnan(along)).sum(1)
    return int(against.sum())
