"""`gridinv check`."""

from contextlib import suppress
from typing import TYPE_CHECKING, Any

import click
import numpy as np

from gridinv.cli import options
from gridinv.cli.text import Row, counted, describe, few, place, show
from gridinv.errors import GridinvError, listing

if TYPE_CHECKING:
    import pandas as pd

_MOST_LINES, _MOST_WARNINGS = 40, 200
_MOST_NAMES = 16
_UNSEEN_STEPS = {"tap": 4.0, "capacitor": 1.0}  # past this, the readings add little to a guess


@click.command()
@options.case(required=True)
@options.sensors
@options.readings("--measurements", "Readings in CSV, Excel or Parquet.")
@options.method
@options.exact_grid
@options.tolerances
@options.known
@options.states
@options.reading
def check(case: str, sensors: str | None, measurements: tuple[str, ...], **settings: Any) -> None:
    """Find all that is wrong with a grid, its sensors and readings, before any training.

    Also says what the sensors can and cannot observe. Exits with status 2 if there are faults.
    """
    options.check_method(settings["method"])
    if not measurements:
        options.refuse(options.READING, "without --measurements.")

    from gridinv import checks
    from gridinv.cli.feeder import open_grid

    grid: object = case
    with suppress(GridinvError):  # the check lists it among the faults
        grid = open_grid(case)[0]
    found = checks.check(grid, sensors, measurements or None, **settings)
    count = None if found.sensors is None else len(found.sensors)
    rows: list[Row] = [
        ("Grid", describe(found.grid, count) if found.grid else ""),
        ("Readings", counted(found.snapshots, "snapshot") if found.snapshots else ""),
        ("Faults", few(found.faults, _MOST_LINES) or "none"),
        ("Warnings", few(found.warnings, _MOST_WARNINGS, ", all less serious")),
    ]
    if found.buses is not None:
        rows.append(("Buses", _buses(found.buses)))
    if found.switches is not None and len(found.switches):
        rows.append(("Switches", _switches(found.switches, len(found.domains))))
    if found.devices is not None:
        rows += [("Taps", _devices(found.devices, "tap"))]
        rows += [("Capacitors", _devices(found.devices, "capacitor"))]
    if found.sensors is not None:
        rows.append(("Critical", _critical(found.sensors, checks.observability.GROSS_ERROR)))
    show([*rows, ("Notes", few(found.notes, _MOST_LINES))])
    if not found:
        raise GridinvError(f"{counted(len(found.faults), 'fault')} to mend.")


def _named(groups: dict[str, Any]) -> list[str]:
    return [
        f"{what}: {listing(names, _MOST_NAMES)}" for what, names in groups.items() if len(names)
    ]


def _buses(buses: "pd.DataFrame") -> str:
    live = buses.dropna()
    whole = live["observable"].groupby(level=0, sort=False).all()
    fewer = (
        {"not these": whole.index[~whole]} if whole.mean() > 0.5 else {"only": whole.index[whole]}
    )
    spread = live["vm_std_pu"]
    return "\n".join(
        [
            "; ".join(
                [f"the readings alone determine {whole.sum():,} of {len(whole):,}", *_named(fewer)]
            ),
            f"with the loads as pseudo-measurements, one standard deviation is typically "
            f"{spread.median():.4f} pu and {live['va_std_degree'].median():.3f} degrees, and at "
            f"worst {spread.max():.4f} pu, at {place(spread.idxmax())}",
        ]
    )


def _switches(switches: "pd.DataFrame", domains: int) -> str:
    moves, seen = switches["moves"], switches["observable"]
    groups = {
        "seen": switches.index[seen],
        "not always told from another move": switches.index[moves & ~seen],
        "assumed never to move": switches.index[~moves],
    }
    return "\n".join(
        [f"the sensors tell apart {counted(domains, 'switching state')}", *_named(groups)]
    )


def _devices(devices: "pd.DataFrame", kind: str) -> str:
    own = devices[devices.index.get_level_values("kind") == kind].droplevel("kind")
    steps, seen = own["std_steps"], own["observable"]
    unseen = steps > _UNSEEN_STEPS[kind]
    words = np.array([f"{name} (±{value:.2f})" for name, value in steps.items()])
    groups = {
        "resolved to the step": words[seen],
        "seen roughly, in steps": words[~seen & ~unseen],
        "not seen": own.index[unseen],
    }
    return "\n".join(_named(groups))


def _critical(sensors: "pd.DataFrame", sigmas: int) -> str:
    names = sensors.index[sensors["critical"]]
    what = f"an error of {sigmas} standard deviations would not show in"
    return (
        "\n".join(_named({f"{what} {len(names):,} of {len(sensors):,} readings": names})) or "none"
    )
