"""Opening a CSV, Excel or Parquet file as a header and blocks of cells."""

import csv
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import IO, Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv
import pyarrow.parquet as parquet

from gridinv import limits
from gridinv.atomic import protect
from gridinv.errors import GridinvError, listing
from gridinv.io.parsing.text import Top, encoding_of, lines, opened, uncompressed, unpacked
from gridinv.physics.arrays import Indices, Reals
from gridinv.readings.parsing.cells import NO_TEXTS, Block, Table, Texts, unescape
from gridinv.readings.parsing.clock import cell_text
from gridinv.readings.parsing.numbers import PLAIN

PARQUET_SUFFIXES = (".parquet", ".pq")
_EXCEL_SUFFIXES = (".xlsx", ".xlsm")
SUFFIXES = (".csv", ".tsv", ".txt", *_EXCEL_SUFFIXES, *PARQUET_SUFFIXES)
TITLE_ROWS = 50  # how far down the header may be
_BLOCK_CELLS = 200_000  # with the next two: small beside a model, large beside a block's overhead
_BLOCK_BYTES = 1 << 20
_FEWEST_ROWS = 64
_CELLS_RANKED = 100  # of each row, in the search for the header

Score = Callable[[Sequence[str]], int]
"""How many of a row's cells are headers that the caller knows."""


