"""From aligned readings to an outcome. Every estimate, by any method, comes this way."""

from collections.abc import Sequence

import numpy as np
import torch

from gridinv.ciirl.posterior import ROUGH_ODDS
from gridinv.engines.answer import Answer, Batch
from gridinv.engines.noise import in_steps
from gridinv.engines.variants import Engines
from gridinv.inference.columns import Columns
from gridinv.inference.estimate import Estimate
from gridinv.inference.expectations import Expectations
from gridinv.inference.screening import FEWEST_JUDGED, Reason, Screen, Screened
from gridinv.inference.search import Aside, Search
from gridinv.inference.search.signs import uninformative
from gridinv.inference.supply import DEAD_PU
from gridinv.physics.arrays import Flags, Reals
from gridinv.priors.forecasts import Forecast
from gridinv.trained.parameters import ModelParameters

# A profile that holds in no more than this share of the snapshots gets a note.
_DOUBTED = 0.2


class Estimator:
    """Readings are in time order. What it builds for one batch, it keeps for the next."""

    def __init__(self, params: ModelParameters, device: torch.device) -> None:
        self.params, self.engines = params, Engines(params, device)
        self.search, self._screen = Search(params, self.engines), Screen(params)
        self.expectations = Expectations(params)
        self._columns = Columns(params, lambda: self.engines.trained, self._searched)

    def __call__(
        self,
        batch: Batch,
        at: Reals | None = None,
        held: Flags | None = None,
        forecasts: Sequence[Forecast] = (),
    ) -> Estimate:
        """`at` is each row's time in seconds, if that is known. `held` is as for `Screen`."""
        batch, screened = self.screen(batch, at, held)
        return self.solve(batch, screened, forecasts, columns=len(batch.values) >= FEWEST_JUDGED)

    def apart(self, values: Reals) -> Estimate:
        """For snapshots that say nothing of each other."""
        wiring, untimely = self.params.calibration.wiring, None
        if wiring:
            values, untimely = wiring(values, None)
        screened = self._screen.each(values, untimely)
        return self.solve(Batch(values), screened)

    def screen(
        self, batch: Batch, at: Reals | None = None, held: Flags | None = None
    ) -> tuple[Batch, Screened]:
        """The readings with `Wiring` undone, and what is left of them before any estimate."""
        wiring, untimely = self.params.calibration.wiring, None
        if wiring:
            values, untimely = wiring(batch.values, at)
            doubt = None if batch.added_std is None else np.abs(wiring(batch.added_std, at)[0])
            batch = batch._replace(values=values, added_std=doubt)
            held = None if held is None else wiring(1.0 * held, at)[0] != 0
        screened = self._screen(batch.values, untimely, held, at is not None)
        if len(batch.values) >= FEWEST_JUDGED:
            self._columns.judge_signs(screened)
        return batch, screened

    def solve(
        self,
        batch: Batch,
        screened: Screened,
        forecasts: Sequence[Forecast] = (),
        *,
        columns: bool = False,
    ) -> Estimate:
        """With `columns`, faults of whole columns are looked for in what the estimates leave."""
        kept = in_steps(batch._replace(values=screened.kept), self.params.stats.noise)
        first = self.search.first(kept)
        if columns and self._columns.judge(screened, first.answer, first.rows, batch.added_std):
            kept = kept._replace(values=screened.kept)
            first = self.search.first(kept)
        found = self.search(kept, self._aside(batch.values, screened), first, forecasts)
        if screened.reversed:
            self._cover_signs(kept, screened, found.answer)
        for name, trust in found.trust.items():
            if name and not trust > _DOUBTED and len(batch.values) >= FEWEST_JUDGED:
                why = "do not cover these times" if np.isnan(trust) else "do not fit the readings"
                screened.notes.append(f"{name} {why}, so the estimates make little use of them.")
        return Estimate.of(self.params, batch.values, screened, found)

    def _searched(self, values: Reals) -> Reals:
        batch = Batch(values)
        return self.search(batch, Aside(in_order=False), self.search.first(batch)).answer.score

    def _cover_signs(self, batch: Batch, screened: Screened, answer: Answer) -> None:
        """Widen the error bars to where the other sign leads, if that explains as much."""
        columns = [k for k in screened.reversed if not np.isnan(batch.values[:, k]).all()]
        values = batch.values.copy()
        values[:, columns] *= -1
        other = self.engines.solve(batch._replace(values=values, minute=None))
        rival = other.fits & (other.score > answer.score - ROUGH_ODDS)
        if columns and rival.mean() > 0.5:
            apart = (other.targets - answer.targets)[rival, : answer.spread.shape[1]]
            answer.spread[rival] = np.hypot(answer.spread[rival], np.nan_to_num(apart) / 2)
            screened.notes.append(self._columns.sign_note(columns))

    def _aside(self, values: Reals, screened: Screened) -> Aside:
        """A sensor that was rejected has not fallen silent."""
        aside = Aside(in_order=screened.in_order)
        if screened.in_order and len(values) >= FEWEST_JUDGED and np.isnan(values.sum()):
            aside = aside._replace(absent=uninformative(values))
        if not screened.rejected:
            return aside
        wild = screened.mask(Reason.RANGE)
        flows = None if wild is None else np.where(wild & ~self.params.voltmeters, values, np.nan)
        absent = aside.absent | (np.isnan(screened.kept) & ~np.isnan(values))
        if (alive := screened.mask(Reason.UNIT, Reason.SWAP)) is not None:
            alive &= self.params.voltmeters & (values >= DEAD_PU)
        dead = screened.mask(Reason.DEAD)
        return aside._replace(dead=dead, wild=flows, absent=absent, alive=alive)
