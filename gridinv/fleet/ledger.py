"""What a feeder's folder holds, and what each file there was made from."""

import json
from collections.abc import Callable
from hashlib import file_digest
from importlib.metadata import version
from pathlib import Path
from typing import Any

from gridinv.atomic import whole
from gridinv.errors import OptionError

MODEL, ESTIMATES, STALE = "model.safetensors", "estimates.parquet", "estimates.parquet.stale"
_LEDGER = "done.json"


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


class Ledger:
    """Makes a file only if it is absent, altered, or made from other inputs."""

    def __init__(self, folder: Path, run: str) -> None:
        self._folder, self._run = folder, run
        folder.mkdir(exist_ok=True)
        for name in (MODEL, ESTIMATES, _LEDGER):
            for draft in folder.glob(f".{name}.*.part"):  # left by a worker that was killed
                draft.unlink()
        try:
            self._entries = dict(json.loads((folder / _LEDGER).read_bytes()))
        except (FileNotFoundError, ValueError, TypeError):
            self._entries = {}

    def ensure(
        self, name: str, inputs: dict[str, Any], make: Callable[[Path], dict[str, Any]]
    ) -> tuple[dict[str, Any], bool]:
        """Return the facts that `make` gave, and whether it was in this run, on any worker."""
        path, inputs = self._folder / name, inputs | {"gridinv": version("gridinv")}
        match self._entries.get(name):
            case {"inputs": before, "sha256": made, "facts": dict(facts), "run": run} if (
                before == inputs and path.is_file() and made == checksum(path)
            ):
                return facts, run == self._run
        facts = make(path)
        entry = {"inputs": inputs, "sha256": checksum(path), "facts": facts, "run": self._run}
        self._entries[name] = entry
        with whole(self._folder / _LEDGER) as draft:
            draft.write_text(json.dumps(self._entries, indent=1), encoding="utf-8")
        return facts, True


def set_aside(folder: Path) -> None:
    """Rename estimates that an earlier run left, so that nobody takes them for this run's."""
    if (folder / ESTIMATES).is_file():
        (folder / ESTIMATES).replace(folder / STALE)
