"""What a run keeps for the next: converted grids, trained models and simulated days.

An entry is named by a hash of all that decides it, gridinv's own source included. One that
cannot be read is made again, and one that cannot be written is done without.
"""

import hashlib
import json
import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import TypeVar

import platformdirs

from gridinv.atomic import drafting, remove_drafts
from gridinv.cli.text import say
from gridinv.errors import ModelError, OutputError
from gridinv.trained.modelfile import MODEL, read_records, write_records
from gridinv.trained.schema import FORMAT_VERSION

T = TypeVar("T")

_MOST_BYTES = 2_000_000_000  # past this, the entries that were used longest ago go
_MOST_IDLE_SECONDS = 30 * 86_400  # so that the entries of another version go too
_HASH_LENGTH = 32
_STEM = f"*-{'[0-9a-f]' * _HASH_LENGTH}"
_SOLVERS = ("pandapower", "OpenDSSDirect.py", "matpowercaseframes")


def folder() -> Path:
    return Path(os.environ.get("GRIDINV_CACHE") or platformdirs.user_cache_dir("gridinv"))


def cached(kind: str, key: object, make: Callable[[], T]) -> T:
    """What `make` returns, or returned for the same key before. The key is JSON's kind of data."""
    digest = hashlib.sha256(json.dumps([key, _software()]).encode()).hexdigest()
    path = folder() / f"{kind}-{digest[:_HASH_LENGTH]}.safetensors"
    label = MODEL if kind == "model" else f"gridinv {kind}"
    with suppress(OSError):
        remove_drafts(folder(), _STEM)
    with suppress(ModelError, OSError):
        value = read_records(path, label)
        with suppress(OSError):
            path.touch()
        return value
    value = make()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with drafting(path.parent):
            write_records(value, path, label)
    except (OutputError, OSError):
        if kind == "model":
            say(
                f"The cache {folder()} cannot be written, so the next run will train again. "
                "Set GRIDINV_CACHE to another folder, or use `gridinv train`.",
                err=True,
            )
    else:
        with suppress(OSError):  # another run is clearing it too
            _prune()
    return value


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@cache
def _software() -> list[object]:
    versions: list[object] = [FORMAT_VERSION]
    for name in _SOLVERS:
        with suppress(metadata.PackageNotFoundError):
            versions.append(metadata.version(name))
    return versions + [file_digest(p) for p in sorted(Path(__file__).parents[1].rglob("*.py"))]


def _prune() -> None:
    total, stale = 0, time.time() - _MOST_IDLE_SECONDS
    for path in sorted(folder().glob(f"{_STEM}.safetensors"), key=lambda p: -p.stat().st_mtime):
        if total > _MOST_BYTES or path.stat().st_mtime < stale:
            path.unlink()
        else:
            total += path.stat().st_size
