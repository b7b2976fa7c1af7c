import io
import stat
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from gridinv.atomic import whole
from gridinv.errors import OutputError
from gridinv.io.results import DECIMALS, RowFormatter, check_target, estimates_writer, write_table

BUSES = pd.Index([150, 7], name="bus")
PHASES = pd.MultiIndex.from_tuples([("=cmd()", "a"), ('x,"y', "b")], names=["bus", "phase"])
TIMES = pd.date_range("2024-01-01", periods=3, freq="D", name="time")


def result(labels, times=TIMES, domain="+solar", dtype=np.float32):
    values = np.random.default_rng(0).normal(size=(6, len(times), 2)).astype(dtype)
    values[:, 1:2] = np.nan
    return SimpleNamespace(
        **{name: pd.DataFrame(v, times, labels) for name, v in zip(DECIMALS, values, strict=True)},
        status=pd.Series("ok", times, dtype="category"),
        domain=pd.Series(domain, times, dtype="category"),
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("labels", [BUSES, PHASES])
@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_estimates_in_blocks(tmp_path, suffix, labels, dtype):
    path, block = tmp_path / f"out.{suffix}", result(labels, dtype=dtype)
    with estimates_writer(path) as write:
        write(block)
        write(result(labels, domain="usual", dtype=dtype))
        assert not path.exists()
    table = pd.read_csv(path, parse_dates=["time"]) if suffix == "csv" else pd.read_parquet(path)
    numbers = ["vm_pu", "va_degree", "p_mw", "q_mvar", "vm_std_pu", "va_std_degree"]
    assert list(table) == ["time", *labels.names, *numbers, "status", "domain"]
    assert list(table.time[:6]) == list(TIMES.repeat(2))
    quote = "'" * (suffix == "csv")
    assert list(table.domain) == [f"{quote}+solar"] * 6 + ["usual"] * 6
    assert list(table.bus[:2]) == ([150, 7] if labels is BUSES else [f"{quote}=cmd()", 'x,"y'])
    for name in numbers:
        assert_allclose(table[name][:6], getattr(block, name).to_numpy().ravel(), atol=1e-6)


@pytest.mark.parametrize("labels", [BUSES, PHASES])
def test_one_snapshot_at_a_time_gives_the_same_table(labels):
    block, stream, rows = result(labels), io.StringIO(), RowFormatter(labels)
    with estimates_writer(stream) as write:
        write(block)
    text = rows.header + "".join(
        rows(str(time), [getattr(block, n).to_numpy()[k] for n in DECIMALS], "ok", "+solar")
        for k, time in enumerate(TIMES)
    )
    assert "nan" not in text + stream.getvalue()
    tables = [pd.read_csv(io.StringIO(t)) for t in (text, stream.getvalue())]
    pd.testing.assert_frame_equal(*tables, atol=1e-6)


def test_times_keep_their_offsets(tmp_path):
    texts = ["2024-10-27 02:30:00+02:00", "2024-10-27 02:30:00+01:00"]
    stamps = [pd.Timestamp(text) for text in texts]
    for name in ("out.csv", "out.parquet"):
        with estimates_writer(tmp_path / name) as write:
            write(result(BUSES, pd.Index(stamps[:1])))
            write(result(BUSES, pd.Index(stamps, dtype=object)))
    assert list(pd.read_csv(tmp_path / "out.csv").time[2::2]) == texts
    assert list(pd.read_parquet(tmp_path / "out.parquet").time[2::2]) == stamps


def test_an_empty_table_keeps_its_header(tmp_path):
    write_table(
        pd.DataFrame({"time": TIMES[:0], "=x": [], "reason": pd.Series(dtype=object)}),
        tmp_path / "t.csv",
    )
    assert (tmp_path / "t.csv").read_text() == "time,'=x,reason\n"


@pytest.mark.parametrize("name", ["out.csv", "out.parquet"])
def test_an_interrupt_leaves_the_old_file_alone(tmp_path, name):
    (tmp_path / name).write_text("old")
    with pytest.raises(KeyboardInterrupt), estimates_writer(tmp_path / name) as write:
        write(result(BUSES))
        raise KeyboardInterrupt
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, "old")]


def test_a_fault_in_the_last_block_leaves_no_file(tmp_path):
    with pytest.raises(OutputError, match="type"), estimates_writer(tmp_path / "o.pq") as write:
        write(result(BUSES, pd.Index([1, 2])))
        write(result(BUSES, pd.Index([2.5, 3])))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "part"), [("out.txt", ".parquet"), ("no/out.csv", "folder"), (".", "folder")]
)
def test_a_bad_target_is_refused(tmp_path, name, part):
    with pytest.raises(OutputError, match=part):
        check_target(tmp_path / name)


def test_permissions_are_ordinary_and_links_are_kept(tmp_path):
    (tmp_path / "plain").touch()
    (tmp_path / "link").symlink_to("new")
    with whole(tmp_path / "link") as draft:
        draft.write_text("text")
        draft.chmod(0o600)
    assert (tmp_path / "new").read_text() == "text"
    assert len({stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()}) == 1
