"""Reading and writing the sensor table."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from math import inf, nextafter
from pathlib import Path

import pandas as pd

from gridinv import limits
from gridinv.errors import OptionError, SensorError, listing
from gridinv.io.parsing.tables import open_table
from gridinv.io.results import write_table
from gridinv.physics.grid import Grid, Label
from gridinv.physics.numbering import Numbering
from gridinv.physics.quantities import POSITION_STD, QUANTITIES
from gridinv.physics.sensors import Locator, Sensor
from gridinv.readings.parsing.cells import unescape
from gridinv.readings.parsing.numbers import Numbers
from gridinv.readings.parsing.words import bare, role_of, split_parts
from gridinv.readings.timing.reports import SECOND, span_of, span_text
from gridinv.readings.units import ENERGIES, unit_named, unit_scale

_COLUMNS = (
    "name",
    "measurement_type",
    "element_type",
    "element",
    "side",
    "std_dev",
    "phase",
    "unit",
    "interval",
    "cumulative",
    "element_by",
)
# Only pandapower's own table has all of these, and it holds indices.
_MEASUREMENT = {*_COLUMNS[:6], "value"}
_REQUIRED = ("measurement_type", "element_type", "element")
_FLAGS = dict.fromkeys(("yes", "true", "1", "1.0"), True) | dict.fromkeys(
    ("no", "false", "0", "0.0"), False
)
_HEADERS = {bare(column): column for column in _COLUMNS} | {"units": "unit", "phases": "phase"}
_PHASES = str.maketrans("123", "abc", " -.,l")  # 1, L1, 1.2 and A-B are all in use

Row = dict[str, str]


def read_sensors(
    source: str | Path | pd.DataFrame, grid: Grid | None, nominal_v: float | None = None
) -> tuple[Sensor, ...]:
    """Read a CSV, Excel or Parquet file, or a table like `net.measurement`, and check it.

    With no grid, the elements are taken as they are, and `nominal_v` is 1 pu.

    Raises:
        SensorError: With every fault, by row.
    """
    where = "The sensor table" if isinstance(source, pd.DataFrame) else str(source)
    rows = list(sensor_rows(source, where))
    if not rows:
        raise SensorError(f"{where} has no sensors. Add a row for each.")
    locator, numbers = Locator(grid) if grid else None, Numbers()
    numbers.learn([row["std_dev"] for _, row in rows])
    numbering = (
        Numbering(grid, (own for _, row in rows for own in _unsettled(row, grid))) if grid else None
    )
    taken = {row["name"] for _, row in rows}
    first: dict[str, object] = {}
    sensors, problems = [], []
    for number, row in rows:
        sensor, faults = _sensor(row, locator, numbers, numbering, nominal_v)
        if not sensor.name:
            sensor = replace(sensor, name=_new_name(sensor, taken))
        if sensor.name in first:
            faults.append(f"row {first[sensor.name]} has this name too. Give each its own.")
        if sensor.name == "time":
            faults.append("the readings' time column has this name. Choose another.")
        first.setdefault(sensor.name, number)
        sensors.append(sensor)
        problems += [f"{where}, row {number}, sensor {sensor.name!r}: {fault}" for fault in faults]
    if problems := problems or list(_split_meters(sensors, where)):
        raise SensorError(*problems)
    return tuple(sensors)


def read_meters(source: object) -> dict[str, str] | None:
    """The customer of each meter, if the source is a dict or a table of two columns."""
    if isinstance(source, Mapping):
        rows = list(source.items())
    elif isinstance(source, pd.DataFrame) and source.shape[1] == 2:
        rows = [tuple(source.columns), *source.dropna().itertuples(index=False)]
    elif isinstance(source, str | Path) and Path(source).is_file():
        table = open_table(source, _known_headers, SensorError)
        if len(both := [k for k, cell in enumerate(table.header) if cell]) != 2:
            return None
        blocks = (
            zip(*(b.columns[k].to_pylist() for k in both), strict=True) for b in table.blocks()
        )
        rows = [tuple(table.header[k] for k in both), *chain.from_iterable(blocks)]
    else:
        return None
    pairs = [
        (unescape(str(a)), unescape(str(b))) for a, b in rows if a is not None and b is not None
    ]
    if _known_headers(pairs[0] if pairs else ()) > 1 and "measurementtype" in map(bare, pairs[0]):
        return None
    if pairs and any(role_of(cell) == "name" or bare(cell) in _HEADERS for cell in pairs[0]):
        reverse = re.match("customer|load|element|home|house|premise", bare(pairs[0][0]))
        pairs = [(b, a) if reverse else (a, b) for a, b in pairs[1:]]
    meters = dict(pairs)
    if twice := [meter for meter, customer in pairs if meters[meter] != customer]:
        raise SensorError(f"The meters {listing(twice)} have two customers each. Keep one row.")
    return meters


def _known_headers(cells: Sequence[str]) -> int:
    return sum(bare(cell) in _HEADERS or role_of(cell) == "name" for cell in cells)


def _split_meters(sensors: Sequence[Sensor], where: str) -> Iterator[str]:
    """Sensors of one power at one place are averaged, which import and export must not be."""
    groups = defaultdict[tuple[object, str], list[str]](list)
    for own in (sensor for sensor in sensors if sensor.quantity.is_power):
        place = own.measurement_type, own.element_type, own.element, own.side, own.phase
        groups[place, split_parts(own.name)[0]].append(own.name)
    for (_, meter), names in groups.items():
        if len({split_parts(name)[1].lower() for name in names}) > 1:
            yield (
                f"{where}: {listing(map(repr, names))} are the directions or tariffs of one meter, "
                f"and none is all of its power. Give one row in their place, named {meter!r}. The "
                "readings can stay as they are: import and export are netted, and tariffs added."
            )


def sensor_table(sensors: Sequence[Sensor], grid: Grid | None = None) -> pd.DataFrame:
    """The table that `read_sensors` reads. It has the optional columns only if they are used.

    It says `index` beside each number that may be a name in `grid`, or with no grid in any.
    """
    ambiguous = Numbering(grid).is_ambiguous if grid else lambda _, own: isinstance(own, int)
    rows = [
        vars(sensor)
        | {
            "std_dev": _written_std_dev(sensor),
            "interval": span_text(round(sensor.interval * SECOND)) if sensor.interval else "",
            "cumulative": {True: "yes", False: "no", None: ""}[sensor.cumulative],
            "element_by": "index"
            * (ambiguous(sensor.element_type, sensor.element) or ambiguous("bus", sensor.side)),
        }
        for sensor in sensors
    ]
    table = pd.DataFrame(rows, columns=_COLUMNS)
    return table.drop(columns=[name for name in _COLUMNS[6:] if (table[name] == "").all()])


def write_sensors(sensors: Sequence[Sensor], path: str | Path) -> None:
    """Write a CSV or Parquet file that reads back as the same sensors."""
    write_table(sensor_table(sensors), path)


def _written_std_dev(sensor: Sensor) -> float:
    """`std_dev` in the sensor's own unit, such that scaling it gives the very same float."""
    own = sensor.std_dev / sensor.scale
    choices = (float(f"{own:.15g}"), own, nextafter(own, 0), nextafter(own, inf))
    return next((choice for choice in choices if choice * sensor.scale == sensor.std_dev), own)


