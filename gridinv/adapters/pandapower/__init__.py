"""pandapower networks as grids, pandapower as the judge of truth, and a drop-in estimator."""

from gridinv.adapters.pandapower.dropin import chi2_analysis, estimate, remove_bad_data

__all__ = ["chi2_analysis", "estimate", "remove_bad_data"]
