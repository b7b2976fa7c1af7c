"""The impedances of a given tree, with their posterior.

Each line has four unknowns, θ = (r_p, x_p, r_n, x_n), and the likelihood is quadratic in them. A
service has only the first two, which then stand for its whole loop. The readings often show only
some combinations: a line may carry one phase, and a home's kvar may follow its kW. So the prior
holds each line near a usual shape μ, at any size ℓ:

    θ = ℓ μ + |θ| (d + g),

where d is the line's own departure, and g is shared by all lines of its kind.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy import linalg, sparse

from gridinv.physics.arrays import Flags, Indices, Reals
from gridinv.recovery.likelihood import Likelihood
from gridinv.recovery.tree import SERVICE, TRANSFORMER, TURNS, Tree

# For each kind of line: μ, with r_p + r_n = 1, and the standard deviations of d and of g. They span
# transformers, cables and overhead lines.
_SHAPES = np.array([[1, 1.2, 0, 0], [1, 2, 0, 0], [0.55, 0.25, 0.45, 0.12], [1, 0.13, 0, 0]])
_OWN = np.array([[0.5] * 4, [0.2, 1, 0.25, 0.15], [0.1, 0.14, 0.1, 0.14], [0.06] * 4])
_SHARED = np.array([[0] * 4, [0] * 4, [0.2] * 4, [0.12, 0.12, 0, 0]])
_NEUTRAL_OF_A_SERVICE = 0.45
_WIDEST_OHMS, _LEAST_OHMS = 1.0, 2e-4
JOINT_COST = 6.0
"""What a joint must take off −2 log likelihood: about the logarithm of the count of snapshots."""


@dataclass(frozen=True, eq=False)
class TreeFit:
    """A tree with its likeliest impedances.

    Attributes:
        covariance: Of the unknowns.
        cost: −2 log posterior, up to a constant.
    """

    tree: Tree
    covariance: Reals
    cost: float

    def covariance_of(self, weights: Reals) -> Reals:
        """That of some sums of θ, whose weights are (sums, lines, 4)."""
        rows = sparse.csr_array(weights.reshape(len(weights), -1)[:, _unknowns(self.tree)])
        return rows @ (rows @ self.covariance).T


def _unknowns(tree: Tree) -> Flags:
    """Which entries of all lines' θ are fitted."""
    line, part = np.divmod(np.arange(4 * len(tree.parent)), 4)
    return (line >= tree.meters) | (part < 2)


def _with(tree: Tree, theta: Reals) -> Tree:
    services, joints = np.split(theta.view(complex), [tree.meters])
    services = np.outer(services, [1 - _NEUTRAL_OF_A_SERVICE, _NEUTRAL_OF_A_SERVICE])
    return replace(tree, ohms=np.vstack([services, joints.reshape(-1, 2)]))


def fit_impedances(tree: Tree, likelihood: Likelihood, fitted: bool = False) -> TreeFit:
    """Fit all lines, and drop the joints whose own line the readings cannot tell from none.

    Args:
        fitted: The tree's impedances come from an earlier fit. Otherwise it is fitted twice, since
            the prior follows the lines' sizes.
    """
    gram, pull = _normal_equations(tree, likelihood)
    kept: Indices = np.arange(len(pull))
    for _ in range(1 if fitted else 2):
        gram, pull = gram[np.ix_(kept, kept)], pull[kept]
        precision, prior_pull = _prior(tree)
        covariance = _inverse(precision := precision + gram)
        tree, kept, theta, covariance = _pruned(tree, covariance @ (pull + prior_pull), covariance)
    whole = np.zeros(len(pull))
    whole[kept] = _passive(tree, theta, covariance)
    cost = whole @ precision @ whole - 2 * whole @ (pull + prior_pull)
    cost += JOINT_COST * (len(tree.parent) - tree.meters)
    return TreeFit(_with(tree, whole[kept]), covariance, float(cost))