class FileBlock(Block):
    """An array for each header: of text or, in Parquet, of numbers or times too."""

    def __init__(self, columns: list[pa.Array], rows: Indices, done: float) -> None:
        self.columns, self.rows, self.done = columns, rows, done
        self._texts: dict[int, Texts] = {}

    def take(self, rows: Indices) -> Self:
        return type(self)([own.take(rows) for own in self.columns], self.rows[rows], self.done)

    def given(self, column: int) -> pd.Index | None:
        cells = self.columns[column]
        return None if _is_text(cells) else pd.Index(cells.to_pandas(date_as_object=False))

    def texts(self, column: int) -> Texts:
        if column not in self._texts:
            self._texts[column] = _encoded(self.columns[column])
        return self._texts[column]

    def plain(self, columns: Sequence[int], mark: str) -> tuple[Reals, Indices, Texts]:
        values, texts = np.empty((len(columns), height := len(self.rows))), []
        for k, cells in enumerate(self.columns[column] for column in columns):
            if pa.types.is_floating(cells.type) or pa.types.is_integer(cells.type):
                values[k] = cells.to_numpy(zero_copy_only=False)
            else:
                texts.append(k)
        if not texts:
            return values.T, NO_TEXTS.codes, NO_TEXTS
        cells = pa.concat_arrays([self.columns[columns[k]].cast(pa.string()) for k in texts])
        with suppress(pa.ArrowInvalid):
            if mark == ".":
                values[texts] = _floats(cells).reshape(-1, height)
                return values.T, NO_TEXTS.codes, NO_TEXTS
        cells = pc.utf8_trim_whitespace(cells)
        plain = pc.match_substring_regex(cells, f"^{PLAIN[mark]}$")
        digits = pc.replace_substring(pc.if_else(plain, cells, None), ",", ".")
        values[texts] = _floats(digits).reshape(-1, height)
        others = pc.indices_nonzero(pc.invert(plain))
        column, row = np.divmod(others.to_numpy().astype(np.intp), height)
        return values.T, row * len(columns) + np.array(texts)[column], _encoded(cells.take(others))

    def marked(self, columns: Sequence[int]) -> list[str]:
        if not (texts := [self.columns[k] for k in columns if _is_text(self.columns[k])]):
            return []
        cells = pa.concat_arrays(texts)
        marked = cells.filter(pc.match_substring_regex(cells, "[0-9][.,]|[.,][0-9]"))
        return marked[:: 1 + len(marked) // 1000].to_pylist()


def _is_text(cells: pa.Array) -> bool:
    return pa.types.is_string(cells.type)


def _floats(cells: pa.Array) -> Reals:
    return cells.cast(pa.float64()).to_numpy(zero_copy_only=False)


def _encoded(cells: pa.Array) -> Texts:
    found = cells.cast(pa.string()).fill_null("").dictionary_encode()
    distinct = pc.utf8_trim_whitespace(found.dictionary)
    texts = distinct.to_numpy(zero_copy_only=False).tolist()
    if pc.any(pc.starts_with(distinct, "'")).as_py():
        texts = list(map(unescape, texts))
    return Texts(found.indices.to_numpy().astype(np.intp), texts)


class FileTable(Table):
    """A file's header, found below any title, and the rows under it.

    Attributes:
        top: The first lines, if it is text.
    """

    top = ""

    def __init__(self, path: Path, score: Score, error: type[GridinvError]) -> None:
        self.path, self.error, self.notes = path, error, {}
        self.source, self.meter = str(path), uncompressed(path).stem
        with self._guarded():
            self.header = [unescape(cell) for cell in self._open(score)]

    def blocks(self) -> Iterator[FileBlock]:
        with self._guarded():
            yield from self._blocks()

    def _open(self, score: Score) -> list[str]:
        raise NotImplementedError

    def _blocks(self) -> Iterator[FileBlock]:
        raise NotImplementedError

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except GridinvError:
            raise
        except UnicodeDecodeError as error:
            raise self.error(
                f"{self.path} is not {error.encoding} text throughout. Save it as CSV UTF-8."
            ) from error
        except Exception as error:  # a damaged file makes its parser raise nearly anything
            raise self.error(
                f"{self.path} cannot be read: {str(error).strip().rstrip('.')}. "
                "Check that it is a whole CSV, Excel (.xlsx) or Parquet file, or save it again."
            ) from error

    def _gather(
        self, rows: Iterable[tuple[int, list[str]]], done: Callable[[int], float]
    ) -> Iterator[FileBlock]:
        """Blocks from numbered rows of any length."""
        width, rows = len(self.header), iter(rows)
        while batch := list(islice(rows, max(_FEWEST_ROWS, _BLOCK_CELLS // width))):
            problems = [
                f"{self.path}, row {number}: it has more cells than the header's {width}. "
                "Name every column, and quote any cell that holds the separator."
                for number, cells in batch
                if any(cell.strip() for cell in cells[width:])
            ]
            if problems:
                raise self.error(*problems)
            padded = (cells[:width] + [""] * (width - len(cells)) for _, cells in batch)
            columns = [
                pa.array([cell or None for cell in cells], pa.string())
                for cells in zip(*padded, strict=True)
            ]
            yield FileBlock(columns, np.array([number for number, _ in batch]), done(batch[-1][0]))


def _rank(cells: Sequence[str], score: Score) -> tuple[int, int]:
    """The header is the first row with the most known cells; failing that, the first wide one."""
    cells = cells[:_CELLS_RANKED]
    return score([unescape(cell) for cell in cells]), min(sum(map(bool, cells)), 3)


class _Csv(FileTable):
    def _open(self, score: Score) -> list[str]:
        self._encoding = encoding_of(self.path)
        with opened(self.path, self._encoding) as (file, _):
            rows = [row for line in islice(Top(file, self.path), TITLE_ROWS) for row in line]
        if not rows:
            return []
        self.top = "\n".join(",".join(row.cells) for row in rows if row.delimiter == ",")
        header, self._delimiter, self._skip = max(rows, key=lambda row: _rank(row.cells, score))
        self._line_length = max(len(self._delimiter.join(row.cells)) for row in rows)
        return header

    def _blocks(self) -> Iterator[FileBlock]:
        for block in self._parsed():
            ends = block.columns[-1]
            broken = pc.match_substring(ends, "\n")
            for k in pc.indices_nonzero(broken).to_pylist():
                if ends[k].as_py().count(self._delimiter) >= len(self.header) - 1:
                    raise self.error(
                        f"{self.path}, row {block.rows[k]}: a quote is left open, and hides the "
                        "rows after it. Close it or remove it."
                    )
            yield block

    def _parsed(self) -> Iterator[FileBlock]:
        names = [str(k) for k in range(len(self.header))]
        step = max(_BLOCK_BYTES, _FEWEST_ROWS * self._line_length)
        last, size = self._skip, self.path.stat().st_size
        # pyarrow is quickest with UTF-8, whose byte order mark it skips by itself.
        encoding = self._encoding.lower().removesuffix("-sig")
        options = (
            arrow_csv.ReadOptions(
                column_names=names,
                skip_rows=self._skip,
                block_size=step,
                use_threads=False,
                encoding=encoding,
            ),
            arrow_csv.ParseOptions(
                delimiter=self._delimiter, newlines_in_values=True, ignore_empty_lines=False
            ),
            arrow_csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()),
                null_values=[""],
                strings_can_be_null=True,
            ),
        )
        try:
            # Not closed here, since the reader's thread may still be reading ahead.
            stream = unpacked(raw := pa.OSFile(bytes(self.path)), self.path)
            with arrow_csv.open_csv(stream, *options) as reader:
                for count, batch in enumerate(reader, 1):
                    rows = np.arange(last + 1, last + 1 + len(batch))
                    last += len(batch)
                    yield FileBlock(batch.columns, rows, min(count * step, raw.tell()) / size)
        except pa.ArrowInvalid:  # pyarrow takes only rows of one length
            with opened(self.path, self._encoding) as (file, raw):
                yield from self._gather(self._uneven(file, last), lambda _: raw.tell() / size)

    def _uneven(self, file: IO[str], last: int) -> Iterator[tuple[int, list[str]]]:
        rest = islice(lines(file, self.path), self._skip, None)
        reader = csv.reader(rest, delimiter=self._delimiter, skipinitialspace=True)
        named = max(k for k, header in enumerate(self.header, 1) if header)
        for number, cells in islice(enumerate(reader, self._skip + 1), last - self._skip, None):
            if len(cells) < named and "\n" in "".join(cells[-1:]):
                cells = [*[""] * (len(self.header) - 1), cells[-1]]  # an open quote, to be refused
            if len(cells) < named and any(cell.strip() for cell in cells):
                self.notes.setdefault(
                    "short",
                    f"Some rows are shorter than the header, first row {number}. Their last "
                    "columns count as empty; check that the file was not cut off.",
                )
            yield number, cells


class _Excel(FileTable):
    def _open(self, score: Score) -> list[str]:
        limits.EXCEL_BYTES.check(self.path.stat().st_size, self.path)
        with zipfile.ZipFile(self.path) as archive:
            unzipped = sum(part.file_size for part in archive.infolist())
        limits.EXCEL_UNZIPPED_BYTES.check(unzipped, self.path)
        with self._book() as book:
            rows = [
                (_rank(cells, score), cells, number, sheet.title)
                for sheet in book.worksheets
                for number, cells in islice(_sheet_rows(sheet), TITLE_ROWS)
            ]
        if not rows:
            return []
        _, header, self._skip, self._sheet = max(rows, key=lambda row: row[0])
        others = {sheet: 0 for rank, *_, sheet in rows if rank[0] > 1 and sheet != self._sheet}
        if others:
            self.notes["sheets"] = f"Only sheet {self._sheet!r} was read, not {listing(others)}."
        return header

    @contextmanager
    def _book(self) -> Iterator[Any]:
        from openpyxl import load_workbook

        with self.path.open("rb") as file:
            with warnings.catch_warnings(action="ignore"):  # about styles, which are not read
                book = load_workbook(file, read_only=True, data_only=True)
            with closing(book):
                yield book

    def _blocks(self) -> Iterator[FileBlock]:
        with self._book() as book:
            sheet = book[self._sheet]
            height = sheet.max_row or 1
            rows = islice(_sheet_rows(sheet), self._skip, None)
            yield from self._gather(rows, lambda number: min(1.0, number / height))


def _sheet_rows(sheet: Any) -> Iterator[tuple[int, list[str]]]:
    sheet.reset_dimensions()  # some programs record too small a range
    for number, row in enumerate(sheet.iter_rows(values_only=True), 1):
        yield number, ["" if cell is None else cell_text(cell) for cell in row]


class _Parquet(FileTable):
    def _open(self, score: Score) -> list[str]:
        schema = parquet.read_schema(self.path)
        # pandas keeps an index that counts evenly in the metadata, and not as a column.
        metadata = schema.pandas_metadata or {}
        indexes = metadata.get("index_columns", [])
        self._ranges = [index for index in indexes if isinstance(index, dict) and index["name"]]
        kinds = {c.get("field_name"): str(c.get("numpy_type")) for c in metadata.get("columns", [])}
        self._kinds = [kinds.get(name, "") for name in schema.names]
        names = ["" if name.startswith("__index_level_") else name for name in schema.names]
        self._order = sorted(range(len(names)), key=lambda k: bool(names[k]))  # an index first
        return [names[k] for k in self._order] + [str(index["name"]) for index in self._ranges]

    def _blocks(self) -> Iterator[FileBlock]:
        last, size = 0, max(_FEWEST_ROWS, _BLOCK_CELLS // len(self.header))
        with parquet.ParquetFile(self.path, pre_buffer=False, buffer_size=1 << 16) as file:
            for batch in file.iter_batches(size, use_threads=False):
                rows = np.arange(last, last + len(batch))
                last += len(batch)
                counts = [pa.array(r["start"] + r["step"] * rows) for r in self._ranges]
                columns = [_flat(batch.column(k), self._kinds[k]) for k in self._order]
                yield FileBlock(columns + counts, rows + 1, last / file.metadata.num_rows)


def _flat(cells: pa.Array, pandas_type: str) -> pa.Array:
    """Numbers and times as they are, a period as its start, and anything else as text."""
    if pandas_type.startswith("period["):
        ordinals = cells.cast(pa.int64()).fill_null(pd.NaT.value).to_numpy()
        periods = pd.arrays.PeriodArray(ordinals, dtype=pd.PeriodDtype(pandas_type))
        return pa.array(periods.to_timestamp(), from_pandas=True)
    plain = pa.types.is_timestamp, pa.types.is_date, pa.types.is_integer, pa.types.is_floating
    if any(test(cells.type) for test in plain):
        return cells
    if pa.types.is_nested(cells.type):
        return pa.array(map(str, cells.to_pylist()), pa.string())
    return cells.cast(pa.string())


def open_table(
    source: str | Path, score: Score, error: type[GridinvError], *, may_be_empty: bool = False
) -> FileTable:
    """Open a file as its suffix says. Faults in it are raised as `error`."""
    path = Path(source)
    protect(path)
    table = _kind(path, error)(path, score, error)
    if not (may_be_empty or any(table.header)):
        raise error(f"{path} is empty. It needs a header, and rows under it.")
    return table


def _kind(path: Path, error: type[GridinvError]) -> type[FileTable]:
    if not path.is_file():
        state = "is not an ordinary file" if path.exists() else "does not exist"
        raise error(f"{path} {state}. Give the path of a CSV, Excel or Parquet file.")
    plain = uncompressed(path)
    suffix = plain.suffix.lower()
    if suffix in (".xls", ".xlsb", ".ods", ".json", ".zip", ".xz", ".7z", ".tar", ".tgz"):
        raise error(f"{path}: {suffix} files are not read. Save it as .csv, .xlsx or .parquet.")
    if plain != path and suffix in (*PARQUET_SUFFIXES, *_EXCEL_SUFFIXES):
        raise error(f"{path}: only CSV is read while compressed. Unpack it.")
    if suffix in PARQUET_SUFFIXES:
        return _Parquet
    return _Excel if suffix in _EXCEL_SUFFIXES else _Csv
