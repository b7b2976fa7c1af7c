"""Names for the array types that the package passes around."""

import numpy as np
from numpy.typing import NDArray

Reals = NDArray[np.floating]
Phasors = NDArray[np.complexfloating]
Flags = NDArray[np.bool_]
Indices = NDArray[np.integer]
