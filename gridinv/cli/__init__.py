"""The command line. Each command is a module, imported only when it runs."""

import atexit
import gc
import io
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any

import click

from gridinv.atomic import separate_run
from gridinv.cli.text import say
from gridinv.errors import GridinvError

_COMMANDS = {
    "estimate": "Estimate the voltage at every bus.",
    "capacity": "Find how much solar or load each customer can safely add.",
    "envelopes": "Find what each customer may export or import, through the day.",
    "what-if": "Solve the estimate again, with extra power or other positions.",
    "check": "Find all that is wrong with a grid, its sensors and readings.",
    "train": "Train a model and save it.",
    "validate": "Test the estimates on recordings, by blanking each voltmeter.",
    "simulate": "Write simulated readings and the truth behind them.",
    "place": "Rank the places for new sensors.",
    "fleet": "Train and estimate many feeders.",
    "benchmark": "Measure accuracy and speed against other estimators.",
    "cases": "List the built-in feeders.",
}
_YOUNG_OBJECTS = 200_000
_BAD_INPUT = 2
_SIGNALLED = 128  # a shell's status for a signal is this plus its number


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        name = cmd_name.replace("-", "_")
        return getattr(import_module(f"gridinv.cli.{name}"), name)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(_COMMANDS.items()))

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with separate_run():
                return super().invoke(ctx)
        except GridinvError as error:
            say(f"Error: {error}", err=True)
            ctx.exit(_BAD_INPUT)
        except BrokenPipeError:
            raise  # click ends quietly
        except (OSError, MemoryError) as error:  # such as a full disk behind standard output
            say(f"Error: {str(error) or 'out of memory'}", err=True)
            ctx.exit(_BAD_INPUT)
        except KeyboardInterrupt:
            click.echo("Interrupted.", err=True)
            ctx.exit(_SIGNALLED + signal.SIGINT)


@click.group(
    "gridinv",
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="gridinv")
def commands() -> None:
    """Estimate the voltage at every bus of a distribution feeder from a few noisy readings.

    Start with: gridinv estimate --grid ieee123
    """


def main(args: Sequence[str] | None = None) -> None:
    """Run a command and exit."""
    # Exiting, unlike being killed, removes the draft of a file that is being written.
    for ending in (signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)):
        if signal.getsignal(ending) is not signal.SIG_IGN:  # as under nohup
            signal.signal(ending, lambda number, _: sys.exit(_SIGNALLED + number))
    # Torch and pandas make a million lasting objects, and searching them for cycles takes long.
    gc.set_threshold(_YOUNG_OBJECTS)
    status: list[int] = []
    if args is None:  # the process is gridinv's own
        atexit.register(_leave, status)
        # numpy's idle threads would spin for a tenth of a second on the cores that torch needs.
        os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "10")
    for stream in (sys.stdin, sys.stdout):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8")  # as in files, whatever the locale
    try:
        commands.main(args, prog_name="gridinv")
    except SystemExit as end:
        status += [end.code] if isinstance(end.code, int) else []
        raise


def _leave(status: list[int]) -> None:
    """End the process after the libraries' exit handlers, without taking torch apart first."""
    if status:
        with suppress(OSError, AttributeError):  # a full or closed stream: Python's exit copes
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(status[0])
