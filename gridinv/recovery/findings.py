"""What a recovery tells the user: what it found, what it could not, and which records are wrong."""

from collections.abc import Iterator, Sequence
from itertools import compress

import numpy as np

from gridinv.errors import listing
from gridinv.physics.arrays import Flags, Reals
from gridinv.physics.sensors import Sensor
from gridinv.recovery.grid import LETTERS, Builder
from gridinv.recovery.hidden import Hidden
from gridinv.recovery.meters import BASE_V, Meter, named
from gridinv.recovery.records import Records
from gridinv.recovery.series import KVAR_A_KW, MeterSeries
from gridinv.recovery.tree import Tree
from gridinv.trained.corrections import Correction

_SURE, _MISFIT = 0.95, 0.15
_VAGUE = 0.3  # the error of a resistance, as a share of it


class Account:
    """`places` has each meter's probability of each phase of each line."""

    def __init__(
        self, tree: Tree, meters: Sequence[Meter], records: Records, places: Reals, builder: Builder
    ) -> None:
        self._tree, self._meters, self._records, self._builder = tree, meters, records, builder
        own = np.arange(tree.meters)
        self._at_home = (places * (tree.transformers[:, None] == tree.transformers[own])).sum(
            axis=(0, 1)
        )
        by_phase = (places * (tree.roots[:, None] == tree.roots[own])).sum(axis=1)
        on_phase = by_phase[tree.phase, own] / by_phase.sum(axis=0).clip(min=1e-300)
        self._on_phase = np.where(tree.roots[own] == own, 1, on_phase)

    def summary(self, rows: int) -> str:
        tree, parts = self._tree, []
        for line, name in self._builder.transformers.items():
            own = compress(self._meters, tree.feeds[:, line])
            count = len({meter.customer for meter in own if not meter.is_head})
            phases = "three phases" if tree.phases[line].sum() > 1 else "one phase"
            parts.append(f"{name} with {count} customer{'s' * (count != 1)} on {phases}")
        what = "transformer" if len(parts) == 1 else f"{len(parts)} transformers:"
        return f"The grid was recovered from {rows:,} snapshots. It has {what} {listing(parts, 4)}."

    def doubts(self, error: Reals, customers: Flags) -> Iterator[str]:
        """`error` is that of each meter's resistance to the source, as a share of it."""
        meters = self._meters
        yield (
            f"A typical customer's resistance to the source is known to "
            f"{np.median(error[customers]):.0%}. Error bars and safe figures allow for that."
        )
        if (vague := customers & (error > _VAGUE)).any():
            yield f"The history hardly shows the service impedance of {named(meters, vague)}."
        for what, sure in (("phase", self._on_phase), ("transformer", self._at_home)):
            if (unsure := customers & (sure < _SURE)).any():
                yield f"The history leaves the {what} of {named(meters, unsure)} in doubt."
        if (self._records.phase < 0).all() and np.ptp(self._tree.phase):
            yield "Customers with one letter share a phase, but nothing shows which phase is a."

    def corrections(self) -> Iterator[Correction]:
        tree, records, builder = self._tree, self._records, self._builder
        customers = [meter.customer for meter in self._meters]
        for k, name in enumerate(customers):
            filed, found = LETTERS[records.phase[k]], builder.letter(k, tree.phase[k])
            if records.phase[k] >= 0 and filed != found and customers.count(name) == 1:
                text = f"{name} is on phase {found}, and is recorded on {filed}."
                yield Correction("phase", name, filed, found, np.nan, self._on_phase[k], text)
            filed, found = str(records.transformer[k]), builder.transformers[tree.transformers[k]]
            if filed and filed != found and customers.index(name) == k:
                text = f"{name} is fed by transformer {found}, and is recorded on {filed}."
                yield Correction("transformer", name, filed, found, np.nan, self._at_home[k], text)


def reversals(
    meters: Sequence[Meter], sensors: Sequence[Sensor], flipped: Flags
) -> Iterator[Correction]:
    for meter in compress(meters, flipped):
        names = tuple(sensors[k].name for k in meter.active + meter.reactive)
        text = f"The sign of {meter.customer}'s power is reversed. Check how the meter is wired."
        yield Correction("sign", names[0], 1.0, -1.0, np.nan, 1.0, text, elements=names)


def caveats(
    meters: Sequence[Meter], series: MeterSeries, hidden: Hidden, unrated: bool
) -> Iterator[str]:
    if any(heads := [bool(meter.supplies) for meter in meters]):
        yield f"The power of {named(meters, heads)} sums other meters', so it is no customer."
    if series.lacks_kvar.any():
        yield (
            f"There is no kvar of {named(meters, series.lacks_kvar, 4)}, so {KVAR_A_KW} kvar a "
            "kW is assumed, and the reactances are mostly those of usual lines."
        )
    if (loads := hidden.node >= len(meters)).any():
        yield (
            "The voltages move in ways that the metered loads do not explain. The grid has "
            f"unmetered loads for that: {loads.sum()}, with a mean of about "
            f"{hidden.amps[loads].sum() * BASE_V / 1e3:.0f} kW in all."
        )
    if (misfit := series.misfit()) > _MISFIT:
        yield (
            f"The loads explain {misfit:.0%} of what the recovered network leaves of the voltages, "
            "so the real one has something that it lacks, such as a regulator, a mesh or a change "
            "of switching. What-ifs and capacities may be off by more than their error bars."
        )
    if series.outliers.any():
        yield (
            "The recovery left out voltages that disagree with all other readings: "
            f"{series.outliers.sum():,}, of {named(meters, series.outliers.any(axis=0), 4)}."
        )
    if unrated:
        yield (
            "Meters do not show ratings, so only the voltage limits what can be connected. Give "
            "the transformer's rating to have that count too."
        )
    else:
        yield "Meters do not show the cables' ratings, so those set no limit."
