"""DipDNN against other ways to learn an inverse, with no physics step."""

from gridinv.benchmark.networks.comparison import compare_networks

__all__ = ["compare_networks"]
