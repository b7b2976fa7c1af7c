"""The search beyond the trained model: reported states, outages, several moves, other loads.

CIIRL's clusters propose among the states that training saw. Where its answer leaves something
unexplained, other hypotheses are estimated too, and the one with the most evidence is kept.
"""

from gridinv.inference.search.attempts import Aside
from gridinv.inference.search.order import Search
from gridinv.inference.search.steps import blind_spots

__all__ = ["Aside", "Search", "blind_spots"]
