"""Handing feeders to Dask workers, any of which may die."""

import logging
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager
from functools import partial
from time import perf_counter
from typing import Any
from uuid import uuid4

from gridinv.atomic import separate_run
from gridinv.errors import GridinvError, OptionError
from gridinv.fleet.manifest import Feeder

try:
    import dask
    import distributed
    from dask.system import CPU_COUNT
except ImportError as error:
    raise OptionError(
        "A fleet runs on Dask, which is not installed. Install it with: pip install 'gridinv[dask]'"
    ) from error

Row = dict[str, Any]

_CONNECT_S = 10
_LOCAL = {
    "distributed.scheduler.allowed-failures": 1,  # each death costs a restart
    "distributed.scheduler.worker-saturation": 1.0,  # no feeder waits behind a slow one
    # These watch the workers many times a second, for a dashboard that nobody sees.
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.system-monitor.interval": "5s",
}
_DEATHS_ALONE = 2  # one may be chance
_KILLS = (
    "Its worker died each time, even when it ran alone. It may need more memory: use fewer "
    "workers, or the method wls."
)


@contextmanager
def connect(scheduler: str | None, workers: int | None, feeders: int) -> Iterator[tuple[Any, int]]:
    """Yield a client, and the torch threads that each feeder may use.

    Dask gives a worker a slot for each of its cores, so on the user's cluster a feeder has one.
    A local worker runs one feeder at a time, on its share of the cores.
    """
    with ExitStack() as stack:
        cluster: Any = scheduler
        threads = 1
        # Dask logs tracebacks when its scheduler goes away. The table says so instead.
        stack.enter_context(distributed.utils.silence_logging_cmgr(logging.CRITICAL))
        if scheduler is None:
            count = min(workers or CPU_COUNT, feeders)
            threads = max(1, CPU_COUNT // count)
            stack.enter_context(dask.config.set(_LOCAL))
            cluster = stack.enter_context(_local_cluster(count))
        else:
            _check_address(scheduler)
        try:
            client = distributed.Client(cluster, timeout=_CONNECT_S, set_as_default=False)
        except OSError as error:
            raise OptionError(
                f"No Dask scheduler answers at {cluster!r} ({error}). Start one there, or give "
                "none to work on this machine."
            ) from error
        yield stack.enter_context(client), threads


def _check_address(address: str) -> None:
    """A client that is given a malformed address hangs as it closes."""
    try:
        distributed.comm.get_address_host_port(address, strict=False)
    except ValueError as error:
        raise OptionError(
            f"{address!r} is no scheduler's address ({error}). Write it as tcp://HOST:PORT."
        ) from error


def _local_cluster(workers: int) -> Any:
    return distributed.LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        # With no dashboard Dask still serves its status pages, by default on a fixed port.
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0", "dashboard": False},
        worker_dashboard_address=None,
        memory_limit=0,  # near a limit a worker pauses, and with nothing to spill never resumes
        silence_logs=logging.CRITICAL,
    )


def distribute(client: Any, feeders: list[Feeder], threads: int) -> Iterator[tuple[Feeder, Row]]:
    """Each feeder with its row of the summary, as it finishes.

    Dask moves a dead worker's tasks to another, but after a few deaths gives up on them all,
    the bystanders too. So each of those is tried again, with no other feeder running.
    """
    run = uuid4().hex

    def submit(feeder: Feeder) -> Any:
        # Dask holds the tasks of one large group until a worker is free. Others it deals out at
        # once, as if each took equally long.
        key = f"feeder-{run}", feeder.name, uuid4().hex
        return client.submit(_attempt, feeder, run, threads, key=key)

    futures = {submit(feeder): feeder for feeder in feeders}
    suspects = []
    for future in distributed.as_completed(list(futures), loop=client.loop):
        feeder = futures.pop(future)
        try:
            yield feeder, _collect(future)
        except distributed.KilledWorker:
            suspects.append(feeder)
    for feeder in suspects:
        yield feeder, _alone(partial(submit, feeder))


def _alone(submit: Callable[[], Any]) -> Row:
    deaths = 0
    while deaths < _DEATHS_ALONE:
        try:
            return _collect(submit())
        except distributed.KilledWorker as error:
            deaths += error.allowed_failures + 1
    return _error(_KILLS)


def _collect(future: Any) -> Row:
    try:
        return future.result()
    except distributed.KilledWorker:
        raise
    except CancelledError:
        return _error("The scheduler went away, or cancelled it. Check the cluster, and run again.")
    except Exception as error:  # such as a worker that lacks gridinv
        return _error(f"Dask could not run it ({error!r}). Check the cluster, and run again.")


def _attempt(feeder: Feeder, run: str, threads: int) -> Row:
    from gridinv.fleet.job import work  # torch, which only the workers need

    began = perf_counter()
    try:
        with separate_run():  # a worker outlives the run, and may later replace what it read
            row = work(feeder, run, threads)
    except GridinvError as error:
        row = _error(str(error))
    except Exception as error:  # whatever stops one feeder, the others go on
        row = _error(f"{type(error).__name__}: {error}")
    return row | {"seconds": round(perf_counter() - began, 1)}


def _error(message: str) -> Row:
    return {"outcome": "error", "model": "", "message": " ".join(message.splitlines())}
