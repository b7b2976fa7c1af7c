"""A suburb whose records are wrong: what three weeks of its meters' readings find, and the cost."""

from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from gridinv.benchmark.calibration.draws import trained_by_command
from gridinv.benchmark.suburb.subjects import Network
from gridinv.benchmark.tables import Barred, Table, measured
from gridinv.calibration.findings import SURE

_REPLAYS, _GB = 40, 1.2
_OF_METERS = ("gain", "sign", "swap", "channel", "clock", "transformer")


def tables(network: Network) -> Iterator[Table]:
    suburb = network.simulate()
    with TemporaryDirectory() as name:
        grid = suburb.write_grids(name)[1]
        found, cost = trained_by_command(
            Path(name), grid, suburb.sensors, suburb.history, network.options
        )
    sure, errors = found[found.probability >= SURE], suburb.errors
    phases = {(own.element, own.true) for own in errors[errors.kind == "phase"].itertuples()}
    moved = sure[sure.kind == "phase"]
    right = len(phases & set(zip(moved.element, moved.learned, strict=True)))
    solar = sure[sure.kind == "generation"].set_index("element").learned.astype(float)
    rated = suburb.solar_kw[suburb.solar_kw > 0]
    (main,) = errors[errors.kind == "resistance"].itertuples()
    cable = sure[(sure.kind == "resistance") & (sure.element == main.element)]
    ratio = (cable.learned.astype(float) / cable.filed.astype(float)).max()
    rows = [
        measured(f"found, of {len(phases)} wrong phases", Barred(right, least=len(phases))),
        measured("other phases listed", Barred((found.kind == "phase").sum() - right, most=0)),
        measured(
            f"found, of {len(rated)} solar systems",
            Barred(solar.index.isin(rated.index).sum(), least=len(rated) - 1),
        ),
        measured("other solar", Barred((~solar.index.isin(rated.index)).sum(), most=0)),
        measured("its size over its rating: the median", (solar / rated).median()),
        measured("the main cable's type is found", Barred(len(cable), least=1)),
        measured("its learned resistance over the true one", ratio * main.filed / main.true),
        measured("meters accused", Barred(found.kind.isin(_OF_METERS).sum(), most=0)),
        measured("`gridinv train`, s of CPU", cost.cpu_seconds),
        measured("in replays", Barred(cost.cpu_seconds / suburb.replay_seconds(), most=_REPLAYS)),
        measured("GB", Barred(cost.gigabytes, most=_GB)),
    ]
    note = (
        f"{len(suburb.homes)} homes, and {len(suburb.history):,} half-hours with their gaps. A "
        f"finding counts from {SURE:.0%}, and a meter is accused at any probability. The cost is "
        "that of the whole process, with `--save-grid`."
    )
    yield Table(f"A misfiled suburb: {network.name}", rows, note)
