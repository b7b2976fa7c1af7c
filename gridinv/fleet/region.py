"""From a region's export and its table of meters to a feeder for each network."""

import json
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from hashlib import sha256
from importlib.metadata import version
from pathlib import Path

from gridinv.errors import OptionError, OutputError, listing
from gridinv.fleet.manifest import COLUMNS, READINGS, Feeder, Settings, folder_name
from gridinv.fleet.register import Network, find_grids, read_register
from gridinv.fleet.split import Splitter, csv_line
from gridinv.io.folders import Source, paths_of, reading_files
from gridinv.readings.names import Names
from gridinv.readings.options import ReadOptions

_STAMP, _UNLISTED = ".split.json", "unlisted.csv"
_EXPORT, _METERS, _TRANSFORMERS = "export", "meters.csv", "transformers.csv"
_FROM_THE_EXPORT = ("sensors", "measurements", "transformers")


class Region:
    """Checks its inputs at once, and reads the export only in `split`.

    Args:
        rows: Those of a manifest, which say more of some networks.

    Attributes:
        feeders: One for each network, whose readings are there after `split`.
        notes: What the user should know of the region as a whole.
        inputs: The files that it reads.
    """

    def __init__(
        self,
        export: Source,
        meters: Path,
        grids: Path | None,
        rows: Sequence[Feeder],
        output: Path,
        settings: Settings,
    ) -> None:
        self._export, self._output, self._settings = export, output.absolute(), settings
        self._folder, self.notes = self._output / READINGS, list[str]()
        self._networks, self._files = read_register(meters), reading_files(export)
        self.inputs = [meters, *self._files]
        self._check_places([meters, *paths_of(export)], grids)
        names = [network.name for network in self._networks]
        found, others = find_grids(grids, names) if grids else ({}, [])
        if others:
            self.notes.append(f"These grids are named after no network: {listing(others)}.")
        given = _by_network(rows, names, meters)
        self.feeders = [self._feeder(name, found.get(name), given.get(name)) for name in names]
        bare = [
            own.name
            for own in self.feeders
            if not any(own.cells[column] for column in ("case", "model", "nominal_v"))
        ]
        if bare and settings.nominal_v is None:
            raise OptionError(
                f"These networks have no grid file: {listing(bare)}. To recover theirs from the "
                "meters, give the nominal voltage, as in --nominal 230V (nominal_v=230)."
            )

    def _check_places(self, inputs: Sequence[Path], grids: Path | None) -> None:
        output = self._output.resolve()
        for path in filter(None, [*inputs, grids]):
            if not path.exists():
                raise OptionError(f"{path} does not exist. Check its name.")
            if path.is_dir() and output.is_relative_to(path.resolve()):
                raise OptionError(f"The results would go among {path}. Choose another folder.")
        self._refuse_inside([*self.inputs, *filter(None, [grids])])
        if self._folder.exists() and not (self._folder / _STAMP).is_file():
            raise OutputError(
                f"{self._folder} is not from a fleet, and would be replaced. Rename it, or choose "
                "another folder for the results."
            )

    def _refuse_inside(self, inputs: Sequence[Path]) -> None:
        """The folder of the networks' readings is replaced as a whole."""
        folder = self._folder.resolve()
        if inside := [path for path in inputs if path.resolve().is_relative_to(folder)]:
            raise OutputError(
                f"The split export would overwrite the input {inside[0]}. Move it out of {folder}."
            )

    def _feeder(self, name: str, grid: Path | None, row: Feeder | None) -> Feeder:
        folder, own = folder_name(name), self._folder / folder_name(name)
        row = row or Feeder(name, self._output, dict.fromkeys(COLUMNS, ""), self._output)
        if taken := [column for column in _FROM_THE_EXPORT if row.cells[column]]:
            raise OptionError(
                f"The manifest gives {name!r} its own {listing(taken)}, but the export and the "
                "table of meters give those. Leave the cell empty."
            )
        self._refuse_inside([path for c in ("case", "model", "history") if (path := row.path(c))])
        cells = {"measurements": str(own / _EXPORT)}
        if not row.cells["model"]:
            cells |= {"case": row.cells["case"] or str(grid or ""), "sensors": str(own / _METERS)}
            cells |= {} if cells["case"] else {"transformers": str(own / _TRANSFORMERS)}
        return replace(
            row,
            name=name,
            cells=row.cells | cells,
            folder=self._output / folder,
            settings=replace(self._settings, of_region=True),
        )

    def split(self, progress: Callable[[float], None]) -> None:
        """Give each network its readings, unless it has them from the same files."""
        stamp = {"inputs": self._fingerprint(), "sizes": _sizes(self._folder)}
        with suppress(OSError, ValueError, LookupError, TypeError):
            before = json.loads((self._folder / _STAMP).read_bytes())
            if all(before[key] == value for key, value in stamp.items()):
                self.notes += before["notes"]
                return
        draft, old = (self._folder.with_name(f".{READINGS}.{end}") for end in ("part", "old"))
        try:
            for left in filter(Path.exists, (draft, old)):  # by a run that was killed
                shutil.rmtree(left)
            notes = self._write(draft, progress)
            stamp |= {"sizes": _sizes(draft)}
            (draft / _STAMP).write_text(json.dumps(stamp | {"notes": notes}), encoding="utf-8")
            if self._folder.exists():
                self._folder.rename(old)
            draft.rename(self._folder)
        except OSError as error:
            raise OutputError(
                f"Cannot write {self._folder}: {error.strerror}. It takes as much room as the "
                "export does as plain CSV."
            ) from error
        finally:
            for left in (draft, old):
                shutil.rmtree(left, ignore_errors=True)
        self.notes += notes

    def _fingerprint(self) -> str:
        """The export goes by its files' sizes and dates, since a checksum would read it again."""
        files = [
            (str(path.absolute()), (own := path.stat()).st_size, own.st_mtime_ns, own.st_ctime_ns)
            for path in self._files
        ]
        digest = sha256(repr((version("gridinv"), files, self._settings.reading)).encode())
        for network in self._networks:
            digest.update(repr(network).encode())
        return digest.hexdigest()

    def _write(self, draft: Path, progress: Callable[[float], None]) -> list[str]:
        folders = [draft / folder_name(network.name) / _EXPORT for network in self._networks]
        for network, folder in zip(self._networks, folders, strict=True):
            folder.mkdir(parents=True)
            _write_records(network, folder.parent)
        numbers = {meter: k for k, own in enumerate(self._networks) for meter in own.customers}
        splitter = Splitter(numbers, folders, ReadOptions.of(**self._settings.reading))
        splitter.split(self._export, progress)
        notes = splitter.notes
        if nameless := splitter.unlisted.pop("", 0):
            notes.append(f"{nameless:,} rows of the export name no meter, and were not used.")
        if unlisted := splitter.unlisted:
            rows = [("meter", "rows"), *((name, str(n)) for name, n in sorted(unlisted.items()))]
            (draft / _UNLISTED).write_bytes(b"".join(map(csv_line, rows)))
            notes.append(
                "These meters are on no transformer in the table, so their readings were not "
                f"used: {listing(sorted(unlisted), 4)}. {READINGS}/{_UNLISTED} lists them."
            )
        return notes


def _write_records(network: Network, folder: Path) -> None:
    for name, column, cells in (
        (_METERS, "customer", network.customers),
        (_TRANSFORMERS, "transformer", network.transformers),
    ):
        (folder / name).write_bytes(b"".join(map(csv_line, [("meter", column), *cells.items()])))


def _sizes(folder: Path) -> str:
    """Shows whether a file was removed or cut short since the split."""
    files = sorted(folder.glob("*/**/*.csv"))
    sizes = [(path.relative_to(folder).as_posix(), path.stat().st_size) for path in files]
    return sha256(repr(sizes).encode()).hexdigest()


def _by_network(rows: Sequence[Feeder], names: list[str], meters: Path) -> dict[str, Feeder]:
    known = Names(names)
    found = [known.find(row.name) for row in rows]
    if others := [row.name for row, k in zip(rows, found, strict=True) if k is None]:
        raise OptionError(
            f"The manifest names {listing(others)}, and {meters} has no such network. "
            f"{known.hint(others[0], 'networks')}"
        )
    return {names[k]: row for row, k in zip(rows, found, strict=True) if k is not None}
