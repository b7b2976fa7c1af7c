"""Plots of a result, and the page that gathers its findings."""

from gridinv.report.page import write_report

__all__ = ["write_report"]
