"""Feeders that nothing was tuned on: pandapower's own, and the unbalanced case."""

from collections.abc import Iterator

from gridinv.adapters.cases import open_case
from gridinv.benchmark.bench import Bench, Feeder, Subject
from gridinv.benchmark.layouts import sparse_sensors
from gridinv.benchmark.parts import shifts, speed
from gridinv.benchmark.tables import Barred, Row, Table

_SHIFTED, _PLAIN = ("case33bw", "CIGRE MV"), ("CIGRE LV", "mv_oberrhein")
_EXACT = ("case14", "case118", "mv_oberrhein", "CIGRE MV", "CIGRE LV", "example_multivoltage")


def subjects(bench: Bench) -> Iterator[Subject]:
    from gridinv.benchmark.peers.pandapower import network

    for net in map(network, (*_SHIFTED, *_PLAIN)):
        feeder = Feeder(open_case(net), bench.options, net)
        yield Subject(feeder, sparse_sensors(feeder.case.grid), "sparse sensors")


def tables(subject: Subject) -> Iterator[Table]:
    if subject.grid.name in _SHIFTED:
        yield from shifts.changes(subject)
        return
    trial, model = subject.trial(), subject.model()
    row = {
        "nodes": len(subject.grid.shown),
        "readings": len(subject.sensors),
        "states": len(model.domains),
        "training, s": subject.training_s[subject.method],
        **shifts.accuracy(trial, model.estimate(trial.readings), (1.25, None)),
    }
    yield Table(f"Accuracy with no change: {subject.name}", [row])


def dropin(_: Subject) -> Iterator[Table]:
    from gridinv.benchmark.peers.pandapower import dropin_error

    rows: list[Row] = [
        {"network": n, "largest error, pu": Barred(dropin_error(n), most=1e-5)} for n in _EXACT
    ]
    yield Table("The drop-in for pandapower, on exact readings", rows)


def unbalanced(subject: Subject) -> Iterator[Table]:
    yield from shifts.changes(subject)
    yield from speed.tables(subject)
