"""Baselines and comparisons."""
