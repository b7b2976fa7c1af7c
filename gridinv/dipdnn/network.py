"""The decomposed-invertible-pathway network (DipDNN)."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate

import torch
from torch import Tensor, nn
from torch.linalg import matrix_norm, solve_triangular
from torch.nn.functional import pad

from gridinv.dipdnn.chain import Chain
from gridinv.errors import OptionError

# The spread of the triangular entries at the start, times √width. It points the kinks of
# successive layers in different directions, and leaves their product well conditioned.
_START_SPREAD = 0.5


@dataclass(frozen=True)
class Maps:
    """The linear maps T of a network and their inverses: (2 · depth, networks, width, width)."""

    direct: Tensor
    undone: Tensor


class DipDNN(nn.Module):
    """An invertible map y = f(x) whose inverse is analytic and uses the same weights.

    Each layer is a lower-triangular map, a leaky ReLU, an upper-triangular map and a leaky ReLU.
    Half-layer k, with the unit triangular matrix T, is

        h ← G(T h − t) + t,    undone by    h ← T⁻¹ (G⁻¹(h − t) + t),

    where the leaky ReLU G has its kink at the knots t, and the slopes e^a below and e^−a above.

    A linear entry map comes first, and is folded into T₁. It is chosen so that the product of all
    the linear maps is a matrix R = L D U with weights of its own. So the triangular maps only turn
    the kinks, and training need not keep their product in balance. A new network is the identity.

    Args:
        width: The size of x and of y.
        depth: The number of layers.
        networks: Hold this many independent networks, which run as one batch.
        seed: Decides where the kinks start. The global random state is not used.

    Shapes:
        x, y: (*, width), or (networks, *, width) if there are several networks.
    """

    def __init__(self, width: int, depth: int, *, networks: int = 1, seed: int = 0) -> None:
        super().__init__()
        if min(width, depth, networks) < 1:
            raise OptionError("The width, the depth and the number of networks must be at least 1.")
        self.width, self.depth, self.networks = width, depth, networks
        generator = torch.Generator().manual_seed(seed)
        # Two triangles share a square. The first square holds R, with log D on its diagonal.
        turns = torch.randn(depth, networks, width, width, generator=generator)
        knots = torch.randn(2 * depth - 1, networks, width, generator=generator)
        self.linear = nn.Parameter(torch.zeros(1, networks, width, width))
        self.offset = nn.Parameter(torch.zeros(1, networks, width))
        self.bends = nn.Parameter(torch.zeros(2 * depth, networks, width))
        self.turns = nn.Parameter(turns * _START_SPREAD / width**0.5)
        self.knots = nn.Parameter(knots)

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Tensor]) -> "DipDNN":
        """The network with these weights, in their dtype and on their device."""
        depth, networks, width, _ = state["turns"].shape
        network = cls(width, depth, networks=networks).to(state["turns"])
        network.load_state_dict(state)
        return network

    def split(self) -> list["DipDNN"]:
        """A copy of each network on its own."""
        return [
            DipDNN.from_state_dict({name: w[:, k : k + 1] for name, w in self.state_dict().items()})
            for k in range(self.networks)
        ]

    def maps(self) -> Maps:
        """Invert the triangular factors, and fold the entry map into the first."""
        squares = torch.cat([self.linear, self.turns])
        eye = torch.eye(self.width, dtype=squares.dtype, device=squares.device)
        lower, upper = eye + squares.tril(-1), eye + squares.triu(1)
        direct = torch.stack([lower, upper], dim=1).flatten(0, 1).unbind()
        inverses = [
            solve_triangular(lower, eye, upper=False),
            solve_triangular(upper, eye, upper=True),
        ]
        undone = torch.stack(inverses, dim=1).flatten(0, 1).unbind()
        diagonal = self.linear[0].diagonal(dim1=-2, dim2=-1).exp()[..., None]
        first = reduce(torch.bmm, [*undone[3:], direct[0], diagonal * direct[1]])
        last = reduce(torch.bmm, [undone[1], undone[0] / diagonal, *direct[:2:-1]])
        return Maps(torch.stack([first, *direct[3:]]), torch.stack([last, *undone[3:]]))

    def _shifts(self) -> tuple[Tensor, Tensor]:
        """What each half-layer adds before its linear map, and its knots. The last are zero."""
        return torch.cat([self.offset, self.knots]), pad(self.knots, (0, 0, 0, 0, 0, 1))

    def forward_chain(self, maps: Maps) -> Chain:
        """f, with the gains e^−a and the knots folded into the affine maps."""
        before, knots = self._shifts()
        gain = (-self.bends).exp()
        biases = gain * ((maps.direct * before[..., None, :]).sum(-1) - knots)
        return Chain.of(gain[..., None] * maps.direct, biases, gain**-2, bend_first=False)

    def inverse_chain(self, maps: Maps) -> Chain:
        """f⁻¹, folded in the same way."""
        before, knots = self._shifts()
        gain = self.bends.exp()
        biases = (maps.undone * knots[..., None, :]).sum(-1) - before
        parts = (maps.undone * gain[..., None, :], biases, gain**-2)
        return Chain.of(*(part.flip(0) for part in parts), bend_first=True)

    def forward(self, x: Tensor) -> Tensor:
        """f(x)."""
        return self.forward_chain(self.maps())(x)

    def inverse(self, y: Tensor) -> Tensor:
        """f⁻¹(y). For repeated calls with fixed weights, use `prepared_inverse`."""
        return self.inverse_chain(self.maps())(y)

    def prepared_inverse(
        self, dtype: torch.dtype = torch.float32, device: torch.device | str = "cpu"
    ) -> Callable[[Tensor], Tensor]:
        """f⁻¹ with today's weights, inverted once in float64: a matmul and a ReLU a half-layer."""
        exact = self._exact()
        return exact.inverse_chain(exact.maps()).frozen(dtype, device)

    def _exact(self) -> "DipDNN":
        return copy.deepcopy(self).to("cpu", torch.float64).requires_grad_(False)

    def penalty(self, maps: Maps) -> Tensor:
        """The bi-Lipschitz penalty of each network: the mean of (σ − 1/σ)².

        σ runs over the singular values of the linear maps and the slopes of the leaky ReLUs. For
        a map, Σ (σ − 1/σ)² = ‖T‖² + ‖T⁻¹‖² − 2 · width in the Frobenius norm, which needs no SVD.
        """
        stretch = (maps.direct.square() + maps.undone.square()).sum(-1) - 2
        return (stretch + (2 * self.bends.sinh()).square()).mean((0, 2))

    def lipschitz(self) -> tuple[Tensor, Tensor]:
        """Certified Lipschitz constants of f and of f⁻¹ in the 2-norm, each (networks,)."""
        exact = self._exact()
        maps, bends = exact.maps(), exact.bends
        eye = torch.eye(self.width, dtype=bends.dtype).expand_as(maps.direct[:1])
        level = torch.zeros_like(bends[:1])
        undone = torch.cat([eye, maps.undone.flip(0)])
        return _bound(maps.direct, bends), _bound(undone, torch.cat([bends.flip(0), level]))

    def bound(self) -> float:
        """The certified bi-Lipschitz bound: the product of the two, for the worst network.

        No Jacobian of f has a larger condition number.
        """
        return float(torch.mul(*self.lipschitz()).max())


