import matplotlib
import pytest

import gridinv
from gridinv.io.sensors import sensor_table
from tests.toy import toy_grid, toy_sensors

matplotlib.use("agg")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    from matplotlib import pyplot

    pyplot.close("all")


@pytest.fixture(scope="session")
def days():
    """A day of the toy grid, with a transfer from noon."""
    return gridinv.simulate(toy_grid(), sensor_table(toy_sensors()), shift="transfer", start=48)


@pytest.fixture(scope="session")
def result(toy_model, days):
    """Its estimate, with v5 too high for an hour and no readings for another."""
    readings = days.readings.copy()
    readings.iloc[10:14, readings.columns.get_loc("v5")] += 0.05
    readings.iloc[20:24] = float("nan")
    return toy_model.estimate(readings)


@pytest.fixture(scope="session")
def by_phase():
    pytest.importorskip("opendssdirect")
    grid = gridinv.load_grid("ieee8-3ph")
    return gridinv.train(grid, method="wls").estimate(gridinv.simulate(grid, snapshots=6).readings)
