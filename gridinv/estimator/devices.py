"""Where torch computes, and how precisely."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from gridinv.errors import OptionError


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


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Keep TF32 out of a GPU's matrix products: its ten bits cannot resolve a voltage."""
    matmul = torch.backends.cuda.matmul
    if device.type != "cuda" or matmul.fp32_precision != "tf32":
        yield
        return
    matmul.allow_tf32 = False  # this sets torch's old switch and its new one alike
    try:
        yield
    finally:
        matmul.allow_tf32 = True
