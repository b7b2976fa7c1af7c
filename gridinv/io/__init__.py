"""Sensor, reading and result files."""
