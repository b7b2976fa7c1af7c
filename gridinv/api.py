"""The functions of the Python interface that join files, adapters and the estimator."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd

from gridinv.adapters.cases import list_cases, load_grid, open_case, sensor_file
from gridinv.adapters.corrected import write_corrected
from gridinv.adapters.recovered import is_recovered, write_model
from gridinv.calibration.history import FEWEST_SNAPSHOTS, History
from gridinv.engines.hardware import choose_device
from gridinv.errors import OptionError, ReadingError, SensorError, listing
from gridinv.inference.proposers.outages import blind_spots
from gridinv.model.model import Model
from gridinv.physics.arrays import Reals
from gridinv.physics.grid import Grid
from gridinv.physics.sensors import Sensor
from gridinv.priors.tolerances import choose_tolerances
from gridinv.readings.options import ReadOptions
from gridinv.readings.record import Readings
from gridinv.readings.times import minutes, seconds, time_order
from gridinv.recovery import Ratings
from gridinv.simulation import as_telemetry, make_scenario, noisy
from gridinv.simulation.streams import whole_number
from gridinv.trained.parameters import METHODS
from gridinv.training.learning import learn
from gridinv.training.no_grid import learn_without_grid

SensorSource: TypeAlias = str | Path | pd.DataFrame | Mapping[str, str] | None
ReadingSource: TypeAlias = str | Path | Sequence[str | Path] | pd.DataFrame | Readings

_NOMINAL_V = 50, 50_000


def load_sensors(
    sensors: SensorSource,
    grid: Grid,
    readings: ReadingSource | None = None,
    notes: list[str] | None = None,
    **options: Any,
) -> tuple[Sensor, ...]:
    """The sensors of a built-in set's name, a file or a table. None is the case's own.

    With none, or with only each meter's customer, they are those of the export in `readings`, which
    is read with `options`. `notes` is then told how they were chosen.
    """
    from gridinv.io.measured import moved_equipment
    from gridinv.io.readings import is_export, reading_files, survey_export  # loads pyarrow
    from gridinv.io.sensors import read_meters, read_sensors

    meters, export = read_meters(sensors), None if isinstance(readings, Readings) else readings
    if meters is None and sensors is not None:
        named = isinstance(sensors, str) and _names_a_set(sensors, grid)
        return read_sensors(sensor_file(grid.case, sensors) if named else sensors, grid)  # type: ignore[arg-type]
    if meters is None and (grid.sensors or grid.case):
        own = grid.sensors or read_sensors(sensor_file(grid.case, None), grid)
        if grid.dataset and export is not None and not isinstance(export, pd.DataFrame):
            updates = [path for path in reading_files(export) if path.suffix.lower() == ".json"]
            own = tuple(
                dict.fromkeys([*own, *(s for u in updates for s in moved_equipment(u, grid))])
            )
        if export is None or not is_export(export, own, grid, **options):
            return own
    if export is None:
        lack = (
            "A list of meters needs their export"
            if meters
            else f"Grid {grid.name!r} has no built-in sensors"
        )
        raise SensorError(
            f"{lack}. Give a sensor file or a table, or a meter export as the readings."
        )
    found = survey_export(export, grid, meters, **options)
    if notes is not None:
        notes += found.notes
    return found.sensors


def find_sensors(
    readings: ReadingSource, grid: Any, meters: SensorSource = None, **options: Any
) -> pd.DataFrame:
    """The sensor table of a meter export, with how it was made in `attrs["notes"]`.

    Args:
        meters: The customer of each meter, as a dict, a table or a file of two columns. By default
            a meter's name is its customer's.
        options: How the export is read, as in `Model.estimate`.
    """
    from gridinv.io.sensors import sensor_table

    grid, notes = load_grid(grid), list[str]()
    table = sensor_table(load_sensors(meters, grid, readings, notes, **options), grid)
    table.attrs["notes"] = tuple(notes)
    return table


def _names_a_set(text: str, grid: Grid) -> bool:
    if grid.case and text in list_cases()[grid.case].sensor_sets:
        return True
    return not Path(text).suffix and not Path(text).exists()


def train(
    grid: Any,
    sensors: SensorSource = None,
    *,
    method: str = "ciirl",
    history: ReadingSource | None = None,
    exact_grid: bool | None = None,
    tolerances: Mapping[str, float] | None = None,
    seed: int = 0,
    device: str = "auto",
    states: Sequence[Mapping[str, bool]] | None = None,
    known: Sequence[str] = (),
    nominal_v: float | None = None,
    transformers: str | Path | pd.DataFrame | Mapping[str, str] | None = None,
    transformer_kva: Ratings = None,
    progress: Callable[[float], None] | None = None,
    **options: Any,
) -> Model:
    """Train an estimator on simulated snapshots of a grid.

    Args:
        grid: Anything that `load_grid` takes. With None, it is recovered from `history`.
        sensors: A built-in set's name, a file or a table. None is a built-in case's default,
            or those of a meter export in `history`.
        method: `ciirl`, `dipdnn` or `wls`.
        history: Recorded readings: a table, or files and folders. They show what is wrong with
            the grid and the meters, and how the feeder's own loads behave.
        exact_grid: Take the grid and the meters' gains as exact. By default a built-in case is.
        tolerances: Sizes in place of the usual ones, such as `{"length": 0.05}`.
        device: `auto`, `cpu` or `cuda`.
        states: The switching states to know, besides the normal one, in place of those that
            gridinv finds. Each names the switches that differ, with True for closed.
        known: The switches that are known to stay in their normal position.
        nominal_v: With no grid: the volts that are 1 pu, in the voltmeters' own sense.
        transformers: With no grid: the one on record for each customer, as a dict, a table or a
            file. By default, a column of the sensor table or of the export says so, if any does.
        transformer_kva: With no grid: the rating of every transformer; or a dict, by the name of
            a transformer or of one of its customers.
        progress: Is called with the share done, from 0 to 1.
        options: How the history is read, as in `Model.estimate`.
    """
    if method not in METHODS:
        raise OptionError(f"Method {method!r} is unknown. Use one of {listing(METHODS)}.")
    if method != "ciirl" and states:
        raise OptionError(f"The method {method} knows only the normal switching state. Use ciirl.")
    if method == "wls" and history is not None:
        raise OptionError("The method wls learns nothing from history. Use ciirl.")
    where, seed, progress = choose_device(device), whole_number("seed", seed, 0), progress or _idle
    by_size = device == "auto"
    if grid is None:
        if states or known or exact_grid or tolerances:
            raise OptionError("With no grid, there are no switches and no tolerances to give.")
        notes = list[str]()
        meters, records = load_meters(sensors, history, nominal_v, transformers, notes, **options)
        assert history is not None and nominal_v is not None
        params = learn_without_grid(
            meters,
            _history(*load_readings(history, meters, None, notes, **options), fewest=0),
            nominal_v,
            transformers=records,
            ratings=transformer_kva,
            method=method,
            seed=seed,
            device=where,
            progress=progress,
        )
        return Model(replace(params, notes=(*notes, *params.notes)), where, by_size)
    if (nominal_v, transformer_kva) != (None, None) or transformers is not None:
        raise OptionError(
            "The grid file gives the nominal voltage and the transformers. Give those only when "
            "there is no grid."
        )
    grid = load_grid(grid)
    sizes, notes = choose_tolerances(grid, exact_grid, tolerances), list[str]()
    meters = load_sensors(sensors, grid, history, notes, **options)
    if ReadOptions.of(**options).every and history is None:
        raise OptionError("every says how a history is read. Give one, or pass it to estimate.")
    past = None
    if history is not None:
        past = _history(*load_readings(history, meters, grid, notes, **options))
    params = learn(
        grid,
        meters,
        method=method,
        seed=seed,
        device=where,
        states=states,
        known=[known] if isinstance(known, str) else known,
        tolerances=sizes,
        history=past,
        progress=progress,
    )
    told = *notes, *params.notes, *blind_spots(params)
    return Model(params if told == params.notes else replace(params, notes=told), where, by_size)


def _idle(_: float) -> None:
    """Progress that nobody watches."""


def load_meters(
    sensors: SensorSource,
    history: ReadingSource | None,
    nominal_v: float | None,
    transformers: str | Path | pd.DataFrame | Mapping[str, str] | None,
    notes: list[str],
    **options: Any,
) -> tuple[tuple[Sensor, ...], dict[str, str]]:
    """As `load_sensors`, with no grid. Also the transformer on record for each customer."""
    from gridinv.io.readings import survey_export
    from gridinv.io.records import recorded_transformers
    from gridinv.io.sensors import read_meters, read_sensors

    if history is None or nominal_v is None:
        raise OptionError(
            "Give a grid. Or, to recover one from smart meters, give their history and the nominal "
            "voltage of their readings, such as 230 V."
        )
    if not isinstance(nominal_v, Real) or not _NOMINAL_V[0] <= nominal_v <= _NOMINAL_V[1]:
        raise OptionError(
            f"The nominal voltage cannot be {nominal_v!r}. Give it in volts, such as 230 or 240."
        )
    customers = read_meters(sensors)
    listed: Any = history if customers is not None or sensors is None else sensors
    if listed is sensors:
        found = read_sensors(listed, None, nominal_v)
    else:
        survey = survey_export(listed, None, customers, nominal_v, **options)
        found = survey.sensors
        notes += survey.notes
    given = transformers is not None
    records = recorded_transformers(transformers if given else listed, required=given)
    records = {(customers or {}).get(meter, meter): name for meter, name in records.items()}
    if records and not records.keys() & {str(sensor.element) for sensor in found}:
        raise SensorError(
            f"The transformers are given for {listing(records, 3)}, and none of those is a meter "
            "of the history. Use the meters' own names."
        )
    return found, records


def save_grid(model: Model, grid: Any, path: str | Path) -> None:
    """Write the grid with the model's corrections, for the tool that it came from.

    Args:
        grid: The file, built-in name or pandapower network that the model was trained on, or None.
        path: A `.json` file for pandapower. For OpenDSS, a `.dss` script of edits to run after
            the case's own. A grid that was recovered is written as a whole OpenDSS model.
    """
    if is_recovered(model.grid):
        write_model(model.grid, Path(path))
        return
    if (edits := model.params.calibration.edits) is None:
        raise OptionError("The model has no corrections to save. Train it with a history.")
    write_corrected(grid, edits, model.grid, Path(path))


def load_readings(
    source: ReadingSource,
    sensors: Sequence[Sensor],
    grid: Grid | None,
    notes: list[str],
    **options: Any,
) -> tuple[pd.Index, Reals]:
    """The times, and the values of those very times in pandapower's units. It adds to `notes`."""
    if not isinstance(source, Readings):
        from gridinv.io.readings import read_readings

        read = read_readings(source, sensors, grid=grid, **options)
        source = read.aligned
        notes += read.notes
    found = source.simultaneous(sensors)
    notes += found.notes
    return found.time, found.values


