import os
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import gridinv
from gridinv.errors import ModelError, OutputError
from gridinv.io.sensors import sensor_table
from gridinv.trained.codec import digest
from gridinv.trained.modelfile import write_records
from gridinv.trained.schema import FORMAT_VERSION, PARTS, RECORDS
from tests.estimator.trials import trial, with_gaps
from tests.toy import toy_grid, toy_sensors

STORED = Path(__file__).parent / "stored"
TABLES = ("vm_pu", "va_degree", "vm_std_pu", "p_mw", "status", "domain", "taps", "branch_i_ka")


@pytest.fixture
def saved(toy_model, tmp_path):
    toy_model.save(tmp_path / "toy.safetensors")
    return tmp_path / "toy.safetensors"


@pytest.mark.parametrize("kind", ["ciirl", "dipdnn", "wls", "ieee8-3ph"])
def test_a_saved_model_gives_the_same_bits(train_once, kind, tmp_path):
    if kind == "ieee8-3ph":
        pytest.importorskip("opendssdirect")
        model = train_once(kind)
    else:
        model = train_once(toy_grid(), sensor_table(toy_sensors()), method=kind)
    model.save(str(tmp_path / "größe 1.model"))
    loaded = gridinv.load_model(tmp_path / "größe 1.model", device="cpu")
    for name in ("sensors", "method", "domains", "notes"):
        assert getattr(loaded, name) == getattr(model, name)
    readings = with_gaps(trial(model, "none", 40).readings, 0.05)
    expected, found = model.estimate(readings), loaded.estimate(readings)
    for name in TABLES:
        assert getattr(found, name).equals(getattr(expected, name)), name


