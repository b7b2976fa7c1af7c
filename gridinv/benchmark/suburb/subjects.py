"""The suburbs that a part of the benchmark runs on."""

from dataclasses import dataclass
from typing import Any

from gridinv.benchmark.bench import Bench, Options
from gridinv.benchmark.suburb.network import Street, read_street, street
from gridinv.benchmark.suburb.simulation import Suburb, simulate

_HOMES, _QUICK_HOMES, _QUICK_DAYS = 114, 12, 2


@dataclass(frozen=True)
class Network:
    street: Street
    options: Options

    @property
    def name(self) -> str:
        return self.street.name

    def simulate(self, draw: int = 0, **settings: Any) -> Suburb:
        """Another suburb on this network for each `draw`, with the settings of `simulate`."""
        short = {"days": _QUICK_DAYS, "further_days": 1} if self.options.quick else {}
        return simulate(self.street, 100 * self.options.test_seed + draw, **short | settings)


def subjects(bench: Bench) -> list[Network]:
    """A generated street, and each model that `--suburb` names."""
    options = bench.options
    generated = street(_QUICK_HOMES if options.quick else _HOMES, options.test_seed)
    return [Network(own, options) for own in (generated, *map(read_street, options.suburbs))]
