"""Standard input, as the command line reads it."""

import io

from gridinv.io.live import of_stream
from gridinv.readings.channels import Channels
from gridinv.readings.intake import Intake
from gridinv.readings.options import ReadOptions
from gridinv.readings.timing.gather import Gatherer


class Trickle(io.BytesIO):
    """Its lines arrive one by one."""

    def read1(self, size=-1):
        return self.readline()


def streamed(text, sensors, notes=None, grid=None, **options):
    """Yields each snapshot's time and values. Text arrives line by line."""
    notes, how = [] if notes is None else notes, ReadOptions.of(**options)
    stream = Trickle(text.encode()) if isinstance(text, str) else text
    intake = Intake(
        of_stream(stream, how, notes.extend), Channels(sensors, grid), how, notes.extend
    )
    return ((one.time, one.values) for one in Gatherer(intake, notes.append))
