"""Models that are trained once for the whole suite."""

import pytest

import gridinv
from gridinv.io.sensors import sensor_table
from tests.toy import toy_grid, toy_sensors


@pytest.fixture(scope="session")
def toy_model():
    return gridinv.train(toy_grid(), sensor_table(toy_sensors()), device="cpu")


@pytest.fixture(scope="session")
def ieee8_model():
    return gridinv.train("ieee8", device="cpu")


@pytest.fixture(scope="session")
def ieee123_model():
    return gridinv.train("ieee123", device="cpu")
