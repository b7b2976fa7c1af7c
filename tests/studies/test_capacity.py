"""Hosting capacity and envelopes, against searches in OpenDSS and pandapower's power flow."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import gridinv
from gridinv.benchmark.suburb.searches import Searches
from gridinv.errors import OptionError
from gridinv.studies import sharing
from gridinv.studies.limits import reach

VOLTS = "216.2V", "253V"
SIGNS = {"export": -1, "import": 1}


@pytest.fixture(scope="module")
def truth(town):
    return Searches(replace(town.suburb, readings=town.readings))


@pytest.mark.parametrize("direction", SIGNS)
def test_capacity_is_that_of_a_search_in_opendss(town, truth, direction):
    shape = town.suburb.sun[truth.time] if direction == "export" else pd.Series(1.0, truth.time)
    true = truth.capacities(SIGNS[direction], shape.to_numpy()).to_numpy() / 1e3
    exact, tolerant = (
        result.hosting_capacity(limits=VOLTS, direction=direction, shape=shape)
        for result in (town.exact, town.tolerant)
    )
    assert exact.p_mw.to_numpy() == pytest.approx(true, rel=0.02)
    assert (tolerant.safe_p_mw < exact.safe_p_mw).all() and (exact.safe_p_mw < true).all()
    assert (tolerant.safe_p_mw > 0.6 * true).all()
    assert (shape[exact.time] > 0).all()


@pytest.mark.parametrize("direction", SIGNS)
def test_envelopes_hold_whichever_customers_use_them(town, truth, direction):
    homes, sign = town.suburb.homes[2:], SIGNS[direction]
    equal, total = (
        1e3 * town.exact.envelopes(homes, limits=VOLTS, direction=direction, share=share)
        for share in ("equal", "total")
    )
    assert (equal.h3 / truth.equal_envelopes(homes, sign)).between(0.9, 1.003).all()
    assert (total.sum(axis=1) > 1.1 * equal.sum(axis=1)).all()
    rng = np.random.default_rng(0)
    for table in (equal, total):
        assert truth.broken(1.2 * table, sign).all()
        assert not any(
            truth.broken(0.995 * table * (rng.random(10) < 0.8), sign).any() for _ in range(5)
        )


def test_what_one_cannot_use_goes_to_the_others(town):
    most = {"h10": 0.001, "h11": 0.05, "h12": 0.1}
    equal, shared = (
        town.exact.envelopes(list(most), limits=VOLTS, share=share, most_mw=most)
        for share in ("equal", "proportional")
    )
    assert equal.h10.to_numpy() == pytest.approx(0.001, rel=0.015)
    assert (equal.h11 == equal.h12).all() and (equal.h11 > 0.003).all()
    assert (shared.h12 / shared.h10).to_numpy() == pytest.approx(100)


def test_shares_by_hand():
    slopes, room = np.array([[1.0, 2, 0], [0, 1, 4]]), np.array([[6.0, 10]])
    assert sharing.equal(slopes, room, np.array([[9.0, 1, 9]])).tolist() == [[2.25, 1, 2.25]]
    assert sharing.total(slopes, room, np.full((1, 3), 9.0))[0] == pytest.approx([6, 0, 2.5])


def test_reach_is_the_first_crossing():
    rng = np.random.default_rng(0)
    w, slope = 1 + rng.uniform(-0.09, 0.09, 200) + 0j, np.exp(2j * np.pi * rng.random(200))
    steps = np.linspace(0, 3, 30001)[:, None]
    first = steps[(np.abs(np.abs(w + steps * slope) - 1) > 0.1).argmax(0), 0]
    assert reach(w, slope, np.array(0.9), np.array(1.1)) == pytest.approx(first, abs=2e-4)


@pytest.mark.parametrize(
    ("options", "limit", "mvar"),
    [
        ({"limits": (0.9, 1.03)}, "high voltage", 0),
        ({"limits": ("18kV", "20.6 kV"), "power_factor": 0.98}, "high voltage", 0.2031),
        ({"limits": (0.9, 1.03), "volt_var": True}, "high voltage", 0.44 / 6),
        ({"limits": (0.9, 1.2)}, "rating", 0),
    ],
)
def test_at_its_capacity_a_bus_is_at_its_limit_in_pandapower(ring, options, limit, mvar):
    import pandapower as pp

    row = ring.result.hosting_capacity([5, 4], shape=[0, 0.5, 0], **options).loc[5]
    mvar *= 1 if "volt_var" in options else 0.5
    net = ring.second(lambda net: pp.create_load(net, 5, -row.p_mw / 2, mvar * row.p_mw))
    assert (row.limit, row.time) == (limit, ring.readings.index[1])
    if limit == "rating":
        assert net.res_line.loading_percent.max() == pytest.approx(100, abs=0.2)
        assert row.element == f"line {net.res_line.loading_percent.idxmax()}"
    else:
        assert net.res_bus.vm_pu[5] == pytest.approx(1.03, abs=1e-4) and row.element == "quarry"


def test_a_limit_that_is_broken_already_gives_zero_and_the_reason(ring):
    table = ring.result.hosting_capacity(limits=(0.9, 0.995))
    assert not table.p_mw.any() and not table.safe_p_mw.any()
    worst = ring.result.load_vm_pu.stack().idxmax()
    assert table.iloc[0, 2:].tolist() == [
        "high voltage",
        *worst[::-1],
        "this limit is broken already",
    ]


def test_an_overload_takes_the_capacity_only_of_those_who_bear_on_it(town):
    after, options = town.exact.what_if({"h1": 0.03}), {"limits": (0.7, 1.1), "direction": "import"}
    table = after.hosting_capacity(["h1", "h12"], **options)
    assert (table.p_mw.h1, table.element.h1) == (0, "line s1") and table.safe_p_mw.h12 > 0.005
    assert after.envelopes(["h12"], **options).h12.all()


def test_places_that_no_limit_or_no_supply_reaches(ring):
    after = ring.result.what_if(switches={"spur": False})
    table = after.hosting_capacity([0, "quarry", "mill"], limits=(0.9, 1.1))
    assert table.p_mw.tolist()[:2] == [np.inf, 0] and table.limit.tolist()[:2] == [
        "none",
        "no supply",
    ]
    envelopes = after.envelopes(["quarry", "mill"], limits=(0.9, 1.1))
    assert not envelopes.quarry.any() and envelopes.mill.all()


def test_voltage_collapse_is_a_limit(town):
    unrated = replace(
        town.exact.grid, branches=tuple(replace(b, rated_ka=()) for b in town.exact.grid.branches)
    )
    model = gridinv.train(unrated, town.suburb.sensors, method="wls", exact_grid=True)
    result = model.estimate(town.readings.iloc[:1])
    table = result.hosting_capacity(["h12"], limits=(0, 2), direction="import")
    assert table.limit.h12 == "no solution" and "only the voltage" in table.attrs["notes"][1]
    statuses = [result.what_if({"h12": k * table.p_mw.h12}).status.iloc[0] for k in (0.99, 1.05)]
    assert statuses == ["ok", "failed"]
    envelope = result.envelopes(["h12"], limits=(0, 2), direction="import").iloc[0, 0]
    assert 0.4 < envelope / table.p_mw.h12 < 1.02


def test_a_failed_snapshot_gives_no_generous_figure(town):
    model, readings = town.models[0], town.readings.copy()
    readings.loc[town.exact.hosting_capacity(limits=VOLTS).time.h12] = np.nan
    few = model.estimate(readings)
    assert not few.hosting_capacity(limits=VOLTS).safe_p_mw.any()
    envelopes = few.envelopes(["h12"], limits=VOLTS)
    assert list(envelopes.h12 == 0) == list(few.status == "failed")

    day = town.suburb.further / np.append(town.suburb.gains, np.ones(24))
    whole = model.estimate(day).hosting_capacity(limits=(0.8, 1.1))
    day.loc[whole.time.h12] = np.nan
    gap = model.estimate(day).hosting_capacity(limits=(0.8, 1.1))
    assert (gap.safe_p_mw / whole.p_mw).between(0.2, 1).mean() > 0.9
    assert gap.safe_p_mw.h12 < whole.safe_p_mw.h12 < gap.p_mw.h12


def test_a_trackers_snapshot_has_envelopes(ring):
    time = ring.readings.index[0]
    live = ring.model.tracker().update(time, ring.readings.iloc[0]).result.envelopes(["wind"])
    assert live.wind[time] == pytest.approx(ring.result.envelopes(["wind"]).wind[time], rel=0.02)


@pytest.mark.parametrize(
    ("study", "options", "words"),
    [
        ("hosting_capacity", {"limits": (216, 253)}, "with their unit"),
        ("hosting_capacity", {"limits": ("216V", "253V")}, "suit no connection"),
        ("hosting_capacity", {"limits": ("0.95pu", "253V")}, "cannot be used"),
        ("hosting_capacity", {"limits": ("0.9", "21kV")}, "cannot be used"),
        ("hosting_capacity", {"limits": ("6%", "10%")}, "cannot be used"),
        ("hosting_capacity", {"shape": 0}, "above zero"),
        ("hosting_capacity", {"risk": 5}, "0.05 for 5%"),
        ("hosting_capacity", {"volt_var": [(240, 0), (253, -0.4)]}, "rising voltages in pu"),
        ("envelopes", {"direction": "up"}, "export or import"),
        ("envelopes", {"share": "proportional"}, "the most that each"),
        ("envelopes", {"most_mw": {"mill": 1}}, "no value for farm"),
    ],
)
def test_a_wrong_request_is_named(ring, study, options, words):
    with pytest.raises(OptionError, match=words):
        getattr(ring.result, study)(["farm"], **options)


def test_envelopes_from_a_forecast_are_smaller_than_from_readings(town):
    ahead, now = (
        result.envelopes(["h11", "h12"], limits=(0.8, 1.12)).h12
        for result in (town.models[0].estimate(None, profiles=town.exact.load_p_mw), town.exact)
    )
    assert (ahead / now).between(0.3, 1).all()
