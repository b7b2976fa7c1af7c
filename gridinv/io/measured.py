"""The measured values in a JSON dataset of power-grid-model, as a table of readings."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from math import sqrt
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from gridinv import atomic, limits
from gridinv.errors import ReadingError, listing
from gridinv.physics.grid import Grid
from gridinv.physics.quantities import POSITION_STD
from gridinv.physics.sensors import Sensor

ATTRIBUTES = {
    "v": ("u_measured", "V"),
    "va": ("u_angle_measured", "rad"),
    "p": ("p_measured", "W"),
    "q": ("q_measured", "var"),
    "i": ("i_measured", "A"),
    "ia": ("i_angle_measured", "rad"),
}
"""The attribute and the unit of each `measurement_type`. A sensor is named as in `p_401`."""

Row = dict[str, Any]

# What an update may replace, and an estimate depends on. Specified powers and set points are not.
_UPDATED = re.compile(r"\w+_(measured|sigma)|(from_|to_)?status(_[123])?|tap_pos|[gb]1")
_ENDS = {f"{end}_status": f"{end}_node" for end in ("from", "to")}
_ENDS |= {f"status_{k}": f"node_{k}" for k in "123"}
_PLACES = {"id", *_ENDS.values()}
_KEYS = {"version", "type", "is_batch", "data"}
_PHASE_TURNS = np.exp(2j * np.pi / 3 * np.arange(3))


def is_dataset(path: Path) -> bool:
    return _dataset(path) is not None


def _dataset(path: Path) -> dict[str, Any] | None:
    try:
        limits.GRID_BYTES.check(path.stat().st_size, path)
        data = path.read_bytes() if path.is_file() else b""
        content = json.loads(data) if b'"is_batch"' in data else None
    except (OSError, ValueError, RecursionError):
        return None
    return content if isinstance(content, dict) and content.keys() >= _KEYS else None


def balanced(row: Mapping[str, Any]) -> dict[str, float]:
    """What one of the file's sensors measured, by `measurement_type`. NaN is nothing.

    Of three phases, powers add up and magnitudes are averaged, as line to line for a voltage.
    """
    found = {}
    for kind, (attribute, _) in ATTRIBUTES.items():
        value = np.array(row.get(attribute), dtype=float)
        if value.ndim and kind in ("va", "ia"):
            value = np.angle((np.exp(1j * value) * _PHASE_TURNS).sum())
        elif value.ndim:
            value = value.mean() * {"v": sqrt(3), "i": 1}.get(kind, 3)
        found[kind] = float(value)
    return found


def filed_values(data: Mapping[str, Sequence[Row]]) -> str:
    """`Grid.dataset`: of each component of an input dataset, what an update could replace."""
    kept = {
        component: [
            {key: _plain(row[key]) for key in row if key in _PLACES or _UPDATED.fullmatch(key)}
            for row in rows
        ]
        for component, rows in data.items()
    }
    return json.dumps(kept)


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray) else value


def measured_values(
    path: Path, sensors: Sequence[Sensor], grid: Grid | None
) -> tuple[pd.DataFrame, list[str]]:
    """The readings, a row for an input dataset or for each scenario of updates, and notes."""
    by_name = {sensor.name: sensor for sensor in sensors}
    positions = {str(s.element).casefold(): s.name for s in sensors if s.quantity.is_position}
    columns: dict[str, dict[int, float]] = defaultdict(dict)
    unknown: dict[str, None] = {}
    scenarios = _Scenarios(path, grid)
    for k, scenario in enumerate(scenarios):
        for name, kind, value in scenario.values():
            if (sensor := by_name.get(name)) is None:
                unknown[name] = None
                continue
            injected = sensor.element_type == "bus" and sensor.quantity.is_power
            columns[f"{name} [{ATTRIBUTES[kind][1]}]"][k] = -value if injected else value
        for (_, name), (filed, position) in scenario.positions().items():
            if name in positions:
                columns[positions[name]][k] = position
            elif position != filed:
                raise ReadingError(
                    f"{scenario.where} moves {name!r}, and no sensor reads its position. Add a "
                    "position sensor for it, or give that state an input dataset of its own."
                )
        limits.VALUES.check(len(scenarios) * len(columns), path)
    if not columns:
        raise ReadingError(
            f"{path} has no measured value of any of the sensors. Give the dataset that "
            "holds them, such as a batch of updates, and leave out the sensor table."
        )
    notes = [f"These are not sensors, and are unused: {listing(unknown)}."] * bool(unknown)
    return pd.DataFrame(columns, index=range(len(scenarios)), dtype=float), notes


def moved_equipment(path: Path, grid: Grid) -> list[Sensor]:
    """A position sensor for each switch, tap and shunt that a dataset moves."""
    moved = {
        key: None
        for scenario in _Scenarios(path, grid)
        for key, (filed, position) in scenario.positions().items()
        if position != filed
    }
    return [Sensor(name, "position", kind, name, POSITION_STD) for kind, name in moved]


class _Scenarios:
    """As in power-grid-model, each scenario of updates starts from the input dataset."""

    def __init__(self, path: Path, grid: Grid | None) -> None:
        atomic.protect(path)
        if (dataset := _dataset(path)) is None:
            raise ReadingError(
                f"{path} is not a dataset of power-grid-model, and no other .json is read. "
                "Check the path, or save it as .csv, .xlsx or .parquet."
            )
        if dataset["type"] not in ("input", "update"):
            raise ReadingError(f"{path} holds results. Give an input dataset, or updates of it.")
        if dataset["type"] == "update" and not (grid and grid.dataset):
            raise ReadingError(
                f"{path} updates an input dataset, whose values stand where it leaves one out. "
                "Give that dataset as the grid, or train the model on it again."
            )
        self.path, self.grid, self.is_update = path, grid, dataset["type"] == "update"
        self.attributes = dataset.get("attributes") or {}
        self._data = dataset["data"] if dataset["is_batch"] else [dataset["data"]]
        filed = json.loads(grid.dataset if grid and grid.dataset else "{}")
        self.filed = {c: {row["id"]: row for row in rows} for c, rows in filed.items()}

    def __len__(self) -> int:
        return len(self._data)

    def __iter__(self) -> Iterator["_Scenario"]:
        for k, data in enumerate(self._data, 1):
            where = f"{self.path}, scenario {k}"
            try:
                rows = {
                    key: row for c, own in data.items() for key, row in self._rows(c, own, where)
                }
            except (AttributeError, LookupError, TypeError, ValueError) as error:
                raise ReadingError(
                    f"{where}: a row is not as power-grid-model writes it ({error}). Give numbers "
                    "for its values."
                ) from error
            yield _Scenario(self, rows, where)

    def _rows(self, component: str, rows: Any, where: str) -> Iterator[tuple[tuple[str, int], Row]]:
        """In the compact form a row is a list, in the order of the dataset's `attributes`."""
        filed = self.filed.get(component, {})
        rows = [
            dict(zip(self.attributes[component], row, strict=True))
            if isinstance(row, list)
            else row
            for row in rows
        ]
        ids = [row.get("id") for row in rows]
        if None in ids:
            if any(own is not None for own in ids) or len(ids) != len(filed):
                raise ReadingError(
                    f"{where}: a row of {component} has no id. Give each its id, or give none and "
                    f"all {len(filed)} rows, in the order of the input dataset."
                )
            ids = list(filed)
        for own, row in zip(ids, rows, strict=True):
            if self.is_update and own not in filed:
                raise ReadingError(f"{where}: the input dataset has no {component} {own}.")
            merged = dict(filed[own]) if self.is_update else {"id": own}
            for key in filter(_UPDATED.fullmatch, row):
                value = np.array(row[key], dtype=float)
                merged[key] = np.where(np.isnan(value), merged.get(key, np.nan), value).tolist()
            yield (component, own), merged


