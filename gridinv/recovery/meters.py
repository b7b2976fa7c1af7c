"""From sensors and their readings to the volts and amperes of each meter.

A *meter* here has one phase, so a three-phase customer is three. All values are scaled to a nominal
230 V, so that the usual sizes of impedances hold at any nominal voltage.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from gridinv.errors import ReadingError, SensorError, listing
from gridinv.physics.arrays import Phasors, Reals, complex_of
from gridinv.physics.sensors import Sensor

BASE_V = 230.0
BASE_OHMS = BASE_V**2 / 1e6
# A reading outside this band is an outage or a fault, and says nothing of the network.
_BAND_PU = 0.75, 1.25
# Below this nominal voltage, a meter with two voltage channels reads the legs of a split phase.
_LEG_V = 150.0
# A power of this many times the meter's own rare peaks, and of most meters', is a fault.
_SPIKE, _PEAKS = 8.0, 0.99


@dataclass(frozen=True)
class Meter:
    """One phase of one metered connection.

    Attributes:
        phase: The sensors' label for it. That of a single-phase customer is only a record.
        volts, active, reactive: Its sensors, by place.
        share: Its share of a power that is read as a total of several phases.
        is_head: It is at a transformer or on a feeder, and its power is no load.
        supplies: The meters whose sum such a meter reads.
        sign: −1 if it counts that sum as negative.
    """

    customer: str
    phase: str
    volts: tuple[int, ...]
    active: tuple[int, ...]
    reactive: tuple[int, ...]
    share: tuple[float, float] = (1.0, 1.0)
    is_head: bool = False
    supplies: tuple[int, ...] = ()
    sign: int = 1


def named(meters: Sequence[Meter], which: ArrayLike, most: int = 8) -> str:
    """The customers of the meters that a mask picks, for a message."""
    picked = compress(meters, np.asarray(which).tolist())
    return listing(dict.fromkeys(meter.customer for meter in picked), most)


def meters_of(sensors: Sequence[Sensor], nominal_v: float) -> list[Meter]:
    customers = defaultdict[str, list[int]](list)
    for k, sensor in enumerate(sensors):
        customers[str(sensor.element)].append(k)
    problems = [
        f"Sensor {s.name!r} is on a {s.element_type}. With no grid, a sensor is on a load, or on "
        "a trafo if it is the transformer's own meter."
        for s in sensors
        if s.element_type not in ("load", "trafo")
    ] + [
        f"Sensor {s.name!r} reads {s.measurement_type}, which needs a grid. Use v, p, q or i."
        for s in sensors
        if s.measurement_type not in ("v", "p", "q", "i")
    ]
    meters = []
    for name, own in customers.items():
        phases = sorted({sensors[k].phase for k in own if sensors[k].phase not in ("", "abc")})
        if len(phases) > 1 and any(len(phase) > 1 for phase in phases):
            problems.append(
                f"Meter {name!r} reads between the phases {listing(phases)}. With no grid, give "
                "each voltage from its phase to the neutral."
            )
        if len(phases) < 2 or (len(phases) == 2 and nominal_v < _LEG_V):
            v, p, q = (tuple(k for k in own if sensors[k].measurement_type == x) for x in "vpq")
            meters.append(Meter(name, "".join(phases) * (len(phases) == 1), v, p, q))
        else:
            meters += [_one_of(name, phase, phases, own, sensors) for phase in phases]
    if problems:
        raise SensorError(*problems)
    heads = {str(sensor.element) for sensor in sensors if sensor.element_type == "trafo"}
    return [replace(meter, is_head=meter.customer in heads) for meter in meters]


def _one_of(
    name: str, phase: str, phases: list[str], own: list[int], sensors: Sequence[Sensor]
) -> Meter:
    """A total power is shared equally. A voltage with no phase is taken to be the first phase's."""

    def of(kind: str, *labels: str) -> tuple[int, ...]:
        return tuple(
            k for k in own if sensors[k].measurement_type == kind and sensors[k].phase in labels
        )

    volts = of("v", phase) or (of("v", "", "abc") if phase == phases[0] else ())
    active, reactive = (of(kind, phase) or of(kind, "", "abc") for kind in "pq")
    p, q = (1 if of(kind, phase) else 1 / len(phases) for kind in "pq")
    return Meter(name, phase, volts, active, reactive, (p, q))


def volts_and_amps(
    meters: Sequence[Meter], sensors: Sequence[Sensor], values: Reals, nominal_v: float
) -> tuple[Reals, Phasors]:
    """|V| and conj(S) / |V|, a column a meter, with NaN for what is missing or cannot be."""
    table = pd.DataFrame(values)
    pu = np.column_stack([table[list(meter.volts)].mean(axis=1, skipna=False) for meter in meters])
    _check_nominal(pu, nominal_v)
    pu[(pu < _BAND_PU[0]) | (pu > _BAND_PU[1])] = np.nan
    pu[:, pd.DataFrame(pu).nunique() < 2] = np.nan  # a stuck voltmeter

    def power(places: tuple[int, ...], share: float) -> Reals:
        """Sensors of one phase repeat each other, and those of two legs add up."""
        phases = [sensors[k].phase for k in places]
        if len(set(phases) - {""}) < 2:
            return share * table[list(places)].mean(axis=1).to_numpy()
        legs = [k for k, phase in zip(places, phases, strict=True) if phase]
        return share * table[legs].sum(axis=1, skipna=False).to_numpy()

    p = np.column_stack([power(meter.active, meter.share[0]) for meter in meters])
    q = np.column_stack([power(meter.reactive, meter.share[1]) for meter in meters])
    if np.isnan(p).all():
        raise ReadingError(
            "No meter gives its active power. With no grid, the network is learned from how the "
            "voltages follow the loads, so give each meter's kW or kWh beside its volts."
        )
    peaks = pd.DataFrame(np.abs(p)).quantile(_PEAKS)
    highest = _SPIKE * peaks.clip(lower=peaks.median()).to_numpy()
    p[np.abs(p) > highest], q[np.abs(q) > highest] = np.nan, np.nan
    usual = pd.DataFrame(pu).mean()
    divisor = BASE_V * np.where(np.isnan(pu), usual.fillna(usual.mean()), pu) / 1e6
    return BASE_V * pu, complex_of(p / divisor, -q / divisor)


def _check_nominal(pu: Reals, nominal_v: float) -> None:
    if not (given := pu[pu > 0]).size:
        raise ReadingError(
            "No meter gives a voltage. With no grid, the network is learned from how the voltages "
            "follow the loads, so give each meter's volts beside its kW."
        )
    if not _BAND_PU[0] < (usual := float(np.median(given))) < _BAND_PU[1]:
        raise ReadingError(
            f"The meters read about {usual * nominal_v:,.4g} V, but the nominal voltage is given "
            f"as {nominal_v:g} V. Give the nominal of the voltage that they read, and check its "
            "unit."
        )
