"""Plots of results, in matplotlib. Each draws on `ax`, or on a new figure, and returns it."""

from gridinv.report.feeder import feeder, profile
from gridinv.report.latent import latent
from gridinv.report.planning import capacity, envelopes
from gridinv.report.records import corrections
from gridinv.report.series import bus, customers, extremes, timeline
from gridinv.report.validation import validation

__all__ = [
    "bus",
    "capacity",
    "corrections",
    "customers",
    "envelopes",
    "extremes",
    "feeder",
    "latent",
    "profile",
    "timeline",
    "validation",
]
