"""Errors in a utility's records, from a smart meter at each home."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import gridinv
from gridinv.adapters.corrected import write_corrected
from gridinv.api import load_sensors
from gridinv.benchmark.calibration import customers, draws
from gridinv.benchmark.calibration.truth import judged
from gridinv.benchmark.suburb import simulate, street
from gridinv.benchmark.suburb.network import Cable, Line, Terminal
from gridinv.trained.corrections import Correction, correction_table, new_corrections

pytest.importorskip("opendssdirect")

STREET = street(15, seed=2)


def grid_of(folder, network):
    (folder / "grid.dss").write_text(network.script())
    return gridinv.load_grid(folder / "grid.dss")


def sure(folder, filed, suburb, readings=None):
    grid = grid_of(folder, filed)
    readings = suburb.history if readings is None else readings
    found = draws.findings(grid, load_sensors(suburb.sensors, grid), readings)
    return found[found.probability >= 0.95]


def test_a_misfiled_street_with_gaps_gives_its_phases_and_its_solar_and_nothing_false(tmp_path):
    suburb = simulate(STREET, 1, days=10, further_days=0, missing=0.1)
    found, errors = sure(tmp_path, suburb.misfiled, suburb), suburb.errors
    phases = errors[errors.kind == "phase"].set_index("element").true.to_dict()
    assert found[found.kind == "phase"].set_index("element").learned.to_dict() == phases
    solar = found[found.kind == "generation"].set_index("element").learned
    assert solar.to_dict() == pytest.approx(suburb.solar_kw[suburb.solar_kw > 0].to_dict(), rel=0.2)
    rest = found[~found.kind.isin(["phase", "generation"])]
    filed, true = grid_of(tmp_path, suburb.misfiled), grid_of(tmp_path, STREET)
    assert judged(rest, filed, true, ()).true.all() and found.since.isna().all()


def test_a_change_during_the_history_is_dated_and_one_that_was_undone_is_no_finding(tmp_path):
    def on_next_phase(home):
        old = STREET.homes[home]
        homes = {**STREET.homes, home: Terminal(old.bus, (old.nodes[0] % 3 + 1,))}
        return replace(STREET, homes=homes)

    before = simulate(on_next_phase("h9"), 3, days=8, further_days=0, solar=0)
    after = simulate(on_next_phase("h4"), 3, days=8, further_days=0, solar=0.15)
    readings = pd.concat([before.history.iloc[:144], after.history.iloc[144:]])
    found, date = sure(tmp_path, STREET, after, readings), readings.index[144]
    roofs = after.solar_kw.index[after.solar_kw > 0]
    assert {*zip(found.kind, found.element, strict=True)} == {
        ("phase", "h4"),
        *(("generation", home) for home in roofs),
    }
    assert (found.since - date).abs().max(skipna=False) < pd.Timedelta("1D")
    assert abs(found.since[found.kind == "phase"].item() - date) <= pd.Timedelta("4h")


def row_of_homes(cables):
    """A home at the end of each span."""
    spans = [(f"n{k}", f"n{k + 1}") for k in range(len(cables))]
    lines = tuple(
        Line(f"l{k}", (Terminal(start, (1, 2, 3)), Terminal(end, (1, 2, 3))), cable, 0.06)
        for k, ((start, end), cable) in enumerate(zip(spans, cables, strict=True))
    )
    homes = {f"h{k}": Terminal(end, (k % 3 + 1,)) for k, (_, end) in enumerate(spans)}
    return replace(STREET, lines=lines, homes=homes)


def test_a_stretch_of_thinner_cable_is_one_finding(tmp_path):
    true = row_of_homes(4 * ["al240"] + 7 * ["al95"] + 4 * ["al240"])
    suburb = simulate(true, 0, days=10, further_days=0, solar=0)
    (row,) = sure(tmp_path, row_of_homes(15 * ["al240"]), suburb).itertuples()
    assert row.kind == "resistance" and row.learned / row.filed == pytest.approx(2.5, rel=0.15)
    assert len({*row.elements.split("; ")} ^ {f"l{k}" for k in range(4, 11)}) <= 1


@pytest.mark.parametrize(
    ("added", "words"), [(np.diag([0, 0.15, 0]), "in phase b"), (np.full((3, 3), 0.3), "neutral")]
)
def test_one_conductor_with_more_resistance_is_named(tmp_path, added, words):
    filed = row_of_homes(12 * ["al95"])
    true = replace(filed, cables={"al95": Cable(STREET.cables["al95"].ohm_km + added, 0)})
    (row,) = sure(tmp_path, filed, simulate(true, 0, days=7, further_days=0, solar=0)).itertuples()
    assert row.element == "al95" and words in row.finding
    assert row.learned - row.filed == pytest.approx(added.max(), rel=0.2)


def test_a_meter_of_another_street_is_named_and_not_recalibrated(tmp_path):
    suburb, other = (simulate(STREET, k, days=7, further_days=0, solar=0) for k in (0, 1))
    readings = suburb.history.assign(**{f"{k}_h5": other.history[f"{k}_h11"] for k in "vpq"})
    (row,) = sure(tmp_path, STREET, suburb, readings).itertuples()
    assert (row.kind, row.element, row.filed, row.learned) == ("transformer", "h5", "t1", "")


def test_a_lasting_misfit_that_no_fault_explains_accuses_nothing(tmp_path):
    """Each voltmeter drifts with the time of day in its own way, as with its temperature."""
    suburb, rng = simulate(STREET, 0, days=40, further_days=0, solar=0), np.random.default_rng(0)
    readings, turn = suburb.history.copy(), 2 * np.pi * np.arange(40 * 48)[:, None] / 48
    volts = readings.filter(like="v_").columns
    readings[volts] += 0.3 * np.sin(turn + rng.uniform(0, 2 * np.pi, len(volts)))
    assert sure(tmp_path, STREET, suburb, readings).empty


def lane(poles=10):
    """A primary with a single-phase transformer and three homes at each pole."""
    script = ["New Circuit.lane basekv=12.47 bus1=p0", "New LineCode.drop nphases=1 r1=0.8 x1=0.2"]
    for k in range(1, poles + 1):
        script += [
            f"New Line.span{k} bus1=p{k - 1} bus2=p{k} r1=4 x1=2 r0=8 x0=6 length=1.5",
            f"New Transformer.t{k} phases=1 buses=[p{k}.{k % 3 + 1} s{k}.1] kvs=[7.2 0.24] "
            "kvas=[25 25] xhl=2 %loadloss=1.5",
        ]
        for home in (f"h{k}{own}" for own in "abc"):
            script += [
                f"New Line.to_{home} phases=1 bus1=s{k}.1 bus2={home}.1 linecode=drop length=0.03",
                f"New Load.{home} phases=1 bus1={home}.1 kv=0.24 kw=2 vminpu=0.5 vmaxpu=1.5",
            ]
    return "\n".join([*script, "Set VoltageBases=[12.47 0.415]", "CalcVoltageBases", ""])


def test_homes_on_other_transformers_and_transformers_on_other_phases_are_saved(tmp_path):
    (master := tmp_path / "lane.dss").write_text(lane())
    case = customers.misfiled(gridinv.load_grid(master), 0, days=10)
    params = draws.calibrated(gridinv.load_grid(master), case.sensors, case.history)
    found = correction_table(params.calibration.corrections).query("probability >= 0.95")
    learned = found.set_index(["kind", "element"]).learned.to_dict()
    sizes = {key: pytest.approx(kw, rel=0.2) for key, kw in case.errors.items() if "gen" in key[0]}
    assert learned == case.errors | sizes and len(learned) == 8

    write_corrected(master, params.calibration.edits, params.grid, tmp_path / "edits.dss")
    (tmp_path / "both.dss").write_text("Redirect lane.dss\nRedirect edits.dss\n")
    saved = gridinv.load_grid(tmp_path / "both.dss")
    assert customers.ends(saved) == customers.ends(case.true)
    plant = {saved.nodes[own.port[0]].bus: 1e3 * own.rating for own in saved.loads if own.rating}
    solar = {name: kw for (kind, name), kw in learned.items() if kind == "generation"}
    assert plant == pytest.approx(solar, rel=0.01)


def test_a_finding_is_new_unless_an_earlier_one_says_the_same_of_any_of_its_elements():
    def finding(kind, filed, learned, *elements):
        return Correction(kind, elements[0], filed, learned, np.nan, 1, "", elements=elements)

    earlier = [finding("resistance", 1, 2, "l1", "l2"), finding("phase", "a", "b", "h1")]
    same = [finding("resistance", 1, 1.8, "l2", "l3"), finding("phase", "a", "b", "h1")]
    new = [finding("resistance", 1, 0.5, "l1"), finding("phase", "a", "c", "h1")]
    assert new_corrections(same + new, earlier) == new
