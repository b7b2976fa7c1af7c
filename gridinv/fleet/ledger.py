"""What a feeder's folder holds, and what each file there was made from."""

import json
from collections.abc import Callable, Sequence
from hashlib import file_digest, sha256
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from typing import Any

from gridinv.atomic import whole
from gridinv.errors import OptionError
from gridinv.io.folders import reading_files

MODEL = "model.safetensors"
RESULTS = ("estimates.parquet", "changes.csv", "rejected.csv")
REPORT = "report.html"
STUDIES = ("findings.csv", "capacity.csv", "envelopes.parquet", REPORT)
LEDGER = "done.json"


def checksum(path: Path | None) -> str:
    """The SHA-256 of a file's content, since copying a file changes its date."""
    if path is None:
        return ""
    if not path.is_file():
        raise OptionError(
            f"{path} is not a file. Paths are relative to the manifest, and workers must see them."
        )
    with path.open("rb") as file:
        return file_digest(file, "sha256").hexdigest()


def readings_checksum(path: Path | None) -> str:
    """The same of a file, or of a folder's readings with their names, which may be the meters'."""
    if path is None or not path.is_dir():
        return checksum(path)
    files = [(file.relative_to(path).as_posix(), checksum(file)) for file in reading_files(path)]
    return sha256(json.dumps(files).encode()).hexdigest()


class Ledger:
    """Makes files only if one is absent or altered, or they were made from other inputs."""

    def __init__(self, folder: Path, run: str) -> None:
        self._folder, self._run = folder, run
        folder.mkdir(exist_ok=True)
        for name in (MODEL, *RESULTS, *STUDIES, LEDGER):
            for draft in folder.glob(f".{name}.*.part"):  # left by a worker that was killed
                draft.unlink()
        try:
            self._entries = dict(json.loads((folder / LEDGER).read_bytes()))
        except (FileNotFoundError, ValueError, TypeError):
            self._entries = {}

    def ensure(
        self, names: Sequence[str], inputs: dict[str, Any], make: Callable[..., dict[str, Any]]
    ) -> tuple[dict[str, Any], bool]:
        """Return the facts that `make` gave, and whether it was in this run, on any worker.

        `make` takes the files' paths. Files that were set aside, and still hold, are put back.
        """
        paths = [self._folder / name for name in names]
        inputs = json.loads(json.dumps(inputs, default=str)) | {"gridinv": version("gridinv")}
        found = [path if path.is_file() else aside(path) for path in paths]
        match self._entries.get(names[0]):
            case {"inputs": before, "sha256": made, "facts": dict(facts), "run": run} if (
                before == inputs and made == [own.is_file() and checksum(own) for own in found]
            ):
                for own, path in zip(found, paths, strict=True):
                    own.replace(path)
                return facts, run == self._run
        facts = make(*paths)
        made = [checksum(path) for path in paths]
        self._entries[names[0]] = {
            "inputs": inputs,
            "sha256": made,
            "facts": facts,
            "run": self._run,
        }
        with whole(self._folder / LEDGER) as draft:
            draft.write_text(json.dumps(self._entries, indent=1), encoding="utf-8")
        for path in paths:
            aside(path).unlink(missing_ok=True)
        return facts, True


def is_result(path: Path) -> bool:
    """Whether a file in a feeder's folder is its ledger, or is as the ledger says it was made."""
    try:
        made = [
            entry["sha256"] for entry in json.loads(path.with_name(LEDGER).read_bytes()).values()
        ]
        return path.name == LEDGER or (path.is_file() and checksum(path) in chain(*made))
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return False


def aside(path: Path) -> Path:
    """Where `set_aside` puts a file."""
    return path.with_name(f"{path.name}.stale")


def set_aside(folder: Path, names: Sequence[str]) -> None:
    """Rename what an earlier run left, so that nobody takes it for this run's."""
    for path in (folder / name for name in names):
        if path.is_file():
            path.replace(aside(path))
