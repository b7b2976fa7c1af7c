"""DipDNN, an invertible network with an analytic inverse. It sees only tensors."""

from gridinv.dipdnn.network import DipDNN
from gridinv.dipdnn.training import fit

__all__ = ["DipDNN", "fit"]