def _history(time: pd.Index, values: Reals, fewest: int = FEWEST_SNAPSHOTS) -> History:
    if len(values) < fewest:
        raise ReadingError(
            f"The history has {len(values)} snapshots. Give at least {FEWEST_SNAPSHOTS}; "
            "a few weeks are better."
        )
    order = time_order(time)
    at = seconds(time)
    at = None if at is None else at[order]
    return History(values[order], at, minutes(time)[order], time=time[order])


@dataclass(frozen=True)
class Simulation:
    """Simulated readings and the truth behind them. The tables are laid out as a `Result`'s."""

    readings: pd.DataFrame
    vm_pu: pd.DataFrame
    va_degree: pd.DataFrame
    switches: pd.DataFrame
    taps: pd.DataFrame
    capacitors: pd.DataFrame


def simulate(
    grid: Any,
    sensors: SensorSource = None,
    *,
    shift: str = "none",
    snapshots: int = 96,
    seed: int = 0,
    start: int = 0,
    end: int | None = None,
    every: str | pd.Timedelta = "15min",
    controls: bool = False,
    profiles: bool = False,
    telemetry: bool = False,
) -> Simulation:
    """Simulate noisy readings.

    Args:
        grid: Anything that `load_grid` takes. The truth comes from pandapower or OpenDSS, or for
            a `Grid` from gridinv's own power flow, which is hundreds of times faster.
        shift: The change that nobody reports, such as `solar` or `transfer`.
        start, end: The first snapshot that the change applies to, and the first that it no longer
            does. By default an `outage` lasts two hours, and any other change stays.
        every: The time between snapshots.
        controls: Regulators and capacitors move under their controls.
        profiles: Loads and plant follow the model's own profiles, where they have one.
        telemetry: `readings` has a row for each, as `time`, `name` and `value`, with stamps seconds
            apart and positions only when they change. Estimate from it with the same `every`.
    """
    opened, own_flow = open_case(grid), isinstance(grid, Grid)
    grid = opened.grid
    meters = load_sensors(sensors, grid)
    if not own_flow and any(sensor.element_type == "customer" for sensor in meters):
        raise SensorError(
            "Only gridinv's own power flow simulates a sensor of the type customer. Give "
            "load_grid(grid) as the grid, or put the sensor on the load."
        )
    named = list_cases()[grid.case].shifts if grid.case else None
    scenario = make_scenario(
        grid,
        snapshots,
        seed=seed,
        shift=shift,
        named=named,
        start=start,
        end=end,
        every=every,
        controls=controls,
        profiles=profiles,
    )
    truth = opened.solve(meters, scenario)
    time, y = truth.scenario.time.rename("time"), truth.scenario.y

    def by_name(values: Any, elements: Sequence[Any], kind: str) -> pd.DataFrame:
        return pd.DataFrame(values, time, pd.Index([e.name for e in elements], name=kind))

    readings = noisy(truth, meters, seed, intervals=True) / [sensor.scale for sensor in meters]
    if not telemetry:  # which has words
        readings += [sensor.unit == "DPI" for sensor in meters]
    return Simulation(
        readings=as_telemetry(readings, meters, seed) if telemetry else readings,
        vm_pu=pd.DataFrame(truth.vm_pu, time, grid.labels.view()),
        va_degree=pd.DataFrame(truth.va_degree, time, grid.labels.view()),
        switches=by_name(truth.scenario.closed, grid.switches, "switch"),
        taps=by_name(y[:, grid.layout.taps].astype(int), grid.taps, "tap"),
        capacitors=by_name(y[:, grid.layout.capacitors].astype(int), grid.capacitors, "capacitor"),
    )
