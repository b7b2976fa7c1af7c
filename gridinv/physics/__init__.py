"""The grid, its sensors, the power flow and weighted least squares."""