def sensor_rows(source: str | Path | pd.DataFrame, where: str) -> Iterator[tuple[object, Row]]:
    """Each row that is not empty: its number, and its text under each of `_COLUMNS`."""
    if isinstance(source, pd.DataFrame):
        named = source.index.name == "name" and "name" not in source
        frames = iter([source.reset_index() if named else source])
    elif isinstance(source, str | Path):
        frames = _frames(Path(source))
    else:
        raise SensorError(f"The sensors are a {type(source).__name__}. Give a path or a DataFrame.")
    count = 0
    for frame in frames:
        columns = _columns(header := list(frame.columns), where)
        frame = frame.iloc[:, list(columns.values())].dropna(how="all")
        count += len(frame)
        blank = dict.fromkeys(_COLUMNS, "") | {
            "element_by": "index" * (set(header) >= _MEASUREMENT)
        }
        kinds = frame.iloc[:, list(columns).index("measurement_type")].astype(str).str.strip()
        if "std_dev" not in columns and not kinds.str.lower().isin(["position"]).all():
            raise SensorError(_lacking(["std_dev"], header, where))
        limits.SENSORS.check(count, where)
        for number, *cells in frame.itertuples(name=None):
            texts = ["" if pd.isna(cell) else unescape(str(cell)) for cell in cells]
            if any(texts):
                yield number, blank | dict(zip(columns, texts, strict=True))


def _frames(path: Path) -> Iterator[pd.DataFrame]:
    if path.is_file():
        limits.SENSOR_BYTES.check(path.stat().st_size, path)
    table = open_table(path, lambda cells: sum(bare(c) in _HEADERS for c in cells), SensorError)
    _columns(table.header, str(path))
    for block in table.blocks():
        cells = {k: column.to_pylist() for k, column in enumerate(block.columns)}
        yield pd.DataFrame(cells, index=block.rows, dtype=object).set_axis(table.header, axis=1)


def _columns(header: Sequence[object], where: str) -> dict[str, int]:
    known = [(_HEADERS[bare(cell)], k) for k, cell in enumerate(header) if bare(cell) in _HEADERS]
    names = [name for name, _ in known]
    problems = [
        f"{where} has the column {name} twice. Keep one."
        for name in _COLUMNS
        if names.count(name) > 1
    ]
    if missing := [name for name in _REQUIRED if name not in names]:
        problems.append(_lacking(missing + ["std_dev"] * ("std_dev" not in names), header, where))
    if problems:
        raise SensorError(*problems)
    return dict(known)


