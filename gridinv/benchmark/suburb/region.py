"""A region of different suburbs, as the three things that a utility has of it."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from gridinv.benchmark.suburb.network import street
from gridinv.benchmark.suburb.simulation import simulate

_SOLAR = 0.1, 0.6  # the least and the greatest share of homes; the mean is about a third


def write_region(
    folder: str | Path, homes: Sequence[int], *, days: int = 21, seed: int = 0
) -> pd.DataFrame:
    """Write `export.csv`, `meters.csv` and `grids/`, and give the truth by transformer.

    Every other suburb has a grid file, which is misfiled. The rest have none.

    Args:
        homes: The size of each suburb.
    """
    folder = Path(folder).absolute()
    grids, rng = Path(folder, "grids"), np.random.default_rng(seed)
    grids.mkdir(parents=True, exist_ok=True)
    meters: list[tuple[str, str, str]] = []
    truth = {}
    with Path(folder, "export.csv").open("w", encoding="utf-8", newline="") as export:
        for k, size in enumerate(homes):
            name, own = f"T{k + 1}", int(rng.integers(2**31))
            network = street(size, own, single_phase_services=bool(rng.integers(2)))
            suburb = simulate(network, own, days=days, further_days=0, solar=rng.uniform(*_SOLAR))
            numbers = {home: f"M{len(meters) + j + 1:07d}" for j, home in enumerate(suburb.homes)}
            meters += [(number, name, home) for home, number in numbers.items()]
            rows = suburb.export()
            rows.assign(Meter=rows["Meter"].map(numbers)).to_csv(export, index=False, header=not k)
            if filed := k % 2 == 0:
                (grids / f"{name}.dss").write_text(suburb.misfiled.script(), encoding="utf-8")
            truth[name] = {
                "grid": "file" if filed else "recovered",
                "customers": size,
                "days": days,
                "lowest_v": suburb.volts.min().to_numpy(),
                "highest_v": suburb.volts.max().to_numpy(),
                "wrong_phase": int((suburb.errors["kind"] == "phase").sum()) * filed,
                "solar": int((suburb.solar_kw > 0).sum()),
            }
    table = pd.DataFrame(meters, columns=["meter", "transformer", "customer"])
    table.to_csv(Path(folder, "meters.csv"), index=False)
    return pd.DataFrame.from_dict(truth, orient="index")
