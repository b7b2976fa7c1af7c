"""Where torch computes, and how precisely."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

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
def plain_torch(device: torch.device) -> Iterator[None]:
    """Set aside what the caller has told torch: a default device, autocast and TF32.

    Matrices are built on the CPU, and ten bits cannot resolve a voltage.
    """
    with ExitStack() as stack:
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        for kind in {"cpu", device.type}:
            if torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        matmul = torch.backends.cuda.matmul
        if device.type == "cuda" and matmul.fp32_precision == "tf32":
            matmul.allow_tf32 = False  # this sets torch's old switch and its new one alike
            stack.callback(setattr, matmul, "allow_tf32", True)
        yield
