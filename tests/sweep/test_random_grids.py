"""The sweep's bars, pooled over random small feeders."""

import pytest

from gridinv.benchmark.sweep import CLEAN, FAULTS, Score, Sweep, open_feeder
from tests.sweep.grids import random_grid

GRIDS = {"wls": range(4), "ciirl": range(1)}
# Only a change in the flows above it shows such an outage, and the loads can explain that too.
SEEN = [fault for fault in FAULTS if fault != "unmetered outage"]


@pytest.fixture(scope="module", params=["wls", pytest.param("ciirl", marks=pytest.mark.slow)])
def scores(request):
    sweeps = [Sweep(open_feeder(random_grid(seed)), seed=seed) for seed in GRIDS[request.param]]
    draws = dict.fromkeys(SEEN, 1) | {CLEAN: 3}
    return {
        fault: sum((s.score(request.param, fault, k) for s in sweeps for k in range(n)), Score())
        for fault, n in draws.items()
    }


def test_clean_readings_are_ok_and_covered(scores):
    clean = scores[CLEAN]
    assert (clean.refused, clean.wrong) == (0, 0)
    assert clean.not_ok <= 0.01 * clean.snapshots
    assert clean.covered >= 0.9 * clean.values > 0


def test_no_fault_leaves_trusted_estimates_wrong(scores):
    assert [fault for fault in SEEN if not scores[fault].snapshots] == []
    # While the loads above an outage happen to draw nothing, the next switch up may be named.
    most = dict.fromkeys(scores, 0.02) | {"outage": 0.1}
    assert {f: s.wrong for f, s in scores.items() if s.wrong > most[f] * s.snapshots + 1} == {}


def test_outages_are_found(scores):
    total = sum(scores.values(), Score())
    assert total.found >= 0.95 * total.outages > 0


def test_listed_changes_happened(scores):
    # A fault of a column that plant could explain goes unnamed, and may pass for a move.
    columns = "flipped sign", "swapped columns"
    total = sum((own for fault, own in scores.items() if fault not in columns), Score())
    assert total.changes >= 8
    assert total.happened >= 0.9 * total.changes  # too few to tell that from the sweep's 95%
