"""Proposers: each looks at the leading hypotheses, and names others that are worth scoring.

CIIRL's clusters come first, inside the trained engine. A proposer may rank its candidates by the
linearised grid, but only the scorer decides between them.
"""
