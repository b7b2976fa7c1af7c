"""CSV as text: its bytes, its lines, and the rows that may be its header."""

import csv
import io
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, dropwhile, tee
from pathlib import Path
from typing import IO, NamedTuple

import pyarrow as pa

from gridinv import limits

DELIMITERS = ",;\t|"
_COMPRESSED = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "cp1252")  # those that Excel saves
_SAMPLE_BYTES = 1 << 20


def uncompressed(path: Path) -> Path:
    """`a.csv` for `a.csv.gz`."""
    return path.with_suffix("") if path.suffix.lower() in _COMPRESSED else path


def unpacked(raw: pa.NativeFile, path: Path) -> pa.NativeFile:
    return pa.input_stream(raw, compression=_COMPRESSED.get(path.suffix.lower()))


@contextmanager
def opened(path: Path, encoding: str = "utf-8") -> Iterator[tuple[IO[str], pa.NativeFile]]:
    """A file's text, and its bytes as they are stored."""
    with pa.OSFile(bytes(path)) as raw, io.TextIOWrapper(unpacked(raw, path), encoding) as file:
        yield file, raw


def encoding_of(path: Path) -> str:
    from chardet import detect

    with pa.OSFile(bytes(path)) as raw:
        top = unpacked(raw, path).read(_SAMPLE_BYTES)
    return detect(top, max_bytes=_SAMPLE_BYTES, include_encodings=_ENCODINGS)["encoding"] or "utf-8"


def split(line: str, delimiter: str) -> list[str]:
    """The cells of one line of CSV."""
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:  # a cell too long to be a header or a number
        return [line]


def lines(file: IO[str], source: object) -> Iterator[str]:
    """Each line as soon as it is there, without the byte order mark that may begin it."""
    while line := file.readline(limits.LINE_LENGTH.most + 1):
        limits.LINE_LENGTH.check(len(line), source)
        yield line.lstrip("\ufeff")


class Row(NamedTuple):
    """One way to read a row. It ends on line `last`, counted from 1."""

    cells: list[str]
    delimiter: str
    last: int


class Top:
    """Searches the top of a text for its header, in which a quoted cell may span lines."""

    def __init__(self, file: IO[str], source: object) -> None:
        self._rest: Iterator[tuple[int, str]] = enumerate(lines(file, source), 1)

    def __iter__(self) -> Iterator[list[Row]]:
        """For each line, the distinct rows that begin there under the `DELIMITERS`."""
        while first := next(self._rest, None):
            rows: dict[tuple[str, ...], Row] = {}
            for delimiter in DELIMITERS:
                row = self._row(*first, delimiter)
                rows.setdefault(tuple(row.cells), row)
            yield list(rows.values())

    def below(self, header: Row) -> Iterator[tuple[int, str]]:
        """The numbered lines under a row of the latest line."""
        return dropwhile(lambda line: line[0] <= header.last, self._rest)

    def _row(self, number: int, line: str, delimiter: str) -> Row:
        self._rest, ahead = tee(self._rest)
        text = chain([line], (later for _, later in ahead))
        reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            return Row(next(reader), delimiter, number + reader.line_num - 1)
        except csv.Error:  # a stray quote, which must not swallow the lines below
            return Row(split(line, delimiter), delimiter, number)
