"""Where torch computes, how precisely, and on how many threads."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import cache
from importlib import import_module
from itertools import product

import torch

from gridinv.errors import OptionError

# A module of numpy's and one of scipy's that link their BLAS, and how builds of it name a function.
_LINK_BLAS = "numpy.linalg._umath_linalg", "scipy.linalg._fblas"
_PREFIXES, _SUFFIXES = ("scipy_openblas", "openblas"), ("64_", "")

Pool = tuple[Callable[[], int], Callable[[int], object]]


def choose_device(name: str | torch.device) -> torch.device:
    """The device for `auto`, `cpu`, `cuda` or `cuda:N`."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, number = str(name).partition(":")
    if kind not in ("cpu", "cuda") or not (number.isdigit() or not number):
        raise OptionError(f"Device {name!r} is unknown. Use auto, cpu or cuda.")
    if kind == "cuda" and int(number or 0) >= torch.cuda.device_count():
        raise OptionError(
            f"Device {name!r} is not there: torch {torch.__version__} finds no such GPU. "
            "Use the device cpu, or install a CUDA build of torch."
        )
    return torch.device(name)


def plain_torch(device: torch.device) -> AbstractContextManager[object]:
    """Set aside what the caller has told torch: a default device, autocast and TF32.

    Matrices are built on the CPU, and ten bits cannot resolve a voltage.
    """
    stack, kind = ExitStack(), device.type
    if not torch.empty(0).is_cpu:
        stack.enter_context(torch.device("cpu"))
    for own in {"cpu", kind}:
        if torch.is_autocast_enabled(own):
            stack.enter_context(torch.autocast(own, enabled=False))
    if kind == "cuda" and (matmul := torch.backends.cuda.matmul).fp32_precision == "tf32":
        matmul.allow_tf32 = False  # this sets torch's old switch and its new one alike
        stack.callback(setattr, matmul, "allow_tf32", True)
    return stack


@contextmanager
def one_thread() -> Iterator[None]:
    """For work in many small steps, which more threads hardly speed up.

    Each step would wait for all of its threads, and so for any core that another process holds.
    """
    with ExitStack() as stack:
        for threads, set_threads in thread_pools():
            stack.callback(set_threads, threads())
            set_threads(1)
        yield


@cache
def thread_pools() -> tuple[Pool, ...]:
    """How to get and to set the threads of torch, and of each OpenBLAS that can be found."""
    pools: list[Pool] = [(torch.get_num_threads, torch.set_num_threads)]
    for module, prefix, suffix in product(_LINK_BLAS, _PREFIXES, _SUFFIXES):
        with suppress(ImportError, OSError, AttributeError):
            library, name = ctypes.CDLL(import_module(module).__file__), f"num_threads{suffix}"
            pools.append((library[f"{prefix}_get_{name}"], library[f"{prefix}_set_{name}"]))
    return tuple(pools)
