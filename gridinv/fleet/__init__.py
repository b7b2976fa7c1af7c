"""Training, estimating and ranking many networks on Dask."""

from gridinv.fleet.run import run_fleet

__all__ = ["run_fleet"]
