"""Networks recovered from OpenDSS's readings, and compared with OpenDSS's truth."""

from dataclasses import replace

import numpy as np
import pytest

from gridinv import load_grid
from gridinv.adapters.opendss.writer import model_script
from gridinv.benchmark.recovery.suburbs import fed_by
from gridinv.benchmark.suburb import street
from gridinv.benchmark.suburb.network import Terminal
from gridinv.errors import OptionError, ReadingError, SensorError
from gridinv.physics.meters import Meters
from gridinv.physics.network import Network
from gridinv.physics.parameters import corrected
from gridinv.physics.powerflow import power_flow
from tests.recovery.histories import (
    PHASES,
    STREET,
    Model,
    groups,
    homes_only,
    phases_of,
    record,
    with_main_meter,
)

CHARGERS = dict.fromkeys(["h2", "h7", "h11", "h17", "h21"], 7.0)


@pytest.fixture(scope="module")
def found():
    return homes_only().recover()


def transformers_of(grid):
    return {bus: name for bus, name in fed_by(grid).items() if bus in phases_of(grid)}


def test_a_street_gets_its_phases_and_its_response(found):
    assert groups(phases_of(found.grid)) == groups(PHASES)
    assert homes_only().missed(found.grid, CHARGERS) < 0.1
    assert homes_only().missed(found.grid, dict.fromkeys(PHASES, -4.0)) < 0.15
    assert len(found.grid.loads) == len(PHASES) and not found.calibration.corrections


def test_the_uncertainty_covers_each_homes_own_response(found):
    homes, rng = list(PHASES), np.random.default_rng(0)
    nodes = [load.port[0] for load in found.grid.loads]

    def own_rises(grid):
        y = np.tile(grid.nominal, (len(homes) + 1, 1))
        y[:, grid.layout.p] = 1e-3 - 5e-3 * np.eye(len(homes) + 1, len(homes))
        v = 230 * np.abs(power_flow(Network(grid), y).x[:, nodes])
        return v.diagonal() - v[-1]

    causes = rng.standard_normal((12, found.uncertainty.factor.shape[1]))
    draws = [own_rises(corrected(found.grid, own)) for own in found.uncertainty.errors(causes)]
    truth = Model(STREET.script())
    true = [truth.rise(homes, {home: -5.0})[k] for k, home in enumerate(homes)]
    spread = np.std(draws, axis=0)
    assert np.mean(np.abs(own_rises(found.grid) - true) < 2 * spread) >= 0.9
    assert np.median(spread / true) < 0.1


def test_the_saved_model_is_the_same_grid(found, tmp_path):
    (tmp_path / "saved.dss").write_text(model_script(found.grid))
    volts = []
    for grid in (found.grid, load_grid(tmp_path / "saved.dss")):
        x = power_flow(Network(grid), grid.nominal[None]).x[0]
        volts.append({load.name: abs(x[load.port[0]]) for load in grid.loads})
    assert volts[1] == pytest.approx(volts[0], abs=2e-6)


def test_gaps_outages_spikes_and_a_reversed_meter_do_no_harm():
    history, rng = homes_only(), np.random.default_rng(1)
    columns = {key: series.copy() for key, series in history.columns.items()}
    for kind in "vpq":
        columns[kind, "h4", ""][:450] = np.nan
        columns[kind, "h9", ""][rng.random(672) < 0.1] = np.nan
    columns["v", "h5", ""][[20, 21, 300]] = 0, 0, 262
    columns["p", "h6", ""][100] = 6553.5
    for kind in "pq":
        columns[kind, "h7", ""] *= -1
    found = replace(history, columns=columns).recover()
    assert groups(phases_of(found.grid)) == groups(PHASES)
    assert history.missed(found.grid, CHARGERS) < 0.12
    assert any("left out" in note and "h5" in note for note in found.notes)


def test_a_meter_with_only_volts_or_only_power_finds_its_phase():
    lacking = {("v", "h13"), ("p", "h17"), ("q", "h17")}
    found = homes_only().only(lambda kind, name, _: (kind, name) not in lacking).recover()
    assert groups(phases_of(found.grid)) == groups(PHASES)
    assert any("service impedance of h17, h13" in note for note in found.notes)


def test_physics_that_no_radial_network_has_is_noticed(found):
    history, rng = homes_only(), np.random.default_rng(0)
    kw = np.column_stack([history.columns["p", home, ""] for home in PHASES])
    columns = history.columns | {
        ("v", home, ""): history.columns["v", home, ""] + kw @ rng.normal(0, 0.15, len(PHASES))
        for home in PHASES
    }
    noticed = [
        any("such as a regulator" in note for note in own.notes)
        for own in (found, replace(history, columns=columns).recover())
    ]
    assert noticed == [False, True]


