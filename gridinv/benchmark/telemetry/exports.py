"""The part `export`: a suburb's voltages from its grid and its meters' export, in one command."""

from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from gridinv.benchmark.parts.process import run_gridinv
from gridinv.benchmark.suburb.subjects import Network
from gridinv.benchmark.tables import Barred, Row, Table
from gridinv.benchmark.trial import percent

_CLOSE_PU = 0.001


def tables(network: Network) -> Iterator[Table]:
    suburb = network.simulate()
    with TemporaryDirectory() as name:
        export, states = Path(name, "export.csv"), Path(name, "states.csv")
        suburb.export(suburb.history).to_csv(export, index=False)
        files = ["--grid", suburb.write_grids(name)[0], "--measurements", export, "-o", states]
        cost = run_gridinv(Path(name), "estimate", *map(str, files))
        found = pd.read_csv(states, dtype={"bus": str}, parse_dates=["time"])
    homes = [(own.bus.lower(), "abc"[own.phases[0] - 1]) for own in suburb.street.homes.values()]
    vm_pu = found.assign(bus=found.bus.str.lower()).set_index(["time", "bus", "phase"]).vm_pu
    truth = suburb.node_vm_pu.loc[suburb.history.index, homes]
    errors = (
        vm_pu.unstack(["bus", "phase"]).reindex(truth.index)[homes].to_numpy() - truth.to_numpy()
    )
    row: Row = {
        "homes": len(homes),
        "snapshots": len(truth),
        "error at the homes, pu": Barred(float(np.sqrt(np.mean(errors**2))), most=_CLOSE_PU),
        "at the worst home, pu": float(np.sqrt(np.mean(errors**2, axis=0)).max()),
        "ok, %": percent(found.drop_duplicates("time").status == "ok"),
        "s": cost.seconds,
    }
    note = (
        "`gridinv estimate` with the right grid file, the export and no other option. Errors are "
        "root mean squares against OpenDSS, and the time includes the training."
    )
    yield Table(f"A meter export, file to file: {network.name}", [row], note)
