"""A small hand-made grid with one of every element."""

import numpy as np

from gridinv.physics.grid import GROUND, Branch, Capacitor, Grid, Load, Node, Source, Switch, Tap
from gridinv.physics.sensors import Sensor


def line(index, first, second, z=0.01 + 0.02j):
    admittance = np.array([[1, -1], [-1, 1]]) / z
    name = f"{first}-{second}"
    return Branch("line", index, name, (first, second), ("from", "to"), admittance, conductors=True)


def toy_grid():
    """Two arms from bus 1: 1-2=3-4 behind a regulator and a switch, and 1-5-6. 4 and 6 tie."""
    nodes = (*(Node(k, 11.0) for k in range(7)), Node(2, 11.0, hidden=True))
    power = {1: 0.3 + 0.1j, 3: 0.4 + 0.2j, 4: 0.5 + 0.2j, 5: 0.3 + 0.15j, 6: 0.4 + 0.1j}
    return Grid(
        "toy",
        nodes,
        branches=(line(0, 0, 1), line(1, 1, 7), line(2, 3, 4), line(3, 1, 5), line(4, 5, 6)),
        sources=(Source("ext_grid", 0, "", (0,), (0.0,), 1.02),),
        loads=tuple(Load("load", k, f"L{k}", (k, GROUND), s) for k, s in power.items()),
        switches=(Switch("2-3", ((2, 3),), True), Switch("4-6", ((4, 6),), False)),
        taps=(Tap("RG", ((2, 7, GROUND),), 1.0125, 0.00625, 2, -16, 16),),
        capacitors=(Capacitor("C6", ((6, GROUND),), 0.3j, 1),),
    )


def toy_sensors():
    voltages = [Sensor(f"v{k}", "v", "bus", k, 0.001) for k in (0, 1, 3, 4, 5, 6)]
    flows = [Sensor(f"{q}{k}", q, "line", k, 0.005, "from") for k in (0, 1, 3) for q in "pq"]
    return (*voltages, *flows)
