"""Making one reading of a meter's import and export, tariffs and phases."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gridinv.errors import ReadingError, listing
from gridinv.physics.arrays import Reals
from gridinv.readings.channels import RENAME, Channels
from gridinv.readings.parsing.words import Meaning
from gridinv.readings.timing.registers import Registers
from gridinv.readings.timing.reports import Reports
from gridinv.readings.units import ENERGIES

_PLANT = ("sgen", "gen", "pvsystem", "generator")  # whose readings count export as positive
# A net of registers counts both ways. Far from zero and from a power of ten, it never seems to
# roll over.
_MID_COUNT = 5e9


def shares(parts: Sequence[Meaning], name: str) -> list[int]:
    """With which sign each part of a sensor counts, or 0 if it only repeats the others."""
    used = list(parts)

    def prefer(better: Sequence[Meaning]) -> None:
        used[:] = better or used

    metered = {part.sign < 0 for part in used if part.unit}
    prefer([part for part in used if part.unit or (part.sign < 0) not in metered])  # energies first
    prefer([part for part in used if not part.phase])
    directed = {part.sign for part in used} >= {1, -1}
    prefer([part for part in used if (part.sign or part.circuit if directed else part.net)])
    numbered = sorted({p.circuit for p in used if p.circuit.isdigit() and not (p.sign or p.net)})
    if len(numbered) > 1:
        raise ReadingError(
            f"Meter {name!r} has the channels {listing(numbered)}, and nothing says which is "
            f"import and which export. Say what each is {RENAME.format(numbered[0])}."
        )
    for total in [part for part in used if not part.tariff]:
        alike = [
            p for p in used if p != total and (p.sign < 0, p.phase) == (total.sign < 0, total.phase)
        ]
        tariffs = [p for p in alike if p.tariff and p.circuit == total.circuit]
        twins = [p for p in alike if not p.tariff and p.circuit == total.circuit]
        if not total.circuit and any(p.circuit and p.circuit[0] != "c" for p in alike):
            tariffs = alike  # but a controlled load alone is on top of the rest
        if twins or len(tariffs) == 1:
            one, other = (str(p._replace(unit="")) for p in (total, (twins or tariffs)[0]))
            raise ReadingError(
                f"Meter {name!r} has the channels {one!r} and {other!r}, and one may include the "
                f"other. Say what each is {RENAME.format('HEADER')}."
            )
        prefer([part for part in used if part not in tariffs])
    return [(part.sign or 1) * (part in used) for part in parts]


class Netting:
    """Makes one report of a sensor from those of its parts at one time.

    Powers are added, with export negative, and the phases of a voltage are averaged. Some exports
    leave out a direction or a tariff where they would write 0. So an absent part counts as 0,
    unless the meter has shown that its zeros are written or that the part is given with others.

    Attributes:
        sensors: With `cumulative` set where the first reports show that the parts are registers.
    """

    def __init__(self, channels: Channels, spread: Reals | None) -> None:
        self._channels, self._spread, sensors = channels, spread, channels.sensors
        self.sensors = list(sensors)
        self._power = np.array([sensor.quantity.is_power for sensor in sensors])
        self._sign = np.array([-1 if sensor.element_type in _PLANT else 1 for sensor in sensors])
        self._seen: set[int] = set()
        self._shares, self._incomplete = np.zeros(0), Counter[str]()
        self._repeats: dict[str, None] = {}
        self._zeros, self._together = np.zeros((2, len(sensors), 2), dtype=bool)

    def __call__(self, reports: Reports) -> Reports:
        """The reports are in time order, with none twice, and so is the answer."""
        count = len(self._power)
        if not self._channels.parts:
            return reports
        time, channel, value = reports
        first_call = not len(self._shares)
        self._choose(set(np.unique(channel[np.isfinite(value) & (channel >= count)]).tolist()))
        if first_call:
            self._find_registers(reports)
        key = np.cumsum(np.diff(time, prepend=time[:1]) != 0) * count + self._channels.owners(
            channel
        )
        keys, first, cell = np.unique(key, return_index=True, return_inverse=True)
        sensor, share = keys % count, self._shares[channel]
        given = ~np.isnan(value) & (share != 0) & (self._power[sensor[cell]] | (value != 0))
        side, own = (share < 0)[given].astype(int), value[given]
        with np.errstate(invalid="ignore"):
            terms = np.where(side, -np.abs(own), own)
            total = np.bincount(cell[given], terms, len(keys)).astype(float)
            counts = np.bincount(2 * cell[given] + side, minlength=2 * len(keys)).reshape(-1, 2)
            total /= np.where(self._power[sensor], 1, counts.sum(1))
        self._zeros[sensor[cell[given]][own == 0], side[own == 0]] = True
        np.logical_or.at(self._together, sensor, counts > 1)
        written = self._zeros[sensor] | (total == 0)[:, None]
        lacking = (counts < self._expected[sensor]) & (
            self._together[sensor] | ((counts == 0) & written)
        )
        incomplete = lacking.any(1) & self._power[sensor] & counts.any(1)
        self._incomplete.update(self.sensors[k].name for k in sensor[incomplete].tolist())
        total[incomplete | ~counts.any(1)] = np.nan
        total *= np.where(self._expected[sensor, 1] > 0, self._sign[sensor], 1)
        counting = np.array([bool(own.cumulative) for own in self.sensors]) & (
            self._expected[:, 1] > 0
        )
        total += _MID_COUNT * counting[sensor]
        whole = (channel < count) & ~np.isnan(value)
        total[cell[whole]] = value[whole]
        return Reports(time[first], sensor, total)

    def notes(self) -> list[str]:
        counts = listing(f"{name} ({count:,})" for name, count in self._incomplete.most_common())
        listed = {
            "Where a meter lacks one of its channels, its net counts as missing": counts,
            "These channels only repeat their meter's others, and were not used": listing(
                self._repeats
            ),
        }
        return [f"{what}: {which}." for what, which in listed.items() if which]

    def _find_registers(self, reports: Reports) -> None:
        """Once netted, they would no longer count upwards."""
        registers = Registers(self.sensors, self._spread)
        for (k, _), channel in self._channels.parts.items():
            own = self.sensors[k]
            if own.cumulative is None and own.unit in ENERGIES and self._expected[k, 1]:
                time, _, value = reports.take(
                    (reports.sensor == channel) & np.isfinite(reports.value)
                )
                if registers.looks_cumulative(k, time, np.abs(value)):
                    self.sensors[k] = replace(own, cumulative=True)

    def _choose(self, seen: set[int]) -> None:
        """Among the parts that have had a value."""
        channels = self._channels
        if seen <= self._seen and len(self._shares) == len(channels.owner):
            return
        self._seen |= seen
        parts = defaultdict[int, dict[int, Meaning]](dict)
        for (sensor, meaning), channel in channels.parts.items():
            if channel in self._seen:
                parts[sensor][channel] = meaning
        self._shares = np.zeros(len(channels.owner))
        self._expected = np.zeros(self._zeros.shape, dtype=int)
        for sensor, own in parts.items():
            self._shares[list(own)] = found = shares([*own.values()], channels.names.all[sensor])
            self._expected[sensor] = found.count(1), found.count(-1)
            unused = (part for part, share in zip(own.values(), found, strict=True) if not share)
            self._repeats |= {str(part._replace(unit="")): None for part in unused}
