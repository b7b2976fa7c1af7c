"""What the estimator adds to the power flows of pandapower's `run_timeseries`."""

import copy
from collections.abc import Iterator
from time import perf_counter
from typing import Any

import numpy as np
import pandas as pd

from gridinv.benchmark.bench import Subject
from gridinv.benchmark.tables import Row, Skipped, Table, barred
from gridinv.benchmark.timing import REPEATS
from gridinv.model.model import Model

_STEPS = 96
_BAR_CASE, _BAR_PERCENT = "ieee123", 20
_RECYCLE = {"matrices rebuilt at each step": False, "matrices reused": None}
_NOTE = (
    "Medians of {} runs of {} steps, after a warm-up. What is added is all of SimulatedRun but "
    "its power flow: reading the sensors, the noise, the estimate and res_bus_est. pandapower "
    "reuses its matrices when only loads, generators and taps change."
)


def tables(subject: Subject) -> Iterator[Table]:
    net, steps = _net(subject), subject.options.size(_STEPS)
    bar = _BAR_PERCENT if subject.grid.case == _BAR_CASE else None
    rows: list[Row] = []
    for name, recycle in _RECYCLE.items():
        runs = [_time(net, subject.model(), steps, recycle) for _ in range(1 + REPEATS)]
        flow, added = np.transpose(runs[1:]) * 1e3 / steps
        percent = 100 * added / flow
        rows.append(
            {
                "power flow": name,
                "power flow, ms": float(np.median(flow)),
                "added, ms": float(np.median(added)),
                "added, %": barred(float(np.median(percent)), most=bar),
                "spread, points": float(np.ptp(percent)),
            }
        )
    yield Table(f"Inside run_timeseries: {subject.name}", rows, _NOTE.format(REPEATS, steps))


def _net(subject: Subject) -> Any:
    if subject.feeder.solver != "pandapower":
        raise Skipped("it needs the pandapower network.")
    from gridinv.adapters.pandapower.files import read_net

    path = subject.feeder.case.path
    return read_net(path) if path else subject.feeder.net


def _time(net: Any, model: Model, steps: int, recycle: bool | None) -> tuple[float, float]:
    """The seconds in the power flows of one day, and in the rest of the run function."""
    import pandapower as pp
    from pandapower.control import ConstControl
    from pandapower.timeseries import DFData, OutputWriter, run_timeseries

    from gridinv.adapters.pandapower.timeseries import SimulatedRun

    seconds = {"flow": 0.0, "run": 0.0}

    def clocked(key: str, function: Any) -> Any:
        def runpp(net: Any, **options: Any) -> None:  # by this name, matrices may be reused
            start = perf_counter()
            function(net, **options)
            seconds[key] += perf_counter() - start

        return runpp

    net = copy.deepcopy(net)
    day = 0.7 - 0.3 * np.cos(np.linspace(0, 2 * np.pi, steps))
    scaling = pd.DataFrame(np.outer(day, net.load.scaling), columns=net.load.index)
    ConstControl(net, "load", "scaling", net.load.index, net.load.index, DFData(scaling))
    OutputWriter(net, log_variables=[("res_bus_est", "vm_pu", net.bus.index)])
    run = clocked("run", SimulatedRun(model, flow=clocked("flow", pp.runpp)))
    run_timeseries(net, range(steps), run=run, recycle=recycle, verbose=False)
    return seconds["flow"], seconds["run"] - seconds["flow"]
