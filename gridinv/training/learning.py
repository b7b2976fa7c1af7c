"""Training: from a grid and its sensors to all that a model knows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from gridinv.calibration.history import History, calibrate, taught, with_load_priors
from gridinv.calibration.residual import leaves_a_misfit, with_residual
from gridinv.decoder.inverse import train_inverses
from gridinv.engines.answer import Batch
from gridinv.engines.hardware import one_thread, plain_torch
from gridinv.engines.learned import LearnedEngine
from gridinv.engines.variants import is_dense, subset_part
from gridinv.inference.screening import Screen
from gridinv.jit import Runner
from gridinv.physics.arrays import Flags, Indices, Reals
from gridinv.physics.grid import Grid
from gridinv.physics.sensors import Sensor
from gridinv.priors.domains import Switching, find_domains, normal_domain, switch_numbers
from gridinv.priors.loads import broad_load_prior, standard_load_priors
from gridinv.priors.tolerances import EXACT, Tolerances, Uncertainty
from gridinv.trained.parameters import Learned, Method, ModelParameters, Priors, SensorStatistics
from gridinv.training.samples import Samples, rough_readings
from gridinv.training.subset import check_size, sensor_subset, subset_note

Progress = Callable[[float], None]

# The share of the time at which each stage ends, for the progress bar.
_SOLVED, _INVERTED, _CALIBRATED = 0.25, 0.65, 0.5
# float32 and the single step of the power flow resolve a reading to this share of its size.
_RESOLUTION = 5e-5
# The switching states are told again after a calibration that changes this share of them.
_RELABELLED = 0.05


@one_thread()
def learn(
    grid: Grid,
    sensors: Sequence[Sensor],
    *,
    method: Method,
    seed: int,
    device: torch.device,
    states: Sequence[Switching] | None = None,
    known: Sequence[str] = (),
    tolerances: Tolerances = EXACT,
    history: History | None = None,
    recovered: tuple[Uncertainty, SensorStatistics] | None = None,
    progress: Progress = lambda _: None,
) -> ModelParameters:
    """Calibrate if there is a history, then simulate the grid and learn from that.

    Args:
        recovered: For a grid that was itself fitted to the history: what is not known of it, and
            the meters' noise and bias. The history then gives only the priors on the loads.
    """
    noise = np.array([sensor.std_dev for sensor in sensors])
    domains, notes = [normal_domain(grid)], list[str]()
    subset: tuple[int, ...] = ()
    if method != "wls":
        check_size(grid, sensors, history is not None)
        subset = sensor_subset(grid, sensors)
    if method == "ciirl":
        domains, notes = find_domains(grid, sensors, states, known, subset)
    if subset:
        notes.append(subset_note(len(subset), len(sensors)))
    load_priors = (broad_load_prior(grid),) if method == "wls" else standard_load_priors(grid)
    pinned = tuple(switch_numbers(grid, known))
    priors = Priors(tuple(domains), load_priors, pinned=pinned, listed=states is not None)
    stats, learned = SensorStatistics.of(noise), Learned(subset=subset)
    filed = ModelParameters(
        grid, tuple(sensors), method, priors, stats, learned, notes=tuple(notes)
    )
    trainer = _Trainer(seed, device, np.random.default_rng(seed))
    if method == "wls":
        return _tolerant(trainer.roughly(filed), tolerances)
    with plain_torch(device), torch.inference_mode(False):
        if history is None:
            return trainer.run(filed, tolerances, progress)
        if recovered is not None:
            params = replace(filed, stats=recovered[1]).with_priors(uncertainty=recovered[0])
            history = replace(history, width=grid.size)
            return trainer.run(with_load_priors(params, history), None, progress)
        return _with_history(trainer, filed, tolerances, history, progress)


@dataclass(frozen=True)
class _Trainer:
    seed: int
    device: torch.device
    rng: np.random.Generator

    def engine(self, params: ModelParameters) -> LearnedEngine:
        """For a single use, which would not repay the compiling on a CPU."""
        dense = is_dense(params)
        device = self.device if dense else torch.device("cpu")
        engine = LearnedEngine(params, torch.float32, device, dense=dense)
        engine.ciirl.runner = Runner(compiled=device.type != "cpu")
        return engine

    def roughly(self, params: ModelParameters) -> ModelParameters:
        """With only each sensor's range."""
        readings = rough_readings(params, self.rng)
        if len(readings) < 2:
            return params.with_stats(spread=np.full(len(params.sensors), np.inf))
        return params.with_stats(typical=readings.mean(0), spread=readings.std(0))

    def run(
        self,
        params: ModelParameters,
        tolerances: Tolerances | None,
        progress: Progress = lambda _: None,
        steps: int | None = None,
    ) -> ModelParameters:
        """With the inverses and the clusters. `tolerances` is None after a calibration."""
        params, readings = self._invert(params, progress, steps)
        params = params if tolerances is None else _tolerant(params, tolerances)
        return self._cluster(params, readings, _stage(progress, _INVERTED, 1))

    def _invert(
        self, params: ModelParameters, progress: Progress, steps: int | None
    ) -> tuple[ModelParameters, Reals]:
        """Add each state's inverse. Of what is simulated, only the shuffled readings are kept."""
        samples = Samples(params, self.rng)
        inverses = train_inverses(
            samples.networks,
            samples.training,
            samples.validation,
            seed=self.seed,
            device=self.device,
            progress=_stage(progress, _SOLVED, _INVERTED),
            steps=steps,
            more=samples.more(_stage(progress, 0, _SOLVED)),
        )
        typical, spread = samples.range()
        noise = np.hypot(params.stats.noise, _RESOLUTION * np.hypot(typical, spread))
        params = params.with_stats(typical=typical, spread=spread, noise=noise)
        params = params.with_learned(inverses=tuple(inverse.tensors() for inverse in inverses))
        return params, self.rng.permutation(np.concatenate(samples.readings))

    def _cluster(
        self, params: ModelParameters, exact: Reals, progress: Progress
    ) -> ModelParameters:
        """Fit CIIRL's clusters to shuffled readings, which say nothing of where they came from."""
        own = subset_part(params)
        engine, rng = self.engine(own), self.rng
        errors = engine.decoder.state(0).average_nuisance.readings
        noisy = exact / own.stats.noise + rng.standard_normal(exact.shape)
        noisy += rng.standard_normal((len(exact), len(errors))) @ errors
        branches = {branch.kind for branch in params.grid.branches}
        flows = [k for k, sensor in enumerate(own.sensors) if sensor.element_type in branches]
        engine.ciirl.fit(torch.from_numpy(noisy).to(engine.decoder.like.device), progress, flows)
        learned = engine.ciirl.clusters.state_dict()
        return params.with_learned(proposal={k: t.to("cpu", copy=True) for k, t in learned.items()})


