"""Recovering a low-voltage network from its smart meters alone. `recover` is the way in."""

from gridinv.recovery.recover import Ratings, Recovered, recover

__all__ = ["Ratings", "Recovered", "recover"]
