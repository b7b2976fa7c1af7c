"""Models that are trained once for the whole suite."""

from contextlib import contextmanager, suppress

import pytest

import gridinv
from gridinv import api
from gridinv.adapters.opendss.library import library
from gridinv.io.sensors import sensor_table
from gridinv.trained.codec import digest, encode
from gridinv.training.learning import learn
from tests.toy import toy_grid, toy_sensors

_LEARNED = {}

# Before a test module imports OpenDSS by itself, after which another thread's call would crash it.
with suppress(ImportError):
    library()


def _learn_once(grid, sensors, *, device, progress, **options):
    history = options["history"] and vars(options["history"]) | {"time": None}
    key = digest(encode([grid, sensors, str(device), options | {"history": history}]))
    if key not in _LEARNED:
        _LEARNED[key] = learn(grid, sensors, device=device, progress=progress, **options)
    return _LEARNED[key]


@contextmanager
def _shared_training():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(api, "learn", _learn_once)
        yield


@pytest.fixture
def shared_training():
    """Within the test, a training that the suite has done already is not done again."""
    with _shared_training():
        yield


@pytest.fixture(scope="session")
def train_once():
    """`gridinv.train` on the CPU, with identical trainings shared."""

    def train(*arguments, **options):
        with _shared_training():
            return gridinv.train(*arguments, device="cpu", **options)

    return train


@pytest.fixture(scope="session")
def toy_model(train_once):
    return train_once(toy_grid(), sensor_table(toy_sensors()), exact_grid=True)


@pytest.fixture(scope="session")
def ieee8_model(train_once):
    return train_once("ieee8")


@pytest.fixture(scope="session")
def ieee123_model(train_once):
    return train_once("ieee123")
