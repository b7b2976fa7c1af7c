"""A simulated suburb: a low-voltage network with a smart meter at each home. OpenDSS is the truth.

suburb = simulate(street(60, seed=1), seed=1)
suburb = simulate(read_street("Master.dss"), seed=1, chargers=8)
"""

from gridinv.benchmark.suburb.network import Street, read_street, street
from gridinv.benchmark.suburb.simulation import LIMITS_V, Suburb, simulate
from gridinv.benchmark.suburb.solver import Solver

__all__ = ["LIMITS_V", "Solver", "Street", "Suburb", "read_street", "simulate", "street"]
