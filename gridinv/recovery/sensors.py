"""The user's sensors on a recovered grid, and what the history showed of them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from gridinv.physics.arrays import Flags, Reals
from gridinv.physics.sensors import Sensor
from gridinv.recovery.grid import Builder
from gridinv.recovery.heads import measured_by
from gridinv.recovery.hidden import Hidden
from gridinv.recovery.meters import BASE_V, Meter
from gridinv.recovery.tree import Tree
from gridinv.trained.parameters import SensorStatistics


def placed(
    sensors: Sequence[Sensor], meters: Sequence[Meter], tree: Tree, builder: Builder
) -> tuple[Sensor, ...]:
    """A single-phase customer's lose their phase, which was only a record."""
    channels, found = Counter(meter.customer for meter in meters), []
    for number, sensor in enumerate(sensors):
        own = [k for k, meter in enumerate(meters) if meter.customer == str(sensor.element)]
        k = next((k for k in own if meters[k].phase == sensor.phase), own[0])
        meter = meters[k]
        total = sensor.quantity.is_power and sensor.phase != meter.phase
        phase = meter.phase if channels[meter.customer] > 1 and not total else ""
        sensor = replace(sensor, element=meter.customer, phase=phase, side="")
        if meter.is_head and number in meter.volts:
            sensor = replace(sensor, element_type="bus")
        elif meter.is_head:
            line, phases = measured_by(tree, meters, k)
            whole = sensor.quantity.is_power and not phase and len(phases) > 1
            sensor = replace(
                sensor,
                element_type="line",
                element=builder.lines[line],
                side="from" if meter.sign > 0 else "to",
                phase="" if whole else builder.letter(line, tree.phase[k]),
            )
        found.append(sensor)
    return tuple(found)


def incidence(meters: Sequence[Meter], sensors: int, *kinds: str) -> Flags:
    """(meters, sensors). Each meter's sensors of some kinds: `volts`, `active` or `reactive`."""
    matrix = np.zeros((len(meters), sensors), dtype=bool)
    for k, meter in enumerate(meters):
        matrix[k, [j for kind in kinds for j in getattr(meter, kind)]] = True
    return matrix


def statistics(
    sensors: Sequence[Sensor], meters: Sequence[Meter], hidden: Hidden, values: Reals
) -> SensorStatistics:
    """Voltmeters get their real noise and their offsets. Two legs also differ from their mean."""
    stats = SensorStatistics.of(np.array([sensor.std_dev for sensor in sensors]))
    for meter, noise, offset in zip(meters, hidden.noise, hidden.offset, strict=True):
        if noise:
            legs = pd.DataFrame(values[:, list(meter.volts)]).dropna()
            legs = legs.sub(legs.mean(axis=1), axis=0)
            stats.noise[list(meter.volts)] = np.hypot(noise / BASE_V, legs.std(ddof=0))
            stats.bias[list(meter.volts)] = offset / BASE_V + legs.mean()
    return stats
