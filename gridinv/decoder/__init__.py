"""CIIRL's decoder for a grid: from loads to voltages and readings."""