def _inverse(matrix: Reals) -> Reals:
    lower, _ = linalg.lapack.dpotri(linalg.cholesky(matrix, lower=True), lower=True)
    return lower + lower.T - np.diag(lower.diagonal())


def _normal_equations(tree: Tree, likelihood: Likelihood) -> tuple[Reals, Reals]:
    """The likelihood's curvature and pull in θ.

    Each conductor adds z conj(u) uᵀ to Z, where u marks the meters downstream on that phase, or
    for the neutral holds the turn t of each. So no matrix of features is needed.
    """
    meter, line = np.nonzero(tree.feeds)
    phase, joint = tree.phase[meter], line >= tree.meters
    used, row = np.unique(np.r_[4 * line + phase, 4 * line[joint] + 3], return_inverse=True)
    entries = np.r_[np.ones(len(meter)), TURNS[phase[joint]]]
    u = sparse.csr_array((entries, (row, np.r_[meter, meter[joint]])))
    impedances, owner = np.unique(2 * (used // 4) + (used % 4 == 3), return_inverse=True)
    add = sparse.csr_array((np.ones(len(used)), (owner, np.arange(len(used)))))

    plain, conjugate = likelihood.complex_scatters
    weighted = (u.conj() @ likelihood.weight).T
    first = add @ (add @ ((u.conj() @ weighted) * (u @ (u @ plain).T))).T / 2
    second = add @ (add @ ((u @ weighted) * (u.conj() @ (u @ conjugate).T))).T / 2
    total, gap = first + second, second - first
    blocks = [[total.real, gap.imag], [-total.imag, gap.real]]
    gram = np.empty((len(total), 2, len(total), 2))
    feeds = sparse.csr_array(tree.feeds[:, impedances // 2].T.astype(float))
    for i, j in np.ndindex(2, 2):
        own = (-1) ** (i + j) * likelihood.own[:, i, j]
        gram[:, i, :, j] = blocks[i][j] + (feeds * own @ feeds.T).toarray()
    active, reactive = np.hsplit(likelihood.pull, 2)
    pull = (add @ u.multiply(u.conj() @ (active + 1j * reactive)).sum(axis=1)).conj().view(float)

    sun = likelihood.sun
    drops = (add @ (u * (u @ sun.amps).conj()[:, None])).T.toarray(order="C").view(float)
    weighted = drops.T @ sun.weight
    return gram.reshape(len(pull), -1) + weighted @ drops, pull - weighted @ sun.volts


def _prior(tree: Tree) -> tuple[Reals, Reals]:
    """Its precision and its pull, with |θ| taken from the tree as it stands."""
    kind, lines, unknowns = tree.kinds, np.arange(len(tree.parent)), _unknowns(tree)
    loop = tree.ohms.sum(axis=1)
    size = np.abs(loop).clip(min=_LEAST_OHMS)
    scale = np.column_stack([np.maximum(loop.real, size / 10), size] * 2)
    # A cable before the first joint adds to a transformer's z_n. Only the primary takes from it.
    lacking = (kind == TRANSFORMER)[:, None] & (tree.ohms.view(float) < 0) & [0, 0, 1, 1]
    departure = scale * _OWN[kind] / np.where(lacking, 4, 1)
    mean, spread = np.zeros(len(kind)), np.full(len(kind), _WIDEST_OHMS)
    if (services := size[kind == SERVICE]).size > 2:  # for a home that hardly draws
        mean[kind == SERVICE] = np.median(services)
        spread[kind == SERVICE] = 2 * np.sqrt(np.mean(services**2))
    shape = _SHAPES[kind] * spread[:, None]
    own = np.linalg.inv(shape[..., None] * shape[:, None] + np.eye(4) * departure[:, None] ** 2)
    shared = np.zeros((len(kind), 4, len(_SHARED), 4))
    shared[lines, :, kind] = np.eye(4) * (scale * _SHARED[kind])[:, None]
    seen = (own @ shared.reshape(len(kind), 4, -1)).reshape(len(unknowns), -1)[unknowns]
    inner = np.eye(_SHARED.size) + shared.reshape(len(unknowns), -1)[unknowns].T @ seen
    blocks = sparse.csr_array(sparse.bsr_array((own, lines, np.arange(len(kind) + 1))))
    precision = blocks[unknowns][:, unknowns].toarray() - seen @ np.linalg.solve(inner, seen.T)
    return precision, precision @ (mean[:, None] * _SHAPES[kind]).ravel()[unknowns]


def _pruned(tree: Tree, theta: Reals, covariance: Reals) -> tuple[Tree, Indices, Reals, Reals]:
    """Condition on the weak joints' lines being none. Also gives the unknowns that are left."""
    first = 2 * tree.meters
    kept, mean, inner = np.arange(first, len(theta)), theta[first:], covariance[first:, first:]
    while (weak := _weakest(tree, mean.reshape(-1, 4), inner)).any():
        stays = np.repeat(~weak[tree.meters :], 4)
        mean, inner = _given_zero(mean, inner, stays)
        tree, kept = tree.without(weak), kept[stays]
    kept = np.append(np.arange(first), kept)
    theta, covariance = _given_zero(theta, covariance, np.isin(np.arange(len(theta)), kept))
    return _with(tree, theta), kept, theta, covariance


def _given_zero(mean: Reals, covariance: Reals, stays: Flags) -> tuple[Reals, Reals]:
    """The Gaussian of the entries that stay, if all others are zero."""
    if stays.all():
        return mean, covariance
    lower = linalg.cholesky(covariance[np.ix_(~stays, ~stays)], lower=True)
    seen = linalg.solve_triangular(lower, covariance[np.ix_(~stays, stays)], lower=True)
    shift = linalg.solve_triangular(lower, mean[~stays], lower=True) @ seen
    return mean[stays] - shift, covariance[np.ix_(stays, stays)] - seen.T @ seen


def _weakest(tree: Tree, theta: Reals, covariance: Reals) -> Flags:
    """The joints that do not repay their cost, from their θ. Of neighbours, only the weaker."""
    joints, shapes = np.arange(len(theta)), _SHAPES[tree.kinds[tree.meters :]]
    blocks = covariance.reshape(len(theta), 4, len(theta), 4)[joints, :, joints]
    along = np.linalg.solve(blocks, shapes[..., None])[..., 0]
    score = (along * theta).sum(axis=1) / np.sqrt((along * shapes).sum(axis=1))
    score = np.append(np.full(tree.meters, np.inf), score)
    nearby = np.append(score, np.inf)
    above = nearby[tree.parent]
    np.minimum.at(nearby, tree.parent, score)
    return (score < np.sqrt(JOINT_COST)) & (score <= nearby[:-1]) & (score < above)


def _passive(tree: Tree, theta: Reals, covariance: Reals) -> Reals:
    """The likeliest θ in which Z1 and Z0 of every line have a positive R and X.

    A value that the readings put at zero is raised to half its error, near its posterior mean.
    """
    sequences, unknowns = [[1, 0, 0, 0], [0, 1, 0, 0], [1, 0, 3, 0], [0, 1, 0, 3]], _unknowns(tree)
    bounds = sparse.kron(sparse.eye_array(len(tree.parent)), np.array(sequences), format="csr")
    bounds = bounds[unknowns][:, unknowns]
    moves = bounds @ covariance
    least = np.sqrt(bounds.multiply(moves).sum(axis=1)) / 2
    held, result = np.zeros(len(theta), dtype=bool), theta
    while (low := ~held & (bounds @ result < least)).any():
        held |= low
        push = np.linalg.solve(bounds[held] @ moves[held].T, least[held] - bounds[held] @ theta)
        result = theta + push @ moves[held]
    return result