def _lacking(missing: Sequence[str], header: Sequence[object], where: str) -> str:
    return (
        f"{where} has no column {listing(missing)}. Its columns are "
        f"{listing(repr(str(cell)[:40]) for cell in header)}; it needs {listing(_COLUMNS[:6])}."
    )


def _unsettled(row: Row, grid: Grid) -> Iterator[tuple[str, Label]]:
    """The labels of a row that may be names or indices. Equipment with a position has a name."""
    if not row["element_by"] and row["measurement_type"].lower() != "position":
        yield row["element_type"].lower(), _label(row["element"], grid)
        yield "bus", _label(row["side"], grid)


def _sensor(
    row: Row,
    locator: Locator | None,
    numbers: Numbers,
    numbering: Numbering | None,
    nominal_v: float | None,
) -> tuple[Sensor, list[str]]:
    """A row's sensor, and what is wrong with it."""
    grid = locator.grid if locator else None
    faults, position = list[str](), row["measurement_type"].lower() == "position"
    try:
        std_dev = POSITION_STD if position else numbers.one(row["std_dev"])
        if not 0 < std_dev < inf:
            faults.append(f"std_dev is {row['std_dev']!r}. Give the meter's error, above zero.")
    except ValueError as error:
        std_dev = inf
        faults.append(f"std_dev {error}")
    side = "" if row["side"] in ("None", "nan", "-") else row["side"].lower()
    sensor = Sensor(
        name=row["name"],
        measurement_type=row["measurement_type"].lower(),
        element_type=row["element_type"].lower(),
        element=_label(row["element"], grid),
        std_dev=std_dev,
        side=_label(side, grid),
        phase=_phase(row["phase"]),
        interval=_interval(row["interval"], position, faults),
    )
    if (by := row["element_by"].lower()) not in ("", "name", "index"):
        faults.append(
            f"element_by is {row['element_by']!r}. Give name or index, or leave it empty."
        )
    try:
        if numbering and not position:
            element = numbering.index(sensor.element_type, sensor.element, by)
            sensor = replace(sensor, element=element, side=numbering.index("bus", sensor.side, by))
        if locator:
            locator.view(sensor)
        elif sensor.measurement_type not in QUANTITIES:
            raise SensorError(f"measurement_type must be one of {listing(QUANTITIES)}.")
    except SensorError as error:
        faults.append(str(error))
    if row["unit"] and sensor.measurement_type in QUANTITIES:
        try:
            scale = unit_scale(sensor, row["unit"], locator, nominal_v)
            unit = unit_named(row["unit"]) or ""
            sensor = replace(sensor, std_dev=std_dev * scale, unit=unit, scale=scale)
        except SensorError as error:
            faults.append(str(error))
    if flag := row["cumulative"].lower():
        if flag not in _FLAGS:
            faults.append(
                f"cumulative is {row['cumulative']!r}. Give yes or no, or leave it empty."
            )
        elif _FLAGS[flag] and unit_named(row["unit"]) not in ENERGIES:
            faults.append("a cumulative register counts energy. Give its unit, such as kWh.")
        sensor = replace(sensor, cumulative=_FLAGS.get(flag))
    return sensor, list(dict.fromkeys(faults))


def _interval(text: str, position: bool, faults: list[str]) -> float:
    """In seconds."""
    if re.fullmatch(r"[-0.:]*(s|min| days 00:00:00)?", text):
        return 0.0
    if position:
        faults.append("a position holds until the next one, and has no interval. Leave it empty.")
    try:
        return span_of(text, "interval") / SECOND
    except OptionError as error:
        faults.append(str(error))
        return 1.0  # so that its unit is no second fault


def _label(text: str, grid: Grid | None) -> Label:
    """An index or a name. A column of indices with a gap in it is saved as 3.0 for 3."""
    index = re.fullmatch(r"(0|[1-9][0-9]{0,17})([.,]0{1,2})?", text)
    if index is None:
        return text
    return index[1] if not grid or isinstance(grid.nodes[0].bus, str) else int(index[1])


def _phase(text: str) -> str:
    """The letters of the phases. A reading to neutral is one of its phase, and a total of none."""
    text = re.sub(r"[.,]0$", "", text.lower())
    if re.fullmatch(r"[-abcl123 .,]+[ng]?", text):
        text = text.translate(_PHASES).rstrip("ng")
    return "" if text in ("total", "all") else text


def _new_name(sensor: Sensor, taken: set[str]) -> str:
    parts = (
        sensor.measurement_type,
        sensor.element_type,
        sensor.element,
        sensor.side,
        sensor.phase,
    )
    name = stem = "_".join(str(part) for part in parts if part != "")
    count = 1
    while name in taken:
        count += 1
        name = f"{stem}_{count}"
    taken.add(name)
    return name
