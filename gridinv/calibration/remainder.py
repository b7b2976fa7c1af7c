"""What a calibrated model still does not know: its meters' noise, and the errors that are left."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from gridinv.calibration.fit import Fit
from gridinv.calibration.gaps import inverse
from gridinv.calibration.segment import Segment
from gridinv.physics.arrays import Reals
from gridinv.physics.parameters import Places
from gridinv.priors.tolerances import Uncertainty
from gridinv.trained.parameters import ModelParameters

# A sensor's noise shows only if it makes this share of what the others leave unexplained of it.
_OWN_SHARE = 0.35
# More noise than stated must show even if the latent causes had this much more variance.
_LOAD_DOUBT = 16.0
# It is raised by no less than this factor, and lowered by no less than its square.
_NOISE_STEP = 1.4
# Real noise has heavier tails than the tests expect, so a lowered one keeps this margin.
_MARGIN = 1.3
_FAINT_NOISE = 0.1  # of a meter's own, in a noise that it shares
_LEAST_UNBALANCE = 0.05  # of its tolerance


def real_noise(params: ModelParameters, segments: Sequence[Segment]) -> Reals:
    """Each sensor's noise over the noise that it states."""
    squares, weights = np.zeros((2, len(params.sensors)))
    for segment in segments:
        noise, model, checks = segment.spreads.noise, segment.covariance(), segment.inputs.checks
        own = np.diag(noise**2)
        doubted = inverse(_LOAD_DOUBT * (model - own) + own).diagonal()
        weight = np.where(noise > 1, doubted, inverse(model).diagonal())
        shows = (noise**2 * weight > _OWN_SHARE * noise.clip(max=1)) * (
            ~segment.missing[:, checks]
        ).sum(0)
        squares[checks] += shows * noise**2
        weights[checks] += shows
    noise = np.sqrt(np.divide(squares, weights, out=np.ones_like(squares), where=weights > 0))
    noise[params.positions] = 1
    return np.select([noise > _NOISE_STEP, noise < _NOISE_STEP**-2], [noise, _MARGIN * noise], 1)


def uncertainty(fit: Fit, unbalance: Reals) -> Uncertainty | None:
    """The posterior of the errors and the gains, the sources' unbalance, and shared noise."""
    params, posterior, to_errors = fit.params, fit.posterior, fit.unknowns.to_errors()
    places, main = Places.of(params.grid), fit.segments[0]
    each = sparse.eye_array(places.size + len(params.sensors), format="csc")
    own = slice(main.latent - len(unbalance), main.latent)
    squares = main.spreads.causes[own] ** 2 + main.mean_causes[own] ** 2
    sizes = np.sqrt(squares.reshape(-1, 2).mean(1)).repeat(2).clip(min=_LEAST_UNBALANCE)
    shared = main.root[main.latent :] * main.spreads.causes[main.latent :, None]
    # A pattern that the flows show too is one of the loads. Only what they leave open is noise.
    voltmeters = params.voltmeters[main.inputs.checks]
    shown = np.square(main.unexplained[:, ~voltmeters]).sum(1, keepdims=True)
    shared = np.vstack([shared, main.unexplained * voltmeters / np.sqrt(1 + shown)])
    shared = shared[np.abs(shared).max(1, initial=0) > _FAINT_NOISE]
    shared *= params.stats.noise[main.inputs.checks]
    blocks = [
        to_errors @ posterior.factor,
        to_errors @ sparse.csr_array(posterior.doubts().T),
        each[:, places.unbalance] * (sizes * unbalance),
        each[:, places.size + main.inputs.checks] @ sparse.csr_array(shared.T),
    ]
    factor = sparse.hstack(blocks, format="csc")
    factor.eliminate_zeros()
    factor = sparse.csr_array(factor[:, np.diff(factor.indptr) > 0])
    return Uncertainty(factor, np.zeros((factor.shape[1], 0))) if factor.nnz else None
