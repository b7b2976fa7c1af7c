"""Training and estimating many feeders on Dask."""

from gridinv.fleet.run import run_fleet

__all__ = ["run_fleet"]