@pytest.mark.slow
def test_a_cut_or_a_flipped_bit_anywhere_is_refused_by_name(saved):
    data, rng = saved.read_bytes(), np.random.default_rng(0)
    start = 8 + int.from_bytes(data[:8], "little")
    cuts = [data[:end] for end in (0, 5, 100, start, len(data) // 2, len(data) - 1)]
    places = [*range(8), *rng.integers(start, size=60), *rng.integers(start, len(data), 20)]
    flips = [data[:k] + bytes([data[k] ^ 2]) + data[k + 1 :] for k in places]
    for damaged in (*cuts, *flips, data + b"\0"):
        saved.write_bytes(damaged)
        with pytest.raises(ModelError, match=saved.name):
            gridinv.load_model(saved)


@pytest.mark.parametrize(
    "write",
    [
        lambda path: path.write_text("time,v0\n0,1.0\n"),
        lambda path: torch.save({"weight": torch.ones(2)}, path),
        lambda path: save_file({"weight": torch.ones(2)}, path),
        lambda path: save_file({"weight": torch.ones(2)}, path, {"format": "gridinv model"}),
        lambda path: write_records(toy_grid(), path),
        Path.touch,
        Path.mkdir,
        lambda path: None,
    ],
    ids=["text", "torch", "foreign", "no version", "a grid", "empty", "folder", "absent"],
)
def test_what_is_no_model_is_refused_with_a_remedy(write, tmp_path):
    write(tmp_path / "other")
    with pytest.raises(ModelError, match=r"other.*train"):
        gridinv.load_model(tmp_path / "other")


def test_a_newer_format_asks_for_an_upgrade(saved):
    with safe_open(saved, "pt") as file:
        header = file.metadata() | {"version": str(FORMAT_VERSION + 1)}
    save_file(load_file(saved), newer := saved.with_name("newer"), header)
    with pytest.raises(ModelError, match=f"version {FORMAT_VERSION + 1}.*Upgrade"):
        gridinv.load_model(newer)


@pytest.mark.parametrize("change", [('"ciirl"', '"later"'), ('"notes":', '"later":1,"notes":')])
def test_a_whole_file_with_a_later_method_or_field_asks_for_an_upgrade(saved, change):
    with safe_open(saved, "pt") as file:
        header, tensors = file.metadata(), load_file(saved)
    document = tensors["document"].numpy().tobytes().decode().replace(*change)
    tensors["document"] = torch.frombuffer(bytearray(document.encode()), dtype=torch.uint8)
    save_file(tensors, newer := saved.with_name("newer"), header | {"sha256": digest(tensors)})
    with pytest.raises(ModelError, match=r"later.*Upgrade"):
        gridinv.load_model(newer)


@pytest.mark.parametrize(
    ("fault", "error"),
    [(OSError(28, "No space left"), OutputError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_a_save_that_fails_leaves_the_old_file_and_no_other(
    toy_model, tmp_path, monkeypatch, fault, error
):
    def fail(_):
        raise fault

    (path := tmp_path / "model").write_text("old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(error):
        toy_model.save(path)
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]


def test_a_loaded_model_no_longer_needs_its_file(toy_model, saved):
    loaded, readings = gridinv.load_model(saved, device="cpu"), trial(toy_model).readings
    saved.write_bytes(b"")
    assert loaded.estimate(readings).vm_pu.equals(toy_model.estimate(readings).vm_pu)


@pytest.mark.slow
def test_a_saved_model_needs_only_torch_numpy_scipy_pandas_and_safetensors(toy_model, saved):
    readings = with_gaps(trial(toy_model, "all", 100, step=1).readings, 0.05)
    readings.iloc[::10, 3] += 0.05
    readings.to_csv(saved.with_name("in.csv"))
    code = """
import sys
blocked = "pandapower llvmlite numba pyarrow networkx matplotlib click tqdm platformdirs openpyxl"
sys.modules.update(dict.fromkeys([*blocked.split(), "opendssdirect"]))
import gridinv, pandas, torch
model = gridinv.load_model("toy.safetensors", device="cpu")
readings = pandas.read_csv("in.csv", parse_dates=["time"], index_col="time")
for smooth in (True, False):
    result = model.estimate(readings, smooth=smooth)
    result.rejected, result.changes, result.p_mw, result.losses_mw, result.domain
model.estimate_one(readings.iloc[0]), model.module()(torch.tensor(readings.values))
result.vm_pu.to_csv("out.csv")
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=saved.parent, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    found = pd.read_csv(saved.with_name("out.csv"), index_col="time")
    np.testing.assert_allclose(found, toy_model.estimate(readings).vm_pu, atol=2e-5)


@pytest.mark.parametrize(
    "path", sorted(STORED.glob("format-*.safetensors")), ids=lambda path: path.stem
)
def test_a_file_from_an_earlier_release_opens_and_is_still_right(path):
    """See the README beside the files. They are never made again."""
    readings, truth = (
        pd.read_csv(path.with_suffix(f".{kind}.csv"), index_col="time")
        for kind in ("readings", "truth")
    )
    result = gridinv.load_model(path, device="cpu").estimate(readings)
    assert set(result.status) <= {"ok", "corrected"} and len(result.rejected) <= 2
    assert result.domain.tolist() == truth["domain"].tolist()
    for name, spread, most in (
        ("vm_pu", "vm_std_pu", 1e-3),
        ("va_degree", "va_std_degree", 0.03),
    ):
        error = getattr(result, name).to_numpy() - truth.filter(like=name).to_numpy()
        assert np.median(abs(error)) < most  # the transfer leaves one bus beyond every sensor
        assert (abs(error) < 3 * getattr(result, spread).to_numpy() + 1e-4).mean() > 0.9


@pytest.mark.parametrize("path", sorted(STORED.glob("memory-*")), ids=lambda path: path.stem)
def test_a_trackers_memory_from_an_earlier_release_still_holds_the_last_readings(path):
    model = gridinv.load_model(STORED / "format-2-ieee8-wls.safetensors")
    last = pd.read_csv(STORED / "format-2-ieee8-wls.readings.csv", index_col="time").iloc[-1]
    time, one = pd.Timestamp(last.name) + pd.Timedelta("1s"), last.iloc[:1]
    held, afresh = (model.tracker(own).update(time, one).vm_pu for own in (path, None))
    expected = model.estimate_one(last).vm_pu
    assert abs(held - expected).max() < 1e-4 < abs(afresh - expected).max()


def test_there_are_stored_files_of_the_present_format():
    assert list(STORED.glob(f"format-{FORMAT_VERSION}-*.safetensors"))


def test_the_schema_has_a_key_for_every_field_that_a_trained_model_holds():
    only_while_estimating = {"Domain": {"cut", "rivals"}, "Knowledge": {"controls", *PARTS}}
    for tag, (kind, attributes) in RECORDS.items():
        names = list(getattr(kind, "_fields", None) or [own.name for own in fields(kind)])
        if tag == "Knowledge":
            names += [f"{part}.{own.name}" for part in PARTS for own in fields(PARTS[part])]
        assert set(names) - set(attributes.values()) == only_while_estimating.get(tag, set())