def test_no_kvar_and_rows_that_are_not_consecutive():
    rows = np.sort(np.random.default_rng(2).permutation(672)[:480])
    history = homes_only().only(lambda kind, *_: kind != "q").rows(rows)
    found = history.recover()
    assert groups(phases_of(found.grid)) == groups(PHASES)
    assert history.missed(found.grid, CHARGERS) < 0.2
    assert any("no kvar" in note for note in found.notes)


def test_homes_with_no_meter_become_unmetered_loads():
    absent = ("h5", "h12", "h15", "h20")
    history = homes_only().only(lambda kind, name, phase: name not in absent)
    grid = history.recover().grid
    assert groups(phases_of(grid)) == groups({h: p for h, p in PHASES.items() if h not in absent})
    assert history.missed(grid, CHARGERS) < 0.15
    assert 1 <= sum(load.kind == "unmetered" for load in grid.loads) <= len(absent)


@pytest.mark.parametrize("declared", [(), ("main",)])
def test_a_meter_at_the_transformer_reads_the_grids_flow(declared):
    history = with_main_meter()
    found = history.recover(declared)
    grid, values = found.grid, history.values[200:204]
    assert set(phases_of(grid)) == set(PHASES)
    y = np.tile(grid.nominal, (len(values), 1))
    assert np.abs(y[0, len(PHASES) : grid.layout.p.stop]).max() < 5e-4  # what it reads beyond them
    for part, columns in zip(
        (grid.layout.p, grid.layout.q), np.hsplit(values[:, :-9], 3)[1:], strict=True
    ):
        y[:, part] = np.pad(columns, ((0, 0), (0, len(grid.loads) - len(PHASES))))
    flow = power_flow(Network(grid), y)
    read = Meters(Network(grid), found.sensors).read(flow.x, flow.y)
    assert read[:, -6:] == pytest.approx(values[:, -6:], abs=3e-4)
    assert read[:, -9:-6] == pytest.approx(values[:, -9:-6], abs=0.015)


def test_a_three_phase_customer_is_one_customer():
    """Three homes on the three phases of nearby joints are read as one meter's channels."""
    one = {PHASES[home]: home for home in ("h1", "h2", "h3", "h4", "h5", "h6")}
    channel = {home: letter for letter, home in zip("bca", one.values(), strict=True)}
    history = homes_only()
    columns = {
        (kind, "shop", channel[name]) if name in channel else (kind, name, ""): series
        for (kind, name, _), series in history.columns.items()
    }
    found = replace(history, columns=columns).recover()
    assert [load.name for load in found.grid.loads].count("shop") == 3
    Meters(Network(found.grid), found.sensors)
    assert history.missed(found.grid, {"h11": 7.0, "h21": 7.0}) < 0.1


def test_records_name_the_phases_and_are_overruled_where_wrong():
    recorded = PHASES | {"h8": "a" if PHASES["h8"] != "a" else "b"}
    history = homes_only()
    columns = {(kind, h, recorded[h]): series for (kind, h, _), series in history.columns.items()}
    transformers = dict.fromkeys(PHASES, "Elm St") | {"h3": "Oak St"}
    found = replace(history, columns=columns).recover(transformers=transformers, ratings=100)
    assert phases_of(found.grid) == PHASES
    assert [(own.kind, own.element, own.learned) for own in found.calibration.corrections] == [
        ("transformer", "h3", "Elm St"),
        ("phase", "h8", PHASES["h8"]),
    ]
    assert history.missed(found.grid, CHARGERS) < 0.1
    Meters(Network(found.grid), found.sensors)
    saved = Model(model_script(found.grid)).dss
    assert saved.Transformers.AllNames() == ["elm_st"]
    amps = saved.Transformers.kVA() / saved.Transformers.kV()
    assert amps == pytest.approx(100 / 0.415, rel=0.005)


def test_two_transformers_in_one_export_are_told_apart():
    other = street(6, seed=5)
    homes = {f"x{home}": Terminal(own.bus, (2,)) for home, own in other.homes.items()}
    one_phase, history = record(replace(other, homes=homes).script(), seed=3), homes_only()
    grid = replace(history, columns=history.columns | one_phase.columns).recover().grid
    assert groups(transformers_of(grid)) == {frozenset(PHASES), frozenset(homes)}
    assert len({phases_of(grid)[home] for home in homes}) == 1
    assert one_phase.missed(grid, {"xh3": 7.0}) < 0.15


