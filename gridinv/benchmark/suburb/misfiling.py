"""The errors of a utility's records: wrong phases, a wrong cable type and wrong lengths."""

from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.cluster.hierarchy import DisjointSet

from gridinv.benchmark.suburb.network import Street, Terminal

_WRONG_PHASES, _RESISTANCE, _LENGTH_ERROR = 0.1, 0.7, 0.15


def misfile(street: Street, rng: np.random.Generator) -> tuple[Street, pd.DataFrame]:
    """The street as its records have it, and a row for each error: kind, element, filed, true.

    A home on a wrong phase takes its single-phase service with it. The main cable is the type
    that carries the most homes for the longest distance.
    """
    services, carried = _services(street), _homes_carried(street)
    homes, lines = dict(street.homes), list(street.lines)
    errors: list[tuple[str, str, object, object]] = []
    count = min(round(_WRONG_PHASES * len(homes)), len(services))
    for name in rng.choice(list(services), count, replace=False).tolist():
        (true,) = homes[name].phases
        filed = (true + int(rng.integers(2))) % 3 + 1
        homes[name] = _moved(homes[name], filed)
        for k in services[name]:
            start, end = (_moved(end, filed) for end in lines[k].ends)
            lines[k] = replace(lines[k], ends=(start, end))
        errors.append(("phase", name, "abc"[filed - 1], "abc"[true - 1]))
    weight: dict[str, float] = defaultdict(float)
    for line, served in zip(lines, carried, strict=True):
        weight[line.cable] += line.km * served
    main = max(weight, key=weight.__getitem__)
    z = street.cables[main].ohm_km
    thick = replace(street.cables[main], ohm_km=_RESISTANCE * z.real + 1j * z.imag)
    ohm_km = z[0, 0].real - z[0, 1:2].real.sum()
    errors.append(("resistance", main, _RESISTANCE * ohm_km, ohm_km))
    for k, line in enumerate(lines):
        lines[k] = replace(line, km=line.km * rng.lognormal(0, _LENGTH_ERROR))
        errors.append(("length", line.name, lines[k].km, line.km))
    wrong = replace(street, cables={**street.cables, main: thick}, lines=tuple(lines), homes=homes)
    return wrong, pd.DataFrame(errors, columns=["kind", "element", "filed", "true"])


def _moved(terminal: Terminal, phase: int) -> Terminal:
    nodes = tuple(phase if node in terminal.phases else node for node in terminal.nodes)
    return Terminal(terminal.bus, nodes)


def _services(street: Street) -> dict[str, list[int]]:
    """The homes that can change phase alone, each with the single-phase lines that go with it."""
    mains = {end.bus for line in street.lines for end in line.ends if len(end.phases) == 3}
    spurs = DisjointSet(end.bus for line in street.lines for end in line.ends)
    for start, end in (line.ends for line in street.lines):
        if not {start.bus, end.bus} & mains:
            spurs.merge(start.bus, end.bus)
    sharing = Counter(spurs[home.bus] for home in street.homes.values())
    services: dict[str, list[int]] = {}
    for name, home in street.homes.items():
        buses = spurs.subset(home.bus)
        own = [k for k, line in enumerate(street.lines) if {end.bus for end in line.ends} & buses]
        if home.bus in mains:
            services[name] = []
        elif sharing[spurs[home.bus]] == 1 and all(
            len(street.lines[k].ends[0].phases) == 1 for k in own
        ):
            services[name] = own
    return services


def _homes_carried(street: Street) -> list[int]:
    """The number of homes that each line feeds."""
    touching = defaultdict(list)
    for k, (start, end) in enumerate(line.ends for line in street.lines):
        touching[start.bus].append((end.bus, k))
        touching[end.bus].append((start.bus, k))
    order, parent = [street.busbar], {street.busbar: ("", -1)}
    for bus in order:
        for other, k in touching[bus]:
            if other not in parent:
                parent[other] = bus, k
                order.append(other)
    homes, carried = Counter(home.bus for home in street.homes.values()), [0] * len(street.lines)
    for bus in order[:0:-1]:
        above, k = parent[bus]
        carried[k] = homes[bus]
        homes[above] += homes[bus]
    return carried
