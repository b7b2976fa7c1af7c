"""The units that readings come in, and how to tell that a column is in the wrong one."""

from collections.abc import Iterable, Sequence

import numpy as np

from gridinv.errors import SensorError, listing
from gridinv.physics.arrays import Reals
from gridinv.physics.grid import Grid
from gridinv.physics.quantities import QUANTITIES
from gridinv.physics.sensors import Locator, Sensor

_ABSOLUTE = ("kV", "V")
ENERGIES = {f"{power}h": power for kind in "pq" for power in QUANTITIES[kind].units}
"""Each unit of energy, and the power that gives one in an hour."""
_SPELLINGS = {
    **{unit.casefold(): unit for unit in ENERGIES},
    **{unit.casefold(): unit for kind in QUANTITIES.values() for unit in kind.units},
    **dict.fromkeys(("120v", "120vbase", "v120base", "v120vbase"), "V120"),
    **dict.fromkeys(("deg", "degrees", "°"), "degree"),
    **dict.fromkeys(("radian", "radians"), "rad"),
    **dict.fromkeys(("volt", "volts"), "V"),
    **dict.fromkeys(("amp", "amps"), "A"),
    **dict.fromkeys(("doublepoint", "doublebit"), "DPI"),
    "singlepoint": "SPI",
    "perunit": "pu",
    "percent": "%",
}

_LIVE_PU = (0.8, 1.2)  # where the voltage of a live bus lies
_DEAD_PU = 0.1  # below this, a reading may be a dead bus's noise
_TOO_LARGE = 20  # times the most that is plausible: no overload or reverse flow gets there
_BRANCHES = ("line", "trafo", "trafo3w")
_FEW_IDLE = 0.1  # of the customers' sensors
_ENOUGH = 12  # readings, before small ones are called anything but a light load


def unit_named(text: str) -> str | None:
    """The usual spelling of a unit, or None if `text` is not one."""
    return _SPELLINGS.get("".join(c for c in text.casefold() if c not in " ._-()[]"))


def unit_of(sensor: Sensor) -> str:
    """The unit that the sensor's readings come in."""
    return sensor.unit or next(iter(sensor.quantity.units))


def unit_scale(
    sensor: Sensor, text: str, locator: Locator | None, nominal_v: float | None = None
) -> float:
    """The factor from the unit `text` to pandapower's. With no grid, `nominal_v` is 1 pu."""
    factors, unit = sensor.quantity.units | _energies(sensor), unit_named(text)
    if not sensor.interval and ENERGIES.get(unit or "") in factors:
        raise SensorError(
            f"unit {text!r} is an energy, which needs the time that it is counted over. Give that "
            "as the sensor's interval, such as 30min. A register's is the time between readings."
        )
    if unit is None or unit not in factors:
        raise SensorError(
            f"unit {text!r} does not suit a reading of {sensor.measurement_type}. "
            f"Use one of {listing(factors)}."
        )
    if unit not in _ABSOLUTE:
        return factors[unit]
    if locator is None:
        if nominal_v:
            return factors[unit] * 1000 / nominal_v
        if sensor.unit in _ABSOLUTE:
            return sensor.scale * (factors[unit] / factors[sensor.unit])
        raise SensorError(f"unit {text!r} needs the grid's voltage. Set it in the sensor table.")
    view = locator.view(sensor)
    span = locator.span(*(node for node, _ in view.phasor)) if len(view.phasor) == 2 else 1.0
    node = locator.grid.nodes[view.node]
    span /= 3**0.5 if sensor.phase and not node.phase else 1  # to neutral, on a balanced grid
    return factors[unit] / (node.base_kv * span)


def _energies(sensor: Sensor) -> dict[str, float]:
    """The mean power that one of each unit of energy is, over the sensor's interval."""
    if not (sensor.interval and sensor.quantity.is_power):
        return {}
    return {f"{unit}h": f * 3600 / sensor.interval for unit, f in sensor.quantity.units.items()}


