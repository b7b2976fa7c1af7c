"""Corrections as a script of `Edit` commands, to run after the user's own script.

Each ends in a checksum of what the user's script says of its element. Once that has changed,
`Script` leaves the command out.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from hashlib import sha256
from itertools import combinations
from math import pi
from pathlib import Path

import numpy as np

from gridinv.adapters.changes import Change, changes
from gridinv.adapters.opendss.circuit import Element, open_circuit
from gridinv.adapters.opendss.ratings import rated_amperes
from gridinv.adapters.opendss.reader import Reader
from gridinv.adapters.opendss.syntax import quoted
from gridinv.errors import GridError
from gridinv.physics.arrays import Reals
from gridinv.physics.edits import Edits
from gridinv.physics.grid import GROUND

_OF_CODE = ("seasons", "ratings", "linetype")  # what else a line takes from its code
_BUILD = "_SolveDirect  ! until it has solved, OpenDSS would put a line's R1 and X1 back\n"


def edit_script(path: Path, edits: Edits) -> str:
    """Each command sets a value outright, so running the script twice does no harm."""
    with open_circuit(path) as circuit:
        reader = Reader(circuit)
        found = list(changes(reader.grid, edits))
        parts = {
            "Transformers": [_transformer(reader, c) for c in found if c.branch.kind != "line"],
            "Regulators, whose controls may move them again": list(_taps(reader, edits)),
            "Connections. The nodes behind a spur keep their numbers": [
                _reconnection(reader, *own) for own in edits.moved().items()
            ],
            "Customers of another grid": [
                _edit(reader, element, ["enabled=no"], "on a transformer outside this grid")
                for element in dict.fromkeys(reader.draws[k].element for k in edits.removed)
            ],
            "Unlisted solar": list(_plants(reader, edits)),
            "Lines": [_line(reader, c) for c in found if c.branch.kind == "line"],
        }
    return _BUILD * bool(parts["Lines"]) + "".join(
        f"\n! {title}\n" + "".join(f"{line}\n" for line in lines)
        for title, lines in parts.items()
        if lines
    )


def _edit(reader: Reader, element: Element, properties: Iterable[str], remark: str) -> str:
    if element.key in map(str.lower, reader.circuit.script.twins):
        raise GridError(
            f"{reader.circuit.path}: {element} needs a correction, but shares its name with "
            "another, so no command can reach it. Give it a name of its own, and train again."
        )
    line = f"Edit {quoted(str(element))} {' '.join(properties)}  ! {remark}"
    return reader.circuit.script.guarded(line)


def _remark(change: Change) -> str:
    factors = {f"{side} voltage": factor for side, factor in change.voltages.items()}
    factors |= {"R": change.resistance, "X": change.reactance}
    words = ", ".join(f"{name} {factor - 1:+.1%}" for name, factor in factors.items())
    return words + ", unequal conductors" * (change.added is not None)


def _matrix(values: Reals) -> str:
    rows = (" ".join(f"{x:.9g}" for x in row[: k + 1]) for k, row in enumerate(values))
    return f"[{' | '.join(rows)}]"


def _line(reader: Reader, change: Change) -> str:
    """A line code of its own takes the place of one that others may share. Its length stays.

    A conductor that is grounded at both ends is eliminated in the `Grid` (Kron's reduction), so
    the change to the reduced impedance is added to that of the other conductors.
    """
    circuit, line = reader.circuit, reader.series[change.place]
    width, hertz = line.width, circuit.dss.Solution.Frequency()
    length = circuit.number(line, "length")
    series = -line.siemens[:width, width:]
    live = [k for k in range(width) if reader.at[line.points[k]] != GROUND]
    ohms, reduced = np.linalg.inv(series), np.linalg.inv(series[np.ix_(live, live)])
    ohms[np.ix_(live, live)] += reduced.real * (change.resistance - 1) + 1j * reduced.imag * (
        change.reactance - 1
    )
    if change.added is not None:
        base_kv = reader.grid.nodes[change.branch.nodes[0]].base_kv
        ohms[np.ix_(live, live)] += change.added * base_kv**2
    nanofarads = (line.siemens[:width, :width] - series).imag / (pi * hertz) * 1e9
    properties = [
        f"nphases={width} units={_unit(reader, line)} basefreq={hertz:g}",
        f"rmatrix={_matrix(ohms.real / length)}",
        f"xmatrix={_matrix(ohms.imag / length)}",
        f"cmatrix={_matrix(nanofarads.round(6) / length + 0.0)}",
    ]
    kept = ["normamps", "emergamps"] if rated_amperes(circuit, line) else []
    kept += [name for name in _OF_CODE if circuit.script.definitions.values(line.key, name)]
    properties += [f"{name}={quoted(circuit.text(line, name).strip('[]'))}" for name in kept]
    # The name differs with the values, since an earlier script's code may still be in use.
    code = f"{line.label}_{sha256(' '.join(properties).encode()).hexdigest()[:6]}"
    edit = _edit(reader, line, [f"linecode={quoted(code)}"], _remark(change))
    return f"New {quoted(f'LineCode.{code}')} {' '.join(properties)}\n{edit}"


def _unit(reader: Reader, line: Element) -> str:
    """That of its length. If it gives none, OpenDSS takes its code's, or metres for a geometry."""
    units, code, *layout = reader.circuit.texts(line, "units", "linecode", "geometry", "spacing")
    if units == "none" and code:
        reader.circuit.dss.Text.Command(f"? {quoted(f'linecode.{code}.units')}")
        return reader.circuit.dss.Text.Result()
    return "m" if units == "none" and any(layout) else units


def _transformer(reader: Reader, change: Change) -> str:
    """A ratio goes into the winding's tap, or into its kV if a regulator moves that tap."""
    circuit, element = reader.circuit, reader.series[change.place]
    properties = list(_leakage(reader, element, change.leakage)) if change.in_impedance else []
    regulated = [w.number for gang in reader.windings for w in gang if w.transformer is element]
    for number, side in enumerate(reader.sides[element][1][:: element.width], start=1):
        if side in change.voltages:
            name = "kv" if number in regulated else "tap"
            circuit.edit(element, f"wdg={number}")
            value = circuit.number(element, name) * change.voltages[side]
            properties.append(f"wdg={number} {name}={value:.9g}")
    return _edit(reader, element, properties, _remark(change))


def _leakage(reader: Reader, element: Element, factor: complex) -> Iterator[str]:
    """Multiply the impedance Rᵢ + Rⱼ + j Xᵢⱼ of each pair of windings by a factor."""
    own, between = (np.array(reader.circuit.array(element, n), float) for n in ("%rs", "xscarray"))
    pairs = np.array([np.isin(range(len(own)), p) for p in combinations(range(len(own)), 2)], float)
    z = (pairs @ own + 1j * between) * factor
    own = own * factor.real + np.linalg.lstsq(pairs, -between * factor.imag, rcond=None)[0]
    yield f"%rs=[{' '.join(f'{r:.9g}' for r in own)}]"
    if len(own) > 3:
        yield f"xscarray=[{' '.join(f'{x:.9g}' for x in z.imag)}]"
    else:
        yield from (f"{n}={x:.9g}" for n, x in zip(("xhl", "xht", "xlt"), z.imag, strict=False))


def _taps(reader: Reader, edits: Edits) -> Iterator[str]:
    for gang, steps in zip(reader.windings, edits.steps.tolist(), strict=True):
        for winding in gang if steps else ():
            setting = f"wdg={winding.number} tap={winding.ratio + steps * winding.step:.9g}"
            yield _edit(reader, winding.transformer, [setting], f"{steps:+d} steps")


def _buses(reader: Reader, element: Element, nodes: dict[int, int]) -> list[tuple[bool, str]]:
    """Each terminal's bus when some nodes stand for others, and whether that has changed."""
    point_at = {node: point for point, node in reader.at.items()}
    moved, buses = {point_at[filed]: point_at[found] for filed, found in nodes.items()}, []
    for terminal in element.terminals:
        filed = [element.points[conductor] for conductor in terminal]
        bus = next((moved[point] for point in filed if point in moved), filed[0])[0]
        numbers = [str(moved.get(point, point)[1]) for point in filed]
        text = quoted(".".join([reader.circuit.script.bus(bus), *numbers]))
        buses.append((any(point in moved for point in filed), text))
    return buses


def _reconnection(reader: Reader, what: tuple[str, int], nodes: dict[int, int]) -> str:
    element = reader.draws[what[1]].element if what[0] == "load" else reader.series[what[1]]
    properties = [
        f"wdg={k} bus={bus}" if element.kind == "transformer" else f"bus{k}={bus}"
        for k, (changed, bus) in enumerate(_buses(reader, element, nodes), start=1)
        if changed
    ]
    filed, found = (reader.grid.nodes[node] for node in next(iter(nodes.items())))
    remark = f"on phase {found.phase}, and filed on {filed.phase}"
    if filed.bus != found.bus:
        remark = "on another transformer than is filed"
    return _edit(reader, element, properties, remark)


def _plants(reader: Reader, edits: Edits) -> Iterator[str]:
    """Each is connected as its customer's load is."""
    sizes: dict[Element, float] = defaultdict(float)
    moved = {}
    for k, size in edits.plants:
        sizes[load := reader.draws[k].element] += 1e3 * size
        moved[load] = edits.moved().get(("load", k), {})
    for load, kw in sizes.items():
        connection, kv = reader.circuit.texts(load, "conn", "kv")
        yield reader.circuit.script.guarded(
            f"New {quoted(f'PVSystem.{load.label}_unlisted')} phases={load.phases} "
            f"bus1={_buses(reader, load, moved[load])[0][1]} conn={connection} kv={kv} "
            f"pmpp={kw:.3g} kva={kw:.3g} pf=1  ! behind the meter of {load}"
        )