def _bound(maps: Tensor, bends: Tensor) -> Tensor:
    """Bound ‖Gₙ Tₙ ⋯ G₁ T₁‖ over all diagonal G between e^−|a| and e^|a|, in two ways.

    One is the product of the factors' norms. For the other, write G = I + Δ and M = Tₖ ⋯ T₁. The
    Jacobian is Mₙ Π (I + M⁻¹ Δ M), and ‖M⁻¹ Δ M‖ ≤ ‖M⁻¹ √|Δ| S‖ ‖S⁻¹ √|Δ| M‖ for any positive
    diagonal S. It is far smaller when the bends are slight.
    """
    if not (maps.isfinite().all() and bends.isfinite().all()):  # training diverged
        return torch.full_like(bends[0, :, 0], torch.inf)
    reach = bends.abs()
    by_factor = matrix_norm(reach.exp()[..., None] * maps, 2).prod(0)
    bases = torch.stack(list(accumulate(maps, lambda so_far, step: step @ so_far)))
    duals = torch.linalg.inv(bases)
    root, balance = reach.expm1().sqrt(), (bases.norm(dim=-1) / duals.norm(dim=-2)).sqrt()
    left = matrix_norm(duals * (root * balance)[..., None, :], 2)
    right = matrix_norm(bases * (root / balance)[..., None], 2)
    return torch.minimum(by_factor, matrix_norm(bases[-1], 2) * (1 + left * right).prod(0))
