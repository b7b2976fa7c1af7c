"""Weighted least squares with pseudo-measurements, for a batch of snapshots."""

from gridinv.physics.wls.fit import Fit
from gridinv.physics.wls.solver import WLS

__all__ = ["WLS", "Fit"]
