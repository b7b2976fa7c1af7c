"""pandapower networks as grids, and pandapower as the judge of what is true."""
