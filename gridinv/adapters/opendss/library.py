"""Loading OpenDSS, so that any thread may call it."""

import ctypes
import sys
from functools import cache
from itertools import count, takewhile
from types import ModuleType


@cache
def library() -> ModuleType:
    """OpenDSSDirect.py. Raises ImportError if it is not installed."""
    if sys.platform == "linux":
        _pin_environment()
    import opendssdirect

    return opendssdirect


def _pin_environment() -> None:
    """Move the list of environment variables to memory that is never freed, as POSIX allows.

    OpenDSS keeps that list's address from when it is loaded, and reads it in each thread that first
    calls it. The C library frees its own list when a variable is added, and OpenDSS then crashes.
    """
    libc, pointer = ctypes.PyDLL(None), ctypes.POINTER(ctypes.c_void_p)
    libc.calloc.restype = pointer
    environ = pointer.in_dll(libc, "environ")
    entries = list(takewhile(bool, (environ[k] for k in count())))
    pinned = libc.calloc(len(entries) + 1, ctypes.sizeof(ctypes.c_void_p))
    for k, entry in enumerate(entries):
        pinned[k] = entry
    environ.contents = pinned.contents