def _with_history(
    trainer: _Trainer,
    filed: ModelParameters,
    tolerances: Tolerances,
    history: History,
    progress: Progress,
) -> ModelParameters:
    """A draft with a linear inverse tells the switching states, if there are several."""
    history = replace(history, width=filed.grid.size)
    several, rows = len(filed.priors.domains) > 1, history.some_rows()
    draft = trainer.run(filed, tolerances, steps=1) if several else trainer.roughly(filed)
    screened = Screen(draft)(history.values)
    history = replace(history, values=screened.kept)
    filed = replace(filed, notes=(*filed.notes, *screened.notes))
    states = np.full(len(history.values), -1)
    states[rows], fits = _tell_states(trainer, draft, history, rows) if several else (0, True)
    states[screened.suspect_rows] = -1
    fit = calibrate(filed, tolerances, history, states, _stage(progress, 0, _CALIBRATED))
    params = taught(fit, tolerances, states, history)
    if several and (np.mean(fits) < 1 - _RELABELLED or (states[rows] > 0).mean() > _RELABELLED):
        draft, right = trainer.run(params, None, steps=1), replace(history, values=fit.right)
        before, states[rows] = states.copy(), _tell_states(trainer, draft, right, rows)[0]
        states[screened.suspect_rows] = -1
        if (states != before)[rows].mean() > _RELABELLED:
            fit = calibrate(filed, tolerances, history, states, lambda _: None)
        params = taught(fit, tolerances, states, history)
    params = trainer.run(params, None, _stage(progress, _CALIBRATED, 1))
    if tolerances == EXACT or params.learned.subset or not leaves_a_misfit(fit):
        return params
    return with_residual(params, replace(history, values=fit.right), trainer.seed, trainer.device)


def _tell_states(
    trainer: _Trainer, draft: ModelParameters, history: History, rows: Indices
) -> tuple[Indices, Flags]:
    """The switching state of some rows, and whether they fit it.

    Where few snapshots fit, the fault is in the grid file or the meters, and the others are taken
    to be in the normal state. Otherwise those are left out.
    """
    values = history.values[rows][:, list(draft.learned.subset) or slice(None)]
    answer = trainer.engine(subset_part(draft)).solve(Batch(values, minute=history.minute[rows]))
    fits = answer.solved & answer.fits
    return np.where(fits, answer.state, 0 if fits.mean() < 0.5 else -1), fits


def _stage(progress: Progress, start: float, end: float) -> Progress:
    return lambda done: progress(start + (end - start) * done)


def _tolerant(params: ModelParameters, tolerances: Tolerances) -> ModelParameters:
    """With the tolerances that hold before any history."""
    size = np.hypot(params.stats.typical, np.nan_to_num(params.stats.spread, posinf=0))
    size[[sensor.quantity.is_voltmeter for sensor in params.sensors]] = 1
    infers_taps = params.method == "ciirl"
    noise = np.hypot(params.stats.noise, tolerances.gains(params.sensors) * size)
    uncertainty = Uncertainty.of(params.grid, len(params.sensors), tolerances, infers_taps)
    return params.with_stats(noise=noise).with_priors(uncertainty=uncertainty)