def test_a_record_keeps_a_few_homes_on_one_transformer():
    history = record(street(9, seed=1).script(), days=4)
    assert len(set(transformers_of(history.recover().grid).values())) == 3
    grid = history.recover(transformers=dict.fromkeys(history.homes, "T4")).grid
    assert set(transformers_of(grid).values()) == {"T4"}


def split_phase():
    commands = ["Clear", "New Circuit.pole basekv=12.47 bus1=mv mvasc3=50 mvasc1=50"]
    for k, kva in enumerate((25, 25, 50)):
        commands.append(
            f"New Transformer.t{k} phases=1 windings=3 buses=[mv.{k + 1} s{k}.1.0 s{k}.0.2] "
            f"kvs=[7.2 0.12 0.12] kvas=[{kva} {kva} {kva}] %rs=[0.6 1.2 1.2] xhl=2 xht=2 xlt=1.4"
        )
        for j in range(3):
            commands += [
                f"New Line.d{k}{j} phases=2 bus1=s{k}.1.2 bus2=b{k}{j}.1.2 length={0.02 + j / 100} "
                "units=km rmatrix=[0.8|0.25 0.8] xmatrix=[0.4|0.3 0.4] cmatrix=[0|0 0]",
                f"New Load.h{k}{j} phases=1 bus1=b{k}{j}.1.2 kv=0.24 kw=1 vminpu=0.5 vmaxpu=1.5",
            ]
    return record("\n".join(commands), seed=3, nominal_v=240.0)


def test_split_phase_services_read_across_both_legs_or_on_each():
    history = split_phase()
    legs = {
        (kind, home, leg): series / 2 if kind == "v" else series
        for (kind, home, _), series in history.columns.items()
        for leg in (("a", "b") if kind == "v" else ("",))
    }
    grids = history.recover().grid, replace(history, columns=legs, nominal_v=120.0).recover().grid
    for grid in grids:
        assert groups(transformers_of(grid)) == groups({home: home[1] for home in history.homes})
    assert history.missed(grids[0], {"h01": 7.0, "h22": -10.0}) < 0.12
    rises = [Model(model_script(grid)).rise(history.homes, {"h01": 7.0}) for grid in grids]
    assert rises[1] == pytest.approx(rises[0] / 2, abs=0.01)


def test_a_lone_meter_with_solar_is_not_misled_by_the_primary():
    history = record(street(1, seed=4).script(), seed=4, days=84)
    volts, kw = history.columns["v", "h1", ""], history.columns["p", "h1", ""]
    true = Model(history.script).rise(["h1"], {"h1": 1.0})[0]
    assert np.polyfit(kw, volts, 1)[0] / true > 2  # the trap
    assert history.missed(history.recover().grid, {"h1": -5.0}) < 0.15


def _changed(change):
    history = homes_only()
    return replace(history, columns={k: change(k[0], v) for k, v in history.columns.items()})


@pytest.mark.parametrize(
    ("history", "error", "message"),
    [
        (lambda: homes_only().rows(slice(96)), ReadingError, r"at least 144 snapshots \(3 days"),
        (lambda: homes_only().only(lambda k, *_: k != "v"), ReadingError, "No meter gives a volt"),
        (lambda: homes_only().only(lambda k, *_: k != "p"), ReadingError, "its active power"),
        (lambda: replace(homes_only(), nominal_v=400.0), ReadingError, "read about 2.* as 400 V"),
        (lambda: _changed(lambda k, v: v if k == "v" else -v), ReadingError, "export as positive"),
        (
            lambda: replace(
                homes_only(), columns={("v", "h1", p): np.ones(9) for p in ("ab", "bc")}
            ),
            SensorError,
            "between the phases ab, bc",
        ),
    ],
)
def test_a_history_that_cannot_serve_is_refused(history, error, message):
    with pytest.raises(error, match=message):
        history().recover()


def test_a_still_history_is_refused_with_what_would_be_enough():
    rng, history = np.random.default_rng(0), homes_only().only(lambda k, h, _: h in ("h1", "h2"))
    still = {
        key: rng.normal(240, 0.3, 672) if key[0] == "v" else rng.normal(0.5, 0.01, 672)
        for key in history.columns
    }
    with pytest.raises(ReadingError, match=r"move too little.* a kW or more"):
        replace(history, columns=still).recover()
    noisy = {k: rng.normal(v, 2.5 * (k[0] == "v")) for k, v in history.columns.items()}
    with pytest.raises(ReadingError, match=r"About [\d,]+ snapshots \(\d+ days\)"):
        replace(history, columns=noisy).recover()


def test_a_rating_needs_a_transformer():
    with pytest.raises(OptionError, match=r"no transformer or customer 't9'.* are t1"):
        homes_only().only(lambda k, h, _: h in ("h1", "h2", "h3")).recover(ratings={"t9": 100})
