"""From a meter export, and no other file, to voltages and an OpenDSS model."""

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import gridinv
from gridinv.cli import commands
from gridinv.errors import GridinvError
from gridinv.io.records import recorded_transformers
from tests.recovery.histories import PHASES, Model, with_main_meter

LATER = 12


def exported(history):
    """A row for each meter, phase and time. Home h7 counts export as positive."""
    time = pd.to_datetime(history.seconds, unit="s")
    parts = [
        pd.DataFrame(
            {
                "Meter": name,
                "Phase": phase or PHASES[name],
                "Transformer": "Elm St",
                "Time": time,
                "Voltage (V)": volts,
                "Power (kW)": (-1 if name == "h7" else 1) * history.columns["p", name, phase],
                "Reactive (kvar)": (-1 if name == "h7" else 1) * history.columns["q", name, phase],
            }
        )
        for (kind, name, phase), volts in history.columns.items()
        if kind == "v" and name != "h20"
    ]
    return pd.concat(parts)


def run(*words):
    return CliRunner().invoke(commands, [*map(str, words)], catch_exceptions=False)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder, history = tmp_path_factory.mktemp("no-grid"), with_main_meter()
    exported(history.rows(slice(-LATER))).to_csv(folder / "export.csv", index=False)
    files = "--history", folder / "export.csv", "-o", folder / "m.safetensors"
    done = run("train", *files, "--nominal", "230V", "--rating", "h3=0.1MVA")
    assert done.exit_code == 0, done.output
    model = gridinv.load_model(folder / "m.safetensors")
    return model, model.estimate(exported(history.rows(slice(-LATER, None)))), done.output


def test_each_homes_voltage_is_nearer_the_truth_than_its_meter(trained):
    _, result, _ = trained
    history, truth = with_main_meter(), Model(with_main_meter().script)
    homes = [home for home in PHASES if home != "h20"]
    assert sorted(result.load_vm_pu) == sorted(homes) and (result.status == "ok").all()
    true = history.true_volts.iloc[-LATER:][homes].to_numpy()
    errors = 230 * result.load_vm_pu[homes].to_numpy() - true
    assert np.sqrt(np.mean(errors**2)) < 0.15
    assert np.mean(np.abs(errors) < 2 * 230 * result.load_vm_std_pu[homes].to_numpy()) > 0.9
    change = result.what_if({"h21": 0.007}).load_vm_pu - result.load_vm_pu
    assert 230 * change[homes].mean().to_numpy() == pytest.approx(
        truth.rise(homes, {"h21": 7.0}), abs=0.25
    )


def test_the_summary_names_the_transformer_and_the_reversed_meter(trained):
    model, result, text = trained
    assert "transformer Elm St with 20 customers on three phases" in " ".join(text.split())
    assert model.corrections.kind.tolist() == ["sign"] and "h7" in model.corrections.finding[0]
    assert (
        "transformer Elm St" in result.hosting_capacity(["h1"], limits=(0.5, 1.5)).element.iloc[0]
    )


def test_a_snapshot_is_a_whole_model_that_opendss_solves_alike(trained, tmp_path):
    _, result, _ = trained
    result.save_snapshot(3, None, tmp_path / "noon.dss")
    solved = Model((tmp_path / "noon.dss").read_text())
    volts = [solved.volts(home) for home in result.load_vm_pu]
    assert volts == pytest.approx(230 * result.load_vm_pu.iloc[3].to_numpy(), abs=0.05)


def test_a_saved_model_never_replaces_another_script(trained, tmp_path):
    (mine := tmp_path / "master.dss").write_text("New Circuit.mine")
    with pytest.raises(GridinvError, match="not a recovered network"):
        gridinv.save_grid(trained[0], None, mine)
    assert mine.read_text() == "New Circuit.mine"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train --history e.csv", "--nominal 230V"),
        ("train --history e.csv --nominal 230A", "as in 230V"),
        ("train --history e.csv --nominal 0.23", "Give it in volts"),
        ("train --history e.csv --nominal 230V --rating 315", "as in 315kVA"),
        ("train --history e.csv --nominal 230V --save-grid g.json", "end it in .dss"),
        ("train --grid ieee8 --nominal 230V -o m.safetensors", "--nominal cannot be used"),
        ("validate --measurements e.csv", "give --history and --nominal"),
    ],
)
def test_a_wrong_command_says_what_to_give(words, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "e.csv").write_text("Meter,Time,Voltage (V)\nh1,2025-05-05 00:30,230\n")
    done = run(*words.split())
    assert done.exit_code == 2 and message in " ".join(done.output.split())


def test_recorded_transformers_are_read_from_any_table_that_has_them(tmp_path):
    (path := tmp_path / "records.csv").write_text("Transformer ID;Customer\nT 1;h1\n;h2\nT2;h3\n")
    assert recorded_transformers(path, required=True) == {"h1": "T 1", "h3": "T2"}
    path.write_text("Customer;Street\nh1;Elm\n")
    assert recorded_transformers(path, required=False) == {}
    with pytest.raises(GridinvError, match="columns customer and transformer"):
        recorded_transformers(path, required=True)
