"""DipDNN, an invertible network with an analytic inverse. It sees only tensors."""

from gridinv.dipdnn.network import DipDNN
from gridinv.dipdnn.training import Losses, fit, losses

__all__ = ["DipDNN", "Losses", "fit", "losses"]
