"""`gridinv validate`, and `gridinv train --save-grid`."""

import re
from html import unescape
from pathlib import Path

import numpy as np
import pandapower as pp
import pandas as pd
import pytest
from matplotlib.image import imread

import gridinv
from tests.cases import nets

TOY = "validate --model toy.safetensors --measurements readings.csv"


def test_validate_prints_writes_and_draws(run, toy_files, toy_model, toy_day):
    done = run(f"{TOY} -o table.csv --plot errors.png")
    table = gridinv.validate(toy_model, toy_day.readings)
    assert np.allclose(pd.read_csv("table.csv").error_pu, table.error_pu, rtol=1e-3)
    assert f"{table.error_pu.max():.5f}" in done.stdout.splitlines()[1]
    assert "the other half" in done.stdout and imread("errors.png").std() > 0.05
    assert "in the history too" in run(f"{TOY} --history readings.csv").stdout


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("validate --case ieee8", "Give --measurements"),
        ("validate --measurements readings.csv", "--grid or --model"),
        (f"{TOY} --exact-grid", "with --model"),
        (f"{TOY} --plot errors.txt", ".png"),
        (f"{TOY} -o readings.csv", "overwrite"),
        ("train --case ieee8 -o m.safetensors --save-grid a.json", "without --history"),
        ("train --case ieee8 -o m.safetensors --history none.csv --save-grid a.dss", "in .json"),
    ],
)
def test_a_wrong_option_is_refused_before_any_work(run, toy_files, line, words):
    assert words in run(line, status=2).stderr


def test_a_wrong_ratio_is_mended_in_the_saved_grid_and_shown_in_the_report(run):
    true, filed = nets.substation(), nets.substation()
    true.trafo["vn_lv_kv"] *= 1.04
    filed.trafo["name"] = "<T1>"
    pp.to_json(filed, "filed.json")
    Path("sensors.csv").write_text(
        "name,measurement_type,element_type,element,side,std_dev\n"
        "v0,v,bus,0,,0.001\nv1,v,bus,1,,0.001\nv2,v,bus,2,,0.001\n"
        "p,p,line,0,from,0.02\nq,q,line,0,from,0.02\n"
    )
    day = gridinv.simulate(gridinv.load_grid(true), "sensors.csv", snapshots=192)
    day.readings.to_csv("past.csv")
    case = "--case filed.json --sensors sensors.csv --history past.csv"
    run(f"train {case} -o m.safetensors --save-grid corrected.json --corrections c.csv")
    assert not re.search(r"[1-9]\d{6}", Path("c.csv").read_text())
    corrected = nets.voltages(pp.from_json("corrected.json"))[0]
    assert np.abs(np.abs(corrected) - np.abs(nets.voltages(true)[0])).max() < 0.004
    said = run("estimate --model m.safetensors --measurements past.csv -o e.csv --report page.html")
    notes = gridinv.load_model("m.safetensors").notes
    assert (notes[-1][:30] in said.stdout) == (len(notes) == 1)
    assert (f"has {len(notes)} notes" in said.stdout) == (len(notes) > 1)
    section = Path("page.html").read_text("utf-8").partition(">Corrections</h2>")[2]
    assert "<td>over 99%</td><td>Transformer '<T1>' gives" in unescape(section)
    assert "<T1>" not in section