def unit_faults(
    values: Reals,
    sensors: Sequence[Sensor],
    typical: Reals,
    spread: Reals,
    grid: Grid | None = None,
) -> dict[int, str]:
    """The columns that are plainly not in their sensor's unit, with a sentence for each.

    Args:
        values: (snapshots, sensors), as `align` returns them. A few hundred rows are enough.
        typical, spread: The mean and the standard deviation of each sensor's reading over
            a wide range of loads and switching states, in pandapower's units.
        grid: Lets a voltage in V or kV be named as such.
    """
    faults, locator = {}, None
    for k, sensor in enumerate(sensors):
        column = values[:, k]
        column = column[np.isfinite(column) & (column != 0)]
        if not len(column) or sensor.quantity.is_angle:
            continue
        if not sensor.quantity.is_voltmeter:
            fault = _power_fault(column, sensor, typical[k], spread[k])
        elif _share(column, *_LIVE_PU) < 0.1:
            locator = locator or (Locator(grid) if grid else None)
            fault = _voltage_fault(column, sensor, locator)
        else:
            continue
        if fault:
            unit = unit_of(sensor)
            shown = np.median(column) / sensor.scale
            faults[k] = f"Sensor {sensor.name!r} reads about {shown:.4g} {unit}, {fault}"
    return faults


def unproven(faults: Iterable[int], values: Reals, sensors: Sequence[Sensor]) -> list[int]:
    """Those of the faults that may as well be a few customers who draw next to nothing."""
    idle = [
        k
        for k in faults
        if not sensors[k].quantity.is_voltmeter
        and sensors[k].element_type not in _BRANCHES
        and np.nanmax(np.abs(values[:, k])) < sensors[k].std_dev
    ]
    customers = sum(
        not s.quantity.is_voltmeter and s.element_type not in _BRANCHES for s in sensors
    )
    return idle if len(idle) <= _FEW_IDLE * customers else []


def _share(column: Reals, low: float, high: float) -> float:
    return float(np.mean((column > low) & (column < high)))


def _varies(column: Reals) -> bool:
    """Whether these are more than a dead meter's offset."""
    return len(column) >= _ENOUGH and len(np.unique(column)) > 3


def _remedy(unit: str | None) -> str:
    if unit is None:
        return "Correct the readings, or its unit in the sensor table."
    return (
        f"It seems to be in {unit}: set its unit to {unit} in the sensor table, std_dev too. "
        "If only some of its rows are so, correct those instead."
    )


def _voltage_fault(column: Reals, sensor: Sensor, locator: Locator | None) -> str:
    level = float(np.median(column))
    if level < _DEAD_PU and not _varies(column):
        return ""
    units = [
        u
        for u in sensor.quantity.units
        if locator or u not in _ABSOLUTE or sensor.unit in _ABSOLUTE
    ]
    gains: list[tuple[float, str | None]] = [
        (unit_scale(sensor, unit, locator) / sensor.scale, unit) for unit in units
    ]
    gains.sort(key=lambda option: abs(level * option[0] - 1))
    for gain, unit in [*gains, (1e-3, None), (1e3, None), (1e-6, None), (1e6, None)]:
        if _share(column * gain, *_LIVE_PU) > 0.75:
            return f"which is {_times(gain)}. {_remedy(unit)}"
    if level > 1.5 or (sensor.unit in _ABSOLUTE and _share(column * 3**0.5, *_LIVE_PU) > 0.75):
        return (
            f"which is {level:.3g} times the nominal voltage. Set its unit in the sensor table "
            f"({listing(sensor.quantity.units)}). V and kV are line to line, unless it has one "
            "phase."
        )
    return ""


def _power_fault(column: Reals, sensor: Sensor, typical: float, spread: float) -> str:
    direction, typical = np.sign(typical), abs(typical)
    reach = typical + 3 * (spread + sensor.std_dev)
    size = np.abs(column)
    if sensor.std_dev <= size.max() <= _TOO_LARGE * reach:
        return ""
    level = float(np.median(size))
    alike = _energies(sensor) if sensor.unit in ENERGIES else sensor.quantity.units
    units = {round(np.log10(f / sensor.scale)): u for u, f in alike.items()}
    if level > _TOO_LARGE * reach:
        for power in (-3, -6):
            if level * 10.0**power < 3 * reach:
                return f"which is {_times(10.0**power)}. {_remedy(units.get(power))}"
        return ""
    # A dead line's noise has either sign and is as large as std_dev. One customer may be away.
    # Plant at rest draws a little, which no unit turns into its output.
    steady = (
        direction * np.mean(np.sign(column)) > 0.8 and size.max() < sensor.std_dev < typical / 10
    )
    if steady and _varies(column):
        for power in (3, 6):
            possible = power in units or sensor.element_type in _BRANCHES
            if possible and typical / 10 < level * 10.0**power < reach:
                return f"which is {_times(10.0**power)}. {_remedy(units.get(power))}"
    return ""


def _times(gain: float) -> str:
    factor = max(gain, 1 / gain)
    amount = f"{factor:,.0f}" if factor >= 100 else f"{factor:.3g}"
    return f"{amount} times too {'large' if gain < 1 else 'small'}"
