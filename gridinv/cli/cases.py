"""`gridinv cases`."""

import click

from gridinv.adapters.cases import list_cases
from gridinv.cli.text import show


@click.command()
def cases() -> None:
    """List the built-in feeders and their sensor sets. The first set is the default."""
    known = sorted(list_cases().values(), key=lambda case: case.name)
    show(
        [(c.name, f"{c.description}\nSensor sets: {', '.join(c.sensor_sets)}.") for c in known],
    )