class _Scenario:
    """The rows that one scenario gives, each with the values that it leaves out."""

    def __init__(self, of: _Scenarios, rows: dict[tuple[str, int], Row], where: str) -> None:
        self._of, self._rows, self.where = of, rows, where

    def values(self) -> Iterator[tuple[str, str, float]]:
        """The sensor's name, the `measurement_type` and the value of all that was measured."""
        filed = self._of.filed if self._of.is_update else {}
        rows = {(c, own): filed[c][own] for c in filed if c.endswith("sensor") for own in filed[c]}
        for (component, own), row in (rows | self._rows).items():
            if not component.endswith("sensor"):
                continue
            changed = self._changed(component, row)
            if any(np.isinf(row[key]).any() for key in row if key.endswith("sigma")):
                continue  # which is how power-grid-model turns a sensor off
            if sigmas := [key for key in changed if key.endswith("sigma")]:
                raise self._refusal(component, own, sigmas)
            for kind, value in balanced(row).items():
                if not np.isnan(value):
                    yield f"{kind}_{own}", kind, value

    def positions(self) -> dict[tuple[str, str], tuple[int, int]]:
        """The filed and the present position of the grid's equipment, by its kind and name."""
        if (grid := self._of.grid) is None or not grid.dataset:
            return {}
        filed = {("switch", own.name): int(own.closed) for own in grid.switches}
        filed |= {("tap", own.name): own.position for own in grid.taps}
        filed |= {("capacitor", own.name): own.position for own in grid.capacitors}
        now = dict(filed)
        for (component, own), row in self._rows.items():
            name, changed = f"{component} {own}", self._changed(component, row)
            if component.endswith(("sensor", "regulator", "fault")) or not changed:
                continue
            moves = _moves(name, self._of.filed[component][own] | row, changed, filed)
            if unread := [key for key in changed if key not in moves]:
                raise self._refusal(component, own, unread)
            now |= {place: position for move in moves.values() for place, position in move.items()}
        return {place: (filed[place], now[place]) for place in filed}

    def _changed(self, component: str, row: Row) -> list[str]:
        filed = self._of.filed.get(component, {}).get(row["id"], {})
        return [
            key
            for key in filed
            if key in row and not np.allclose(row[key], filed[key], 1e-9, 0, equal_nan=True)
        ]

    def _refusal(self, component: str, own: int, keys: list[str]) -> ReadingError:
        return ReadingError(
            f"{self.where} changes {listing(keys)} of {component} {own}, which is the same in "
            "all snapshots. Give that state an input dataset of its own."
        )


def _moves(
    name: str, row: Row, changed: list[str], known: Mapping[tuple[str, str], int]
) -> dict[str, dict[tuple[str, str], int]]:
    """For each changed attribute that the grid's equipment can follow, the positions it sets."""
    ends = {key: f"{name} at {row[node]}" for key, node in _ENDS.items() if key in row}
    moves = {
        key: {("switch", ends[key]): int(bool(row[key]))}
        for key in ends
        if ("switch", ends[key]) in known
    }
    if ("switch", name) in known:  # a link
        moves = {key: {("switch", name): int(all(row[end] for end in ends))} for key in ends}
    for key, kind in (("tap_pos", "tap"), ("status", "capacitor")):
        if (kind, name) in known and key in changed:
            moves[key] = {(kind, name): int(row[key])}
    return moves
