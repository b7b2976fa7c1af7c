"""Writing a file whole or not at all, and never over an input.

Every reader calls `protect` on each file that it opens, and every writer goes through `whole`,
which refuses those files. A command also calls `reserve` on its outputs, so that the refusal comes
when such a file is read, and not after the work.
"""

import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from stat import S_IMODE

from gridinv.errors import OutputError, listing

_NAME_KEPT = 40  # characters of the target's name, so that the draft's is never too long
# A younger draft may be a live one, even where a lock does not show it: on Windows or another host.
_ABANDONED_SECONDS = 600


@dataclass
class _Files:
    """What this program, or this command, has done with files. The paths are resolved.

    Attributes:
        read: Each input, by its path and by its inode, which finds it under any other name.
        reserved: The option that names each output.
    """

    read: dict[object, Path] = field(default_factory=dict)
    reserved: dict[object, tuple[str, str | Path]] = field(default_factory=dict)
    written: set[Path] = field(default_factory=set)


_files = _Files()


@contextmanager
def separate_run() -> Iterator[None]:
    """Keep the inputs and outputs of a command apart from those of the program that runs it."""
    global _files
    outer, _files = _files, _Files()
    try:
        yield
    finally:
        _files = outer


def protect(path: str | Path, *, included: bool = False) -> None:
    """Mark a file as an input, which no output may replace.

    A program may write a file, read it and write it again, unless another input has `included` it.
    """
    real = Path(os.path.realpath(path))
    if not os.path.isfile(real) or (real in _files.written and not included):  # noqa: PTH113
        return
    for key in _keys(real):
        if key in _files.reserved:
            raise _overwrites(*_files.reserved[key])
        _files.read[key] = real


def reserve(path: str | Path, option: str) -> None:
    """Check an output of a `separate_run` now, and again whenever an input is read."""
    refuse_input(path, option)
    check_writable(path)
    for key in _keys(Path(path).resolve()):
        if (first := _files.reserved.setdefault(key, (option, path))[0]) != option:
            raise OutputError(f"{first} and {option} are both {path}. Give each its own file.")


def _keys(real: Path) -> list[object]:
    try:
        status = real.stat()
    except OSError:
        return [real]
    return [real, (status.st_dev, status.st_ino)] if status.st_ino else [real]


def refuse_input(path: str | Path, option: str = "The output") -> None:
    """Raise OutputError if `path` is an input. `option` says what would be written there."""
    real = Path(os.path.realpath(path))
    for key in _keys(real):
        with suppress(OSError):  # it is gone, and its inode may be another file's by now
            if key in _files.read and real.samefile(_files.read[key]):
                raise _overwrites(option, path)


def _overwrites(option: str, path: str | Path) -> OutputError:
    return OutputError(f"{option} would overwrite the input {path}. Choose another name.")


def check_writable(path: str | Path) -> None:
    """Raise OutputError if `path` is an input or plainly unwritable. Call it before long work."""
    refuse_input(path)
    try:
        target = Path(path).resolve()
        if target.exists() and not target.is_file():
            kind = "a folder" if target.is_dir() else "not an ordinary file"
            raise OutputError(f"Cannot write {path}: it is {kind}. Give the name of a file.")
        if not target.parent.is_dir():
            raise OutputError(
                f"Cannot write {path}: the folder {target.parent} does not exist. "
                "Create it, or choose another."
            )
        if not all(os.access(p, os.W_OK) for p in (target.parent, target) if p.exists()):
            raise OutputError(f"Cannot write {path}: permission denied. Choose another place.")
    except OSError as error:
        raise _failed(path, error) from error


@contextmanager
def whole(path: str | Path) -> Iterator[Path]:
    """Yield the path of a draft, which takes the place of `path` if the block succeeds.

    The draft is hidden and ends in `.part`, so that even one left by a killed process cannot
    be taken for a result. A file that is replaced keeps its permissions.
    """
    with all_or_none([path]) as (draft,):
        yield draft


@contextmanager
def all_or_none(paths: Sequence[str | Path]) -> Iterator[list[Path]]:
    """As `whole`, for files that belong together."""
    for path in paths:
        check_writable(path)
    targets = [Path(path).resolve() for path in paths]
    drafts = [_hidden(target) for target in targets]
    try:
        modes = []
        for target, draft in zip(targets, drafts, strict=True):
            draft.touch(exist_ok=False)
            modes.append(S_IMODE((target if target.exists() else draft).stat().st_mode))
        yield drafts
        for path, draft, mode in zip(paths, drafts, modes, strict=True):
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
            draft.chmod(mode)
            refuse_input(path)  # the block may have read it
        _replace(drafts, targets)
        _files.written.update(targets)
    except OSError as error:
        raise _failed(listing(paths), error) from error
    finally:
        for draft in filter(os.path.lexists, drafts):
            draft.unlink()


def _hidden(target: Path) -> Path:
    return target.with_name(f".{target.name[:_NAME_KEPT]}.{os.urandom(6).hex()}.part")


def _replace(drafts: list[Path], targets: list[Path]) -> None:
    """Put the old files back if a rename fails or is interrupted.

    They all step aside first, so even a process that is killed leaves no old one beside a new one.
    """
    if len(drafts) == 1:
        drafts[0].replace(targets[0])
        return
    old = {target: _hidden(target) for target in targets if target.exists()}
    moves = [*old.items(), *zip(drafts, targets, strict=True)]
    try:
        for source, destination in moves:
            source.replace(destination)
    except BaseException:
        for source, destination in reversed(moves):
            if not source.exists():
                destination.replace(source)
        raise
    for path in old.values():
        path.unlink()


@contextmanager
def drafting(folder: Path) -> Iterator[None]:
    """Keep `remove_drafts` out of a folder, however long the block takes."""
    with _lock(folder, shared=True):
        yield


def remove_drafts(folder: Path, start: str) -> None:
    """Delete the drafts that killed processes left. `start` is a glob for their targets' names."""
    drafts = list(folder.glob(f".{start}*.part"))
    if drafts:
        with _lock(folder, shared=False) as idle:
            for draft in drafts if idle else ():
                with suppress(OSError):  # it has been finished, or is another user's
                    if draft.stat().st_mtime < time.time() - _ABANDONED_SECONDS:
                        draft.unlink()


@contextmanager
def _lock(folder: Path, *, shared: bool) -> Iterator[bool]:
    """Yield False if another's lock is in the way. A lock ends with its process."""
    with ExitStack() as stack:
        free = True
        if sys.platform != "win32":
            import fcntl

            try:
                stack.callback(os.close, handle := os.open(folder, os.O_RDONLY))
                fcntl.flock(handle, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
            except OSError as error:  # some file systems have no locks
                free = not isinstance(error, BlockingIOError)
        yield free


def _failed(path: str | Path, error: OSError) -> OutputError:
    why = os.strerror(error.errno) if error.errno else error  # pyarrow's own text is wordy
    return OutputError(
        f"Cannot write {path}: {why}. Check that the disk has room and that "
        "no other program has the file open, or choose another place."
    )
