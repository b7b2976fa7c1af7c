"""Feeders from OpenDSS scripts. OpenDSS itself is imported only when a script is run."""

from gridinv.adapters.opendss.reader import read_grid
from gridinv.adapters.opendss.truth import solve

__all__ = ["read_grid", "solve"]
