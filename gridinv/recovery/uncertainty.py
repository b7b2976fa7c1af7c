"""What is not known of a recovered grid, in the form that a grid file's tolerances have."""

from collections.abc import Sequence

import numpy as np
from scipy import linalg, sparse

from gridinv.physics.arrays import Flags, Reals
from gridinv.physics.grid import Grid
from gridinv.physics.parameters import Places
from gridinv.priors.tolerances import Uncertainty
from gridinv.recovery.grid import Part
from gridinv.recovery.hidden import Hidden
from gridinv.recovery.impedances import TreeFit
from gridinv.recovery.meters import BASE_V

# The errors of a line's R and X that the fit cannot show: its phases differ from one another.
_OWN_ERRORS = 0.06, 0.12
# That of all resistances together. A conductor's moves by 4% with 10 °C.
_WARMING = 0.03
# That of the kvar a kW of a meter with no kvar.
_POWER_FACTOR = 0.15
# A wider error of a logarithm would draw impedances that no line has.
_WIDEST = 0.7
_FAINT = 1e-4


def uncertainty(
    grid: Grid,
    parts: Sequence[Part],
    fit: TreeFit,
    hidden: Hidden,
    voltmeters: Flags,
    no_kvar: float,
) -> Uncertainty:
    """Of the impedances, the sources' unbalance and the voltmeters' gains.

    Args:
        voltmeters: (meters, sensors).
        no_kvar: The share of the meters that have none.
    """
    places, tree = Places.of(grid), fit.tree
    roots = dict.fromkeys(tree.roots[[part.line for part in parts]].tolist())
    sizes = hidden.unbalance[tree.feeds[:, list(roots)].argmax(axis=0)] / BASE_V
    blocks = [
        _impedances(parts, fit, no_kvar),
        np.zeros((places.ratio.stop - places.ratio.start, 0)),
        np.kron(np.diag(sizes), np.eye(4, 2)),
        voltmeters.T @ hidden.offset_errors / BASE_V,
    ]
    factor = sparse.csr_array(linalg.block_diag(*blocks))
    return Uncertainty(factor, np.zeros((factor.shape[1], 0)))


def _impedances(parts: Sequence[Part], fit: TreeFit, no_kvar: float) -> Reals:
    """A factor of the covariance of the logarithms of each branch's R, and then of its X."""
    line, ohms, weights = map(np.array, zip(*parts, strict=True))
    count = len(parts)
    slopes = np.zeros((2, count, len(fit.tree.parent), 2, 2))
    for k, size in enumerate((ohms.real, ohms.imag)):
        slopes[k, np.arange(count), line, :, k] = weights / size[:, None]
    errors = fit.covariance_of(slopes.reshape(2 * count, -1, 4))
    errors += np.diag(np.repeat(_OWN_ERRORS, count) ** 2)
    for shared in (np.full(count, _WARMING), no_kvar * _POWER_FACTOR * ohms.imag / ohms.real):
        errors[:count, :count] += np.outer(shared, shared)
    narrowed = np.minimum(_WIDEST / np.sqrt(errors.diagonal()), 1)
    factor = linalg.cholesky(errors, lower=True) * narrowed[:, None]
    return np.where(np.abs(factor) > _FAINT, factor, 0)
