"""Simulated loads, and the changes that nobody reports."""
