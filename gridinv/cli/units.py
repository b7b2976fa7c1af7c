"""Option values with units, such as 7kW and 253V. Nothing here loads torch."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce

import click

from gridinv.cli.options import Decorator
from gridinv.errors import OptionError

_POWER = re.compile(r"\s*([-+]?(?:\d+\.?\d*|\.\d+))\s*([km]?)(w|var)\s*", re.IGNORECASE)
_MEGA = {"": 1e-6, "k": 1e-3, "m": 1.0}


def together(options: Sequence[Decorator]) -> Decorator:
    """Several options as one, in this order in the help."""
    return lambda command: reduce(lambda own, option: option(own), options[::-1], command)


def power(text: str, option: str) -> complex:
    """MW + j Mvar."""
    if not (match := _POWER.fullmatch(text)):
        raise OptionError(f"{option} cannot take {text!r}. Give a power with its unit, as in 7kW.")
    return float(match[1]) * _MEGA[match[2].lower()] * (1 if match[3].lower() == "w" else 1j)


def pairs(texts: Iterable[str], option: str, example: str) -> Iterator[tuple[str, str]]:
    """The name and the value of each NAME=VALUE."""
    for text in texts:
        name, _, value = (part.strip() for part in text.rpartition("="))
        if not name or not value:
            raise OptionError(f"{option} cannot take {text!r}. Write it as in {example}.")
        yield name, value


def _limits(_: click.Context, __: click.Parameter, texts: tuple[str, str] | None) -> object:
    if texts:
        from gridinv.studies.limits import read_limits  # loads scipy

        read_limits(texts)
    return texts


def _share(_: click.Context, parameter: click.Parameter, text: str) -> float:
    from gridinv.studies.options import draws_for  # loads pandas

    try:
        risk = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        raise OptionError(f"--risk cannot take {text!r}. Write it as in 5% or 0.05.") from None
    draws_for(risk)
    return risk


limits = click.option(
    "--limits",
    nargs=2,
    metavar="LOW HIGH",
    callback=_limits,
    help="The voltage limits at customers, in place of the grid's: 0.94 1.1, or 216V 253V.",
)
risk = click.option(
    "--risk",
    metavar="SHARE",
    default="5%",
    show_default=True,
    callback=_share,
    help="The probability that a safe figure is too high.",
)
