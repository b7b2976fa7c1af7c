"""What the calibrated physics still misses, as a history showed it.

It is a function of the main modes c of the inputs y, in one switching state:

    c = y @ into + start, held within the range that the history showed
    added = [1, c, f⁻¹(c) − c] @ readings, and likewise @ voltages

where f is a DipDNN. Beyond that range the correction stays as it is at the edge.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from gridinv.dipdnn import DipDNN

REACH = 3.5
"""Of a mode, in its standard deviations."""
_NETWORK = "network."


def residual_tensors(
    state: int, network: DipDNN, into: Tensor, start: Tensor, readings: Tensor, voltages: Tensor
) -> dict[str, Tensor]:
    """What a model file holds. The readings are in units of their noise."""
    own = {"into": into, "start": start, "readings": readings, "voltages": voltages}
    own |= {_NETWORK + name: weight for name, weight in network.state_dict().items()}
    return {"state": torch.tensor([state])} | {name: t.contiguous() for name, t in own.items()}


class Residual:
    """In the type and on the device of `like`, for `width` targets that begin with the voltages."""

    def __init__(self, tensors: Mapping[str, Tensor], like: Tensor, width: int) -> None:
        weights = {
            k.removeprefix(_NETWORK): t for k, t in tensors.items() if k.startswith(_NETWORK)
        }
        network = DipDNN.from_state_dict(weights).requires_grad_(False)
        self._invert = network.prepared_inverse(like.dtype, like.device)
        self._into, self._start = tensors["into"].to(like), tensors["start"].to(like)
        self._readings = tensors["readings"].to(like).contiguous()
        voltages = tensors["voltages"].to(like)
        self._targets = torch.nn.functional.pad(voltages, (0, width - voltages.shape[1]))

    @classmethod
    def of(
        cls, tensors: Mapping[str, Tensor], state: int, like: Tensor, width: int
    ) -> "Residual | None":
        return cls(tensors, like, width) if tensors and int(tensors["state"]) == state else None

    def add(self, y: Tensor, *decoded: Tensor) -> list[Tensor]:
        """The readings, and then the targets, with the correction."""
        c = torch.addmm(self._start, y, self._into).clamp(-REACH, REACH)
        features = torch.cat([c, self._invert(c) - c], dim=1)
        pairs = zip(decoded, (self._readings, self._targets), strict=False)
        return [part + torch.addmm(by[0], features, by[1:]) for part, by in pairs]
